"""Where each tensor lies in a model or an update.

Both are safetensors files in one canonical form, so two that hold the same tensors have the same header.
Tensors of one dtype and role lie side by side, and arithmetic runs over those stretches in slices: its cost
depends on the number of values, not of tensors, and its memory on neither.
"""

import json
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from fedge.blob import Blob
from fedge.errors import FedgeError

Array = NDArray[Any]

DTYPES: dict[str, np.dtype[Any]] = {
    "F64": np.dtype("<f8"),
    "F32": np.dtype("<f4"),
    "F16": np.dtype("<f2"),
    "BF16": np.dtype(ml_dtypes.bfloat16),
    "I64": np.dtype("<i8"),
    "I32": np.dtype("<i4"),
    "I16": np.dtype("<i2"),
    "I8": np.dtype("i1"),
    "U8": np.dtype("u1"),
    "BOOL": np.dtype("?"),
}
MAX_HEADER_BYTES = 32 * 2**20
# Large enough to hide Python's overhead, small enough for its float64 sums to stay in cache.
SLICE_VALUES = 128 * 1024


class BadPayload(FedgeError):
    """A model or an update cannot be used."""


class NotFinite(BadPayload):
    code = "non_finite"


@dataclass(frozen=True, slots=True)
class TensorSpec:
    name: str
    dtype: str
    shape: tuple[int, ...]
    is_buffer: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


@dataclass(frozen=True, slots=True)
class Slice:
    """Consecutive values of one dtype and role. `offset` counts bytes from the start of the file."""

    offset: int
    count: int
    dtype: np.dtype[Any]
    is_buffer: bool

    @property
    def is_float(self) -> bool:
        return self.dtype.kind not in "iub"

    def read(self, blob: Blob) -> Array:
        return np.frombuffer(blob.read(self.offset, self.count * self.dtype.itemsize), self.dtype)


class Layout:
    def __init__(self, tensors: Iterable[TensorSpec], ties: Mapping[str, str] | None = None) -> None:
        """`ties` maps the other names of a tied tensor to the one under which it is stored."""
        # Wider types first keeps every tensor aligned.
        self.tensors = sorted(tensors, key=lambda t: (-DTYPES[t.dtype].itemsize, t.dtype, t.is_buffer, t.name))
        self.ties = dict(sorted((ties or {}).items()))
        buffers = [tensor.name for tensor in self.tensors if tensor.is_buffer]
        self.header = encode_header(self.tensors, {"buffers": json.dumps(buffers), "ties": json.dumps(self.ties)})
        *self.offsets, self.size = accumulate((tensor.nbytes for tensor in self.tensors), initial=len(self.header))

    @classmethod
    def read(cls, blob: Blob) -> "Layout":
        """The layout of a payload that may have come from anyone."""
        length = int.from_bytes(blob.read(0, 8), "little")
        if length > min(MAX_HEADER_BYTES, blob.size - 8):
            raise BadPayload("the payload has no readable header")
        layout = _parse(blob.read(0, 8 + length))
        if blob.size < layout.size:
            raise BadPayload(f"{layout.name_at(blob.size)} is cut short")
        if blob.size > layout.size:
            raise BadPayload("the payload has bytes after its last tensor")
        return layout

    @cached_property
    def slices(self) -> list[Slice]:
        slices, offset = [], len(self.header)
        for (name, is_buffer), tensors in groupby(self.tensors, lambda t: (t.dtype, t.is_buffer)):
            dtype = DTYPES[name]
            values = sum(math.prod(tensor.shape) for tensor in tensors)
            for start in range(0, values, SLICE_VALUES):
                slices.append(Slice(offset, min(SLICE_VALUES, values - start), dtype, is_buffer))
                offset += slices[-1].count * dtype.itemsize
        return slices

    def name_at(self, offset: int) -> str:
        return next(t.name for t, start in zip(self.tensors, self.offsets, strict=True) if offset < start + t.nbytes)

    def check_matches(self, other: "Layout") -> None:
        """Raise, naming the tensor, unless `other` is this layout."""
        if other.header == self.header:
            return
        found = {tensor.name: tensor for tensor in other.tensors}
        for wanted in self.tensors:
            tensor = found.pop(wanted.name, None)
            if tensor is None:
                raise BadPayload(f"{wanted.name} is missing")
            if tensor.shape != wanted.shape:
                raise BadPayload(f"{wanted.name} has shape {tensor.shape}, not {wanted.shape}")
            if tensor.dtype != wanted.dtype:
                raise BadPayload(f"{wanted.name} is {DTYPES[tensor.dtype]}, not {DTYPES[wanted.dtype]}")
        raise BadPayload(f"{min(found)} is not in the model" if found else "buffers or ties differ from the model's")


@lru_cache(2)
def _parse(header: bytes) -> Layout:
    try:
        entries = json.loads(header[8:])
        metadata = entries.pop("__metadata__")
        buffers = set(json.loads(metadata["buffers"]))
        tensors = [
            TensorSpec(name, entry["dtype"], tuple(abs(int(n)) for n in entry["shape"][:64]), name in buffers)
            for name, entry in entries.items()
        ]
        layout = Layout(tensors, {alias: str(name) for alias, name in json.loads(metadata["ties"]).items()})
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise BadPayload("the payload has no readable header") from None
    if layout.header != header or not set(layout.ties.values()) <= entries.keys():
        raise BadPayload("the payload's header is not in fedge's form")
    return layout


def encode_header(tensors: Iterable[TensorSpec], metadata: Mapping[str, str]) -> bytes:
    entries: dict[str, object] = {"__metadata__": metadata}
    end = 0
    for tensor in tensors:
        start, end = end, end + tensor.nbytes
        entries[tensor.name] = {"dtype": tensor.dtype, "shape": tensor.shape, "data_offsets": (start, end)}
    text = json.dumps(entries, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text


def as_state_dict(model: Blob, metadata: Mapping[str, str]) -> Iterator[bytes]:
    """A safetensors file that `load_state_dict` takes: a tied tensor appears under each of its names."""
    layout = Layout.read(model)
    stored = {tensor.name: (tensor, offset) for tensor, offset in zip(layout.tensors, layout.offsets, strict=True)}
    for alias, name in layout.ties.items():
        tensor, offset = stored[name]
        stored[alias] = TensorSpec(alias, tensor.dtype, tensor.shape), offset
    ordered = sorted(stored.values(), key=lambda placed: placed[1])
    yield encode_header((tensor for tensor, _ in ordered), metadata)
    for tensor, offset in ordered:
        yield from model.chunks(offset, offset + tensor.nbytes)
