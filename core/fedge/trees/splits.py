"""The best split of each node, from its histogram. Gains, and the choice among equal ones, are XGBoost's.

A histogram is (2, nodes, slots): gradients and then hessians, in the objective's units.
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

    def __getitem__(self, some: slice) -> "Splits":
        return Splits(self.nodes[some], self.scores[some], self.left[:, some])

    def offer(self, scores: Array, left: Array, **fields: Array) -> None:
        """Each node takes its offer if that is better, or as good and on an earlier column."""
        taken = (scores > self.scores) | ((scores == self.scores) & (fields["column"] < self.nodes["column"]))
        self.scores[taken], self.left[:, taken] = scores[taken], left[:, taken]
        self.nodes[taken] = np.zeros((), self.nodes.dtype)
        for name, values in fields.items():
            self.nodes[name][taken] = values[taken]


class Splitter:
    def __init__(self, params: Parameters, heading: Heading, bins: Bins) -> None:
        self._params, self._heading, self._bins, self._thresholds = params, heading, bins, bins.thresholds()
        self._gradient_unit, self._hessian_unit = heading.objective.gradient_unit, heading.objective.hessian_unit
        self._alpha = params.alpha / self._gradient_unit
        # Never quite zero, so that an empty side scores 0.
        self._lambda = max(params.lambda_ / self._hessian_unit, 1e-30)
        self._least_hessian = max(params.min_child_weight / self._hessian_unit, 1)
        self._is_numeric = ~heading.is_categorical
        # With missing cells on the left, each column's bins are tried from the last.
        backwards = (bins.first_slots + bins.missing_slots)[bins.column_of] - np.arange(bins.slots)
        self._backwards = np.delete(backwards, bins.first_slots)

    def weights(self, sums: Array) -> Array:
        """What leaves with these sums would add, before eta."""
        weights = -self._shrunk(sums[0]) / (sums[1] + self._lambda) * (self._gradient_unit / self._hessian_unit)
        return np.where(sums[1] >= self._least_hessian, weights, 0)

    def best(self, histograms: Array, totals: Array, allowed: Array) -> Splits:
        """`allowed` is (nodes, columns)."""
        count, totals = len(allowed), totals.astype(np.float64)
        best = Splits(np.zeros(count, self._heading.node), np.zeros(count), np.zeros((2, count), np.int64))
        numeric, step = allowed & self._is_numeric, max(1, _SLOTS_AT_A_TIME // self._bins.slots)
        for some in (slice(start, start + step) for start in range(0, count, step)):
            self._by_threshold(best[some], histograms[:, some], totals[:, some, None], numeric[some])
        for column in np.flatnonzero(self._heading.is_categorical & allowed.any(axis=0)).tolist():
            own = histograms[..., self._bins.first_slots[column] : self._bins.missing_slots[column] + 1]
            self._by_category(best, column, own.astype(np.float64), totals[..., None], allowed[:, column, None])
        gains = (best.scores - self._score(*totals)) * (self._gradient_unit**2 / self._hessian_unit)
        best.nodes["gain"] = gains.clip(0, np.finfo(np.float32).max)
        return best

    def _by_threshold(self, best: Splits, histograms: Array, totals: Array, allowed: Array) -> None:
        bins, nodes = self._bins, np.arange(len(allowed))

        def offer(left: Array, slots: Array, missing_left: bool) -> None:
            scores = self._scores(left, totals)
            if not allowed.all():
                scores *= allowed[:, bins.column_of[slots]]
            chosen = slots[at := scores.argmax(axis=1)]
            fields = {"column": bins.column_of[chosen], "value": self._thresholds[chosen]}
            best.offer(scores[nodes, at], left[:, nodes, at], missing_left=np.full(len(at), missing_left), **fields)

        # Each column's slots add up to the total, so taking that off starts the running sum again.
        running = histograms.copy()
        running[..., bins.first_slots[1:]] -= totals.astype(np.int64)
        left = running.cumsum(axis=2, out=running).astype(np.float64)
        offer(left, np.arange(bins.slots), False)
        missing = histograms[..., bins.missing_slots]
        if (has_missing := missing[1].any(axis=0) & self._is_numeric).any():
            slots = self._backwards[has_missing[bins.column_of[self._backwards]]]
            offer(left[..., slots] + missing[..., bins.column_of[slots]], slots, True)

    def _by_category(self, best: Splits, column: int, histograms: Array, totals: Array, allowed: Array) -> None:
        sums, missing = histograms[..., :-1], histograms[..., -1:]
        nodes, categories = np.arange(len(allowed)), sums.shape[2]
        if categories < max(2, self._params.max_cat_to_onehot):
            # One category goes right: first without the missing cells, and then with them.
            right = np.stack([sums, sums + missing], axis=-1).reshape(2, len(nodes), -1)
            ranks, missing_left = np.tile(np.arange(categories), (len(nodes), 1)), np.tile([True, False], categories)
            lowest = highest = np.arange(categories).repeat(2)
        else:
            # In the order of their weights, the first few go right, or else all but the last few and the missing.
            order = self.weights(sums).argsort(axis=1, kind="stable")
            few = np.arange(min(self._params.max_cat_threshold, categories) - 1)
            highest, missing_left = np.r_[few, categories - 2 - few], np.repeat([True, False], len(few))
            right = sums[:, nodes[:, None], order].cumsum(axis=2)[..., highest] + missing * ~missing_left
            ranks, lowest = order.argsort(axis=1), np.zeros_like(highest)
        scores = self._scores(left := totals - right, totals) * allowed
        at = scores.argmax(axis=1)
        sets = pack_sets((lowest[at, None] <= ranks) & (ranks <= highest[at, None]), self._heading.node)
        fields = {"column": np.full(len(at), column), "missing_left": missing_left[at], "right_set": sets}
        best.offer(scores[nodes, at], left[:, nodes, at], **fields)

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
