"""Lets agents tell a frozen leader from a quiet one sooner than keepalive would, and says where the others are."""

import asyncio
import time

from fedge.v1.fleet_pb2 import CoordinatorMessage, Pulse
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.live.session import Session

_TICK_SECONDS, _PULSE_SECONDS = 0.25, 2.5
_PROMISED_SECONDS = 5


async def send_pulses(coordinator: Coordinator) -> None:
    """Only while a job runs, so that an idle link costs no more than without a cluster."""
    # What each was last told, and when. Each has its own beat, which spreads the work.
    told: dict[Session, tuple[list[str], int, float]] = {}
    while True:
        now, addresses = time.monotonic(), coordinator.registrar.config.addresses
        seconds = _PROMISED_SECONDS if coordinator.scheduler.runners else 0
        before, told = told, {}
        for session in coordinator.fleet.sessions.values():
            told[session] = known, promised, sent_at = before.get(session, ([], 0, now))
            if (known, promised) != (addresses, seconds) or (seconds and now - sent_at > _PULSE_SECONDS):
                pulse = Pulse(next_within_seconds=seconds, addresses=addresses if known != addresses else ())
                coordinator.fleet.send(session.name, CoordinatorMessage(pulse=pulse))
                told[session] = addresses, seconds, now
        await asyncio.sleep(_TICK_SECONDS)
