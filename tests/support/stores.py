"""A coordinator's state folder with jobs in it, made with no daemon."""

import random

from fedge.blob import Blob
from fedge.job import parse_job
from fedge_coordinator import installation
from fedge_coordinator.rounds.plan import Checkpoint
from fedge_coordinator.store.jobs import JobStore

LARGE = 70_000


def noise(size, seed=0):
    return Blob.of(random.Random(seed).randbytes(size))


def a_job(more=""):
    return parse_job(f'name = "j"\ntask = "task:Job"\ndataset = "d"\nrounds = 99\n{more}'.encode())


def new_installation(folder):
    installation.initialise(folder, {"hosts": ["127.0.0.1"]})
    return folder


def add_job(blobs, rounds=5, size=LARGE, more=""):
    """The model of round N is `noise(size, N)`."""
    store, job = JobStore(blobs), a_job(more)
    job_id = store.add(job, {"bundle": noise(10)}, "me").id
    for number in range(rounds + 1):
        commit(store, job_id, job, number, size)
    store.set_state(job_id, "completed", "done")
    return job_id


def commit(store, job_id, job, number, size=LARGE):
    store.commit(job_id, job, Checkpoint(number, {"model": noise(size, number)}), {"round": number, "metrics": {}})


def flip(path, offset=-1):
    with path.open("r+b") as file:
        file.seek(offset % path.stat().st_size)
        (byte,) = file.read(1)
        file.seek(-1, 1)
        file.write(bytes([byte ^ 8]))


def files_in(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
