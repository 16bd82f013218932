"""Warm workers that the virtual agents take turns on."""

import asyncio
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.worker.process import Worker
from fedge.worker_messages import Report, Request, Setup


class SlotLost(Exception):
    """A worker's machine is gone. That says nothing about the agent whose work it held."""


class WorkerSlot(Protocol):
    async def call(self, request: Request, inputs: Mapping[str, Blob], outputs: Mapping[str, Path]) -> Report:
        """The inputs are in files. Raises WorkFailed or SlotLost."""

    def close(self) -> None: ...


class LocalSlot:
    """A worker on this machine, replaced if it dies."""

    def __init__(self, setup: Setup, stall_seconds: float, on_output: Callable[[str], None]) -> None:
        self._setup, self._stall_seconds, self._on_output = setup, stall_seconds, on_output
        self._starts = 0
        self._worker = self._start()

    async def call(self, request: Request, inputs: Mapping[str, Blob], outputs: Mapping[str, Path]) -> Report:
        if not self._worker.is_alive:
            self._worker.close()
            self._worker = self._start()
        files = {name: blob.source for name, blob in inputs.items() if isinstance(blob.source, Path)}
        return await self._worker.call(request, files, outputs, self._stall_seconds)

    def close(self) -> None:
        self._worker.close()

    def _start(self) -> Worker:
        # A folder of its own, since the worker before it may still be cleaning up.
        self._starts += 1
        return Worker(replace(self._setup, scratch=f"{self._setup.scratch}-{self._starts}"), self._on_output)


class Pool:
    def __init__(self, slots: Sequence[WorkerSlot], on_loss: Callable[[str], None]) -> None:
        self._slots, self._on_loss = list(slots), on_loss
        # Last in, first out, so that a lone request finds the worker that has its data loaded.
        self._idle: asyncio.LifoQueue[WorkerSlot | None] = asyncio.LifoQueue()
        for slot in slots:
            self._idle.put_nowait(slot)

    def __len__(self) -> int:
        return len(self._slots)

    async def call(
        self, request: Request, inputs: Mapping[str, Blob], outputs: Mapping[str, Path]
    ) -> tuple[Report, float]:
        """The report, and the seconds that the work took once it had a worker."""
        while slot := await self._idle.get():
            started = time.monotonic()
            try:
                return await slot.call(request, inputs, outputs), time.monotonic() - started
            except SlotLost as error:
                self._slots.remove(slot)
                self._on_loss(f"{error}; its work is run again, and {len(self._slots)} workers are left")
            finally:
                if slot in self._slots or not self._slots:
                    self._idle.put_nowait(slot if self._slots else None)
                    # The next request starts before the caller spends time on this one's reply.
                    await asyncio.sleep(0)
        self._idle.put_nowait(None)
        raise FedgeError("every worker was lost; check the Ray cluster with `ray status`")

    def close(self) -> None:
        for slot in self._slots:
            slot.close()
