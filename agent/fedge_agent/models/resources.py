"""What the rest of the agent lends to its models."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from fedge_agent.config import Config
from fedge_agent.connection import Connection
from fedge_agent.limits import Limits
from fedge_agent.turn import Turn
from fedge_agent.workers import Workers


@dataclass(eq=False)
class Resources:
    state_dir: Path
    config: Callable[[], Config]
    limits: Limits
    workers: Workers
    # Shared with training, so that the owner's limits on memory and threads hold for both together.
    work_turn: Turn
    download_turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    # The last on which the coordinator spoke of models.
    connection: Connection | None = None

    def takes(self, model: str) -> bool:
        return any(fnmatchcase(model, pattern) for pattern in self.config().models)


class NotYet(Exception):
    """One of the owner's limits is in the way. Looking again costs nothing."""


class NotForThisDevice(NotYet):
    """It is not expected to change."""
