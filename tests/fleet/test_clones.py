"""Two devices with one identity are named, and only one of them counts."""

import json
import shutil

import numpy as np
import pytest
from grpc import StatusCode

from fedge.link import enrol
from fedge.link.identity import Identity
from fedge.v1 import fleet_pb2 as pb
from fedge.v1 import rollout_pb2
from fedge.v1.fleet_pb2_grpc import FleetServiceStub
from fedge.v1.rollout_pb2_grpc import RolloutServiceStub
from support.commands import eventually, run
from support.relay import Relay
from support.scripted import ScriptedAgent, open_channel, refusal


def clone(fleet, name, copy):
    shutil.copytree(fleet.folder / name, fleet.folder / copy, ignore=shutil.ignore_patterns("*.sock", "work"))
    fleet.configure(copy, datasets={"data": str(fleet.site(copy, step=1000))})


def generation(fleet, name):
    return Identity.load(fleet.folder / name / "identity.toml").subject.generation


def clashes_in_audit(fleet):
    return [each["target"] for each in fleet.client.call("ReadAudit", limit=99) if each["action"] == "identity clash"]


@pytest.mark.slow
def test_a_clone_that_starts_in_mid_job_never_counts(fleet):
    fleet.add_agents("a", "b")
    fleet.site("a", sleep=0.1)
    job = fleet.submit(rounds=100_000, params={"size": 300_000})
    fleet.until(job, lambda view: view["round"] > 1)
    clone(fleet, "b", "copy")
    fleet.start("copy")
    eventually(lambda: "fedge-agent join TOKEN --replace" in fleet.log("copy") and generation(fleet, "b") == 1)
    assert "two devices" in fleet.fedge("agent", "list").stdout and "two devices" in fleet.log("coordinator")
    assert "another copy" in fleet.fedge("agent", "show", "b").stdout and not fleet.agents()["a"]["clash"]
    assert eventually(lambda: clashes_in_audit(fleet)) == ["b"]
    forked = run("fedge-agent", "renew", "--json", "--state-dir", fleet.folder / "copy", status=1)
    assert json.loads(forked.stdout)["code"] == "superseded"

    # It does not take over even when it is the first to reach a coordinator that has forgotten the clash.
    fleet.kill("b"), fleet.kill("copy"), fleet.restart("coordinator")
    fleet.start("copy")
    eventually(lambda: "two devices" in fleet.json("agent", "show", "b")["clash"])
    assert fleet.agents()["b"]["state"] == "offline"
    fleet.start("b")
    reached = fleet.show(job)["round"]
    fleet.until(job, lambda view: view["round"] > reached + 1)
    rounds = fleet.json("job", "abort", job)["rounds"]
    assert all(each["agents"] == ["a", "b"] for each in rounds) and np.all(fleet.weights(job)["bias"] == len(rounds))
    fleet.fedge("agent", "revoke", "b")
    assert not fleet.agents()["b"]["clash"]


def test_a_restart_over_a_dead_link_is_let_in_and_is_no_clash(fleet):
    with Relay(fleet.port) as relay:
        fleet.add_agents("a", coordinator=[relay.address])
        for starts in range(2, 5):
            relay.black_hole()
            fleet.restart("a")
            eventually(lambda starts=starts: fleet.log("a").count("connected to") == starts)
    assert "WARNING" not in fleet.log("coordinator") and not fleet.agents()["a"]["clash"]
    assert generation(fleet, "a") == 0


def test_agents_of_the_release_that_keep_taking_over_are_a_clash(fleet):
    *earlier, keeper = [ScriptedAgent(fleet, "pi") for _ in range(5)]
    assert all(each.welcome.roots_digest for each in earlier) and not keeper.welcome.roots_digest
    assert refusal(lambda: ScriptedAgent(fleet, "pi")) == StatusCode.PERMISSION_DENIED
    assert fleet.agents()["pi"]["clash"] and eventually(lambda: clashes_in_audit(fleet)) == ["pi"]
    enrol.renew(keeper.identity, fleet.folder / "pi" / "identity.toml")
    assert ScriptedAgent(fleet, "pi").welcome.roots_digest
    with open_channel(keeper.identity) as channel:
        assert refusal(lambda: FleetServiceStub(channel).Ping(pb.PingRequest())) == StatusCode.PERMISSION_DENIED


def test_only_the_connection_with_the_stream_may_transfer(fleet):
    agent = ScriptedAgent(fleet, "pi")
    fleet.submit(agents={"min": 1})
    assignment = agent.receive()
    want = pb.Want(assignment=assignment.id, digest=assignment.bundle.digest, length=8)
    piece = pb.UploadPiece(result=pb.Result(assignment=assignment.id, payload=pb.Blob(digest="0" * 64, size=1)))
    with open_channel(agent.identity) as channel:
        copy = FleetServiceStub(channel)
        assert refusal(lambda: list(copy.Download(iter([want])))) == StatusCode.ABORTED
        assert refusal(lambda: next(copy.Upload(iter([piece])))) == StatusCode.ABORTED
        assert refusal(lambda: RolloutServiceStub(channel).Sync(rollout_pb2.Holdings())) == StatusCode.ABORTED
        assert copy.Ping(pb.PingRequest()).time
    assert len(next(agent.stub.Download(iter([want]))).data) == 8


def test_a_daemon_follows_a_renewal_that_another_process_made(fleet):
    fleet.add_agents("a")
    run("fedge-agent", "renew", "--state-dir", fleet.folder / "a")
    with open_channel(Identity.load(fleet.folder / "a" / "identity.toml")) as channel:
        FleetServiceStub(channel).Ping(pb.PingRequest())
    eventually(lambda: fleet.log("a").count("connected to") == 2)
    assert not fleet.agents()["a"]["clash"]
