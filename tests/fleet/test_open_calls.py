"""Whoever is shut out is stopped in the middle of a call, and whoever merely renews is not."""

import asyncio
import inspect
import json
import queue
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import grpc
import pytest

from fedge.errors import FedgeError
from fedge.link import enrol
from fedge.link.identity import Identity
from fedge.link.refusals import error_of
from fedge.v1 import admin_pb2 as pb
from fedge.v1.admin_pb2_grpc import AdminServiceStub
from fedge_admin.client import Client
from fedge_admin.job_files import read_job
from fedge_coordinator import installation
from fedge_coordinator.services.access import see_through
from support.commands import eventually, run
from support.jobs import write_job
from support.scripted import open_channel

SLOW_EXPORT = """
class Job(Adder):
    def example_input(self):
        time.sleep(200 if not hasattr(self, "path") else 0)
        return super().example_input()
"""


def log_in(fleet, name, role="admin"):
    token = fleet.client.call("CreateToken", role=role, uses=1, ttl_seconds=60)["token"]
    enrol.join(token, name, fleet.folder / f"{name}.toml", as_agent=False)
    return fleet.folder / f"{name}.toml"


def code_of(call):
    with pytest.raises((grpc.RpcError, FedgeError)) as caught:
        call()
    return (error_of(caught.value) if isinstance(caught.value, grpc.RpcError) else caught.value).code


class Upload:
    """Of a job, of which the coordinator has the first bytes."""

    def __init__(self, fleet, profile):
        self.stub, self._pieces = AdminServiceStub(open_channel(Identity.load(profile))), queue.Queue()
        self._bundle = read_job(write_job(fleet.folder / "late")).bundle.read()
        self._call = self.stub.SubmitJob.future(iter(self._pieces.get, None), timeout=100)
        self._pieces.put(pb.SubmitPiece(bundle=self._bundle[:10]))
        eventually(lambda: list((fleet.folder / "coordinator" / "scratch").glob("*/bundle")))

    def finish(self):
        self._pieces.put(pb.SubmitPiece(bundle=self._bundle[10:]))
        self._pieces.put(None)
        return json.loads(self._call.result().json)


def test_an_open_upload_and_a_watch_end_with_the_revocation(fleet):
    job, profile = fleet.submit(), log_in(fleet, "op", "operator")
    upload, watch = Upload(fleet, profile), Client(profile).watch(job)
    next(watch)
    fleet.client.call("RevokeMember", name="op", is_agent=False)
    assert not list((fleet.folder / "coordinator" / "scratch").glob("*/bundle"))
    assert code_of(upload.finish) == code_of(lambda: list(watch)) == "revoked"
    assert [each["id"] for each in fleet.client.call("ListJobs")] == [job]


@pytest.mark.slow
def test_a_long_promotion_ends_with_the_revocation(fleet):
    fleet.add_agents("a")
    job = fleet.finish(fleet.submit(SLOW_EXPORT, rounds=1, agents={"min": 1}))["id"]
    client = Client(log_in(fleet, "op", "operator"))
    eventually(lambda: not fleet.workers("coordinator"))
    with ThreadPoolExecutor() as pool:
        promotion = pool.submit(client.call, "PromoteModel", job=job)
        eventually(lambda: fleet.workers("coordinator"))
        fleet.fedge("person", "revoke", "op")
        assert code_of(lambda: promotion.result(20)) == "revoked"
    eventually(lambda: not fleet.workers("coordinator"), 20)
    assert fleet.json("model", "list")[0]["versions"] == []


def test_what_is_seen_through_has_ended_before_its_cancelled_call_has():
    async def scenario():
        call = asyncio.create_task(see_through(work := asyncio.wait_for(asyncio.sleep(0.05), 10)))
        await asyncio.sleep(0)
        call.cancel()
        await asyncio.wait([call])
        assert call.cancelled() and inspect.getcoroutinestate(work) == inspect.CORO_CLOSED

    asyncio.run(scenario())


def test_of_two_admins_who_revoke_each_other_one_is_left(fleet):
    clients = {name: Client(log_in(fleet, name)) for name in "xy"}
    with ThreadPoolExecutor() as pool:
        calls = [pool.submit(clients[who].call, "RevokeMember", name=whom) for who, whom in ("xy", "yx")]
        assert sorted(bool(call.exception(30)) for call in calls) == [False, True]
    assert [each["state"] for each in fleet.client.call("ListPeople")].count("revoked") == 1


def test_the_old_root_ends_at_once_on_open_connections(fleet):
    upload, state = Upload(fleet, log_in(fleet, "behind")), fleet.folder / "coordinator"
    installation.start_rotation(state)
    fleet.client.renew()
    assert upload.stub.ListJobs(pb.Nothing()).json == "[]"
    installation.finish_rotation(state, force=True)
    assert code_of(upload.finish) == code_of(lambda: upload.stub.ListJobs(pb.Nothing())) == "retired_root"
    assert fleet.client.call("ListJobs") == []


def test_a_certificate_works_until_its_successor_is_used_and_never_after(fleet):
    profile = log_in(fleet, "alice")
    old, lost = shutil.copy(profile, fleet.folder / "old.toml"), fleet.folder / "lost.toml"
    enrol.renew(Identity.load(profile), lost)
    Client(profile).renew()
    assert Client(old).call("ListJobs") == []
    assert Client(profile).call("ListJobs") == []
    for _ in range(2):
        for path in (old, lost):
            assert code_of(lambda path=path: Client(path).call("ListJobs")) == "superseded"
            assert code_of(Client(path).renew) == "superseded"
        fleet.restart("coordinator")
    refused = fleet.fedge("job", "list", "--json", "--profile", old, status=1)
    assert "fedge login TOKEN --replace" in refused.stderr and json.loads(refused.stdout)["code"] == "superseded"


def test_recovering_an_admin_shuts_out_the_lost_profile(fleet):
    lost = shutil.copy(fleet.profile, fleet.folder / "lost.toml")
    upload = Upload(fleet, lost)
    run("fedge-coordinator", "recover-admin", "--state-dir", fleet.folder / "coordinator")
    assert code_of(lambda: Client(lost).call("ListJobs")) == "superseded"
    assert code_of(upload.finish) == code_of(Client(lost).renew) == "superseded"
    assert fleet.client.call("ListJobs") == []


def test_an_upload_and_a_watch_outlast_their_own_renewals(fleet):
    job, profile = fleet.submit(), log_in(fleet, "alice")
    upload, watch = Upload(fleet, profile), Client(profile).watch(job)
    next(watch)
    for _ in range(3):
        (client := Client(profile)).renew()
        client.call("ListJobs")
    assert upload.finish()["submitted_by"] == "alice"
    time.sleep(0.5)
    fleet.client.call("AbortJob", job=job)
    views = list(watch)
    assert views[-1]["state"] == "aborted" and not any("Trying again" in view["reason"] for view in views)


def test_many_commands_renew_one_profile_at_once(fleet):
    profile = log_in(fleet, "alice")
    (link := fleet.folder / "link.toml").symlink_to(profile)

    def renew_and_use(path):
        (client := Client(path)).renew()
        return client.call("ListJobs")

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(renew_and_use, [profile, link] * 9)) == [[]] * 18
    assert Identity.load(profile).subject.generation == 18 and link.is_symlink()


def test_a_profile_that_cannot_be_written_goes_on_working(fleet, monkeypatch, capsys):
    def refuse(*_):
        raise PermissionError("read-only")

    identity = Identity.load(profile := log_in(fleet, "alice"))
    replace(identity, subject=replace(identity.subject, issued=0)).save(profile)
    monkeypatch.setattr(Identity, "save", refuse)
    assert [Client(profile).call("ListJobs") for _ in range(3)] == [[]] * 3
    assert capsys.readouterr().err.count("cannot renew") == 3
