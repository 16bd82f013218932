"""Kills and power cuts lose nothing, and count nothing twice."""

import os
import signal
import time
from pathlib import Path

import numpy as np
import psutil
import pytest

from support.commands import eventually, run

LARGE = {"size": 300_000}


def times_trained(fleet, name, number):
    return fleet.log(name).count(f"training round {number}\n")


def held_in_round(fleet, number, **settings):
    """A job in which `a` has finished that round and `b` is held in it, until `release`."""
    (fleet.data("b") / f"gate-{number}").touch()
    job = fleet.submit(**settings)
    fleet.until_reason(job, f"round {number}: 1 of 2 updates in; waiting for b, step")
    return job


def release(fleet):
    for gate in fleet.data("b").glob("gate*"):
        gate.unlink()


def test_a_killed_coordinator_goes_on_and_no_work_is_done_twice(fleet):
    fleet.add_agents("a", "b")
    fleet.site("b", step=3)
    job = held_in_round(fleet, 2, rounds=3, params=LARGE, agents={"min": 1})
    fleet.kill("coordinator")
    # A power cut: what was never synced comes back as rubbish.
    for path in (fleet.folder / "coordinator" / "spool").glob("*/*"):
        path.write_bytes(bytes(path.stat().st_size))
    fleet.start("coordinator")
    fleet.until_reason(job, "round 2: 1 of 2 updates in")
    release(fleet)
    assert [each["agents"] for each in fleet.finish(job)["rounds"]] == [["a", "b"]] * 3
    assert np.all(fleet.weights(job)["weight"] == 6)
    assert [times_trained(fleet, name, 2) for name in "ab"] == [1, 1]


@pytest.mark.slow
def test_a_killed_agent_takes_its_worker_along_and_returns_to_its_round(fleet):
    fleet.add_agents("a", "b")
    job = held_in_round(fleet, 2, params=LARGE)
    (worker,) = fleet.workers("b")
    fleet.kill("b")
    eventually(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE, 5)
    for path in (fleet.folder / "b" / "work").rglob("*"):
        if path.is_file():
            path.write_bytes(bytes(path.stat().st_size))
    release(fleet)
    fleet.start("b")
    assert fleet.finish(job)["rounds"][1]["rejected"] == []
    assert np.all(fleet.weights(job)["weight"] == 2)
    eventually(lambda: not list((fleet.folder / "b" / "work").iterdir()))


@pytest.mark.slow
def test_long_work_is_delivered_after_both_sides_restart(fleet):
    fleet.add_agents("a", "b")
    fleet.site("a", sleep=5)
    job = held_in_round(fleet, 1, rounds=1)
    fleet.kill("coordinator")
    fleet.restart("a")
    fleet.start("coordinator")
    release(fleet)
    assert fleet.finish(job)["rounds"][0]["agents"] == ["a", "b"] and times_trained(fleet, "a", 1) == 1


@pytest.mark.slow
def test_a_paused_job_survives_a_restart_and_resumes(fleet):
    fleet.add_agents("a", "b")
    job = held_in_round(fleet, 2)
    assert fleet.json("job", "pause", job)["state"] == "paused"
    eventually(lambda: not fleet.workers("b"), 5)
    release(fleet)
    assert fleet.stop("coordinator") == 0
    fleet.start("coordinator")
    assert fleet.json("job", "show", job)["reason"] == "paused by admin"
    fleet.fedge("job", "resume", job)
    fleet.finish(job)
    assert np.all(fleet.weights(job)["weight"] == 2) and times_trained(fleet, "a", 2) == 1


def test_a_killed_worker_costs_its_round_only(fleet):
    fleet.add_agents("a", "b")
    job = held_in_round(fleet, 1, agents={"min": 1})
    fleet.workers("b")[0].kill()
    first, second = fleet.finish(job)["rounds"]
    assert first["agents"] == ["a"] and "for want of memory" in first["rejected"][0]["reason"]
    assert second["agents"] == ["a", "b"]


@pytest.mark.slow
def test_a_stopped_worker_is_named_and_then_ended(fleet):
    fleet.add_agents("a", "b")
    job = held_in_round(fleet, 1, rounds=1, agents={"min": 1, "stall": 3})
    fleet.workers("b")[0].send_signal(signal.SIGSTOP)
    assert "waiting for b" in fleet.show(job)["reason"]
    assert "stalled" in fleet.finish(job)["rounds"][0]["rejected"][0]["reason"]


def test_a_vanished_agent_delays_one_round_by_its_patience(fleet):
    fleet.add_agents("a", "b")
    job = held_in_round(fleet, 1, rounds=2, agents={"min": 1, "patience": 4})
    fleet.processes["b"].send_signal(signal.SIGSTOP)
    first, second = fleet.finish(job)["rounds"]
    assert first["rejected"] == [{"agent": "b", "reason": "silent for over 4 s"}]
    assert (second["agents"], second["rejected"]) == (["a"], [])
    fleet.processes["b"].send_signal(signal.SIGCONT)
    fleet.wait_until_online("b")


@pytest.mark.slow
def test_slow_work_is_waited_for_even_across_a_pause_of_the_coordinator(fleet):
    fleet.add_agents("a", "b")
    job = held_in_round(fleet, 1, rounds=1, agents={"min": 1, "patience": 5})
    fleet.processes["coordinator"].send_signal(signal.SIGSTOP)
    time.sleep(8)
    fleet.processes["coordinator"].send_signal(signal.SIGCONT)
    time.sleep(42)
    release(fleet)
    assert fleet.finish(job)["rounds"][0]["agents"] == ["a", "b"]


@pytest.mark.slow
def test_a_kill_at_each_step_of_saving_a_round(fleet):
    fleet.add_agents("a", "b")
    (fleet.data("b") / "gate-9").touch()
    fleet.kill("coordinator")
    job, crashing = None, str(Path(__file__).parents[1] / "support" / "crashing")
    # Twice over, because the first pass is spent on the commit of the first weights.
    for step in [*range(1, 11), *range(1, 13)]:
        search_path = os.pathsep.join(filter(None, [crashing, os.environ.get("PYTHONPATH")]))
        fleet.start("coordinator", environment={"PYTHONPATH": search_path, "CRASH_AT_STEP": str(step)})
        job = job or fleet.submit(rounds=9, params=LARGE, model={"keep": 1})
        assert fleet.processes["coordinator"].wait(90) == -signal.SIGKILL
    release(fleet)
    fleet.start("coordinator")
    assert [each["round"] for each in fleet.finish(job)["rounds"]] == list(range(1, 10))
    assert np.all(fleet.weights(job)["weight"] == 9)
    kept = {path.name for path in (fleet.folder / "coordinator" / "blobs" / job).iterdir()}
    assert kept == {"0-model", "9-model"}


@pytest.mark.slow
def test_a_backup_made_in_mid_job_restores_with_later_revocations(fleet, tmp_path):
    fleet.add_agents("a", "b")
    fleet.enrol("stolen", {})
    state, backup = ("--state-dir", tmp_path / "coordinator"), tmp_path / "backup.tar"
    job = held_in_round(fleet, 3, rounds=4, params=LARGE)
    run("fedge-coordinator", "backup", backup, *state)
    fleet.fedge("agent", "revoke", "stolen")
    fleet.enrol("later", {})
    assert "already running" in run("fedge-coordinator", "restore", backup, *state, status=1).stderr
    fleet.kill("coordinator")
    (tmp_path / "cut.tar").write_bytes(backup.read_bytes()[:2_000_000])
    assert "not a whole" in run("fedge-coordinator", "restore", tmp_path / "cut.tar", *state, status=2).stderr
    assert "are kept: stolen" in run("fedge-coordinator", "restore", backup, *state).stdout
    fleet.start("coordinator")
    fleet.start("later")
    release(fleet)
    assert np.all(fleet.weights(fleet.finish(job)["id"])["weight"] == 4)
    fleet.wait_until_online("later")
    assert fleet.agents()["stolen"]["state"] == "revoked"
    elsewhere = run("fedge-coordinator", "restore", backup, "--state-dir", tmp_path / "new-machine").stdout
    assert "Revoke again" in elsewhere and "stolen" in elsewhere
