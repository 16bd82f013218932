"""Real devices that are broken, away or restarting. None may stall the others, and each is named."""

import shutil
import time

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedge_admin.simulation import simulate
from support.commands import eventually
from support.jobs import write_job
from support.trees import make_rows, write_rows
from support.trees import write_job as write_trees

pytestmark = pytest.mark.slow


def test_a_device_with_a_broken_dataset_rests_is_named_everywhere_and_counts_again_once_mended(fleet):
    fleet.add_agents("a", "b", "c")
    (fleet.data("c") / "site.json").write_text('{"samples": ')
    ended = fleet.finish(fleet.submit(rounds=200))
    assert ended["reason"].startswith("all 200 rounds done; it went without c: ")
    assert "JSONDecodeError" in fleet.json("job", "list")[-1]["reason"]
    codes = [record["causes"]["c"] for record in ended["rounds"]]
    assert set(codes) == {"data_fault", "resting"} and len(codes) == 200 and codes.count("data_fault") <= 8

    job = fleet.submit(rounds=10**6, name="long")
    fleet.until(job, lambda view: view["resting"])
    assert "c is resting: " in fleet.fedge("job", "show", job).stdout
    assert [bool(agent["resting"]) for agent in fleet.json("agent", "list")] == [False, False, True]
    assert "job long: " in fleet.fedge("agent", "list").stdout
    fleet.site("c")
    eventually(lambda: fleet.client.call("ShowJob", job=job, latest=1)["rounds"][-1]["agents"] == [*"abc"], 200)
    assert not fleet.agents()["c"]["resting"]


def test_data_that_is_away_for_a_while_only_delays_the_job(fleet):
    fleet.add_agents("a", "b")
    fleet.site("a", sleep=0.2)
    job = fleet.submit(rounds=20)
    fleet.until(job, lambda view: view["round"] >= 2)
    for name in "ab":
        (fleet.data(name) / "site.json").rename(fleet.data(name) / "away")
    time.sleep(8)
    for name in "ab":
        (fleet.data(name) / "away").rename(fleet.data(name) / "site.json")
    assert fleet.finish(job)["reason"] == "all 20 rounds done"
    assert fleet.weights(job)["bias"] == 20


def test_a_spare_that_crash_loops_is_left_out_and_named(fleet):
    fleet.add_agents("a", "b", "c")
    (fleet.data("c") / "gate").touch()
    job = fleet.submit(rounds=1, agents={"patience": 60})
    fleet.until_reason(job, "2 of 3 updates in")
    for start in (2, 3):
        fleet.restart("c")
        eventually(lambda start=start: fleet.log("c").count("connected to") >= start)
    eventually(lambda: any("restarted 2 times" in line["text"] for line in fleet.client.call("ReadLogs", job=job)))
    assert "without c: it restarted 2 times" in fleet.finish(job)["reason"]


def test_secure_trees_that_lose_a_site_leave_the_coordinator_answering_and_go_on_when_it_is_back(fleet):
    for seed, name in enumerate("abc"):
        fleet.enrol(
            name, {"data": write_rows(fleet.data(name) / "rows.csv", *make_rows("reg:squarederror", 200, seed))}
        )
        fleet.start(name)
    tables = {"agents": {"patience": 3}, "privacy": {"secure_aggregation": True}}
    job = fleet.json("job", "submit", write_trees(fleet.folder / "trees", 1000, {"max_bin": 16}, **tables))["id"]
    fleet.until(job, lambda view: view["round"] >= 1)
    fleet.kill("c")
    reached = fleet.until_reason(job, "waiting for 1 more agent (3 needed, 2 ready)")["round"]
    fleet.start("c")
    assert fleet.until(job, lambda view: view["round"] > reached)["rounds"][-1]["agents"] == [*"abc"]


BOWL = """
class Job(Adder):
    def model(self):
        model = super().model()
        model.register_buffer("rounds", torch.zeros(()))
        return model

    def train(self, model, data):
        site, optimizer = self.site(), self.optimizer(model)
        model.rounds += 1
        for _ in range(5):
            model.weight.grad = site["curve"] * (model.weight.detach() - site["centre"] * torch.linspace(1, 2, 1024))
            model.bias.grad = model.bias.detach() - site.get("counts", 0) * model.rounds
            optimizer.step()
        if self.round in site.get("spoils", ()):
            model.weight.data[0, 0] = torch.nan
        return {}
"""
BOWL_TABLES = {"params": {"size": 1024}, "model": {"private": ["rounds"]}, "method": {"name": "scaffold"}}


@pytest.mark.parametrize("tables", [{"transfer": {"compression": "auto"}}, {"privacy": {"secure_aggregation": True}}])
def test_a_simulation_ends_on_the_fleets_bits_when_updates_are_rejected(fleet, tmp_path, tables):
    fleet.add_agents(*"abcd")
    for number, name in enumerate("abcd"):
        spoils = [2, 5, 6, 8] if name == "d" else []
        fleet.site(name, samples=number + 1, curve=1 + number / 2, centre=number, counts=1, spoils=spoils)
    folder = write_job(tmp_path / "job", BOWL, rounds=14, train={"lr": 0.05}, **BOWL_TABLES, **tables)
    real = fleet.json("job", "submit", folder, "--wait")
    virtual = simulate(folder, fleet.data("a").parent, split="folders", out=tmp_path / "out", quiet=True)
    assert [record["round"] for record in real["rounds"] if "d" not in record["agents"]] == [2, 5, 6, 7, 8, 9, 10, 11]
    assert [record["agents"] for record in virtual["rounds"]] == [record["agents"] for record in real["rounds"]]
    np.testing.assert_equal(load_file(tmp_path / "out" / "model.safetensors"), fleet.weights(real["id"]))


def test_scaffold_reaches_its_optimum_after_a_device_is_put_back_to_an_old_image(fleet):
    fleet.add_agents("a", "b")
    fleet.site("a", curve=1, centre=0), fleet.site("b", curve=3, centre=10)
    job, kept = fleet.submit(BOWL, rounds=2, train={"lr": 0.05}, **BOWL_TABLES), fleet.folder / "b" / "kept"
    fleet.finish(job)
    shutil.copytree(kept, fleet.folder / "image")
    fleet.client.call("ResumeJob", job=job, rounds=6)
    fleet.finish(job)
    shutil.rmtree(kept)
    shutil.copytree(fleet.folder / "image", kept)
    fleet.client.call("ResumeJob", job=job, rounds=60)
    assert fleet.finish(job)["rounds"][6]["lost_state"] == ["b"]
    np.testing.assert_allclose(fleet.weights(job)["weight"][0], 7.5 * np.linspace(1, 2, 1024), rtol=1e-4)
    assert any(
        line["source"] == "b" and "start again" in line["text"] for line in fleet.client.call("ReadLogs", job=job)
    )
