"""One backfill from its first step to its last: where it goes, what it keeps, and what it says."""

import bisect
import contextlib
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from nbtrain import events
from nbtrain._checks import notice, warn
from nbtrain.engine import hosts
from nbtrain.engine.errors import UnreachableError
from nbtrain.engine.state import MetricAccumulator
from nbtrain.fit.hooks import Arrays, Hooks
from nbtrain.fit.recorder import Store
from nbtrain.fit.visits import check_has_rows
from nbtrain.replay.backfill.additions import Additions
from nbtrain.replay.backfill.ledger import Ledger, OtherCallError
from nbtrain.replay.backfill.rerun import Rerun
from nbtrain.replay.backfill.wish import Wish
from nbtrain.replay.past import Past
from nbtrain.replay.replayer import UNCONFIRMED
from nbtrain.replay.rereading import Rereader, rereading
from nbtrain.session.session import Session

_LEG_SECONDS = 0.5  # what is found in a leg is recorded at its end
_FIRST_LEG, _GROWTH = 16, 16
_NAMED_GAPS = 3


class Gap(NamedTuple):
    first: int
    last: int
    reason: str


def backfill(session: Session, trainer: Any, data: Any, arguments: dict[str, Any]) -> None:
    if hosts.several():
        raise RuntimeError(
            "backfill runs in one process. There it can evaluate the run's checkpoints: build the "
            "Trainer with resume=True, and pass eval_data with eval_every at their period."
        )
    past = Past.checked(session)
    wish = Wish.checked(past, **arguments)
    if not (session.handle.is_open and past.history.last):
        raise ValueError("There is no step to backfill yet. Fit first, or resume a run.")
    with rereading(past, data) as reader, past.replaying(is_making_room=True):
        if "examples" in wish.watch and reader.data is not None:
            check_has_rows(reader.data)
        session.mailbox.in_a_backfill = True
        try:
            with contextlib.closing(Ledger(past, wish)) as ledger:
                Filling(session, trainer, past, reader, wish, ledger).run()
        finally:
            session.mailbox.in_a_backfill = False


class Filling(Hooks):
    """Goes through the run once. Where the replay is not exact, it takes up the next stretch."""

    def __init__(
        self, session: Session, trainer: Any, past: Past, data: Rereader, wish: Wish, ledger: Ledger
    ) -> None:
        self._options, self._trainer, self._past, self._data = session.options, trainer, past, data
        self._history, self._wish, self._ledger = past.history, wish, ledger
        self._last = min(self._history.last, self._history.manifest.step)  # a restore hides steps
        if wish.only_evaluates and self._history.first_non_finite(skipped=False) == self._last:
            self._last -= 1
        self._ends = sorted({x for x in self._history.ends() if x < self._last} | {self._last})
        self._reruns = [Rerun(past, data, x, wish, session.options) for x in past.guesses()]
        self._rerun, self._length = self._reruns[0], float(_FIRST_LEG)
        self._has_whole_sums = False
        self._without_loss_fn: list[int] = []
        self._aside: Rerun | None = None  # for the states that a callback has changed
        self._unevaluated: list[int] = []

    @property
    def _additions(self) -> Additions:
        return self._ledger.additions

    def run(self) -> None:
        try:
            gaps = list(self._fill())
        except OtherCallError:
            self._ledger.start_over()
            gaps = list(self._fill())
        if gaps and not self._ledger.has_reached_any:
            raise UnreachableError(f"Nothing was backfilled. {gaps[0].reason}")
        if gaps:
            named = [f"{x.first:,} to {x.last:,}: {x.reason}" for x in gaps[:_NAMED_GAPS]]
            more = [f"and {len(gaps) - _NAMED_GAPS} more stretches."] * (len(gaps) > _NAMED_GAPS)
            warn("\n  ".join(["The backfill has left out these steps.", *named, *more]))
        if steps := sorted(set(self._unevaluated)):
            warn(
                f"The backfill has left out the evaluation at {len(steps):,} of its steps, from "
                f"{steps[0]:,} on. A callback changed the model or the functions just before, and "
                "the run has not kept that."
            )
        if steps := self._without_loss_fn:
            notice(
                f"between steps {min(steps):,} and {max(steps):,}, the run had another objective "
                "than loss_fn, so those steps lack its metrics."
            )

    def summaries(self, step: int, tensors: Arrays, histograms: Arrays) -> None:
        """A sum counts only if the replay has seen all its steps. The run keeps its own."""
        new = {key: tensors[key] for key in self._new_sums(tensors) if self._has_whole_sums}
        self._store().summaries(step, new, histograms)
        is_reset = not self._rerun.state.sums.tensors
        self._has_whole_sums |= is_reset
        self._ledger.resets += [step] * is_reset

    def _new_sums(self, tensors: Arrays) -> list[str]:
        own = self._rerun.keys_of_its_own() & self._ledger.keys_before
        found = [key for key in tensors if self._wish.asks_of_steps and key not in own]
        self._ledger.has_sums |= bool(found)
        return found

    def _fill(self) -> Iterator[Gap]:
        at, gap = self._ledger.first, None
        self._prove_the_sets()
        while at < self._last:
            reached, reason, is_local = self._fill_from(at)
            if gap is not None and reached > at:
                yield gap
                gap = None
            if reached == self._last:
                break
            self._ledger.miss_steps()
            at = self._next_start(reached, is_local)
            gap = (gap or Gap(reached + 1, at, reason))._replace(last=at)
        if gap is not None:
            yield gap

    def _fill_from(self, at: int) -> tuple[int, str, bool]:
        """How far any guess gets, why the first of those has stopped there, and whether a later
        state would help."""
        failure = None
        for rerun in self._reruns:
            self._rerun = rerun
            rerun.lose_the_way()
            self._ledger.begin_at(at)
            try:
                self._go_from(at)
                found = rerun.caveat() or UNCONFIRMED, rerun.needs_a_start()
            except UnreachableError as error:
                found = str(error), True
            self._ledger.give_up_the_rest()
            failure = found if failure is None or self._ledger.reached > at else failure
            if (at := self._ledger.reached) == self._last:
                break
        assert failure is not None
        return at, *failure

    def _go_from(self, at: int) -> None:
        rerun, ledger, is_first = self._rerun, self._ledger, True
        while at < self._last:
            start = at
            if self._wish.only_evaluates and ledger.reached == at:
                due = self._next_evaluation(at)
                if due is not None and self._evaluate_in_place(due, rerun):
                    ledger.keep(at := due, is_final=due == self._last)
                    continue
                start = max([at, *(x.step for x in self._past.starts if x.step < (due or 0))])
            rerun.arrive(start)
            if is_first:
                is_first, self._has_whole_sums = False, start == ledger.first
                rerun.live.update(sums=MetricAccumulator())
            at = self._leg(start)
            is_last = at == self._last or rerun.needs_a_start()
            certain = rerun.certain_until(is_last=is_last)
            if rerun.is_exact and certain >= at - 1:
                ledger.keep_rows(rerun.state.row_losses, self._data.feed)
            ledger.keep(certain, is_final=certain == self._last)
            if not rerun.is_exact or (is_last and certain < at):
                return

    def _leg(self, at: int) -> int:
        rerun, ledger, began = self._rerun, self._ledger, time.monotonic()
        end = self._ends[bisect.bisect(self._ends, at)]
        stops = end, self._history.next_stop(at), at + self._length, ledger.next_stop(at)
        last, rows = int(min(stops)), ledger.rows_at(at, rerun.state.row_losses)
        rerun.live.update(row_losses=rows)
        self._ledger.show_progress(at, self._last)
        for event in rerun.leg(last, self, ends_a_fit=last == end):
            if not isinstance(event, events.Evaluation) or rerun.sees_what_the_fit_saw(event.step):
                self._take(event)
            elif event.name == next(iter(self._wish.sets)):
                self._aside = self._aside or rerun.another()
                if not self._evaluate_in_place(event.step, self._aside):
                    self._unevaluated.append(event.step)
        if self._wish.loss_fn is not None and not rerun.wished.takes_loss_fn(rerun.train):
            self._without_loss_fn += [at + 1, last] * rerun.is_exact
        self._additions.vouch_for(rerun.keys_of_its_own())
        self._new_sums(rerun.state.sums.tensors)
        rate = (last - at) / (time.monotonic() - began)
        self._length = max(1, min(rate * _LEG_SECONDS, _GROWTH * self._length))
        return rerun.state.counts.step

    def _take(self, event: events.Event) -> None:
        if isinstance(event, events.Chunk) and self._wish.asks_of_steps:
            self._store().chunk(event, self._options.replicas_every)
        elif isinstance(event, events.Evaluation):
            self._store().evaluation(event)
            self._ledger.note_a_call(self, event.step)
        for callback in self._wish.callbacks if self._rerun.is_exact else ():
            is_heard_again = not callback._period and event.step <= self._ledger.done_before
            if callback._wants(event) and not is_heard_again:
                self._rerun.live.lend()
                with self._past.showing(self._rerun.state), self._ledger.hearing():
                    callback(self._trainer, event)
                if callback._period:
                    self._ledger.note_a_call(callback, event.step)

    def _prove_the_sets(self) -> None:
        """Under a name that the run has used, other data is refused before anything is replayed."""
        sets = self._wish.sets if self._wish.loss_fn is None else ()
        known = set().union(*(self._history.evaluated(name, backfilled=True) for name in sets))
        stored = (x.step for x in (self._past.own_state(), *self._past.starts))
        if (step := max(known.intersection(stored), default=0)) > max(0, self._ledger.done_before):
            self._rerun = self._reruns[-1]
            for event in self._rerun.evaluations_in_place(step) or ():
                self._store().evaluation(event)
            self._additions.take(step)
            self._additions.drop()

    def _evaluate_in_place(self, step: int, rerun: Rerun) -> bool:
        self._ledger.show_progress(step, self._last)
        found = rerun.evaluations_in_place(step)
        for event in found or ():
            self._take(event)
        return found is not None

    def _next_evaluation(self, at: int) -> int | None:
        """The first step after this one that is to be evaluated, if that can be told."""
        end = self._ends[bisect.bisect(self._ends, at)]
        while at < end:
            stretch = self._history.stretch_after(at)
            period, offset = self._wish.eval_every or (stretch and stretch.eval_every), 0
            if stretch is not None and not period:
                position = stretch.position or {}
                period = stretch.steps_per_epoch or position.get("length")
                done = stretch.epoch_step if stretch.steps_per_epoch else position.get("index", 0)
                offset = stretch.step - done
            if not period:
                return None
            due, following = at + period - (at - offset) % period, self._history.next_stretch(at)
            if due <= following:
                return min(due, end)
            at = int(following)
        return end

    def _next_start(self, reached: int, is_local: bool) -> int:
        """The next stored state that may be of use after a failure, or else the last step."""
        least = reached + 1 if is_local else self._history.next_stretch(reached)
        later = (one.step for one in self._past.starts if least <= one.step < self._last)
        return min(later, default=self._last)

    def _store(self) -> Store:
        return Store(self._additions, self._rerun.executor)
