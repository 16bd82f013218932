"""Rollouts on a fleet where things go wrong. Each test has a model of its own."""

import random
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import psutil
import pytest
from grpc import StatusCode

import fedge
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.link.identity import Identity
from fedge.v1.fleet_pb2 import Want
from fedge.v1.rollout_pb2 import Holdings
from fedge.v1.rollout_pb2_grpc import RolloutServiceStub
from support.commands import eventually, run
from support.disks import fill, small_disk
from support.fleet import Fleet
from support.relay import Relay
from support.rollouts import (
    ROUNDS,
    add_devices,
    grow_trees,
    held_out,
    promote,
    served_round,
    show,
    until_decided,
    until_device,
    until_running,
)
from support.scripted import open_channel, refusal

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    """The devices a and b, each with its name as a label. a's link runs through `fleet.relay`."""
    with Fleet(tmp_path_factory.mktemp("fleet")) as fleet, Relay(fleet.port) as fleet.relay:
        fleet.start("coordinator")
        add_devices(fleet, "a", labels={"is": "a"}, coordinator=fleet.relay.address)
        add_devices(fleet, "b", labels={"is": "b"})
        grow_trees(fleet)
        yield fleet


ONLY_A, ONLY_B, BOTH = ({"select": {"is": names}} for names in ("a", "b", ["a", "b"]))


def test_unreadable_data_does_not_keep_a_model_away(fleet):
    (folder := fleet.data("torn")).mkdir()
    (folder / "test.csv").write_text("other,columns\n1,2\n")
    fleet.enrol("torn", {"data": folder}, labels={"is": "torn"})
    fleet.start("torn")
    promote(fleet, "unscored", select={"is": "torn"})
    assert "its test data cannot be read" in until_device(fleet, "unscored", "torn", state="running")["reason"]
    fleet.stop("torn")


def test_a_cut_download_goes_on_from_where_it_was(fleet):
    relay = fleet.relay
    # A new connection starts with small chunks, as one on a slow link would have.
    fleet.restart("a")
    eventually(lambda: fleet.log("a").count("connected to") == 2)
    before, connections = relay.moved["down"], relay.connections
    relay.bytes_per_second, relay.limit = 50_000, {"down": before + 150_000}
    promote(fleet, "cut", **ONLY_A)
    until_running(fleet, "cut", 1, "a")
    relay.bytes_per_second, size = None, show(fleet, "cut")["versions"][0]["bytes"]
    assert relay.connections > connections and 200_000 < size < relay.moved["down"] - before < size + 90_000
    assert list(show(fleet, "cut")["devices"]) == ["a"] and not (fleet.folder / "b/models/cut").exists()


def test_a_corrupted_file_never_becomes_current(fleet):
    promote(fleet, "rot", 2, **ONLY_B)
    until_running(fleet, "rot", 1, "b")
    fleet.stop("b")
    promote(fleet, "rot", **ONLY_B)
    whole = (stored := fleet.folder / "coordinator/blobs/model-rot/2-model").read_bytes()
    stored.write_bytes(whole[:70_000] + bytes([whole[70_000] ^ 1]) + whole[70_001:])
    fleet.start("b")
    assert "cannot send its files" in until_device(fleet, "rot", "b", state="waiting")["reason"]
    assert "damaged on the coordinator" in show(fleet, "rot")["versions"][1]["reason"]
    assert served_round(fleet, "b", "rot") == 2
    stored.write_bytes(whole)
    fleet.configure("b")
    until_running(fleet, "rot", 2, "b")

    # The same on the device's own disk.
    fleet.stop("b")
    (current := fleet.folder / "b/models/rot/current.onnx").write_bytes(whole[:-1])
    fleet.start("b")
    eventually(lambda: current.read_bytes() == whole)


def test_a_model_that_gives_other_outputs_here_is_turned_back(fleet, tmp_path):
    # On this device's onnxruntime, every output is a little too large.
    (tmp_path / "sitecustomize.py").write_text(
        "import sys\n"
        "if 'fedge.worker.main' in sys.orig_argv:\n"
        "    import importlib.machinery as m\n"
        "    load = m.SourceFileLoader.exec_module\n"
        "    def patched(loader, module):\n"
        "        load(loader, module)\n"
        "        if module.__name__ == 'onnxruntime':\n"
        "            run = module.InferenceSession.run\n"
        "            module.InferenceSession.run = lambda *given: [1.1 * each for each in run(*given)]\n"
        "    m.SourceFileLoader.exec_module = patched\n"
    )
    fleet.enrol("odd", {}, labels={"is": "odd"})
    paths = [str(tmp_path), psutil.Process().environ().get("PYTHONPATH", "")]
    fleet.start("odd", environment={"PYTHONPATH": ":".join(filter(None, paths))})
    promote(fleet, "odd", canary=0.1, select={"is": "odd"})
    assert "it failed on odd (here it does not give its reference outputs" in until_decided(fleet, "odd")["reason"]
    eventually(lambda: [path.name for path in (fleet.folder / "odd/models/odd").rglob("*")] == [".incoming"])
    fleet.stop("odd")


def test_kills_at_any_point_leave_a_working_model(fleet):
    promote(fleet, "killed", 1, **ONLY_B)
    until_running(fleet, "killed", 1, "b")
    chance, features, served = random.Random(0), held_out("b")[0], [1]
    for which in range(2, 7):
        fleet.wait_until_online("b")
        promote(fleet, "killed", which, **ONLY_B)
        time.sleep(chance.uniform(0, 1.2))
        fleet.kill("b")
        predictor = fedge.Predictor("killed", state_dir=fleet.folder / "b")
        assert predictor.predict(features).shape == (300, 2)
        served.append(int(predictor.metadata["fedge.round"]))
        eventually(lambda: fleet.agents()["b"]["state"] == "offline")
        fleet.start("b")
    assert served == sorted(served)
    # One death of the worker is not held against the model.
    until_running(fleet, "killed", 6, "b")
    promote(fleet, "killed", 7, canary=1, **ONLY_B)
    eventually(lambda: fleet.workers("b"))[0].kill()
    assert until_decided(fleet, "killed")["state"] == "live"
    until_running(fleet, "killed", 7, "b")
    eventually(lambda: len(list((fleet.folder / "b/models/killed").glob("v*"))) == 2)
    assert [version["state"] for version in show(fleet, "killed")["versions"]][:3] == ["retired"] * 2 + ["superseded"]
    assert "cannot return to version 2" in fleet.fedge("model", "rollback", "killed", "--to", 2, status=2).stderr
    assert not fleet.processes["b"].poll() and psutil.Process(fleet.processes["b"].pid).memory_info().rss < 65 * 2**20


def test_a_device_that_missed_the_version_to_return_to(fleet):
    promote(fleet, "missed", 1, **ONLY_B)
    until_running(fleet, "missed", 1, "b")
    fleet.stop("b")
    promote(fleet, "missed", 2, **ONLY_B), promote(fleet, "missed", 3, **ONLY_B)
    until_device(fleet, "missed", "b", state="offline", version=1, wanted=3)
    fleet.start("b")
    until_running(fleet, "missed", 3, "b")
    fleet.configure("b", daily_bytes=0)
    eventually(lambda: fleet.agents()["b"]["sits_out"])
    fleet.client.call("RollBackModel", name="missed")
    # It leaves the bad version at once, although it may not fetch the one that it should run.
    assert "byte budget" in until_device(fleet, "missed", "b", state="waiting", version=1, wanted=2)["reason"]
    assert served_round(fleet, "b", "missed") == 1
    fleet.configure("b", daily_bytes=None)
    until_running(fleet, "missed", 2, "b")


def test_a_model_over_the_byte_budget_comes_in_parts(fleet):
    fleet.enrol("metered", {}, labels={"is": "metered"}, daily_bytes=100_000, models="budget*")
    fleet.start("metered")
    for name in ("budget", "unwanted"):
        promote(fleet, name, select={"is": "metered"})
    until_device(fleet, "unwanted", "metered", state="skipped")
    until_device(fleet, "budget", "metered", state="waiting")
    assert (
        "model budget, version 1: waiting"
        in run("fedge-agent", "status", "--state-dir", fleet.folder / "metered").stdout
    )
    fleet.stop("metered")
    usage = fleet.folder / "metered/usage"
    assert int(usage.read_text().split()[1]) == 100_000
    size = show(fleet, "budget")["versions"][0]["bytes"]
    usage.write_text("2020-01-01 100000")
    fleet.configure("metered", daily_bytes=size - 50_000)
    fleet.start("metered")
    until_running(fleet, "budget", 1, "metered")
    fleet.stop("metered")


def test_a_full_disk_is_waited_out(fleet):
    with small_disk(fleet.folder / "small", "4m"):
        fleet.enrol("small", {}, labels={"is": "small"})
        fleet.start("small")
        promote(fleet, "roomy", 1, select={"is": "small"})
        until_running(fleet, "roomy", 1, "small")
        fill(ballast := fleet.folder / "small/ballast")
        promote(fleet, "roomy", select={"is": "small"})
        assert "disk" in until_device(fleet, "roomy", "small", state="waiting", version=1)["reason"]
        ballast.unlink()
        until_running(fleet, "roomy", 2, "small")
        fleet.stop("small")


def test_a_canary_outlives_a_restart_and_admits_no_second_promotion(fleet):
    promote(fleet, "steady", 4, **BOTH)
    until_running(fleet, "steady", 1, "a", "b")
    for name in "ab":
        fleet.configure(name, daily_bytes=0)
    eventually(lambda: all(fleet.agents()[name]["sits_out"] for name in "ab"))

    def try_round(which):
        try:
            return promote(fleet, "steady", which, canary=0.1, **BOTH), which
        except FedgeError as error:
            return str(error), which

    with ThreadPoolExecutor() as pool:
        (number, winner), (refused, _) = sorted(pool.map(try_round, (9, 10)), key=lambda pair: str(pair[0]))
    assert number == 2 and "canaries are still trying version 2" in refused and try_round(winner)[0] == 2
    eventually(lambda: show(fleet, "steady")["versions"][1]["reason"].count("byte budget") == 2)
    with ThreadPoolExecutor() as pool:
        again = ("--name", "steady", "--round", winner, "--canary", "10%", "--select", "is=a", "--select", "is=b")
        watching = pool.submit(fleet.fedge, "model", "promote", "trees", *again, "--wait")
        time.sleep(3)
        fleet.restart("coordinator")
        for name in "ab":
            fleet.configure(name, daily_bytes=None)
        assert "version 2 is live: on" in watching.result().stdout
    assert [served_round(fleet, name, "steady") for name in "ab"] == [winner] * 2


def test_an_agent_reaches_only_its_own_lineup_and_only_until_it_is_revoked(fleet):
    promote(fleet, "theirs", select={"is": "north"})
    digest, north = show(fleet, "theirs")["versions"][0]["hash"], Holdings(labels={"is": "north"})
    fleet.enrol("visitor", {})
    with open_channel(Identity.load(fleet.folder / "visitor/identity.toml")) as channel:
        stub = RolloutServiceStub(channel)
        (order,) = stub.Sync(north).orders

        def fetch(digest, offset=0):
            want = Want(assignment=order.run.id, digest=digest, offset=offset, length=order.run.files["model"].size)
            return Blob.of(next(stub.Fetch(iter([want]))).data).digest

        assert fetch(digest) == digest
        assert refusal(lambda: fetch(digest, 1)) == StatusCode.INVALID_ARGUMENT
        assert refusal(lambda: fetch("0" * 64)) == StatusCode.NOT_FOUND
        assert not stub.Sync(Holdings()).orders and refusal(lambda: fetch(digest)) == StatusCode.NOT_FOUND
        stub.Sync(north)
        assert list(show(fleet, "theirs")["devices"]) == ["visitor"]
        fleet.client.call("RevokeMember", name="visitor", is_agent=True)
        with pytest.raises(grpc.RpcError, match="revoked"):
            fetch(digest)
    assert not show(fleet, "theirs")["devices"]


def test_a_restored_registry_takes_the_devices_back_with_it(fleet, tmp_path):
    state_dir = ("--state-dir", fleet.folder / "coordinator")
    promote(fleet, "saved", **ONLY_A)
    until_running(fleet, "saved", 1, "a")
    run("fedge-coordinator", "backup", tmp_path / "backup.tar", *state_dir)
    for version, which in ((2, 2), (3, 3)):
        promote(fleet, "saved", which, **ONLY_A)
        until_running(fleet, "saved", version, "a")
    fleet.stop("coordinator")
    run("fedge-coordinator", "restore", tmp_path / "backup.tar", *state_dir)
    fleet.start("coordinator")
    eventually(lambda: served_round(fleet, "a", "saved") == ROUNDS)
    # The number 2 is given out again, for another model.
    assert (
        fleet.json("model", "promote", "trees", "--name", "saved", "--round", 5, "--select", "is=a", "--wait")[
            "version"
        ]
        == 2
    )
    assert served_round(fleet, "a", "saved") == 5
