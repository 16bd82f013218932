"""One agent's open stream."""

import asyncio
from collections import deque
from dataclasses import dataclass, field
from typing import Any

from fedge.link.identity import Subject
from fedge.v1.fleet_pb2 import CoordinatorMessage, Standing


@dataclass(eq=False, slots=True)
class Session:
    subject: Subject
    standing: Standing
    version: str
    # Another for each start of the agent.
    boot: str = ""
    # The far end of its connection, which its transfers share.
    link: str = ""
    # On the fleet's clock. Until then, the agent that it replaced may yet come back.
    counts_from: float = 0.0
    # An agent of version 0.1.0 learns of a new root only by renewing, and until then cannot check its peers' keys.
    lacks_new_root: bool = False
    # Ends with a string, the reason for closing.
    outbox: asyncio.Queue[CoordinatorMessage | str] = field(default_factory=asyncio.Queue)
    # Digests of the small blobs that went inline lately, and so need not again.
    has: deque[str] = field(default_factory=lambda: deque(maxlen=16))

    @property
    def name(self) -> str:
        return self.subject.name

    def about(self) -> dict[str, Any]:
        offer = self.standing
        details = {"datasets": sorted(offer.datasets), "labels": dict(offer.labels), "device": offer.device}
        return {**details, "version": self.version}
