"""Links that are cut, black-holed, slow or proxied."""

import shutil
import subprocess
import time

import numpy as np
import pytest

from fedge_admin.loopback import free_port_pair
from support.commands import eventually, run
from support.relay import Relay

ALONE = {"agents": {"min": 1}, "rounds": 1}
MODEL_BYTES = 40_000_000


@pytest.fixture
def relay(fleet):
    """The agent `a` reaches the coordinator through it."""
    with Relay(fleet.port) as link:
        fleet.add_agents("a", coordinator=link.address)
        yield link


@pytest.mark.parametrize("rebooted", [None, "a", "coordinator"])
@pytest.mark.slow
def test_transfers_cut_at_ninety_percent_resume(fleet, relay, rebooted):
    def go_down():
        relay.is_down = True
        relay.cut()

    relay.limit, relay.on_limit = dict.fromkeys(("up", "down"), 0.9 * MODEL_BYTES), go_down
    job = fleet.submit(params={"size": MODEL_BYTES // 4}, agents={"min": 1}, rounds=1)
    for _ in ("down", "up"):
        eventually(lambda: relay.is_down)
        if rebooted:
            time.sleep(0.5)
            fleet.restart(rebooted)
        relay.is_down = False
    assert np.all(fleet.weights(fleet.finish(job)["id"])["weight"] == 1)
    # Down go the first model and the one to evaluate. What was in flight at a cut is sent again.
    assert relay.moved["up"] < 1.15 * MODEL_BYTES and relay.moved["down"] < 2.15 * MODEL_BYTES
    assert fleet.log("a").count("training round 1") == 1


def test_an_upload_whose_acknowledgement_is_lost_counts_once(fleet, relay):
    fleet.add_agents("b")
    fleet.site("b", step=3)
    (fleet.data("b") / "gate").touch()
    relay.limit = {"up": relay.moved["up"] + 1_200_000}
    job = fleet.submit(params={"size": 300_000}, rounds=1)
    fleet.until(job, lambda view: not relay.limit and relay.connections > 1 and "1 of 2 updates" in view["reason"])
    (fleet.data("b") / "gate").unlink()
    assert np.all(fleet.weights(fleet.finish(job)["id"])["weight"] == 2)


def test_a_wrong_name_gives_both_names_and_a_name_can_be_added(fleet):
    with Relay(fleet.port, host="127.0.0.2") as link:
        fleet.enrol("a", {}, coordinator=link.address)
        fleet.start("a")
        eventually(lambda: "names 127.0.0.1, not 127.0.0.2" in fleet.log("a"))
        assert "fedge-coordinator add-host 127.0.0.2" in fleet.log("a")
        run("fedge-coordinator", "add-host", "127.0.0.2", "--state-dir", fleet.folder / "coordinator")
        eventually(lambda: "connected to 127.0.0.2" in fleet.log("a"))


@pytest.mark.slow
def test_a_proxy_that_forgets_idle_flows(fleet, relay):
    relay.forget_idle_after = 5
    fleet.site("a", sleep=20)
    time.sleep(6)
    job = fleet.finish(fleet.submit(**ALONE))
    assert relay.connections > 1 and fleet.log("a").count("training round 1") == 1
    assert np.all(fleet.weights(job["id"])["weight"] == 1)


@pytest.mark.slow
def test_an_idle_link_stays_up_and_a_black_one_is_noticed(fleet, relay):
    time.sleep(65)
    assert relay.connections == 1 and fleet.log("coordinator").count("disconnected") == 0
    relay.black_hole()
    eventually(lambda: relay.connections > 1, seconds=30)
    fleet.finish(fleet.submit(**ALONE))


@pytest.mark.slow
def test_a_saturated_slow_link_is_neither_dropped_nor_taken_for_silence(fleet, relay):
    fleet.add_agents("b")
    relay.bytes_per_second = 16_000
    job = fleet.finish(fleet.submit(params={"size": 130_000}, **ALONE), seconds=200)
    assert job["rounds"][0]["agents"] == ["a", "b"] and job["rounds"][0]["rejected"] == [] and relay.connections == 1


@pytest.mark.skipif(not (shutil.which("tinyproxy") and shutil.which("haproxy")), reason="needs tinyproxy and haproxy")
@pytest.mark.slow
def test_joining_and_working_through_an_http_proxy_and_a_load_balancer(fleet, tmp_path):
    proxy, balancer = free_port_pair(), free_port_pair()
    (tmp_path / "proxy.conf").write_text(f"Port {proxy}\nListen 127.0.0.1\nBasicAuth pi secret\nLogLevel Connect\n")
    listeners = [f"listen l{n}\n bind 127.0.0.1:{balancer + n}\n server s 127.0.0.1:{fleet.port + n}\n" for n in (0, 1)]
    limits = "global\n maxconn 50\ndefaults\n timeout connect 5s\n timeout client 30s\n timeout server 30s\n"
    (tmp_path / "balancer.conf").write_text(limits + "".join(listeners))
    with (tmp_path / "proxy.log").open("w") as log:
        servers = [
            subprocess.Popen(["tinyproxy", "-d", "-c", tmp_path / "proxy.conf"], stdout=log),
            subprocess.Popen(["haproxy", "-db", "-f", tmp_path / "balancer.conf"]),
        ]
    try:
        token = fleet.json("token", "create")["token"]
        route = ("--coordinator", f"127.0.0.1:{balancer}", "--proxy", f"http://pi:secret@127.0.0.1:{proxy}")
        device = ("--state-dir", tmp_path / "a", "--name", "a", "--dataset", f"data={fleet.site('a')}")
        run("fedge-agent", "join", token, *route, *device)
        fleet.start("a")
        assert np.all(fleet.weights(fleet.finish(fleet.submit(params={"size": 300_000}, **ALONE))["id"])["weight"] == 1)
        assert "ok   tls" in run("fedge-agent", "doctor", *device[:2], status=None).stdout
    finally:
        for server in servers:
            server.terminate()
            server.wait()
    assert f"CONNECT 127.0.0.1:{balancer} " in (tmp_path / "proxy.log").read_text() and "secret" not in fleet.log("a")
