"""The append-only files of a run: data/*.rec and the TensorBoard files beside them."""

from collections import deque
from collections.abc import Sequence
from pathlib import PurePath

import numpy as np

from nbtrain.tracking.format import data_files, records, tfrecord
from nbtrain.tracking.format.data_files import DataFile
from nbtrain.tracking.format.records import PROTO, Record
from nbtrain.tracking.interop.tensorboard import Encoder
from nbtrain.tracking.storage.folder import Folder
from nbtrain.tracking.write.live_manifest import LiveManifest

MAX_BACKLOG_BYTES = 256 * 2**20
FULL_BYTES = 32 * 2**20
FULL_RECORDS = 4096  # a reader takes tens of microseconds for each, until they are compacted
_LEAST_WRITES = 8
_PAGE = 4096  # a kill can end a longer write half way
_LISTED_FILES = 1000  # in run.json, which is rewritten at every flush


class Segments:
    """Appends to one file of each kind at a time, and never to a file of an earlier writer.

    What a failed write leaves over stays queued, down to the byte, so that a disk that fills up
    and is cleared again leaves no torn record and no gap. Its callers hold `RunFiles.lock`.
    """

    def __init__(self, folder: Folder, manifest: LiveManifest) -> None:
        self._folder = folder
        self._manifest = manifest
        self._encoder = Encoder()
        self._queue: deque[tuple[str, memoryview]] = deque()
        self._data: str | None = None
        self._held = self._held_bytes = 0  # in that file
        self.board: str | None = None  # the TensorBoard file
        files = data_files.counting(data_files.listed(folder, manifest.now.sizes))
        self._number = max((file.last for file in files), default=0)
        # A rewind stays open, and can be changed, until a fit writes after it.
        self._open_rewind = files[-1] if files and files[-1].after is not None else None
        self._attempt_from: int | None = max(manifest.now.step, 0) if files else -1
        self.backlog = 0
        self.written = 0

    @property
    def rewound_to(self) -> int | None:
        return None if self._open_rewind is None else self._open_rewind.after

    def rewind(self, step: int) -> None:
        """Record that the steps after `step` are abandoned."""
        self.close()
        self.complete_board()
        self._mark(step)
        self._attempt_from = step

    def go_on(self) -> None:
        """Make an open rewind final, by a file behind its marker."""
        if self._open_rewind is not None:
            self.close()
            self._open_rewind = None
            self._enqueue(self._open(), b"")

    def undo_rewind(self, last_step: int) -> None:
        if self._open_rewind is not None:
            self.close()
            self.remove(self._open_rewind.name)
            self._open_rewind, self._attempt_from = None, last_step

    def add(self, batch: Sequence[Record]) -> bool:
        """Queue records. False if they were dropped, because too much is queued already."""
        if self.backlog > MAX_BACKLOG_BYTES:
            return not batch
        if batch:
            kept = [tfrecord.frame(records.encode(one)) for one in batch if one.kind != PROTO]
            data = b"".join(kept)
            if len(kept) > 1 and len(data) > _PAGE:
                size = Record(records.WRITE, str(len(data)), np.zeros(1, np.int64), np.zeros(1))
                data = tfrecord.frame(records.encode(size)) + data
            self._enqueue(self._data or self._open(), data)
            self._held, self._held_bytes = self._held + len(kept), self._held_bytes + len(data)
            self._to_board(self._encoder.encode(batch))
        return True

    def is_full(self, batch: int) -> bool:
        """Whether the file of records should close, in a run that writes so many at a time."""
        enough = self._held >= max(FULL_RECORDS, _LEAST_WRITES * batch)
        return enough or self._held_bytes >= FULL_BYTES

    def write(self) -> None:
        while self._queue:
            name, data = self._queue[0]
            if name.startswith("data/"):
                (self._folder.local / "data").mkdir(exist_ok=True)
            with open(self._folder.local / name, "ab", buffering=0) as file:
                count = file.write(data)
                if name.startswith("data/"):
                    self.note_size(name, file.tell())
            self.backlog -= count
            self.written += count
            self._queue.popleft()
            if count < len(data):
                self._queue.appendleft((name, data[count:]))

    def close(self) -> None:
        """End the file of records."""
        self._data, self._held, self._held_bytes = None, 0, 0

    def complete_board(self) -> None:
        """Give TensorBoard the newest values, which wait until their bucket is whole."""
        self._to_board(self._encoder.rest())

    def close_board(self) -> None:
        self.complete_board()
        self.board = None

    def unfinished(self) -> set[str]:
        """The files that still wait for bytes."""
        return {name for name, _ in self._queue}

    def first_open_number(self) -> int:
        """All files in data/ with a lower number stay as they are."""
        growing = [name for name in (*self.unfinished(), self._data or "") if "data/" in name]
        numbers = [int(PurePath(name).stem) for name in growing]
        return min([*numbers, self._open_rewind.first if self._open_rewind else self._number + 1])

    def sizes(self) -> dict[str, int]:
        return dict(self._manifest.now.sizes)

    def note_size(self, name: str, size: int) -> None:
        sizes = self.sizes() | {name.removeprefix("data/"): size}
        if len(sizes) > _LISTED_FILES:
            del sizes[next(iter(sizes))]
        self._manifest.change(sizes=sizes)

    def remove(self, name: str) -> None:
        self._manifest.change(sizes={k: x for k, x in self.sizes().items() if f"data/{k}" != name})
        self._folder.remove(name)

    def abandon(self) -> None:
        self._queue.clear()
        self.backlog = 0

    def _open(self) -> str:
        self._number += 1
        self._data, manifest = f"data/{self._number:06d}.rec", self._manifest.now
        if self.rewound_to is not None:
            self._mark(self.rewound_to)  # a log between fits abandons nothing
        elif self._attempt_from is not None:
            self._to_board(
                self._encoder.attempt(self._attempt_from, manifest.name, manifest.config)
            )
            self._attempt_from = None
        return self._data

    def _to_board(self, data: bytes) -> None:
        if data and self.board is None:
            created = int(self._manifest.now.created)
            self.board = f"events.out.tfevents.{created}.nbtrain.{self._number:06d}"
            self._enqueue(self.board, self._encoder.file_header())
        if data and self.board is not None:
            self._enqueue(self.board, data)

    def _mark(self, step: int) -> None:
        number = self._number = self._number + 1
        marker = DataFile(f"data/{number:06d}-after-{step}.rec", number, number, step)
        (self._folder.local / "data").mkdir(exist_ok=True)
        self._folder.write(marker.name, b"")
        if self._open_rewind is not None:
            self.remove(self._open_rewind.name)
        self._open_rewind = marker
        self.note_size(marker.name, 0)

    def _enqueue(self, name: str, data: bytes) -> None:
        self._queue.append((name, memoryview(data)))
        self.backlog += len(data)
