"""The agents that are connected now, and the exchanges that are open."""

import asyncio
import json
import logging
import time
from collections.abc import Callable
from typing import Any

from fedge.blob import Blob
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.link.identity import Subject
from fedge.link.refusals import Refusal
from fedge.v1.fleet_pb2 import CoordinatorMessage, Result, Standing, Welcome
from fedge_coordinator.live.clashes import Clashes
from fedge_coordinator.live.exchange import Exchange
from fedge_coordinator.live.session import Session
from fedge_coordinator.rounds.events import Revoked
from fedge_coordinator.store.members import Member, MemberStore
from fedge_coordinator.trust.refusals import TurnedAway

log = logging.getLogger(__name__)

# After a restart: an agent's keepalive finds the old connection dead within 10 s, and it redials within 5.
RETURN_SECONDS = 15.0
# After a takeover in mid-job: pulses have already told the agents that the old leader is gone.
FOLLOW_SECONDS = 6.0
_MAX_UNSENT_MESSAGES = 1000
_MAX_CLOCK_STEP = 2.0

CLASH = "two devices have this identity; one counts, and another copy is refused"


class TakenOver(FedgeError):
    """The call's connection is not the one that has the agent's stream."""


class Fleet:
    def __init__(self, members: MemberStore, return_seconds: float = RETURN_SECONDS) -> None:
        self.sessions: dict[str, Session] = {}
        self.exchanges: list[Exchange] = []
        self.clashes = Clashes()
        self._unsaved_clashes: list[str] = []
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

    def check_may_open(self, session: Session) -> None:
        if self.clashes.refuses(session, self._session_of(session.subject), self.now()):
            raise TurnedAway(Refusal.SUPERSEDED, session.subject)

    def open(self, session: Session, welcome: Callable[[], Welcome]) -> None:
        self.check_may_open(session)
        if self.clashes.let_in(session, self._session_of(session.subject), self.now()):
            self.note_clash(session.subject)
        session.outbox.put_nowait(CoordinatorMessage(welcome=welcome()))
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
            self.clashes.note_left(session, self.now())
            self._remember(session, online=False)
            for exchange in list(self.exchanges):
                exchange.reconsider(session.name)

    def check_link(self, agent: Subject, link: str) -> None:
        if (session := self.sessions.get(agent.name)) and session.link != link:
            raise TakenOver(f"another connection as {agent.name} took over")

    async def until_it_counts(self, agent: Subject, link: str) -> None:
        """Before what came over `link` is taken for the agent's."""
        if (session := self.sessions.get(agent.name)) and (seconds := session.counts_from - self.now()) > 0:
            await asyncio.sleep(seconds)
            if not self.is_open(session):
                raise TakenOver(f"another connection as {agent.name} took over")
        self.check_link(agent, link)

    def note_clash(self, agent: Subject) -> None:
        if self.clashes.note_second_copy(agent, self.now()):
            log.warning("%s: %s. That one needs a token and a name of its own", agent.name, CLASH)
            self._unsaved_clashes.append(agent.name)

    def clashing(self) -> set[str]:
        """The ids of the agents of which a second copy has called lately."""
        return self.clashes.current(self.now())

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

    def revoke(self, agent: Member) -> None:
        self.expected.pop(agent.name, None)
        if session := self.sessions.get(agent.name):
            self.close(session, f"{agent.name} has been revoked")
        self.clashes.forget(agent.id)
        for exchange in list(self.exchanges):
            exchange.feed(Revoked(agent.name))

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
            while self._unsaved_clashes:
                await in_thread(self._members.note, "coordinator", "identity clash", self._unsaved_clashes[0], CLASH)
                del self._unsaved_clashes[0]
            if changes := dict(self._unsaved):
                await in_thread(self._members.change, list(changes.values()))
                self._unsaved = {key: row for key, row in self._unsaved.items() if changes.get(key) is not row}

    def _session_of(self, agent: Subject) -> Session | None:
        session = self.sessions.get(agent.name)
        return session if session and session.subject.id == agent.id else None

    def _remember(self, session: Session, online: bool) -> None:
        member_id = session.subject.id
        self._unsaved[member_id] = _presence(member_id, online, time.time(), json.dumps(session.about()))


def _presence(member_id: str, online: bool, last_seen: float | None, about: str) -> dict[str, Any]:
    return {"member": member_id, "online": online, "last_seen": last_seen, "about": about}
