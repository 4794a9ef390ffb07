"""The run's side of one fit: its records, its journal, its checkpoints and its display."""

import weakref
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from nbtrain import events
from nbtrain.engine import hosts
from nbtrain.engine.data.sources import NoData
from nbtrain.engine.execute.clock import COMPILING, PAUSED
from nbtrain.engine.execute.executor import Executor
from nbtrain.engine.execute.program import ChunkProgram
from nbtrain.engine.row_losses import RowLosses
from nbtrain.engine.state import Change
from nbtrain.engine.step.steps import CustomStep
from nbtrain.fit.callbacks import Callback
from nbtrain.fit.hooks import Arrays, Hooks
from nbtrain.fit.options import FitOptions
from nbtrain.fit.profiler import Profiler
from nbtrain.fit.recorder import Recorder
from nbtrain.fit.status import FitStatus
from nbtrain.session import variables
from nbtrain.session.advice import Advice, fit_call
from nbtrain.session.journal import Journal
from nbtrain.session.preflight import preflight
from nbtrain.session.recipe.book import RecipeBook
from nbtrain.session.updates import Update, Updater
from nbtrain.tracking.format import orders
from nbtrain.tracking.format.manifest import Manifest
from nbtrain.tracking.format.orders import Order
from nbtrain.views.hosts import environment
from nbtrain.views.hosts.display import Display, open_display

trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # models, by id


class RunHooks(Hooks):
    """Keeps a fit in its run. A sweep gives its own `display`."""

    def __init__(
        self,
        executor: Executor,
        options: FitOptions,
        journal: Journal,
        updater: Updater,
        recipes: RecipeBook,
        display: Display | None = None,
    ) -> None:
        self._executor, self._live, self._options = executor, executor.live, options
        self._journal, self._updater, self.handle = journal, updater, journal.handle
        self._recipes = recipes
        self._display, self._phase, self._is_held = display, "training", False
        self.recorded_step = self._live.value.counts.step  # the last of the history
        self.was_lost = False  # the state, with an error of the device
        lacking = {
            orders.EVALUATE: not options.eval_feeds,
            orders.LR_SCALE: isinstance(options.steps.train, CustomStep),
            orders.PAUSE: display is not None,  # the other members would wait too
            orders.UNPAUSE: display is not None,
        }
        self.controls = [action for action in orders.ACTIONS if not lacking.get(action)]

    def preflight(self, callbacks: tuple[Callback, ...], trainer_name: str | None) -> None:
        try:
            with self.handle.failing_early():
                self._updater.start_from_the_weights()
            preflight(self._executor, self.handle, self._options, callbacks, self._recipes)
        except Exception as error:
            advice = Advice(trainer_name, self._options, Manifest(self.handle.spec.name))
            for note in advice.before_training(error, self._live.value):
                environment.add_note(error, note)
            raise

    def begin(self, trainer: Any, on_order: Callable[[Order], None]) -> None:
        handle, options = self.handle, self._options
        handle.prepare()
        self._recorder = Recorder(handle.writer, self._executor, options)
        self._profiler = Profiler(options.schedule.profiled, self._executor, handle.open().folder)
        handle.writer.report(controls=self.controls, lr_scale=self._live.value.lr_scale)
        handle.writer.report(calls=[fit_call(options)], in_background=options.background)
        handle.writer.report(has_data=options.feed.data is not NoData.TRAINING)
        variables.note(trainer, handle.writer)
        hosts.from_first(lambda: handle.writer.hold(on_order=on_order))
        self._is_held = True
        handle.begin(options.saving)
        handle.writer.set_fields(last_fit=options.stored)
        if options.steps.train.watches_rows and (data := options.feed.arrays) is not None:
            self._live.update(row_losses=handle.rows.begin(handle.row_losses(), data))
        self._journal.begin_fit(options)
        self._recipes.begin_fit()
        if options.background and self._display and (spec := options.feed.spec()):
            # Now, since the sweep's next `make` may change what the recipe reads.
            self.before_program(self._executor.programs.trace(options.steps.train, spec))
        if not (adapter := self._live.adapter).is_immutable:
            trained[id(adapter.model)] = adapter.model

    def end(self, outcome: str, status: FitStatus) -> None:
        """Wait for the last save, and release the run, if it is held."""
        if not self._is_held:
            return
        self._is_held, handle = False, self.handle
        self._live.assign(self._live.value)  # from now on the user may keep any array
        try:
            self._profiler.close(outcome)
            with self._executor.clock.spending("saving"):
                handle.checkpoints.wait(together=not status.device_failed)
            self._recorder.note_times()
            self._publish_rows()
            handle.rows.summarize(handle.writer, self._watched_rows())
            if self.was_lost:
                handle.writer.report(step=self.recorded_step)
        finally:
            handle.writer.report(divergence=status.divergence.cause if status.divergence else "")
            if status.error is not None:
                handle.writer.report(error=f"{type(status.error).__name__}: {status.error!s:.500}")
            handle.end(outcome)

    def record(self, event: events.Event) -> None:
        if isinstance(event, events.Chunk):
            self.recorded_step = event.step
            self._journal.after_chunk(event, self._executor.trained)
            self._recipes.after_chunk(event.step)
        elif isinstance(event, events.EpochEnd):
            self.handle.rows.summarize(self.handle.writer, self._watched_rows(), if_due=True)
        self._recorder.record(event)
        if isinstance(event, events.Chunk) and event.step == event.num_steps:  # the first point
            self.draw(urgent=True)

    def before_chunk(self, *, settled: bool) -> bool:
        self._profiler.before_chunk()
        return self._journal.before_chunk(settled=settled)

    def before_first_step(self) -> None:
        with self._executor.clock.spending("saving"):
            hosts.from_first(self.handle.go_on)

    def before_program(self, program: ChunkProgram) -> None:
        self._recipes.before_program(self._options.steps.train, program, self._options.feed)

    def while_busy(self, total_steps: int | None, flops_per_example: float) -> None:
        self._recorder.total_steps = total_steps
        self._recorder.flops_per_example = flops_per_example
        self.draw()
        self._profiler.after_dispatch()

    def before_evaluations(self) -> None:
        if self._options.is_heard:
            self._journal.note_a_callbacks_edit()

    def phase(self, name: str | None) -> None:
        """Show a phase. None ends a compilation or a save, and brings back the one before."""
        if name not in (None, COMPILING, "saving"):
            self._phase = name
        self.handle.writer.report(phase=(name := name or self._phase))
        if name != "training":
            self.draw(urgent=name == COMPILING)

    def changed(self, step: int, changes: Sequence[Change]) -> None:
        self.handle.writer.add_changes(step, changes)

    def skipped(self, reasons: Mapping[int, str]) -> None:
        self.handle.writer.add_skips(reasons)

    def summaries(self, step: int, tensors: Arrays, histograms: Arrays) -> None:
        self._recorder.summaries(step, tensors, histograms)

    def is_save_due(self, *, last: bool) -> bool:
        if last:
            self._journal.note_digest()
        return self.handle.checkpoints.is_due(self._live.value, last=last)

    def save(self) -> Path | None:
        checkpoints, state = self.handle.checkpoints, self._live.value
        self.phase("saving")
        self._journal.note_digest()
        with self._executor.clock.spending("saving"):
            self._publish_rows()
            path = checkpoints.save(state, wait=self._options.waits_for_saves)
        self._live.update(best=checkpoints.kept_best(state))  # a better one may have failed to save
        self.phase(None)
        return path

    def settle(self) -> None:
        with self._executor.clock.spending("saving"):
            self.handle.checkpoints.wait()
            hosts.from_first(self.handle.writer.settle)

    def before_recovery(self) -> None:
        self.was_lost = True
        self._journal.write_stretches(self.recorded_step + 1)
        self.phase("recovering")

    def apply(self, order: Order) -> str:
        """Save or set the rate, if it is such an order. Returns the reason if that fails."""
        try:
            if order.action == orders.SAVE:
                self.handle.save(in_a_fit=True, only_if_finite=self._options.stop_on_nan)
            elif order.action == orders.LR_SCALE:
                self._updater.apply(Update(lr_scale=order.value), in_a_fit=True)
        except (OSError, ValueError, RuntimeError, FloatingPointError) as error:
            return str(error)[:300]
        return ""

    def answer(self, order: Order, error: str, *, is_paused: bool) -> None:
        self._phase = PAUSED if is_paused else "training"
        self.handle.writer.report(phase=self._phase)
        self.handle.writer.acknowledge(order.receipt(self._live.value.counts.step, error))
        self.draw(urgent=True)

    def draw(self, *, urgent: bool = False) -> None:
        if self._display is None:  # only now, so that opening it overlaps with the device's work
            mode = self._options.display if hosts.is_first() else "none"
            self._display = open_display(mode, self.handle.open(), self._options.background)
        self._display.tick(urgent=urgent)

    def close_display(self) -> None:
        if self._display is not None:
            self._display.close()

    def _watched_rows(self) -> RowLosses | None:
        return self._live.value.row_losses if self._options.steps.train.watches_rows else None

    def _publish_rows(self) -> None:
        self.handle.rows.publish(self.handle.writer, self._watched_rows())
