"""The fleet's metrics equal scikit-learn's on the pooled data."""

import numpy as np
import pytest
import torch
from scipy.stats import ks_2samp
from sklearn import metrics as reference
from torch import nn

from fedge import scores
from fedge.errors import FedgeError
from support.in_process import Given, Run


class Echo(Given):
    """Its inputs are its outputs."""

    def model(self):
        model = nn.Identity()
        model.weight = nn.Parameter(torch.zeros(1, dtype=torch.float64))
        return model

    def train(self, model, data):
        pass


def evaluate(folder, outputs, targets, task=Echo):
    """Over three uneven sites, sorted so that the first has only one class."""
    order = np.argsort(targets.reshape(len(targets), -1)[:, 0])
    sites = {
        name: (outputs[rows], targets[rows]) * 2 for name, rows in zip("abc", np.split(order, [9, 400]), strict=True)
    }
    return Run(folder, task, sites, rounds=1).play().records[0]


@pytest.mark.parametrize(("logits", "scale"), [(1, 1), (2, 1), (1, 0.01), (1, 300)])
def test_two_classes(tmp_path, logits, scale):
    random = np.random.default_rng(0)
    labels = (random.random(1000) < 0.7).astype(int)
    margins = (random.normal(size=1000) + labels) * scale
    record = evaluate(tmp_path, np.stack([margins * 0 + 2, margins + 2], 1) if logits == 2 else margins, labels)
    found, predictions = record["metrics"], margins > 0
    for name in ("accuracy", "precision", "recall", "f1"):
        assert found[name] == pytest.approx(getattr(reference, f"{name}_score")(labels, predictions), abs=1e-12)
    assert found["auc"] == pytest.approx(reference.roc_auc_score(labels, margins), abs=1e-4)
    assert found["ks"] == pytest.approx(ks_2samp(margins[labels == 1], margins[labels == 0]).statistic, abs=4e-3)
    assert "auc" not in record["sites"]["a"]["metrics"] and "auc" in record["sites"]["b"]["metrics"]


def test_many_classes_in_sequences_with_padding(tmp_path):
    random = np.random.default_rng(0)
    labels = random.integers(4, size=(500, 3))
    outputs = random.normal(size=(500, 3, 5)) + np.eye(5)[labels]
    labels[::2, 2] = -100
    found = evaluate(tmp_path, outputs, labels)["metrics"]
    pair = labels[labels >= 0], outputs.argmax(2)[labels >= 0]
    expected = reference.precision_recall_fscore_support(*pair, average="macro", zero_division=0)[:3]
    assert [found["precision"], found["recall"], found["f1"]] == pytest.approx(expected, abs=1e-12)
    assert found["accuracy"] == pytest.approx(reference.accuracy_score(*pair)) and "auc" not in found


@pytest.mark.parametrize("shape", [(500,), (500, 3)])
def test_regression(tmp_path, shape):
    random = np.random.default_rng(0)
    targets = random.normal(size=shape) * np.arange(1, 4)[: np.prod(shape[1:], dtype=int)] + 1000
    outputs = targets + random.normal(size=shape) / 2
    found = evaluate(tmp_path, outputs, targets)["metrics"]
    assert found["mae"] == pytest.approx(reference.mean_absolute_error(targets, outputs))
    assert found["rmse"] == pytest.approx(reference.mean_squared_error(targets, outputs) ** 0.5)
    assert found["r2"] == pytest.approx(reference.r2_score(targets, outputs))


def test_a_task_s_own_values_win_and_the_rest_stay_exact(tmp_path):
    class Own(Echo):
        def evaluate(self, model, data):
            found = super().evaluate(model, data)
            return {"accuracy": 0.25, "f1": found["f1"], "size": len(data)}

    labels = np.arange(500) % 2
    margins = np.random.default_rng(0).normal(size=500) + labels
    found = evaluate(tmp_path, margins, labels, Own)["metrics"]
    size = (9**2 + 391**2 + 100**2) / 500
    assert found == pytest.approx({"accuracy": 0.25, "f1": reference.f1_score(labels, margins > 0), "size": size})


def test_a_metric_with_no_value_is_null(tmp_path):
    assert evaluate(tmp_path, np.ones(500), np.ones(500, int))["metrics"]["auc"] is None
    assert evaluate(tmp_path, np.ones(500), np.full(500, 0.1))["metrics"]["r2"] is None


@pytest.mark.parametrize("data", [b"junk", *map(scores.encode, [[1], {"hits": 1}, {"hits": {"x": 1}}, {"a": {1: []}}])])
def test_damaged_statistics_are_refused(data):
    with pytest.raises(FedgeError, match="cannot be read"):
        scores.decode(data)
