"""Starts, pauses and ends jobs. Each job that is not paused has one runner."""

import asyncio
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress

from sqlalchemy.exc import DBAPIError

from fedge.blob import Blob
from fedge.daemon.service import release_memory
from fedge.daemon.threads import in_thread, stop
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.v1.fleet_pb2 import CoordinatorMessage, JobEnded, JobPaused
from fedge_coordinator.live.runner import Facilities, JobRunner
from fedge_coordinator.store.jobs import StoredJob

# The states that each order applies to, and the state that it leads to.
_ORDERS = {
    "pause": (("running",), "paused"),
    "resume": (("paused", "failed"), "running"),
    "abort": (("running", "paused"), "aborted"),
}


class Scheduler:
    def __init__(self, facilities: Facilities) -> None:
        self.runners: dict[str, JobRunner] = {}
        # Running and paused jobs: those whose work agents hold on to.
        self.unfinished: set[str] = set()
        self._with = facilities
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._one_order = asyncio.Lock()
        self._is_closed = False

    async def start(self) -> None:
        """Unfinished jobs go on."""
        for stored in await in_thread(self._with.store.all):
            self._follow(stored)

    async def submit(self, job: Job, files: Mapping[str, Blob], who: str) -> StoredJob:
        self._with.local_worker.check_allowed(job.task, files["bundle"].digest)
        # A restart must know whom to wait for, however soon it comes.
        await self._with.fleet.save_presence()
        stored = await in_thread(self._with.store.add, job, files, who)
        self._with.job_log.add(stored.id, "coordinator", f"submitted as {job.name} by {who}")
        self._follow(stored)
        return stored

    async def order(
        self, verb: str, id_or_name: str, who: str, rounds: int = 0, from_round: int | None = None
    ) -> StoredJob:
        """Pause, resume or abort. A resume may have a new total, or an earlier round. A repeat is no error."""
        is_amended = bool(rounds) or from_round is not None
        store, (applies_to, state) = self._with.store, _ORDERS[verb]
        async with self._one_order:
            stored = await in_thread(store.find, id_or_name)
            if stored.state == state and not is_amended:
                return stored
            await self._halt(stored.id)
            try:
                # Read again: the job may have ended while it was being halted.
                stored = await in_thread(store.find, stored.id)
                if stored.state == "aborted" if is_amended else stored.state not in applies_to:
                    hint = "; give it more with --rounds" if (verb, stored.state) == ("resume", "completed") else ""
                    raise FedgeError(f"cannot {verb} job {stored.id}: it is {stored.state}{hint}")
                reason = "" if state == "running" else f"{state} by {who}"
                if is_amended:
                    await in_thread(store.resume_anew, stored, rounds, from_round, who)
                else:
                    await in_thread(store.set_state, stored.id, state, reason, who, f"job {verb}")
                self._with.job_log.add(stored.id, "coordinator", reason or f"resumed by {who}")
                stored = await in_thread(store.find, stored.id)
            finally:
                self._follow(stored)
            return stored

    async def delete(self, job_ids: Sequence[str], who: str) -> None:
        # Or a line that is still on its way would outlast its job.
        with suppress(OSError, DBAPIError):
            await self._with.job_log.save()
        async with self._one_order:
            chosen = [await in_thread(self._with.store.find, job_id) for job_id in job_ids]
            check_have_ended(chosen)
            await in_thread(self._with.store.delete, chosen, who)

    async def drop_updates_of(self, agent: str) -> None:
        """Redo any uncommitted round that already holds this agent's update. The others deliver theirs again."""
        async with self._one_order:
            for runner in [runner for runner in self.runners.values() if runner.holds_update_of(agent)]:
                await self._halt((stored := runner.stored).id)
                try:
                    stored = await in_thread(self._with.store.find, stored.id)
                finally:
                    self._follow(stored)

    async def wait(self, job_id: str, seconds: float) -> None:
        """For that long, or until the job's runner ends."""
        task = self._tasks.get(job_id)
        await (asyncio.wait([task], timeout=seconds) if task else asyncio.sleep(seconds))

    async def close(self) -> None:
        self._is_closed = True
        for job_id in list(self._tasks):
            await self._halt(job_id)

    def _follow(self, stored: StoredJob) -> None:
        """Bring what runs into line with the stored state."""
        if stored.state not in ("running", "paused"):
            return self._release(stored.id)
        self.unfinished.add(stored.id)
        # An order may outlast the turn of a leader.
        if stored.state == "running" and not self._is_closed:
            self.runners[stored.id] = runner = JobRunner(stored, self._with)
            self._tasks[stored.id] = asyncio.create_task(self._run(runner))
        if stored.state == "paused":
            # A withdrawal alone would leave their workers warm.
            self._tell_all(CoordinatorMessage(job_paused=JobPaused(job=stored.id)))
        return None

    async def _run(self, runner: JobRunner) -> None:
        job_id = runner.stored.id
        self._with.job_log.add(job_id, "coordinator", await runner.run(), runner.round)
        del self.runners[job_id], self._tasks[job_id]
        self._release(job_id)

    async def _halt(self, job_id: str) -> None:
        if task := self._tasks.get(job_id):
            await stop(task)
            self.runners.pop(job_id, None)
            self._tasks.pop(job_id, None)

    def _release(self, job_id: str) -> None:
        shutil.rmtree(self._with.spool / job_id, ignore_errors=True)
        if job_id in self.unfinished:
            self.unfinished.remove(job_id)
            self._tell_all(CoordinatorMessage(job_ended=JobEnded(job=job_id)))
            release_memory()

    def _tell_all(self, message: CoordinatorMessage) -> None:
        for agent in list(self._with.fleet.sessions):
            self._with.fleet.send(agent, message)


def check_have_ended(jobs: Sequence[StoredJob]) -> None:
    for stored in (stored for stored in jobs if stored.state in ("running", "paused")):
        advice = f"end it first with `fedge job abort {stored.id}`"
        raise FedgeError(f"job {stored.id} is {stored.state}, so nothing was deleted; {advice}")
