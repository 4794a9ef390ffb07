"""A `fit` without a budget takes up the last one, if that was stopped, has failed or was forked."""

from typing import Any

from nbtrain._checks import Default
from nbtrain.engine.live import LiveState

_BUDGETS = ("epochs", "max_steps", "steps")


class LastFit:
    def __init__(self) -> None:
        self._lacking: dict[
            str, str
        ] = {}  # the arguments that a fork could not take along, and why
        self.arguments: dict[str, Any] | None = None
        self._is_open = False

    def completed(self, given: dict[str, Any], live: LiveState) -> dict[str, Any]:
        """The arguments, with the last fit's for those that are left out."""
        last = self.arguments
        own = {k: x for k, x in given.items() if not isinstance(x, Default)}
        if last is None or not self._is_open or any(own.get(name) is not None for name in _BUDGETS):
            return (
                {k: x.value for k, x in given.items() if k not in own}
                | {"keep": given["keep"]}
                | own
            )
        own = {k: x for k, x in own.items() if not (k in ("data", *_BUDGETS) and x is None)}
        for name in self._lacking.keys() - own.keys():
            raise ValueError(self._lacking[name])
        if own.get("data", last["data"]) is not last["data"] and (at := live.value.position):
            live.update(position=at._replace(restored=True))  # it is the same data, mended
        return last | own

    def begin(self, arguments: dict[str, Any], last_step: int | None) -> None:
        self._lacking = {}
        self.arguments, self._is_open = (
            arguments
            | {
                "steps": None,
                "max_steps": last_step,
                "background": False,
                "turn": None,
                "halt": None,
            },
            True,
        )

    def finish(self) -> None:
        self._is_open = False

    def inherit(self, last: dict[str, Any], lacking: dict[str, str]) -> None:
        """A fork takes up its parent's last fit, however that has ended."""
        self.begin(last | {"profile": None}, last["max_steps"])
        self._lacking = lacking
