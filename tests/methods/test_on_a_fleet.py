"""Methods and a job's life on real daemons."""

import json

import numpy as np
import pytest

from fedge_admin.simulation import simulate
from support.commands import run
from support.jobs import write_job
from support.simulations import assert_same_weights, weights_of

# Each site pulls every weight towards its own `step`, with seeded noise. The model is too large to go inline.
PULLED = """
class Job(Adder):
    def model(self):
        return nn.ModuleDict({"body": nn.Linear(20_000, 1), "head": nn.Linear(1, 1)})

    def train(self, model, data):
        while (self.path / f"gate-{self.round}").exists():
            self.progress(1, 2)
            time.sleep(0.02)
        optimizer = self.optimizer(model)
        for _ in range(2):
            optimizer.zero_grad()
            goal = self.site()["step"] + model["head"].bias + torch.randn(20_000)
            (loss := ((model["body"].weight - goal) ** 2).mean()).backward()
            optimizer.step()
        return {"loss": loss.item()}
"""


@pytest.fixture(autouse=True)
def unlike_sites(trio):
    for samples, name in enumerate("abc", start=1):
        trio.site(name, samples=samples, step=samples**2)


def last_blobs(fleet, job, number):
    files = (fleet.folder / "coordinator" / "blobs" / job).glob(f"{number}-*")
    return {path.name.partition("-")[2]: path.read_bytes() for path in files}


@pytest.mark.parametrize(
    ("method", "state"),
    [
        ("fedadam", {"state.first_moment", "state.second_moment"}),
        ("scaffold", {"state.control"}),
        ("gossip", {"state.node.a", "state.node.b", "state.node.c"}),
    ],
)
@pytest.mark.slow
def test_kills_in_round_five_change_no_bit(trio, method, state):
    """Field fault 26, with a private head and a kept optimiser on an agent that is killed too."""
    train = {"lr": 0.1, "keep_optimizer": True, "momentum": 0 if method == "scaffold" else 0.5}
    settings = {"rounds": 10, "agents": {"min": 3}, "model": {"private": ["head"]}, "method": {"name": method}}
    calm = trio.submit(PULLED, train=train, **settings)
    trio.finish(calm)
    (gate := trio.data("c") / "gate-5").touch()
    killed = trio.submit(PULLED, train=train, **settings)
    trio.until_reason(killed, "round 5: 2 of 3 updates in")
    trio.kill("coordinator")
    trio.restart("a")
    gate.unlink()
    trio.start("coordinator")
    del trio.client
    trio.finish(killed)
    assert last_blobs(trio, killed, 10).keys() == {"model", *state}
    assert last_blobs(trio, killed, 10) == last_blobs(trio, calm, 10)
    assert trio.weights(killed).keys() == {"body.weight", "body.bias"}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["fedyogi", "scaffold", "gossip", "median"])
def test_a_simulation_ends_with_the_fleet_s_weights(trio, tmp_path, method):
    folder = write_job(tmp_path / "job", PULLED, rounds=5, model={"private": ["head"]}, method={"name": method})
    real = trio.json("job", "submit", folder, "--wait")
    simulated = simulate(folder, trio.folder / "data", split="folders", out=tmp_path / "out", quiet=True)
    assert_same_weights(weights_of(simulated), trio.weights(real["id"]))


@pytest.mark.slow
def test_a_job_stops_early_gets_more_rounds_and_warm_starts_another(trio, tmp_path):
    # The mean step is (1 + 2 * 4 + 3 * 9) / 6 = 6, so the velocity is 6, 9, 10.5, 11.25 and 11.625.
    settings = {"method": {"name": "fedavgm", "momentum": 0.5}, "params": {"size": 20_000}}
    job = trio.submit(
        name="first", rounds=9, evaluate={"loss_below": 0.6}, model={"keep": 1, "checkpoint": 2}, **settings
    )
    assert "stopped early, after round 2 of 9: the training loss, 0.5, is below 0.6" in trio.finish(job)["reason"]
    assert "--rounds" in trio.fedge("job", "resume", job, status=1).stderr
    assert "has done 2 already" in trio.fedge("job", "resume", job, "--rounds", 2, status=2).stderr
    assert trio.json("job", "resume", job, "--rounds", 3)["total_rounds"] == 3
    assert trio.finish(job)["reason"] == "all 3 rounds done" and np.all(trio.weights(job)["weight"] == 25.5)
    assert next(m for m in trio.client.call("ListModels") if m["job"] == job)["kept_rounds"] == [0, 2, 3]

    folder = write_job(tmp_path / "second", model={"weights": "job:first"}, **settings)
    second = trio.json("job", "submit", folder, "--wait")
    assert np.all(trio.weights("second")["weight"] == 25.5 + 11.25 + 11.625)
    summary = second["summary"]
    assert summary["loss_history"] == pytest.approx([1, 1 / 2, 1 / 3, 1, 1 / 2])
    assert summary["bytes_up"] == sum(record["bytes_up"] for record in second["rounds"])
    assert sum(summary["time"].values()) == pytest.approx(summary["seconds"], abs=0.01)
    assert {agent: figures["rounds"] for agent, figures in summary["agents"].items()} == {"a": 2, "b": 2, "c": 2}
    page = trio.json("job", "report", "second", cwd=tmp_path)["file"]
    assert f"those of job {job}" in (tmp_path / page).read_text()


@pytest.mark.slow
def test_a_topology_file_travels_and_names_who_is_invited(trio, tmp_path):
    folder = write_job(tmp_path / "pair", method={"name": "gossip", "topology": "links.csv"})
    assert "there is no file" in trio.fedge("job", "submit", folder, status=2).stderr
    (folder / "links.csv").write_text(",a,c\na,0,1\nc,1,0\n")
    run("fedge", "check", folder, "--dataset", f"data={trio.data('a')}")
    job = trio.json("job", "submit", folder, "--wait")
    assert job["rounds"][-1]["method"]["contacts"] == {"a": 2, "c": 2}
    assert np.all(trio.weights(job["id"])["weight"] == 2 * (1 + 3 * 9) / 4)


@pytest.mark.slow
def test_the_gossip_demo_ends_near_least_squares(tmp_path):
    done = json.loads(run("fedge", "demo", "gossip", "--out", tmp_path, "--json").stdout)
    # Ordinary least squares explains 51.77% of the variance of this data.
    assert done["least_squares_loss"] == pytest.approx(1 - 0.5177, abs=1e-4)
    assert done["rounds"][-1]["metrics"]["loss"] == pytest.approx(done["loss"], rel=1e-4)
    assert done["loss"] < 1.05 * done["least_squares_loss"] and (tmp_path / "model.onnx").exists()
    assert len(done["rounds"][-1]["method"]["contacts"]) == 5
