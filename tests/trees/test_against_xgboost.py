"""Federated trees equal XGBoost's on the pooled rows, and so do their exports."""

import numpy as np
import pytest

from support.trees import Run, in_onnx, make_rows, matrix, pooled

BINARY = {"objective": "binary:logistic"}
MULTI = {"objective": "multi:softprob", "num_class": 3}
SQUARES = {"objective": "reg:squarederror"}


@pytest.mark.parametrize(
    "method",
    [
        BINARY,
        MULTI,
        SQUARES,
        BINARY | {"scale_pos_weight": 3.5, "learning_rate": 0.1, "reg_lambda": 4},
        BINARY | {"base_score": 0.2, "gamma": 2, "max_cat_to_onehot": 20},
        MULTI | {"alpha": 0.7, "min_child_weight": 6, "max_cat_threshold": 3},
        SQUARES | {"lambda": 0, "base_score": -2, "max_depth": 9, "min_child_weight": 10, "max_cat_to_onehot": 1},
    ],
    ids=lambda method: "-".join(map(str, method.values())),
)
def test_margins_equal_those_of_pooled_training(tmp_path, method):
    """Field fault 28 is the case with three classes."""
    method, (inputs, labels) = {"max_depth": 4} | method, make_rows(method["objective"])
    order = inputs[:, 0].argsort(kind="stable")
    run = Run(tmp_path, inputs[order], labels[order], method=method)
    expected = pooled(inputs, labels, 6, method).predict(matrix(inputs), output_margin=True)
    np.testing.assert_allclose(run.forest.margins(inputs).T.squeeze(), expected, atol=1e-4)
    booster = run.booster()
    assert len(booster.get_dump()) == 6 * method.get("num_class", 1)
    np.testing.assert_allclose(booster.predict(matrix(inputs), output_margin=True), expected, atol=1e-4)


@pytest.mark.parametrize("method", [BINARY, SQUARES], ids=lambda method: method["objective"])
def test_so_do_those_of_many_rows_whose_gradients_have_fewer_bits(tmp_path, monkeypatch, method):
    monkeypatch.setattr("fedge.trees.objective._SUM_BITS", 33)
    method, (inputs, labels) = method | {"max_depth": 3}, make_rows(method["objective"], 12_000)
    expected = pooled(inputs, labels, 6, method).predict(matrix(inputs), output_margin=True)
    np.testing.assert_allclose(
        Run(tmp_path, inputs, labels, method=method).forest.margins(inputs)[0], expected, atol=1e-4
    )


@pytest.mark.parametrize("method", [BINARY, MULTI, SQUARES], ids=lambda method: method["objective"])
def test_the_exports_agree_on_rows_unlike_those_trained_on(tmp_path, method):
    run = Run(tmp_path, *make_rows(method["objective"]), rounds=10)
    inputs, random = make_rows(method["objective"], seed=1)[0], np.random.default_rng(2)
    inputs[::2, :3] *= random.uniform(0, 3, (len(inputs) // 2, 3))
    inputs[random.random(inputs.shape) < 0.2] = np.nan
    booster = run.booster()
    expected = booster.predict(matrix(inputs))
    expected = np.column_stack([1 - expected, expected]) if method is BINARY else expected
    np.testing.assert_allclose(in_onnx(run.export("onnx"), inputs).squeeze(), expected, atol=1e-5)
    assert booster.feature_names == ["x0", "x1", "x2", "x3", "x4"]
    gains = booster.get_score(importance_type="total_gain")
    shares = {name: gain / sum(gains.values()) for name, gain in gains.items()}
    assert run.commits[-1].details["importance"] == pytest.approx(shares, abs=1e-4)


def test_the_scores_are_those_of_the_export(tmp_path):
    from sklearn.metrics import log_loss, roc_auc_score

    inputs, labels = make_rows("binary:logistic")
    run = Run(tmp_path, inputs, labels, cuts=(), params={"holdout": 0.3})
    held_out = np.arange(1, len(labels) + 1) * (1 + 5**0.5) / 2 % 1 < 0.3
    booster, metrics = run.booster(), run.commits[-1].metrics
    predicted = booster.predict(matrix(inputs[held_out]))
    assert metrics["auc"] == pytest.approx(roc_auc_score(labels[held_out], predicted), abs=1e-3)
    assert metrics["loss"] == pytest.approx(log_loss(labels[held_out], predicted), abs=1e-5)
    before = booster.predict(matrix(inputs[~held_out]), iteration_range=(0, 5))
    assert metrics["train_loss"] == pytest.approx(log_loss(labels[~held_out], before), abs=1e-5)


def test_sampling_takes_its_share_of_rows_and_columns(tmp_path):
    inputs, labels = make_rows("reg:squarederror")
    run = Run(tmp_path, inputs, labels, rounds=12, method={"subsample": 0.5, "colsample_bytree": 0.4})
    used = [frozenset(tree["column"][tree["left"] > 0].tolist()) for tree in run.forest.trees()]
    assert max(map(len, used)) == 2 and len(set(used)) > 3
    rows = [float(tree["cover"][0]) for tree in run.forest.trees()]
    assert np.mean(rows) == pytest.approx(450, abs=15) and len(set(rows)) > 6
    assert np.mean((run.forest.margins(inputs)[0] - labels) ** 2) < 0.7 * labels.var()


def unusual_tables():
    inputs, labels = make_rows("reg:squarederror", 600)
    random, column = np.random.default_rng(0), np.arange(5)
    many = random.integers(0, 250, 600)
    yield pytest.param(np.where(column % 3 == 0, np.nan, inputs), labels, id="empty columns")
    yield pytest.param(np.ones_like(inputs), labels, id="nothing to split on")
    yield pytest.param(inputs, np.full(600, 7.5), id="a constant label")
    yield pytest.param(inputs, labels * 1e12 + 3e13, id="large labels")
    yield pytest.param(inputs * np.float32([1e37, 1e-37, 1, 1, 1]), labels, id="extreme numbers")
    yield pytest.param(np.c_[inputs[:, :4], np.unique(many, return_inverse=True)[1]], labels, id="many categories")


@pytest.mark.parametrize(("inputs", "labels"), list(unusual_tables()))
def test_unusual_tables(tmp_path, inputs, labels):
    inputs, method = inputs.astype(np.float32), SQUARES | {"max_depth": 3, "min_child_weight": 20}
    run = Run(tmp_path, inputs, labels, rounds=3, method=method)
    ours, close = run.forest.margins(inputs)[0], {"rtol": 1e-5, "atol": 1e-5}
    np.testing.assert_allclose(run.booster().predict(matrix(inputs)), ours, **close)
    np.testing.assert_allclose(in_onnx(run.export("onnx"), inputs)[:, 0], ours, **close)
    theirs = pooled(inputs, labels, 3, method).predict(matrix(inputs))
    assert np.std(ours - labels) == pytest.approx(np.std(theirs - labels), rel=0.02)


def test_a_wide_table_with_awkward_names(tmp_path):
    inputs = np.random.default_rng(0).integers(0, 5, (300, 140)).astype(np.float32)

    def rename(run, ask):
        for path in run.paths.values():
            path.write_text(path.read_text().replace("x0,x1,x2,", 'größe [cm],a<b,"a""\\b",'))

    run = Run(tmp_path, inputs, inputs[:, 139] > 2, rounds=1, driving={"before": rename}, params={"categorical": []})
    assert run.booster().feature_names[:3] == ["größe _cm_", "a_b", 'a"\\b']
    assert run.commits[-1].details["importance"] == {"x139": 1}
