"""Training rows as bins: which node each row is in, and each node's histogram."""

import math
from functools import cache

import numpy as np

from fedge.tensors.layout import Array
from fedge.trees.bins import Bins
from fedge.trees.forest import Heading, right_sets

# A site works through its rows in shards of at most so many, whose cells stay in the processor's last cache.
SHARD_ROWS = 2**17
# So many cells, and the slots of so many columns, stay in its nearer ones.
_ROWS_AT_A_TIME, _COLUMNS_AT_A_TIME = 2**12, 32
# NumPy adds one long row far quicker than many short ones, so offsets are repeated for this many.
_ROWS_IN_A_RUN = 256


class Gradients:
    """Where sums of `rows` of them leave room, a row's gradient and hessian share one int64, which halves the work."""

    def __init__(self, first: Array, second: Array, rows: int) -> None:
        gradient_bits, self._shift = (
            (rows * int(max(each.max(), -each.min()))).bit_length() for each in (first, second)
        )
        self.vectors = [(first << self._shift) + second] if gradient_bits + self._shift < 63 else [first, second]

    def add_apart(self, sums: Array, totals: Array) -> None:
        """`sums` are of the vectors, and `totals` of gradients and hessians."""
        if len(sums) == 2:
            totals += sums
        else:
            totals[0] += sums[0] >> self._shift
            totals[1] += sums[0] & (1 << self._shift) - 1


class _Stretch:
    """Room for the slots of some rows of a block. A new array each time would cost as much as filling it."""

    def __init__(self, columns: int) -> None:
        self._runs = np.zeros((_ROWS_AT_A_TIME // _ROWS_IN_A_RUN, _ROWS_IN_A_RUN * columns), np.intp)
        self._slots = self._runs.reshape(-1, columns)

    def slots_of(self, codes: Array, offsets: Array) -> Array:
        """Each cell's slot in the histogram, row by row. Valid until the next call."""
        slots = self._slots[: len(codes)]
        slots[:] = codes
        self._runs[: math.ceil(len(codes) / _ROWS_IN_A_RUN)] += offsets
        return slots.ravel()


# A worker does one thing at a time, so all its shards and simulated sites can share these.
_stretch_of = cache(_Stretch)


class BinnedRows:
    def __init__(self, heading: Heading, bins: Bins, inputs: Array) -> None:
        self._heading, self._bins, (self._count, columns) = heading, bins, inputs.shape
        width, codes = math.ceil(columns / math.ceil(columns / _COLUMNS_AT_A_TIME)), bins.encode(inputs)
        # Blocks of columns, with their offsets. The last is padded with columns that fall in a spare slot.
        self._blocks: list[tuple[Array, Array]] = []
        for first in range(0, columns, width):
            own, padding = slice(first, first + width), (0, max(0, first + width - columns))
            offsets = np.pad(bins.first_slots[own], padding, constant_values=bins.slots).astype(np.intp)
            self._blocks.append((np.pad(codes[:, own], ((0, 0), padding)), np.tile(offsets, _ROWS_IN_A_RUN)))
        self._columns = [column for cells, _ in self._blocks for column in cells.T]
        self._width, self._stretch = width, _stretch_of(width)
        # The rows in the fullest slot. Until that is known, any may have all.
        self._fullest = self._count
        ones, counts = np.ones((1, self._count), np.int64), np.zeros((2, bins.slots), np.int64)
        self._add_up(np.arange(self._count), 0, self.gradients(ones, ones), counts)
        self._fullest = int(counts.max())
        # The round's nodes as they were last seen, and the rows in each leaf of those.
        self._nodes, self._rows = np.zeros(0, heading.node), dict[int, Array]()

    def gradients(self, first: Array, second: Array) -> Gradients:
        return Gradients(first, second, min(self._fullest, _ROWS_AT_A_TIME))

    def add_leaves(self, nodes: Array, margins: Array) -> None:
        added, outputs, values = np.empty_like(margins), nodes["output"].tolist(), nodes["value"].tolist()
        for number, rows in self._place(nodes).items():
            added[outputs[number]][rows] = values[number]
        margins += added

    def add_histograms(self, nodes: Array, wanted: list[int], gradients: Gradients, totals: Array) -> None:
        """`totals` are int64 (2, wanted, slots)."""
        placed, outputs = self._place(nodes), nodes["output"].tolist()
        for index, number in enumerate(wanted):
            if len(placed[number]):
                self._add_up(placed[number], outputs[number], gradients, totals[:, index])

    def _add_up(self, rows: Array, output: int, gradients: Gradients, totals: Array) -> None:
        sums = np.zeros((len(gradients.vectors), self._bins.slots + 1), np.int64)
        vectors, into, is_all = [vector[output] for vector in gradients.vectors], list(sums), len(rows) == self._count
        for start in range(0, len(rows), _ROWS_AT_A_TIME):
            if start and self._fullest > _ROWS_AT_A_TIME:
                gradients.add_apart(sums[:, :-1], totals)
                sums[:] = 0
            some = slice(start, start + _ROWS_AT_A_TIME) if is_all else rows[start : start + _ROWS_AT_A_TIME]
            values = [_take(vector, some).repeat(self._width) for vector in vectors]
            for cells, offsets in self._blocks:
                slots = self._stretch.slots_of(_take(cells, some), offsets)
                for own_sums, own_values in zip(into, values, strict=True):
                    # Not bincount, which is no quicker and adds in floats, with only 53 bits.
                    np.add.at(own_sums, slots, own_values)
        gradients.add_apart(sums[:, :-1], totals)

    def _place(self, nodes: Array) -> dict[int, Array]:
        """Go on from the splits already made, if `nodes` have them too."""
        made = self._nodes["left"].nonzero()[0]
        if not len(made) or len(nodes) < len(self._nodes) or _bytes(nodes, made) != _bytes(self._nodes, made):
            self._rows = dict.fromkeys(range(self._heading.objective.outputs), np.arange(self._count))
        self._nodes = nodes[:0]
        # Rows are about to be read here and there, which is far quicker once a sweep has brought them into the cache.
        if len(nodes) > 7 and len(self._blocks) == 1:
            self._blocks[0][0].ravel()[::64].max()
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
