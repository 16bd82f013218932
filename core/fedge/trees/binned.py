"""A site's training rows as bins: which node each row is in, and each node's histogram."""

import numpy as np
from scipy.sparse import csc_array

from fedge.tensors.layout import Array
from fedge.trees.bins import Bins
from fedge.trees.forest import Heading, right_sets

# As many as stay in the processor's cache.
_CELLS_AT_A_TIME, _MOST_ROWS_AT_A_TIME = 2**17, 2**12
_ONES = np.ones(_CELLS_AT_A_TIME, np.int64)


class Gradients:
    """Where their sums leave room, a row's gradient and hessian share one int64, which halves the work."""

    def __init__(self, first: Array, second: Array) -> None:
        gradient_bits, self._shift = (
            (_MOST_ROWS_AT_A_TIME * int(max(each.max(), -each.min()))).bit_length() for each in (first, second)
        )
        is_shared = gradient_bits + self._shift < 63
        self.values = (first << self._shift) + second if is_shared else np.stack([first, second], axis=-1)

    def apart(self, sums: Array) -> tuple[Array, Array]:
        """Of the sums of one stretch of rows."""
        return (sums >> self._shift, sums & (1 << self._shift) - 1) if sums.ndim == 1 else (sums[:, 0], sums[:, 1])


def _ones(count: int) -> Array:
    # Through a memoryview, or SciPy would copy it for being a small part of a large array.
    return np.frombuffer(_ONES.data[:count], np.int64)


class BinnedRows:
    def __init__(self, heading: Heading, bins: Bins, inputs: Array) -> None:
        self._heading, self._bins, self.codes = heading, bins, bins.encode(inputs)
        self._step = min(max(1, _CELLS_AT_A_TIME // len(bins.edges)), _MOST_ROWS_AT_A_TIME, len(inputs))
        self._offsets = np.tile(bins.first_slots.astype(np.int32), self._step)
        # The round's nodes as they were last seen, and the rows in each leaf of those.
        self._nodes, self._rows = np.zeros(0, heading.node), dict[int, Array]()

    def add_leaves(self, nodes: Array, margins: Array) -> None:
        outputs, values = nodes["output"].tolist(), nodes["value"]
        for number, rows in self._place(nodes).items():
            margins[outputs[number]][rows] += values[number]

    def histograms(self, nodes: Array, wanted: list[int], gradients: Gradients) -> Array:
        """Int64 (2, wanted, slots). Rows are a sparse matrix with a 1 in each slot that they are in."""
        placed, columns, step = self._place(nodes), self.codes.shape[1], self._step
        starts = np.arange(step + 1, dtype=np.int32) * columns
        found = np.zeros((2, len(wanted), self._bins.slots), np.int64)
        for index, number in enumerate(wanted):
            values = gradients.values[nodes["output"][number]]
            for start in range(0, len(placed[number]), step):
                rows = placed[number][start : start + step]
                cells = len(rows) * columns
                slots = self.codes.take(rows, axis=0).ravel() + self._offsets[:cells]
                matrix = csc_array((_ones(cells), slots, starts[: len(rows) + 1]), (self._bins.slots, len(rows)))
                for total, part in zip(found, gradients.apart(matrix @ values.take(rows, axis=0)), strict=True):
                    total[index] += part
        return found

    def _place(self, nodes: Array) -> dict[int, Array]:
        """Go on from the splits already made, if `nodes` have them too."""
        made = np.flatnonzero(self._nodes["left"])
        if not len(made) or len(nodes) < len(self._nodes) or nodes[made].tobytes() != self._nodes[made].tobytes():
            self._rows = dict.fromkeys(range(self._heading.objective.outputs), np.arange(len(self.codes)))
        self._nodes = nodes[:0]
        for number in np.flatnonzero(nodes["left"]).tolist():
            if (rows := self._rows.pop(number, None)) is not None:
                left, goes_left = int(nodes["left"][number]), self._goes_left(nodes[number], rows)
                self._rows[left], self._rows[left + 1] = rows.compress(goes_left), rows.compress(~goes_left)
        self._nodes = nodes
        return self._rows

    def _goes_left(self, node: Array, rows: Array) -> Array:
        column = int(node["column"])
        edges, codes = self._bins.edges[column], self.codes.ravel()[column:].take(rows * self.codes.shape[1])
        if self._heading.is_categorical[column]:
            return np.asarray(np.append(~right_sets(node)[: len(edges) + 1], node["missing_left"]).take(codes))
        goes_left: Array = codes <= int(edges.searchsorted(node["value"]))
        return goes_left | (codes > len(edges)) if node["missing_left"] else goes_left
