"""Damage is found, whatever it is in, and named with the way on."""

import json
import random
import shutil

import pytest
from sqlalchemy import update

from fedge.errors import FedgeError
from fedge_coordinator.installation import open_store
from fedge_coordinator.store import ledger, tables
from fedge_coordinator.store.blobs import Damaged, Key
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.verification import verify
from support.commands import run
from support.disks import fill, small_disk
from support.stores import LARGE, a_job, add_job, commit, flip, new_installation, noise


@pytest.fixture
def blobs(tmp_path):
    with open_store(new_installation(tmp_path)) as opened:
        yield opened


def harm(blobs, key, how):
    path = blobs.path(f"{key.owner}/{key.version}-{key.name}")
    if not path.exists():
        with blobs.database.transaction() as connection:
            connection.execute(update(tables.blobs).where(key.matches()).values(data=[b"", b"x" * 100, None][how]))
    else:
        [flip, lambda path: path.write_bytes(path.read_bytes()[:-1]), lambda path: path.unlink()][how](path)


@pytest.mark.parametrize("seed", range(6))
def test_each_damaged_round_is_refused_with_its_nearest_sound_one(blobs, tmp_path, seed):
    chance = random.Random(seed)
    size, damaged = (100, LARGE)[seed % 2], chance.sample(range(8), chance.randint(1, 6))
    store, job = JobStore(blobs), add_job(blobs, rounds=7, size=size)
    assert verify(blobs, tmp_path) == []
    for number in damaged:
        harm(blobs, Key(job, number, "model"), chance.randrange(3))
    sound = [number for number in range(7, -1, -1) if number not in damaged]
    assert all(store.blobs(job, number, ["model"])["model"].read() == noise(size, number).read() for number in sound)
    for number in damaged:
        nearest = min(sound, key=lambda other, number=number: abs(other - number))
        with pytest.raises(Damaged, match=f"round {number} of job {job} is damaged.*nearest sound round is {nearest}"):
            store.blobs(job, number)
    assert [int(finding.problem.split()[1]) for finding in verify(blobs, tmp_path)] == sorted(damaged)
    assert len(blobs.damaged) == len(damaged)
    store.delete([store.find(job)], "me")
    assert not blobs.damaged and verify(blobs, tmp_path) == []


def test_the_command_checks_the_code_the_authority_and_the_rows(blobs, tmp_path):
    def findings(status):
        done = run("fedge-coordinator", "verify", "--state-dir", tmp_path, "--json", status=status)
        return " ".join(json.loads(done.stdout)["findings"])

    job = add_job(blobs)
    assert findings(0) == ""
    harm(blobs, Key(job, 0, "bundle"), 1)
    authority = tmp_path / "authority.toml"
    flip(authority, authority.read_text().index("-----END CERTIFICATE") - 12)
    assert f"the bundle of job {job} is damaged" in (found := findings(1)) and "authority.toml is" in found
    with blobs.database.transaction() as connection:
        connection.execute(update(tables.rounds).where(tables.rounds.c.round == 2).values(record='{"round'))
    assert f"job {job} cannot be read" in findings(1)


def test_a_torn_page_of_the_database_is_found(tmp_path):
    with open_store(new_installation(tmp_path)) as blobs:
        add_job(blobs, size=20_000)
    with (tmp_path / "fedge.db").open("r+b") as file:
        file.seek(-10 * 4096, 2)
        file.write(bytes(10 * 4096))
    for command in (["verify"], ["backup", tmp_path / "b.tar"]):
        done = run("fedge-coordinator", *command, "--state-dir", tmp_path, status=1)
        assert "damaged" in done.stdout + done.stderr and not (tmp_path / "b.tar").exists()


def test_going_back_and_deleting_refund_no_privacy(blobs):
    store, job = JobStore(blobs), a_job("[privacy]\nepsilon = 3.6\nclip = 1")
    first = store.add(job, {"bundle": noise(10)}, "me")
    for number in range(6):
        commit(store, first.id, job, number)
    with blobs.database.transaction() as connection:
        ledger.charge(connection, first.id, 5, {"noise": 2.0, "sampling": 0.5})
    with pytest.raises(FedgeError, match="too little privacy budget"):
        store.resume_anew(first, 0, 3, "me")
    assert store.kept_rounds(first.id) == [0, 1, 2, 3, 4, 5]
    for number in (4, 5):
        harm(blobs, Key(first.id, number, "model"), 0)
    store.resume_anew(first, 0, 3, "me")
    with blobs.database.transaction() as connection:
        ledger.charge(connection, first.id, 4, {"noise": 2.0, "sampling": 0.5})
        ledger.open_entry(connection, "heir", first.id)
    store.delete([first], "me")
    assert sum(spend.rounds for spend in store.spent("heir").values()) == 6


def test_deleting_gives_the_database_s_room_back(blobs, tmp_path):
    store = JobStore(blobs)
    jobs = [store.find(add_job(blobs, rounds=20, size=60_000)) for _ in range(3)]
    store.delete(jobs[1:], "me")
    assert sum(path.stat().st_size for path in tmp_path.glob("fedge.db*")) < 1.3 * 21 * 60_000
    assert store.blobs(jobs[0].id, 20)["model"].read() == noise(60_000, 20).read()


@pytest.mark.slow
def test_a_job_can_be_deleted_from_a_disk_with_no_room_at_all(tmp_path):
    with small_disk(tmp_path / "disk"), open_store(new_installation(tmp_path / "disk")) as blobs:
        store = JobStore(blobs)
        for job in [store.find(add_job(blobs, size=10**6)) for _ in range(2)]:
            fill(tmp_path / "disk" / "ballast")
            store.delete([job], "me")
            assert shutil.disk_usage(tmp_path / "disk").free > 5 * 10**6
        assert store.all() == [] and verify(blobs, tmp_path / "disk") == []
