"""A pass over data that changes nothing, and its metrics or its outputs."""

import sys
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from nbtrain.engine import errors
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.results import Dispatch, add_tensors, join_batches, read
from nbtrain.engine.state import Counts, MetricAccumulator
from nbtrain.engine.step.steps import PredictStep, Step
from nbtrain.events import Evaluation

Summarize = Callable[[dict[str, Any]], Mapping[str, Any]]


@errors.arising_in(errors.EVALUATION)
def dispatch_pass(executor: Executor, step: Step, feed: Feed, limit: int | None) -> list[Dispatch]:
    """Dispatch one pass, or its first batches. Every pass starts at the data's beginning."""
    carry: dict[str, Any] = {}
    dispatches, limit = [], limit or sys.maxsize
    try:
        while feed.index < limit and (batches := feed.peek(limit - feed.index)) is not None:
            dispatches.append(executor.run(step, feed, batches, carry))
    finally:
        feed.seek(0, 0)
    return dispatches


def run_pass(
    executor: Executor, step: Step, feed: Feed, limit: int | None = None
) -> list[Dispatch]:
    """Dispatch a pass outside a fit, on the model as the user has left it."""
    executor.live.mesh.check_runnable()
    executor.live.pull()
    return dispatch_pass(executor, step, feed, limit)


def predict(executor: Executor, step: PredictStep, feed: Feed) -> Any:
    """A pass whose outputs come back row by row."""
    found = read(run_pass(executor, step, feed)).each
    return step.treedefs[0].unflatten(map(join_batches, found.values()))


@np.errstate(all="ignore")
@errors.arising_in(errors.EVALUATION)
def read_pass(
    dispatches: list[Dispatch], name: str, at: Counts, summarize: Summarize | None, scheduled: bool
) -> Evaluation:
    readout = read(dispatches)
    metrics = readout.means()
    tensors = add_tensors(MetricAccumulator(), dispatches).reduced_tensors()
    tensors |= {key: join_batches(each) for key, each in readout.each.items()}
    if summarize is not None:
        for key, value in _summarized(summarize(metrics | tensors)).items():
            if value.ndim:
                tensors[key] = value
            else:
                metrics[key] = float(value)
    return Evaluation(
        **at.stamp(),
        name=name,
        num_examples=int(readout.rows.sum()),
        metrics=metrics,
        replicas=readout.replica_means(),
        batches=readout.per_step() | readout.each,
        tensors=tensors,
        scheduled=scheduled,
    )


def _summarized(returned: Any) -> dict[str, Any]:
    if isinstance(returned, Mapping):
        arrays = {key: np.asarray(value) for key, value in returned.items()}
        if all(isinstance(key, str) and x.dtype.kind in "biufV" for key, x in arrays.items()):
            return arrays
    raise TypeError(
        f"summarize returned {returned!r:.200}. It must return a dict of numbers or arrays, such "
        'as {"perplexity": math.exp(values["loss"])}.'
    )
