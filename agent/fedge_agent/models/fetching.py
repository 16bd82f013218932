"""Brings a version's files, within the owner's byte budget. One that is over a day's budget comes over several."""

import time
from collections.abc import Callable
from pathlib import Path

from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.link.transfer import Arrival, Corrupt
from fedge.v1.fleet_pb2 import Blob
from fedge.v1.rollout_pb2 import Release
from fedge_agent import metrics
from fedge_agent.models.device import Device, NotYet

_CORRUPT_TRIES = 3
_PROGRESS_SECONDS = 2.0


class Fetcher:
    def __init__(self, device: Device, release: Release, on_progress: Callable[[str], None]) -> None:
        self._device, self._release, self._on_progress = device, release, on_progress
        self._whole: set[Path] = set()
        self._held_up_by = ""
        self._next_progress = 0.0

    async def fetch(self, name: str, folder: Path) -> Path:
        blob, path = self._release.files[name], folder / name
        # Unpacking a model with external data cuts its end off.
        if path in self._whole and path.exists() and path.stat().st_size == blob.size:
            return path
        # Opening the file means hashing what is there, which is too much for each look at the budget.
        if self._held_up_by == name and not self._allowed(blob):
            raise NotYet(self._device.limits.over_budget(self._device.config(), 1))
        for _ in range(_CORRUPT_TRIES):
            try:
                async with self._device.download_turn:
                    await self._try(name, blob, path)
            except Corrupt:
                continue
            self._whole.add(path)
            return path
        raise FedgeError(f"the download of its {name} did not match its hash, {_CORRUPT_TRIES} times over")

    async def _try(self, name: str, blob: Blob, path: Path) -> None:
        assert self._device.connection
        with await in_thread(Arrival, path, blob.digest, blob.size) as arrival:
            while arrival.offset < blob.size:
                if not (allowed := self._allowed(blob)):
                    self._held_up_by = name
                    raise NotYet(self._device.limits.over_budget(self._device.config(), 1))
                stop = min(blob.size, arrival.offset + allowed)
                await self._device.connection.fetch_model(self._release.id, blob, arrival, stop, self._count)
            arrival.finish()

    def _allowed(self, blob: Blob) -> int:
        left = self._device.limits.left(self._device.config())
        return blob.size if left is None else left

    def _count(self, direction: str, length: int, done: float) -> None:
        self._device.limits.spend(length)
        metrics.PAYLOAD_BYTES.labels(direction).inc(length)
        if time.monotonic() > self._next_progress:
            self._next_progress = time.monotonic() + _PROGRESS_SECONDS
            self._on_progress(f"{done:.0%}")
