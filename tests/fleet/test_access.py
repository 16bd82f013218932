"""Identity and role come from the certificate alone."""

import time
from dataclasses import replace

import grpc
import numpy as np
import pytest
from google.protobuf.message_factory import GetMessageClass
from grpc import StatusCode

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.link import enrol, keys
from fedge.link.identity import Identity
from fedge.link.token import decode_token
from fedge.v1 import admin_pb2, fleet_pb2, rollout_pb2
from fedge.v1 import fleet_pb2 as pb
from fedge.v1.enrolment_pb2 import JoinRequest
from fedge.v1.enrolment_pb2_grpc import EnrolmentServiceStub
from fedge_coordinator.trust.authority import Authority
from support.commands import eventually
from support.scripted import ScriptedAgent, open_channel, refusal, update

VIEWER = {"ListJobs", "ShowJob", "WatchJob", "ReadLogs", "ListModels", "ShowModel", "ListAgents"}
OPERATOR = VIEWER | {"SubmitJob", "PauseJob", "ResumeJob", "AbortJob", "ExportModel", "PromoteModel", "RollBackModel"}
OPERATOR |= {"DeleteJobs", "DeleteModel"}
ADMIN = OPERATOR | {"ListPeople", "RevokeMember", "CreateToken", "ListTokens", "RevokeToken", "ReadAudit"}
ADMIN |= {"DeleteAgent"}
AGENT = {"Connect", "Download", "Upload", "Ping", "Sync", "Fetch"}
ALLOWED = {"agent": AGENT, "viewer": VIEWER, "operator": OPERATOR, "admin": ADMIN}


def new_token(fleet, role="agent", uses=1, ttl=60):
    return fleet.client.call("CreateToken", role=role, uses=uses, ttl_seconds=ttl)


def member(fleet, name, role="agent", token=None):
    return enrol.join(token or new_token(fleet, role)["token"], name, fleet.folder / name, as_agent=role == "agent")


def status_of_every_call(channel):
    statuses = {}
    for module in (admin_pb2, fleet_pb2, rollout_pb2):
        (service,) = module.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            empty = GetMessageClass(method.input_type)().SerializeToString()
            call = channel.stream_stream(f"/{service.full_name}/{method.name}")(iter([empty]), timeout=20)
            try:
                list(call)
            except grpc.RpcError:
                assert call.code() != StatusCode.INTERNAL, call.details()
            statuses[method.name] = call.code()
    return statuses


def test_every_call_against_every_role(fleet):
    for role, allowed in ALLOWED.items():
        identity = member(fleet, f"some-{role}", role)
        with open_channel(identity) as channel:
            statuses = status_of_every_call(channel)
            assert {name for name, code in statuses.items() if code != StatusCode.PERMISSION_DENIED} == allowed
            fleet.client.call("RevokeMember", name=f"some-{role}", is_agent=role == "agent")
            assert set(status_of_every_call(channel).values()) == {StatusCode.PERMISSION_DENIED}
    without_certificate = grpc.ssl_channel_credentials(identity.roots.encode())
    for port, code in ((fleet.port, StatusCode.UNAVAILABLE), (fleet.port + 1, StatusCode.UNIMPLEMENTED)):
        with grpc.secure_channel(f"127.0.0.1:{port}", without_certificate) as channel:
            assert set(status_of_every_call(channel).values()) == {code}
    key = keys.load_key(identity.key).public_key()
    foreign = replace(identity, certificate=Authority.create().certify_member("x", "admin", "00", 0, key, 60))
    with open_channel(foreign) as channel:
        assert set(status_of_every_call(channel).values()) == {StatusCode.UNAVAILABLE}
    with pytest.raises(FedgeError, match="not of this fleet"):
        enrol.renew(foreign, fleet.folder / "foreign")


def test_the_rules_of_tokens(fleet):
    batch = new_token(fleet, uses=2)["token"]
    member(fleet, "one", token=batch)
    with pytest.raises(FedgeError, match="'one' is taken"):
        member(fleet, "one", token=batch)
    with pytest.raises(FedgeError, match="use it with `fedge-agent join`"):
        member(fleet, "alice", "admin", token=batch)
    fleet.fedge("agent", "revoke", "one")
    with pytest.raises(FedgeError, match="needs a newer token"):
        member(fleet, "one", token=batch)
    member(fleet, "two", token=batch)
    member(fleet, "one")
    withdrawn, brief = new_token(fleet), new_token(fleet, ttl=0.01)
    time.sleep(0.02)
    assert [token["id"] for token in fleet.json("token", "list")] == [withdrawn["id"]]
    fleet.fedge("token", "revoke", withdrawn["id"])
    for token, words in ((batch, "already been used"), (withdrawn["token"], "revoked"), (brief["token"], "expired")):
        with pytest.raises(FedgeError, match=words):
            member(fleet, "three", token=token)
    stored = b"".join(path.read_bytes() for path in (fleet.folder / "coordinator").glob("fedge.db*"))
    assert b"token revoke" in stored and decode_token(batch)[2] not in stored
    assert ("admin", "revoke", "one") in {(each["who"], each["action"], each["target"]) for each in fleet.json("audit")}


def test_people_log_in_and_are_revoked(fleet, tmp_path):
    profile = ("--profile", tmp_path / "config" / "alice.toml")
    fleet.fedge("login", new_token(fleet, "viewer")["token"], "--name", "alice", *profile)
    assert fleet.json("job", "list", *profile) == []
    assert "takes the role admin" in fleet.fedge("token", "create", *profile, status=1).stderr
    fleet.fedge("person", "revoke", "alice")
    assert {each["name"]: each["state"] for each in fleet.json("person", "list")} == {
        "admin": "active",
        "alice": "revoked",
    }
    assert "revoked" in fleet.fedge(*profile, "job", "list", status=1).stderr


def test_a_lost_reply_locks_nobody_out(fleet, monkeypatch):
    def lose_the_reply(*_):
        raise ConnectionError

    token, path = new_token(fleet)["token"], fleet.folder / "pi"
    with monkeypatch.context() as patched, pytest.raises(ConnectionError):
        patched.setattr(Identity, "save", lose_the_reply)
        member(fleet, "pi", token=token)
    first = member(fleet, "pi", token=token)
    enrol.renew(first, fleet.folder / "lost")
    second = enrol.renew(first, path)
    assert second.key != first.key and second.subject.id == first.subject.id
    enrol.renew(second, path)
    with pytest.raises(FedgeError, match="another copy"):
        enrol.renew(first, path)
    with pytest.raises(FedgeError, match="not of this fleet"):
        enrol.renew(replace(second, key=keys.new_key()), path)


def test_enrolment_is_rate_limited(fleet):
    roots = grpc.ssl_channel_credentials(fleet.client.identity.roots.encode())
    request = JoinRequest(secret=b"guess", name="x", signing_request=keys.signing_request(keys.new_key()))
    with grpc.secure_channel(f"127.0.0.1:{fleet.port + 1}", roots) as channel:
        codes = [refusal(lambda: EnrolmentServiceStub(channel).Join(request)) for _ in range(100)]
    assert codes[0] == StatusCode.PERMISSION_DENIED and codes.count(StatusCode.RESOURCE_EXHAUSTED) > 30
    assert member(fleet, "patient").subject.name == "patient"


def test_only_whole_valid_assigned_updates_count_and_each_once(fleet):
    good, twice, nan, cut, huge, revoked = cohort = [ScriptedAgent(fleet, name) for name in "abcdef"]
    outsider = ScriptedAgent(fleet, "outsider", dataset="other")
    job = fleet.submit(rounds=1, params={"size": 1}, agents={"patience": 60})
    for agent in cohort:
        agent.describe()
    assignment, *_ = [agent.receive() for agent in cohort]

    def download(agent, digest):
        return list(agent.stub.Download(iter([pb.Want(assignment=assignment.id, digest=digest, length=8)])))

    assert len(download(good, assignment.inputs["model"].digest)[0].data) == 8
    assert refusal(lambda: download(outsider, assignment.inputs["model"].digest)) == StatusCode.NOT_FOUND
    assert refusal(lambda: download(good, Blob.of(b"other").digest)) == StatusCode.NOT_FOUND
    outsider.answer(assignment, update([[100]], [100]), 1)
    nan.answer(assignment, update([[np.nan]], [100]), 1)
    cut.answer(assignment, update([[100]], [100])[:-2], 1)
    announced = pb.Result(assignment=assignment.id, samples=1, payload=pb.Blob(digest="0" * 64, size=2**40))
    assert refusal(lambda: list(huge.stub.Upload(iter([pb.UploadPiece(result=announced)])))) == StatusCode.NOT_FOUND
    assert not list((fleet.folder / "coordinator" / "spool").glob("*/*-e-*"))
    revoked.answer(assignment, update([[100]], [100]), 1)
    for _ in range(2):
        twice.answer(assignment, update([[1]], [3]), 1)
    fleet.until_reason(job, "2 of 3 updates in")
    fleet.fedge("agent", "revoke", "f")
    assert refusal(lambda: next(revoked.stream)) == StatusCode.PERMISSION_DENIED
    good.answer(assignment, update([[3]], [5]), 1)
    for agent in cohort[:-1]:
        agent.answer(agent.receive())

    (record,) = fleet.finish(job)["rounds"]
    assert {name: tensor.item() for name, tensor in fleet.weights(job).items()} == {"weight": 2, "bias": 4}
    reasons = {each["agent"]: each["reason"] for each in record["rejected"]}
    assert record["agents"] == ["a", "b"] and "this exchange allows" in reasons.pop("e")
    assert reasons == {"c": "weight holds NaN", "d": "weight is cut short", "f": "revoked"}


def test_revoking_during_evaluation_still_drops_the_update(fleet):
    honest, rogue = ScriptedAgent(fleet, "honest"), ScriptedAgent(fleet, "rogue")
    job = fleet.submit(rounds=1, params={"size": 1}, agents={"min": 1, "patience": 60})
    honest.describe(), rogue.describe()
    training = honest.receive()
    honest.answer(training, update([[1]], [1]), 1)
    rogue.answer(rogue.receive(), update([[9]], [9]), 1)
    assert honest.receive().kind == "evaluate"
    fleet.fedge("agent", "revoke", "rogue")
    assert honest.receive().id == training.id
    honest.answer(training, update([[1]], [1]), 1)
    honest.answer(honest.receive())
    assert fleet.finish(job)["rounds"][0]["agents"] == ["honest"] and fleet.weights(job)["bias"] == 1
    assert eventually(lambda: fleet.agents()["rogue"]["state"] == "revoked")
