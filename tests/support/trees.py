"""Trees jobs on the driver, and the real XGBoost to compare them with."""

import numpy as np
import onnxruntime
import tomli_w
import xgboost

from fedge.job import parse_job
from fedge.trees.forest import Forest
from fedge.worker_messages import Request
from support.driver import Driver, new_folder


def make_rows(objective, count=900, seed=0):
    """Three numbers of few values, one with missing cells, then categories: 3, and 9 with missing cells."""
    random = np.random.default_rng(seed)
    inputs = np.column_stack(
        [random.integers(-20, 20, (count, 3)) / 8, random.integers(0, 3, count), random.integers(0, 9, count)]
    ).astype(np.float32)
    signal = inputs[:, 0] * inputs[:, 1] / 2 + np.sin(inputs[:, 2]) + (inputs[:, 3] == 1) + np.cos(2 * inputs[:, 4])
    for column, shift in ((2, -1.5), (4, 1)):
        missing = random.random(count) < 0.15
        inputs[missing, column] = np.nan
        signal[missing] += shift
    signal = (signal + random.normal(0, 0.7, count)).astype(np.float32)
    cuts = {"binary:logistic": [0.8], "multi:softprob": [-0.5, 1]}.get(objective)
    return inputs, np.digitize(signal, cuts) if cuts else signal


def write_rows(path, inputs, labels):
    path.parent.mkdir(parents=True, exist_ok=True)
    header = ",".join([*(f"x{column}" for column in range(inputs.shape[1])), "y"])
    np.savetxt(path, np.column_stack([inputs, labels]), "%.9g", ",", header=header, comments="")
    return path


def write_job(folder, rounds=6, method=None, **tables):
    folder.mkdir(parents=True, exist_ok=True)
    params = {"label": "y", "categorical": ["x3", "x4"], "min_category_rows": 1} | tables.pop("params", {})
    job = {"name": folder.name, "task": "table", "dataset": "data", "rounds": rounds, "params": params}
    (folder / "job.toml").write_text(tomli_w.dumps(job | {"method": {"name": "trees", **(method or {})}} | tables))
    return folder


def matrix(inputs, labels=None):
    names, types = [f"x{column}" for column in range(5)], ["float"] * 3 + ["c"] * 2
    return xgboost.DMatrix(inputs, labels, feature_names=names, feature_types=types, enable_categorical=True)


def pooled(inputs, labels, rounds, method):
    return xgboost.train({"tree_method": "hist", "nthread": 1, **method}, matrix(inputs, labels), rounds)


def in_onnx(model, inputs):
    return onnxruntime.InferenceSession(model).run(None, {"input": inputs})[0]


class Run(Driver):
    """Plays at once. The rows are divided at `cuts`."""

    def __init__(self, folder, inputs, labels, cuts=(200,), weights=None, driving=None, **job):
        job["agents"] = {"min": 1} | job.get("agents", {})
        own = write_job(new_folder(folder), **job)
        parts = zip(np.split(inputs, cuts), np.split(labels, cuts), strict=True)
        paths = {f"s{n}": write_rows(own / f"s{n}.csv", *part) for n, part in enumerate(parts)}
        super().__init__(own, parse_job((own / "job.toml").read_bytes()), paths, weights=weights, **driving or {})
        self.model = self.play().blobs()["model"]
        self.forest = Forest.read(self.model.read())

    def export(self, file_format):
        blobs = {"model": self.model, "schema": self.blobs(0)["schema"]}
        return self.call("", Request("export", 1, {"metadata": {}, "format": file_format}), blobs)[1].read()

    def booster(self):
        return xgboost.Booster(model_file=bytearray(self.export("xgboost")))
