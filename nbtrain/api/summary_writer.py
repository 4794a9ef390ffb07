"""A tensorboardX writer whose values go into a run."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorboardX

from nbtrain.tracking.format import records
from nbtrain.tracking.format.config import plain_config
from nbtrain.tracking.format.records import PROTO
from nbtrain.tracking.interop import foreign
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write.values import Ready
from nbtrain.tracking.write.writer import Author, status_after

_KINDS = {"histo": records.HISTOGRAM, "image": records.IMAGE}
_HPARAMS = "hparams"


class _Sink(tensorboardX.FileWriter):  # type: ignore[misc]
    """Passes tensorboardX's events to a run, in place of the writer of an event file."""

    def __init__(self, author: Author, folder: Folder) -> None:
        self._author, self._folder = author, folder
        self._default_metadata: dict[str, Any] = {}

    def log(self, values: Mapping[str, Any], step: Any) -> None:
        step = self._default_metadata.get("global_step") if step is None else step
        self._author.log(values, step)

    def add_event(self, event: Any, step: Any = None, walltime: Any = None) -> None:
        values = list(event.summary.value)
        key = (values[0].tag if values else None) or event.WhichOneof("what") or "event"
        kind = _KINDS.get(values[0].WhichOneof("value")) if len(values) == 1 else None
        is_film = kind and values[0].image.encoded_image_string.startswith(b"GIF")
        if kind and not is_film and (array := foreign.array_of(kind, values[0])) is not None:
            self.log({key: Ready(kind, array)}, step)
        elif len(values) == 1 and values[0].HasField("simple_value"):
            self.log({key: values[0].simple_value}, step)
        else:
            self.log({key: Ready(PROTO, event.SerializeToString())}, step)

    def get_logdir(self) -> str:
        return str(self._folder.local)

    def flush(self) -> None:
        """Do nothing, since the run's writer flushes by itself."""

    close = reopen = flush


class SummaryWriter(tensorboardX.SummaryWriter):  # type: ignore[misc]
    """A tensorboardX writer for a run. Numbers and text keep their precision and their tags."""

    def __init__(self, author: Author, folder: Folder, on_close: Callable[[str], None]) -> None:
        self._author, self._folder, self._on_close = author, folder, on_close
        self._sink = _Sink(author, folder)
        self._trials: list[dict[str, Any]] = []
        super().__init__(str(folder.path()))

    def add_scalar(
        self, tag: str, scalar_value: Any, global_step: Any = None, *more: Any, **named: Any
    ) -> None:
        self._sink.log({tag: _number(scalar_value)}, global_step)

    def add_scalars(
        self, main_tag: str, tag_scalar_dict: Any, global_step: Any = None, walltime: Any = None
    ) -> None:
        values = {f"{main_tag}/{tag}": _number(x) for tag, x in tag_scalar_dict.items()}
        self._sink.log(values, global_step)
        for key, value in values.items():  # for export_scalars_to_json
            point = [walltime or time.time(), global_step, float(value)]
            self.scalar_dict.setdefault(f"{self.logdir}/{key}", []).append(point)

    def add_text(
        self, tag: str, text_string: str, global_step: Any = None, walltime: Any = None
    ) -> None:
        self._sink.log({tag: text_string}, global_step)

    def add_hparams(
        self, hparam_dict: Any, metric_dict: Any, name: Any = None, global_step: Any = None
    ) -> None:
        """Merge settings into the run's config. From the second call on, a table keeps all."""
        settings = plain_config(hparam_dict)
        metrics = {key: _number(value) for key, value in metric_dict.items()}
        self._trials.append(settings | {key: float(value) for key, value in metrics.items()})
        self._sink.log(
            metrics | {_HPARAMS: self._trials} if self._trials[1:] else metrics, global_step
        )
        self._author.merge_config(settings)

    def add_embedding(self, *arguments: Any, **named: Any) -> None:
        """Write the projector's files, beside the event files."""
        super().add_embedding(*arguments, **named)
        local = self._folder.local
        for path in [*local.glob("[0-9]*/*/*"), *local.glob("projector_config.pbtxt")]:
            self._folder.publish(path.relative_to(local).as_posix(), path)

    def close(self) -> None:
        self._on_close("finished")

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._on_close(status_after(kind))

    def _get_file_writer(self) -> _Sink:
        self.file_writer, self.all_writers = self._sink, {self.logdir: self._sink}
        return self._sink


def _number(value: Any) -> Any:
    """As tensorboardX has it, an array of one value is a number."""
    value = np.asarray(value) if isinstance(value, list | tuple) else value
    shape = getattr(value, "shape", ())
    return value[(0,) * len(shape)] if len(shape) and set(shape) == {1} else value
