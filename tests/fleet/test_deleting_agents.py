"""A deleted agent is gone for good, and its device frees its disk."""

import json
import sqlite3
import time
from contextlib import closing

import pytest

from fedge.errors import FedgeError
from fedge.link import enrol
from fedge.link.identity import Identity
from fedge.link.refusals import refusal_in
from support.commands import eventually, run
from support.fleet import Fleet
from support.scripted import ScriptedAgent, refusal


def rows(fleet, query):
    with closing(sqlite3.connect(fleet.folder / "coordinator" / "fedge.db")) as database:
        return database.execute(query).fetchall()


def held_by(fleet, name):
    return {part for part in ("work", "kept", "models") if any((fleet.folder / name / part).glob("*/*"))}


def test_deleting_asks_first_readmits_nobody_and_frees_the_name(fleet):
    def token():
        return fleet.client.call("CreateToken", role="agent", uses=5, ttl_seconds=600)["token"]

    first = ScriptedAgent(fleet, "pi").identity
    fleet.client.call("RevokeMember", name="pi", is_agent=True)
    early, path = token(), fleet.folder / "pi" / "identity.toml"
    second = enrol.join(early, "pi", path, as_agent=True)
    online = ScriptedAgent(fleet, "pi", dataset="secret-dataset")
    assert "private tensors" in fleet.fedge("agent", "delete", "pi", input="n\n", status=1).stderr
    assert "no agent 'admin'" in fleet.fedge("agent", "delete", "admin", "--yes", status=2).stderr
    assert fleet.json("agent", "delete", "pi", input="y\n") == {"name": "pi", "state": "deleted"}
    refusal(lambda: next(online.stream))
    assert refusal_in(online.stream.trailing_metadata()) == "deleted"
    last = fleet.client.call("ReadAudit", limit=1)[0]
    assert (last["who"], last["action"], last["target"]) == ("admin", "agent delete", "pi")
    fleet.stop("coordinator"), fleet.start("coordinator")
    assert fleet.json("agent", "list") == [] and "secret-dataset" not in str(rows(fleet, "SELECT * FROM members"))
    for identity in (first, second):
        with pytest.raises(FedgeError) as refused:
            enrol.renew(identity, path)
        assert refused.value.code == "deleted"
    with pytest.raises(FedgeError, match="needs a newer token"):
        enrol.join(early, "pi", path, as_agent=True)
    vars(fleet).pop("client")
    enrol.join(token(), "pi", path, as_agent=True)
    with closing(ScriptedAgent(fleet, "pi")):
        assert fleet.agents()["pi"]["state"] == "online"


@pytest.mark.slow
def test_devices_free_their_disks_once_deleted_and_not_when_revoked(fleet):
    names = ("online", "away", "revoked")
    fleet.add_agents(*names)
    job = fleet.finish(fleet.submit(name="m", rounds=1, model={"private": ["bias"]}))["id"]
    fleet.fedge("model", "promote", fleet.finish(fleet.submit(name="plain", rounds=1))["id"])
    fleet.fedge("job", "resume", job, "--rounds", "100000")
    eventually(lambda: all(held_by(fleet, name) == {"work", "kept", "models"} for name in names))
    fleet.fedge("job", "pause", job)
    eventually(lambda: len(rows(fleet, "SELECT * FROM holdings")) == 3)
    fleet.stop("away")
    fleet.fedge("agent", "revoke", "revoked")
    for name in names[:2]:
        fleet.fedge("agent", "delete", name, "--yes")
    assert len(rows(fleet, "SELECT * FROM holdings")) == 1 and list(fleet.agents()) == ["revoked"]
    fleet.start("away")
    for name in names[:2]:
        eventually(lambda name=name: "have been removed" in fleet.log(name), 30)
        assert not held_by(fleet, name) and not fleet.workers(name)
        assert (fleet.folder / name / "agent.toml").exists() and (fleet.data(name) / "site.json").exists()
    status = json.loads(run("fedge-agent", "status", "--json", "--state-dir", fleet.folder / "online").stdout)
    assert "has been deleted" in status["doing"] and not status["models"]
    assert held_by(fleet, "revoked") == {"work", "kept", "models"}


@pytest.mark.slow
def test_a_device_whose_certificate_has_expired_learns_it_from_its_renewal(tmp_path):
    with Fleet(tmp_path, certificate_lifetime=5) as fleet:
        fleet.start("coordinator")
        fleet.enrol("pi", {})
        fleet.fedge("agent", "delete", "pi", "--yes")
        expires = Identity.load(tmp_path / "pi" / "identity.toml").subject.expires
        eventually(lambda: time.time() > expires + 1)
        fleet.start("pi")
        eventually(lambda: "have been removed" in fleet.log("pi"))
