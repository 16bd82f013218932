"""A backup that succeeds can be restored, and one that is damaged replaces nothing."""

import os
import random
import signal
import ssl
import subprocess
import tarfile
import threading
from dataclasses import replace

import pytest

from fedge.errors import BadInput, FedgeError
from fedge_coordinator import backup, installation
from fedge_coordinator.installation import open_store
from fedge_coordinator.store import deletions
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.working_folder import BACKUP, remove_abandoned, working_folder
from fedge_coordinator.trust.authority import Authority
from support.commands import command_line, eventually, run
from support.stores import LARGE, a_job, add_job, commit, files_in, flip, new_installation, noise


@pytest.fixture
def state(tmp_path):
    return new_installation(tmp_path / "state")


def restored(file, folder):
    """Each job's kept models, by round."""
    backup.restore(file, folder)
    with open_store(folder) as blobs:
        store = JobStore(blobs)
        return {
            job.id: {number: store.blobs(job.id, number)["model"].read() for number in store.kept_rounds(job.id)}
            for job in store.all()
        }


def test_damaged_old_rounds_are_left_out_and_named(state, tmp_path):
    with open_store(state) as blobs:
        job = add_job(blobs)
    flip(state / "blobs" / job / "0-model")
    flip(state / "blobs" / job / "2-model")
    (state / "blobs" / job / "3-model").unlink()
    warnings = run("fedge-coordinator", "backup", tmp_path / "b.tar", "--state-dir", state).stderr.splitlines()
    assert len(warnings) == 3 and ".backup-" not in str(warnings)
    assert all(f"round {number} of job {job} is damaged" in line for number, line in zip("023", warnings, strict=True))
    assert restored(tmp_path / "b.tar", tmp_path / "new") == {job: {n: noise(LARGE, n).read() for n in (1, 4, 5)}}


def test_a_damaged_newest_round_does_not_replace_the_backup_that_still_has_it(state, tmp_path):
    with open_store(state) as blobs:
        job = add_job(blobs)
    backup.back_up(state, tmp_path / "b.tar")
    flip(state / "blobs" / job / "5-model")
    with pytest.raises(FedgeError, match=r"no backup was made.*round 5 .*nearest sound round is 4"):
        backup.back_up(state, tmp_path / "b.tar")
    assert restored(tmp_path / "b.tar", state)[job][5] == noise(LARGE, 5).read()


def test_a_backup_that_is_damaged_anywhere_is_refused_or_restores_the_same(state, tmp_path):
    with open_store(state) as blobs:
        add_job(blobs, rounds=1), add_job(blobs, rounds=1, size=100)
    installation.approve(state, "a" * 64)
    backup.back_up(state, whole := tmp_path / "b.tar")
    expected, chance = restored(whole, tmp_path / "first"), random.Random(16)
    with tarfile.open(whole) as archive:
        entries = archive.getmembers()
    inside = [entry.offset_data + chance.randrange(entry.size) for entry in entries if entry.size]
    in_headers = [chance.randrange(entry.offset, entry.offset_data) for entry in entries]
    data, before = whole.read_bytes(), files_in(state)
    cut = [data[: entry.offset] for entry in entries]
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (*inside, *in_headers)]
    for damaged in (*cut, *flipped[: len(inside)]):
        whole.write_bytes(damaged)
        with pytest.raises(BadInput, match=r"is damaged|not a whole"):
            backup.restore(whole, state)
    assert files_in(state) == before
    for number, damaged in enumerate(flipped[len(inside) :]):
        whole.write_bytes(damaged)
        try:
            assert restored(whole, tmp_path / str(number)) == expected
        except BadInput:
            assert not (tmp_path / str(number) / "fedge.db").exists()


def test_a_backup_follows_a_link_and_takes_the_place_of_nothing_else(state, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for target in (state / "fedge.db", state / "authority.toml", tmp_path / "pipe", tmp_path, tmp_path / "no/b.tar"):
        with pytest.raises(BadInput, match=r"own files|ordinary file"):
            backup.back_up(state, target)
    (link := tmp_path / "link.tar").symlink_to(state / "real.tar")
    backup.back_up(state, link), backup.back_up(state, link)
    assert link.is_symlink() and restored(state / "real.tar", tmp_path / "new") == {}


def test_a_restore_undoes_only_the_deletion_of_what_it_brings_back(state, tmp_path):
    with open_store(state) as blobs:
        store, earlier = JobStore(blobs), add_job(blobs)
        backup.back_up(state, tmp_path / "b.tar")
        later = add_job(blobs)
        store.delete(store.all(), "me")
    assert restored(tmp_path / "b.tar", state).keys() == {earlier}
    with open_store(state) as blobs:
        assert deletions.all_ids(blobs.database) == {later}


def test_a_restore_does_not_keep_an_authority_that_verify_calls_damaged(state, tmp_path):
    backup.back_up(state, tmp_path / "b.tar")
    sound = Authority.load(state)
    encoded = ssl.PEM_cert_to_DER_cert(sound.root)
    replace(sound, root=ssl.DER_cert_to_PEM_cert(encoded[:-1] + bytes([encoded[-1] ^ 1]))).save(state)
    backup.restore(tmp_path / "b.tar", state)
    assert Authority.load(state) == sound


def test_backups_hold_up_beside_quick_rounds_and_deletions(state, tmp_path):
    def churn():
        store, job = JobStore(blobs), a_job("[model]\nkeep = 1")
        while not stop.is_set():
            stored = store.add(job, {"bundle": noise(LARGE)}, "me")
            for number in range(10):
                commit(store, stored.id, job, number)
            store.delete([stored], "me")

    with open_store(state) as blobs:
        stop = threading.Event()
        (rounds := threading.Thread(target=churn)).start()
        try:
            left_out = [backup.back_up(state, tmp_path / f"{number}.tar") for number in range(6)]
            assert rounds.is_alive()
        finally:
            stop.set(), rounds.join()
        eventually(lambda: not files_in(state / "blobs"), 10)
    assert not any(left_out)
    for number in range(6):
        for models in restored(tmp_path / f"{number}.tar", tmp_path / f"new-{number}").values():
            assert models == {kept: noise(LARGE, kept).read() for kept in models}


def test_a_file_that_is_held_is_not_written_over_by_its_successor(state):
    with open_store(state) as blobs:
        store, job = JobStore(blobs), add_job(blobs)
        with store.hold():
            held = store.blobs(job, 5)["model"]
            store.resume_anew(store.find(job), 0, 4, "me")
            commit(store, job, a_job(), 5, size=LARGE + 1)
            assert held.read() == noise(LARGE, 5).read()
        eventually(lambda: not held.source.exists(), 10)
        assert store.blobs(job, 5)["model"].read() == noise(LARGE + 1, 5).read()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_backup_that_is_stopped_leaves_nothing_for_long(state, tmp_path, stop):
    with open_store(state) as blobs:
        add_job(blobs, rounds=1, size=60 * 2**20)
    (out := tmp_path / "out").mkdir()
    with subprocess.Popen(command_line("fedge-coordinator", "backup", out / "1.tar", "--state-dir", state)) as process:
        while not list(out.glob("*/files/.1.tar*")):
            assert process.poll() is None
        process.send_signal(stop)
    assert process.returncode and bool(list(state.glob(".backup-*"))) == bool(list(out.iterdir())) == (stop == 9)
    backup.back_up(state, out / "2.tar")
    assert not list(state.glob(".backup-*")) and [path.name for path in out.iterdir()] == ["2.tar"]


def test_a_snapshot_that_is_in_use_is_not_taken_for_abandoned(tmp_path):
    (tmp_path / ".backup-old" / "snapshot").mkdir(parents=True)
    with working_folder(tmp_path) as folder:
        remove_abandoned(tmp_path, BACKUP)
        assert list(tmp_path.iterdir()) == [folder.parent] and folder.exists()
