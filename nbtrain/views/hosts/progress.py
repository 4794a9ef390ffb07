"""One line that says how far a long call has come, and that goes when the call ends."""

import contextlib
import time
from typing import Self

from nbtrain.views.hosts import environment

PATIENCE = 3.0  # seconds for which a call may be silent
_PERIOD, _LOG_PERIOD = 0.5, 30.0


class ProgressLine:
    """The caller's own thread writes it, as Colab needs. A log gets a whole line now and then."""

    def __init__(self) -> None:
        self._is_shown = environment.display_mode("auto") in ("widget", "text")
        self._is_redrawn = environment.kernel() is not None or environment.is_a_terminal()
        self._began, self._written, self._width = time.monotonic(), 0.0, 0

    def say(self, text: str, *, expected: float | None = None) -> None:
        """A part that begins gives the seconds that it is `expected` to take."""
        now, period = time.monotonic(), _PERIOD if self._is_redrawn else _LOG_PERIOD
        is_long = now - self._began + (expected or 0) > PATIENCE
        if self._is_shown and is_long and (expected is not None or now - self._written > period):
            line = f"nbtrain: {text}"
            self._write(f"\r{line:{self._width}}" if self._is_redrawn else f"{line}\n")
            self._written, self._width = now, len(line)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        if self._width and self._is_redrawn:
            self._write(f"\r{'':{self._width}}\r")

    def _write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            print(text, end="", flush=True)
