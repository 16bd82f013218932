"""The fleet's bins. A histogram has a slot for each bin of each column, and after those one for its missing cells."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from fedge.tensors.layout import Array

_ABOVE_ALL = np.finfo(np.float32).max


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
        codes = np.empty(inputs.shape, np.uint16)
        for column, edges in enumerate(self.edges):
            # Sorting is far quicker than a search for each cell. NaN sorts last, past this further edge.
            order = (values := inputs[:, column].copy()).argsort()
            ends = values[order].searchsorted(np.append(edges, np.float32(np.inf)))
            codes[order, column] = np.arange(len(edges) + 2, dtype=np.uint16).repeat(
                np.diff(np.r_[0, ends, len(order)])
            )
        return codes.astype(np.uint8) if codes.max(initial=0) < 256 else codes
