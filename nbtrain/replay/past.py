"""A Trainer's past: its history, and the states from which a replay can start."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from nbtrain.checkpoints import contents
from nbtrain.checkpoints.parking import Held, making_room
from nbtrain.engine import digests
from nbtrain.engine.live import LiveState, is_released
from nbtrain.engine.models.adapter import ModelGraph
from nbtrain.engine.state import TrainState
from nbtrain.replay.history import History
from nbtrain.session.journal import Setup
from nbtrain.session.session import Session
from nbtrain.tracking.format.metadata import Metadata
from nbtrain.tracking.manage import replay_cache
from nbtrain.views.hosts.progress import ProgressLine

_Opener = Callable[[], contextlib.AbstractContextManager[Path]]


class Start(NamedTuple):
    """A state after `step`. Unless it `has_begun` its stretch, it may lack the edits there."""

    step: int
    has_begun: bool
    read: Callable[[TrainState], TrainState]  # into one like this


class Past:
    """What one call can know of a session's earlier steps."""

    def __init__(self, session: Session) -> None:
        self.live, self.handle, self.journal = session.live, session.handle, session.journal
        self.last_fit, self.progress = session.last_fit.args, ProgressLine()
        self._own: Held | None = None  # the Trainer's state, while that is parked
        self._shown: tuple[ModelGraph, ModelGraph, LiveState] | None = None  # a graph, and its copy

    @contextlib.contextmanager
    def replaying(self, *, is_making_room: bool) -> Iterator[None]:
        """Keep the states on the disk meanwhile. The Trainer's own may go there too."""
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.progress)
            stack.enter_context(replay_cache.using(self.handle.open().folder.local))
            if is_making_room:
                self.handle.checkpoints.wait()
                self._own = stack.enter_context(making_room(self.live))
                vars(self).pop("starts", None)  # they may hold it
            yield

    @classmethod
    def checked(cls, session: Session) -> "Past":
        """The past of a session that can compute, with what the user has assigned to the model."""
        session.check()
        session.live.pull()
        return cls(session)

    @functools.cached_property
    def history(self) -> History:
        source = self.handle.open()
        self.handle.checkpoints.share()
        return History(source, self.journal.setup().train.is_loss)

    @functools.cached_property
    def has_no_data(self) -> bool:
        """Whether the run trains without data. A resume without a checkpoint has no position."""
        if (at := self.live.value.position) is not None:
            return bool(at.without_data)
        return any((one.position or {}).get("without_data") for one in self.history.stretches)

    @functools.cached_property
    def starts(self) -> list[Start]:
        """The latest first."""
        states, history, found = self.journal.states, self.history, []
        for kept in states:
            stretch = history.stretch_after(kept.step)
            if stretch is not None and stretch.id == kept.stretch:
                frozen = functools.partial(self._find_frozen, kept.step)
                read = functools.partial(states.read, kept, find_frozen=frozen)
                found.append(Start(kept.step, True, read))
        for metadata, opened in self._checkpoints():
            stretch = history.stretch_after(step := metadata.step)
            has_begun = stretch is None or stretch.step < step
            found.append(Start(step, has_begun, functools.partial(self._read, metadata, opened)))
        given, own = self.handle.given, self.live.value
        if not own.counts.step:
            given = self._own or Held(own, range(len(own.leaves)))
        if given is not None and not any(_is_lost(leaf) for leaf in given.outline.leaves):
            found.append(Start(0, False, functools.partial(_as_given, given)))
        return sorted(found, key=lambda start: start[:2], reverse=True)

    def guesses(self) -> list[Setup]:
        """For another process's steps: the functions that the Trainer was built with, and then
        those that it has now."""
        journal, stretches = self.journal, self.history.stretches
        unknown = not stretches or any(one.id not in journal.setups for one in stretches)
        return list(dict.fromkeys([journal.built_with, journal.setup()][: 1 + unknown]))

    def own_state(self) -> Start:
        """The Trainer's state as a start. Call it while `replaying`, and making room."""
        assert self._own is not None
        return Start(self._own.outline.counts.step, False, functools.partial(_as_held, self._own))

    @contextlib.contextmanager
    def showing(self, state: TrainState) -> Iterator[None]:
        """Give the Trainer an earlier state meanwhile, in a model and an optimizer as they were.
        The user's own model gets its arrays too, since a function may close over that."""
        assert self._own is not None
        own, arrays = self._own.outline, state.arrays()
        shapes = {k: x.shape for k, x in zip(own.graph.names, own.graph.structs, strict=True)}
        if self._shown is None or self._shown[:2] != (state.graph, self._shown[2].value.graph):
            earlier = LiveState.of(state, self.live.mesh)
            self._shown = state.graph, earlier.value.graph, earlier
        self._shown[2].assign(state._replace(graph=self._shown[1]))
        try:
            self.live.assign(
                own.with_arrays({k: x for k, x in arrays.items() if shapes.get(k) == x.shape})
            )
            with self.live.as_if(self._shown[2]):
                yield
        finally:
            self._own.give_to(self.live)

    def _checkpoints(self) -> Iterator[tuple[Metadata, _Opener]]:
        """The run's, and then those that `keep` has let go."""
        manager = self.handle.checkpoints
        for stored in manager.stored():
            yield stored.metadata, functools.partial(manager.opened, stored)
        for stored in manager.retired.stored():
            yield stored.metadata, functools.partial(manager.retired.opened, stored)

    def _find_frozen(
        self, step: int, wanted: dict[str, str | None], placed: dict[str, Any]
    ) -> dict[str, Any]:
        """The frozen parameters of a kept state. The Trainer's own may have been trained or
        replaced since, so they are known by their digests, wherever they are still stored."""
        history, found = self.history, dict[str, Any]()
        is_untouched = not any(one.edited and one.step > step for one in history.stretches)
        for read in self._holders(step) if wanted else ():
            with contextlib.suppress(OSError):
                for name, array in read(
                    {k: placed[k] for k in wanted.keys() - found.keys()}
                ).items():
                    digest = wanted[name]
                    if not _is_lost(array) and (
                        digests.of_array(array) == digest if digest else is_untouched
                    ):
                        found[name] = array
            if len(found) == len(wanted):
                break
        if missing := wanted.keys() - found.keys():
            raise FileNotFoundError(f"{min(missing)} is no longer stored as it was then.")
        return found

    def _holders(self, step: int) -> Iterator[Callable[[dict[str, Any]], dict[str, Any]]]:
        """A reader for each place that may hold some of the arrays, the likeliest first."""

        def of_a_state(state: TrainState, wanted: dict[str, Any]) -> dict[str, Any]:
            return {k: x for k, x in state.arrays().items() if k in wanted and not is_released(x)}

        def of_a_checkpoint(metadata: Metadata, opened: _Opener, wanted: dict[str, Any]) -> Any:
            with opened() as path:
                own = {k: wanted[k] for k in sorted(wanted) if k in metadata.arrays}
                return contents.read_arrays(path, metadata, own)

        yield functools.partial(of_a_state, self.live.value)
        for held in filter(None, (self._own, self.handle.given)):
            yield held.arrays
        for checkpoint in self._checkpoints():
            yield functools.partial(of_a_checkpoint, *checkpoint)
        for kept in (one for one in self.journal.states if one.first and one.step > step):
            yield functools.partial(self.journal.states.arrays, kept)

    def _read(self, metadata: Metadata, opened: _Opener, like: TrainState) -> TrainState:
        contents.check_fits(metadata.step, metadata.arrays, like)
        with opened() as path:
            at_hand = contents.unchanged(metadata.arrays, self.live.value.arrays())
            return contents.read_state(path, metadata, like, at_hand)


def _as_held(held: Held, like: TrainState) -> TrainState:
    metadata = contents.split(held.outline)[2]
    contents.check_fits(f"at step {metadata.step}", metadata.arrays, like)
    return contents.join(held.arrays(like.graph.names), metadata, like)


def _as_given(given: Held, like: TrainState) -> TrainState:
    state = _as_held(given, like)
    return TrainState(state.graph, state.leaves, like.key)


def _is_lost(leaf: Any) -> bool:
    return not is_released(leaf) and leaf.is_deleted()
