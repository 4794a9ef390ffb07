"""Turns a fit's events into the run's records and its progress figures."""

import time
from collections import Counter
from typing import Any

import numpy as np

from nbtrain import events
from nbtrain._checks import MAX_TENSOR_BYTES, warn
from nbtrain._metric_names import is_loss
from nbtrain.engine.execute.executor import Executor
from nbtrain.fit.hooks import Arrays
from nbtrain.fit.options import FitOptions
from nbtrain.tracking.format import records
from nbtrain.tracking.write.writer import RunWriter

_FIGURES_PERIOD = 0.1
_RATE_MEMORY = 3.0


class Recorder:
    """Hands the writer copies of the values, which the writer's own thread then encodes."""

    def __init__(self, writer: RunWriter, executor: Executor, options: FitOptions) -> None:
        self._writer, self._options = writer, options
        self._live, self._clock = executor.live, executor.clock
        self._store = Store(writer, executor)
        self._progress = writer.progress()  # its times add up over the run's fits
        self._began, self._figures_at = time.monotonic() - self._progress.seconds, 0.0
        self._mark = np.zeros(3)  # seconds without compilation, steps and examples, at that time
        self._recent = np.zeros(3)
        self.total_steps: int | None = None
        self.flops_per_example = 0.0

    def record(self, event: events.Event) -> None:
        writer, mesh = self._writer, self._live.mesh
        match event:
            case events.Chunk():
                self._chunk(event)
            case events.Evaluation():
                self._store.evaluation(event)
                if not event.scheduled:
                    writer.add(records.NOTE, records.UNSCHEDULED, event.step, True)
            case events.Start(step=step, total_steps=total):
                self._mark, self.total_steps = self._reading(step), total
                writer.report(total_steps=total, total_epochs=self._options.schedule.last_epoch)
                writer.report(devices=mesh.device_names(), peak_flops=mesh.peak_flops())
                writer.report(phase="training")
            case events.End():
                if event.status == "finished":
                    writer.add(records.NOTE, records.FINISHED, event.step, True)
                unmeasured = event.step - self._mark[1]  # if few, the last save would outweigh them
                self._figures(event.step, rates=unmeasured >= self._recent[1])
        writer.report(step=event.step, epoch=event.epoch, examples=self._live.value.examples)

    def summaries(self, step: int, tensors: Arrays, histograms: Arrays) -> None:
        self._store.summaries(step, tensors, histograms)

    def note_times(self) -> None:
        progress = self._progress
        self._writer.report(
            seconds=time.monotonic() - self._began,
            device_seconds=progress.device_seconds,
            data_seconds=progress.data_seconds,
            other_seconds=dict(Counter(progress.other_seconds) + Counter(self._clock.spent)),
            memory=self._live.mesh.memory(),
            seconds_left=self._options.deadline and max(0, self._options.deadline.seconds_left()),
        )

    def _chunk(self, chunk: events.Chunk) -> None:
        self._store.chunk(chunk, self._options.replicas_every)
        progress = self._progress
        progress.data_seconds += chunk.data_seconds
        progress.device_seconds += chunk.seconds - chunk.data_seconds
        if time.monotonic() - self._figures_at > _FIGURES_PERIOD:
            self._figures(chunk.step, rates=True)
        self._writer.keep_up()

    def _reading(self, step: int) -> np.ndarray:
        return np.array([self._clock(), step, self._live.value.examples])

    def _figures(self, step: int, *, rates: bool) -> None:
        self._figures_at = time.monotonic()
        self._writer.add(records.NOTE, records.CLOCK, step, self._figures_at - self._began)
        self.note_times()
        if rates:  # of the wall clock, evaluations included, so that the time left is true
            since, self._mark = self._reading(step) - self._mark, self._reading(step)
            self._recent = self._recent * np.exp(-since[0] / _RATE_MEMORY) + since
            seconds, steps, examples = self._recent.tolist()
            self._writer.report(
                steps_per_second=steps / seconds,
                examples_per_second=examples / seconds,
                flops_per_second=self.flops_per_example * (examples or steps) / seconds or None,
                total_steps=self.total_steps,
            )


class Store:
    """The values of events as records, in a fit or outside of one."""

    def __init__(self, writer: RunWriter, executor: Executor) -> None:
        self._writer, self._programs = writer, executor.programs

    def chunk(self, chunk: events.Chunk, replicas_every: int) -> None:
        add, steps = self._writer.add, range(chunk.step - chunk.num_steps + 1, chunk.step + 1)
        kinds = (
            (records.SCALAR, chunk.metrics, 1),
            (records.REPLICAS, chunk.replicas, replicas_every),
        )
        for kind, by_key, every in kinds:
            kept = slice(-steps.start % every, None, every)
            for key, values in by_key.items():
                own, values = steps[kept], values[kept].copy()
                if key in chunk._weightless and not is_loss(key):  # a loss marks each step
                    edges = np.diff(~chunk._weightless[key][kept], prepend=False, append=False)
                    for start, stop in np.flatnonzero(edges).reshape(-1, 2).tolist():
                        add(kind, key, own[start:stop], values[start:stop])
                elif own:
                    add(kind, key, own, values)
        for key in chunk.per_step:
            values = chunk.tensors[key]
            self._writer.label(key, self._programs.labels(key, training=True), steps.start)
            if values.dtype == object:
                for step, value in zip(steps, values, strict=True):
                    self.tensors(records.TENSOR, "", step, {key: value})
            else:
                add(records.TENSOR, key, steps, values.copy())

    def summaries(self, step: int, tensors: Arrays, histograms: Arrays) -> None:
        self.tensors(records.TENSOR, "", step, tensors)
        self.tensors(records.HISTOGRAM, "", step, histograms)

    def evaluation(self, event: events.Evaluation) -> None:
        add, prefix = self._writer.add, f"{event.name}/"
        for key, value in event.metrics.items():
            add(records.SCALAR, prefix + key, event.step, value)
        for key, values in event.replicas.items():
            add(records.REPLICAS, prefix + key, event.step, values.copy())
        self.tensors(records.TENSOR, prefix, event.step, event.tensors)

    def tensors(self, kind: str, prefix: str, step: int, tensors: dict[str, Any]) -> None:
        for key, value in tensors.items():
            if value.dtype == object:
                warn(
                    f"{prefix + key!r} is not stored: its rows differ in shape. summarize and the "
                    "Evaluation event still get it. To store it, pad it to one shape."
                )
            elif value.nbytes <= MAX_TENSOR_BYTES:
                labels = self._programs.labels(key, training=not prefix)
                self._writer.label(prefix + key, labels, step)
                self._writer.add(kind, prefix + key, step, value.copy())
            else:
                warn(
                    f"{prefix + key!r} is not stored: joined, it is past the limit of "
                    f"{MAX_TENSOR_BYTES // 2**20} MiB. Reduce it, or get it with trainer.predict."
                )
