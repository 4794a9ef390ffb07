"""A replay that also does what a backfill asks for, one leg of steps at a time."""

import contextlib
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from nbtrain import events
from nbtrain.checkpoints.contents import MismatchError
from nbtrain.engine import digests
from nbtrain.engine.execute import evaluation, results
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.live import LiveState
from nbtrain.engine.step.steps import Steps
from nbtrain.fit.hooks import Hooks
from nbtrain.fit.loop import Fit
from nbtrain.fit.options import TrainerOptions
from nbtrain.replay.backfill.additions import other_value
from nbtrain.replay.backfill.observer import Observer
from nbtrain.replay.backfill.wish import OTHER_LOSS, Wish, WishedSteps
from nbtrain.replay.past import Past, Start
from nbtrain.replay.replayer import Replay
from nbtrain.replay.rereading import Rereader
from nbtrain.session.journal import Setup
from nbtrain.session.recipe import describing
from nbtrain.tracking.format import recipe, records


class Rerun(Replay):
    """Its events are those of the fit that the user wishes for, and its state is the run's."""

    def __init__(
        self, past: Past, data: Rereader, guess: Setup, wish: Wish, options: TrainerOptions
    ) -> None:
        super().__init__(past, data, guess)
        self._wish, self._own_options, self.wished = wish, options, WishedSteps(wish, past)
        self._observer: tuple[Steps, Observer] | None = None
        self._recipes = recipe.by_step(self._history.reader.notes(records.RECIPE))
        self._objectives: dict[object, bool] = {}
        self._is_lost = True  # its state leads to no other step
        # The fit's limit holds where its own sets are evaluated again.
        self._limit = (self._history.manifest.last_fit or {}).get("eval_batches")
        own = [x for x in wish.sets if self._limit and self._history.evaluated(x, backfilled=False)]
        if 0 < len(own) < len(wish.sets):
            raise ValueError(
                f"The fit's eval_batches={self._limit} holds for {own[0]!r}, and not for a new "
                "set. Backfill them in two calls."
            )
        self._limit = self._limit if own else None

    @property
    def live(self) -> LiveState:
        return self._live

    @property
    def executor(self) -> Executor:
        """The one whose programs have made the newest events."""
        assert self._executor is not None
        is_current = self._observer and self._observer[1].mover is self._executor
        return self._observer[1] if self._observer and is_current else self._executor

    def certain_until(self, *, is_last: bool) -> int:
        """The last step whose values, and the state after which, are known to be the run's.

        Where the data may have changed, they wait for the next digest. If the run has none, or the
        replay parts before it, the next step's loss vouches for an update.
        """
        if self._is_unconfirmed or self._doubts:
            return -1
        if self._parted:
            return min(self._parted) - 2
        if self._other_state is not None:
            return -1
        step = self.state.counts.step
        if not self._is_unrecorded or is_last:
            return step
        return step - 1 if self._history.next_digest(step + 1) is None else -1

    def sees_what_the_fit_saw(self, step: int) -> bool:
        """Whether this is the state that the step's evaluation had, after its callbacks."""
        edited = self._history.edited.get(step)
        return edited is None or edited == digests.of_arrays(self.state.seen_by_evaluation())

    def needs_a_start(self) -> bool:
        """Whether the state was changed from outside before the next step."""
        stretch = self._history.stretch_after(step := self.state.counts.step)
        return stretch is not None and stretch.edited and stretch.step == step

    def another(self) -> "Rerun":
        return Rerun(self.past, self.data, self._guess, self._wish, self._own_options)

    def lose_the_way(self) -> None:
        self._is_lost = True

    def arrive(self, step: int) -> None:
        """Go to the state that the next step saw."""
        is_there = not self._is_lost and self.state.counts.step == step
        is_kept = any(one.step == step for one in self.past.starts)
        if self._is_lost:
            self._start(step, afresh=True)
        elif is_there and is_kept and self.needs_a_start():
            own = self.state
            self._start(step, afresh=True)
            self._live.update(sums=own.sums, row_losses=own.row_losses)
        self._is_lost = False
        self.go_to(step)
        self._live.update(unevaluated=())

    def leg(self, last: int, hooks: Hooks, *, ends_a_fit: bool) -> Iterator[events.Event]:
        """The events up to this step, for as long as they agree with the record."""
        wish, first = self._wish, self.state.counts.step + 1
        if wish.loss_fn is not None:
            self.wished.check(self.data.next_slice(self.state).spec)
        options = self._options_to(last)
        if not self.is_exact:
            return
        steps, schedule = self.wished.instead_of(self.train, self.setup.eval), options.schedule
        options = replace(
            options,
            steps=steps,
            schedule=replace(
                schedule,
                eval_every=wish.eval_every or schedule.eval_every,
                pauses=tuple(one._period for one in wish.callbacks),
                ends_a_fit=ends_a_fit,
            ),
            eval_feeds=wish.sets,
            eval_batches=self._limit,
            summarize=self._own_options.summarize,
            watch_weights="weights" in wish.watch,
            is_heard=bool(wish.callbacks),
            synchronous=bool(wish.callbacks),
        )
        observer, checked = self._observer_for(steps), first - 1
        for event in self._events_of(Fit(self.executor, options, self._sizers, hooks)):
            if isinstance(event, events.Chunk) and observer is None:
                self._check(event.step, event.metrics, event.replicas)
            elif isinstance(event, events.Chunk) and observer is not None:
                checked = self._check_the_mover(observer, checked)
            if self.is_exact or isinstance(event, events.Chunk):
                yield event
        self._check_the_state(first)

    def keys_of_its_own(self) -> set[str]:
        """The metrics and tensors of the run's own programs."""
        assert self._executor is not None
        return {key for one in self._executor.trained for key in (*one.means, *one.tensors)}

    def evaluations_in_place(self, step: int) -> list[events.Evaluation] | None:
        """The evaluations of a state that is stored as this step's saw it, if there is one, and
        if the Trainer's objective is the one that the step had."""
        stretch = self._history.stretch_after(step - 1)
        for start in (x for x in (self.past.own_state(), *self.past.starts) if x.step == step):
            if self._has_the_objective(self._setup_of(stretch), step) and self._stands_on(start):
                own, counts = self.wished.instead_of(self.train, self.setup.eval), self.state.counts
                found = []
                for name, feed in self._wish.sets.items():
                    sent = evaluation.dispatch_pass(self.executor, own.eval, feed, self._limit)
                    summarize = self._own_options.summarize
                    found.append(evaluation.read_pass(sent, name, counts, summarize, False))
                return found
        return None

    def _stands_on(self, start: Start) -> bool:
        stretch, self._is_lost = self._history.stretch_after(start.step - 1), True
        try:
            self._start_from(start._replace(has_begun=True), stretch)
        except (MismatchError, OSError):
            return False
        if start.step in self._history.edited:
            return self.sees_what_the_fit_saw(start.step)
        if (recorded := self._history.digests.get(start.step)) is None:
            self._is_lost = self.state.edited or self.needs_a_start()
        else:
            self._is_lost = recorded != digests.of_arrays(self.state.arrays())
        return not self._is_lost

    def _has_the_objective(self, setup: Setup, step: int) -> bool:
        """Without a replay, nothing else tells that the model's code is what it was."""
        then, live = recipe.in_force(self._recipes, step), self.past.live
        stored = {k: x for k, x in then.values.items() if k in ("objective", "constants")}
        if (key := (setup.train, repr(stored))) not in self._objectives:
            self._objectives[key] = False
            for feed in filter(None, (*self._wish.sets.values(), self.data.feed)):
                with contextlib.suppress(Exception):  # a set may lack the training's columns
                    spec = feed.spec()
                    assert spec is not None
                    forward = describing.forward_at(setup.train, live, spec, then.batch)
                    now = describing.objective_of(setup.train, live, forward)
                    self._objectives[key] = now == stored
                    break
        return self._objectives[key]

    def _observer_for(self, steps: Steps) -> Observer | None:
        assert self._executor is not None
        if steps.train is self.train:
            self._observer = None
        elif self.executor is self._executor or (self._observer and self._observer[0] is not steps):
            guard = self._made_for[-1]
            observer = Observer(self._executor, self.train, self._history, guard=guard)
            self._observer, observer.tolerance = (steps, observer), self.wished.tolerance
        return self._observer and self._observer[1]

    @np.errstate(all="ignore")
    def _check_the_mover(self, observer: Observer, checked: int) -> int:
        """Compare the steps that it has made since that one. Returns the last of them."""
        if observer.made:
            readout, observer.made = results.read(observer.made), []
            checked += len(readout.rows)
            self._check(checked, readout.per_step(), readout.per_step_and_replica())
        if observer.redefined == "loss" and self.is_exact:
            raise ValueError(OTHER_LOSS)
        if observer.redefined and self.is_exact:
            raise other_value(observer.redefined, "loss_fn computes it in another way")
        return checked
