"""Which feed serves which data, and how the position carries over from fit to fit."""

import inspect
from collections.abc import Collection, Iterable
from typing import Any

from nbtrain._checks import warn
from nbtrain.engine.data import sources
from nbtrain.engine.data.arrays import Arrays, describe
from nbtrain.engine.data.device_feed import DeviceFeed
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.held import HeldBatches
from nbtrain.engine.data.host_feed import HostFeed
from nbtrain.engine.data.multihost_feed import MultihostFeed
from nbtrain.engine.data.step_feed import StepFeed
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import MeshConfig


def open_feed(data: Any, live: LiveState, what: str = "data", beside: Iterable[Feed] = ()) -> Feed:
    """The data's feed. An `Arrays` lies on the devices if it fits `beside` the other feeds."""
    if isinstance(data, sources.NoData):
        return StepFeed(data)
    sources.check(data, what)
    mesh = live.mesh
    if isinstance(data, Arrays):
        beside = list(beside)
        arrays = next((one.arrays for one in beside if one.data is data), None) or data._now()
        others = {id(one.data): one.resident_bytes for one in beside if one.data is not data}
        room = mesh.room_for_data() - sum(others.values())
        if arrays._contents.whole.device_bytes(mesh) <= room and arrays._rows < 2**31:
            return DeviceFeed(data, arrays, mesh)
        return HostFeed(data, mesh, live.push, arrays)
    if mesh.several_hosts:
        return MultihostFeed(data, mesh, live.push)
    return HostFeed(data, mesh, live.push)


def lies_on_the_devices(sets: Collection[Any], mesh: MeshConfig) -> bool:
    """Whether a fit sends all these data sets whole when it begins, and reads none later."""
    if not all(isinstance(one, Arrays) for one in sets):
        return False
    sizes = (one._now()._contents.whole.device_bytes(mesh) for one in sets)
    return bool(sum(sizes) <= mesh.room_for_data())


class TrainingFeeds:
    """Keeps the training data's feed between fits, with the batches that it has read ahead."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self._current: Feed | None = None
        self._parked: list[Feed] = []  # of one-shot iterators, which cannot give a batch again

    def find(self, data: Any) -> Feed:
        """The feed that a fit on `data` would use, at its position."""
        known = [self._current, *self._parked]
        if isinstance(data, Arrays):
            known = [fresh := self._open(data)]
            if (last := self._current) and last.data is data and last.digest == fresh.digest:
                known = [last]  # it may have dealt this pass already
        for feed in known:
            # Each look-up of a method makes a new object.
            if feed and (feed.data is data or (inspect.ismethod(data) and feed.data == data)):
                feed.identity = feed.identify()
                break
        else:
            feed = self._open(data)
            if not (sources.bears_rereading(data) or self._live.mesh.several_hosts):
                feed.held = HeldBatches()
            if feed.one_shot:
                self._parked.append(feed)
        at, (arrays, length) = self._live.value.position, feed.identity
        if at is None:
            feed.seek(0, 0)
        elif at.restored or (feed is not self._current and arrays is not None):
            if at.arrays == arrays and (None in (at.length, length) or at.length == length):
                feed.seek(at.passes, at.batch, at.iterator_state)
                feed.loader_epoch, feed.loader_random = at.loader_epoch, at.loader_random
            elif at.restored:
                warn(
                    f"The checkpoint was trained on {label(at.arrays, at.length)}, and this "
                    f"fit gets {label(arrays, length)}. It starts at their beginning."
                )
        return feed

    def at_a_batch(self, data: Any) -> Feed:
        """A feed that stands before the batch that a fit would read next, even at a pass's end."""
        if (feed := self.find(data)).spec() is not None:
            return feed
        if feed.one_shot:
            raise ValueError("The data is an iterator that was used up. Pass a new one.")
        following = self._open(data)
        following.seek(feed.passes + 1, 0)
        return following

    def held_of(self, data: Any) -> HeldBatches | None:
        """The newest batches of the last fit's data."""
        return self._current.held if self._current and self._current.data is data else None

    def use(self, feed: Feed) -> None:
        self._current = feed
        self._parked = [f for f in self._parked if f is feed or f.holds_batches]
        self._live.update(position=feed.position())

    def adopt(self, feed: Feed) -> None:
        """Take over a one-shot iterator's feed that has been read up to the position already."""
        self._parked.append(feed)

    def _open(self, data: Any) -> Feed:
        feed = open_feed(data, self._live)
        feed.sets_epochs = True
        return feed


def label(settings: dict[str, Any] | None, length: int | None) -> str:
    if settings is None:
        return "an iterable" if length is None else f"{length} batches"
    return describe(settings)
