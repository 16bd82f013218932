"""The work that the agent holds. One piece runs at a time, first come first served, whatever the link is doing."""

import asyncio
import json
import logging
import shutil
import time
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import TYPE_CHECKING

from fedge.daemon.logs import about
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.exchange.work import MASKING
from fedge.link.identity import Identity
from fedge.text import duration
from fedge.v1 import fleet_pb2 as pb
from fedge.worker.device_state import collect_kept
from fedge.worker_messages import Request, WorkFailed
from fedge_agent import metrics, vetting
from fedge_agent.config import Config
from fedge_agent.connection import Connection, TooLate
from fedge_agent.job_folder import SAFE_ID, Code, Finished, JobFolder
from fedge_agent.limits import Limits
from fedge_agent.transfers import Held, Transfers
from fedge_agent.workers import Workers

if TYPE_CHECKING:
    from fedge_agent.privacy_filter import PrivacyFilter

log = logging.getLogger(__name__)


class Assignments:
    def __init__(
        self,
        state_dir: Path,
        config: Callable[[], Config],
        limits: Limits,
        workers: Workers,
        identity: Callable[[], Identity],
    ) -> None:
        self.held: dict[str, Held] = {}
        self._state_dir, self._config, self._limits, self._workers = state_dir, config, limits, workers
        self._folders: dict[str, JobFolder] = {}
        self._guards: dict[str, PrivacyFilter] = {}
        self._identity = identity
        self.turn, self._transfers = asyncio.Lock(), Transfers(limits)
        self._tasks: set[asyncio.Task[None]] = set()

    def take(self, connection: Connection, message: pb.CoordinatorMessage) -> None:
        match message.WhichOneof("kind"):
            case "assignment":
                self._accept(connection, message.assignment)
            case "withdrawal":
                self._withdraw(message.withdrawal)
            case "job_ended":
                self._end_jobs({message.job_ended.job} & self._jobs())
            case "welcome":
                self._end_jobs(self._jobs() - set(message.welcome.jobs))

    def decline_unfinished(self, reason: str) -> None:
        for held in list(self.held.values()):
            folder = self._folders.get(held.assignment.job)
            if not (folder and folder.finished(held.assignment)):
                self._drop(held)
                failure = pb.Failure(assignment=held.assignment.id, reason=reason, declined=True)
                held.connection.send(pb.AgentMessage(failure=failure))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        for job_id in self._folders:
            self._workers.end(job_id)

    def _accept(self, connection: Connection, assignment: pb.Assignment) -> None:
        names = [assignment.id, assignment.job, *(blobs := _blobs(assignment))]
        if not all(map(SAFE_ID.fullmatch, names)):
            raise FedgeError("an assignment's ids become file names here, so they must be hexadecimal")
        if not (held := self.held.get(assignment.id)):
            for other in [held for held in self.held.values() if held.assignment.job == assignment.job]:
                self._drop(other)
            self.held[assignment.id] = held = Held(assignment, blobs, connection)
            held.task = self._start(self._see_through(held))
        held.connection = connection
        held.asked.set()

    def _withdraw(self, withdrawal: pb.Withdrawal) -> None:
        if held := self.held.get(withdrawal.assignment):
            self._drop(held)
        if withdrawal.rejected_because:
            for folder in self._folders.values():
                if folder.forget_results(assignment_id=withdrawal.assignment):
                    log.warning("the coordinator rejected a result: %s", withdrawal.rejected_because)

    def _jobs(self) -> set[str]:
        on_disk = {path.name for path in (self._state_dir / "work").glob("*")}
        return on_disk | {held.assignment.job for held in self.held.values()}

    def _end_jobs(self, job_ids: set[str]) -> None:
        for held in [held for held in self.held.values() if held.assignment.job in job_ids]:
            self._drop(held)
        for job_id in job_ids:
            self._workers.end(job_id)
            self._folders.pop(job_id, None)
            self._guards.pop(job_id, None)
            shutil.rmtree(self._state_dir / "work" / job_id, ignore_errors=True)
        if job_ids:
            collect_kept(self._state_dir, unfinished=self._jobs())

    def _start(self, work: Awaitable[None]) -> asyncio.Task[None]:
        task = asyncio.ensure_future(work)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task

    def _drop(self, held: Held) -> None:
        del self.held[held.assignment.id]
        if held.task:
            held.task.cancel()

    async def _see_through(self, held: Held) -> None:
        try:
            try:
                await self._transfers.hand_in(held, await self._finish(held))
            except (FedgeError, OSError) as error:
                await self._transfers.report(held, self._failure(held.assignment, error))
        except TooLate:
            pass
        finally:
            if self.held.get(held.assignment.id) is held:
                del self.held[held.assignment.id]

    async def _finish(self, held: Held) -> Finished:
        assignment = held.assignment
        if assignment.job not in self._folders:
            self._folders[assignment.job] = JobFolder(self._state_dir, assignment.job)
        folder = self._folders[assignment.job]
        # A step of a secure sum needs no worker, and others are waiting for it, so it does not queue.
        finished = None if assignment.kind == MASKING else await self._work(held, folder)
        code = folder.code or await self._transfers.fetch_code(held, folder)
        vetting.check_privacy(code, self._config())
        if finished and not code.privacy.is_on:
            return finished
        held.doing = "masking" if code.privacy.secure_aggregation else "clipping"
        for name in assignment.inputs.keys() & {"model", "letter"}:
            await self._transfers.fetch(held, assignment.inputs[name], folder)
        guard = self._guards.get(assignment.job) or await in_thread(self._new_guard, code, folder)
        return await in_thread(self._guards.setdefault(assignment.job, guard).take, assignment, finished)

    def _new_guard(self, code: Code, folder: JobFolder) -> "PrivacyFilter":
        from fedge_agent.privacy_filter import PrivacyFilter

        return PrivacyFilter(code.privacy, folder, self._identity)

    async def _work(self, held: Held, folder: JobFolder) -> Finished:
        assignment = held.assignment
        if finished := folder.finished(assignment):
            return finished
        async with self.turn:
            held.doing = "starting"
            if folder.may_have_saved(assignment) and (finished := await in_thread(folder.load_saved, assignment)):
                return finished
            vetting.check_may_start(held, folder, self._config(), self._limits)
            if assignment.kind == "train":
                folder.forget_results(before_round=assignment.round)
            folder.keep_only({*held.blobs, assignment.patch_base})
            code = folder.code or await self._transfers.fetch_code(held, folder)
            vetting.check_may_run(assignment, code, self._config(), self._state_dir)
            # Started before the download, so that torch loads meanwhile.
            worker = self._workers.get(assignment.job, code, self._config())
            if folder.can_patch(assignment):
                await self._transfers.patch_model(held, folder, worker)
                folder.keep_only(held.blobs)
            inputs = {name: await self._transfers.fetch(held, blob, folder) for name, blob in assignment.inputs.items()}
            vetting.check_may_run(assignment, code, self._config(), self._state_dir)
            return await self._compute(held, folder, code, inputs)

    async def _compute(self, held: Held, folder: JobFolder, code: Code, inputs: dict[str, Path | bytes]) -> Finished:
        assignment, started = held.assignment, time.monotonic()
        start = folder.kept.starting_point(assignment.kept_round, is_exact=bool(assignment.kept_work))
        if assignment.kind == "train":
            folder.kept.keep_only(start)
        if start.path:
            inputs["kept"] = start.path
        request = Request(
            assignment.kind,
            assignment.round,
            json.loads(assignment.options or "{}"),
            work=assignment.id,
            kept_work=assignment.kept_work,
            is_out_of_step=start.is_out_of_step,
        )
        held.doing, worker = "working", self._workers.get(assignment.job, code, self._config())
        # Its progress counts steps, which would tell how much data there is.
        held.worker = None if code.privacy.is_on else worker
        report = await worker.call(request, inputs, folder.outputs, assignment.stall_seconds)
        held.worker, seconds = None, time.monotonic() - started
        metrics.WORK.labels("done").inc()
        metrics.WORK_SECONDS.inc(seconds)
        if seconds > 0.1:
            said = (code.name, assignment.round, assignment.kind, duration(seconds))
            log.info("job %s: round %d: %s took %s", *said, extra=about(assignment.job, assignment.round))
        result = pb.Result(assignment=assignment.id, samples=report.samples, metrics=report.metrics, seconds=seconds)
        result.state_was_lost = report.state_was_lost
        if folder.is_quick_to_finish(seconds):
            return folder.finish(assignment, result)
        return await in_thread(folder.finish, assignment, result)

    def _failure(self, assignment: pb.Assignment, error: FedgeError | OSError) -> pb.Failure:
        failed = WorkFailed.of(error)
        metrics.WORK.labels(failed.fault).inc()
        said = (assignment.job, assignment.round, failed.in_full)
        log.warning("job %s: round %d: %s", *said, extra=about(assignment.job, assignment.round))
        reason = failed.in_full if self._config().share_logs else str(failed)
        return pb.Failure(assignment=assignment.id, reason=reason, declined=failed.fault.declines, fault=failed.fault)


def _blobs(assignment: pb.Assignment) -> dict[str, pb.Blob]:
    blobs = [assignment.bundle, *assignment.inputs.values(), *([assignment.patch] if assignment.patch_base else [])]
    return {blob.digest: blob for blob in blobs}
