"""A `fit` without a budget takes up the last one, if that was stopped, has failed or was forked."""

from dataclasses import replace

from nbtrain.engine.live import LiveState
from nbtrain.fit.args import FitArgs
from nbtrain.fit.options import FitOptions
from nbtrain.tracking.format import changes


class LastFit:
    def __init__(self) -> None:
        self.args: FitArgs | None = None
        self._lacking: dict[str, str] = {}  # the arguments that a fork could not take, and why
        self._is_open = False

    def completed(self, args: FitArgs, live: LiveState) -> FitArgs:
        """The arguments, with the last fit's for those that are left out."""
        last = self.args
        if last is None or not self._is_open or args.budgets:
            return args
        for name in self._lacking.keys() - args.given:
            raise ValueError(self._lacking[name])
        if "data" in args.given and args.data is not last.data and (at := live.value.position):
            live.update(position=at._replace(restored=True))  # it is the same data, mended
        return args.over(last)

    def begin(self, args: FitArgs, options: FitOptions) -> None:
        skip = (*options.schedule.skipped, *[changes.NON_FINITE] * options.guard)
        total = options.schedule.last_step
        self.args = replace(args, steps=None, max_steps=total, skip=skip, background=False)
        self._lacking, self._is_open = {}, True

    def finish(self) -> None:
        self._is_open = False

    def inherit(self, args: FitArgs, lacking: dict[str, str]) -> None:
        """A fork takes up its parent's last fit, however that has ended."""
        self.args, self._lacking, self._is_open = replace(args, profile=None), lacking, True
