"""Re-identification with real daemons."""

import os
import runpy
import tomllib

import onnxruntime
import pytest
import safetensors.torch
import torch
from huggingface_hub import hf_hub_download
from safetensors.numpy import load_file

import fedge
from fedge.tasks.reid.data import read_test
from fedge.tasks.reid.network import build
from fedge.tasks.reid.params import Params
from fedge_admin.samples.reid import write_sample
from fedge_admin.simulation import simulate
from support.fleet import Fleet
from support.vision import REPOSITORY, unpack

EXAMPLE = REPOSITORY / "examples" / "pku_reid"
SETTINGS = tomllib.loads((EXAMPLE / "job.toml").read_text())


def add_sites(fleet, folder, names):
    for name in names:
        fleet.enrol(name, {"data": folder / name})
        fleet.start(name)
    fleet.wait_until_online(*names)


def pku_sites(folder):
    runpy.run_path(EXAMPLE / "prepare.py")["prepare"](
        unpack("pku-reid/pku-reid.tar.gz", folder / "all"), folder / "data"
    )
    return folder / "data"


@pytest.mark.slow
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
    add_sites(fleet, pku_sites(tmp_path), "abc")
    job = fleet.submit(**SETTINGS | {"dataset": "data"})
    last = fleet.finish(job, seconds=240)["rounds"][-1]
    assert [site["test_samples"] for site in last["sites"].values()] == [296] * 3
    assert last["metrics"]["rank1"] > 0.3 and last["metrics"]["mAP"] > 0.24
    fleet.client.export(job, "onnx", "last", tmp_path / "model.onnx")
    assert onnxruntime.InferenceSession(tmp_path / "model.onnx").get_outputs()[0].shape[1] == 512


@pytest.mark.slow
def test_the_untuned_resnet_gives_the_reference_scores_on_pku_reid(tmp_path):
    """It checks the names, the decoding, the network and the scores together. It downloads the weights."""
    params, columns = Params(model="resnet18", size=(128, 64), pattern=SETTINGS["params"]["pattern"]), []
    queries, _ = read_test(pku_sites(tmp_path) / "a", params)
    backbone = build(params, 2)[:-2].eval()
    weights = safetensors.torch.load_file(hf_hub_download("timm/resnet18.a1_in1k", "model.safetensors"))
    assert not backbone.load_state_dict(weights, strict=False).missing_keys
    for images in (queries, queries.gallery):
        pixels, labels = map(torch.stack, zip(*images, strict=True))
        with torch.no_grad():
            columns += [torch.cat([backbone(batch) for batch in pixels.split(32)]), *labels.T]
    found = fedge.reid.scores(*columns)
    assert [found[name] for name in ("rank1", "rank5", "mAP")] == pytest.approx([0.132, 0.429, 0.117], abs=0.005)


@pytest.mark.slow
def test_the_shared_model_beats_every_site_alone_on_pku_reid(tmp_path):
    compared = simulate(EXAMPLE, pku_sites(tmp_path), split="folders", compare="alone,pooled", quiet=True)["comparison"]
    assert "cannot be pooled" in compared["pooled"]["error"] and len(compared["agents"]) == 3
    for site in compared["agents"].values():
        assert all(site["federated"][name] > site["alone"][name] for name in ("rank1", "mAP"))
