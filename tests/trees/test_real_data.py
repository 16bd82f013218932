"""Public tables, divided unevenly, against XGBoost on the pooled rows. With -s they print their figures."""

import csv
import shutil
from pathlib import Path

import numpy as np
import pytest
import xgboost
from sklearn.metrics import accuracy_score, roc_auc_score, root_mean_squared_error
from sklearn.model_selection import train_test_split

from fedge import facts
from fedge.data.tables.reader import read_table
from fedge.data.tables.schema import Schema, describe
from fedge_admin.job_files import read_job
from fedge_admin.simulation import simulate
from support.trees import in_onnx, write_job

DATA = Path(__file__).parents[3] / "shared/data"
METHOD = {"max_depth": 6, "eta": 0.1}
ADULT = ["age", "employer", *(f"x{number}" for number in range(12)), "income"]

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not DATA.exists(), reason="needs the UCI and census tables")]


def read(name):
    with (DATA / name).open(newline="") as file:
        return [row for row in csv.reader(file, skipinitialspace=True) if len(row) > 1]


def write(path, header, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([header, *rows])
    return path


def compare(folder, header, train, test, site_of, params, method, score):
    """The federated model's score on the test rows, and pooled XGBoost's."""
    for site in set(map(site_of, train)):
        write(folder / f"sites/{site}/train.csv", header, [row for row in train if site_of(row) == site])
    job = write_job(folder / "job", 100, METHOD | method, params={"categorical": []} | params)
    result = simulate(job, folder / "sites", split="folders", out=folder / "out", quiet=True)
    assert result["state"] == "completed", result["reason"]

    settings = read_job(job).job
    table_params = settings.method.table_params(settings.params)
    tables = [read_table(write(folder / "whole.csv", header, rows), table_params) for rows in (train, test)]
    schema = Schema(facts.decode(facts.encode(describe(tables[0], table_params))), table_params)
    encoded = [schema.encode(table, "test") for table in tables]
    ours = xgboost.Booster(model_file=folder / "out/model.xgboost.json")
    named = {"feature_names": ours.feature_names, "feature_types": ours.feature_types, "enable_categorical": True}
    matrices = [xgboost.DMatrix(rows.inputs, rows.targets, **named) for rows in encoded]
    predicted = ours.predict(matrices[1])
    exported = in_onnx(folder / "out/model.onnx", encoded[1].inputs)
    np.testing.assert_allclose(exported if predicted.ndim > 1 else exported[:, -1], predicted, rtol=1e-5, atol=1e-5)
    theirs = xgboost.train(METHOD | method, matrices[0], 100).predict(matrices[1])
    scores = [score(encoded[1].targets, each) for each in (predicted, theirs)]
    sizes = [site["samples"] for site in result["rounds"][-1]["sites"].values()]
    print(f"sites of {sizes} rows: fedge {scores[0]:.5g}, pooled XGBoost {scores[1]:.5g}")
    return scores


def test_adult_by_kind_of_employer(tmp_path):
    def site_of(row):
        return "private" if row[1] == "Private" else "government" if row[1].endswith("gov") else "other"

    rows, method = (read("adult/adult.data"), read("adult/adult.test")), {"objective": "binary:logistic"}
    ours, pooled = compare(tmp_path, ADULT, *rows, site_of, {"label": "income"}, method, roc_auc_score)
    assert ours == pytest.approx(pooled, abs=0.002) and ours == pytest.approx(0.9275, abs=0.002)


def test_covertype_by_wilderness_area(tmp_path):
    def score(labels, predicted):
        return accuracy_score(labels, predicted.argmax(1))

    header, *rows = read("covertype/train.csv")
    parts = train_test_split(rows, test_size=0.2, random_state=0)
    params, method = {"label": "Cover_Type", "ignore": ["Id"]}, {"objective": "multi:softprob", "num_class": 7}
    ours, pooled = compare(tmp_path, header, *parts, lambda row: row[11:15].index("1"), params, method, score)
    assert ours == pytest.approx(pooled, abs=0.01) and ours == pytest.approx(0.810, abs=0.01)


def test_california_housing_by_distance_from_the_ocean(tmp_path):
    header, *rows = read("california-housing/housing.csv")
    parts, params = train_test_split(rows, test_size=0.2, random_state=0), {"label": "median_house_value"}
    ours, pooled = compare(tmp_path, header, *parts, lambda row: row[-1][-5:], params, {}, root_mean_squared_error)
    assert ours == pytest.approx(pooled, rel=0.02) and ours == pytest.approx(46_725, rel=0.02)


def test_four_hospitals_against_each_alone(tmp_path):
    for name in ("cleveland", "hungarian", "switzerland", "va"):
        (tmp_path / name).mkdir()
        shutil.copy(DATA / f"heart-disease/processed.{name}.data", tmp_path / name)
    job = Path(__file__).parents[2] / "examples/heart_disease/trees"
    found = simulate(job, tmp_path, split="folders", compare="pooled,alone", quiet=True)["comparison"]
    for name, each in {"all": found, **found["agents"]}.items():
        shown = {who: [each[who][key] for key in ("auc", "accuracy", "test_samples")] for who in ("federated", "alone")}
        print(name, shown)
    assert found["federated"] == pytest.approx(found["pooled"])
    assert found["federated"]["auc"] > max(0.86, found["alone"]["auc"])
