"""Certificates look after themselves."""

import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from fedge.link import enrol
from fedge.link.identity import Identity
from fedge_coordinator import installation
from support.commands import eventually, run
from support.fleet import Fleet
from support.relay import Relay
from support.scripted import ScriptedAgent

FAKETIME = next(Path("/usr/lib").glob("*/faketime/libfaketimeMT.so.1"), None)


def identity_of(fleet, name):
    return Identity.load(fleet.folder / name / "identity.toml")


@pytest.mark.parametrize("lifetime", [8, 60])
@pytest.mark.slow
def test_a_job_of_several_lifetimes_needs_no_restart_and_loses_no_work(tmp_path, lifetime):
    with Fleet(tmp_path, certificate_lifetime=lifetime) as fleet:
        fleet.start("coordinator")
        fleet.add_agents("a", "b")
        first = identity_of(fleet, "a")
        fleet.site("a", sleep=lifetime / 8)
        job = fleet.submit(rounds=18, agents={"min": 1})
        rounds = fleet.json("job", "watch", job)["rounds"]
        assert [each["agents"] for each in rounds] == [["a", "b"]] * 18 and fleet.log("a").count("training round") == 18
        assert np.all(fleet.weights(job)["weight"] == 18)
        assert identity_of(fleet, "a").subject.generation >= 2 and identity_of(fleet, "a").key != first.key


@pytest.mark.slow
def test_a_device_that_slept_past_expiry_returns_within_the_window_unless_revoked(tmp_path):
    with Fleet(tmp_path, certificate_lifetime=5) as fleet:
        fleet.start("coordinator")
        for name in ("sleeper", "revoked", "too-late"):
            fleet.enrol(name, {})
        fleet.fedge("agent", "revoke", "revoked")
        time.sleep(6)
        fleet.start("sleeper"), fleet.start("revoked")
        fleet.wait_until_online("sleeper")
        eventually(lambda: "has been revoked" in fleet.log("revoked"))
        fleet.configure("coordinator", renewal_window=1)
        time.sleep(1)
        fleet.start("too-late")
        eventually(lambda: "expired over 1 s ago" in fleet.log("too-late"))


@pytest.mark.slow
def test_the_root_rotates_while_a_device_is_away(fleet):
    fleet.add_agents("present")
    fleet.enrol("away", {})
    rotate, old_root = (
        ("fedge-coordinator", "rotate-ca", "--state-dir", fleet.folder / "coordinator"),
        identity_of(fleet, "away").roots,
    )
    run(*rotate)
    eventually(lambda: identity_of(fleet, "present").roots != old_root)
    assert "admin, away" in run(*rotate, "--finish", status=1).stderr
    fleet.start("away")
    eventually(lambda: identity_of(fleet, "away").roots != old_root)
    fleet.fedge("renew")
    run(*rotate, "--finish")
    fleet.restart("coordinator")
    eventually(lambda: all(old_root not in identity_of(fleet, name).roots for name in ("present", "away")))
    eventually(lambda: [agent["state"] for agent in fleet.json("agent", "list")] == ["online", "online"])


def test_a_lost_admin_is_recovered_on_the_coordinators_machine(fleet):
    fleet.profile.unlink()
    run("fedge-coordinator", "recover-admin", "--state-dir", fleet.folder / "coordinator")
    assert fleet.json("audit")[-1]["action"] == "recover admin"


@pytest.mark.skipif(not FAKETIME, reason="needs libfaketime")
def test_a_wrong_clock_is_named_and_heals(fleet, tmp_path):
    offsets = {"second": 1, "minutes": 600, "epoch": 86400 - int(time.time())}
    for name, offset in offsets.items():
        (tmp_path / f"{name}.clock").write_text(f"{offset:+}")
        faked = {"LD_PRELOAD": str(FAKETIME), "FAKETIME_TIMESTAMP_FILE": str(tmp_path / f"{name}.clock")}
        fleet.enrol(name, {})
        fleet.start(name, environment={**faked, "FAKETIME_CACHE_DURATION": "1", "FAKETIME_DONT_FAKE_MONOTONIC": "1"})
    fleet.wait_until_online("second", "minutes")
    eventually(lambda: "clock fault: this device is 10 min ahead" in fleet.log("minutes"))
    eventually(lambda: "clock fault: this machine says 1970" in fleet.log("epoch"))
    assert "clock" not in fleet.log("second")
    (tmp_path / "epoch.clock").write_text("+0")
    fleet.wait_until_online("epoch")


@pytest.mark.slow
def test_a_secure_job_goes_on_through_a_rotation_while_one_device_cannot_renew(fleet):
    fleet.add_agents(*"abc")
    job = fleet.submit(rounds=100_000, privacy={"secure_aggregation": True})

    def go_on():
        reached = fleet.until(job, lambda view: view["round"])["round"]
        fleet.until(job, lambda view: view["round"] > reached + 3)

    go_on()
    with Identity.locked(fleet.folder / "c" / "identity.toml"):
        installation.start_rotation(fleet.folder / "coordinator")
        eventually(lambda: all("renewed the certificate" in fleet.log(name) for name in "ab"))
        go_on()
    eventually(lambda: "renewed the certificate" in fleet.log("c"))
    fleet.client.renew()
    installation.finish_rotation(fleet.folder / "coordinator", force=False)
    eventually(lambda: all(identity_of(fleet, name).roots.count("BEGIN") == 1 for name in "abc"))
    go_on()
    rounds = fleet.json("job", "abort", job)["round"]
    assert np.allclose(fleet.weights(job)["bias"], rounds) and "not signed by" not in fleet.log("c")


def test_an_agent_of_the_release_sits_out_secure_jobs_until_it_has_the_new_root(fleet):
    fleet.enrol("old", {})
    installation.start_rotation(fleet.folder / "coordinator")
    agent = ScriptedAgent(fleet, "old")
    job = fleet.submit(privacy={"secure_aggregation": True})
    fleet.until_reason(job, "until it has renewed")
    enrol.renew(agent.identity, fleet.folder / "old" / "identity.toml")
    with closing(ScriptedAgent(fleet, "old")):
        fleet.until_reason(job, "1 ready")


@pytest.mark.slow
def test_transfers_outlast_their_agents_renewals(tmp_path):
    with Fleet(tmp_path, certificate_lifetime=8) as fleet, Relay(fleet.port) as relay:
        fleet.start("coordinator")
        fleet.add_agents("a", coordinator=[relay.address])
        relay.bytes_per_second = 200_000
        job = fleet.submit(rounds=1, params={"size": 500_000}, agents={"min": 1})
        (record,) = fleet.finish(job, seconds=200)["rounds"]
        assert record["agents"] == ["a"] and not record["rejected"] and not fleet.agents()["a"]["clash"]
        assert identity_of(fleet, "a").subject.generation >= 3
