"""Reducers: one slice of many updates in, one slice out. Updates are read one at a time, in the order given."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from fedge.blob import Blob
from fedge.tensors.layout import Array, Slice
from fedge.tensors.model import Model

__all__ = ["squared_distances", "trimmed_mean", "weighted_mean"]

# Reducers that need all updates side by side hold this many values at once, however large the cohort.
STACK_VALUES = 2 * 2**20


def weighted_mean(piece: Slice, base: Blob, updates: Sequence[Blob], shares: Sequence[float]) -> Array:
    """`shares` sum to one. Sums are made in float64; integers and booleans round to the nearest value."""
    origin = _origin(piece, base)
    total, term = np.zeros(piece.count), np.empty(piece.count)
    for update, share in zip(updates, shares, strict=True):
        term[:] = piece.read(update) if origin is None else piece.read(update) - origin
        term *= share
        total += term
    return _restore(piece, origin, total)


def trimmed_mean(piece: Slice, base: Blob, updates: Sequence[Blob], dropped: int) -> Array:
    """For each value, the mean of what is left without the `dropped` lowest and the `dropped` highest."""
    parts = []
    for part in _narrowed(piece, len(updates)):
        origin = _origin(part, base)
        columns = np.empty((part.count, len(updates)), np.float32 if part.dtype == np.float32 else np.float64)
        for index, update in enumerate(updates):
            columns[:, index] = part.read(update) if origin is None else part.read(update) - origin
        columns.sort()
        parts.append(_restore(part, origin, columns[:, dropped : len(updates) - dropped].mean(1, np.float64)))
    return np.concatenate(parts)


def squared_distances(base: Model, updates: Sequence[Blob]) -> Array:
    """Between every two updates, over all floats."""
    products = np.zeros((len(updates), len(updates)))
    for part in (part for piece in base.layout.slices if piece.is_float for part in _narrowed(piece, len(updates))):
        # Changes are small beside weights, so little cancels below. An infinite mask has not changed.
        start, changes = part.read(base.blob).astype(np.float64), np.zeros((len(updates), part.count))
        for change, update in zip(changes, updates, strict=True):
            np.subtract(part.read(update), start, out=change, where=np.isfinite(start))
        products += changes @ changes.T
    squares = products.diagonal()
    return np.asarray(np.maximum(squares[:, None] + squares - 2 * products, 0))


def _narrowed(piece: Slice, updates: int) -> Iterator[Slice]:
    width = max(1, STACK_VALUES // updates)
    for start in range(0, piece.count, width):
        yield replace(piece, offset=piece.offset + start * piece.dtype.itemsize, count=min(width, piece.count - start))


def _origin(piece: Slice, base: Blob) -> Array | None:
    """64-bit values have no wider type, so their changes are reduced: what nobody changed then stays exact."""
    if piece.dtype.itemsize < 8:
        return None
    origin = piece.read(base)
    return np.where(np.isfinite(origin), origin, 0) if piece.is_float else origin


def _restore(piece: Slice, origin: Array | None, total: Array) -> Array:
    mean: Array = total if piece.is_float else np.rint(total).astype(piece.dtype)
    return mean if origin is None else origin + mean
