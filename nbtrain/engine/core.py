"""What lasts from fit to fit: the state, the programs, the counts and the data's position."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from nbtrain.engine import evaluation, hosts
from nbtrain.engine.arrays import Arrays
from nbtrain.engine.feeds import Feed, Feeds, open_feed
from nbtrain.engine.layout import Layout
from nbtrain.engine.metrics import Rows
from nbtrain.engine.plan import Counts, Pace
from nbtrain.engine.readout import Tally
from nbtrain.engine.runner import Runner
from nbtrain.engine.state import State
from nbtrain.engine.steps import Predict, Task, UserFunction
from nbtrain.events import Evaluation

_KEPT_PREDICTORS = 8


class Engine:
    def __init__(
        self,
        state: State,
        layout: Layout,
        train: Task,
        eval: Task,
        summarize: evaluation.Summarize | None,
        watch_weights: bool,
    ) -> None:
        self.state, self.layout = state, layout
        self.train, self.eval = train, eval
        self.summarize, self.watch_weights = summarize, watch_weights
        self.runner = Runner(state, layout)
        self.feeds = Feeds(layout)
        self.counts = Counts()
        self.tally = Tally()
        self.pace = Pace()
        self._predictors: dict[Any, Predict] = {}

    def evaluate(self, data: Any, batches: int | None) -> Evaluation:
        with self.outside_the_loop():
            feed = open_feed(data, self.layout)
            launches = evaluation.launch_pass(
                self.runner, self.eval, feed, self.counts.step, batches
            )
            return evaluation.read_evaluation(launches, "eval", self.counts, self.summarize, False)

    def predict(self, data: Any, function: UserFunction) -> Any:
        task = self._predictors.setdefault(_identity(function.fn), Predict(function))
        if len(self._predictors) > _KEPT_PREDICTORS:
            self.runner.forget(self._predictors.pop(next(iter(self._predictors))))
        with self.outside_the_loop():
            feed = open_feed(data._plain() if isinstance(data, Arrays) else data, self.layout)
            launches = evaluation.launch_pass(self.runner, task, feed, self.counts.step)
            return evaluation.read_predictions(launches, task)

    def debug(self, data: Any) -> Any:
        self.state.pull()
        block = self.at_a_batch(self.feeds.find(data)).peek(1)
        assert block is not None
        form = block.form
        leaves = [hosts.to_numpy(stack[block.start]) for stack in block.stack]
        if form.pool_rows is not None:
            leaves = [np.asarray(pool)[leaves[0]] for pool in block.pool]
        batch = form.treedef.unflatten(
            [jnp.asarray(x[: form.rows] if x.ndim else x) for x in leaves]
        )
        rows = Rows(form.rows, self.layout.rows_per_replica(form.rows), self.layout)
        with jax.set_mesh(self.layout.mesh), jax.disable_jit():
            model = self.state.graph.build(self.state.leaves, training=True)["model"]
            step = jnp.int32(self.counts.step)
            returned = self.train.function(model, batch, step, 0, training=True)
            self.train.reduce(returned, rows)
        return returned

    def at_a_batch(self, feed: Feed) -> Feed:
        """A feed of the same data that stands before the next batch, even at a pass's end."""
        if feed.form() is not None:
            return feed
        if feed.one_shot:
            raise ValueError("The data is an iterator that was used up. Pass a new one.")
        following = open_feed(feed.data, self.layout)
        following.seek(feed.passes + 1, 0)
        return following

    @contextlib.contextmanager
    def outside_the_loop(self) -> Iterator[None]:
        self.check_runnable()
        self.state.pull()
        try:
            yield
        except jax.errors.JaxRuntimeError as error:
            raise explained(error)  # noqa: B904 (it sets the cause itself, where there is one)

    def check_runnable(self) -> None:
        if self.layout.compile_only:
            raise ValueError("This mesh is a topology that can only be compiled for. Use dry_run.")


def explained(error: BaseException) -> BaseException:
    """A device's out-of-memory error with the ways out. Any other error as it is."""
    text = str(error)
    out_of_memory = "RESOURCE_EXHAUSTED" in text or "Out of memory" in text
    if not (isinstance(error, jax.errors.JaxRuntimeError) and out_of_memory):
        return error
    memory_error = MemoryError(
        f"The device ran out of memory ({text.splitlines()[0][:200]}). Use a smaller batch, or "
        "accumulate=4 to split it; fsdp=True to shard the weights and the optimizer; bfloat16; or "
        "nnx.remat. trainer.dry_run(data) gives the memory that a setting needs."
    )
    memory_error.__cause__ = error
    return memory_error


def _identity(fn: Callable[..., Any]) -> Any:
    """Equal for two evaluations of one `lambda`, if all that it refers to is the same.

    The ids stay valid, because the first function is kept along with them.
    """
    code = getattr(fn, "__code__", None)
    if code is None or hasattr(fn, "__self__") or fn.__closure__ or fn.__kwdefaults__:
        return fn if fn.__hash__ is not None else id(fn)
    referred = [fn.__globals__.get(name) for name in code.co_names] + list(fn.__defaults__ or ())
    plain = all(value is None or type(value).__name__ == "module" for value in referred)
    nested = any(hasattr(constant, "co_code") for constant in code.co_consts)
    return (code, *map(id, referred)) if plain and not nested else fn
