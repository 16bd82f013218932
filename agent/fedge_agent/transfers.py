"""Brings an assignment's inputs and takes its result, over whichever connection is alive."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.link.transfer import Corrupt
from fedge.v1 import fleet_pb2 as pb
from fedge.worker.process import Worker
from fedge.worker_messages import Fault, Request, WorkFailed
from fedge_agent import metrics
from fedge_agent.budget import Budget
from fedge_agent.connection import Connection, LinkLost
from fedge_agent.job_folder import Code, Finished, JobFolder

log = logging.getLogger(__name__)

_CORRUPT_TRIES = 3


@dataclass(eq=False)
class Held:
    assignment: pb.Assignment
    # All that it names, by digest.
    blobs: dict[str, pb.Blob]
    # The connection on which the coordinator last asked for it. Its transfers wait for one that is alive.
    connection: Connection
    asked: asyncio.Event = field(default_factory=asyncio.Event)
    doing: str = "queued"
    # Its download is spread over days.
    leaves_room: bool = False
    task: asyncio.Task[None] | None = None


def blobs_of(assignment: pb.Assignment) -> list[pb.Blob]:
    return [assignment.bundle, *assignment.inputs.values(), *([assignment.patch] if assignment.patch_base else [])]


class Transfers:
    def __init__(self, budget: Budget) -> None:
        self._budget, self._upload_turn = budget, asyncio.Lock()

    def take_inline(self, assignment: pb.Assignment, folder: JobFolder) -> None:
        """They have come unasked, so they are kept and counted even if the work is declined."""
        for blob in blobs_of(assignment):
            if not folder.has(blob.digest) and Blob.of(data := blob.data).digest == blob.digest:
                folder.mark_whole(blob.digest, data)
                self._budget.spend(int(min(len(data), self._budget.left())))
                metrics.PAYLOAD_BYTES.labels("down").inc(len(data))

    async def fetch_code(self, held: Held, folder: JobFolder) -> Code:
        bundle = held.assignment.bundle
        return await in_thread(folder.unpack, Blob(bundle.digest, bundle.size, await self.fetch(held, bundle, folder)))

    async def patch_model(self, held: Held, folder: JobFolder, worker: Worker) -> None:
        """The worker does it, which keeps NumPy out of the daemon. What it makes must have the model's digest."""
        assignment, digest = held.assignment, held.assignment.inputs["model"].digest
        inputs = {
            "model": folder.source(assignment.patch_base),
            "patch": await self.fetch(held, assignment.patch, folder),
        }
        try:
            await worker.call(Request("patch"), inputs, {"result": folder.spare_blob}, assignment.stall_seconds)
        except WorkFailed as error:
            log.warning("job %s: fetching the whole model, as patching failed: %s", assignment.job, error.in_full)
            return
        if (await in_thread(Blob.from_file, folder.spare_blob)).digest == digest:
            folder.mark_whole(digest, folder.spare_blob.replace(folder.blob_path(digest)))

    async def fetch(self, held: Held, blob: pb.Blob, folder: JobFolder) -> Path | bytes:
        if not folder.has(digest := blob.digest):
            path, count = folder.blob_path(digest), partial(self._count, held)
            allow = partial(self._budget.reserve_part, held, leaves_room=held.leaves_room)
            await self._transfer(
                held, lambda link: link.download(held.assignment.id, blob, path, folder.spare_blob, allow, count)
            )
            folder.mark_whole(digest, path)
        return folder.source(digest)

    async def hand_in(self, held: Held, finished: Finished) -> None:
        result, payload, count = finished.result, finished.payload, partial(self._count, held)
        allow = partial(self._budget.reserve, held)

        async def deliver(connection: Connection) -> None:
            if connection.can_inline(payload, held.assignment):
                held.asked.clear()
                allow(payload.size)
                return connection.send_whole(result, payload, count)
            async with self._upload_turn:
                held.asked.clear()
                return await connection.upload(result, payload, allow, count)

        held.doing = "waiting to upload"
        await self._transfer(held, deliver)
        # Asked again while it was being delivered: the coordinator has started that exchange anew.
        while held.asked.is_set():
            await self._transfer(held, deliver)

    async def report(self, held: Held, failure: pb.Failure) -> None:
        (await self._connection_of(held)).send(pb.AgentMessage(failure=failure))

    async def _transfer(self, held: Held, move: Callable[[Connection], Awaitable[None]]) -> None:
        """Try until it is through. Each try goes on from where the last one got to."""
        tries_left = _CORRUPT_TRIES
        while True:
            try:
                return await move(await self._connection_of(held))
            except LinkLost:
                continue
            except Corrupt as error:
                if not (tries_left := tries_left - 1):
                    raise WorkFailed(Fault.SYSTEM, f"system fault: {error}") from None

    async def _connection_of(self, held: Held) -> Connection:
        while held.connection.lost.done():
            held.asked.clear()
            await held.asked.wait()
        return held.connection

    def _count(self, held: Held, direction: str, length: int, done: float) -> None:
        held.doing = f"{direction}loading, {done:.0%}"
        self._budget.spend(length, held)
        metrics.PAYLOAD_BYTES.labels(direction).inc(length)
