"""A Trainer's past: its history, and the states from which a replay can start."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from nbtrain.checkpoints import contents
from nbtrain.checkpoints.directory import Stored
from nbtrain.engine import digests
from nbtrain.engine.live import is_released, zeros
from nbtrain.engine.state import TrainState
from nbtrain.replay.history import History
from nbtrain.session.session import Session


class Start(NamedTuple):
    """A state after `step`. Unless it `has_begun` its stretch, it may lack the edits there."""

    step: int
    has_begun: bool
    read: Callable[[TrainState], TrainState]  # into one like this


class Past:
    """What one call can know of a session's earlier steps."""

    def __init__(self, session: Session) -> None:
        self.live, self.handle, self.journal = session.live, session.handle, session.journal
        self.last_fit = session.last_fit.args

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
    def starts(self) -> list[Start]:
        """The latest first."""
        states, history, found = self.journal.states, self.history, []
        for kept in states:
            stretch = history.stretch_after(kept.step)
            if stretch is not None and stretch.id == kept.stretch:
                frozen = functools.partial(self._find_frozen, kept.step)
                read = functools.partial(states.read, kept, find_frozen=frozen)
                found.append(Start(kept.step, True, read))
        for stored in self.handle.checkpoints.stored():
            stretch = history.stretch_after(step := stored.metadata.step)
            has_begun = stretch is None or stretch.step < step
            found.append(Start(step, has_begun, functools.partial(self._checkpoint, stored)))
        given = self.handle.given if self.live.value.counts.step else self.live.value
        if given is not None and not any(_is_lost(leaf) for leaf in given.leaves):
            found.append(Start(0, False, functools.partial(_as_given, given)))
        return sorted(found, key=lambda start: start[:2], reverse=True)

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

        def of_a_checkpoint(stored: Stored, wanted: dict[str, Any]) -> dict[str, Any]:
            own = {k: wanted[k] for k in sorted(wanted) if k in stored.metadata.arrays}
            return self.handle.checkpoints.arrays(stored, own)

        for state in filter(None, (self.live.value, self.handle.given)):
            yield functools.partial(of_a_state, state)
        for stored in self.handle.checkpoints.stored():
            yield functools.partial(of_a_checkpoint, stored)
        for kept in (one for one in self.journal.states if one.first and one.step > step):
            yield functools.partial(self.journal.states.arrays, kept)

    def _checkpoint(self, stored: Stored, like: TrainState) -> TrainState:
        contents.check_fits(stored.name, stored.metadata.arrays, like)
        return self.handle.checkpoints.peek(stored, like)


def _as_given(given: TrainState, like: TrainState) -> TrainState:
    contents.check_fits("at step 0", contents.split(given)[2].arrays, like)
    arrays = {name: zeros(x) if is_released(x) else x for name, x in given.arrays().items()}
    return TrainState(like.graph, like.leaves, like.key).with_arrays(arrays)


def _is_lost(leaf: Any) -> bool:
    return not is_released(leaf) and leaf.is_deleted()
