"""A coordinator never goes on with a database that is not its own."""

import shutil
import sqlite3
from contextlib import closing

import pytest

from fedge.errors import FedgeError
from fedge_coordinator import backup, installation
from fedge_coordinator.installation import open_store
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.members import MemberStore, new_member
from fedge_coordinator.store.sqlite import Sqlite
from support.commands import run
from support.stores import LARGE, add_job, files_in, new_installation, noise


@pytest.fixture
def state(tmp_path):
    folder = new_installation(tmp_path / "state")
    shutil.copy(folder / "fedge.db", tmp_path / "older.db")
    with open_store(folder) as blobs:
        add_job(blobs)
    backup.back_up(folder, tmp_path / "backup.tar")
    return folder


def another_program_s(path):
    path.unlink()
    with closing(sqlite3.connect(path)) as connection:
        connection.execute("CREATE TABLE recipes (name)")


LOSSES = {
    "is missing": lambda path: path.unlink(),
    "is empty": lambda path: path.write_bytes(b""),
    "is damaged": lambda path: path.write_bytes(bytes(path.stat().st_size)),
    "does not hold a coordinator's tables": another_program_s,
    "is an older copy": lambda path: shutil.copy(path.parents[1] / "older.db", path),
    "another coordinator's": lambda path: shutil.copy(new_installation(path.parents[1] / "other") / path.name, path),
}


@pytest.mark.parametrize("words", LOSSES)
def test_nothing_but_a_restore_goes_on_without_the_database(state, words):
    LOSSES[words](state / "fedge.db")
    models, authority = files_in(state / "blobs"), (state / "authority.toml").read_bytes()
    for attempt in (
        lambda: installation.initialise(state, {"hosts": ["127.0.0.1"]}),
        lambda: installation.add_hosts(state, ["fl.example.org"]),
        lambda: backup.back_up(state, state.parent / "backup.tar"),
    ):
        with pytest.raises(FedgeError, match=f"{words}.*fedge-coordinator restore"):
            attempt()
    assert (files_in(state / "blobs"), (state / "authority.toml").read_bytes()) == (models, authority)
    assert (state / "fedge.db").exists() == (words != "is missing")

    backup.restore(state.parent / "backup.tar", state)
    with open_store(state) as blobs:
        store = JobStore(blobs)
        assert store.blobs(store.find("j").id, 5)["model"].read() == noise(LARGE, 5).read()


def test_a_copy_from_before_the_last_revocation_is_refused_and_vouches_for_nothing(state, tmp_path):
    with open_store(state) as blobs:
        members = MemberStore(blobs.database)
        stolen = members.add(new_member("stolen", "agent"), "me", "add")
        blobs.database.copy_to(tmp_path / "copy.db")
        members.revoke(stolen, "me")
        # As after a crash, and with the journal lost.
        crashed = shutil.copytree(state, tmp_path / "crashed", ignore=shutil.ignore_patterns("*-wal", "*-shm"))
    shutil.copy(tmp_path / "copy.db", crashed / "fedge.db")
    with pytest.raises(FedgeError, match="is an older copy"), open_store(crashed):
        pass
    assert "Revoke again" in " ".join(backup.restore(tmp_path / "backup.tar", crashed).carried.describe())


def test_an_older_copy_that_the_first_release_restored_is_taken(state):
    with closing(Sqlite(shutil.copy(state.parent / "older.db", state / "fedge.db"))) as database:
        MemberStore(database).note("local:root", "restore", "backup.tar")
    with open_store(state) as blobs:
        assert JobStore(blobs).all() == []


def test_the_daemon_refuses_and_spares_the_journal(state):
    (state / "fedge.db").write_bytes(b"")
    (state / "fedge.db-wal").write_bytes(b"the last commits")
    before = files_in(state)
    refusal = run("fedge-coordinator", "run", "--state-dir", state, "--metrics", "off", status=1, timeout=60).stderr
    assert "fedge.db is empty" in refusal and "fedge-coordinator restore" in refusal
    assert files_in(state) == before


@pytest.mark.parametrize("also", [[], ["fedge.db"], ["admin.toml", "fedge.db-seen", "fedge.db"]])
def test_init_makes_no_new_authority_over_an_installation(state, also):
    for name in ("authority.toml", *also):
        (state / name).unlink()
    with pytest.raises(FedgeError, match=r"lost its authority\.toml"):
        installation.initialise(state, {"hosts": ["127.0.0.1"]})
    assert not (state / "authority.toml").exists()


def test_an_init_that_was_cut_short_is_finished(tmp_path):
    (tmp_path / "fedge.db").touch()
    with open_store(new_installation(tmp_path)) as blobs:
        assert [member.name for member in MemberStore(blobs.database).all()] == ["admin"]


def test_only_what_a_kill_could_have_left_is_taken_for_an_orphan(state):
    with open_store(state) as blobs:
        ours, behind = JobStore(blobs).find("j").id, add_job(blobs)
        left = [f"{ours}/6-model", "0badc0de/0-bundle", "model-new/1-model"]
        newer = [f"{behind}/6-model", f"{behind}/7-model", "5eed5eed/0-model", "5eed5eed/40-model"]
        for file in (*left, *newer):
            blobs.keep(noise(9), file)
        blobs.remove_orphans()
        assert [file for file in (*left, *newer) if blobs.path(file).exists()] == newer
