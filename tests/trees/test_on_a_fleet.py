"""Trees with real daemons, and in the simulator."""

import json
import signal

import numpy as np
import pytest
import xgboost

from fedge.trees.forest import Forest
from fedge_admin.job_files import read_job
from fedge_admin.simulation import simulate
from support.commands import eventually, run
from support.trees import Run, in_onnx, make_rows, matrix, write_job, write_rows

CUTS = (200, 600)


def with_sites(fleet, inputs, labels):
    for name, *rows in zip("abc", np.split(inputs, CUTS), np.split(labels, CUTS), strict=True):
        fleet.enrol(name, {"data": write_rows(fleet.data(name) / "train.csv", *rows)})
        fleet.start(name)
    fleet.wait_until_online(*"abc")


def submit(fleet, name, **job):
    return fleet.client.submit(read_job(write_job(fleet.folder / name, **job)).bundle, None)["id"]


def forest_of(fleet, job):
    fleet.client.export(job, "safetensors", "last", fleet.folder / "forest")
    return Forest.read((fleet.folder / "forest").read_bytes())


def a_few_more_rounds(fleet, job):
    done = fleet.show(job)["round"]
    return fleet.until(job, lambda view: view["round"] > done + 2)


def test_a_job_from_its_first_tree_to_its_exports(fleet, tmp_path):
    inputs, labels = make_rows("multi:softprob")
    with_sites(fleet, inputs, labels)
    job = {"params": {"holdout": 0.2}, "method": {"max_depth": 3}, "transfer": {"compression": "auto"}}
    first = submit(fleet, "first", rounds=99, evaluate={"metric": "loss", "patience": 2, "min_delta": 0.02}, **job)
    stopped = fleet.finish(first)
    assert "loss did not improve" in stopped["reason"]
    done = stopped["round"]
    fleet.client.call("ResumeJob", job=first, rounds=done + 1)
    fleet.until(first, lambda view: view["state"] == "completed" and view["round"] == done + 1)
    best = fleet.show(first)["best"]["round"]
    fleet.finish(submit(fleet, "second", rounds=2, model={"weights": "job:first"}, **job))
    expected = Run(tmp_path, inputs, labels, CUTS, rounds=best + 2, **job).forest
    assert forest_of(fleet, "second").nodes.tobytes() == expected.nodes.tobytes()

    assert fleet.json("model", "export", "second", "-o", tmp_path / "model.json")["format"] == "xgboost"
    fleet.client.export("second", "onnx", "", tmp_path / "model.onnx")
    predicted = xgboost.Booster(model_file=tmp_path / "model.json").predict(matrix(inputs))
    np.testing.assert_allclose(in_onnx(tmp_path / "model.onnx", inputs), predicted, atol=1e-5)


@pytest.mark.slow
def test_a_site_that_dies_or_freezes_costs_one_tree_at_most(fleet):
    """Field fault 29. A regression's covers count rows, so each tree shows whose it was grown from."""
    with_sites(fleet, *make_rows("reg:squarederror"))
    job = submit(fleet, "long", rounds=10_000, method={"eta": 0.01}, agents={"patience": 3}, evaluate={"every": 0})
    a_few_more_rounds(fleet, job)
    (worker,) = fleet.workers("a")
    assert not any("torch" in each.path for each in worker.memory_maps())
    fleet.processes["c"].send_signal(signal.SIGSTOP)
    assert a_few_more_rounds(fleet, job)["rounds"][-1]["agents"] == ["a", "b"]
    fleet.restart("c")
    fleet.until(job, lambda view: view["rounds"][-1]["agents"] == ["a", "b", "c"])
    fleet.kill("a")
    fleet.until(job, lambda view: view["rounds"][-1]["agents"] == ["b", "c"])
    fleet.client.call("AbortJob", job=job)
    rows = {"a": 200, "b": 400, "c": 300}
    for record, tree in zip(fleet.show(job)["rounds"], forest_of(fleet, job).trees(), strict=True):
        assert tree["cover"][0] == tree["cover"][tree["left"] == 0].sum() == sum(map(rows.get, record["agents"]))


@pytest.mark.slow
def test_kills_of_the_coordinator_an_agent_and_a_worker_change_nothing(fleet, tmp_path):
    inputs, labels = make_rows("binary:logistic")
    with_sites(fleet, inputs, labels)
    settings = {"rounds": 80, "method": {"eta": 0.02}, "agents": {"min": 3}}
    job = submit(fleet, "long", **settings)
    for kill in (
        lambda: fleet.restart("coordinator"),
        lambda: fleet.restart("b"),
        lambda: fleet.workers("c")[0].kill(),
    ):
        a_few_more_rounds(fleet, job)
        kill()
        eventually(lambda: fleet.fedge("job", "show", job, status=None).returncode == 0)
    fleet.finish(job)
    expected = Run(tmp_path, inputs, labels, CUTS, **settings).forest
    assert forest_of(fleet, job).nodes.tobytes() == expected.nodes.tobytes()


@pytest.mark.slow
def test_a_revoked_sites_rows_are_in_no_later_tree(fleet):
    with_sites(fleet, *make_rows("reg:squarederror"))
    job = submit(fleet, "long", rounds=10_000, method={"eta": 0.01})
    a_few_more_rounds(fleet, job)
    fleet.fedge("agent", "revoke", "a")
    committed = fleet.show(job)["round"]
    a_few_more_rounds(fleet, job)
    fleet.client.call("AbortJob", job=job)
    later = list(forest_of(fleet, job).trees())[committed:]
    assert {tree["cover"][tree["left"] == 0].sum() for tree in later} == {700}


@pytest.mark.parametrize(
    "options",
    [
        {"split": "dirichlet:0.5", "agents": 4},
        {"split": "column:x3"},
        pytest.param({"split": "iid", "agents": 20}, marks=pytest.mark.slow),
        pytest.param({"split": "labels:1", "agents": 3}, marks=pytest.mark.slow),
    ],
    ids=lambda options: options["split"],
)
def test_every_split_of_a_simulation_gives_the_pooled_model(tmp_path, options):
    inputs, labels = make_rows("multi:softprob")
    write_rows(tmp_path / "data/train.csv", inputs, labels)
    write_rows(tmp_path / "data/test.csv", *make_rows("multi:softprob", seed=1))
    job = write_job(tmp_path / "job", rounds=3)
    result = simulate(job, tmp_path / "data", compare="pooled,alone", out=tmp_path / "out", quiet=True, **options)
    assert result["state"] == "completed", result["reason"]
    forest = Forest.read((tmp_path / "out/model.safetensors").read_bytes())
    assert forest.nodes.tobytes() == Run(tmp_path, inputs, labels, rounds=3).forest.nodes.tobytes()
    assert result["comparison"]["pooled"] == pytest.approx(result["comparison"]["federated"])
    assert result["comparison"]["alone"]["test_samples"] == 900
    assert "Feature importance" in (tmp_path / "out/report.html").read_text()
    assert xgboost.Booster(model_file=tmp_path / "out/model.xgboost.json").num_boosted_rounds() == 3


@pytest.mark.slow
def test_a_simulation_with_dropouts_and_small_cohorts(tmp_path):
    data = write_rows(tmp_path / "rows.csv", *make_rows("reg:squarederror"))
    job = write_job(tmp_path / "job", rounds=10, agents={"min": 3, "per_round": 4})
    result = simulate(job, data, agents=6, dropout=0.3, out=tmp_path / "out", quiet=True)
    assert result["state"] == "completed", result["reason"]
    forest = Forest.read((tmp_path / "out/model.safetensors").read_bytes())
    assert [tree["cover"][0] for tree in forest.trees()] == [150 * len(each["agents"]) for each in result["rounds"]]
    assert any(each["rejected"] for each in result["rounds"])


@pytest.mark.slow
def test_the_template_and_the_demo(tmp_path):
    made = json.loads(run("fedge", "new", tmp_path / "job", "--template", "trees", "--json").stdout)
    assert json.loads(run(*made["next"].split(), "--json").stdout)["metrics"]["accuracy"] > 0.85
    assert json.loads(run("fedge", "demo", "trees", "--out", tmp_path, "--json").stdout)["accuracy"] > 0.93
