"""A daemon stays right when one read or write fails, and does not fill its own disk."""

import asyncio
import errno
import itertools
import os
from pathlib import Path
from types import SimpleNamespace

import pytest

from fedge.blob import Blob
from fedge.exchange.script import Ask
from fedge.exchange.who import Sample
from fedge.exchange.work import MASKING, Work
from fedge.link.transfer import Arrival
from fedge.worker.process import Worker
from fedge.worker_messages import Request, Setup
from fedge_coordinator.live.assignments import Assignments
from fedge_coordinator.live.job_log import JobLog
from fedge_coordinator.live.runner import Facilities
from fedge_coordinator.live.scheduler import Scheduler
from fedge_coordinator.live.spool import Spool
from fedge_coordinator.store.database import storage_trouble


def failing(*_):
    raise OSError(errno.ENOSPC, "No space left on device")


def test_log_lines_that_could_not_be_saved_are_saved_later():
    store, saved = SimpleNamespace(add_logs=failing), []

    async def scenario():
        log = JobLog(store)
        log.add("j", "coordinator", "resumed")
        log.add("j", "coordinator", "paused: the disk is full")
        with pytest.raises(OSError, match="No space"):
            await log.save()
        log.add("j", "a", "later")
        store.add_logs = saved.extend
        await log.save()

    asyncio.run(scenario())
    assert [line["text"] for line in saved] == ["resumed", "paused: the disk is full", "later"]


def test_a_job_that_is_halted_to_drop_an_update_runs_again_though_the_store_fails(tmp_path):
    store = SimpleNamespace(all=lambda: [SimpleNamespace(id="j", state="running")], find=failing)

    async def scenario():
        fleet = SimpleNamespace(settled=asyncio.Event())
        scheduler = Scheduler(Facilities(store, fleet, None, JobLog(store), tmp_path))
        await scheduler.start()
        (first := scheduler.runners["j"]).holds_update_of = lambda agent: True
        with pytest.raises(OSError, match="No space"):
            await scheduler.drop_updates_of("a")
        assert scheduler.runners["j"] is not first

    asyncio.run(scenario())


def test_a_worker_whose_output_cannot_be_opened_is_idle(tmp_path):
    async def scenario():
        worker = Worker(Setup(str(tmp_path), str(tmp_path / "scratch")), print)
        try:
            with pytest.raises(FileNotFoundError):
                await worker.call(Request("probe"), {}, {"result": tmp_path / "absent" / "result"})
            assert not worker.is_busy
        finally:
            worker.close()

    asyncio.run(scenario())


def test_the_tries_of_a_secure_sum_take_the_room_of_one_even_across_restarts(tmp_path):
    for attempt in "123":
        context = SimpleNamespace(id="j", spool=Spool(tmp_path))
        for step, agent in itertools.product(("masked", "unmask"), "ab"):
            ask = Ask(Work(MASKING, 1, options={"sum": attempt, "step": step}), Sample(1))
            blob = Blob.of(f"{attempt} {step}".encode())
            path, spare = Assignments(context, ask, None, 0).upload_file(agent, blob.digest)
            with Arrival(path, blob.digest, blob.size, spare) as arrival:
                arrival.append(blob.read())
                arrival.finish()
    assert sorted(path.read_text() for path in tmp_path.iterdir()) == ["3 masked"] * 2 + ["3 unmask"] * 2


@pytest.mark.parametrize(
    ("method", "is_storage"),
    [
        (lambda: Path("/no/such/table").read_text(), False),
        (lambda: Blob.from_file(Path("/no/such/table")), False),
        (lambda: os.read(-1, 1), False),
        (lambda: Blob("", 1, Path("/proc/self/mem")).read(), True),
        (failing, True),
    ],
)
def test_a_plug_in_s_own_trouble_is_not_the_storage_s(method, is_storage):
    with pytest.raises(OSError, match="Errno") as raised:
        method()
    assert bool(storage_trouble(raised.value)) == is_storage
