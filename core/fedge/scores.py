"""Evaluation metrics from statistics that add, so that the fleet's equal those of its data pooled.

Statistics are tables of sums, keyed by class, by output column or by a fine bin of the score.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedge.errors import FedgeError
from fedge.tensors.layout import Array

Statistics = dict[str, dict[int, float]]

MAX_BYTES = 8 * 2**20
# A bin spans 0.1% of its margin, and 0.00006 near zero.
_BINS_PER_E, _LINEAR_BELOW, _LARGEST_MARGIN = 1024, 1 / 16, 1e6


def of_classes(predictions: Array, labels: Array, margins: Array | None) -> Statistics:
    """`margins` are the log-odds of class 1, where there are just two classes."""
    statistics = {
        "labels": _counts(labels),
        "predictions": _counts(predictions),
        "hits": _counts(labels[predictions == labels]),
    }
    if margins is not None:
        bounded = np.nan_to_num(margins).clip(-_LARGEST_MARGIN, _LARGEST_MARGIN)
        bins = np.floor(np.arcsinh(bounded / _LINEAR_BELOW) * _BINS_PER_E).astype(np.int64)
        statistics |= {"positives": _counts(bins[labels == 1]), "negatives": _counts(bins[labels == 0])}
    return statistics


def of_numbers(predictions: Array, targets: Array) -> Statistics:
    """Both are float64, (rows, columns)."""
    with np.errstate(all="ignore"):
        errors = predictions - targets
        terms = {
            "rows": np.ones_like(errors),
            "absolute_errors": np.abs(errors),
            "squared_errors": errors**2,
            "targets": targets,
            "squared_targets": targets**2,
        }
        return {name: dict(enumerate(values.sum(axis=0).tolist())) for name, values in terms.items()}


def add_to(total: Statistics, more: Statistics) -> None:
    for name, table in more.items():
        sums = total.setdefault(name, {})
        for key, value in table.items():
            sums[key] = sums.get(key, 0) + value


def metrics(statistics: Statistics) -> dict[str, float | None]:
    """None where the data gives a metric no value, such as AUC with one class."""
    with np.errstate(all="ignore"):
        found = _class_metrics(statistics) if statistics.get("labels") else {}
        found |= _ranking_metrics(statistics) if "positives" in statistics else {}
        found |= _regression_metrics(statistics) if statistics.get("rows") else {}
    return {name: float(value) if math.isfinite(value) else None for name, value in found.items()}


def changed(statistics: Statistics, reported: Mapping[str, float]) -> set[str]:
    """The metrics that a task's own `evaluate` changed or left out."""

    def differ(expected: float | None, value: float | None) -> bool:
        if expected is None or value is None:
            return expected != value
        return not math.isclose(expected, value, rel_tol=1e-6, abs_tol=1e-9)

    return {name for name, expected in metrics(statistics).items() if differ(expected, reported.get(name))}


def encode(statistics: Statistics | None) -> bytes:
    return zlib.compress(json.dumps(statistics, separators=(",", ":")).encode(), 1) if statistics else b""


def decode(data: bytes) -> Statistics:
    """Statistics that may have come from anyone."""
    try:
        tables = json.loads(zlib.decompressobj().decompress(data, 4 * MAX_BYTES)) if data else {}
        return {name: {int(key): float(value) for key, value in table.items()} for name, table in tables.items()}
    except (zlib.error, ValueError, TypeError, AttributeError, OverflowError, RecursionError):
        raise FedgeError("its evaluation statistics cannot be read") from None


def _counts(values: Array) -> dict[int, float]:
    keys, counts = np.unique(values, return_counts=True)
    return dict(zip(keys.tolist(), counts.tolist(), strict=True))


def _aligned(statistics: Statistics, *names: str) -> tuple[list[int], list[Array]]:
    tables = [statistics.get(name, {}) for name in names]
    keys = sorted(set().union(*tables))
    return keys, [np.array([table.get(key, 0) for key in keys], np.float64) for table in tables]


def _class_metrics(statistics: Statistics) -> dict[str, Any]:
    """Of class 1 where there are two classes, else the plain mean over the classes that occur."""
    classes, (labels, predictions, hits) = _aligned(statistics, "labels", "predictions", "hits")
    by_class = {"precision": hits / predictions, "recall": hits / labels, "f1": 2 * hits / (labels + predictions)}
    shares = np.equal(classes, 1) if "positives" in statistics else np.full(len(classes), 1 / len(classes))
    return {"accuracy": hits.sum() / labels.sum()} | {name: np.nan_to_num(v) @ shares for name, v in by_class.items()}


def _ranking_metrics(statistics: Statistics) -> dict[str, Any]:
    _, (positives, negatives) = _aligned(statistics, "positives", "negatives")
    if not (positives.any() and negatives.any()):
        return {"auc": math.nan, "ks": math.nan}
    positives, negatives = positives / positives.sum(), negatives / negatives.sum()
    below = negatives.cumsum()
    return {"auc": positives @ (below - negatives / 2), "ks": np.abs(below - positives.cumsum()).max()}


def _regression_metrics(statistics: Statistics) -> dict[str, Any]:
    names = ("rows", "absolute_errors", "squared_errors", "targets", "squared_targets")
    _, (rows, absolute, squared, targets, squared_targets) = _aligned(statistics, *names)
    spread = squared_targets - targets**2 / rows
    # A constant column has no R², and rounding leaves it a spread that is not quite zero.
    varies = spread > 1e-13 * squared_targets
    return {
        "mae": absolute.sum() / rows.sum(),
        "rmse": np.sqrt(squared.sum() / rows.sum()),
        "r2": 1 - (squared[varies] / spread[varies]).sum() / varies.sum(),
    }
