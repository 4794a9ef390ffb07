"""The training data, read again from a recorded position."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from nbtrain.engine.data import sources
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.batches import Columns
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.position import label, open_feed
from nbtrain.engine.data.spec import BatchSlice
from nbtrain.engine.errors import UnreachableError
from nbtrain.engine.state import DataPosition, TrainState
from nbtrain.replay.borrowing import borrowed
from nbtrain.replay.past import Past


class HostBatch(NamedTuple):
    """A batch with all its columns. `rows` count in an `Arrays`, else in the batch."""

    columns: Columns
    rows: np.ndarray
    position: DataPosition


class Rereader:
    """Gives a replay its batches. `doubts` say why they are not the run's.

    Unasked, it reads only data that bears it, and else takes the batches that are still held.
    """

    def __init__(self, past: Past, data: Any, is_given: bool) -> None:
        self.data, self.is_given, self._past = data, is_given, past
        self.doubts: dict[str, None] = {}
        self.feed: Feed | None = None
        is_used_up = isinstance(data, Iterator) and data is past.journal.data
        self.may_read = (is_given and not is_used_up) or sources.bears_rereading(data)
        self._held = None if self.may_read else past.handle.feeds.held_of(data)
        self.is_at_hand = self.may_read or self._held is not None
        self.can_be_read_again = not (self.may_read and isinstance(data, Iterator))
        is_read_anew = self.may_read and self.can_be_read_again
        self.is_checked = isinstance(data, Arrays | sources.NoData)  # the former by its digest
        self.may_have_changed = is_read_anew and not self.is_checked

    def at(self, state: TrainState) -> Feed:
        """A feed at the state's position."""
        at, is_new = state.position or DataPosition(0, 0, None, None, None), self.feed is None
        feed = self.feed = self.feed or self._open()
        arrays, length = feed.identity
        self.doubts = {}
        is_other = at.arrays != arrays or (None not in (at.length, length) and at.length != length)
        stretch = self._past.history.stretch_after(state.counts.step)
        if self._held is not None:
            feed.identity = at.arrays, at.length
            if at.arrays is not None:
                raise UnreachableError(
                    f"The steps after {state.counts.step:,} were trained on "
                    f"{label(at.arrays, at.length)}. Pass that as data=."
                )
        elif is_other and state.position is not None:
            self.doubts[
                f"The steps after {state.counts.step:,} were trained on "
                f"{label(at.arrays, at.length)}, and this is {label(arrays, length)}. Pass the "
                "former as data=."
            ] = None
        elif stretch is not None and stretch.data not in (None, feed.digest):
            self.doubts[
                f"The values in the Arrays have changed since step {stretch.step + 1:,} was "
                "trained. Pass the data as it was then, as data=."
            ] = None
        if feed.one_shot and not is_new:
            while feed.index < at.batch and (batches := feed.peek(at.batch - feed.index)):
                feed.advance(batches.size)
        elif is_new or (feed.passes, feed.index) != at[:2]:
            feed.seek(at.passes, at.batch, at.iterator_state)
            feed.loader_epoch, feed.loader_random = at.loader_epoch, at.loader_random
        return feed

    def next_slice(self, state: TrainState) -> BatchSlice:
        feed = self.at(state)
        if feed.spec() is None and not feed.one_shot:
            feed.next_pass()
        if (batches := feed.peek(1)) is None:
            raise self.ran_dry(state)
        return batches

    def host_batch(self, count: int) -> HostBatch:
        """A copy of the batch of `next_slice`, since a loader may reuse its buffers."""
        feed = self.feed
        assert feed is not None
        if isinstance(self.data, sources.NoData):
            return HostBatch(Columns.of(None), np.arange(count), feed.position())
        if (data := feed.arrays) is not None:
            first, own = feed.index * data._batch_size, data._contents.columns
            rows = data._order(feed.passes)[first : first + data._batch_size]
        else:
            own, rows = Columns.of(feed.last_read), None
        arrays = [np.array(x if rows is None else x[rows]) for x in own.arrays]
        rows = np.arange(count) if rows is None else rows
        return HostBatch(Columns(own.names, arrays, own.treedef), rows, feed.position())

    def ran_dry(self, state: TrainState) -> ValueError:
        return UnreachableError(
            f"The data ended after step {state.counts.step:,} of the replay. Pass the data that "
            "the run was trained on, from its beginning, as data=."
        )

    def _open(self) -> Feed:
        if self.data is None:
            raise UnreachableError(
                "A replay reads the training data again, and this Trainer has had no fit. Pass the "
                "data as data=."
            )
        if not self.is_at_hand:
            raise UnreachableError(
                "A replay reads the training data again, which could change data of this kind. "
                "Make a fresh one, which starts from its beginning, and pass it as data=."
            )
        feed = open_feed(self._held or self.data, self._past.live)
        feed.sets_epochs = True
        return feed


@contextlib.contextmanager
def rereading(past: Past, given: Any) -> Iterator[Rereader]:
    """`given`, or else the last fit's data. A loader is left as it was found."""
    data = past.journal.data if given is None else given
    if past.has_no_data:
        if given is not None:
            raise ValueError("This run has trained without data. Leave data= out.")
        yield Rereader(past, sources.NoData.TRAINING, False)
        return
    with (
        borrowed(data)
        if given is not None or sources.bears_rereading(data)
        else contextlib.nullcontext(data) as data
    ):
        yield Rereader(past, data, given is not None)
