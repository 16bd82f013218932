"""Every reply is one vector of whole numbers, of which the coordinator needs only the fleet's sum.

It is packed in pieces. Where many numbers are zero, a piece starts with a bit for each that says so, and leaves those
out. Then come all the low 16 bits, which are mostly noise, and then each higher byte of all.
"""

import struct
import threading

import numpy as np
import zstandard

from fedge.errors import FedgeError
from fedge.tensors.layout import Array

# As many as stay in the processor's cache.
_PIECE = 2**16
# The bytes in each high part, and the lengths of the three frames. The first is empty if no number is left out.
_HEADER = struct.Struct("<BIII")
_WIDTHS = (1, 2, 4, 8)
# Added to a high part, so that a small negative one has no more bytes in use than a positive one.
_BIAS = 64


class _Zstd(threading.local):
    """Contexts are dear to make, and may not be shared between threads."""

    def __init__(self) -> None:
        self.light, self.thorough = zstandard.ZstdCompressor(-20), zstandard.ZstdCompressor(1)
        self.reader = zstandard.ZstdDecompressor()


_zstd = _Zstd()


def most_bytes(size: int) -> int:
    return 11 * size + 1024


def pack(values: Array) -> bytes:
    values, parts = values.ravel(), list[bytes]()
    light, thorough = _zstd.light, _zstd.thorough
    for start in range(0, len(values), _PIECE):
        piece, marks = values[start : start + _PIECE], b""
        if 4 * np.count_nonzero(is_kept := piece != 0) < 3 * len(piece):
            piece, marks = piece.compress(is_kept), thorough.compress(np.packbits(is_kept).data)
        largest = max((int(piece.max(initial=0)) >> 16) + _BIAS, ~(int(piece.min(initial=0)) >> 16))
        width = next(width for width in _WIDTHS if largest < 1 << 8 * width - 1)
        high = (piece >> 16).astype(f"i{width}")
        high += _BIAS
        planes = np.empty((width, len(piece)), np.uint8)
        for place, plane in enumerate(planes):
            plane[:] = high >> 8 * place
        frames = marks, light.compress(piece.astype("<u2").data), thorough.compress(planes.ravel().data)
        parts += [_HEADER.pack(width, *map(len, frames)), *frames]
    return b"".join(parts)


def unpack(data: bytes, size: int) -> Array:
    """A payload that may have come from anyone."""
    values, frames = np.empty(size, np.int64), _Frames(data)
    try:
        for start in range(0, size, _PIECE):
            frames.fill(values[start : start + _PIECE])
        if frames.rest:
            raise ValueError
    except (struct.error, zstandard.ZstdError, ValueError):
        raise FedgeError("its sums cannot be read") from None
    return values


class _Frames:
    def __init__(self, data: bytes) -> None:
        self.rest = memoryview(data)

    def fill(self, piece: Array) -> None:
        width, marks_length, low_length, planes_length = _HEADER.unpack_from(self.rest)
        if width not in _WIDTHS:
            raise ValueError
        self.rest, count, kept = self.rest[_HEADER.size :], len(piece), None
        if marks_length:
            marks = self._next(marks_length, (count + 7) // 8, "u1")
            count = len(kept := np.unpackbits(marks, count=count).view(bool).nonzero()[0])
        low, planes = self._next(low_length, count, "<u2"), self._next(planes_length, count * width, "u1")
        *lower, top = planes.reshape(width, count)
        high = top.astype(f"u{width}")
        for plane in reversed(lower):
            high <<= 8
            high |= plane
        high -= _BIAS
        # Narrow numbers are quicker to work on.
        values: Array = high.view(f"i{width}").astype(np.int32 if width <= 2 else np.int64)
        values <<= 16
        values |= low
        if kept is None:
            piece[:] = values
        else:
            piece[:] = 0
            piece[kept] = values.astype(np.int64)

    def _next(self, length: int, count: int, dtype: str) -> Array:
        frame, self.rest = self.rest[:length], self.rest[length:]
        if zstandard.frame_content_size(frame) != count * np.dtype(dtype).itemsize:
            raise ValueError
        return np.frombuffer(_zstd.reader.decompress(frame), dtype)
