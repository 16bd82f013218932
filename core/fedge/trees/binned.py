"""A site's training rows as bins: which node each row is in, and each node's histogram."""

import math

import numpy as np
from scipy.sparse import csc_array

from fedge.tensors.layout import Array
from fedge.trees.bins import Bins
from fedge.trees.forest import Heading, right_sets

# So many cells, and the slots of so many columns, stay in the processor's cache.
_ROWS_AT_A_TIME, _COLUMNS_AT_A_TIME = 2**12, 32
# NumPy adds one long row far quicker than many short ones, so offsets are repeated for this many.
_ROWS_IN_A_RUN = 64


class Gradients:
    """Where their sums leave room, a row's gradient and hessian share one int64, which halves the work."""

    def __init__(self, first: Array, second: Array) -> None:
        gradient_bits, self._shift = (
            (_ROWS_AT_A_TIME * int(max(each.max(), -each.min()))).bit_length() for each in (first, second)
        )
        self.vectors = [(first << self._shift) + second] if gradient_bits + self._shift < 63 else [first, second]

    def apart(self, sums: list[Array]) -> list[Array]:
        """Of the vectors' sums over one stretch of rows."""
        return sums if len(sums) == 2 else [sums[0] >> self._shift, sums[0] & (1 << self._shift) - 1]


class _Stretch:
    """Some rows of a block, as a sparse matrix with a 1 in each slot that they are in.

    It is filled in place, since making a matrix takes longer than multiplying with it.
    """

    def __init__(self, rows: int, columns: int, slots: int) -> None:
        rows = math.ceil(min(rows, _ROWS_AT_A_TIME) / _ROWS_IN_A_RUN) * _ROWS_IN_A_RUN
        self._starts, cells = np.arange(rows + 1, dtype=np.int32) * columns, rows * columns
        self._matrix = csc_array(
            (np.ones(cells, np.int64), np.zeros(cells, np.int32), self._starts.copy()), (slots, rows)
        )
        self._runs, self._values = self._matrix.indices.reshape(-1, _ROWS_IN_A_RUN * columns), np.zeros(rows, np.int64)

    def sums(self, codes: Array, offsets: Array, vectors: list[Array]) -> list[Array]:
        self._matrix.indices[: codes.size] = codes.ravel()
        self._runs[: math.ceil(len(codes) / _ROWS_IN_A_RUN)] += offsets
        np.minimum(self._starts, codes.size, out=self._matrix.indptr)
        found = []
        for vector in vectors:
            self._values[: len(codes)] = vector
            found.append(self._matrix @ self._values)
        return found


class BinnedRows:
    def __init__(self, heading: Heading, bins: Bins, inputs: Array) -> None:
        self._heading, self._bins, (self._count, columns) = heading, bins, inputs.shape
        width = math.ceil(columns / math.ceil(columns / _COLUMNS_AT_A_TIME))
        codes = bins.encode(inputs)
        # Blocks of columns, each with its cells, their offsets and its slots. The last is padded to the same width.
        self._blocks: list[tuple[Array, Array, slice]] = []
        for first in range(0, columns, width):
            firsts, padding = bins.first_slots[first : first + width], (0, max(0, first + width - columns))
            slots = slice(firsts[0], bins.missing_slots[first + len(firsts) - 1] + 1)
            offsets = np.pad(firsts, padding, constant_values=slots.stop) - slots.start
            cells = np.pad(codes[:, first : first + width], ((0, 0), padding))
            self._blocks.append((cells, np.tile(offsets.astype(np.int32), _ROWS_IN_A_RUN), slots))
        self._columns = [column for cells, _, _ in self._blocks for column in cells.T]
        self._stretch = _Stretch(self._count, width, max(each.stop - each.start for _, _, each in self._blocks) + 1)
        # The round's nodes as they were last seen, and the rows in each leaf of those.
        self._nodes, self._rows = np.zeros(0, heading.node), dict[int, Array]()

    def add_leaves(self, nodes: Array, margins: Array) -> None:
        added, outputs, values = np.empty_like(margins), nodes["output"].tolist(), nodes["value"].tolist()
        for number, rows in self._place(nodes).items():
            added[outputs[number]][rows] = values[number]
        margins += added

    def histograms(self, nodes: Array, wanted: list[int], gradients: Gradients) -> Array:
        """Int64 (2, wanted, slots)."""
        placed, outputs = self._place(nodes), nodes["output"].tolist()
        found = np.zeros((2, len(wanted), self._bins.slots), np.int64)
        for index, number in enumerate(wanted):
            for start in range(0, len(placed[number]), _ROWS_AT_A_TIME):
                stretch = slice(start, start + _ROWS_AT_A_TIME)
                rows = stretch if len(placed[number]) == self._count else placed[number][stretch]
                vectors = [_take(vector[outputs[number]], rows) for vector in gradients.vectors]
                for cells, offsets, slots in self._blocks:
                    sums = gradients.apart(self._stretch.sums(_take(cells, rows), offsets, vectors))
                    for total, part in zip(found[:, index, slots], sums, strict=True):
                        total += part[: len(total)]
        return found

    def _place(self, nodes: Array) -> dict[int, Array]:
        """Go on from the splits already made, if `nodes` have them too."""
        made = self._nodes["left"].nonzero()[0]
        if not len(made) or len(nodes) < len(self._nodes) or _bytes(nodes, made) != _bytes(self._nodes, made):
            self._rows = dict.fromkeys(range(self._heading.objective.outputs), np.arange(self._count))
        self._nodes = nodes[:0]
        # Rows are about to be read here and there, which is far quicker once a sweep has brought them into the cache.
        if len(nodes) > 7 and len(self._blocks) == 1 and (cells := self._blocks[0][0]).nbytes < 2**23:
            cells.ravel()[::64].max()
        splits = zip(*(nodes[name].tolist() for name in ("left", "column", "value", "missing_left")), strict=True)
        for number, (left, column, value, missing_left) in enumerate(splits):
            if left and (rows := self._rows.pop(number, None)) is not None:
                edges, codes = self._bins.edges[column], self._columns[column][rows]
                if self._heading.categories[column] is not None:
                    goes_left = np.append(~right_sets(nodes[number])[: len(edges) + 1], missing_left).take(codes)
                else:
                    goes_left = codes <= int(edges.searchsorted(np.float32(value)))
                    goes_left = goes_left | (codes > len(edges)) if missing_left else goes_left
                self._rows[left], self._rows[left + 1] = rows.compress(goes_left), rows.compress(~goes_left)
        self._nodes = nodes
        return self._rows


def _take(values: Array, rows: Array | slice) -> Array:
    return values[rows] if isinstance(rows, slice) else values.take(rows, axis=0)


def _bytes(nodes: Array, numbers: Array) -> bytes:
    return nodes.take(numbers).tobytes()
