"""One sweep from start to end: whose turn it is, who is pruned, and how it stops."""

import math
import signal
from collections import deque

from nbtrain._checks import notice, suggest, warn
from nbtrain.api.member import Member, Plan
from nbtrain.api.shared_settings import SharedSettings
from nbtrain.fit.commands import Stop
from nbtrain.session.runners.signals import Interrupted, SignalCatcher
from nbtrain.tracking.manage.source import RunSource
from nbtrain.tracking.manage.sweep_folder import SweepFolder
from nbtrain.tracking.read import catalog
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write import provenance
from nbtrain.views.hosts import environment
from nbtrain.views.hosts.sweep_display import SweepDisplay

MAX_AT_ONCE = 32
_HALTS = 1 / 8, 1 / 4, 1 / 2


class SweepDriver:
    def __init__(self, plan: Plan, members: list[Member], root: Folder, display: str) -> None:
        self._plan, self._members, self._root = plan, members, root
        self._display = SweepDisplay(display, len(members))
        self._made: list[Member] = []  # those that have a Trainer
        self._at_once = 1
        self._one_by_one = False
        self._has_trained = self._stopping = False
        self._signal = 0

    def run(self, *, resume: bool) -> list[RunSource]:
        plan = self._plan
        earlier = SweepFolder.newest(self._root, plan.name) if resume else None
        found = catalog.Search(1).runs(earlier.folder) if earlier else ()
        sources = (RunSource(*pair) for pair in found)
        runs = {one.known.base_name: one for one in sources if not one.is_abandoned()}
        for member in self._members:
            member.source = runs.pop(member.name, None)
        for member in (one for one in self._members if one.source is None):
            if name := next((k for k, x in runs.items() if member.is_its_run(x.known)), None):
                member.name, member.source = name, runs.pop(name)
        dropped = set(earlier.state.dropped if earlier else ())
        alive = [x for x in self._members if x.name not in dropped and _status(x) != "diverged"]
        self._make_the_first(alive)
        self._folder = folder = earlier or SweepFolder.create(self._root, plan.name)
        folder.take_stop()
        rounds = min(len(_HALTS), int(math.log2(plan.count))) if plan.prune else 0
        halts = _HALTS[len(_HALTS) - rounds :][folder.state.rounds :]
        catcher = SignalCatcher(self._on_signal)
        with catcher.catching(), provenance.collected_once():
            try:
                for halt in (*halts, None):
                    self._train(alive, halt)
                    if self._stopping:
                        break
                    alive = self._prune(alive) if halt else []
            finally:
                self._was_stopped = self._stopping
                self._stop()
                for member in [one for one in self._made if one.is_training]:
                    while member.is_training:
                        self._give_a_turn(member)
                self._display.close(self._sources())
        self._tell()
        return self._sources()

    def _make_the_first(self, members: list[Member]) -> None:
        """As many as fit in memory, before any trains: an error in `make` shows at once."""
        room = 1.0
        for member in members[:MAX_AT_ONCE]:
            try:
                is_made = self._make(member)
            except Exception as error:
                environment.add_note(
                    error, f"nbtrain: this came from make for {member.name}. Nothing was trained."
                )
                raise
            if (
                not is_made
                or self._one_by_one
                or (room := room - (own := member.share_of_memory())) < own
            ):
                break
        self._at_once = 1 if self._one_by_one else max(1, len(self._made))

    def _make(self, member: Member) -> bool:
        """False if it must wait: `make` has set something that those made before may read."""
        shared = SharedSettings(self._plan.make)
        member.make(self._made)
        if not self._one_by_one and (names := shared.changed()):
            self._one_by_one, self._at_once = True, 1
            notice(
                f"make sets {names[0]!r}, which all members share, so they train one after "
                "another. To have them take turns, keep such values inside of make."
            )
            if self._made:
                shared.restore()
                member.release()
                return False
        self._made.append(member)
        return True

    def _train(self, members: list[Member], halt: float | None) -> None:
        """Each up to its halt or its end. A member begins when all before it have had a turn."""
        waiting = deque(sorted(members, key=lambda member: member.trainer is None))
        turns: deque[Member] = deque()
        while turns or (waiting and not self._stopping):
            for member in list(turns):
                self._give_a_turn(member)
                if not member.is_training:
                    turns.remove(member)
            while waiting and len(turns) < self._at_once and not self._stopping:
                if self._begin(member := waiting.popleft(), halt, waiting):
                    self._give_a_turn(member)
                    turns.extend([member] * member.is_training)
                    for other in [one for one in turns if one.is_ending and one is not member]:
                        self._give_a_turn(other)
                        turns.remove(other)

    def _begin(self, member: Member, halt: float | None, waiting: deque[Member]) -> bool:
        try:
            if member.trainer is None:
                idle = [one for one in self._made if not one.is_training]
                for one in idle[: max(0, len(self._made) + 1 - self._at_once)]:
                    self._release(one)  # it has halted, and is resumed from its checkpoint
                if not self._make(member):
                    waiting.appendleft(member)
                    return False
            member.begin(self._folder.folder, halt)
        except Exception as error:
            self._fail(member, error)
        if not member.is_training:
            self._release(member)
        return member.is_training

    def _give_a_turn(self, member: Member) -> None:
        if self._folder.take_stop():
            self._stop()
        if self._stopping:
            member.stop()
        try:
            member.take_turn()
        except Exception as error:
            self._fail(member, error)
        self._has_trained |= bool(member.trainer and member.trainer.step)
        if member.was_stopped:
            self._drop([member])
        if not (member.is_training or member.has_halted):
            self._release(member)
        if member.source is not None:
            self._display.show(self._sources(), member.source, is_over=member.trainer is None)

    def _fail(self, member: Member, error: Exception) -> None:
        """What the first member fails of before its first step, all would."""
        if not self._has_trained and not (member.trainer and member.trainer.step):
            environment.add_note(
                error, f"nbtrain: this came from {member.name}, before any member had trained."
            )
            raise error
        member.fail(error, self._folder.folder)

    def _prune(self, members: list[Member]) -> list[Member]:
        """One that has met its budget at the halt has nothing left to be spared."""
        assert self._plan.prune is not None
        halted, key = [one for one in members if one.has_halted], self._plan.prune[0]
        known = {name for one in halted if one.source for name in one.source.manifest().summary}
        if halted and key not in known:
            raise ValueError(f"prune watches {key!r}, which no member has. {suggest(key, known)}")
        ranked = sorted(halted, key=Member.score)
        kept = ranked[: math.ceil(len(members) / 2)]
        self._folder.state.rounds += 1
        self._drop(ranked[len(kept) :])
        return [member for member in members if member in kept]

    def _drop(self, members: list[Member]) -> None:
        self._folder.state.dropped += [member.name for member in members]
        self._folder.save()
        for member in members:
            member.has_halted = member.was_stopped = False
            self._release(member)

    def _release(self, member: Member) -> None:
        member.release()
        self._made = [one for one in self._made if one is not member]

    def _sources(self) -> list[RunSource]:
        return [member.source for member in self._members if member.source is not None]

    def _on_signal(self, stop: Stop) -> None:
        self._signal = max(self._signal, stop.signal)
        self._stop()

    def _stop(self) -> None:
        self._stopping = True
        for member in self._made:
            member.stop()

    def _tell(self) -> None:
        for status in "diverged", "failed":
            if own := [
                x for x in self._members if _status(x) == status or (x.error and status == "failed")
            ]:
                names = ", ".join(one.name for one in own[:5]) + ", ..." * (len(own) > 5)
                cause = (
                    f" The first with {own[0].error!r:.300}. resume=True tries them again."
                    if own[0].error
                    else ""
                )
                warn(f"{len(own)} of {len(self._members)} members have {status}: {names}.{cause}")
        if not self._was_stopped:
            return
        stopped = f"To go on, call sweep again with name={self._plan.name!r}, resume=True."
        if self._signal == signal.SIGINT and environment.kernel() is not None:
            raise Interrupted(f"The sweep was interrupted. {stopped}")
        notice(f"the sweep has stopped. {stopped}")
        if self._signal:
            signal.raise_signal(self._signal)


def _status(member: Member) -> str | None:
    return None if member.source is None else member.source.manifest().status
