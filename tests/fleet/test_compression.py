"""Compressed transfers between real daemons."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedge_admin.simulation import simulate
from support.commands import eventually
from support.jobs import write_job

WANDERER = """
class Job(Adder):
    def model(self):
        model = nn.Identity()
        model.weight = nn.Parameter(torch.randn(200_000))
        model.frozen = nn.Parameter(torch.randn(200_000), requires_grad=False)
        model.register_buffer("statistic", torch.zeros(2))
        return model

    def train(self, model, data):
        seen = model.weight.double().sum().item()
        while (self.path / f"gate-{self.round}").exists():
            self.progress(1, 2)
            time.sleep(0.02)
        model.weight.data += torch.randn(200_000) / 100
        model.statistic += 0.1
        return {"seen": seen}
"""
MODEL_BYTES = 1_600_000


@pytest.mark.slow
def test_every_side_holds_the_same_bits_through_missed_rounds_and_restarts(fleet, tmp_path):
    fleet.add_agents("a", "b", "c")
    settings = {"rounds": 16, "agents": {"per_round": 2}, "transfer": {"compression": "auto"}, "evaluate": {"every": 0}}
    for name in "abc":
        (fleet.data(name) / "gate-12").touch()
    job = fleet.submit(WANDERER, **settings)
    fleet.until_reason(job, "round 12: 0 of 2 updates in")
    eventually(lambda: fleet.show(job)["reason"].count("step 1") == 2)
    fleet.restart("coordinator")
    fleet.restart("a")
    for name in "abc":
        (fleet.data(name) / "gate-12").unlink()
    rounds = fleet.finish(job)["rounds"]
    for record in rounds:
        held = fleet.weights(job, record["round"] - 1)["weight"].astype(np.float64).sum()
        seen = [site["metrics"]["train_seen"] for site in record["sites"].values() if "samples" in site]
        assert seen == [pytest.approx(held, rel=1e-12)] * 2
    assert max(each["bytes_up"] + each["bytes_down"] for each in rounds[6:11]) < MODEL_BYTES / 4
    first, last = fleet.weights(job, 0), fleet.weights(job)
    assert np.array_equal(first["frozen"], last["frozen"]) and last["statistic"] == pytest.approx(1.6)
    assert np.std(last["weight"] - first["weight"]) == pytest.approx(np.sqrt(16 / 2) / 100, rel=0.05)
    assert not any("patching failed" in fleet.log(name) for name in "abc")
    # The residuals, on both sides, came through the restarts: an undisturbed simulation ends on the same bits.
    folder = write_job(tmp_path / "simulated", WANDERER, **settings)
    simulate(folder, tmp_path / "data", split="folders", out=tmp_path / "out", quiet=True, workers=1)
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), last)


@pytest.mark.parametrize(
    ("transfer", "method", "most_up"),
    [
        ({"compression": "fedpaq", "bits": 4}, "fedavg", 0.07),
        ({"compression": "float16"}, "fedavg", 0.26),
        ({"compression": "auto"}, "median", 0.13),
        ({"compression": "auto"}, "gossip", 0.13),
    ],
    ids=lambda value: value["compression"] if isinstance(value, dict) else None,
)
@pytest.mark.slow
def test_each_codec_with_methods_that_see_single_updates(trio, transfer, method, most_up):
    job = trio.finish(trio.submit(WANDERER, transfer=transfer, method={"name": method}))
    first, last = trio.weights(job["id"], 0), trio.weights(job["id"])
    assert 0.007 < np.std(last["weight"] - first["weight"]) < 0.011 and np.array_equal(first["frozen"], last["frozen"])
    assert job["rounds"][-1]["bytes_up"] < 3 * most_up * MODEL_BYTES
