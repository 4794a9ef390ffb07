"""What a fit asks of the run that keeps it."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.state import Change

Arrays = dict[str, np.ndarray]


class Hooks:
    """The calls that a `Fit` makes beside its events. These do nothing, as suits a replay.

    An error in one ends the fit after the chunk, and the steps that were made still count.
    """

    def before_chunk(self, *, settled: bool) -> bool:
        """A chunk is next. True asks to be called again when `settled`: with all events out."""
        return False

    def before_first_step(self) -> None:
        """The program is compiled, and the first step is next."""

    def before_program(self, program: ChunkProgram) -> None:
        """The next step is made by another program than the last one of this fit."""

    def while_busy(self, total_steps: int | None, flops_per_example: float) -> None:
        """The device has work, so the host has time to draw."""

    def before_evaluations(self) -> None:
        """The callbacks have had a chunk's event, and its evaluations would be next."""

    def phase(self, name: str | None) -> None:
        """The host turns to something else, such as "evaluating". None ends "compiling"."""

    def changed(self, step: int, changes: Sequence[Change]) -> None:
        """The step after `step` is the first that was made with these changes."""

    def skipped(self, reasons: Mapping[int, str]) -> None:
        """These steps of the coming `Chunk` made no update."""

    def summaries(self, step: int, tensors: Arrays, histograms: Arrays) -> None:
        """Training tensors and weight histograms are due for storing."""

    def is_save_due(self, *, last: bool) -> bool:
        """A chunk is over, or with `last` the fit."""
        return False

    def settle(self) -> None:
        """Wait until all that was recorded and saved is where the run lies."""

    def save(self) -> Path | None:
        """Save the state, and return the checkpoint's folder unless that has failed."""
        return None
