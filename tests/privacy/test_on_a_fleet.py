"""`[privacy]` with real daemons."""

import os
import shutil
import struct
import urllib.request
from pathlib import Path

import numpy as np
import pytest

from fedge.trees.forest import Forest
from fedge_admin.job_files import read_job
from fedge_admin.loopback import free_port_pair
from fedge_admin.simulation import simulate
from fedge_coordinator.rounds.privacy.budget import Spend, epsilon
from support import trees
from support.commands import run
from support.fleet import Fleet
from support.jobs import write_job
from support.simulations import LEARNER, weights_of

SECURE = {"secure_aggregation": True}


@pytest.fixture(scope="module")
def quartet(tmp_path_factory):
    """Its coordinator writes all that it receives to the file "tap"."""
    with Fleet(tmp_path_factory.mktemp("quartet")) as fleet:
        tapping = f"{Path(trees.__file__).with_name('tapping')}:{os.environ.get('PYTHONPATH', '')}".rstrip(":")
        fleet.start("coordinator", environment={"PYTHONPATH": tapping, "TAP_FILE": str(fleet.folder / "tap")})
        fleet.add_agents(*"abcd")
        yield fleet


def test_a_secure_job_from_submit_to_report(quartet, tmp_path):
    for name, step, samples in zip("abcd", (0.5, 1, 20, 3.140625), (7001, 3, 60_000, 2996), strict=True):
        quartet.site(name, step=step, samples=samples)
    quartet.configure("d", privacy={"min_cohort": 4})
    code = """
    class Job(Adder):
        def describe(self, path):
            return {"classes": {"only-at-" + path.name}, "rows": self.dataset(path, "train").stop}

        def dataset(self, path, split):
            return super().dataset(path, "train")

        def evaluate(self, model, data):
            return {"classes": len(self.schema["classes"]), "rows": self.schema["rows"], "step": self.site()["step"]}
    """
    job = quartet.submit(code, params={"size": 300_000}, privacy=SECURE | {"min_cohort": 4}, method={"name": "fedavgm"})
    view, mean = quartet.finish(job), (0.5 * 7001 + 3 + 20 * 60_000 + 3.140625 * 2996) / 70_000
    np.testing.assert_allclose(quartet.weights(job)["weight"], 2.9 * mean, rtol=1e-6)
    last = view["rounds"][-1]
    assert last["metrics"] == pytest.approx({"train_loss": 0.5, "classes": 4, "rows": 70_000, "step": mean})
    assert (last["agents"], last["sites"]) == (list("abcd"), {})
    assert last["bytes_up"] < 1.05 * 4 * 4 * 300_000
    heard = (quartet.folder / "tap").read_bytes()
    assert len(heard) > 2 * 4 * 4 * 300_000
    for secret in (b"only-at-d", struct.pack("<ff", 3.140625, 3.140625), struct.pack("<d", 3.140625)):
        assert secret not in heard
    assert "privacy: secure aggregation" in quartet.fedge("job", "show", job).stdout
    quartet.fedge("job", "report", job, "-o", tmp_path / "report.html")

    plain = quartet.submit(agents={"min": 4})
    quartet.until_reason(plain, "d: declined: its owner requires [privacy] secure_aggregation = true")
    quartet.client.call("AbortJob", job=plain)
    quartet.configure("d", privacy=None)


@pytest.mark.slow
@pytest.mark.parametrize(("quorum", "counted"), [(3, "bcd"), (4, "abcd")])
def test_an_agent_that_restarts_in_mid_round_is_a_dropout(quartet, quorum, counted):
    for step, name in enumerate("abcd"):
        quartet.site(name, step=step)
    (quartet.data("d") / "gate").touch()
    job = quartet.submit(rounds=1, privacy=SECURE, agents={"min": quorum})
    quartet.until_reason(job, "3 of 4 updates in")
    quartet.restart("a")
    (quartet.data("d") / "gate").unlink()
    (record,) = quartet.finish(job)["rounds"]
    assert record["agents"] == list(counted)
    assert "lost its keys" in record["rejected"][0]["reason"]
    assert (quartet.weights(job)["weight"] == 6 / quorum).all()


@pytest.mark.slow
def test_secure_trees_are_the_same_trees(fleet, tmp_path):
    inputs, labels = trees.make_rows("binary:logistic")
    for name, *rows in zip("abc", np.split(inputs, (200, 600)), np.split(labels, (200, 600)), strict=True):
        fleet.enrol(name, {"data": trees.write_rows(fleet.data(name) / "train.csv", *rows)})
        fleet.start(name)
    forests, scores = [], []
    for name, privacy in (("plain", {}), ("secure", SECURE)):
        tables = {"params": {"holdout": 0.2}, "agents": {"min": 3}, "privacy": privacy}
        job = fleet.client.submit(read_job(trees.write_job(tmp_path / name, 12, **tables)).bundle, None)["id"]
        if privacy:
            fleet.until(job, lambda view: view["round"] > 1)
            fleet.restart("b")
        scores.append(fleet.finish(job)["rounds"][-1]["metrics"])
        fleet.client.export(job, "safetensors", "last", tmp_path / "forest")
        forests.append(Forest.read((tmp_path / "forest").read_bytes()).nodes.tobytes())
    assert forests[0] == forests[1]
    assert scores[1] == pytest.approx(scores[0], abs=1e-3)


def test_a_differentially_private_job_keeps_its_samples_secret(quartet, tmp_path):
    for name in "abcd":
        quartet.site(name, step=1000, samples=777)
    privacy = {"noise": 2, "epsilon": 3, "clip": 0.5}
    job = quartet.submit(rounds=50, agents={"per_round": 2}, privacy=privacy, params={"size": 40_000})
    view = quartet.finish(job)
    done = view["round"]
    assert "privacy budget is spent" in view["reason"]
    assert (
        view["privacy"]["epsilon"]
        == epsilon([Spend(2, 0.5, done)], 1e-6)
        <= 3
        < epsilon([Spend(2, 0.5, done + 1)], 1e-6)
    )
    assert quartet.weights(job)["weight"].std() == pytest.approx(2 * 0.5 / 2 * done**0.5, rel=0.02)
    for record in view["rounds"]:
        assert not any(record[key] for key in ("agents", "rejected", "sites", "metrics", "bytes_up", "bytes_down"))
    assert not view["summary"]["agents"]
    assert "of 3 spent, at delta 1e-06" in quartet.fedge("job", "show", job).stdout
    quartet.fedge("job", "report", job, "-o", tmp_path / "report.html")
    assert "Agents" not in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_a_broken_job_with_secret_samples_fails_and_names_nobody(quartet):
    code = "class Job(Adder):\n    def train(self, model, data): raise KeyError"
    for name in "abcd":
        quartet.configure(name, share_logs=True)
    job = quartet.submit(code, rounds=99, agents={"per_round": 3}, privacy={"noise": 1})
    assert (
        "no agent that was drawn gave an update, in 3 rounds: job fault: KeyError"
        in quartet.finish(job, "failed")["reason"]
    )
    assert {line["source"] for line in quartet.json("job", "logs", job)} == {"coordinator"}


@pytest.mark.slow
def test_the_budget_survives_crashes_restores_and_warm_starts(tmp_path):
    def spent(rounds):
        return pytest.approx(epsilon([Spend(9, 1, rounds)], 1e-6))

    def restore(lose_the_disk):
        fleet.stop("coordinator")
        if lose_the_disk:
            shutil.rmtree(state)
        run("fedge-coordinator", "restore", tmp_path / "backup.tar", "--state-dir", state)
        fleet.start("coordinator", "--metrics", f"127.0.0.1:{port}")

    with Fleet(tmp_path) as fleet:
        state, port = tmp_path / "coordinator", free_port_pair()
        fleet.start("coordinator")
        fleet.add_agents(*"abc")
        (fleet.data("a") / "gate-3").touch()
        rules = SECURE | {"noise": 9, "epsilon": epsilon([Spend(9, 1, 11)], 1e-6) * 1.001}
        job = fleet.submit(name="first", rounds=6, privacy=rules)
        fleet.until(job, lambda view: view["round"] == 2)
        run("fedge-coordinator", "backup", tmp_path / "backup.tar", "--state-dir", state)
        fleet.restart("coordinator")
        (fleet.data("a") / "gate-3").unlink()
        assert fleet.finish(job)["privacy"]["epsilon"] == spent(6)

        for lose_the_disk in (True, False):
            restore(lose_the_disk)
            view = fleet.finish(job)
            # Each time, the rounds after the backup are charged again; the second time, there is room for one only.
            assert view["privacy"]["epsilon"] == spent(10 if lose_the_disk else 11)
        assert (view["round"], "budget is spent" in view["reason"]) == (3, True)
        page = urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics").read().decode()
        assert f'fedge_job_privacy_epsilon{{job_name="first"}} {view["privacy"]["epsilon"]}' in page

        warm = {"model": {"weights": "job:first"}}
        assert "no room" in fleet.finish(fleet.submit(privacy={"epsilon": 1}, **warm), "failed")["reason"]
        second = fleet.finish(fleet.submit(privacy={"noise": 9}, **warm))
        assert second["privacy"]["epsilon"] == fleet.show(job)["privacy"]["epsilon"] == spent(13)
        fleet.finish(fleet.submit(name="open", rounds=1, **warm))
        folder = write_job(tmp_path / "laundered", privacy={"epsilon": 1}, model={"weights": "job:open"})
        assert "had no differential privacy" in fleet.fedge("job", "submit", folder, status=2).stderr


@pytest.mark.slow
def test_a_simulation_runs_the_same_protocol(tmp_path):
    def simulated(name, **tables):
        folder = write_job(tmp_path / name, LEARNER, params={"items": 600}, **tables)
        return simulate(folder, tmp_path, out=tmp_path / f"{name}-out", quiet=True, agents=9, dropout=0.2, workers=1)

    plain, secure = simulated("plain"), simulated("secure", privacy=SECURE)
    for name, values in weights_of(plain).items():
        np.testing.assert_allclose(weights_of(secure)[name], values, atol=1e-5)
    assert secure["rounds"][-1]["metrics"] == pytest.approx(plain["rounds"][-1]["metrics"], rel=1e-4)
    everyone = simulated("everyone", privacy=SECURE, agents={"min": 9})
    assert [len(record["agents"]) for record in everyone["rounds"]] == [9, 9]
    assert "running_mean is a statistic" in simulated("batchnorm", privacy={"epsilon": 8})["reason"]
    both = simulated("both", privacy=SECURE | {"epsilon": 8}, method={"name": "fedbn"})
    assert 7.9 < both["privacy"]["epsilon"] <= 8
    assert "accuracy" in both["rounds"][-1]["metrics"]
