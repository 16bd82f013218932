"""Stand by, lead when the lock is free, and stand by again when the database is lost."""

import asyncio
import logging
import time
from collections.abc import Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Any

from fedge.daemon.threads import in_thread
from fedge.errors import BadInput
from fedge_coordinator.cluster import credentials
from fedge_coordinator.cluster.sharing import Sharing
from fedge_coordinator.role import Role
from fedge_coordinator.store.blobs import BlobStore
from fedge_coordinator.store.database import NotLeading, storage_trouble

if TYPE_CHECKING:
    from fedge_coordinator.store.bucket_blobs import BucketBlobs

log = logging.getLogger(__name__)

_TRY_SECONDS, _RECONNECT_SECONDS, _WATCH_SECONDS, _CHORE_SECONDS = 0.5, 1.0, 0.1, 1.0
# A busy event loop keeps the lead, and one that hangs for this long does not.
_HUNG_SECONDS = 8.0
# Jobs that wait for a silent bucket each hold one, and must leave some for calls.
_THREADS = 32


class Leadership:
    def __init__(self, state_dir: Path, role: Role, lead: Callable[[BlobStore], Coroutine[Any, Any, None]]) -> None:
        self._state_dir, self._role, self._lead = state_dir, role, lead
        self._seen_at = time.monotonic()

    async def take(self) -> None:
        asyncio.get_running_loop().set_default_executor(ThreadPoolExecutor(_THREADS))
        while True:
            try:
                await self._one_session()
            except Exception as error:
                if not (trouble := _problem(error)):
                    raise
                self._role.stand_by(trouble)
            await asyncio.sleep(_RECONNECT_SECONDS)

    async def _one_session(self) -> None:
        # Read each time, so that a new password needs no restart.
        cluster = credentials.read(self._state_dir)
        blobs = await in_thread(cluster.connect, self._state_dir)
        try:
            sharing = Sharing(blobs.database, cluster.key)
            while not await in_thread(self._try_to_lead, blobs, sharing):
                self._role.stand_by()
                await asyncio.sleep(_TRY_SECONDS)
            self._role.take_over()
            await self._lead_until_lost(blobs, sharing)
        finally:
            await in_thread(blobs.database.close)

    def _try_to_lead(self, blobs: "BucketBlobs", sharing: Sharing) -> bool:
        blobs.database.depose_if_silent()
        # Settings that do not load here are as good a reason not to lead as a database that is empty.
        sharing.synchronise(self._state_dir)
        self._seen_at = time.monotonic()
        return blobs.database.try_to_lead(lambda: time.monotonic() - self._seen_at < _HUNG_SECONDS)

    async def _lead_until_lost(self, blobs: "BucketBlobs", sharing: Sharing) -> None:
        async def lead() -> None:
            await in_thread(blobs.database.upgrade)
            await in_thread(sharing.synchronise, self._state_dir)
            tasks.append(asyncio.create_task(_repeat("clear old files", blobs.tidy)))
            tasks.append(asyncio.create_task(_repeat("share the settings", sharing.synchronise, self._state_dir)))
            await self._lead(blobs)

        tasks = [asyncio.create_task(lead())]
        try:
            while not blobs.database.lost:
                self._seen_at = time.monotonic()
                await asyncio.sleep(_WATCH_SECONDS)
                for task in filter(asyncio.Task.done, tasks):
                    task.result()
            self._role.stand_by(blobs.database.lost)
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


async def _repeat(what: str, chore: Callable[..., None], *arguments: object) -> None:
    said = ""
    while True:
        try:
            await in_thread(chore, *arguments)
            said = ""
        except NotLeading:
            return
        except Exception as error:
            if not (problem := _problem(error)):
                raise
            if problem != said:
                log.warning("cannot %s: %s", what, said := problem)
        await asyncio.sleep(_CHORE_SECONDS)


def _problem(error: Exception) -> str | None:
    """Words for what time or the owner may mend while the daemon runs."""
    return str(error) if isinstance(error, BadInput) else storage_trouble(error)
