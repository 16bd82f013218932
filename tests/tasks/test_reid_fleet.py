"""Re-identification with real daemons."""

import os
import runpy
import tomllib

import onnxruntime
import pytest
from safetensors.numpy import load_file

from fedge_admin.samples.reid import write_sample
from support.fleet import Fleet
from support.vision import REPOSITORY, unpack

EXAMPLE = REPOSITORY / "examples" / "pku_reid"


def add_sites(fleet, folder, names):
    for name in names:
        fleet.enrol(name, {"data": folder / name})
        fleet.start(name)
    fleet.wait_until_online(*names)


def test_no_classifier_or_name_is_on_the_wire_and_the_coordinator_distils(tmp_path):
    for name, people in (("a", 6), ("b", 10), ("public", 4)):
        write_sample(tmp_path / "data" / name, people, seed=people)
    paths = [str(REPOSITORY / "tests" / "support" / "tapping"), *filter(None, [os.environ.get("PYTHONPATH")])]
    params = {"model": "cnn", "size": [16, 8], "pad": 1, "embedding": 16}
    settings = {"task": "reid", "rounds": 1, "params": params, "method": {"name": "fedreid", "distill": "streets"}}
    with Fleet(tmp_path) as fleet:
        fleet.start("coordinator")
        assert "under [datasets] in coordinator.toml" in fleet.finish(fleet.submit(**settings), "failed")["reason"]
        fleet.configure("coordinator", datasets={"streets": str(tmp_path / "data" / "public")})
        fleet.stop("coordinator")
        fleet.start("coordinator", environment={"PYTHONPATH": ":".join(paths), "TAP_FILE": str(tmp_path / "tap")})
        add_sites(fleet, tmp_path / "data", "ab")
        job = fleet.submit(**settings)
        metrics = fleet.finish(job)["rounds"][0]["metrics"]
    assert metrics["distill_loss"] > 0 and 0 < metrics["mAP"] <= 1
    wire = (tmp_path / "tap").read_bytes()
    assert wire.count(b"bottleneck.0.weight") >= 2 and b"classifier" not in wire and b"_c1s1" not in wire
    for name, identities in (("a", 3), ("b", 5)):
        head = load_file(tmp_path / name / "kept" / job / "1")["classifier.weight"]
        assert head.shape == (identities, 16) and not any(row.tobytes() in wire for row in head)


@pytest.mark.slow
def test_three_real_agents_on_pku_reid(fleet, tmp_path):
    """The example, shrunk to what a CPU does in a minute. Guessing has an mAP of about 4%."""
    runpy.run_path(EXAMPLE / "prepare.py")["prepare"](unpack("pku-reid/pku-reid.tar.gz", tmp_path / "all"), tmp_path)
    add_sites(fleet, tmp_path, "abc")
    pattern = tomllib.loads((EXAMPLE / "job.toml").read_text())["params"]["pattern"]
    params = {"model": "cnn", "size": [64, 32], "pad": 2, "jitter": 0.3, "backbone_lr_scale": 1, "pattern": pattern}
    job = fleet.submit(task="reid", rounds=15, params=params, train={"epochs": 2}, evaluate={"every": 0})
    last = fleet.finish(job, seconds=240)["rounds"][-1]
    print(last["metrics"])
    assert [site["test_samples"] for site in last["sites"].values()] == [296] * 3
    assert last["metrics"]["mAP"] > 0.1
    fleet.client.export(job, "onnx", "last", tmp_path / "model.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].shape[1] == 512
