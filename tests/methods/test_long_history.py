"""A job with more rounds than the store reads at once."""

import json
from types import SimpleNamespace

import pytest

from fedge.blob import Blob
from fedge.job import parse_job
from fedge_coordinator.rounds.plan import Checkpoint
from fedge_coordinator.services import views
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.jobs import JobStore
from fedge_coordinator.store.sqlite import Sqlite

ROUNDS = 205


def record(number):
    figures = {"seconds": 2, "bytes_up": number, "bytes_down": 0, "time": {"training": 0.1}, "metrics": {}}
    agents = ["a", "b"] if number <= 101 else ["a"]
    return {"round": number, "agents": agents, "rejected": [], "sites": {"a": {"seconds": 0.1}}, **figures}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("state")
    store = JobStore(BlobStore(Sqlite(folder / "fedge.db", is_new=True), folder))
    job = parse_job(b"name = 'long'\ntask = 'a:B'\ndataset = 'd'\nrounds = 999")
    stored = store.add(job, {"bundle": Blob.of(b"bundle")}, "me")
    for number in range(ROUNDS + 1):
        store.commit(stored.id, job, Checkpoint(number, {"model": Blob.of(b"model")}, {}), record(number))
    return store


@pytest.mark.parametrize(("latest", "shown"), [(None, ROUNDS), (10, 10), (999, ROUNDS)])
def test_the_summary_covers_every_round_however_few_are_shown(store, latest, shown):
    view = views.job(SimpleNamespace(jobs=store), store.find("long"), None, latest=latest)
    view = json.loads(views.job_json(view))
    assert view["rounds"] == [record(number) for number in range(ROUNDS - shown + 1, ROUNDS + 1)]
    assert view["summary"]["bytes_up"] == ROUNDS * (ROUNDS + 1) // 2
    assert view["summary"]["time"] == {"training": 20.5}
    assert view["summary"]["agents"]["a"] == {"rounds": ROUNDS, "missed": 0, "seconds": 20.5}


def test_a_headline_needs_no_rounds(store):
    view = views.job(SimpleNamespace(jobs=store), store.find("long"), None, latest=0)
    assert (view["round"], view["rounds"], "summary" in view) == (ROUNDS, [], False)


def test_each_agents_last_round(store):
    job = store.find("long").id
    assert store.last_counted(job) == {"a": ROUNDS, "b": 101}
    assert store.last_counted(job, 100) == {"a": 100, "b": 100}
