"""The lines of `fedge job logs`, written to the database in batches."""

import asyncio
import logging
import time
from collections import deque
from typing import Any

from fedge.daemon.logs import about
from fedge.daemon.threads import in_thread
from fedge_coordinator.store.jobs import JobStore

log = logging.getLogger(__name__)

MAX_LINE = 4096
_MAX_UNSAVED_LINES = 2000


def source_of(agent: str) -> str:
    """An agent may have any name, and must not speak as the coordinator."""
    return f"agent {agent}" if agent.lower() == "coordinator" else agent


class JobLog:
    def __init__(self, store: JobStore) -> None:
        self._store = store
        self._unsaved: deque[dict[str, Any]] = deque(maxlen=_MAX_UNSAVED_LINES)
        self._saving = asyncio.Lock()

    def add(self, job_id: str, source: str, text: str, round_number: int = 0) -> None:
        """Something that fedge has to say, which goes to the daemon's log too."""
        log.info("job %s: %s: %s", job_id, source, text, extra=about(job_id, round_number))
        self.add_output(job_id, source, text)

    def add_output(self, job_id: str, source: str, text: str) -> None:
        self._unsaved.append({"job": job_id, "time": time.time(), "source": source, "text": text[:MAX_LINE]})

    async def save(self) -> None:
        async with self._saving:
            # Popped one by one, because a round's thread may be adding a line.
            if lines := [self._unsaved.popleft() for _ in range(len(self._unsaved))]:
                try:
                    await in_thread(self._store.add_logs, lines)
                except Exception:
                    # They may say why a job is paused. Should too many wait, the newest go.
                    self._unsaved.extendleft(reversed(lines))
                    raise
