"""TFRecord frames: length, checksum of the length, payload, checksum of the payload."""

import re
import struct
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

from google_crc32c import value as crc32c

from nbtrain._checks import MAX_KEY_LENGTH, MAX_TENSOR_BYTES

# A frame is read only if the file holds it, and never past this size, whatever its length says.
_MAX_PAYLOAD = 5 * MAX_TENSOR_BYTES
_HEAD = 4 * MAX_KEY_LENGTH + 96
_HEADER = struct.Struct("<QI")
_LENGTH_FIELD = re.compile(rb"(?=(?!\0{4}).{4}\0{4})", re.DOTALL)
_WINDOW = 2**20


def mask(crc: Any) -> Any:
    """TFRecord's masking of a checksum, or of a uint32 array of them."""
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def header(length: int) -> bytes:
    return _HEADER.pack(length, mask(crc32c(length.to_bytes(8, "little"))))


def frame(payload: bytes) -> bytes:
    return b"".join((header(len(payload)), payload, mask(crc32c(payload)).to_bytes(4, "little")))


def payload(file: BinaryIO, offset: int, length: int) -> bytes | None:
    """The payload of the frame at `offset`, or None if it is damaged."""
    file.seek(offset + 12)
    data = file.read(length)
    return data if file.read(4) == mask(crc32c(data)).to_bytes(4, "little") else None


@dataclass
class Scanner:
    """Finds the frames of a growing file, and steps over damage."""

    offset: int = 0
    damaged: bool = False
    _previous: int = -1

    def scan(self, file: BinaryIO, size: int) -> Iterator[tuple[int, int, bytes]]:
        """The offset, length and first bytes of each new frame. Payloads are not checked."""
        while self.offset < size:
            file.seek(self.offset)
            head = file.read(_HEAD)
            length = _length(head)
            if length is not None and self.offset + length + 16 <= size:
                self._previous, self.offset = self.offset, self.offset + length + 16
                yield self._previous, length, head[12 : 12 + length]
                continue
            # If bytes were lost, the next frame starts inside what the previous one claimed.
            found = _search(file, self._previous + 1, size)
            if found is None:
                torn_tail = length is not None or size - self.offset < 12
                self.damaged |= not torn_tail
                return
            if found != self.offset:
                self.damaged, self.offset = True, found


def _length(head: bytes) -> int | None:
    if len(head) < 12:
        return None
    length, check = _HEADER.unpack_from(head)
    return length if length <= _MAX_PAYLOAD and check == mask(crc32c(head[:8])) else None


def _search(file: BinaryIO, start: int, size: int) -> int | None:
    for base in range(start, size, _WINDOW):
        file.seek(base)
        window = file.read(_WINDOW + 11)
        for match in _LENGTH_FIELD.finditer(window):
            length = _length(window[match.start() : match.start() + 12])
            offset = base + match.start()
            fits = length is not None and offset + length + 16 <= size
            if fits and payload(file, offset, length or 0) is not None:
                return offset
    return None
