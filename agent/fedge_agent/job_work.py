"""Carries out one job's assignments, from their inputs to a result that may leave the device."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from fedge.daemon.logs import about
from fedge.daemon.threads import in_thread
from fedge.exchange.work import MASKING
from fedge.link.identity import Identity
from fedge.text import duration
from fedge.v1 import fleet_pb2 as pb
from fedge.worker.process import Worker
from fedge.worker_messages import Request
from fedge_agent import metrics, vetting
from fedge_agent.budget import OverBudget
from fedge_agent.config import Config
from fedge_agent.job_folder import Code, Finished, JobFolder
from fedge_agent.limits import Limits
from fedge_agent.rationing import Rationing
from fedge_agent.transfers import Held, Transfers
from fedge_agent.turn import Turn
from fedge_agent.workers import Workers

if TYPE_CHECKING:
    from fedge_agent.privacy_filter import PrivacyFilter

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Means:
    """What all jobs on the device share."""

    state_dir: Path
    config: Callable[[], Config]
    identity: Callable[[], Identity]
    limits: Limits
    workers: Workers
    transfers: Transfers
    turn: Turn


class JobWork:
    def __init__(self, job_id: str, means: Means) -> None:
        self.folder = JobFolder(means.state_dir, job_id)
        # The latest. If it is busy, then with the job's one held assignment, or with withdrawn work before that.
        self.worker: Worker | None = None
        self._job_id, self._with, self._rationing = job_id, means, Rationing(means.limits.budget)
        self._guard: PrivacyFilter | None = None
        # A withdrawn assignment's thread may still be at the job's files when the next one comes.
        self._files = asyncio.Lock()

    @property
    def progress(self) -> str:
        """It counts steps, which under [privacy] would tell how much data there is."""
        is_shown = self.folder.code and not self.folder.code.privacy.is_on
        return self.worker.progress if self.worker and is_shown else ""

    async def finish(self, held: Held) -> Finished:
        assignment, folder, transfers = held.assignment, self.folder, self._with.transfers
        async with self._files:
            transfers.take_inline(assignment, folder)
            # A step of a secure sum needs no worker, and others are waiting for it, so it does not queue.
            finished = None if assignment.kind == MASKING else folder.finished(assignment) or await self._work(held)
            code = folder.code or await transfers.fetch_code(held, folder)
            vetting.check_privacy(code, self._with.config())
            if finished and not code.privacy.is_on:
                return finished
            held.doing = "masking" if code.privacy.secure_aggregation else "clipping"
            for name in assignment.inputs.keys() & {"model", "letter"}:
                await transfers.fetch(held, assignment.inputs[name], folder)
            self._guard = self._guard or await in_thread(self._new_guard, code)
            return await in_thread(self._guard.take, assignment, finished)

    def _new_guard(self, code: Code) -> "PrivacyFilter":
        from fedge_agent.privacy_filter import PrivacyFilter

        return PrivacyFilter(code.privacy, self.folder, self._with.identity)

    async def _work(self, held: Held) -> Finished:
        assignment, folder, transfers = held.assignment, self.folder, self._with.transfers
        if self.worker and self.worker.is_busy:
            # Until then it may read the inputs and write the outputs, whose files are about to be used again.
            held.doing = "waiting for its worker to leave withdrawn work"
            await self.worker.until_idle()
            held.doing = "queued"
        if folder.may_have_saved(assignment) and (finished := await in_thread(folder.load_saved, assignment)):
            return finished
        if assignment.kind == "train":
            folder.forget_results(before_round=assignment.round)
        folder.keep_only({*held.blobs, assignment.patch_base})
        vetting.check_may_start(assignment, self._with.limits)
        while not self._fits_the_budget(held):
            await self._fetch_todays_part(held)
        async with self._with.turn:
            held.doing = "starting"
            code = await self._vetted_code(held)
            # Started before the download, so that torch loads meanwhile.
            worker = await self._take_worker(code)
            if folder.can_patch(assignment):
                await transfers.patch_model(held, folder, worker)
                folder.keep_only(held.blobs)
            inputs = {name: await transfers.fetch(held, blob, folder) for name, blob in assignment.inputs.items()}
            return await self._compute(held, await self._vetted_code(held), inputs)

    def _fits_the_budget(self, held: Held) -> bool:
        assignment = held.assignment
        if not self._with.limits.budget.is_limited:
            return True
        # A compressed update is far below its limit, so there the last one is the better guess.
        if assignment.kind == "train" and "codec" not in _options(assignment):
            self._rationing.update_bytes = assignment.max_result_bytes
        blobs = self._needed(held)
        return self._rationing.admit(held, assignment.kind, blobs, sum(map(self.folder.missing_bytes, blobs)))

    def _needed(self, held: Held) -> list[pb.Blob]:
        assignment = held.assignment
        needless = assignment.inputs["model"] if self.folder.can_patch(assignment) else assignment.patch
        return [blob for digest, blob in held.blobs.items() if digest != needless.digest]

    async def _fetch_todays_part(self, held: Held) -> None:
        """Outside the turn, and with no worker: small jobs go on meanwhile."""
        held.leaves_room = True
        with suppress(OverBudget):
            await self._vetted_code(held)
            for blob in self._needed(held):
                await self._with.transfers.fetch(held, blob, self.folder)
        held.leaves_room = False

    async def _vetted_code(self, held: Held) -> Code:
        code = self.folder.code or await self._with.transfers.fetch_code(held, self.folder)
        vetting.check_may_run(held.assignment, code, self._with.config(), self._with.state_dir)
        return code

    async def _take_worker(self, code: Code) -> Worker:
        await self._with.turn.take()
        self.worker = self._with.turn.worker = self._with.workers.get(self._job_id, code, self._with.config())
        return self.worker

    async def _compute(self, held: Held, code: Code, inputs: dict[str, Path | bytes]) -> Finished:
        assignment, folder, worker = held.assignment, self.folder, await self._take_worker(code)
        started = time.monotonic()
        start = folder.kept.starting_point(assignment.kept_round, is_exact=bool(assignment.kept_work))
        request = Request(
            assignment.kind,
            assignment.round,
            _options(assignment),
            work=assignment.id,
            kept_work=assignment.kept_work,
            is_out_of_step=start.is_out_of_step,
        )
        held.doing = "working"
        report = await worker.call(request, inputs | start.inputs, folder.outputs, assignment.stall_seconds)
        if assignment.kind == "train":
            folder.kept.keep_only(start)
        seconds = time.monotonic() - started
        metrics.WORK.labels("done").inc()
        metrics.WORK_SECONDS.inc(seconds)
        if seconds > 0.1:
            said = (code.name, assignment.round, assignment.kind, duration(seconds))
            log.info("job %s: round %d: %s took %s", *said, extra=about(assignment.job, assignment.round))
        result = pb.Result(assignment=assignment.id, samples=report.samples, metrics=report.metrics, seconds=seconds)
        result.state_was_lost = report.state_was_lost
        if folder.is_quick_to_finish(seconds):
            finished = folder.finish(assignment, result)
        else:
            finished = await in_thread(folder.finish, assignment, result)
        if assignment.kind == "train":
            self._rationing.update_bytes = finished.payload.size
        return finished


def _options(assignment: pb.Assignment) -> dict[str, object]:
    options: dict[str, object] = json.loads(assignment.options or "{}")
    return options
