"""Damage and deleting, through the commands and with real devices."""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

import fedge
from fedge.errors import FedgeError
from support.commands import eventually, run
from support.fleet import Fleet
from support.rollouts import promote, show, until_device, until_running
from support.stores import files_in, flip

pytestmark = pytest.mark.slow

SIZE = 50_000
LARGE = {"params": {"size": SIZE}, "agents": {"min": 1}}
PERSONAL = LARGE | {"model": {"private": ["bias"]}, "transfer": {"compression": "auto"}}


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet:
        fleet.start("coordinator")
        fleet.add_agents("a")
        fleet.state, fleet.device = fleet.folder / "coordinator", fleet.folder / "a"
        yield fleet


def finished(fleet, **settings):
    return fleet.finish(fleet.submit(**settings))["id"]


def coordinator(fleet, *arguments, **options):
    return run("fedge-coordinator", *arguments, "--state-dir", fleet.state, **options)


def test_a_damaged_round_is_never_used_and_its_job_goes_on_from_the_one_before(fleet):
    job = finished(fleet, name="rotten", rounds=5, **LARGE)
    flip(fleet.state / "blobs" / job / "5-model")
    words = f"round 5 of job {job} is damaged.*nearest sound round is 4"
    for use in (
        lambda: fleet.weights(job),
        lambda: fleet.client.export(job, "onnx", "", fleet.folder / "x.onnx"),
        lambda: promote(fleet, "rotten", 5, job),
        lambda: fleet.submit(**LARGE, model={"weights": "job:rotten"}),
    ):
        with pytest.raises(FedgeError, match=words):
            use()
    assert "nearest sound round is 4" in coordinator(fleet, "verify", status=1).stdout
    fleet.fedge("job", "resume", job, "--rounds", "6")
    assert f"`fedge job resume {job} --from-round 4`" in fleet.finish(job, "failed")["reason"]
    fleet.fedge("job", "resume", job, "--from-round", "4")
    assert [each["round"] for each in fleet.finish(job)["rounds"]] == [1, 2, 3, 4, 5, 6]
    assert np.all(fleet.weights(job)["weight"] == 6) and "is sound" in coordinator(fleet, "verify").stdout

    assert promote(fleet, "redone", 6, job) == 1
    fleet.site("a", step=2)
    fleet.fedge("job", "resume", job, "--from-round", "5")
    fleet.finish(job)
    fleet.site("a")
    assert promote(fleet, "redone", 6, job) == 2 and np.all(fleet.weights(job)["weight"] == 7)


@pytest.mark.parametrize("name", ["2-model", "2-state.velocity"])
def test_damage_under_a_running_job_does_not_go_into_the_next_round(fleet, name):
    (gate := fleet.data("a") / "gate-3").touch()
    job = fleet.submit(rounds=4, method={"name": "fedavgm"}, **LARGE)
    fleet.until(job, lambda view: view["round"] == 2)
    flip(fleet.state / "blobs" / job / name)
    gate.unlink()
    view = fleet.finish(job, "failed")
    assert view["round"] == 2 and f"round 2 of job {job} is damaged" in view["reason"]
    fleet.fedge("job", "delete", job, "--yes")


@pytest.mark.parametrize("size", [SIZE, 400_000], ids=["inline", "downloaded"])
def test_damage_while_a_job_waits_is_not_blamed_on_the_device(fleet, size):
    job = finished(fleet, params={"size": size}, agents={"min": 1})
    fleet.stop("a")
    fleet.fedge("job", "resume", job, "--rounds", "3")
    fleet.until_reason(job, "waiting for 1 more")
    flip(fleet.state / "blobs" / job / "2-model")
    fleet.start("a")
    assert f"round 2 of job {job} is damaged" in fleet.finish(job, "failed", 40)["reason"]
    fleet.stop("a")
    fleet.fedge("job", "resume", job, "--from-round", "1")
    watch = fleet.client.watch(job)
    assert len(next(watch)["rounds"]) == 1
    fleet.fedge("job", "resume", job, "--from-round", "0")
    next(view for view in watch if view["round"] == 0)
    fleet.start("a")
    assert [each["round"] for each in list(watch)[-1]["rounds"]] == [1, 2, 3]


def test_a_damaged_version_is_not_served_and_promoting_again_mends_it(fleet):
    job = finished(fleet, **LARGE)
    fleet.stop("a")
    promote(fleet, "worn", 2, job)
    flip(fleet.state / "blobs" / "model-worn" / "1-model")
    fleet.start("a")
    until_device(fleet, "worn", "a", state="waiting", version=None)
    assert "damaged on the coordinator" in show(fleet, "worn")["versions"][0]["reason"]
    assert "version 1 of the model worn is damaged" in coordinator(fleet, "verify", status=1).stdout
    assert promote(fleet, "worn", 2, job) == 2
    until_running(fleet, "worn", 2, "a")
    coordinator(fleet, "verify")


def test_deleting_frees_both_sides_and_spares_what_was_promoted(fleet):
    job = finished(fleet, name="personal", **PERSONAL)
    kept = fleet.device / "kept" / job
    eventually(lambda: all(load_file(path).keys() == {"bias"} for path in kept.glob("[0-9]*")))
    fleet.stop("a")
    promote(fleet, "personal", 2, job)
    heir = fleet.submit(rounds=1, **PERSONAL | {"model": {"private": ["bias"], "weights": "job:personal"}})
    shared = fleet.weights(job)["weight"]

    assert "add --yes" in fleet.fedge("job", "delete", job, input="", status=2).stderr
    assert job in fleet.fedge("job", "delete", job, input="n\n", status=1).stderr
    assert "fedge job abort" in fleet.fedge("job", "delete", job, heir, "--yes", status=1).stderr
    assert [each["id"] for each in fleet.json("job", "delete", "personal", input="y\n")["deleted"]] == [job]
    assert not (fleet.state / "blobs" / job).exists()
    assert "was deleted" in fleet.fedge("job", "show", job, status=2).stderr
    assert "personal" in fleet.fedge("model", "list").stdout

    fleet.restart("coordinator")
    fleet.start("a")
    fleet.finish(heir)
    np.testing.assert_allclose(fleet.weights(heir)["weight"], shared + 1, rtol=0.01)
    until_running(fleet, "personal", 1, "a")
    answer = fedge.Predictor("personal", state_dir=fleet.device).predict(np.zeros((1, SIZE), np.float32))
    assert answer.item() == 2 and kept.exists()

    assert "1 device" in fleet.fedge("model", "delete", "personal", input="yes\n").stderr
    eventually(lambda: not kept.exists() and not (fleet.device / "models" / "personal").exists())
    assert not (fleet.state / "blobs" / "model-personal").exists()
    actions = [(entry["action"], entry["target"]) for entry in fleet.json("audit")]
    assert ("job delete", job) in actions and ("model delete", "personal") in actions
    coordinator(fleet, "backup", fleet.folder / "b.tar")


def test_a_device_that_was_away_swaps_a_deleted_model_for_its_namesake(fleet):
    job = finished(fleet, **LARGE)
    for number in (1, 2):
        promote(fleet, "twice", number, job)
        until_running(fleet, "twice", number, "a")
    fleet.stop("a")
    fleet.fedge("model", "delete", "twice", "--yes")
    assert promote(fleet, "twice", 0, job) == 1
    fleet.start("a")
    until_running(fleet, "twice", 1, "a")
    assert fedge.Predictor("twice", state_dir=fleet.device).metadata["fedge.round"] == "0"
    assert len(list((fleet.device / "models" / "twice").glob("v*"))) == 1

    fleet.configure("a", models=["other-*"])
    eventually(lambda: not (fleet.device / "models" / "twice").exists())
    until_device(fleet, "twice", "a", state="skipped", version=None)
    fleet.configure("a", models=None)
    until_running(fleet, "twice", 1, "a")


def test_a_job_that_a_restore_forgot_keeps_its_private_tensors(fleet):
    coordinator(fleet, "backup", fleet.folder / "before.tar")
    job = finished(fleet, **PERSONAL)
    fleet.stop("coordinator")
    coordinator(fleet, "restore", fleet.folder / "before.tar")
    fleet.start("coordinator")
    fleet.client.await_start()
    later = finished(fleet, **PERSONAL)
    fleet.fedge("job", "delete", later, "--yes")
    eventually(lambda: not (fleet.device / "kept" / later).exists())
    assert load_file(fleet.device / "kept" / job / "2")["bias"].item() == 2


def test_old_jobs_go_together_even_if_their_files_went_by_hand(fleet):
    shutil.rmtree(fleet.state / "blobs" / finished(fleet, **LARGE))
    assert "or delete the job" in coordinator(fleet, "backup", fleet.folder / "b.tar", status=1).stderr
    waiting = fleet.submit(dataset="nobody-has-this")
    for unclear in ("30", "1m"):
        assert "write it like 30d" in fleet.fedge("job", "delete", "--older-than", unclear, "--yes", status=2).stderr
    assert fleet.json("job", "delete", "--older-than", "1d") == {"deleted": []}
    fleet.fedge("job", "delete", "--older-than", "0s", "--yes")
    assert [job["id"] for job in fleet.json("job", "list")] == [waiting]
    assert all(name.startswith("model-") for name in files_in(fleet.state / "blobs"))
    coordinator(fleet, "backup", fleet.folder / "b.tar")
