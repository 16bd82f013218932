"""What both kinds of store must do alike."""

import random
import threading
from contextlib import ExitStack, closing

import pytest
from alembic import command
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import create_engine, func, select, text, update
from sqlalchemy.exc import IntegrityError

from fedge.blob import INLINE_BYTES, Blob
from fedge.errors import BadInput
from fedge_coordinator.cluster import credentials
from fedge_coordinator.rounds.plan import Checkpoint
from fedge_coordinator.store import jobs as job_store
from fedge_coordinator.store import ledger, tables
from fedge_coordinator.store.blobs import BlobStore, Damaged
from fedge_coordinator.store.copying import replace_rows
from fedge_coordinator.store.database import _migrations, write_audit
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore, Refused, new_member
from fedge_coordinator.store.snapshot import snapshot
from fedge_coordinator.store.sqlite import Sqlite
from support.stores import a_job, noise


@pytest.fixture(params=["embedded", pytest.param("cluster", marks=pytest.mark.cluster)])
def reopen(request, tmp_path):
    """Opens the store as a restart would: a cluster's on another machine, with an empty folder."""
    if request.param == "cluster":
        services = request.getfixturevalue("services")
        cluster = credentials.from_options(tmp_path, *services.urls(services.new_database()), None)
    with ExitStack() as stack:

        def opened():
            stack.close()
            if request.param == "embedded":
                return BlobStore(stack.enter_context(closing(Sqlite(tmp_path / "fedge.db", is_new=True))), tmp_path)
            blobs = cluster.connect(tmp_path / f"machine-{len(list(tmp_path.glob('machine-*')))}")
            blobs.folder.mkdir(parents=True)
            stack.enter_context(closing(blobs.database))
            while not blobs.database.try_to_lead():
                pass
            blobs.database.upgrade()
            return blobs

        yield opened


def put(blobs, owner, version, named):
    saved = blobs.save(owner, version, named)
    with blobs.database.transaction() as connection:
        saved.add_to(connection)


def test_the_migrations_make_the_tables_that_the_code_uses(reopen):
    with reopen().database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"compare_type": connection.dialect.name != "sqlite"})
        assert compare_metadata(context, tables.metadata) == []


def test_blobs_of_every_size_come_back_exactly(reopen, tmp_path):
    sizes = (0, 1, INLINE_BYTES, INLINE_BYTES + 1, 5 * 2**20, 10 * 2**20 + 1)
    given = {f"size.{size}": noise(size, size) for size in sizes}
    on_disk = Blob.write([noise(11 * 2**20).read()], tmp_path / "made")
    put(reopen(), "model-x", 7, given | {"file": on_disk})
    expected = {name: blob.read() for name, blob in (given | {"file": on_disk}).items()}
    on_disk.source.unlink()
    blobs = reopen()
    assert blobs.get("model-x", 7, ["size.1", "none"]).keys() == {"size.1"} and blobs.get("model-x", 6) == {}
    assert {name: blob.read() for name, blob in blobs.get("model-x", 7).items()} == expected
    with blobs.database.transaction() as connection:
        dropped = blobs.remove(connection, "model-x")
    blobs.discard(dropped)
    assert blobs.files() == [] and not list(blobs.folder.glob("*/*"))


def test_a_failed_transaction_leaves_nothing_and_the_next_one_works(reopen):
    blobs = reopen()
    with pytest.raises(KeyError), blobs.database.transaction() as connection:
        blobs.save("x", 0, {"large": noise(10**5)}).add_to(connection)
        write_audit(connection, "me", "lost", "x")
        raise KeyError
    MemberStore(blobs.database).note("me", "kept", "x")
    blobs.remove_orphans()
    assert [row.action for row in MemberStore(blobs.database).audit(2**32 - 1)] == ["kept"]
    assert blobs.get("x", 0) == {} and not list(blobs.folder.glob("*/*"))


@pytest.mark.parametrize("seed", range(3))
def test_rounds_commit_once_and_old_ones_are_collected_by_the_rule(reopen, seed):
    chance = random.Random(seed)
    keep, every, best = chance.randint(1, 4), chance.randint(3, 7), 0
    job, store = a_job(f"[model]\nkeep = {keep}\ncheckpoint = {every}"), JobStore(reopen())
    job_id, models, kept = store.add(job, {"bundle": noise(10)}, "me").id, {}, set()
    for number in range(13):
        models[number] = noise(chance.choice([100, 10**5]), number)
        best = number if chance.random() < 0.2 else best
        checkpoint = Checkpoint(number, {"model": models[number]}, {"best": {"round": best}})
        store.commit(job_id, job, checkpoint, {"round": number})
        store = JobStore(reopen()) if chance.random() < 0.15 else store
        kept = {n for n in (*kept, number) if n > number - keep or n == best or n % every == 0}
        assert store.kept_rounds(job_id) == sorted(kept)
    with pytest.raises(IntegrityError):
        store.commit(job_id, job, Checkpoint(12, {"model": noise(9)}, {}), {})
    store = JobStore(reopen())
    assert all(store.blobs(job_id, n)["model"].read() == models[n].read() for n in store.kept_rounds(job_id))
    assert store.last_commit(job_id)[0].round == 12 and store.records(job_id, 10) == [{"round": 11}, {"round": 12}]


def test_jobs_are_found_by_id_or_newest_name_and_take_any_text(reopen, monkeypatch):
    store = JobStore(reopen())
    older, newer = (store.add(a_job(), {"bundle": noise(10)}, "me") for _ in range(2))
    assert (store.find("j"), store.find(older.id)) == (newer, older)
    with pytest.raises(BadInput, match="there is no job"):
        store.find("j\0'; --")
    store.set_state(older.id, "failed", "100% of %s :x ü 🙂 \0")
    assert store.find(older.id).reason[:-1] == "100% of %s :x ü 🙂 "
    assert store.count_by_state() == {"failed": 1, "running": 1}
    monkeypatch.setattr(job_store, "MAX_LOG_LINES", 3)
    store.add_logs([{"job": newer.id, "time": 1.5, "source": "a", "text": f"{n}\0"} for n in range(5)])
    assert [row.text[0] for row in store.logs(newer.id, 0)] == ["2", "3", "4"] and store.logs(newer.id, 2**62) == []


def test_a_token_is_spent_no_more_often_than_it_may_be(reopen):
    members = MemberStore(reopen().database)
    _, secret = members.create_token("agent", 3, 60, "me")
    refused = []

    def join(name):
        try:
            members.join(secret, name, name.encode(), as_agent=True)
        except Refused:
            refused.append(name)

    threads = [threading.Thread(target=join, args=(name,)) for name in "aBcDeFgH"]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    joined = members.all()
    assert len(refused) == 5 and [each.name for each in joined] == sorted(set("aBcDeFgH") - set(refused))
    assert members.join(secret, joined[0].name, joined[0].name.encode(), as_agent=True) == joined[0]
    members.change([{"member": each.id, "online": True, "expires": 2e9 + 0.25} for each in joined])
    members.revoke(joined[0], "me")
    assert MemberStore(reopen().database).census("agent") == (3, 1, 2e9 + 0.25)


def test_spent_privacy_is_kept_when_an_older_snapshot_comes_back(reopen, tmp_path):
    database = (blobs := reopen()).database
    with database.transaction() as connection:
        ledger.open_entry(connection, "first", None)
        ledger.charge(connection, "first", 3, {"noise": 1.1, "sampling": 0.25})
    snapshot(blobs, tmp_path / "older")
    with database.transaction() as connection:
        ledger.charge(connection, "first", 5, {"noise": 1.1, "sampling": 0.25})
        ledger.open_entry(connection, "second", "first")
    with closing(Sqlite(tmp_path / "older" / "fedge.db")) as older:
        ledger.carry_over(database, older)
        with older.transaction() as source, database.transaction() as target:
            replace_rows(source, target)
    assert sorted(spend.rounds for spend in ledger.spent(reopen().database, "second").values()) == [2, 3]


def test_a_snapshot_has_every_table_and_every_blob(reopen, tmp_path):
    blobs = reopen()
    member = MemberStore(blobs.database).add(new_member("pi", "agent"), "me", "add")
    put(blobs, "anything", 3, {"small": noise(9), "large": noise(10**5)})
    lines = [{"job": "j", "time": n, "source": "a", "text": "x"} for n in range(1234)]
    JobStore(blobs).add_logs(lines)
    blobs = reopen()
    assert snapshot(blobs, tmp_path / "copy") == []
    with closing(Sqlite(tmp_path / "copy" / "fedge.db")) as copy:
        for table in tables.metadata.sorted_tables:
            everything = select(table).order_by(*table.primary_key)
            assert sorted(copy.rows(everything)) == sorted(blobs.database.rows(everything))
        assert MemberStore(copy).all() == [member] and copy.rows(select(func.count(tables.logs.c.id))) == [(1234,)]
        assert BlobStore(copy, tmp_path / "copy").get("anything", 3)["large"].read() == noise(10**5).read()


def test_a_row_cannot_name_a_file_outside_the_folder(reopen):
    put(blobs := reopen(), "x", 0, {"large": noise(10**5)})
    with blobs.database.transaction() as connection:
        connection.execute(update(tables.blobs).values(file="../authority.toml"))
    with pytest.raises(Damaged, match="outside"):
        blobs.get("x", 0)


def test_a_database_from_the_first_release_is_upgraded(tmp_path):
    with create_engine(f"sqlite:///{tmp_path}/fedge.db").begin() as connection:
        (config := _migrations()).attributes["connection"] = connection
        command.upgrade(config, "0001")
        rows = "('j', 4, 'model', :large, 70000, NULL), ('j', 4, 's', :small, 1, x'07')"
        digests = {"large": noise(70000).digest, "small": Blob.of(b"\7").digest}
        connection.execute(text(f"INSERT INTO blobs VALUES {rows}"), digests)
    (tmp_path / "blobs/j").mkdir(parents=True)
    (tmp_path / "blobs/j/4-model").write_bytes(noise(70000).read())
    with closing(Sqlite(tmp_path / "fedge.db")) as database:
        found = BlobStore(database, tmp_path).get("j", 4)
    assert (found["model"].source, found["s"].source) == (tmp_path / "blobs/j/4-model", b"\7")
