"""Cuts windows from whole blocks."""

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from fedge.streams import Block
from fedge.tensors.layout import Array


def cut_windows(pieces: Iterable[tuple[Block, Any]], size: int, stride: int) -> Iterator[tuple[Array, Any]]:
    """(windows, label) for each unbroken stretch of one label. A piece is a block of rows and its label."""
    for rows, label in _stretches(pieces):
        if sum(map(len, rows)) >= size:
            yield sliding_window_view(np.concatenate(rows), size, axis=0)[::stride].swapaxes(1, 2), label


def _stretches(pieces: Iterable[tuple[Block, Any]]) -> Iterator[tuple[list[Array], Any]]:
    rows: list[Array] = []
    following, current = 0, None
    for block, label in pieces:
        if rows and (block.start, label) != (following, current):
            yield rows, current
            rows = []
        rows.append(block.data)
        following, current = block.end + 1, label
    yield rows, current
