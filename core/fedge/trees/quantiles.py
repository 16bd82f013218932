"""Agrees on bins from pooled counts alone, so that they do not depend on how the rows are divided.

Float32 values are taken in their order as 32-bit keys. The coordinator asks how many fall in each sixteenth of a range,
and goes on into those that are crowded. While a column might have no more values than bins, it goes on into all.
"""

from collections.abc import Callable

import numpy as np

from fedge.blob import Blob
from fedge.exchange.script import Script
from fedge.tensors.layout import Array
from fedge.trees.bins import MISSING_KEY, Bins, keys_of
from fedge.trees.cohort import Cohort
from fedge.trees.forest import Heading

_BITS_A_PASS = 4
_PARTS = 2**_BITS_A_PASS
# A range is crowded while it has more than this share of one bin's rows.
_CROWDED = 1 / 4
_COLUMNS_AT_A_TIME = 128
_SIGN = np.uint32(2**31)
_RANGE = np.dtype([("column", "<u4"), ("start", "<u4")])


def agree_on_bins(cohort: Cohort, heading: Heading, max_bin: int) -> Script[Bins]:
    edges = [np.arange(1, len(categories or ()), dtype=np.float32) for categories in heading.categories]
    numeric = np.flatnonzero(~heading.is_categorical).tolist()
    for first in range(0, len(numeric), _COLUMNS_AT_A_TIME):
        searches = {column: _Search(max_bin) for column in numeric[first : first + _COLUMNS_AT_A_TIME]}
        for shift in range(32 - _BITS_A_PASS, -1, -_BITS_A_PASS):
            if not any(lengths := [len(search.open) for search in searches.values()]):
                break
            ranges = np.empty(sum(lengths), _RANGE)
            ranges["column"] = np.repeat(list(searches), lengths)
            ranges["start"] = np.concatenate([search.open for search in searches.values()])
            options, inputs = {"step": "survey", "shift": shift}, {"ranges": Blob.of(ranges.tobytes())}
            counts = yield from cohort.total(options, inputs, len(ranges) * _PARTS, lambda each: each.min() >= 0)
            for search, own in zip(searches.values(), np.split(counts, _PARTS * np.cumsum(lengths)[:-1]), strict=True):
                search.narrow(own, shift)
        for column, search in searches.items():
            edges[column] = search.edges(cohort.rows)
    return Bins(edges)


def count_ranges(asked: bytes, shift: int, keys_in: Callable[[int], Array]) -> Array:
    """A site's half. `keys_in` gives a column's `sorted_keys`."""
    ranges, counts = np.frombuffer(asked, _RANGE), []
    ends = ((np.arange(1, _PARTS + 1) << shift) - 1).astype(np.uint32)
    for own in np.split(ranges, np.flatnonzero(np.diff(ranges["column"])) + 1):
        keys, starts = keys_in(int(own["column"][0])), own["start"][:, None]
        counts.append(np.diff(keys.searchsorted(starts + ends, side="right"), prepend=keys.searchsorted(starts)))
    return np.concatenate(counts)


def sorted_keys(values: Array) -> Array:
    keys = np.sort(keys_of(values))
    return keys[: keys.searchsorted(MISSING_KEY)]


class _Search:
    """One column's ranges that hold any value: where each starts, and how many it holds."""

    def __init__(self, max_bin: int) -> None:
        self._max_bin = max_bin
        self._starts, self._counts = np.zeros(1, np.int64), np.zeros(1, np.int64)
        self._is_open = np.ones(1, bool)

    @property
    def open(self) -> Array:
        return np.asarray(self._starts[self._is_open])

    def narrow(self, counts: Array, shift: int) -> None:
        parts, stays = (self.open[:, None] + (np.arange(_PARTS) << shift)).ravel(), ~self._is_open
        starts = np.concatenate([self._starts[stays], parts[counts > 0]])
        order = starts.argsort()
        self._starts, self._counts = starts[order], np.concatenate([self._counts[stays], counts[counts > 0]])[order]
        self._is_open = order >= stays.sum()
        if len(starts) > self._max_bin:
            self._is_open &= self._counts > max(1, self._counts.sum() / self._max_bin * _CROWDED)

    def edges(self, rows: int) -> Array:
        present, starts = self._counts.sum(), self._starts[1:]
        # Missing cells take one of the bins, so that with 256 a cell still fits in a byte.
        if len(self._starts) > (bins := max(2, self._max_bin - int(present < rows))):
            middles = self._counts.cumsum() - self._counts / 2
            firsts = middles.searchsorted(np.arange(1, bins) * present / bins)
            starts = self._starts[np.unique(firsts.clip(1, len(starts)))]
        keys = starts.astype(np.uint32)
        return np.where(keys >= _SIGN, keys ^ _SIGN, ~keys).view(np.float32)
