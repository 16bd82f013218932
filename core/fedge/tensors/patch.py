"""A model as its difference from one that the other side already has.

Both sides know the layout, so a patch is only a record for each piece of it, in order:

    step (float32), type of the values (a byte), and the lengths of two zstd frames (uint32 each); the frames

In a large parameter, the first frame has a bit for each value that changed, and the second has those changes in
steps. Buffers and small tensors are exact: the second frame is the XOR of their bytes. A piece that did not change
has no frames. Applying a patch takes one multiplication and one addition, so every machine gets the same bits.
"""

import math
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import groupby
from typing import Any

import numpy as np
import zstandard

from fedge.blob import Blob
from fedge.tensors.layout import DTYPES, SLICE_VALUES, Array, BadPayload, Layout, Slice, TensorSpec

# Smaller tensors, such as biases and norms' scales, matter far more than they weigh.
SMALLEST_LOSSY = 1024
# What rounding left out need not be known precisely, and a device writes it to its disk each round.
RESIDUAL = DTYPES["BF16"]

_RECORD = struct.Struct("<fBII")
_UNCHANGED, _EXACT = 0, 1
_VALUE_TYPES: dict[int, np.dtype[Any]] = {2: DTYPES["I8"], 3: DTYPES["I16"], 4: DTYPES["F16"]}
_TYPE_CODES = {dtype: code for code, dtype in _VALUE_TYPES.items()}

# Given a piece's finite changes, a step and the changes in steps.
Quantiser = Callable[[Array], tuple[np.float32, Array]]


def nearest(steps_of_rms: float) -> Quantiser:
    """To the nearest multiple of so many times the root mean square. Coarse steps need the residual fed back."""

    def quantise(change: Array) -> tuple[np.float32, Array]:
        step = np.float32(steps_of_rms * _rms(change))
        # A change that is the same everywhere would otherwise never reach half a step.
        step = min(step, np.float32(max(change.max(), -change.min())))
        return step, _as_integers(np.rint(change / step))

    return quantise


def stochastic(bits: int, random: np.random.Generator) -> Quantiser:
    """FedPAQ's: up or down to a neighbouring level, with the odds that make it right on average."""

    def quantise(change: Array) -> tuple[np.float32, Array]:
        levels = 2 ** (bits - 1) - 1
        step = np.float32(max(change.max(), -change.min()) / levels)
        rounded = np.floor(change / step + random.random(len(change), np.float32))
        return step, _as_integers(rounded.clip(-levels, levels, out=rounded))

    return quantise


def half_precision(change: Array) -> tuple[np.float32, Array]:
    """Scaled first, so that float16's narrow range neither overflows nor flushes small changes to zero."""
    step = np.float32(_rms(change))
    return step, (change / step).astype(np.float16)


@dataclass(frozen=True, slots=True)
class Encoded:
    """One piece: its record, the values that applying it gives, and what is left to send later."""

    record: bytes
    values: Array
    residual: Array


def encode(
    layout: Layout, before: Blob, after: Blob, quantise: Quantiser, residual: Blob | None = None
) -> Iterator[Encoded]:
    """`residual` is what the last patch left out: the `residual` of each of its pieces, end to end."""
    compress, offset = zstandard.ZstdCompressor(level=1).compress, 0
    for piece, is_lossy in _pieces(layout):
        old, new = piece.read(before), piece.read(after)
        if not is_lossy:
            yield Encoded(_exact_record(old, new, compress), new, np.empty(0, RESIDUAL))
            continue
        with np.errstate(all="ignore"):
            change = (new - old).astype(np.float32, copy=False) if piece.dtype.itemsize > 2 else _wide(new) - _wide(old)
            if residual:
                change += replace(piece, offset=offset, dtype=RESIDUAL).read(residual).astype(np.float32)
            offset += piece.count * RESIDUAL.itemsize
            # Nothing to scale by. A NaN goes as it is, for the coordinator to name.
            if not 1e-30 < _rms(change) < 1e15:
                encoded = Encoded(_exact_record(old, new, compress), new, np.zeros(piece.count, RESIDUAL))
            else:
                encoded = _lossy(old, change, quantise, compress)
        yield encoded


def overlap(layout: Layout, before: Blob, after: Blob, residual: Blob) -> tuple[float, float, float]:
    """Over the rounded tensors, the sums of change x residual, of the residual squared and of the change squared."""
    sums, offset = np.zeros(3), 0
    for piece in (piece for piece, is_lossy in _pieces(layout) if is_lossy):
        change = _wide(piece.read(after)) - _wide(piece.read(before))
        left_out = replace(piece, offset=offset, dtype=RESIDUAL).read(residual).astype(change.dtype)
        offset += piece.count * RESIDUAL.itemsize
        sums += change @ left_out, left_out @ left_out, change @ change
    return float(sums[0]), float(sums[1]), float(sums[2])


def apply(layout: Layout, before: Blob, patches: Blob) -> Iterator[bytes | memoryview]:
    """The bytes of the model that one patch, or several end to end, make of `before`. They may come from anyone."""
    pieces, decompress = _pieces(layout), zstandard.ZstdDecompressor().decompress
    records = _record_offsets(patches, len(pieces))
    yield layout.header
    for index, (piece, is_lossy) in enumerate(pieces):
        values = piece.read(before)
        for offset in records[index :: len(pieces)]:
            try:
                values = _apply_record(values, patches, offset, is_lossy, decompress)
            except (ValueError, KeyError, zstandard.ZstdError):
                raise BadPayload(f"{layout.name_at(piece.offset)} cannot be decompressed") from None
        yield values.view(np.uint8).data


def residual_bytes(layout: Layout) -> int:
    return sum(piece.count for piece, is_lossy in _pieces(layout) if is_lossy) * RESIDUAL.itemsize


def most_bytes(layout: Layout) -> int:
    """No patch is larger than this."""
    return layout.size + layout.size // 100 + 128 * len(_pieces(layout))


def most_rounded_bytes(layout: Layout) -> int:
    """Nor is one whose large parameters are rounded, which takes 17 bits for a value at most."""
    saved = sum(piece.count * (8 * piece.dtype.itemsize - 17) // 8 for piece, is_lossy in _pieces(layout) if is_lossy)
    return most_bytes(layout) - saved


def check_is_one(layout: Layout, patch: Blob) -> None:
    """Several patches cost several passes over the model, which only the coordinator may ask for."""
    _record_offsets(patch, len(_pieces(layout)), only_one=True)


@lru_cache(maxsize=8)
def _pieces(layout: Layout) -> list[tuple[Slice, bool]]:
    """Each large parameter by itself, with a step of its own. The exact tensors between them go together."""

    def group(tensor: TensorSpec) -> tuple[str, str | None]:
        is_lossy = "F" in tensor.dtype and not tensor.is_buffer and math.prod(tensor.shape) >= SMALLEST_LOSSY
        return tensor.dtype, tensor.name if is_lossy else None

    pieces, offset = [], len(layout.header)
    for (name, lossy), tensors in groupby(layout.tensors, group):
        dtype, values = DTYPES[name], sum(math.prod(tensor.shape) for tensor in tensors)
        parts = math.ceil(values / SLICE_VALUES)
        for part in range(parts):
            count = values * (part + 1) // parts - values * part // parts
            pieces.append((Slice(offset, count, dtype, is_buffer=False), lossy is not None))
            offset += count * dtype.itemsize
    return pieces


def _exact_record(old: Array, new: Array, compress: Callable[[Any], bytes]) -> bytes:
    difference = old.view(np.uint8) ^ new.view(np.uint8)
    frame = compress(difference) if difference.any() else b""
    return _RECORD.pack(0, _EXACT if frame else _UNCHANGED, 0, len(frame)) + frame


def _lossy(old: Array, change: Array, quantise: Quantiser, compress: Callable[[Any], bytes]) -> Encoded:
    step, steps = quantise(change)
    changed = steps != 0
    places = np.flatnonzero(changed)
    steps = steps[places]
    frames = compress(np.packbits(changed)), compress(steps)
    values = _moved(old, places, steps, step)
    # Measured after rounding to the tensor's own type, so that bfloat16's coarseness is fed back too.
    change[places] -= _wide(values[places]) - _wide(old[places])
    header = _RECORD.pack(step, _TYPE_CODES[steps.dtype], *map(len, frames))
    return Encoded(b"".join((header, *frames)), values, change.astype(RESIDUAL))


def _moved(values: Array, places: Array, steps: Array, step: np.float32) -> Array:
    moved = values.copy()
    with np.errstate(all="ignore"):
        moved[places] = _wide(values[places]) + steps.astype(np.float32) * step
    return moved


def _apply_record(values: Array, patch: Blob, offset: int, is_lossy: bool, decompress: Callable[..., bytes]) -> Array:
    def expand(frame: bytes, size: int) -> bytes:
        # Checked first, since zstd would allocate whatever size a frame declares.
        if zstandard.frame_content_size(frame) != size:
            raise ValueError("a frame is of the wrong size")
        return decompress(frame)

    step, code, mask_length, values_length = _RECORD.unpack(patch.read(offset, _RECORD.size))
    if code == _UNCHANGED:
        return values
    frames = patch.read(offset + _RECORD.size, mask_length + values_length)
    if code == _EXACT:
        difference = np.frombuffer(expand(frames[mask_length:], values.nbytes), np.uint8)
        return (values.view(np.uint8) ^ difference).view(values.dtype)
    if not is_lossy:
        raise ValueError("this piece must be exact")
    mask = np.frombuffer(expand(frames[:mask_length], math.ceil(len(values) / 8)), np.uint8)
    places, dtype = np.flatnonzero(np.unpackbits(mask, count=len(values)).view(bool)), _VALUE_TYPES[code]
    steps = np.frombuffer(expand(frames[mask_length:], len(places) * dtype.itemsize), dtype)
    return _moved(values, places, steps, np.float32(step))


def _record_offsets(patches: Blob, per_patch: int, only_one: bool = False) -> list[int]:
    offsets, offset = list[int](), 0
    while offset + _RECORD.size <= patches.size and not (only_one and len(offsets) == per_patch):
        offsets.append(offset)
        length = sum(_RECORD.unpack(patches.read(offset, _RECORD.size))[2:])
        offset += _RECORD.size + (length if length <= 16 * SLICE_VALUES else patches.size)
    if offset != patches.size or not offsets or len(offsets) % per_patch:
        raise BadPayload("the compressed payload is cut short, or is not for this model")
    return offsets


def _wide(values: Array) -> Array:
    return values if values.dtype.itemsize >= 4 else values.astype(np.float32)


def _rms(values: Array) -> float:
    return math.sqrt(float(values @ values) / len(values))


def _as_integers(rounded: Array) -> Array:
    return rounded.astype(np.int8 if rounded.min() >= -128 and rounded.max() <= 127 else np.int16)
