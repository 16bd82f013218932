"""Places for the coordinator's workers: few, yet code that loops cannot hold them all.

Nobody can tell a loop from slow work, so neither is failed here. A worker that has gone quiet stops counting among
those that may run at once. Only when the spare place is taken too does the quietest give way, to start again later
with a longer run ahead of it.
"""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass

from fedge.worker.process import Worker

_AT_ONCE, _PLACES = 2, 3
_LOOK_SECONDS = 0.1


@dataclass(eq=False)
class Use:
    worker: Worker | None = None
    started: float = 0.0
    # It takes the place only of one that has been quiet for this long: twice what it had reached itself.
    outwaits: float = 0.0
    gave_way: bool = False


class WorkerPlaces:
    def __init__(self, quiet_seconds: float, usual_seconds: float = math.inf) -> None:
        """A worker is quiet once it has shown no step for `quiet_seconds`, or has run that much longer than usual."""
        self._quiet_seconds, self._usual_seconds = quiet_seconds, usual_seconds
        self._running: list[Use] = []
        self._waiting: list[Use] = []
        self._takes_newest = False

    @asynccontextmanager
    async def place_for(self, use: Use) -> AsyncIterator[None]:
        use.worker, use.gave_way = None, False
        self._waiting.append(use)
        try:
            while not (use is self._next() and self._make_room(use)):
                await asyncio.sleep(_LOOK_SECONDS)
        finally:
            self._waiting.remove(use)
        use.started, self._takes_newest = time.monotonic(), not self._takes_newest
        self._running.append(use)
        try:
            yield
        finally:
            self._running.remove(use)

    def _next(self) -> Use:
        """The oldest and the newest by turns, so that neither a queue of loops nor a stream of work starves one."""
        return min(reversed(self._waiting) if self._takes_newest else self._waiting, key=lambda use: use.outwaits)

    def _make_room(self, newcomer: Use) -> bool:
        """Whether there is some now."""
        if sum(self._quiet_for(use) < self._quiet_seconds for use in self._running) >= _AT_ONCE:
            return False
        if len(self._running) < _PLACES:
            return True
        quietest = max(self._running, key=self._quiet_for)
        is_one_leaving = any(use.gave_way for use in self._running)
        if quietest.worker and not is_one_leaving and (seconds := self._quiet_for(quietest)) >= newcomer.outwaits:
            quietest.outwaits, quietest.gave_way = max(quietest.outwaits, 2 * seconds), True
            quietest.worker.close()
        return False

    def _quiet_for(self, use: Use) -> float:
        if not (use.worker and use.worker.is_busy):
            return 0.0
        return max(use.worker.stepless_seconds, time.monotonic() - use.started - self._usual_seconds)
