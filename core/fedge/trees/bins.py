"""The fleet's bins. A histogram has a slot for each bin of each column, and after those one for its missing cells."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fedge.tensors.layout import Array

_ABOVE_ALL = np.finfo(np.float32).max
MISSING_KEY = np.uint32(2**32 - 1)


class Bins:
    def __init__(self, edges: Sequence[Array]) -> None:
        """Each edge is the lowest value of a bin; the first bin has none. A category's bin is its position."""
        self.edges = edges
        widths = np.array([len(each) + 2 for each in edges])
        self.slots = int(widths.sum())
        self.first_slots, self.missing_slots = widths.cumsum() - widths, widths.cumsum() - 1
        self.column_of = np.repeat(np.arange(len(edges)), widths)

    @classmethod
    def read(cls, data: bytes, columns: int) -> Self:
        lengths = np.frombuffer(data, "<i4", columns)
        return cls(np.split(np.frombuffer(data, "<f4", offset=lengths.nbytes), lengths.cumsum()[:-1]))

    def to_bytes(self) -> bytes:
        lengths = np.array([len(each) for each in self.edges], "<i4")
        return lengths.tobytes() + np.concatenate(self.edges).astype("<f4").tobytes()

    def thresholds(self) -> Array:
        """For each slot, the value below which a cell is in that bin or an earlier one."""
        return np.concatenate([part for each in self.edges for part in (each, [_ABOVE_ALL] * 2)], dtype=np.float32)

    def encode(self, inputs: Array) -> Array:
        """Each cell's slot within its column, in one byte where all fit."""
        codes, rows = np.empty(inputs.shape[::-1], np.uint16), np.arange(len(inputs), dtype=np.uint64)
        for column, edges in enumerate(self.edges):
            # Sorting is far quicker than a search for each cell, above all with each row's number below its key.
            keyed = np.sort(keys_of(inputs[:, column]).astype(np.uint64) << 32 | rows)
            ends = keyed.searchsorted(keys_of(np.append(edges, np.float32(np.inf))).astype(np.uint64) << 32)
            slots = np.arange(len(edges) + 2, dtype=np.uint16).repeat(np.diff(ends, prepend=0, append=len(rows)))
            codes[column][(keyed & 2**32 - 1).view(np.int64)] = slots
        return codes.T.astype(np.uint8 if codes.max(initial=0) < 256 else np.uint16, order="C")


def keys_of(values: Array) -> Array:
    """Float32 values as uint32 keys in the same order. NaN has the greatest."""
    # Adding zero makes one value of 0.0 and -0.0.
    bits = (values := values + np.float32(0)).view(np.int32)
    keys: Array = (bits ^ (bits >> 31 | -(2**31))).view(np.uint32)
    keys |= np.isnan(values) * MISSING_KEY
    return keys
