"""One number for each trained value of a model, such as an optimiser's moment.

The file is the hash of the model's header, then the numbers in the model's order. They are float32, or float64
if any of the model's are, so that a half-precision model's state does not underflow.
"""

import math
from pathlib import Path

import numpy as np

from fedge.blob import INLINE_BYTES, Blob
from fedge.errors import FedgeError
from fedge.tensors.layout import DTYPES, Array, Layout, Slice

_MARK_BYTES = 64


def is_trained(piece: Slice) -> bool:
    return piece.is_float and not piece.is_buffer


class Vector:
    """Reads the old vector and writes the new, a slice at a time and in order."""

    def __init__(self, layout: Layout, old: Blob | None, path: Path) -> None:
        mark = Blob.of(layout.header).digest.encode()
        # None, or one inherited from a different model, reads as zeros.
        self._old = old if old and old.read(0, _MARK_BYTES) == mark else None
        self._dtype, self._path, self._offset = _dtype(layout), path, _MARK_BYTES
        self._unwritten = bytearray(mark)
        self._mode = "wb"

    def read(self, piece: Slice) -> Array:
        """The old values that the next `write` replaces."""
        if not self._old:
            return np.zeros(piece.count)
        return Slice(self._offset, piece.count, self._dtype, False).read(self._old).astype(np.float64)

    def write(self, values: Array) -> None:
        rounded = values.astype(self._dtype)
        if not np.isfinite(rounded).all():
            raise FedgeError("the method's state overflowed; lower the learning rate")
        self._offset += rounded.nbytes
        self._unwritten += rounded.data
        if self._offset > INLINE_BYTES:
            with self._path.open(self._mode) as file:
                file.write(self._unwritten)
            self._unwritten, self._mode = bytearray(), "ab"

    def finish(self) -> Blob:
        return Blob.of(bytes(self._unwritten)) if self._unwritten else Blob.from_file(self._path)


def by_name(layout: Layout, data: bytes | None) -> dict[str, Array]:
    """A whole vector, in the shapes of the model's tensors. None gives zeros."""
    trained = [t for t in layout.tensors if not t.is_buffer and DTYPES[t.dtype].kind not in "iub"]
    ends = np.cumsum([0, *(math.prod(tensor.shape) for tensor in trained)])
    dtype = _dtype(layout)
    values = np.zeros(ends[-1], dtype) if data is None else np.frombuffer(data, dtype, offset=_MARK_BYTES).copy()
    return {t.name: values[start:end].reshape(t.shape) for t, start, end in zip(trained, ends, ends[1:], strict=False)}


def _dtype(layout: Layout) -> np.dtype[np.generic]:
    return DTYPES["F64" if any(t.dtype == "F64" and not t.is_buffer for t in layout.tensors) else "F32"]
