"""All that one Trainer owns: its state, its run, and the fit that moves them on."""

import contextlib
import dataclasses
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from nbtrain._checks import notice, warn
from nbtrain.checkpoints.settings import Settings
from nbtrain.engine import hosts
from nbtrain.engine.data.feed import Feed
from nbtrain.engine.data.position import open_feed
from nbtrain.engine.data.spec import BatchSpec
from nbtrain.engine.execute import evaluation, inspection, sizing
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.inspection import DryRun
from nbtrain.engine.execute.program_set import EarlierCalls
from nbtrain.engine.execute.weight_stats import non_finite_weights
from nbtrain.engine.live import LiveState
from nbtrain.engine.models.adapter import ModelAdapter
from nbtrain.engine.step.steps import TrainStep
from nbtrain.events import Evaluation
from nbtrain.fit.args import FitArgs
from nbtrain.fit.callbacks import check_callbacks
from nbtrain.fit.loop import Fit
from nbtrain.fit.options import FitOptions, TrainerOptions, fit_options
from nbtrain.fit.pending import SKIP_WINDOW
from nbtrain.fit.schedule import ChunkSizer, Sizers
from nbtrain.fit.without_data import evaluation_data, has_no_data, training_data
from nbtrain.session.journal import Journal
from nbtrain.session.last_fit import LastFit
from nbtrain.session.recipe.book import RecipeBook
from nbtrain.session.resume import Resumable, RunSpec
from nbtrain.session.run_handle import RunHandle
from nbtrain.session.run_hooks import RunHooks
from nbtrain.session.runners.background import BackgroundRunner
from nbtrain.session.runners.mailbox import Mailbox
from nbtrain.session.runners.reader import ReaderRunner
from nbtrain.session.runners.runner import Runner
from nbtrain.session.updates import Update, Updater
from nbtrain.tracking.format import changes, records
from nbtrain.tracking.manage import replay_cache
from nbtrain.views.hosts import notebook
from nbtrain.views.hosts.display import Display

T = TypeVar("T")
everyone: weakref.WeakSet["Session"] = weakref.WeakSet()


class Session:
    """The owner of a state and its run. Any thread may call it: see `Mailbox`."""

    def __init__(
        self,
        live: LiveState,
        options: TrainerOptions,
        spec: RunSpec,
        settings: Settings,
        resumable: Resumable | None = None,
    ) -> None:
        self.live, self.options = live, options
        self.handle = RunHandle(live, spec, settings, resumable)
        self._earlier, self.sizers = EarlierCalls(), Sizers(ChunkSizer)
        self._take_parts(settings.accumulate)
        self.updater = Updater(live, self.handle, options.steps, self._earlier)
        self.journal = Journal(live, self.handle, options.steps)
        self.recipes = RecipeBook(live, self.handle, is_resumed=resumable is not None)
        self.recipes.is_guarded = resumable is not None and not resumable.is_forced
        self.mailbox, self.last_fit = Mailbox(), LastFit(resumable and resumable.open_fit)
        self.runner: Runner | None = None  # of the running fit, or else of the last
        everyone.add(self)

    def executor(self, *, guard: bool = False) -> Executor:
        """A new one for each call, so that each traces the user's code as it is then."""
        return Executor(self.live, self._earlier, guard=guard)

    def prepare_fit(
        self,
        given: FitArgs,
        *,
        has_reader: bool = False,
        halt: float | None = None,
        display: Display | None = None,
    ) -> Runner | None:
        """The runner for a fit, or None if there is nothing to do. A sweep gives its `display`, and
        as `halt` the share of the budget at which it prunes."""
        live, handle, before = self.live, self.handle, self.runner
        self.end_previous_fit("fit")
        self.check()
        replay_cache.given_budget()
        if before and before.outcome == "finished":
            self.last_fit.finish()
        args = self.last_fit.completed(given, live)
        args = dataclasses.replace(args, callbacks=check_callbacks(args.callbacks))
        options = fit_options(self.options, args, live, handle.feeds, has_reader, halt)
        self._retry_a_failed_save()
        if not self._has_work(options):
            if self.recipes.is_guarded and not options.feed.one_shot:
                self.recipes.pass_by(options.steps.train, open_feed(options.feed.data, live).spec())
            if options.display in ("widget", "static") and live.value.counts.step:
                notebook.show([handle.open()], compare=False, display="widget")  # as the cell had
                notebook.mark_shown(handle.open())
            return None
        if before and before.status.divergence and before.options.stop_on_nan & options.stop_on_nan:
            handle.check_finite("training cannot go on from them")
        self._warn_of_past_skips(options.schedule.skipped)
        if handle.settings.is_unsized:
            live.pull()
            with handle.failing_early():
                self._choose_parts(options.feed.spec(), guard=options.guard)
        if options.guard and handle.is_open:
            skipped = hosts.from_first(self._skipped_lately)
            options = dataclasses.replace(options, skipped_before=tuple(skipped))
        options = dataclasses.replace(options, stored=self.last_fit.begin(args, options))
        executor = self.executor(guard=options.guard)
        hooks = RunHooks(executor, options, self.journal, self.updater, self.recipes, display)
        kind = BackgroundRunner if args.background else ReaderRunner if has_reader else Runner
        fit = Fit(executor, options, self.sizers, hooks)
        self.runner = kind(fit, hooks, self.mailbox, args.callbacks)
        return self.runner

    def end_previous_fit(self, action: str) -> None:
        self.mailbox.check_may(action)
        if self.runner is not None:
            self.runner.give_way(action)

    def check(self) -> None:
        """Raise unless the devices can compute, and the run is still this session's."""
        self.live.mesh.check_runnable()
        self.handle.check()

    def save(self) -> Path | str:
        def save() -> Path | str:
            self.check()
            watched = self.runner is not None and self.runner.options.stop_on_nan
            return self.handle.save(in_a_fit=self.mailbox.in_a_fit, only_if_finite=watched)

        return self.mailbox.call("save", save)

    def restore(self, which: object) -> None:
        self.end_previous_fit("restore")
        self.mailbox.call("restore", lambda: self.updater.restore(which))

    def update(self, update: Update) -> None:
        mailbox = self.mailbox
        mailbox.call("update", lambda: self.updater.apply(update, in_a_fit=mailbox.in_a_fit))
        self.recipes.is_guarded &= update.loss_fn is None

    def evaluate(self, data: Any, limit: int | None, record: str | None) -> Evaluation:
        def read(executor: Executor) -> Evaluation:
            live, options = executor.live, self.options
            feed = open_feed(self.evaluation_data(data), live)
            if record is not None and live is self.live:
                live.pull()
                self.recipes.check(options.steps.train, feed.spec())
            sent = evaluation.run_pass(executor, options.steps.eval, feed, limit)
            name, counts = record or "eval", live.value.counts
            result = evaluation.read_pass(sent, name, counts, options.summarize, False)
            if record is not None:
                self.handle.record(result, executor)
            return result

        return self.read("evaluate", read)

    def evaluation_data(self, given: Any) -> Any:
        """The data of an evaluation outside a fit, or what stands for none."""
        steps, decided = self.options.steps, has_no_data(self.live.value)
        has_data = given is not None if decided is None else not decided
        if (found := evaluation_data(given, steps, is_asked_for=True, has_data=has_data)) is None:
            raise TypeError(f"There is no data, and {steps.eval.function} takes a batch. Pass it.")
        return found

    def assign(self, name: str, tree: Any) -> None:
        """Replace a pytree's "model" or "state"."""

        def assign() -> None:
            self.live.push()
            self.live.adapter.assign(name, tree)
            self.live.pull()

        self.mailbox.call(f"assign to {name}", assign)

    def read(self, action: str, read: Callable[[Executor], T]) -> T:
        """Beside a fit that moves on, it reads a snapshot, so that neither waits for the other."""
        if not self.mailbox.is_beside_a_fit:
            return read(self.executor())
        if self.runner is not None and self.runner.is_paused:  # the model may be edited
            return self.mailbox.call(action, lambda: read(self.executor()))
        return read(Executor(self.live.snapshot()))

    def dry_run(self, data: Any, *, guard: bool) -> DryRun:
        def look(feed: Feed) -> DryRun:
            if self.handle.settings.is_unsized:
                with contextlib.suppress(MemoryError):  # then it shows that the whole does not fit
                    self._choose_parts(feed.spec(), guard=guard)
                self.handle.settings.is_unsized = True  # the first fit may have other data
            return inspection.dry_run(self.executor(guard=guard), self.options.steps.train, feed)

        return self.at_a_batch("dry_run", data, look)

    def lasting_adapter(self) -> ModelAdapter:
        """A pytree's adapter, with arrays that no later step donates."""
        if self.mailbox.is_beside_a_fit:
            return self.live.snapshot().adapter
        self.live.lend()
        return self.live.adapter

    def at_a_batch(self, action: str, data: Any, look: Callable[[Feed], T]) -> T:
        def call() -> T:
            self.live.pull()
            own = training_data(data, self.options.steps.train, self.live.value)
            return look(self.handle.feeds.at_a_batch(own))

        return self.mailbox.call(action, call) if self.mailbox.is_beside_a_fit else call()

    def _choose_parts(self, spec: BatchSpec | None, *, guard: bool) -> None:
        """Settle `accumulate="auto"`."""
        if spec is not None and isinstance(train := self.options.steps.train, TrainStep):
            trials, settings = Executor(self.live, guard=guard), self.handle.settings
            count = sizing.fewest_parts(trials, train, spec)
            settings.accumulate, settings.is_unsized = hosts.from_first(lambda: count), False
            self._take_parts(settings.accumulate)

    def _take_parts(self, count: int) -> None:
        steps = self.options.steps
        if isinstance(steps.train, TrainStep) and steps.train.microbatches != count:
            steps.train = dataclasses.replace(steps.train, microbatches=count)

    def _retry_a_failed_save(self) -> None:
        if self.handle.save_is_overdue():
            self.live.pull()
            if not non_finite_weights(self.live.value):
                self.handle.take_up()
                self.handle.checkpoints.retry(self.live.value)

    def _has_work(self, options: FitOptions) -> bool:
        """Whether a fit is needed. At a budget that is met, an evaluation or a save may be due."""
        state = self.live.value
        if not options.schedule.is_met(state.counts):
            return True
        notice(
            f"already at step {state.counts.step:,} (epoch {state.counts.epoch}), with nothing to "
            "train. To train on, raise the total, or pass steps= for that many more."
        )
        if options.schedule.is_past(state.counts):
            return False
        if state.position and state.position.restored:
            self.handle.feeds.use(options.feed)  # this fit made the checkpoint, on this data
        return bool(options.eval_feeds.keys() & state.unevaluated) or self.handle.ended_badly()

    def _skipped_lately(self) -> list[int]:
        skips, done = self.handle.open().reader().notes(records.SKIPS), self.live.value.counts.step
        steps = [step for step, why in skips.items() if why == changes.NON_FINITE and step <= done]
        return steps[-SKIP_WINDOW:]

    def _warn_of_past_skips(self, steps: tuple[int, ...]) -> None:
        if steps and steps[0] <= (done := self.live.value.counts.step):
            skipped = {one.step for one in self.handle.open().changes() if one.name == changes.SKIP}
            if late := [step for step in steps if step <= done and step not in skipped]:
                warn(
                    f"skip names step {late[0]:,}, whose update is made already. To go on without "
                    f"it, fit this Trainer's fork({late[0] - 1})."
                )
