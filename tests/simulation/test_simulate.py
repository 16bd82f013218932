"""Simulations on real workers."""

import asyncio
import json
import os
import signal
import subprocess

import numpy as np
import onnxruntime
import psutil
import pytest

from fedge.method_names import METHODS
from fedge_admin.simulation import simulate
from support.commands import command_line, eventually, run
from support.jobs import write_job, write_site
from support.simulations import LEARNER, assert_same_weights, weights_of


def sites(folder, **settings):
    for name, site in settings.items():
        write_site(folder / "data" / name, **site)
    return folder / "data"


@pytest.mark.slow
def test_it_ends_on_the_same_weights_as_a_real_fleet(fleet, tmp_path):
    fleet.add_agents("a", "b", "c", threads=1)
    settings = {"rounds": 6, "seed": 5, "agents": {"per_round": 2}, "model": {"private": ["4.bias"]}}
    real = fleet.finish(fleet.submit(LEARNER, **settings))
    job = write_job(tmp_path / "job", LEARNER, **settings)
    simulated = simulate(job, fleet.folder / "data", split="folders", workers=1, out=tmp_path / "out")
    assert_same_weights(weights_of(simulated), fleet.weights(real["id"]))
    assert len({tuple(record["agents"]) for record in real["rounds"]}) > 1
    for ours, theirs in zip(simulated["rounds"], real["rounds"], strict=True):
        assert ours.keys() >= theirs.keys()
        assert [ours[key] for key in ("agents", "metrics", "bytes_up")] == [
            theirs[k] for k in ("agents", "metrics", "bytes_up")
        ]


@pytest.mark.slow
def test_the_command_exports_the_best_round_and_compares_whatever_the_pool(tmp_path):
    settings = {"train": {"lr": 0.2, "batch_size": 8}, "params": {"items": 600}, "evaluate": {"metric": "accuracy"}}
    job = write_job(tmp_path / "job", LEARNER, rounds=8, **settings)
    options = ["--agents", 40, "--split", "labels:1", "--compare", "pooled,alone", "--workers", 2, "--json"]
    result = json.loads(run("fedge", "simulate", job, "--dataset", f"data={job}", "--out", tmp_path, *options).stdout)
    alike = simulate(job, job, agents=40, split="labels:1", workers=1, quiet=True)
    assert [record["metrics"] for record in alike["rounds"]] == [record["metrics"] for record in result["rounds"]]
    assert json.loads((tmp_path / "job.json").read_text())["rounds"] == result["rounds"]
    assert "agent-40" in (tmp_path / "report.html").read_text()
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert session.get_modelmeta().custom_metadata_map["fedge.round"] == str(result["best"]["round"])
    comparison = result["comparison"]
    assert comparison["federated"]["accuracy"] == pytest.approx(result["rounds"][-1]["metrics"]["accuracy"])
    assert comparison["pooled"]["test_samples"] == comparison["federated"]["test_samples"] == 600
    assert comparison["pooled"]["accuracy"] > 0.85
    assert len(comparison["agents"]) == 20 and comparison["alone"]["accuracy"] == 1, "each knows its one label"


def test_the_virtual_clock_and_the_mean_are_those_worked_out_on_paper(tmp_path):
    data = sites(tmp_path, a={"samples": 100, "step": 8}, b={"samples": 300, "step": 0}, c={"samples": 9000})
    job = write_job(tmp_path / "job", rounds=3, agents={"grace": 20}, params={"size": 100_000})
    result = simulate(job, data, split="folders", speed=10, link=0.8, workers=1, out=tmp_path / "out")
    # c would take 900 s, and is left out. (100 * 8 + 300 * 0) / 400 = 2 a round.
    assert np.all(weights_of(result)["weight"] == 6)
    last = result["rounds"][2]
    assert last["rejected"] == [{"agent": "c", "reason": "too slow for the job's grace or deadline"}]
    # b takes 4 s down, 30 s of work and 4 s up, then comes the grace, and 4 s down for the evaluation.
    assert last["virtual_seconds"] == pytest.approx(62, abs=0.05)
    assert (last["bytes_down"], last["bytes_up"]) == pytest.approx((6 * 400_000, 2 * 400_000), rel=1e-3)


def test_a_thousand_agents_drop_out_and_lag_at_the_rates_asked_for(tmp_path):
    job = write_job(tmp_path / "job", "class Job(Adder):\n def train(self, model, data): pass", agents={"patience": 30})
    data = write_site(tmp_path / "data", samples=2000)
    result = simulate(job, data, agents=1000, dropout=0.2, slow=0.1, slowdown=50, speed=2, workers=1, quiet=True)
    first, second = ({each["agent"] for each in record["rejected"]} for record in result["rounds"])
    assert 160 < len(first) < 240 and 20 < len(first & second) < 60
    seconds = [site["seconds"] for site in result["rounds"][0]["sites"].values()]
    assert set(seconds) == {1, 50} and 65 < seconds.count(50) < 95
    assert result["rounds"][0]["virtual_seconds"] == 50, "the slow are waited for, past the job's patience"


def test_a_round_below_its_quorum_waits_for_dropouts_to_return_in_a_notebook_too(tmp_path):
    async def cell():
        return simulate(
            write_job(tmp_path / "job"), sites(tmp_path, a={}, b={}), split="folders", dropout=0.99, workers=1
        )

    first = asyncio.run(cell())["rounds"][0]
    assert first["agents"] == ["a", "b"] and first["virtual_seconds"] > 70


def test_faults_of_some_agents_leave_the_others_their_round(tmp_path):
    code = """
    import os

    class Job(Adder):
        def train(self, model, data):
            if self.path.name == "crash" and self.round == 1:
                os.abort()
            assert self.path.name != "bug" and self.round < 3, "a bug"
            return super().train(model, data)
    """
    data = sites(tmp_path, a={}, b={}, bug={}, crash={}, nan={"step": "nan"})
    job = write_job(tmp_path / "job", code, rounds=3)
    options = ["--dataset", f"data={data}", "--split", "folders", "--workers", 1, "--json"]
    result = json.loads(run("fedge", "simulate", job, *options, status=1).stdout)
    reasons = {each["agent"]: each["reason"] for each in result["rounds"][0]["rejected"]}
    assert "AssertionError at task.py" in reasons["bug"] and "died" in reasons["crash"] and "NaN" in reasons["nan"]
    assert [record["agents"] for record in result["rounds"]] == [["a", "b"], ["a", "b", "crash"]]
    assert result["state"] == "failed" and result["reason"].startswith("round 3: 3 tries")


# fedreid and trees refuse all but their own built-in task, and are tested with it.
@pytest.mark.slow
@pytest.mark.parametrize("method", sorted(METHODS.keys() - {"fedreid", "trees"}))
def test_every_method_learns(tmp_path, method):
    settings = {"train": {"lr": 0.1, "batch_size": 8}, "params": {"items": 600}, "method": {"name": method}}
    job = write_job(tmp_path / "job", LEARNER, rounds=15, **settings)
    result = simulate(job, job, agents=6, workers=1, compare="pooled", quiet=True)
    assert result["state"] == "completed", result["reason"]
    assert all(result["comparison"][way]["accuracy"] > 0.7 for way in ("federated", "pooled"))


@pytest.mark.parametrize(("split", "agents"), [("iid", 3), ("column:site", None)])
def test_the_pooled_facts_count_each_row_once(tmp_path, split, agents):
    code = """
    class Job(Adder):
        def describe(self, path):
            return {"rows": len(self.dataset(path, "train"))}

        def dataset(self, path, split):
            return [float(line.split(",")[1]) for line in path.read_text().split()[1:]]

        def train(self, model, data):
            return {"rows": self.schema["rows"], "mean": sum(data) / len(data)}

        evaluate = train
    """
    (tmp_path / "all.csv").write_text("site,x\nnorth,1\nsouth,2\nnorth,3\neast,4\nnorth,10\n")
    job = write_job(tmp_path / "job", code, rounds=1)
    result = simulate(job, tmp_path / "all.csv", split=split, agents=agents, compare=["pooled"], workers=1)
    assert len(result["rounds"][0]["agents"]) == 3
    for way in ("federated", "pooled"):
        assert result["comparison"][way] == pytest.approx({"rows": 5, "mean": 4, "test_samples": 5})


def test_an_interrupt_leaves_no_worker_and_no_file(tmp_path):
    data, scratch = sites(tmp_path, a={"sleep": 600}, b={}), tmp_path / "scratch"
    scratch.mkdir()
    options = ["--dataset", f"data={data}", "--split", "folders", "--workers", 1]
    command = command_line("fedge", "simulate", write_job(tmp_path / "job"), *options)
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=os.environ | {"TMPDIR": str(scratch)}
    ) as process:
        assert any("training round 1" in line for line in process.stderr)
        workers = psutil.Process(process.pid).children()
        process.send_signal(signal.SIGTERM)
        assert "Traceback" not in process.stderr.read()
    assert workers and eventually(lambda: not any(worker.is_running() for worker in workers))
    assert process.returncode == 130 and not list(scratch.iterdir())


@pytest.mark.parametrize(
    ("options", "words"),
    [
        (["--agents", 1], "quorum of 2"),
        (["--dropout", 1], "dropout: should be less than 1"),
        (["--compare", "central"], "'pooled' or 'alone'"),
        (["--split", "folders"], "has none"),
    ],
)
def test_bad_options_are_refused_before_any_work(tmp_path, options, words):
    job = write_job(tmp_path / "job")
    assert words in run("fedge", "simulate", job, "--dataset", f"data={job}", *options, status=2).stderr
