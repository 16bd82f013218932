"""Networks on their way to devices: scored by their own task, personal, in int8, and with external data."""

import numpy as np
import onnx
import pytest
from safetensors.numpy import load_file

import fedge
from fedge.errors import BadInput
from fedge_admin.samples.reid import write_sample
from support.commands import run
from support.fleet import Fleet
from support.rollouts import promote, show, until_decided, until_device, until_running

pytestmark = pytest.mark.slow

# Two inputs, named outputs, and an evaluation of its own. Its export has external data, as one over 2 GB would.
NESTED = """
import sys


class Net(nn.Linear):
    def forward(self, left, right):
        return {"sum": super().forward(left + right), "left": 2 * left}


class Job(Adder):
    def model(self):
        model = Net(20_000, 1)
        nn.init.zeros_(model.weight), nn.init.zeros_(model.bias)
        return model

    def dataset(self, path, split):
        return super().dataset(path, "train")

    def evaluate(self, model, data):
        zeros = torch.zeros(3, 20_000, device=next(model.parameters()).device)
        return {"error": (model(left=zeros, right=zeros)["sum"] - 2.25).abs().mean().item()}

    def example_input(self):
        sys.modules["fedge.pytorch.onnx_export"]._MAX_INLINE_BYTES = 0
        return {"left": torch.zeros(2, 20_000), "right": torch.zeros(2, 20_000)}
"""

PERSONAL = """
class Job(Adder):
    def dataset(self, path, split):
        return super().dataset(path, "train")

    def evaluate(self, model, data):
        return {"answer": model(torch.ones(1, 4)).item()}
"""

# The test labels are the network's own answers, where it is surest of them.
CONVOLUTIONS = """
class Job(Adder):
    def model(self):
        torch.manual_seed(0)
        layers = [nn.Conv2d(3, 64, 3), nn.ReLU(), nn.Conv2d(64, 128, 3), nn.ReLU(), nn.Conv2d(128, 128, 3), nn.ReLU()]
        for layer in layers[::2]:
            nn.init.kaiming_normal_(layer.weight)
        return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(128, 10, bias=False))

    @torch.no_grad()
    def dataset(self, path, split):
        images = torch.randn(128, 3, 1, 1) + torch.randn(128, 3, 32, 32) / 4
        top = self.model()(images).topk(2)
        surest = (top.values[:, 0] - top.values[:, 1]).argsort()[-64:]
        return torch.utils.data.TensorDataset(images[surest], top.indices[surest, 0])

    def train(self, model, data):
        return {}

    def example_input(self):
        return torch.zeros(2, 3, 32, 32)
"""


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """a and b train, and "screen" has no data."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start("coordinator")
        fleet.enrol("screen", {})
        fleet.start("screen")
        for name in "ab":
            fleet.add_agents(name, labels={"is": name})
        yield fleet


ON_A = {"min": 1, "select": {"is": "a"}}


def test_a_task_scores_its_own_onnx_file_once_its_owner_approves(fleet):
    job = fleet.finish(fleet.submit(NESTED, name="nested", rounds=4, agents=ON_A, model={"keep": 3}))
    with pytest.raises(BadInput, match="round 1 is not kept; these rounds are: 4, 3, 2"):
        promote(fleet, "nested", 1, job["id"])
    fleet.configure("a", code="approved")
    promote(fleet, "nested", 2, job["id"], metric="error")
    assert f"approve {job['hash']}" in until_device(fleet, "nested", "a", state="waiting")["reason"]
    run("fedge-agent", "approve", job["hash"], "--state-dir", fleet.folder / "a")
    assert until_device(fleet, "nested", "a", state="running")["score"] == 0.25
    fleet.configure("a", code=None)
    predictor, ones = fedge.Predictor("nested", state_dir=fleet.folder / "a"), np.ones((1, 20_000))
    assert next(iter(predictor.predict(left=ones, right=ones).values())).item() == 2 * 40_000 + 2
    assert predictor.path.stat().st_size < 80_000 <= predictor.path.resolve().with_suffix(".onnx.data").stat().st_size
    promote(fleet, "nested", 4, job["id"], metric="error", canary=0.1)
    assert "error went from 0.25 to 1.75" in until_decided(fleet, "nested")["reason"]


def test_each_device_makes_its_own_personal_model(fleet):
    for name, step in (("a", 1), ("b", 3)):
        fleet.site(name, step=step)
    job = fleet.finish(fleet.submit(PERSONAL, name="personal", model={"private": ["bias"]}))
    model = fleet.json("model", "promote", "personal", "--metric", "answer", "--canary", "10%", "--wait")
    assert model["versions"][0]["personal"] and (model["progress"]["running"], model["progress"]["skipped"]) == (2, 1)
    devices = show(fleet, "personal")["devices"]
    for name, bias in (("a", 2), ("b", 6)):
        predictor = fedge.Predictor("personal", state_dir=fleet.folder / name)
        assert predictor.predict(np.ones((1, 4))).item() == 4 * 4 + bias == devices[name]["score"]
        assert predictor.metadata["fedge.job"] == job["id"]
        assert load_file(fleet.folder / name / "kept" / job["id"] / "2")["bias"].item() == bias
    assert "has not trained" in devices["screen"]["reason"]


def test_private_tensors_that_the_export_leaves_out_need_no_personal_model(fleet):
    write_sample(people := fleet.folder / "people", 6, seed=0)
    fleet.configure("a", datasets={"data": str(fleet.data("a")), "people": str(people)})
    params = {"model": "cnn", "size": [16, 8], "pad": 1, "embedding": 16}
    settings = {"task": "reid", "dataset": "people", "rounds": 1, "params": params, "agents": {"min": 1}}
    job = fleet.finish(fleet.submit(name="reid", evaluate={"metric": "mAP"}, **settings))
    promote(fleet, "reid", 1, "reid")
    until_running(fleet, "reid", 1, "a", "screen")
    assert show(fleet, "reid")["devices"]["a"]["score"] == pytest.approx(job["rounds"][0]["metrics"]["mAP"], abs=1e-3)


def test_int8_is_kept_only_where_it_is_faster_and_as_good(fleet):
    fleet.finish(fleet.submit(CONVOLUTIONS, name="convolutions", rounds=1, agents=ON_A))
    promote(fleet, "small", 1, "convolutions", int8=True, select={})
    until_running(fleet, "small", 1, "a", "b", "screen")
    devices = show(fleet, "small")["devices"]
    sizes = {name: (fleet.folder / name / "models/small/current.onnx").stat().st_size for name in devices}
    assert not devices["screen"]["int8"] and "int8 was not tried" in devices["screen"]["reason"]
    assert devices["a"]["score"] == 1
    if not devices["a"]["int8"]:
        assert "int8 is only" in devices["a"]["reason"] and sizes["a"] == sizes["screen"]
        pytest.skip(f"on this processor, {devices['a']['reason']}")
    graph = onnx.load(fleet.folder / "a/models/small/current.onnx").graph
    assert sizes["a"] < sizes["screen"] / 3 and "QuantizeLinear" in {node.op_type for node in graph.node}
    assert fedge.Predictor("small", state_dir=fleet.folder / "a").metadata["fedge.round"] == "1"


def test_int8_is_dropped_where_it_loses_too_much(fleet):
    drift = CONVOLUTIONS + "\n".join(
        [
            "    def evaluate(self, model, data):",
            "        images = data.tensors[0]",
            "        return {'error': 1e-4 + (model(images) - self.model()(images)).abs().max().item()}",
        ]
    )
    fleet.finish(fleet.submit(drift, name="exact", rounds=1, agents=ON_A, evaluate={"metric": "error"}))
    promote(fleet, "exact", 1, "exact", int8=True)
    device = until_device(fleet, "exact", "a", state="running")
    assert not device["int8"] and device["score"] < 1e-3 and device["reason"].startswith("kept float: int8 ")
    assert "loses too much error" in device["reason"] or not show(fleet, "small")["devices"]["a"]["int8"]
