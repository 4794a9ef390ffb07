"""A run's losses for each training row, on their way from the state into its folder."""

import contextlib
import os

from nbtrain._checks import notice
from nbtrain.engine import hosts
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.row_losses import RowLosses
from nbtrain.tracking.format import examples, records
from nbtrain.tracking.format.manifest import EXAMPLES_FILE
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.write.writer import RunWriter

_SUMMARY_SPACING = 1.25  # each lies so many times as far into the record as the one before


class RowBook:
    """Publishes them at each save, and at a fit's end. The dashboard's summary comes more often."""

    def __init__(self, source: RunSource) -> None:
        self._source = source
        self._published: tuple[int, int] | None = None  # their last step, and how many
        self._summarized = 0

    def fullest(self, own: RowLosses | None, step: int) -> RowLosses | None:
        """The state's own, or the run's if those have more of the steps, as after a backfill."""
        if not step or (own is not None and own.steps == step) or hosts.several():
            return own
        stored = self._source.examples()
        if stored is None or examples.steps_in(stored) <= (own.steps if own else 0):
            return own
        return found if (found := RowLosses.of(stored)).last <= step else own

    def begin(self, own: RowLosses | None, data: Arrays) -> RowLosses | None:
        """What a fit on this data goes on with."""
        self.offer(data)
        if own is None or own.data == data._contents.digest:
            return own
        if hosts.is_first():
            notice("the data is not what it was, so run.examples() starts anew with this fit.")
        return None

    def offer(self, data: Arrays) -> None:
        """Let this process's dashboards show the rows themselves."""
        columns, self._summarized, self._published = data._contents.columns, 0, None
        self._source.data = (
            data._contents.digest,
            dict(zip(columns.names, columns.arrays, strict=True)),
        )

    def summarize(self, writer: RunWriter, own: RowLosses | None, *, if_due: bool = False) -> None:
        if own is not None and own.steps > self._summarized * (_SUMMARY_SPACING if if_due else 1):
            self._summarized, text = own.steps, examples.Unlearned.of(own.arrays()).dumps()
            writer.add(records.NOTE, records.UNLEARNED, own.last, text)

    def publish(self, writer: RunWriter, own: RowLosses | None) -> None:
        """The note goes first, so that the earlier file counts until the new one is there."""
        if own is not None and (own.last, own.steps) != self._published and hosts.is_first():
            writer.add(records.NOTE, records.EXAMPLES, own.last, token := os.urandom(4).hex())
            writer.flush()
            with contextlib.suppress(OSError):  # the writer warns of a full disk
                self._source.folder.write(EXAMPLES_FILE, examples.dumps(own.arrays(), token))
                self._published = own.last, own.steps
