"""What is minimised: its gradients as whole numbers, its first guess and its scores."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from fedge import scores
from fedge.data.tables.schema import Field
from fedge.errors import FedgeError
from fedge.tensors.layout import Array
from fedge.trees.params import BINARY, MULTI, REGRESSION, Parameters

# A row's gradient has as many bits as keep the fleet's sum near this size. Many rows need fewer each, since their
# rounding errors cancel, and that is where bytes matter.
_SUM_BITS, _FEWEST_BITS, _MOST_BITS = 38, 16, 30
# A site's gradients may add up to this, which leaves room for the fleet's sum in 63 bits.
_LARGEST_SUM = 2.0**53
_EPSILON = 1e-6


@dataclass(frozen=True)
class Objective:
    name: str
    # Margins for each row, and so trees in each round.
    outputs: int
    # What 1 stands for in a sum of gradients, and in one of hessians. Both are powers of two.
    gradient_unit: float
    hessian_unit: float
    # A round number near a regression's mean.
    centre: float = 0.0
    positive_weight: float = 1.0

    @classmethod
    def choose(cls, params: Parameters, label: Field, rows: int) -> Self:
        classes = len(label.categories or ())
        name = params.objective or (MULTI if classes > 2 else BINARY if classes else REGRESSION)
        try:
            params.check_objective(name)
        except ValueError as error:
            raise FedgeError(f"[method]: {error}") from None
        if classes != (wanted := 2 if name == BINARY else params.num_class or classes):
            raise FedgeError(
                f"[method] expects {wanted} classes, and the column {label.name!r} has {classes}; "
                "change objective or num_class, or set [params] classes or positive"
            )
        unit = 2.0 ** -min(max(_SUM_BITS - rows.bit_length(), _FEWEST_BITS), _MOST_BITS)
        if name == REGRESSION:
            spread = _power_of_two(label.scale)
            return cls(name, 1, unit * spread, 1.0, round(label.mean / spread) * spread)
        unit *= _power_of_two(math.sqrt(params.scale_pos_weight))
        return cls(name, classes if name == MULTI else 1, unit, unit, positive_weight=params.scale_pos_weight)

    @property
    def label_sums_size(self) -> int:
        return max(self.outputs, 2)

    def label_sums(self, labels: Array) -> Array:
        """Each class's rows; for a regression, the rows and their sum."""
        if self.name != REGRESSION:
            return np.bincount(labels, minlength=self.label_sums_size)
        return np.array([len(labels), _whole((labels.astype(np.float64) - self.centre) / self.gradient_unit).sum()])

    def are_label_sums(self, sums: Array) -> bool:
        counts = sums[:1] if self.name == REGRESSION else sums
        return bool(counts.min() >= 0 and counts.sum() > 0)

    def first_margins(self, label_sums: Array, base_score: float | None) -> Array:
        """What XGBoost starts from, given the same rows in one place."""
        if self.name == REGRESSION:
            mean = self.centre + label_sums[1] / label_sums[0] * self.gradient_unit
            margins = np.array([mean if base_score is None else base_score])
        elif self.name == MULTI:
            logs = np.log(label_sums / label_sums.sum() + _EPSILON)
            margins = logs - logs.mean() if base_score is None else np.full(self.outputs, base_score)
        elif base_score is None and self.positive_weight != 1:
            # One Newton step from even odds.
            negative, positive = label_sums * (1, self.positive_weight)
            margins = np.array([2 * (positive - negative) / (positive + negative)])
        else:
            share = np.clip(base_score or label_sums[1] / label_sums.sum(), _EPSILON, 1 - _EPSILON)
            margins = np.array([math.log(share / (1 - share))])
        return margins.astype(np.float32)

    def predictions(self, margins: Array) -> Array:
        """`margins` are (outputs, rows), and so is the result."""
        if self.name == REGRESSION:
            return margins
        if self.name == BINARY:
            return np.asarray(1 / (1 + np.exp(-margins.clip(-80, 80))))
        odds = np.exp(margins - margins.max(axis=0))
        return np.asarray(odds / odds.sum(axis=0))

    def gradients(self, margins: Array, labels: Array) -> tuple[Array, Array]:
        """Gradients and hessians, each int64 (outputs, rows). A hessian is at least 1, so 0 means no rows."""
        predicted = self.predictions(margins)
        if self.name == REGRESSION:
            first, second = predicted - labels, np.ones_like(predicted)
        elif self.name == MULTI:
            first, second = predicted - (labels == np.arange(self.outputs)[:, None]), 2 * predicted * (1 - predicted)
        else:
            first, second = predicted - labels.astype(np.float32), predicted * (1 - predicted)
        if self.positive_weight != 1:
            weights = np.where(labels, np.float32(self.positive_weight), np.float32(1))
            first, second = first * weights, second * weights
        return _whole(first / self.gradient_unit), _whole(np.maximum(second / self.hessian_unit, 1))

    def loss(self, margins: Array, labels: Array) -> float:
        """The mean squared error, or cross-entropy."""
        if self.name == REGRESSION:
            return float(np.square(margins[0] - labels, dtype=np.float64).mean())
        if self.name == BINARY:
            against = margins[0] * (1 - 2 * labels.astype(np.float32))
            return float((np.maximum(against, 0) + np.log(1 + np.exp(-np.abs(against)))).mean(dtype=np.float64))
        shifted = margins - margins.max(axis=0)
        own = shifted[labels, np.arange(len(labels))]
        return float((np.log(np.exp(shifted).sum(axis=0)) - own).mean(dtype=np.float64))

    def statistics(self, margins: Array, labels: Array) -> scores.Statistics:
        margins = margins.astype(np.float64)
        if self.name == REGRESSION:
            return scores.of_numbers(margins.T, labels[:, None].astype(np.float64))
        if self.name == BINARY:
            margins = np.vstack([np.zeros_like(margins), margins])
        return scores.of_classes(margins.argmax(axis=0), labels, margins[1] - margins[0] if len(margins) == 2 else None)


def _power_of_two(value: float) -> float:
    return 2.0 ** round(math.log2(value))


def _whole(values: Array) -> Array:
    if not np.abs(values).sum() < _LARGEST_SUM:
        raise FedgeError("its labels lie too far from the model's predictions to be summed; check their unit")
    return np.asarray(np.rint(values).astype(np.int64))
