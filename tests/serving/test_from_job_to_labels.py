"""From a job to labels, through the installed commands."""

import csv
import json

import numpy as np
import onnxruntime
import psutil
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

from support.commands import run
from support.jobs import write_job

slow = pytest.mark.slow

SEQUENCES = """
class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(200, 16, padding_idx=0), nn.Linear(32, 2)
        self.attention = nn.TransformerEncoderLayer(16, 2, 64, dropout=0, batch_first=True)
        self.lstm = nn.LSTM(16, 32, batch_first=True)

    def forward(self, ids, extra):
        states = self.lstm(self.attention(self.words(ids), src_key_padding_mask=ids == 0))[0].mean(1)
        return {"logits": self.head(states) + extra, "states": states}

class Job(fedge.Task):
    def model(self):
        return Reader()

    def dataset(self, path, split):
        return [({"ids": torch.randint(1, 200, (10,)), "extra": torch.randn(2)}, row % 2) for row in range(40)]

    def loss(self, output, target):
        return nn.functional.cross_entropy(output["logits"], target)
"""

BRANCHING = """
class Net(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)

class Job(Adder):
    def model(self):
        return Net(4, 1)
"""

HUGE = """
class Job(Adder):
    def model(self):
        model = nn.Sequential(nn.Embedding(560_000, 1000), nn.Linear(1000, 3))
        model[0].weight.data[:] = torch.arange(560_000.0)[:, None] / 1e5
        return model

    def train(self, model, data):
        model[1].weight.data[:], model[1].bias.data[:] = 1e-3, 0
        return {}

    def example_input(self):
        return torch.zeros(2, dtype=torch.long)
"""


def predict(*arguments, **options):
    return run("fedge-agent", "predict", *arguments, **options)


def predicted(*arguments, **options):
    return json.loads(predict(*arguments, "--json", **options).stdout)


@pytest.mark.parametrize("template", ["trees", pytest.param("table", marks=slow)])
def test_a_table_is_labelled_row_by_row(tmp_path, template):
    run("fedge", "new", tmp_path / "job", "--template", template)
    home = tmp_path / "state" / "models" / "cancer"
    run("fedge", "simulate", tmp_path / "job", "--dataset", f"table={tmp_path}/job/data", "--agents", 2, "--out", home)
    (home / "current.onnx").symlink_to("model.onnx")
    label = onnxruntime.InferenceSession(home / "model.onnx").get_modelmeta().custom_metadata_map["label"]
    rows = list(csv.DictReader(next((tmp_path / "job" / "data").glob("*.csv")).read_text().splitlines()))
    names = sorted(rows[0].keys() - {label})
    lines = [[name.upper() for name in names], *([row[name].replace(".", ",") for name in names] for row in rows)]
    (file := tmp_path / "new.csv").write_text("\r\n".join(map(";".join, lines)))
    answers = predicted("cancer", file, "--state-dir", tmp_path / "state")["predictions"]
    assert [answer["line"] for answer in answers] == [*range(2, len(rows) + 2)]
    assert np.mean([answer["label"] == row[label] for answer, row in zip(answers, rows, strict=True)]) > 0.95
    assert all(sum(answer["scores"].values()) == pytest.approx(1) and answer["score"] >= 0.5 for answer in answers)
    done = predict(home / "model.onnx", tmp_path / "job" / "job.toml", file, status=2)
    assert done.stdout.startswith(f"{file}:2  {answers[0]['label']} {answers[0]['score']:.3f}  ")
    assert "job.toml: no header row names the model's columns" in done.stderr


@slow
def test_images_are_labelled_as_in_training_and_as_int8(fleet, tmp_path):
    run("fedge", "new", tmp_path / "job", "--template", "images")
    data = tmp_path / "data"
    for number, file in enumerate(sorted(tmp_path.glob("job/data/*/*"))[::3]):
        (folder := data / ("train" if number % 4 else "test") / file.parent.name).mkdir(parents=True, exist_ok=True)
        file.rename(folder / file.name)
    for name in "ab":
        fleet.enrol(name, {"images": data})
        fleet.start(name)
    job = fleet.json("job", "submit", tmp_path / "job", "--wait")
    export = ("model", "export", job["id"], "--round", "last", "-o")
    sizes = fleet.json(*export, tmp_path / "float.onnx")["bytes"]

    def accuracy(name):
        answers = predicted(tmp_path / name, data / "test")["predictions"]
        return np.mean([answer["file"].split("/")[-2] == answer["label"] for answer in answers])

    assert accuracy("float.onnx") == pytest.approx(job["rounds"][-1]["metrics"]["accuracy"])
    made = fleet.json(*export, tmp_path / "int8.onnx", "--int8", "--dataset", f"images={data}")
    assert made["int8"]["measure"] == "accuracy" and made["bytes"] < sizes / 2.5
    assert 100 * (accuracy("float.onnx") - accuracy("int8.onnx")) == pytest.approx(made["int8"]["loss"])
    assert "Only its weights are int8" in fleet.fedge(*export, tmp_path / "int8.onnx", "--int8").stdout
    assert "go with --int8" in fleet.fedge(*export, tmp_path / "x.onnx", "--max-loss", 2, status=2).stderr
    refused = fleet.fedge(*export, tmp_path / "x.onnx", "--int8", "--max-loss", 0, status=1).stderr
    assert "no int8 model was written" in refused and not [*tmp_path.glob("x.onnx"), *tmp_path.glob(".fedge*")]
    (torn := tmp_path / "torn.png").write_bytes((image := next(data.glob("test/*/*"))).read_bytes()[:50])
    result = predicted(tmp_path / "float.onnx", torn, image, tmp_path / "gone.png", "--top", 1, status=2)
    assert (result["job"], len(result["errors"]), len(result["predictions"][0]["scores"])) == (job["id"], 2, 1)


@slow
def test_a_sequence_model_with_named_inputs_and_outputs_is_checked_trained_and_served(trio, tmp_path):
    folder, model = write_job(tmp_path / "job", SEQUENCES), tmp_path / "model.onnx"
    checked = run("fedge", "check", folder, "--dataset", f"data={trio.data('a')}").stdout
    assert "it takes ids: int64 (batch, length); extra: float32 (batch, 2)" in checked
    job = trio.json("job", "submit", folder, "--wait")["id"]
    for file in (model, tmp_path / "model.safetensors"):
        trio.fedge("model", "export", job, "-o", file)
    exec((folder / "task.py").read_text(), task := {})
    (reader := task["Reader"]().eval()).load_state_dict(load_file(tmp_path / "model.safetensors"))
    inputs = {"ids": torch.randint(1, 200, (3, 37)), "extra": torch.randn(3, 2)}
    np.savez(tmp_path / "new.npz", **inputs)
    for name, expected in reader(**inputs).items():
        answers = predicted(model, tmp_path / "new.npz")["predictions"]
        np.testing.assert_allclose([answer["outputs"][name] for answer in answers], expected.detach(), atol=1e-5)
    assert "The model takes ids: int64 (batch, length)" in predict(model, folder / "job.toml", status=2).stderr


@slow
def test_a_pretrained_resnet_trains_exports_and_verifies(tmp_path):
    """It downloads the weights."""
    for number, pixels in enumerate(np.random.default_rng(0).integers(256, size=(8, 32, 32, 3), dtype=np.uint8)):
        (folder := tmp_path / "data" / "ab"[number % 2]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    job = write_job(tmp_path / "job", task="images", model={"weights": "hf:timm/resnet18.a1_in1k"}, params={"size": 64})
    checked = json.loads(run("fedge", "check", job, "--dataset", f"data={tmp_path}/data", "--json").stdout)["onnx"]
    assert checked["bytes"] > 4 * 11e6 and checked["largest_difference"] < 1e-4
    assert checked["inputs"] == ["input: uint8 (batch, 64, 64, 3)"]


@slow
def test_check_says_why_there_is_no_export_before_it_trains(tmp_path):
    folder = write_job(tmp_path / "job", BRANCHING)
    (tmp_path / "site.json").write_text("{}")
    error = run("fedge", "check", folder, "--dataset", f"data={tmp_path}", status=1).stderr
    line = 1 + (folder / "task.py").read_text().splitlines().index(
        "        return super().forward(x if x.sum() > 0 else -x)"
    )
    assert f"ONNX at task.py:{line}: forward() branches" in error and "training" not in error and len(error) < 700


@slow
def test_check_passes_a_model_that_only_a_device_can_export(tmp_path):
    folder = write_job(tmp_path / "job", model={"private": ["bias"]})
    (tmp_path / "site.json").write_text("{}")
    assert "each device exports its own" in run("fedge", "check", folder, "--dataset", f"data={tmp_path}").stdout


@slow
@pytest.mark.timeout(900)
@pytest.mark.skipif(psutil.virtual_memory().total < 16 * 2**30, reason="needs 16 GiB of memory")
def test_a_model_over_2_gb_exports_with_external_data(fleet, tmp_path):
    fleet.add_agents("a")
    job = fleet.finish(fleet.submit(HUGE, rounds=1, agents={"min": 1}), seconds=600)["id"]
    fleet.stop("a")
    try:
        made = fleet.json("model", "export", job, "-o", tmp_path / "huge.onnx")
        assert made["files"] == [f"{tmp_path}/huge.onnx", f"{tmp_path}/huge.onnx.data"] and made["bytes"] > 2**31
        np.save(tmp_path / "rows.npy", [0, 123_456, 559_999])
        answers = predicted(tmp_path / "huge.onnx", tmp_path / "rows.npy")["predictions"]
        np.testing.assert_allclose([each["outputs"]["output"][0] for each in answers], [0, 1.23456, 5.59999], 1e-4)
    finally:
        for path in tmp_path.rglob("*"):
            if path.is_file() and path.stat().st_size > 2**30:
                path.unlink()
