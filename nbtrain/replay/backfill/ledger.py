"""What a backfill has put into its run, and from where the same call goes on."""

import contextlib
import math
import time
from collections.abc import Iterator

import numpy as np

from nbtrain._checks import notice, warn
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.row_losses import RowLosses
from nbtrain.replay.backfill.additions import Additions
from nbtrain.replay.backfill.wish import Wish
from nbtrain.replay.past import Past
from nbtrain.tracking.format import examples, records
from nbtrain.tracking.format.changes import Backfilled
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.write.folder_writer import FolderWriter
from nbtrain.views.hosts import environment
from nbtrain.views.hosts.display import Display, open_display

_ROWS_PERIOD = 60.0


class OtherCallError(Exception):
    """The steps that an earlier call has done lack values, so that one had other functions."""


class Ledger:
    """Writes a backfill's values, each time with a note of how far it has come.

    Functions cannot be told apart by their looks. So a call that goes on starts a little before
    where the earlier one stopped, and must find nothing to add there.
    """

    def __init__(self, past: Past, wish: Wish) -> None:
        self._handle, self._wish, self._source = past.handle, wish, past.handle.open()
        self._key, reader = records.BACKFILL + wish.digest, self._source.reader()
        self.additions = Additions(self._source, wish.sets)
        self.keys_before = set(reader.keys(records.TENSOR))
        self._notes = {k: Backfilled.loads(text) for k, text in reader.notes(self._key).items()}
        earlier = max(self._notes.values(), key=lambda note: note.done, default=Backfilled([]))
        if earlier.is_finished and wish.callbacks:  # they may be called for their own sake
            earlier = Backfilled([])
        self.has_reached_any, self._progress = False, past.progress
        self._writer: FolderWriter | None = None
        self._display: Display | None = None
        self._rows: RowLosses | None = None
        self._rows_at, self._stored_steps = time.monotonic(), 0
        first = earlier.again_from
        if "examples" in wish.watch:
            stored = self._source.examples()
            self._stored_steps = examples.steps_in(stored)
            if stored is not None and (rows := RowLosses.of(stored)).steps == rows.last:
                self._rows = rows
            if self._rows is None or self._rows.last < earlier.done:
                first = min(first, self._rows.last) if self._rows and not earlier.has_sums else 0
        self._begin(first, earlier.done or -1)
        self.has_sums = earlier.has_sums
        if earlier.done and not earlier.is_finished:
            notice(f"this backfill goes on where it has stopped, at step {earlier.done:,}.")

    def start_over(self) -> None:
        self.additions.drop()
        self._begin(0, -1)

    def show_progress(self, step: int, last: int) -> None:
        text = f"step {step:,} of {last:,}"
        if self._display is None:
            self._progress.say(f"backfilling: {text}")
        else:
            self._display.say(f"Backfilling: {text} ({step / last:.0%}). An interrupt stops it.")
            self._display.tick()

    def begin_at(self, step: int) -> None:
        self.reached = step

    def miss_steps(self) -> None:
        self._is_unbroken = False

    def next_stop(self, step: int) -> float:
        return self.done_before if step < self.done_before else math.inf

    def note_a_call(self, caller: object, step: int) -> None:
        """An evaluation or a callback has given values, which a call that goes on must repeat."""
        self._calls.setdefault(caller, []).append(step)

    @contextlib.contextmanager
    def hearing(self) -> Iterator[None]:
        """Meanwhile, what is logged into the run waits with the other values."""
        writer, self._handle.writer = self._handle.writer, self.additions
        try:
            yield
        finally:
            self._handle.writer = writer

    def keep(self, step: int, *, is_final: bool) -> None:
        """Record the values up to this step, which are known to be the run's."""
        if step > self.reached:
            found = self.additions.take(math.inf if is_final else step, is_final=is_final)
            self.reached, self.has_reached_any, self._is_holding = step, True, found is None
            if found is not None:
                self._record(found, is_final=is_final)

    def give_up_the_rest(self) -> None:
        if self._is_holding:
            self._is_holding = False
            self._record(self.additions.take(self.reached, is_final=True) or [], is_final=False)
        self.additions.drop()

    def close(self) -> None:
        if self._writer is not None:
            try:
                self._publish_rows()
                self._writer.release(self._writer.status)
            finally:
                if self._display is not None:
                    self._display.say("")
                    self._display.close()

    # The losses of the rows

    def rows_at(self, step: int, own: RowLosses | None) -> RowLosses | None:
        """Those that the next leg goes on with. `own` are the replay's."""
        return self._rows if step == self.reached and "examples" in self._wish.watch else own

    def keep_rows(self, rows: RowLosses | None, feed: Feed | None) -> None:
        if "examples" in self._wish.watch and rows is not None:
            if self._source.data is None or self._source.data[0] != rows.data:
                assert feed is not None and feed.arrays is not None
                self._handle.rows.offer(feed.arrays)
            self._rows = rows

    @property
    def _has_new_rows(self) -> bool:
        return self._rows is not None and self._rows.steps > self._stored_steps

    def _publish_rows(self) -> None:
        assert self._writer is not None
        if self._has_new_rows:
            self._handle.rows.summarize(self._writer, self._rows)
            self._handle.rows.publish(self._writer, self._rows)
        self._rows_at = time.monotonic()

    def _begin(self, first: int, done: int) -> None:
        self.first = self.reached = first
        self.done_before, self._is_unbroken, self._is_holding = done, True, False
        self._calls: dict[object, list[int]] = {}
        self.resets = [first]  # the steps at which the summed tensors have started anew

    def _again_from(self, step: int) -> int:
        """The last step after which each kind of value comes once more, up to this one."""
        lasts = (
            max((x for x in steps if x <= step), default=step) for steps in self._calls.values()
        )
        latest = min([step, *lasts]) - 1
        if self.has_sums:
            latest = min(latest, max(x for x in self.resets if x <= step) - 1)
            return max((x for x in self.resets if x <= latest), default=self.first)
        return latest

    def _record(self, found: list[Record], *, is_final: bool) -> None:
        for problem in self.additions.problems():
            warn(problem)
        step, sets = self.reached, self.additions.sets
        values = [one for one in found if one.kind not in (records.NOTE, records.PROTO)]
        if any(one.steps[0] <= self.done_before for one in values):
            raise OtherCallError
        evaluated = (
            _notes(records.ADDED + one.key, one.steps, np.ones(len(one.steps), bool))
            for one in values
            if one.kind == records.SCALAR and one.key.startswith(sets)
        )
        keys = list(dict.fromkeys(one.key for one in values)) + ["examples"] * self._has_new_rows
        is_news = bool(keys) or step > self.done_before
        keys = [*self._notes.get(step, Backfilled([])).keys, *keys]  # this note replaces that
        note = Backfilled(keys)
        if self._is_unbroken:
            note = Backfilled(keys, step, self._again_from(step), self.has_sums, is_final)
        if is_news:
            text = np.array([note.dumps()], object)
            self._write([*found, *evaluated, _notes(self._key, np.array([step]), text)])

    def _write(self, found: list[Record]) -> None:
        if self._writer is None:
            self._handle.claim()
            assert isinstance(self._handle.writer, FolderWriter)
            self._writer = self._handle.writer
            if environment.display_mode("auto") == "widget":
                self._display = open_display("widget", self._source)
        self._writer.add_records(found)
        if self._writer.status == "crashed":  # so that a resume sets these steps aside
            self._writer.add(records.NOTE, records.ENDED, self.reached, True)
        if self._has_new_rows:
            self._handle.rows.summarize(self._writer, self._rows, if_due=True)
        self._writer.flush()
        self._writer.keep_up()
        if time.monotonic() > self._rows_at + _ROWS_PERIOD:
            self._publish_rows()


def _notes(key: str, steps: np.ndarray, values: np.ndarray) -> Record:
    return Record(records.NOTE, key, steps, values)
