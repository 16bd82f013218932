"""The work that the agent holds: taken, withdrawn, and answered for, whatever the link is doing."""

import asyncio
import logging
import shutil
from collections import defaultdict
from collections.abc import Callable, Coroutine
from pathlib import Path
from typing import Any

from fedge.daemon.logs import about
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.link.identity import Identity
from fedge.v1 import fleet_pb2 as pb
from fedge.worker.process import Worker
from fedge.worker_messages import Fault, WorkFailed
from fedge_agent import leftovers, metrics
from fedge_agent.budget import OverBudget
from fedge_agent.config import Config
from fedge_agent.connection import Connection, TooLate
from fedge_agent.job_folder import SAFE_ID
from fedge_agent.job_work import JobWork, Means
from fedge_agent.limits import Limits
from fedge_agent.transfers import Held, Transfers, blobs_of
from fedge_agent.turn import Turn
from fedge_agent.unexpected import system_fault
from fedge_agent.workers import Workers

log = logging.getLogger(__name__)


class Assignments:
    """It holds one assignment of a job at most."""

    def __init__(
        self,
        state_dir: Path,
        config: Callable[[], Config],
        limits: Limits,
        workers: Workers,
        identity: Callable[[], Identity],
    ) -> None:
        self.held: dict[str, Held] = {}
        self.turn = Turn()
        self._with = Means(state_dir, config, identity, limits, workers, Transfers(limits.budget), self.turn)
        self._jobs: dict[str, JobWork] = {}
        # For each job, why it was declined since its last result. It is asked again and again, and logs each once.
        self._declines: defaultdict[str, list[str]] = defaultdict(list)
        self._tasks: set[asyncio.Task[None]] = set()
        # A job that is resumed must not start from a file that is being trimmed.
        self._trimming = asyncio.Lock()

    def take(self, connection: Connection, message: pb.CoordinatorMessage) -> None:
        match message.WhichOneof("kind"):
            case "assignment":
                self._accept(connection, message.assignment)
            case "withdrawal":
                self._withdraw(message.withdrawal)
            case "job_paused":
                self._halt(message.job_paused.job)
            case "job_ended":
                if message.job_ended.job in self._job_ids():
                    self._end_jobs({message.job_ended.job})
            case "welcome":
                self._end_jobs(self._job_ids() - set(message.welcome.jobs))

    def heartbeat(self) -> list[pb.Heartbeat.Held]:
        return [self._beat(held) for held in self.held.values()]

    def doing(self) -> list[str]:
        work = [
            f"job {beat.job}, round {beat.round}: {self.held[beat.assignment].assignment.kind} ({beat.progress})"
            for beat in self.heartbeat()
        ]
        return work + [f"job {job_id}: {reasons[-1]}" for job_id, reasons in self._declines.items()]

    def decline_unfinished(self, reason: str) -> None:
        for held in list(self.held.values()):
            job = self._jobs.get(held.assignment.job)
            if not (job and job.folder.finished(held.assignment)):
                self._drop(held)
                failure = pb.Failure(assignment=held.assignment.id, reason=reason, declined=True, fault=Fault.UNFIT)
                held.connection.send(pb.AgentMessage(failure=failure))

    async def forget_all(self) -> None:
        """Every job's work, and all that was kept of it."""
        self._end_jobs(self._job_ids())
        async with self._trimming:
            await in_thread(leftovers.remove_jobs, self._with.state_dir, leftovers.kept_jobs(self._with.state_dir))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for job_id in self._jobs:
            self._with.workers.end(job_id)

    def _beat(self, held: Held) -> pb.Heartbeat.Held:
        assignment, job = held.assignment, self._jobs.get(held.assignment.job)
        beat = pb.Heartbeat.Held(assignment=assignment.id, job=assignment.job, round=assignment.round)
        beat.progress = (job and job.progress) or held.doing
        beat.is_stalled = bool(job and job.worker and job.worker.is_stalled)
        return beat

    def _accept(self, connection: Connection, assignment: pb.Assignment) -> None:
        blobs = {blob.digest: blob for blob in blobs_of(assignment)}
        if not all(map(SAFE_ID.fullmatch, [assignment.id, assignment.job, *blobs])):
            raise FedgeError("an assignment's ids become file names here, so they must be hexadecimal")
        try:
            held = self.held.get(assignment.id) or self._start(Held(assignment, blobs, connection))
        except Exception as error:
            return connection.send(pb.AgentMessage(failure=self._failure(assignment, error)))
        held.connection = connection
        return held.asked.set()

    def _start(self, held: Held) -> Held:
        self._drop_work_of(held.assignment.job)
        self.held[held.assignment.id] = held
        held.task = self._in_background(self._see_through(held))
        return held

    def _in_background(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _withdraw(self, withdrawal: pb.Withdrawal) -> None:
        if held := self.held.get(withdrawal.assignment):
            self._drop(held)
        if not (reason := withdrawal.rejected_because):
            return
        if held and self._busy_worker(job_id := held.assignment.job):
            log.warning("job %s: ending its worker, as the coordinator left it out: %s", job_id, reason)
            self._with.workers.end(job_id)
        for job in self._jobs.values():
            if job.folder.forget_results(assignment_id=withdrawal.assignment):
                log.warning("the coordinator rejected a result: %s", reason)

    def _job_ids(self) -> set[str]:
        on_disk = {path.name for path in (self._with.state_dir / "work").glob("*")}
        return on_disk | self._declines.keys() | {held.assignment.job for held in self.held.values()}

    def _halt(self, job_id: str) -> None:
        self._drop_work_of(job_id)
        self._with.workers.end(job_id)
        self._declines.pop(job_id, None)

    def _end_jobs(self, job_ids: set[str]) -> None:
        for job_id in job_ids:
            self._halt(job_id)
            self._jobs.pop(job_id, None)
            shutil.rmtree(self._with.state_dir / "work" / job_id, ignore_errors=True)
        self._in_background(self._trim_ended_jobs())

    async def _trim_ended_jobs(self) -> None:
        async with self._trimming:
            await in_thread(leftovers.trim_ended_jobs, self._with.state_dir, self._job_ids())

    def _drop_work_of(self, job_id: str) -> None:
        for held in [held for held in self.held.values() if held.assignment.job == job_id]:
            self._drop(held)

    def _drop(self, held: Held) -> None:
        """Its worker stays, and what has been downloaded."""
        del self.held[held.assignment.id]
        if held.task:
            held.task.cancel()
        if worker := self._busy_worker(held.assignment.job):
            worker.withdraw()

    def _busy_worker(self, job_id: str) -> Worker | None:
        job = self._jobs.get(job_id)
        return job.worker if job and job.worker and job.worker.is_busy else None

    async def _see_through(self, held: Held) -> None:
        job_id, transfers = held.assignment.job, self._with.transfers
        try:
            if job_id not in self._jobs:
                async with self._trimming:
                    self._jobs[job_id] = JobWork(job_id, self._with)
            await transfers.hand_in(held, await self._jobs[job_id].finish(held))
            self._declines.pop(job_id, None)
        except TooLate:
            pass
        except Exception as error:
            await transfers.report(held, self._failure(held.assignment, error))
        finally:
            self._with.limits.budget.release(held)
            if self.held.get(held.assignment.id) is held:
                del self.held[held.assignment.id]

    def _failure(self, assignment: pb.Assignment, error: Exception) -> pb.Failure:
        place = f"job {assignment.job}: round {assignment.round}"
        failed = WorkFailed.of(error) if isinstance(error, FedgeError | OSError) else system_fault(error, place)
        metrics.WORK.labels(failed.fault).inc()
        said, is_decline = failed.in_full, failed.fault.declines
        if isinstance(failed, OverBudget):
            said = f"sitting out: {failed.why}"
        if said not in self._declines.get(assignment.job, ()):
            log.warning("%s: %s", place, said, extra=about(assignment.job, assignment.round))
            if is_decline:
                self._declines[assignment.job].append(said)
        reason = failed.in_full if self._with.config().share_logs else str(failed)
        return pb.Failure(assignment=assignment.id, reason=reason, declined=is_decline, fault=failed.fault)
