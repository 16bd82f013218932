"""What a deposed leader can and cannot do to the store, step by step."""

import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from datetime import timedelta

import pytest
from sqlalchemy import text

from fedge.blob import Blob
from fedge_coordinator.cluster import credentials
from fedge_coordinator.store import tables
from fedge_coordinator.store.blobs import Damaged
from fedge_coordinator.store.database import NotLeading, Outage
from fedge_coordinator.store.members import MemberStore
from fedge_coordinator.store.postgres_link import LEASE_SECONDS
from support.commands import eventually
from support.relay import Relay
from support.services import S3_PORT

pytestmark = pytest.mark.cluster

MODEL = {"model": Blob.of(os.urandom(10**5))}


@pytest.fixture
def name(services):
    return services.new_database()


@pytest.fixture
def connect(services, name, tmp_path):
    cluster = credentials.from_options(tmp_path, *services.urls(name), None)
    with ExitStack() as stack:

        def connected(machine, **changes):
            blobs = cluster.model_copy(update=changes).connect(tmp_path / machine)
            stack.enter_context(closing(blobs.database)).upgrade()
            return blobs

        yield connected


def commit(blobs, saved):
    with blobs.database.transaction() as connection:
        saved.add_to(connection)


def drop(blobs, version):
    with blobs.database.transaction() as connection:
        dropped = blobs.remove(connection, "job", tables.blobs.c.version == version)
    blobs.discard(dropped)


def test_a_deposed_leader_neither_writes_nor_replaces_nor_deletes(connect, services, name):
    old, new, is_alive = connect("old"), connect("new"), [True]
    assert old.database.try_to_lead(lambda: is_alive[0]) and not new.database.try_to_lead()
    commit(old, old.save("job", 1, MODEL))
    drop(old, 1)
    uncommitted = old.save("job", 2, MODEL)
    is_alive[0], silent_since = False, time.monotonic()
    eventually(lambda: new.database.depose_if_silent() or new.database.try_to_lead(), 3 * LEASE_SECONDS)
    assert time.monotonic() - silent_since > LEASE_SECONDS - 1
    with pytest.raises(NotLeading):
        old.database.check_leading()
    # The same round with the same bytes, and then the old leader's late upload of other bytes for it.
    commit(new, new.save("job", 2, MODEL))
    old.save("job", 2, {"model": Blob.of(bytes(10**5))})
    before = services.objects(name)
    for attempt in (old.tidy, lambda: commit(old, uncommitted), lambda: MemberStore(old.database).note("x", "y", "z")):
        with pytest.raises(NotLeading):
            attempt()
    assert services.objects(name) == before and len(before) == 4
    new.tidy()
    assert len(services.objects(name)) == 1
    assert connect("third").get("job", 2)["model"].read() == MODEL["model"].read()


def test_a_leader_that_waits_for_a_long_statement_is_not_taken_for_frozen(connect):
    leader, standby = connect("leader").database, connect("standby").database
    assert leader.try_to_lead()

    def dawdle():
        with leader.in_bulk():
            return leader.rows(text(f"SELECT 7 FROM pg_sleep({LEASE_SECONDS + 1})"))

    with ThreadPoolExecutor() as pool:
        answer = pool.submit(dawdle)
        eventually(lambda: standby.depose_if_silent() or answer.done())
    assert answer.result() == [(7,)] and not standby.try_to_lead()


def test_tidying_spares_a_backup_a_commit_to_come_and_other_files(connect, services, name, tmp_path):
    leader, backup = connect("leader"), connect("backup")
    services.bucket(name).put("somebody else's", b"x")
    assert leader.database.try_to_lead()
    commit(leader, leader.save("job", 1, MODEL))
    on_its_way = leader.save("job", 2, MODEL)
    backup.database.copy_to(tmp_path / "copy.db")
    drop(leader, 1)
    leader.tidy()
    assert len(services.objects(name)) == 3
    backup.database.close()
    commit(leader, on_its_way)
    eventually(lambda: leader.tidy() or len(services.objects(name)) == 2)
    assert connect("other").get("job", 2)["model"].read() == MODEL["model"].read()


def test_a_changed_or_missing_object_is_named_and_never_used(connect, services, name):
    commit(blobs := connect("leader"), blobs.save("job", 1, MODEL))
    (path,) = services.objects(name)
    services.bucket(name).put(path, bytes(10**5))
    with pytest.raises(Damaged, match="does not match its hash"):
        connect("other").get("job", 1)
    services.bucket(name).delete(path)
    with pytest.raises(Damaged, match="is missing from the bucket models"):
        connect("other").get("job", 1)


def test_a_bucket_that_goes_black_is_given_up_on(connect, monkeypatch):
    monkeypatch.setattr("fedge_coordinator.store.bucket._REQUEST", timedelta(seconds=3.1))
    with Relay(S3_PORT) as link:
        blobs = connect("leader", endpoint=f"http://{link.address}")
        # The relay is in this process, so a call that held the GIL, and would freeze a daemon, could not get through.
        blobs.check()
        blobs.bucket.put("x/large", large := Blob.of(bytes(11 * 2**20)))
        blobs.bucket.get("x/large", large.size, large.digest, blobs.folder / "large")
        assert blobs.bucket.files() == {"x/large"}
        link.black_hole()
        link.is_down = True
        with pytest.raises(Outage, match="is failing: timed out"):
            blobs.save("job", 1, MODEL)
        link.is_down = False
        blobs.check()
