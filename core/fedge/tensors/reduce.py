"""Reducers: one slice of many updates in, one slice out. Updates are read one at a time, in the order given."""

from collections.abc import Sequence

import numpy as np

from fedge.blob import Blob
from fedge.tensors.layout import Array, Slice


def weighted_mean(piece: Slice, base: Blob, updates: Sequence[Blob], shares: Sequence[float]) -> Array:
    """`shares` sum to one. Sums are made in float64; integers and booleans round to the nearest value."""
    # 64-bit values have no wider type, so their changes are averaged: what nobody changed then stays exact.
    origin = piece.read(base) if piece.dtype.itemsize == 8 else None
    if origin is not None and piece.is_float:
        origin = np.where(np.isfinite(origin), origin, 0)
    total, term = np.zeros(piece.count), np.empty(piece.count)
    for update, share in zip(updates, shares, strict=True):
        term[:] = piece.read(update) if origin is None else piece.read(update) - origin
        term *= share
        total += term
    mean: Array = total if piece.is_float else np.rint(total).astype(piece.dtype)
    return mean if origin is None else origin + mean
