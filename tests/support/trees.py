"""Trees jobs in this process, with the real plan and runner, and the real XGBoost to compare them with."""

import io
import itertools

import numpy as np
import onnxruntime
import tomli_w
import xgboost

from fedge.blob import Blob
from fedge.job import parse_job
from fedge.methods.exchange import Ask, Compute, Computed, Replies, Reply
from fedge.trees.forest import Forest
from fedge.trees.runner import TreeRunner
from fedge.worker_messages import Request, Setup
from fedge_coordinator.rounds.plan import plan_job

_numbers = itertools.count()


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


class Run:
    """The rows are divided at `cuts`. `before(run, ask)` may restart runners, change files, or name agents to lose."""

    def __init__(self, folder, inputs, labels, cuts=(200,), weights=None, before=lambda run, ask: None, **job):
        self.folder = write_job(folder / f"run-{next(_numbers)}", **job)
        parts = zip(np.split(inputs, cuts), np.split(labels, cuts), strict=True)
        self.files = {f"s{n}": write_rows(self.folder / f"s{n}.csv", *part) for n, part in enumerate(parts)}
        self.runners, self.asks, self.commits = {}, [], []
        self.job = parse_job((self.folder / "job.toml").read_bytes())
        plan, answer = plan_job(self.job, None, None, lambda: self.folder / f"file-{next(_numbers)}"), None
        try:
            while True:
                if isinstance(step := plan.send(answer), Ask):
                    answer = self._ask(step, before(self, step))
                elif isinstance(step, Compute):
                    given = {**step.inputs, **({"weights": weights} if weights else {})}
                    answer = Computed(self._call("", Request(step.kind), given)[1], {})
                else:
                    self.commits.append(step)
                    answer = step.checkpoint.blobs
        except StopIteration:
            self.model = self.commits[-1].checkpoint.blobs["model"]
            self.forest = Forest.read(self.model.read())

    def export(self, file_format):
        blobs = {"model": self.model, "schema": self.commits[0].checkpoint.blobs["schema"]}
        return self._call("", Request("export", 1, {"metadata": {}, "format": file_format}), blobs)[1].read()

    def booster(self):
        return xgboost.Booster(model_file=bytearray(self.export("xgboost")))

    def _ask(self, ask, lost):
        self.asks.append(ask)
        replies = Replies()
        if lost:
            replies.present = frozenset(self.files) - lost
        for agent in () if lost else sorted(ask.only or self.files):
            report, payload = self._call(agent, Request(ask.kind, ask.round, dict(ask.options)), ask.inputs)
            assert payload.size <= ask.max_reply_bytes
            replies.append(ask.check(Reply(agent, report.samples, report.metrics, 0.1, payload)))
        return replies

    def _call(self, agent, request, blobs):
        if agent not in self.runners:
            setup = Setup(str(self.folder), str(self.folder), agent, str(self.files[agent]) if agent else None)
            self.runners[agent] = TreeRunner(setup, lambda *_: None)
        inputs, result = {name: io.BytesIO(blob.read()) for name, blob in blobs.items()}, io.BytesIO()
        return self.runners[agent].run(request, inputs, {"result": result}), Blob.of(result.getvalue())
