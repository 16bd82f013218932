"""The agents that are connected now, and the exchanges that are open."""

import asyncio
import json
import logging
import time
from typing import Any

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.v1.fleet_pb2 import CoordinatorMessage, Result, Standing
from fedge_coordinator.live.exchange import Exchange
from fedge_coordinator.live.session import Session
from fedge_coordinator.rounds.events import Revoked
from fedge_coordinator.store.members import MemberStore

log = logging.getLogger(__name__)

# After a restart: an agent's keepalive finds the old connection dead within 10 s, and it redials within 5.
RETURN_SECONDS = 15.0
# After a takeover in mid-job: pulses have already told the agents that the old leader is gone.
FOLLOW_SECONDS = 6.0
_MAX_UNSENT_MESSAGES = 1000
_MAX_CLOCK_STEP = 2.0


class Fleet:
    def __init__(self, members: MemberStore, return_seconds: float = RETURN_SECONDS) -> None:
        self.sessions: dict[str, Session] = {}
        self.exchanges: list[Exchange] = []
        self._members, self._return_seconds = members, return_seconds
        self._unsaved: dict[str, dict[str, Any]] = {}
        self._saving = asyncio.Lock()
        self._clock = self._clock_read_at = time.monotonic()
        # Those who were online when the coordinator stopped. No cohort is drawn until they have had time to return.
        self.expected = {member.name: member for member in members.all() if member.online and not member.revoked}
        self._last_return = self.now()
        self.settled = asyncio.Event()
        self.settle()

    def now(self) -> float:
        """A clock that stands still while this process does, so that its own pause is not taken for agents' silence."""
        real = time.monotonic()
        self._clock += min(real - self._clock_read_at, _MAX_CLOCK_STEP)
        self._clock_read_at = real
        return self._clock

    def open(self, session: Session) -> None:
        if older := self.sessions.get(session.name):
            older.outbox.put_nowait(f"another connection as {session.name} took over")
        else:
            log.info("%s connected", session.name)
        self.sessions[session.name] = session
        self._remember(session, online=True)
        if self.expected.pop(session.name, None):
            self._last_return = self.now()
            self.settle()
        for exchange in list(self.exchanges):
            exchange.welcome(session)

    def close(self, session: Session, reason: str) -> None:
        if self.is_open(session):
            del self.sessions[session.name]
            session.outbox.put_nowait(reason)
            log.info("%s disconnected: %s", session.name, reason)
            self._remember(session, online=False)
            for exchange in list(self.exchanges):
                exchange.reconsider(session.name)

    def awaiting(self, assignment: str, agent: str) -> Exchange | None:
        return next((exchange for exchange in self.exchanges if exchange.awaits(assignment, agent)), None)

    async def deliver(self, agent: str, result: Result, payload: Blob) -> None:
        """An asynchronous exchange may close while it checks a reply, and then the next one takes it."""
        while exchange := self.awaiting(result.assignment, agent):
            if await exchange.deliver(agent, result, payload):
                return

    def is_open(self, session: Session) -> bool:
        return self.sessions.get(session.name) is session

    def change_standing(self, session: Session, standing: Standing) -> None:
        session.standing = standing
        self._remember(session, online=True)
        for exchange in list(self.exchanges):
            exchange.reconsider(session.name)

    def send(self, agent: str, message: CoordinatorMessage) -> None:
        """An agent that is away misses nothing: it is sent what still matters when it connects."""
        if session := self.sessions.get(agent):
            session.outbox.put_nowait(message)
            if session.outbox.qsize() == _MAX_UNSENT_MESSAGES:
                asyncio.get_running_loop().call_soon(self.close, session, "it does not read its messages")

    def revoke(self, agent: str) -> None:
        self.expected.pop(agent, None)
        if session := self.sessions.get(agent):
            self.close(session, f"{agent} has been revoked")
        for exchange in list(self.exchanges):
            exchange.feed(Revoked(agent))

    def settle(self) -> None:
        if self.now() > self._last_return + self._return_seconds:
            for member in self.expected.values():
                self._unsaved[member.id] = _presence(member.id, False, member.last_seen, member.about)
            self.expected.clear()
        if not self.expected:
            self.settled.set()

    async def save_presence(self) -> None:
        """In batches, so that thousands of agents connecting cost a few writes."""
        async with self._saving:
            if changes := dict(self._unsaved):
                await in_thread(self._members.change, list(changes.values()))
                self._unsaved = {key: row for key, row in self._unsaved.items() if changes.get(key) is not row}

    def _remember(self, session: Session, online: bool) -> None:
        member_id = session.subject.id
        self._unsaved[member_id] = _presence(member_id, online, time.time(), json.dumps(session.about()))


def _presence(member_id: str, online: bool, last_seen: float | None, about: str) -> dict[str, Any]:
    return {"member": member_id, "online": online, "last_seen": last_seen, "about": about}
