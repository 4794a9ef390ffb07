"""What to type next, after a fit that was stopped or has failed."""

from collections.abc import Sequence
from typing import Any

from nbtrain.engine.data.sources import NoData
from nbtrain.engine.errors import CALLBACK, DATA, EVALUATION, TRACE, places
from nbtrain.engine.state import TrainState
from nbtrain.fit.callbacks import Builtin
from nbtrain.fit.options import FitOptions
from nbtrain.session.variables import name_of
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.read import ways
from nbtrain.views.hosts import environment


class Advice:
    """Lines to type, in the notebook's own names. A Trainer that has no name must be resumed."""

    def __init__(self, trainer_name: str | None, options: FitOptions, run: Manifest) -> None:
        self.trainer, self._options, self._run = trainer_name, options, run
        self.calls: list[str] = []  # of the Trainer, in the last advice

    def go_on(self, arguments: str = "", first: str = "") -> str:
        """The end of a sentence. `first` is a call of the Trainer's that must come before."""
        self.calls = [*[first] * bool(first), fit_call(self._options, arguments)]
        if self.trainer is None:
            schedule = self._options.schedule
            budget = ways.budget(schedule.last_epoch, schedule.last_step)
            return f"{ways.rebuilding(self._run)}, and fit with {budget}."
        line = ways.line(self.trainer, self.calls, assigns=environment.may_assign_again())
        return f"run this in a new cell:\n  {line}"

    def after_lost_state(self, checkpoint: int | None) -> str:
        lost = "nbtrain: the weights were lost with this error."
        if checkpoint is None:
            return f"{lost} There is no checkpoint: build a new model, and fit with save_every=."
        way = self.go_on(first="restore()")
        return f"{lost} To go on from step {checkpoint:,}, fix the cause, and {way}"

    def after_recovery(self, last_whole: int, step: int, *, saved: bool) -> str:
        where = f" The Trainer is back at step {step:,}" + (", which is saved." if saved else ".")
        return (
            f"nbtrain: this came from the device, in the chunk after step {last_whole:,}; "
            f"steps_per_chunk=1 finds the very step.{where if saved or self.trainer else ''} Fix "
            f"the cause, and {self.go_on()}"
        )

    def before_training(self, error: BaseException, state: TrainState) -> list[str]:
        """A script is simply run again, and our own refusals say what to do."""
        if self.trainer is None or not places(error) & {TRACE, DATA}:
            return []
        return [self.after_failure(error, state, (), saved=False)]

    def after_failure(
        self, error: BaseException, state: TrainState, callbacks: Sequence[Any], *, saved: bool
    ) -> str:
        """A function that is defined again is another object, so the line names the culprit."""
        options, feed = self._options, self._options.feed
        origin = places(error)
        where = f"batch {feed.index + 1:,} of pass {feed.passes + 1:,}"
        fix, arguments, first = "Fix the cause", "", ""
        evaluating = EVALUATION in origin
        if CALLBACK in origin:
            where, names = "a callback", list(map(_source_of, callbacks))
            if all(names):
                arguments = f"callbacks=[{', '.join(map(str, names))}]"
            else:
                fix += " (if you define a callback anew, pass them all as callbacks=)"
        elif evaluating:
            where = "an evaluation"
        if TRACE in origin:
            function = (options.steps.eval if evaluating else options.steps.train).function
            argument = "eval_fn" if function.role == "eval_fn" else "loss_fn"
            where = (
                function.role if isinstance(feed.data, NoData) else f"{function.role}, on {where}"
            )
            if name := name_of(function.fn):
                first = f"update({argument}={name})"
            elif self.trainer:
                fix += f" (if you define it anew, call {self.trainer}.update({argument}=...))"
        elif DATA in origin and evaluating:
            sets = {key: name_of(one.data) for key, one in options.eval_feeds.items()}
            if all(sets.values()):
                listed = ", ".join(f"{key!r}: {name}" for key, name in sets.items())
                arguments = f"eval_data={sets['eval'] if [*sets] == ['eval'] else f'{{{listed}}}'}"
        elif DATA in origin:
            where, arguments = f"the data, at {where}", name_of(feed.data) or ""
            if feed.one_shot:
                arguments = arguments or "new_data"
                fix += f", make `{arguments}` anew from its beginning"
        return (
            f"nbtrain: this came from {where}, after step {state.counts.step:,}"
            f"{', which is saved' * saved}. {fix}, and {self.go_on(arguments, first)}"
        )


def fit_call(options: FitOptions, arguments: str = "") -> str:
    """The call that takes this fit up again."""
    return f"fit({', '.join(filter(None, [arguments, 'background=True' * options.background]))})"


def _source_of(callback: Any) -> str | None:
    """A built-in one is made again, since it holds the function that the user may define anew."""
    if not isinstance(callback, Builtin):
        return name_of(callback)
    positional, keywords = callback._arguments
    texts = [name_of(x) if callable(x) else repr(x) for x in positional]
    texts += [f"{name}={value!r}" for name, value in keywords.items()]
    if all(texts) and type(callback).__module__.startswith("nbtrain."):
        return f"nbtrain.{type(callback).__name__}({', '.join(map(str, texts))})"
    return name_of(callback)
