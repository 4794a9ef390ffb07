"""The arguments of `Trainer.backfill`, checked, and the steps that they ask for."""

import contextlib
from dataclasses import dataclass, replace
from typing import Any, cast

import jax

from nbtrain._checks import check_int
from nbtrain.engine import digests
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.live import LiveState
from nbtrain.engine.step.forward import shapes_of
from nbtrain.engine.step.probes import WATCHED
from nbtrain.engine.step.steps import Step, Steps
from nbtrain.fit.callbacks import Builtin, Outline, check_callbacks
from nbtrain.fit.options import open_sets
from nbtrain.fit.without_data import evaluation_data
from nbtrain.replay.past import Past
from nbtrain.session.recipe import describing

OTHER_LOSS = (
    "loss_fn computes another loss than the run's. A backfill takes the same objective with more "
    "metrics. To train with another, use trainer.fork(step, loss_fn=...)."
)
# How far two functions' values of one step may differ. Where the objectives are the same, that
# allows for bfloat16's rounding. Where they are not, the values are all the proof there is.
_WITH_ONE_OBJECTIVE, _BY_VALUE = 1e-2, 1e-4


@dataclass(frozen=True, kw_only=True)
class Wish:
    """What the user wishes to have passed. `sets` are the feeds of `eval_data`."""

    sets: dict[str, Feed]
    eval_every: int | None
    eval_fn: Any
    loss_fn: Any
    watch: list[str]
    callbacks: tuple[Builtin, ...]

    @classmethod
    def checked(
        cls, past: Past, *, eval_data: Any, eval_every: Any, callbacks: Any, **others: Any
    ) -> "Wish":
        own = past.journal.setup()
        train = own.train.watching(others["watch"])
        steps = Steps(train, own.eval).with_functions(others["loss_fn"], others["eval_fn"])
        if eval_data is not None or eval_every is not None or others["eval_fn"] is not None:
            if eval_data is None and not steps.eval.function.needs_no_batch:
                eval_data = past.last_fit and past.last_fit.eval_data
            has_data = not past.has_no_data
            eval_data = evaluation_data(eval_data, steps, is_asked_for=True, has_data=has_data)
            if eval_data is None:
                raise ValueError("There is nothing to evaluate on. Pass eval_data too.")
        sets, callbacks = open_sets(eval_data, past.live, []), check_callbacks(callbacks)
        for callback in callbacks:
            if not (isinstance(callback, Builtin) and callback._only_reads):
                raise TypeError(
                    "A backfill's callbacks only read, so it takes nbtrain.Every and "
                    f"nbtrain.HostCall, and not {callback!r:.80}."
                )
            callback._check(Outline(None, cast(Any, dict.fromkeys(sets)), True))
        every = None if eval_every is None else check_int("eval_every", eval_every)
        wish = cls(sets=sets, eval_every=every, callbacks=callbacks, **others)
        if wish.only_evaluates and not sets:
            raise ValueError(
                "backfill has nothing to add: its first argument is the training data. Pass what "
                "you wish the fit had had: eval_data=, eval_fn=, loss_fn=, watch= or callbacks=."
            )
        return wish

    @property
    def asks_of_steps(self) -> bool:
        return self.loss_fn is not None or bool(self.watch)

    @property
    def only_evaluates(self) -> bool:
        return not (self.asks_of_steps or self.callbacks)

    @property
    def digest(self) -> str:
        """It is the same for the same call, and may be for one with other functions or data."""
        functions = self.loss_fn is None, self.eval_fn is None
        periods = [one._period for one in self.callbacks]
        parts = sorted(self.sets), self.eval_every, functions, sorted(self.watch), periods
        return digests.of_all(parts)[:8]


class WishedSteps:
    """For each of the run's pairs of steps, the pair that it would have had."""

    def __init__(self, wish: Wish, past: Past) -> None:
        self._wish, self._live = wish, past.live
        known = map(past.journal.setups.get, (one.id for one in past.history.stretches))
        self._trains = {one.train.function: one.train for one in (*known, *past.guesses()) if one}
        self._takers: set[Any] | None = None  # the run's functions that `loss_fn` can stand for
        self._found: dict[tuple[Step, Step], Steps] = {}
        self.tolerance = _WITH_ONE_OBJECTIVE

    def check(self, spec: BatchSpec) -> None:
        """Find the objectives that `loss_fn` has. It raises if it has none of the run's.

        One that leaves out a last mean is judged by its values, so it may not serve a gradient.
        """
        if self._wish.loss_fn is None or self._takers is not None:
            return
        any_train = next(iter(self._trains.values()))
        wished = Steps(any_train, any_train).with_functions(self._wish.loss_fn, None).train
        (own, has_rows), others = _objective(wished, self._live, spec), {}
        for function, train in self._trains.items():
            with contextlib.suppress(Exception):  # an earlier one may be for other data
                others[function] = _objective(train, self._live, spec)
        self._takers = {function for function, (other, _) in others.items() if other == own}
        if not self._takers and has_rows and WATCHED.keys().isdisjoint(self._wish.watch):
            self._takers = {function for function, (_, by_row) in others.items() if not by_row}
            self.tolerance = _BY_VALUE
        if not self._takers:
            raise ValueError(OTHER_LOSS)

    def takes_loss_fn(self, train: Step) -> bool:
        return train.function in (self._takers or ())

    def instead_of(self, train: Step, eval: Step) -> Steps:
        if (train, eval) not in self._found:
            loss_fn = self._wish.loss_fn if self.takes_loss_fn(train) else None
            steps = Steps(train, eval).with_functions(loss_fn, self._wish.eval_fn)
            self._found[train, eval] = replace(steps, train=steps.train.watching(self._wish.watch))
        return self._found[train, eval]


def _objective(step: Step, live: LiveState, spec: BatchSpec) -> tuple[dict[str, str], bool]:
    """The step's objective, and whether its loss comes by row."""
    forward = describing.forward_at(step, live, spec, shapes_of(spec.batch()))
    losses = jax.tree.leaves(forward.traced.result.get("loss"))
    return describing.objective_of(step, live, forward), any(x.shape for x in losses)
