"""A cluster's two copies of a model, and a database that has lost what the bucket still has."""

import shutil

import pytest

from fedge.errors import FedgeError
from fedge_coordinator import backup, installation
from fedge_coordinator.cluster import credentials
from fedge_coordinator.installation import open_store
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.verification import verify
from support.commands import eventually, run
from support.stores import LARGE, add_job, flip, noise

pytestmark = pytest.mark.cluster

HOST = {"hosts": ["127.0.0.1"]}


@pytest.fixture
def name(services):
    return services.new_database()


@pytest.fixture
def state(services, name, tmp_path):
    folder = tmp_path / "state"
    installation.initialise(folder, HOST, credentials.from_options(folder, *services.urls(name), None))
    with open_store(folder) as blobs:
        add_job(blobs)
    return folder


def test_a_damaged_copy_is_fetched_again_and_a_damaged_object_is_found(services, name, state):
    with open_store(state) as blobs:
        store = JobStore(blobs)
        job = store.find("j").id
        flip(store.blobs(job, 5)["model"].source)
        assert backup.back_up(state, state.parent / "b.tar") == []
        assert store.blobs(job, 5)["model"].read() == noise(LARGE, 5).read()
        (path,) = (path for path in services.objects(name) if "/5-model" in path)
        services.bucket(name).put(path, bytes(LARGE))
        (finding,) = verify(blobs, state)
        assert f"round 5 of job {job} is damaged" in finding.problem and "sound round is 4" in finding.advice


def test_an_empty_database_beside_a_full_bucket_takes_a_restore_and_nothing_else(services, name, state):
    backup.back_up(state, file := state.parent / "b.tar")
    objects, cluster = services.objects(name), credentials.read(state)
    services.sql(name, "DROP SCHEMA public CASCADE; CREATE SCHEMA public AUTHORIZATION fedge")
    without_profile = shutil.copytree(state, state.parent / "copy", ignore=shutil.ignore_patterns("admin.toml"))
    for folder in (state, without_profile, state.parent / "standby"):
        with pytest.raises((FedgeError, OSError), match=r"is empty.*fedge-coordinator restore"):
            installation.initialise(folder, HOST, cluster)
    assert "is empty" in run("fedge-coordinator", "verify", "--state-dir", state, status=1).stderr
    assert services.objects(name) == objects and services.sql(name, "SELECT to_regclass('members')") == [(None,)]
    backup.restore(file, state)
    assert "is sound" in run("fedge-coordinator", "verify", "--state-dir", state).stdout


def test_a_leader_keeps_the_objects_that_its_database_has_lost_and_frees_those_of_a_deleted_job(services, name, state):
    with open_store(state) as blobs:
        store, deleted = JobStore(blobs), add_job(blobs)
        store.delete([store.find(deleted)], "me")
    services.sql(name, "DELETE FROM blobs WHERE version > 2")
    with open_store(state) as blobs:
        eventually(blobs.database.try_to_lead)
        blobs.tidy()
    assert len(objects := services.objects(name)) == 6 and not any(deleted in path for path in objects)
