"""Every reply is one vector of whole numbers, of which the coordinator needs only the fleet's sum.

On the wire come all the low 16 bits, which are noise unless they are zero, and then each higher byte of all.
"""

import struct

import numpy as np
import zstandard

from fedge.errors import FedgeError
from fedge.tensors.layout import Array

# The bytes in each high part, and the length of the first frame.
_HEADER = struct.Struct("<BQ")
_WIDTHS = (1, 2, 4, 8)
# Added to a high part, so that a small negative one has no more bytes in use than a positive one.
_BIAS = 64


def most_bytes(size: int) -> int:
    return 11 * size + 1024


def pack(values: Array) -> bytes:
    values = values.ravel()
    high = values >> 16
    high += _BIAS
    largest = max(int(high.max(initial=0)), ~int(high.min(initial=0)))
    width = next(width for width in _WIDTHS if largest < 1 << 8 * width - 1)
    high = high.astype(f"i{width}")
    planes = np.concatenate([(high >> 8 * place).astype(np.uint8) for place in range(width)])
    first = zstandard.compress(values.astype("<u2").data, -20)
    return _HEADER.pack(width, len(first)) + first + zstandard.compress(planes.data, 1)


def unpack(data: bytes, size: int) -> Array:
    """A payload that may have come from anyone."""
    try:
        width, length = _HEADER.unpack_from(data)
        if width not in _WIDTHS:
            raise ValueError
        frames = memoryview(data)[_HEADER.size :]
        low, planes = _inflate(frames[:length], size, "<u2"), _inflate(frames[length:], size * width, "u1")
    except (struct.error, zstandard.ZstdError, ValueError):
        raise FedgeError("its sums cannot be read") from None
    high = np.zeros(size, f"u{width}")
    for place, plane in enumerate(planes.reshape(width, size)):
        high |= plane.astype(high.dtype) << 8 * place
    values: Array = np.subtract(high.view(f"i{width}"), _BIAS, dtype=np.int64)
    values <<= 16
    values |= low
    return values


def _inflate(frame: memoryview, size: int, dtype: str) -> Array:
    if zstandard.frame_content_size(frame) != size * np.dtype(dtype).itemsize:
        raise ValueError
    return np.frombuffer(zstandard.decompress(frame), dtype)
