"""Brings a version's files, within the owner's byte budget. One that is over a day's budget comes over several."""

import shutil
import time
from collections.abc import Callable
from pathlib import Path

from fedge import text
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.link.transfer import Arrival, Corrupt, bytes_arrived
from fedge.v1.fleet_pb2 import Blob
from fedge.v1.rollout_pb2 import Release
from fedge_agent import metrics
from fedge_agent.budget import OverBudget
from fedge_agent.connection import Connection, LinkLost
from fedge_agent.models.resources import NotYet, Resources

_CORRUPT_TRIES = 3
_SPARE_BYTES = 2**20
_PROGRESS_SECONDS = 2.0


class Fetcher:
    def __init__(self, resources: Resources, release: Release, on_progress: Callable[[str], None]) -> None:
        self._resources, self._release, self._on_progress = resources, release, on_progress
        self._whole: set[Path] = set()
        self._next_progress = 0.0

    async def fetch(self, name: str, folder: Path) -> Path:
        try:
            return await self._fetch(name, folder)
        except OverBudget as error:
            raise NotYet(error.why) from None
        finally:
            self._resources.limits.budget.release(self)

    async def _fetch(self, name: str, folder: Path) -> Path:
        blob, path = self._release.files[name], folder / name
        # Unpacking a model with external data cuts its end off.
        if path in self._whole and path.exists() and path.stat().st_size == blob.size:
            return path
        # Before the file is opened, which hashes what it has so far.
        if bytes_arrived(path, blob.size) < blob.size:
            self._check_may_fetch(blob, path)
        for _ in range(_CORRUPT_TRIES):
            try:
                async with self._resources.download_turn:
                    await self._try(blob, path)
            except Corrupt:
                continue
            self._whole.add(path)
            return path
        raise FedgeError(f"the download of its {name} did not match its hash, {_CORRUPT_TRIES} times over")

    async def _try(self, blob: Blob, path: Path) -> None:
        with await in_thread(Arrival, path, blob.digest, blob.size) as arrival:
            while arrival.offset < blob.size:
                connection, allowed = self._check_may_fetch(blob, path)
                await connection.fetch_model(self._release.id, blob, arrival, arrival.offset + allowed, self._count)
            arrival.finish()

    def _check_may_fetch(self, blob: Blob, path: Path) -> tuple[Connection, int]:
        """Over what, and how many bytes."""
        resources, config = self._resources, self._resources.config()
        if not resources.connection or resources.connection.lost.done():
            raise LinkLost
        budget, missing = resources.limits.budget, blob.size - bytes_arrived(path, blob.size)
        # A device with no dataset has no jobs to leave room for.
        allowed = budget.reserve_part(self, missing, leaves_room=bool(config.datasets) and missing > budget.left(self))
        # Half a download that fills the disk would stop training too.
        there = path.stat().st_blocks * 512 if path.exists() else 0
        if blob.size - there + _SPARE_BYTES > shutil.disk_usage(path.parent).free:
            raise NotYet(f"its disk has no room for {text.size(blob.size)}")
        return resources.connection, allowed

    def _count(self, direction: str, length: int, done: float) -> None:
        self._resources.limits.budget.spend(length, self)
        metrics.PAYLOAD_BYTES.labels(direction).inc(length)
        if time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._on_progress(f"{done:.0%}")
