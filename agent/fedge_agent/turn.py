"""One piece of work runs at a time, first come first served, so that the owner's limit on threads holds for all."""

import asyncio
from typing import Any

from fedge.worker.process import Worker


class Turn:
    """A lock that its holder loses while its worker is stalled. It takes it again before it uses a worker next."""

    def __init__(self) -> None:
        # The holder's, once it has one.
        self.worker: Worker | None = None
        self._lock = asyncio.Lock()
        self._holder: asyncio.Task[Any] | None = None

    async def __aenter__(self) -> None:
        await self.take()

    async def __aexit__(self, *_: object) -> None:
        self.give_up()

    async def take(self) -> None:
        if self._holder is not (task := asyncio.current_task()):
            await self._lock.acquire()
            self._holder = task

    def give_up(self) -> None:
        if self._holder is asyncio.current_task():
            self._pass_on()

    def pass_on_if_stalled(self) -> None:
        if self.worker and self.worker.is_stalled:
            self._pass_on()

    def _pass_on(self) -> None:
        self._holder = self.worker = None
        self._lock.release()
