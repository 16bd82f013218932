"""Whole table jobs."""

import json
import shutil
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
import tomli_w

from fedge_admin.job_files import read_job
from fedge_admin.samples.table import write_sample
from fedge_admin.simulation import simulate
from fedge_admin.starter import TEMPLATES

HEART = Path(__file__).parents[3] / "shared/data/heart-disease"
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
EXAMPLE = Path(__file__).parents[2] / "examples/heart_disease"


@pytest.mark.slow
def test_the_template_learns_its_sample(tmp_path):
    write_sample(tmp_path)
    result = simulate(TEMPLATES / "table", tmp_path, agents=2, workers=1, quiet=True)
    assert result["state"] == "completed", result["reason"]
    assert result["rounds"][-1]["metrics"]["accuracy"] > 0.93


def test_a_regression_over_unlike_sites_exports_a_model_of_raw_values(tmp_path):
    random, extra = np.random.default_rng(0), {"flat": 0, "house": 50_000, "villa": 200_000}
    for site, kinds, delimiter in (("a", ["flat", "house"], ","), ("b", ["house", "villa"], ";")):
        rows = [{"area": round(random.uniform(30, 200), 1), "kind": random.choice(kinds)} for _ in range(200)]
        rows = [row | {"price": 3000 * row["area"] + extra[row["kind"]]} for row in rows]
        rows += [{"area": "NA", "kind": "house", "price": 900_000}] * 20
        names = sorted(rows[0], reverse=site == "b")
        lines = [delimiter.join(names), *(delimiter.join(str(row[name]) for name in names) for row in rows)]
        (tmp_path / "data" / site).mkdir(parents=True)
        (tmp_path / "data" / site / "homes.csv").write_text("\n".join(lines))
    job = {"name": "homes", "task": "table", "dataset": "homes", "rounds": 50, "train": {"lr": 0.1, "momentum": 0.5}}
    (tmp_path / "job").mkdir()
    params = {"label": "Price", "model": "linear", "holdout": 0.2}
    (tmp_path / "job/job.toml").write_text(tomli_w.dumps(job | {"params": params}))
    result = simulate(tmp_path / "job", tmp_path / "data", split="folders", workers=1, out=tmp_path / "out", quiet=True)
    assert result["state"] == "completed", result["reason"]
    assert result["rounds"][-1]["metrics"]["rmse"] < 1000
    session = onnxruntime.InferenceSession(tmp_path / "out/model.onnx")
    (prices,) = session.run(None, {"input": np.float32([[100, 0], [50, 2], [np.nan, 1]])})
    assert prices.ravel() == pytest.approx([300_000, 350_000, 900_000], rel=0.01)
    metadata = session.get_modelmeta().custom_metadata_map
    assert json.loads(metadata["columns"]) == ["area", "kind"]
    assert json.loads(metadata["categories"]) == {"kind": list(extra)}


@pytest.mark.slow
@pytest.mark.skipif(not HEART.exists(), reason="needs the UCI heart disease data")
def test_four_hospitals(fleet, tmp_path):
    for name in HOSPITALS:
        fleet.enrol(name, {"heart": shutil.copy(HEART / f"processed.{name}.data", tmp_path)})
        fleet.start(name)
    files = read_job(EXAMPLE)
    last = fleet.finish(fleet.client.submit(files.bundle, files.weights)["id"], seconds=250)["rounds"][-1]
    print(last["metrics"])
    assert last["agents"] == list(HOSPITALS)
    assert last["metrics"]["auc"] > 0.86 and last["metrics"]["accuracy"] > 0.78
