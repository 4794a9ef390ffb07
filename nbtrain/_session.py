"""One fit, from its checks to its end: the loop's events go to the run, the view and the callbacks."""

from __future__ import annotations

import signal
import weakref
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from nbtrain import events
from nbtrain._callbacks import Builtin, Outline
from nbtrain._keeper import Keeper
from nbtrain._recording import Recorder
from nbtrain._saving import Policy
from nbtrain.engine import hosts
from nbtrain.engine.control import Control, breakable
from nbtrain.engine.core import Engine
from nbtrain.engine.feeds import Feed
from nbtrain.engine.loop import Job, Loop
from nbtrain.engine.steps import Task
from nbtrain.views import display as displays
from nbtrain.views import environment

if TYPE_CHECKING:
    from nbtrain.trainer import Trainer

Callback = Callable[["Trainer", events.Event], object]

trained: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # models, by id


@dataclass(frozen=True)
class Request:
    """The checked arguments of `fit` or `events`."""

    job: Job
    policy: Policy
    callbacks: tuple[Callback, ...]
    display: str
    replicas_every: int
    has_reader: bool


class Interrupted(KeyboardInterrupt):
    """Cancels a notebook's queued cells, with one line in place of a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Session:
    def __init__(self, engine: Engine, keeper: Keeper, request: Request) -> None:
        self.control = Control()
        self._trainer: Trainer | None = None  # only while the fit runs, so that there is no cycle
        self._engine, self._keeper, self._request = engine, keeper, request
        self._display = displays.Display()
        self._has_reader = request.has_reader
        self._phase_before_compiling = ""

    @property
    def active(self) -> bool:
        return self._trainer is not None

    def stop(self) -> None:
        self.control.stop = True

    def run(self, trainer: Trainer) -> Generator[events.Event, None, None]:
        self._trainer = trainer
        try:
            self._check_before_training()
            with self.control.catching_signals():
                end = yield from self._run()
        finally:
            self._trainer = None
        self._raise_what_ended_it(end)
        if self._has_reader:
            yield end

    def _run(self) -> Generator[events.Event, None, events.End]:
        engine, keeper, request = self._engine, self._keeper, self._request
        loop, writer = Loop(engine, request.job, self.control, self), keeper.writer
        recorder = writer and Recorder(writer, engine, loop, request.replicas_every)
        hosts.from_first(lambda: writer and writer.hold())
        status = "failed"
        try:
            self._begin()
            for event in loop.events():
                if recorder is not None:
                    recorder.record(event)
                if isinstance(event, events.End):
                    status = event.status
                elif isinstance(event, events.Start) and writer is not None:
                    self._display = displays.open_display(request.display, keeper.run._store)
                if not isinstance(event, events._Summaries | events.End):
                    self._call_back(event)
                    yield from self._hand_to_reader(event)
        finally:
            self._end(status)
        assert isinstance(event, events.End)
        self._call_back(event)
        self._display.close()
        if not loop.device_failed:
            hosts.exchange(
                [0]
            )  # no process goes on, or dies of its signal, before the run is whole
        return event

    def _check_before_training(self) -> None:
        """Read one batch of everything and trace the user's functions, which finds most mistakes."""
        engine, request = self._engine, self._request

        def names(task: Task, feed: Feed) -> list[str] | None:
            if (form := feed.form()) is None:
                return None
            program = engine.runner.trace(task, form)
            each = [name for name, tensor in program.tensors.items() if tensor.reduce == "each"]
            return [*program.means, *each]

        try:
            engine.state.pull()
            train = names(engine.train, request.job.feed)
            sets = {k: names(engine.eval, feed) or [] for k, feed in request.job.eval_feeds.items()}
        except Exception:
            self._keeper.mark_failed()
            raise
        outline = Outline(train, sets, engine.summarize is not None)
        for callback in request.callbacks:
            if isinstance(callback, Builtin):
                callback._check(outline)
        if request.policy.best is not None:
            request.policy.best.check(outline)

    def _begin(self) -> None:
        engine, request = self._engine, self._request
        engine.feeds.use(request.job.feed)
        engine.runner.begin()
        engine.runner.on_compile = self._on_compile
        self._keeper.saver.begin(request.policy)
        model = engine.state.root["model"]
        trained[id(model)] = model
        if (writer := self._keeper.writer) is not None:
            writer.on_stop = self.stop
            writer.manifest.progress.total_epochs = request.job.plan.last_epoch
            writer.manifest.progress.phase = "training"

    def _end(self, status: str) -> None:
        self._engine.runner.on_compile = lambda compiling: None
        self._engine.state.release()
        try:
            self._keeper.saver.wait()
        finally:
            if (writer := self._keeper.writer) is not None:
                writer.on_stop = None
                writer.release(status)

    def _call_back(self, event: events.Event) -> None:
        state, control = self._engine.state, self.control
        if control.error is not None and not isinstance(event, events.End):
            wanting = []
        else:
            callbacks = self._request.callbacks
            wanting = [c for c in callbacks if not isinstance(c, Builtin) or c._wants(event)]
        try:
            if isinstance(event, events.Evaluation):
                self._keeper.saver.observe(event)
            if wanting:
                state.push()
                try:
                    for callback in wanting:
                        breakable(callback, self._trainer, event)
                finally:
                    state.pull()
        except BaseException as error:
            control.fail(error)

    def _hand_to_reader(self, event: events.Event) -> Iterator[events.Event]:
        if not self._has_reader:
            return
        self._engine.state.push()
        try:
            self.control.in_readers_hands = True
            yield event
        except GeneratorExit:  # the reader has left: end the fit cleanly, without it
            self._has_reader, self.control.stop = False, True
            if self.control.signal == signal.SIGINT:  # and it has its KeyboardInterrupt already
                self.control.signal = 0
        finally:
            self.control.in_readers_hands = False
        try:
            self._engine.state.pull()
        except Exception as error:
            self.control.fail(error)

    def _raise_what_ended_it(self, end: events.End) -> None:
        control = self.control
        if control.signal == signal.SIGTERM:
            signal.raise_signal(signal.SIGTERM)
        if control.error is not None:
            raise control.error
        if control.signal == signal.SIGINT and environment.kernel() is not None:
            saved = ", and saved" if self._request.policy.at_end else ""
            raise Interrupted(f"Interrupted at step {end.step:,}{saved}. Call fit again to go on.")
        if control.signal == signal.SIGINT:
            raise KeyboardInterrupt

    # What the loop asks of its owner.

    def while_busy(self) -> None:
        self._display.tick()

    def phase(self, name: str) -> None:
        if (writer := self._keeper.writer) is not None:
            writer.manifest.progress.phase = name
            self._display.tick(urgent=name == "compiling")

    def wants_save(self, *, ending: bool) -> bool:
        return self._keeper.saver.is_due(ending=ending)

    def save(self) -> Path | None:
        """Whoever gets the `Checkpoint` event may open its path, so for them the save is awaited."""
        callbacks = self._request.callbacks
        watched = self._has_reader or not all(isinstance(c, Builtin) for c in callbacks)
        self.phase("saving")
        path = self._keeper.saver.save(wait=watched)
        self.phase("training")
        return path

    def way_back(self) -> str:
        self._keeper.saver.wait()
        if steps := self._keeper.saver.shelf.notes():
            return f"trainer.restore() goes back to the checkpoint at step {max(steps)}."
        return "There is no checkpoint: build a new model, and fit with save_every= to keep some."

    def _on_compile(self, compiling: bool) -> None:
        if compiling and (writer := self._keeper.writer) is not None:
            self._phase_before_compiling = writer.manifest.progress.phase
        self.phase("compiling" if compiling else self._phase_before_compiling)


class Events(Iterator[events.Event]):
    """A fit as an iterator and a context manager. Leaving it, in any way, stops the fit cleanly."""

    def __init__(self, generator: Generator[events.Event, None, None]) -> None:
        self._generator = generator

    def __next__(self) -> events.Event:
        return next(self._generator)

    def close(self) -> None:
        self._generator.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()
