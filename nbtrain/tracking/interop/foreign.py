"""Reading the TensorBoard folders of PyTorch, Lightning, Keras and TensorFlow 1."""

import contextlib
import io
import json
import os
import re
import socket
import time
from collections.abc import Container, Iterable, Iterator
from typing import Any

import numpy as np

from nbtrain._checks import MAX_TENSOR_BYTES
from nbtrain.tracking.format import protos, records, tfrecord
from nbtrain.tracking.format.records import Record
from nbtrain.tracking.read import catalog
from nbtrain.tracking.read.reader import Cursor, Reader

_KINDS = {
    "scalars": records.SCALAR,
    "histograms": records.HISTOGRAM,
    "images": records.IMAGE,
    "text": records.TEXT,
    "": records.TENSOR,
}
_HEAD_BYTES = 64
_QUIET = 150.0  # seconds; by default, these tools flush every 120
_HUGGING_FACE_ARGS = "args/text_summary"
_NAMED_KEYS = 8
_OLD_KINDS = {"simple_value": records.SCALAR, "histo": records.HISTOGRAM, "image": records.IMAGE}


class ForeignReader(Reader):
    """Reads another tool's TensorBoard files. An entry is a `Record` of scalars, or the place of a
    larger value, which is read on demand.

    A file that goes back to an earlier step erases nothing: Lightning's test pass does that.
    """

    def forget(self) -> None:
        super().forget()
        self._heads: dict[str, bytes] = {}  # each file's first bytes, which hold its time
        self.config: dict[str, Any] = {}
        self._plugins: dict[str, str] = {}  # only a tag's first value has to name its plugin
        self._first_time: float | None = None
        self._last_step = -1
        self._times: dict[str, float] = {}  # of each file's newest event
        self._remarks: list[str] | None = None
        self._entries: list[tuple[str, Any]] = []

    def since(self, cursor: Cursor, kinds: Container[str]) -> Iterator[Record]:
        new, cursor.records = self._entries[cursor.records :], len(self._entries)
        cursor.generation = self.generation
        return self._records(entry for kind, entry in new if kind in kinds)

    def is_growing(self) -> bool:
        fresh = [name for name, at in list(self._times.items()) if abs(time.time() - at) < _QUIET]
        return any(_may_be_open(str(self.folder.path(name))) for name in fresh)

    def remarks(self) -> list[str]:
        with self._lock:
            if self._remarks is None:
                hidden = list(filter(None, map(self._hidden, self._index)))
                more = f"; and {len(hidden) - _NAMED_KEYS:,} more keys" * bool(hidden[_NAMED_KEYS:])
                self._remarks = bool(hidden) * [
                    "Of several values at one step, only the last is shown: a second fit in one "
                    "folder does that, as do layers that share a tag. Hidden are "
                    f"{'; '.join(hidden[:_NAMED_KEYS])}{more}."
                ]
            return self._remarks

    def _hidden(self, name: tuple[str, str]) -> str:
        own = (x.steps if isinstance(x, Record) else [x[-1]] for x in self._index[name])
        steps, counts = np.unique(np.concatenate(list(own)), return_counts=True)
        if name[0] == records.NOTE or not len(shared := steps[counts > 1]):
            return ""
        span = f"steps {shared[0]:,}–{shared[-1]:,}" if shared[1:].size else f"step {shared[0]:,}"
        return f"{counts.sum() - len(steps):,} of {counts.sum():,} in {name[1]} ({span})"

    def _add(self, kind: str, key: str, entry: Any) -> None:
        super()._add(kind, key, entry)
        self._entries.append((kind, entry))
        self._remarks = None

    def _scan(self) -> None:
        sizes = catalog.event_files(self.folder)
        if any(self._is_replaced(name, sizes.get(name, -1)) for name in self._heads):
            self.forget()
        for name, size in sizes.items():
            scanner = self._scanners.setdefault(name, tfrecord.Scanner())
            if size <= scanner.offset:
                continue
            numbers: dict[tuple[str, str], list[tuple[int, float]]] = {}
            with open(self.folder.fetch(name, size), "rb") as file:
                self._heads[name] = file.read(_HEAD_BYTES)
                for offset, length, _ in scanner.scan(file, size):
                    try:
                        event = protos.Event.FromString(tfrecord.payload(file, offset, length))
                        self._take(event, (name, offset, length), numbers)
                    except Exception:  # protobuf and numpy each have their own for bad bytes
                        scanner.damaged = True
            for (kind, key), points in numbers.items():
                steps, values = zip(*points, strict=True)
                self._add(kind, key, Record(kind, key, np.array(steps), np.array(values, float)))
            if scanner.damaged:
                self._report_damage(name)

    def _is_replaced(self, name: str, size: int) -> bool:
        if size < self._scanners[name].offset:
            return True
        with open(self.folder.fetch(name, size), "rb") as file:
            return not file.read(_HEAD_BYTES).startswith(self._heads[name])

    def _take(self, event: Any, place: tuple[str, int, int], numbers: dict[Any, Any]) -> None:
        prefix = place[0][: place[0].rfind("/") + 1]
        self._times[place[0]] = event.wall_time
        for position, value in enumerate(event.summary.value):
            key = prefix + (value.tag or value.node_name)
            plugin = self._plugins.setdefault(key, value.metadata.plugin_data.plugin_name)
            field = value.WhichOneof("value")
            kind = _KINDS.get(plugin) if field == "tensor" else _OLD_KINDS.get(field)
            if plugin == "hparams":
                self.config |= _hparams(value.metadata.plugin_data.content)
            elif kind == records.SCALAR:
                old = field == "simple_value"
                number = value.simple_value if old else records.read_tensor(value.tensor).item()
                numbers.setdefault((kind, key), []).append((event.step, float(number)))
                if self._first_time is None:
                    self._first_time = event.wall_time
                if event.step > self._last_step:
                    self._last_step = event.step
                    tick = event.step, event.wall_time - self._first_time
                    numbers.setdefault((records.NOTE, records.CLOCK), []).append(tick)
            elif kind is not None:
                self._add(kind, key, (*place, position, kind, key, event.step))
                if value.tag == _HUGGING_FACE_ARGS and kind == records.TEXT:
                    with contextlib.suppress(ValueError, TypeError):  # it is some other text
                        self.config = self.config | json.loads(value.tensor.string_val[0])

    def _load(self, entries: Iterable[Any]) -> Iterator[tuple[Any, Record]]:
        for entry in entries:
            if isinstance(entry, Record):
                yield entry, entry
                continue
            name, offset, length, position, kind, key, _ = entry
            try:
                with open(self.folder.local / name, "rb") as file:
                    event = protos.Event.FromString(tfrecord.payload(file, offset, length))
                array = array_of(kind, event.summary.value[position])
            except Exception:  # as above, and Pillow's
                self._report_damage(name)
                continue
            if array is not None:
                yield entry, Record(kind, key, np.array([event.step]), array[None])


def _may_be_open(path: str) -> bool:
    """Whether a file's writer may live. The name has its host, and mostly its process id:
    tensorboardX leaves that out."""
    import psutil

    host = re.escape(socket.gethostname())
    if not (own := re.search(rf"tfevents\.\d+\.{host}(?:\.(\d{{1,9}})\.\d+)?[^/]*$", path)):
        return True
    if own[1]:
        return bool(psutil.pid_exists(int(own[1])))
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            files = (x.path for x in process.open_files() if getattr(x, "mode", "w") != "r")
            if os.path.realpath(path) in files:
                return True
    return False


def _hparams(content: bytes) -> dict[str, Any]:
    hparams = protos.HParamsPluginData.FromString(content).session_start_info.hparams
    simple = ("number_value", "string_value", "bool_value")
    fields = {name: hparams[name].WhichOneof("kind") for name in sorted(hparams)}
    return {
        k: getattr(hparams[k], field) if field in simple else None for k, field in fields.items()
    }


def array_of(kind: str, value: Any) -> np.ndarray | None:
    if kind == records.IMAGE:
        import PIL.Image

        # As a tensor, an image is its width, its height, and then the encoded files.
        files = value.tensor.string_val[2:] or [value.image.encoded_image_string]
        images = [PIL.Image.open(io.BytesIO(file)) for file in files if file]
        if not images or sum(4 * one.width * one.height for one in images) > MAX_TENSOR_BYTES:
            return None
        arrays = [np.asarray(one if one.mode == "RGBA" else one.convert("RGB")) for one in images]
        return arrays[0] if len(arrays) == 1 else np.stack(arrays)
    if value.HasField("histo"):
        old = value.histo
        edges = np.clip([old.min, *old.bucket_limit], old.min, old.max)
        return np.stack([edges[:-1], edges[1:], list(old.bucket)], axis=1)
    array = records.read_tensor(value.tensor)
    if kind == records.TEXT:
        return np.array("\n".join(map(str, array.flat)), object)
    return None if array.dtype.kind == "O" else array
