"""The best split of each node, from its histogram. Gains, and the choice among equal ones, are XGBoost's.

A histogram is (2, nodes, slots): gradients and then hessians, in the objective's units. Here each slot holds the sum of
its column's slots so far, which is what would go left. They are whole numbers, which float64 holds exactly.
"""

from dataclasses import dataclass

import numpy as np

from fedge.tensors.layout import Array
from fedge.trees.bins import Bins
from fedge.trees.forest import Heading, pack_sets
from fedge.trees.params import Parameters

# As many as stay in the processor's cache.
_SLOTS_AT_A_TIME = 2**14


@dataclass(frozen=True)
class Splits:
    # Nodes with only their split's fields filled in.
    nodes: Array
    # The sum of both children's scores; 0 where no split is allowed.
    scores: Array
    # (2, nodes): the sums of the rows that go left.
    left: Array

    def offer(self, scores: Array, left: Array, **fields: Array | float) -> None:
        """Each node takes its offer if that is better, or as good and on an earlier column."""
        taken = (scores > self.scores) | ((scores == self.scores) & (fields["column"] < self.nodes["column"]))
        self.scores[taken], self.left[:, taken] = scores[taken], left[:, taken]
        for name, values in {"value": 0, "right_set": 0, **fields}.items():
            self.nodes[name][taken] = values[taken] if isinstance(values, np.ndarray) else values


class Splitter:
    def __init__(self, params: Parameters, heading: Heading, bins: Bins) -> None:
        self._params, self._heading, self._bins, self._thresholds = params, heading, bins, bins.thresholds()
        self._gradient_unit, self._hessian_unit = heading.objective.gradient_unit, heading.objective.hessian_unit
        self._alpha = params.alpha / self._gradient_unit
        # Never quite zero, so that an empty side scores 0.
        self._lambda = max(params.lambda_ / self._hessian_unit, 1e-30)
        self._least_hessian = max(params.min_child_weight / self._hessian_unit, 1)
        self._is_numeric = ~heading.is_categorical
        self._widths = bins.missing_slots - bins.first_slots + 1
        # Categorical columns of one width are tried together.
        widths = self._widths * heading.is_categorical
        self._alike = [np.flatnonzero(widths == width) for width in set(widths.tolist()) - {0}]

    def running_sums(self, histograms: Array, totals: Array) -> Array:
        """Of the int64 histograms that sites sent, which are used up."""
        # Each column's slots add up to the total, so taking that off starts the running sum again.
        histograms[..., self._bins.first_slots[1:]] -= totals[..., None]
        return histograms.cumsum(axis=2, out=histograms)

    def weights(self, sums: Array) -> Array:
        """What leaves with these sums would add, before eta."""
        weights = -self._shrunk(sums[0]) / (sums[1] + self._lambda) * (self._gradient_unit / self._hessian_unit)
        return np.where(sums[1] >= self._least_hessian, weights, 0)

    def best(self, histograms: Array, totals: Array, allowed: Array) -> Splits:
        """`allowed` is (nodes, columns)."""
        count, totals = len(allowed), totals.astype(np.float64)
        best = Splits(np.zeros(count, self._heading.node), np.zeros(count), np.zeros((2, count), np.int64))
        if self._is_numeric.any():
            self._by_threshold(best, histograms, totals, allowed & self._is_numeric)
        for alike in self._alike:
            step = max(1, 4 * _SLOTS_AT_A_TIME // (count * int(self._widths[alike[0]])))
            for start in range(0, len(alike), step):
                self._by_category(best, alike[start : start + step], histograms, totals, allowed)
        gains = (best.scores - self._score(*totals)) * (self._gradient_unit**2 / self._hessian_unit)
        best.nodes["gain"] = gains.clip(0, np.finfo(np.float32).max)
        return best

    def _by_threshold(self, best: Splits, histograms: Array, totals: Array, allowed: Array) -> None:
        """Missing cells are tried on the right and then, if there are any, on the left."""
        bins = self._bins
        missing = totals[..., None] - histograms.take(bins.missing_slots - 1, axis=2)
        shape = (1 + bool(missing[1].any(axis=0)[self._is_numeric].any()), len(allowed))
        scores, slots, lefts = np.zeros(shape), np.zeros(shape, int), np.zeros((2, *shape))
        are_all_allowed, step = allowed.all(), max(1, _SLOTS_AT_A_TIME // bins.slots)
        for some in (slice(start, start + step) for start in range(0, len(allowed), step)):
            left, whole = histograms[:, some], totals[:, some, None]
            for side in range(len(scores)):
                if side:
                    left = left + missing[:, some].repeat(self._widths, axis=2)
                    left[..., bins.missing_slots] = whole
                found = self._scores(left, whole)
                if not are_all_allowed:
                    found *= allowed[some].repeat(self._widths, axis=1)
                for row, slot in enumerate(found.argmax(axis=1).tolist()):
                    if side:
                        # With missing cells on the left, the last of a column's equal bins is taken.
                        end = bins.missing_slots[bins.column_of[slot]]
                        slot = end - found[row, slot : end + 1][::-1].argmax()
                    at = side, some.start + row
                    scores[at], slots[at], lefts[:, side, at[1]] = found[row, slot], slot, left[:, row, slot]
        for side, chosen in enumerate(slots):
            fields = {"column": bins.column_of[chosen], "value": self._thresholds[chosen]}
            best.offer(scores[side], lefts[:, side], missing_left=bool(side), **fields)

    def _by_category(self, best: Splits, columns: Array, histograms: Array, totals: Array, allowed: Array) -> None:
        """Each pair of a node and one of these columns is a row of its own, until the best is picked."""
        categories = int(self._widths[columns[0]]) - 1
        own = histograms.take(self._bins.first_slots[columns, None] + np.arange(categories + 1), axis=2)
        own = own.reshape(2, -1, categories + 1)
        own[..., 1:] = np.diff(own)
        sums, missing, rows = own[..., :-1], own[..., -1:], np.arange(own.shape[1])
        totals = totals.repeat(len(columns), axis=1)[..., None]
        if categories < max(2, self._params.max_cat_to_onehot):
            # One category goes right: first without the missing cells, and then with them.
            right = np.stack([sums, sums + missing], axis=-1).reshape(2, len(rows), -1)
            order, missing_left = np.tile(np.arange(categories), (len(rows), 1)), np.tile([True, False], categories)
            lowest = highest = np.arange(categories).repeat(2)
        else:
            # In the order of their weights, the first few go right, or else all but the last few and the missing.
            order = self.weights(sums).argsort(axis=1, kind="stable")
            few = np.arange(min(self._params.max_cat_threshold, categories) - 1)
            highest, missing_left = np.append(few, categories - 2 - few), np.repeat([True, False], len(few))
            ordered = own.reshape(2, -1).take(order + rows[:, None] * (categories + 1), axis=1)
            right, lowest = ordered.cumsum(axis=2).take(highest, axis=2), np.zeros_like(highest)
            right[..., len(few) :] += missing
        scores = self._scores(left := totals - right, totals) * allowed[:, columns].reshape(-1, 1)
        column, at = np.divmod(scores.reshape(len(allowed), -1).argmax(axis=1), scores.shape[1])
        rows = rows[:: len(columns)] + column
        ranks = order[rows].argsort(axis=1)
        sets = pack_sets((lowest[at, None] <= ranks) & (ranks <= highest[at, None]), self._heading.node)
        fields = {"column": columns[column], "missing_left": missing_left[at], "right_set": sets}
        best.offer(scores[rows, at], left[:, rows, at], **fields)

    def _scores(self, left: Array, totals: Array) -> Array:
        right = totals - left
        scores = self._score(*left)
        scores += self._score(*right)
        scores *= np.minimum(left[1], right[1]) >= self._least_hessian
        return scores

    def _score(self, gradients: Array, hessians: Array) -> Array:
        scores: Array = np.square(self._shrunk(gradients))
        scores /= hessians + self._lambda
        return scores

    def _shrunk(self, gradients: Array) -> Array:
        return np.asarray(gradients - gradients.clip(-self._alpha, self._alpha)) if self._alpha else gradients
