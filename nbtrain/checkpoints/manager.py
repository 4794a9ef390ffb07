"""When a run saves its state, what it keeps, and how it reads a state back."""

import contextlib
import errno
import functools
import math
import os
import time
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import jax

from nbtrain._checks import notice, warn
from nbtrain.checkpoints import contents, orbax_internals, parking
from nbtrain.checkpoints.directory import CheckpointDirectory, RecoveryHint, Stored, fetch
from nbtrain.checkpoints.goal import Goal
from nbtrain.checkpoints.parts import has_own_copies
from nbtrain.checkpoints.pending_save import PendingSave
from nbtrain.checkpoints.retired import RetiredCheckpoints
from nbtrain.checkpoints.settings import Settings
from nbtrain.engine import hosts
from nbtrain.engine.live import LiveState
from nbtrain.engine.mesh import is_key
from nbtrain.engine.models.shadows import is_shadow
from nbtrain.engine.state import Best, TrainState
from nbtrain.tracking.format.metadata import FILE, Metadata, checksums
from nbtrain.tracking.manage import replay_cache
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write.writer import RunWriter

PERIOD = 600.0
RETRY_PERIOD = 60.0
_NO_ROOM = os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT)
KEEP = 3
_ROOM_FOR_A_SAVE = 1.25  # times its arrays' bytes


class SavePolicy(NamedTuple):
    """When a fit saves, apart from its schedule's period in steps, and what it keeps. `by_clock`
    and `at_end` are off with save_every=False."""

    by_clock: bool = False
    at_end: bool = False
    keep: int | None = None  # 0 keeps all, and None as many as the run has kept so far
    best: Goal | None = None


@dataclass
class _Frozen:
    """The folder of the parameters that no step changes. Checkpoints share it."""

    name: str | None = None
    arrays: dict[str, weakref.ref[Any]] = field(default_factory=dict)
    checksums: dict[str, str] = field(default_factory=dict)

    def holds(self, arrays: dict[str, Any]) -> bool:
        same_names = arrays.keys() == self.arrays.keys()
        return same_names and all(self.arrays[name]() is x for name, x in arrays.items())


class CheckpointManager:
    """Saves and reads a run's checkpoints. All processes call it alike and write their arrays, and
    the first then commits."""

    def __init__(self, folder: Folder, settings: Settings) -> None:
        self.failure: Exception | None = None  # of the last save, which is then still due
        self._folder, self._directory = folder, CheckpointDirectory(folder)
        self.settings, self._writer, self._policy = settings, RunWriter(), SavePolicy()
        self._frozen, self.retired = _Frozen(), RetiredCheckpoints(folder)
        self._best: Best | None = None  # of those that were saved
        self._pending: tuple[PendingSave, Best | None] | None = None
        self._saved: tuple[Any, float] = None, 0.0  # the last save's fingerprint, and its time
        self._saved_in_mid_step: int | None = None
        self._warned = self._checked = False

    def write_through(self, writer: RunWriter) -> None:
        self._writer = writer

    def usual_keep(self) -> int:
        """The `keep` of a run that has not stored one. It may have been told to keep all."""
        found = list(self._directory.survey()[0].values())
        best = found[-1].metadata.best if found else None
        if len([one for one in found if not best or one.metadata.step != best["step"]]) <= KEEP:
            return KEEP
        notice("this run keeps all its checkpoints. To keep only the newest, fit with keep=.")
        return 0

    def resume(self, live: LiveState, name: str) -> parking.Held:
        """Go to a checkpoint. Returns the state that was there before."""

        def hint(step: int, later: list[int]) -> str:
            lines = "".join(f"\n  {self._directory.line_to_set_aside(one)}" for one in later)
            return f"To go on from it, rename or delete that folder, and resume again:{lines}"

        return self._read(live, name, hint, best=False)

    def restore(self, live: LiveState, which: object) -> None:
        def hint(step: int, later: list[int]) -> str:
            return f"To go back to it, call this Trainer's restore({step})."

        name = hosts.from_first(lambda: self._directory.choose(which).name)
        self.share()
        self._read(live, name, hint, best=which == "best")

    def holds(self, state: TrainState) -> bool:
        """Whether the checkpoint that was last saved or read has this state's arrays."""
        return self._saved[0] is not None and self._saved[0][0] == state.revision

    def stored(self) -> list[Stored]:
        self.wait()
        self.share()
        return list(self._directory.survey()[0].values())

    @contextlib.contextmanager
    def opened(self, stored: Stored) -> Iterator[Path]:
        """A checkpoint's verified folder, to read from. The run stays where it is."""
        with self._at_hand(lambda: fetch(self._folder, "state/", stored)):
            yield self._directory.path(stored.name)

    def share(self) -> None:
        """Let every process read what the first has recorded and saved."""
        writer = self._writer
        hosts.from_first(writer.settle if has_own_copies(self._folder) else writer.flush)

    def check_can_save(self) -> None:
        if self._checked:
            return
        if jax.process_count() > 1 and not jax.distributed.is_initialized():
            raise RuntimeError(
                "Several processes can save a checkpoint only after jax.distributed.initialize(). "
                "Call that first in each, or pass save_every=False."
            )
        hosts.from_first(self._directory.check_writable)
        self._checked = True

    def begin(self, state: TrainState, policy: SavePolicy) -> Best | None:
        """Take a new fit's policy. Returns the state's best evaluation, if that still counts."""
        self._policy, self._saved = policy, (self._saved[0], time.monotonic())
        self._warned = self.failure is not None  # then `retry` has just warned
        if (best := self.kept_best(state)) is not None:
            other = policy.best is not None and policy.best[:2] != (best.key, best.mode)
            kept = hosts.from_first(functools.partial(self._directory.has, str(best.step)))
            if not kept and not other and best == self._best:
                warn(
                    f"The best checkpoint, {self._directory.path(best.step)}, is gone. From here "
                    "on, the best is that of the evaluations to come."
                )
            if other and kept and policy.keep:
                notice(
                    f"keep_best was {(best.key, best.mode)}, and the checkpoint at step "
                    f"{best.step:,} was the best by that. It is now an ordinary one, which later "
                    "saves remove. A fit with keep=None keeps them all."
                )
            if other or not kept:
                self._best = best = None
        return best

    def kept_best(self, state: TrainState) -> Best | None:
        """The state's best, unless that is an earlier step whose save has failed."""
        return state.best if state.best and state.best.step == state.counts.step else self._best

    def is_due(self, state: TrainState, *, last: bool) -> bool:
        if last:
            self.wait()
        failure = self.failure if self._pending is None else self._pending[0].failure
        self._warn(failure)
        changed, waited = _fingerprint(state) != self._saved[0], time.monotonic() - self._saved[1]
        # A callback's save may come before the epoch's sums are closed, or another's changes.
        redo = changed and self._saved_in_mid_step == state.counts.step
        self._saved_in_mid_step = None
        if redo or (failure and (last or waited > RETRY_PERIOD)):
            return True
        policy = self._policy
        return (policy.at_end and changed) if last else (policy.by_clock and waited > PERIOD)

    def save(self, state: TrainState, *, wait: bool) -> Path | None:
        """Start a save, which ends in the background. With `wait`, None if it fails."""
        self.wait()
        self._folder.follow()
        directory, step, best = self._directory, state.counts.step, self.kept_best(state)
        self._saved = _fingerprint(state), time.monotonic()
        arrays, frozen, metadata = contents.split(state._replace(best=best), with_digests=True)

        def new_frozen_name() -> str | None:
            directory.sweep()
            if not frozen or (self._frozen.holds(frozen) and directory.has(str(self._frozen.name))):
                return None
            return directory.free_name(f"frozen-{step}")

        name = hosts.from_first(new_frozen_name)
        if name or not frozen:
            self._frozen = _Frozen(name, {k: weakref.ref(x) for k, x in frozen.items()})
        metadata = contents.with_every_host(metadata, state.position)
        metadata = replace(metadata, frozen=self._frozen.name, settings=self.settings.to_store())
        drafts = ({directory.draft(name): frozen} if name else {}) | {directory.draft(step): arrays}
        size = sum(x.nbytes for own in drafts.values() for x in own.values() if not is_key(x))
        replay_cache.give_way(self._folder.local, _ROOM_FOR_A_SAVE * size)
        commit = functools.partial(self._commit, metadata, self._frozen, bool(name))
        self._pending = PendingSave(self._folder, drafts, commit), best
        return None if wait and not self.wait() else directory.path(step)

    def save_now(self, state: TrainState, *, in_a_fit: bool) -> Path | str:
        """Save for the user's own call, to which a failure is raised."""
        self.check_can_save()
        self.save(state, wait=False)
        if not self.wait(warns=False):
            raise OSError(f"{self._cannot_save(self.failure)} Make room, and save again.")
        self._saved_in_mid_step = state.counts.step if in_a_fit else None
        self._writer.settle()
        return self._folder.path(f"state/{state.counts.step}")

    def retry(self, state: TrainState) -> None:
        self._warned, self.failure = False, None
        if self.save(state, wait=True):
            self._writer.settle()

    def wait(self, *, together: bool = True, warns: bool = True) -> bool:
        """Whether the last save has succeeded. If not, it warns, and training goes on."""
        if self._pending is not None:
            (pending, best), self._pending = self._pending, None
            self.failure = pending.wait(together=together)
            if self.failure is None:
                self._best = best
            else:
                self._frozen = _Frozen()
                self._directory.new_drafts()
                if any(text in orbax_internals.reason(self.failure) for text in _NO_ROOM):
                    replay_cache.give_way(self._folder.local, math.inf)
            if hosts.is_first():
                self._directory.sweep()
        self._warn(self.failure if warns else None)
        return self.failure is None

    def _commit(self, metadata: Metadata, frozen: _Frozen, frozen_is_new: bool) -> None:
        directory, step = self._directory, metadata.step
        self._writer.flush()  # a checkpoint must never be ahead of the history
        if frozen_is_new:
            directory.commit(frozen.name)
        if frozen.name and not frozen.checksums:
            frozen.checksums = checksums(directory.path(frozen.name))
        own = checksums(directory.draft(step))
        directory.commit(step, replace(metadata, checksums=own, frozen_checksums=frozen.checksums))
        if self._writer.rewound_to is None:  # else the later ones can still be restored
            self._prune(metadata)
        self._writer.note_checkpoint(step)

    def _prune(self, newest: Metadata) -> None:
        best = [newest.best["step"]] if newest.best else []
        keep, retired = self._policy.keep or 0, list[Stored]()

        def chosen(steps: list[int]) -> list[int]:
            return steps[-keep:] + best + self._folder.spared(steps, FILE)

        def retire(stored: Stored) -> None:
            if not hosts.several():  # a replay needs it in each process
                self.retired.add(stored)
                retired.append(stored)

        with contextlib.suppress(Exception):  # a store is out of reach: the next save prunes
            self._directory.keep_only(chosen, retire)
        if retired:
            self.retired.thin(newest.step)

    def _read(self, live: LiveState, name: str, hint: RecoveryHint, *, best: bool) -> parking.Held:
        directory, stored = self._directory, self._directory.stored(name)
        metadata = stored.metadata
        entries = metadata.arrays | (metadata.evaluated if best else {})
        contents.check_fits(self._folder.path(f"state/{name}"), entries, live.value)
        at_hand = contents.unchanged(metadata.arrays, live.value.arrays())
        shared = {i for i, name in enumerate(live.value.graph.names) if name in at_hand}
        with (
            self._at_hand(lambda: directory.fetch(stored, hint)),
            directory.offering(stored, hint),
            parking.making_room(live, shared) as before,
        ):
            state = contents.read_state(directory.path(name), metadata, live.value, at_hand)
            state = self.settings.applied(metadata.settings, state)
            own = {k: x for k, x in state.arrays().items() if not is_shadow(k)}
            frozen = {k: weakref.ref(x) for k, x in own.items() if metadata.arrays[k]["frozen"]}
            if best:
                edited = state.edited or bool(state.evaluated)
                state = state.with_arrays(state.evaluated)._replace(evaluated={}, edited=edited)
            live.assign(state)
        self._frozen = _Frozen(metadata.frozen, frozen, metadata.frozen_checksums)
        self._best, self._saved, self.failure = state.best, (_fingerprint(state), 0.0), None
        return before

    @contextlib.contextmanager
    def _at_hand(self, bring: Callable[[], Path]) -> Iterator[None]:
        """Have `bring` fetch and verify a checkpoint: once for all, or for each local copy."""
        folder, apart = self._folder, has_own_copies(self._folder)
        try:
            (hosts.from_each if apart else hosts.from_first)(lambda: str(bring()))
            yield
        finally:
            if not hosts.is_first():
                folder.forget("state")

    def _warn(self, failure: Exception | None) -> None:
        if failure is not None and not self._warned:
            self._warned = True
            warn(
                f"{self._cannot_save(failure)} Training goes on, the earlier checkpoints are kept, "
                "and the save is tried again. After the fit, trainer.save() does so at once."
            )

    def _cannot_save(self, failure: Exception | None) -> str:
        text = orbax_internals.reason(failure)
        return f"A checkpoint could not be saved in {self._directory.path('')}: {text}."


def _fingerprint(state: TrainState) -> Any:
    """A value that differs between two states unless their checkpoints would be the same."""
    return state.revision, state.counts, state.unevaluated, state.changes, *map(bool, state.sums)
