"""A `fit` without a budget takes up the last one, if that was stopped, has failed or was forked."""

from dataclasses import replace
from typing import Any

from nbtrain._checks import notice
from nbtrain.engine.live import LiveState
from nbtrain.fit.args import FitArgs
from nbtrain.fit.deadline import seconds_of
from nbtrain.fit.options import FitOptions
from nbtrain.tracking.format import changes

_OF_EVALUATIONS = ("eval_every", "eval_batches", "keep_best")
_WITHOUT = {"callbacks": "callbacks=()", "eval_data": "eval_data=None"}  # what is not stored


class LastFit:
    """`stored` are the plain arguments of another Trainer's fit: an unfinished one of the run's
    own, or the last of a fork's parent."""

    def __init__(self, stored: dict[str, Any] | None = None, *, is_own: bool = True) -> None:
        self.args: FitArgs | None = None
        self._stored, self._is_own = stored, is_own
        self._lacking: dict[str, str] = {}  # the arguments that a fork could not take, and why
        self._is_open = False

    def completed(self, args: FitArgs, live: LiveState) -> FitArgs:
        """The arguments, with the last fit's for those that are left out."""
        last = self.args
        if last is None and self._stored is not None and not args.budgets:
            return _taking_up(args, self._stored)
        if last is None and self._stored is not None and self._is_own:
            return _with_its_skips(args, self._stored, live.value.counts.step)
        if last is None or not self._is_open or args.budgets:
            return args
        for name in self._lacking.keys() - args.given:
            raise ValueError(self._lacking[name])
        if "data" in args.given and args.data is not last.data and (at := live.value.position):
            live.update(position=at._replace(restored=True))  # it is the same data, mended
        return args.over(last)

    def begin(self, args: FitArgs, options: FitOptions) -> dict[str, Any]:
        """Returns the arguments that the run is to store."""
        skip = (*options.schedule.skipped, *[changes.NON_FINITE] * options.guard)
        total = options.schedule.last_step
        self.args = replace(args, steps=None, max_steps=total, skip=skip, background=False)
        self._lacking, self._is_open = {}, True
        schedule, best = options.schedule, options.saving.best
        return {
            "epochs": schedule.last_epoch,
            "max_steps": total,
            "max_time": seconds_of(args.max_time),
            "steps_per_epoch": schedule.steps_per_epoch,
            "steps_per_chunk": options.steps_per_chunk or "auto",
            "eval_every": schedule.eval_every,
            "eval_batches": options.eval_batches,
            "save_every": schedule.save_every if options.saving.at_end else False,
            "keep_best": best and [best.key, best.mode],
            "stop_on_nan": options.stop_on_nan,
            "skip": list(skip),
            "callbacks": bool(args.callbacks),
            "eval_data": args.eval_data is not None and bool(options.eval_feeds),
            "without_data": args.data is None,
        }

    def finish(self) -> None:
        self._is_open = False

    def inherit(self, args: FitArgs, lacking: dict[str, str]) -> None:
        """A fork takes up its parent's last fit, however that has ended."""
        self.args, self._lacking, self._is_open = replace(args, profile=None), lacking, True


def _with_its_skips(args: FitArgs, stored: dict[str, Any], step: int) -> FitArgs:
    """A fit with a budget is a new one, but it must not train on the batches that were left out."""
    ahead = [one for one in stored.get("skip", ()) if isinstance(one, str) or one > step]
    if "skip" in args.given or not ahead:
        return args
    notice(
        f"this fit has skip={ahead!r:.80}, as the run's last one had. To end that, pass skip=()."
    )
    return replace(args, skip=ahead)


def _taking_up(args: FitArgs, stored: dict[str, Any]) -> FitArgs:
    if args.data is None and not stored.get("without_data"):
        raise ValueError("The data is not stored. To take the last fit up, call fit(data).")
    if lacking := [name for name in _WITHOUT if stored.get(name) and name not in args.given]:
        raise ValueError(
            f"The last fit had {' and '.join(lacking)}, which a run does not store. Pass "
            f"{'them' if lacking != ['eval_data'] else 'it'} again, or go on without: "
            f"{', '.join(_WITHOUT[name] for name in lacking)}."
        )
    has_lost_its_sets = stored.get("eval_data") and args.eval_data is None
    dropped = (*_WITHOUT, *(_OF_EVALUATIONS if has_lost_its_sets else ()))
    known = FitArgs.__dataclass_fields__.keys() - dropped
    return args.over(FitArgs.of(**{name: x for name, x in stored.items() if name in known}))
