"""Which members of a sweep are still in the running, and how far the next round takes them."""

import contextlib
import math
import re
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from nbtrain._checks import notice, suggest
from nbtrain.checkpoints.directory import CheckpointDirectory
from nbtrain.session.updates import Functions
from nbtrain.tracking.format import records
from nbtrain.tracking.format.config import flatten, plain_config
from nbtrain.tracking.format.manifest import Manifest, this_writer
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.manage.sweep_folder import SweepFolder, SweepState
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import folder_writer, ownership

_HALTS = 1 / 8, 1 / 4, 1 / 2  # shares of the budget


@dataclass(eq=False)
class Member:
    """One config. Its `name` is the one that the sweep gave its run, even after a rename."""

    name: str
    config: dict[str, Any]
    source: RunSource | None = None  # once the run exists
    error: Exception | None = None
    updated: Functions | None = None  # if `update` has replaced those that `make` gives

    @property
    def status(self) -> str | None:
        if self.error is not None:
            return "failed"
        return None if self.source is None else self.source.manifest().status


class Rounds:
    """A sweep's progress, which its folder keeps. The folder appears with the first run."""

    def __init__(
        self, root: Folder, name: str, members: list[Member], prune: tuple[str, str] | None
    ) -> None:
        self.root, self.name, self.members, self.goal = root, name, members, prune
        self._folder: SweepFolder | None = None
        self._alive = list(members)

    @property
    def folder(self) -> SweepFolder:
        if self._folder is None:
            self._take(SweepFolder.create(self.root, self.name))
        assert self._folder is not None
        return self._folder

    def end(self) -> None:
        if self._folder is not None:
            self._folder.state.writer = {}
            with contextlib.suppress(OSError):  # it only tells the list of runs
                self._folder.save()

    def resume(self) -> None:
        """Find the members' runs in the newest sweep of this name, if there is one."""
        if (folder := SweepFolder.newest(self.root, self.name)) is None:
            return
        self._take(folder)
        folder.take_stop()
        folder.save()
        given = {run_id: name for name, run_id in folder.state.runs.items()}
        runs = {given.get(one.known.id, one.known.base_name): one for one in self._runs()}
        _match(self.members, runs)
        dropped = set(folder.state.dropped)
        self._alive = [x for x in self.members if x.name not in dropped and x.status != "diverged"]

    def halts(self) -> list[float | None]:
        """The share of the budget for each round that is left. The last has none."""
        count = min(len(_HALTS), int(math.log2(len(self.members)))) if self.goal else 0
        state = self._folder.state if self._folder else SweepState(self.name)
        return [*_HALTS[len(_HALTS) - count :][state.rounds :], None]

    def alive(self) -> Iterator[Member]:
        """The members of this round, each as its turn comes."""
        return (member for member in list(self._alive) if self._is_there(member))

    def sources(self) -> list[RunSource]:
        return [member.source for member in self.members if member.source is not None]

    def enrol(self, member: Member, run: Folder) -> RunSource:
        if member.source is None or member.source.folder.local != run.local:
            member.source = RunSource.open(run)  # through its newest writer's local copy
        if self.folder.state.runs.get(member.name) != member.source.known.id:
            self.folder.state.runs[member.name] = member.source.known.id
            self.folder.save()

        return member.source

    def fail(self, member: Member, error: Exception) -> None:
        """Note a member's error. It gets a run even if it has failed before its first step."""
        member.error = error
        if member.source is None:
            settings = plain_config(member.config)
            made = ownership.new_run(self.folder.folder, member.name, settings, "trainer", [])
            writer = folder_writer.FolderWriter(*made)
            writer.report(error=f"{type(error).__name__}: {error!s:.500}")
            writer.release("failed")
            self.enrol(member, writer.folder)

    def prune(self, halted: list[Member]) -> None:
        """End a round. Only those that have halted go on, and of all, at most the better half."""
        assert self.goal is not None
        key, mode = self.goal
        runs = {
            x: RunSource.open(x.source.folder) for x in halted if self._is_there(x) and x.source
        }
        known = {name for run in runs.values() for name in run.manifest().summary}
        if runs and key not in known:
            raise ValueError(f"prune watches {key!r}, which no member has. {suggest(key, known)}")
        ranked = sorted(runs, key=lambda member: _score(runs[member], key, mode))
        kept = ranked[: math.ceil(len(self._alive) / 2)]
        self._alive = [member for member in self._alive if member in kept]
        self.folder.state.rounds += 1
        self.drop(ranked[len(kept) :])

    def drop(self, members: list[Member]) -> None:
        self.folder.state.dropped += [member.name for member in members]
        self.folder.save()
        for member in members:
            self.retire(member)

    def note_temporary(self, member: Member, step: int) -> None:
        """The checkpoint at this step is saved only to bring the member to its next round."""
        self.folder.state.temporary.setdefault(member.name, []).append(step)
        self.folder.save()

    def retire(self, member: Member) -> None:
        """Let go of what was kept for a member's next round."""
        member.updated = None
        if member.source is None or not (steps := self.folder.state.temporary.get(member.name)):
            return
        writer = folder_writer.resume(member.source.folder, "trainer")
        directory = CheckpointDirectory(writer.folder)
        directory.keep_only(lambda saved: set(saved) - set(steps))
        writer.report(checkpoint=max(directory.survey()[0], default=None))
        writer.release(writer.status)
        del self.folder.state.temporary[member.name]
        self.folder.save()

    def _take(self, folder: SweepFolder) -> None:
        self._folder = folder
        folder.state.count, folder.state.writer = len(self.members), this_writer()

    def _runs(self) -> list[RunSource]:
        found = (RunSource(*pair) for pair in catalog.Search(1).runs(self.folder.folder))
        return [source for source in found if not source.is_abandoned()]

    def _is_there(self, member: Member) -> bool:
        """Follow a member's run if it was renamed. One that was deleted leaves the sweep."""
        if member.source is None:
            return True
        run_id, found = member.source.known.id, catalog.read(member.source.folder)
        if found is None or found.id != run_id:
            member.source = next((one for one in self._runs() if one.known.id == run_id), None)
        if member.source is None:
            notice(f"the run of {member.name} was deleted, so the sweep goes on without it.")
            self.drop([member])
        return member.source is not None


def _match(members: list[Member], runs: dict[str, RunSource]) -> None:
    """Give each member its run. The settings count first, as a name's digits depend on the other
    members. A run that has only the name is taken last, and its resume then checks the config."""
    for member in members:
        if member.name in runs and _is_of(member, member.name, runs[member.name].known):
            member.source = runs.pop(member.name)
    for member in (one for one in members if one.source is None):
        if name := next((k for k, x in runs.items() if _is_of(member, k, x.known)), None):
            member.name, member.source = name, runs.pop(name)
    taken = {one.name for one in members if one.source is not None}
    for member in (one for one in members if one.source is None):
        while member.name in taken:
            member.name += "-2"
        member.source = runs.pop(member.name, None)


def _is_of(member: Member, name: str, run: Manifest) -> bool:
    """Whether a run has the member's settings, whose order and spelling may have changed."""
    own, stored = flatten(plain_config(member.config)), flatten(run.config)
    named = (key for key in stored if re.search(rf"[-,]{re.escape(key)}=", name))
    return all(stored.get(k, ...) == x for k, x in own.items()) and own.keys() >= set(named)


def _score(run: RunSource, key: str, mode: str) -> float:
    """The last value, turned so that lower is better."""
    series = run.reader().series(records.SCALAR, key)
    value = math.nan if series is None else float(records.as_floats(series.values[-1:])[0])
    return math.inf if math.isnan(value) else value if mode == "min" else -value
