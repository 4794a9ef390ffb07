"""What the loop asks of its data, wherever that lies."""

import abc
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from nbtrain.engine.data import sources
from nbtrain.engine.data.arrays import Arrays
from nbtrain.engine.data.held import HeldBatches
from nbtrain.engine.data.spec import BatchSlice, BatchSpec
from nbtrain.engine.state import DataPosition

GiveUp = Callable[[], bool]  # asked between batches, by a feed that is waiting for them


class Feed(abc.ABC):
    """A cursor in the user's data: it stands before batch `index` of pass `passes`."""

    never_waits = sets_epochs = False
    last_read: Any = None  # a loader's newest batch, with the columns that stay on the host

    held: HeldBatches | None = None

    def __init__(self, data: Any, arrays: Arrays | None = None) -> None:
        self.data, self.one_shot = data, isinstance(data, Iterator)
        self.arrays = arrays  # if the data is an `Arrays`: as it was when the feed was opened
        self.passes = self.index = 0
        self.loader_epoch: int | None = None  # what the loader's `set_epoch` holds for this pass
        self.loader_random: list[str] | None = None  # its generators, as this pass began
        self.identity = self.identify()
        self.length = self.identity[1]  # of a pass, once that is known

    @property
    def holds_batches(self) -> bool:
        """Whether the feed has read ahead."""
        return False

    @property
    def resident_bytes(self) -> int:
        """The bytes that the data takes on each device for the whole fit."""
        return 0

    def identify(self) -> tuple[dict[str, Any] | None, int | None]:
        """The settings of an `Arrays` and the length of a pass, as the data has them now."""
        if self.arrays is not None:
            return self.arrays._settings(), len(self.arrays)
        return None, sources.length(self.data)

    @property
    def digest(self) -> str | None:
        """The digest of the contents of an `Arrays`."""
        return None if self.arrays is None else self.arrays._contents.digest

    def position(self) -> DataPosition:
        at = self.passes, self.index, None  # only a loader has an iterator's state
        return DataPosition(*at, *self.identity, self.loader_epoch, self.loader_random)

    def seek(self, passes: int, index: int, iterator_state: Any = None) -> None:
        self.passes, self.index = passes, index
        self.loader_epoch = self.loader_random = None

    def next_pass(self) -> None:
        """Go to the next pass, once all batches of this one are used."""
        self.seek(self.passes + 1, 0)

    def advance(self, count: int) -> None:
        self.index += count

    def recover(self, *, signalled: bool) -> None:  # noqa: B027
        """Get ready for another fit. A signal that ended this one may have hit the loader too."""

    def offer(self) -> list[int]:
        """What the other processes must know of the staged batches, always in as many numbers."""
        return []

    def accept(self, offers: np.ndarray) -> None:  # noqa: B027
        """Take all processes' offers, `[processes, numbers]`."""

    def agreed(self) -> int | None:
        """How many batches it can give before it must ask the other processes again, if any."""
        return None

    @abc.abstractmethod
    def spec(self) -> BatchSpec | None:
        """The next batch's spec, or None at the pass's end."""

    @abc.abstractmethod
    def specs(self, count: int) -> list[BatchSpec]:
        """The specs of the next `count` batches, as far as they are known without reading."""

    @abc.abstractmethod
    def peek(self, limit: int, give_up: GiveUp | None = None) -> BatchSlice | None:
        """Up to `limit` of the next batches, on the devices, or None at the pass's end."""

    @abc.abstractmethod
    def at_end(self) -> bool: ...

    @abc.abstractmethod
    def prefetch(self, count: int, give_up: GiveUp, *, last: bool) -> bool:
        """Stage the next `count` batches, which may be the fit's `last`. False if it gave up."""
