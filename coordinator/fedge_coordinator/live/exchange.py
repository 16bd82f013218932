"""One open exchange: it turns agents' messages into the round machine's events, and its actions into messages."""

import asyncio
import math
from collections import Counter
from dataclasses import replace
from typing import Protocol

from fedge.blob import WHOLE_BYTES, Blob
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.exchange.reply import Cause, Replies, Reply
from fedge.exchange.script import Ask
from fedge.exchange.who import Buffer, SecretDraw
from fedge.exchange.work import MASKING
from fedge.text import count, listing
from fedge.v1 import fleet_pb2 as pb
from fedge_coordinator.live.assignments import MAX_BYTES_IN_MEMORY, Assignments, JobContext
from fedge_coordinator.live.job_log import source_of
from fedge_coordinator.live.session import Session
from fedge_coordinator.rounds import events
from fedge_coordinator.rounds.machine import machine_for
from fedge_coordinator.rounds.record import Tally

# An update of up to this size is checked in about the time that it takes to hand it to a thread.
_QUICK_BYTES = 4 * 2**20

_STATE_LOST = (
    "what it had kept was lost, damaged or from another round; its readable private tensors go on, "
    "and its controls, momentum and residuals start again"
)
_MUST_RENEW = "until it has renewed its certificate under the new root"
_NOBODY = "no agent is online: start `fedge-agent run` on the devices, or see `fedge agent list`"


class Connected(Protocol):
    """What an exchange needs of the Fleet, which passes agents' messages on to it."""

    sessions: dict[str, Session]
    exchanges: list["Exchange"]

    def now(self) -> float: ...

    def send(self, agent: str, message: pb.CoordinatorMessage) -> None: ...

    def close(self, session: Session, reason: str) -> None: ...

    async def deliver(self, agent: str, result: pb.Result, payload: Blob) -> None: ...


class Exchange:
    def __init__(self, fleet: Connected, context: JobContext, ask: Ask, tally: Tally) -> None:
        self.context, self.ask, self.tally = context, ask, tally
        self.gather = machine_for(context.job, ask, context.attendance)
        self.assignments = Assignments(context, ask, tally, len(fleet.sessions))
        self._fleet, self._loop = fleet, asyncio.get_running_loop()
        self._outcome: asyncio.Future[Replies] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._bytes_in_memory = 0
        # An asynchronous exchange lingers after it closes, until the next takes over: its unfinished agents go on
        # transferring, and what they deliver is held, oldest first.
        self._unfinished: set[str] = set()
        self._held: dict[str, tuple[pb.Result, Blob]] = {}
        self._already_asked: set[str] = set()
        # The starts of each agent that were given its assignment.
        self._boots: dict[str, tuple[str, ...]] = {}

    def candidates(self) -> list[str]:
        return [name for name, session in self._fleet.sessions.items() if not self._why_not(session)]

    async def run(self) -> Replies:
        is_buffer = isinstance(self.ask.who, Buffer)
        lingering = [each for each in self._fleet.exchanges if is_buffer and each.context is self.context]
        held = {agent: delivery for each in lingering for agent, delivery in each._held.items()}
        for each in lingering:
            self._already_asked = {a for a in each._unfinished if each.awaits(self.assignments.id_of(a), a)}
            each.end()
        self._fleet.exchanges.append(self)
        try:
            sitting_out = {name: self._why_it_sits_out(each) for name, each in self._fleet.sessions.items()}
            self.feed(events.Available(self.candidates(), {name: why for name, why in sitting_out.items() if why}))
            self._already_asked.clear()
            for agent, delivery in held.items():
                await self._fleet.deliver(agent, *delivery)
            return await self._outcome
        finally:
            self.gather.is_over = True
            if self._timer:
                self._timer.cancel()
            for agent in {*self.gather.working, *self.gather.silent} - self._unfinished:
                self._withdraw(agent)
            if not self._unfinished:
                self.end()

    def end(self) -> None:
        self._fleet.exchanges.remove(self)

    def awaits(self, assignment: str, agent: str) -> bool:
        return (self.gather.awaits(agent) or agent in self._unfinished) and assignment == self.assignments.id_of(agent)

    def fail(self, error: Exception) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def reason(self) -> str:
        sentence = self.gather.reason(self._fleet.now())
        if self.gather.working:
            return sentence
        unfit = Counter(filter(None, map(self._why_not, self._fleet.sessions.values())))
        notes = listing((f"{count(number, 'online agent')} {why}" for why, number in unfit.most_common()), 3, "; ")
        return "; ".join(filter(None, [sentence, notes if self._fleet.sessions else _NOBODY]))

    def welcome(self, session: Session) -> None:
        if self.gather.awaits(session.name) or session.name in self._unfinished:
            has_restarted = session.boot not in self._boots.get(session.name, (session.boot,))
            self.feed((events.Restarted if has_restarted else events.Alive)(session.name))
        # Asked again, since one restart too many ends the wait for it.
        if self.gather.awaits(session.name) or session.name in self._unfinished:
            self._assign(session)
        self.reconsider(session.name)

    def reconsider(self, agent: str) -> None:
        session = self._fleet.sessions.get(agent)
        if session and not self._why_not(session):
            self.feed(events.Available([agent]))
        else:
            self.feed(events.Unavailable(agent, self._why_it_sits_out(session) if session else ""))

    def admit(self, agent: str, result: pb.Result) -> bool:
        """Whether to take this result's payload. One too large is rejected here, before any of it is stored."""
        if result.payload.size > self.ask.want.most_bytes:
            limit = f"its payload has {result.payload.size} bytes, and this exchange allows {self.ask.want.most_bytes}"
            self.feed(events.Failed(agent, limit))
        return result.payload.size <= self.ask.want.most_bytes

    async def deliver(self, agent: str, result: pb.Result, payload: Blob) -> bool:
        """Check a reply that has wholly arrived. Only then does it count. False if the exchange closed meanwhile."""
        if self.gather.is_over:
            self._held[agent] = result, payload
            return True
        seconds = result.seconds if math.isfinite(result.seconds) else 0.0
        reply = Reply(
            agent, result.samples, dict(result.metrics), seconds, payload, state_was_lost=result.state_was_lost
        )
        want = self.ask.want
        event: events.Event = events.Tick()
        try:
            # A small update can still take long to check, if it unpacks to a large one.
            if payload.size > WHOLE_BYTES or (want.is_bulky and want.most_bytes > _QUICK_BYTES):
                reply = await in_thread(want.check, reply)
            else:
                reply = want.check(reply)
            event = events.Delivered(self._spool_if_crowded(reply))
        except FedgeError as error:
            event = events.Failed(agent, str(error), Cause.of_check(error))
        # Storage trouble pauses the job, and a fault in a method's check fails it.
        except Exception as error:
            self.fail(error)
        if self.gather.is_over:
            return False
        self.assignments.note_done(agent)
        self.feed(event)
        return True

    def feed(self, event: events.Event) -> None:
        if self._outcome.done():
            if isinstance(event, events.Failed | events.Declined | events.Revoked):
                self._unfinished.discard(event.agent)
            return
        now = self._fleet.now()
        for action in self.gather.handle(event, now):
            self._act(action)
        # Heartbeats only ever put the time off, so the timer is left to fire early rather than reset for each.
        if (due := self.gather.wake_at) < self._timer_due and not self.gather.is_over:
            if self._timer:
                self._timer.cancel()
            self._timer, self._timer_due = self._loop.call_later(max(due - now, 0.001), self._wake), due

    def _wake(self) -> None:
        self._timer_due = math.inf
        self.feed(events.Tick())

    def _act(self, action: events.Action) -> None:
        match action:
            case events.Invite(agents):
                for agent in (agent for agent in agents if agent not in self._already_asked):
                    self._assign(self._fleet.sessions[agent])
            case events.Reject(agent, reason):
                if not isinstance(self.ask.who, SecretDraw):
                    self.context.log(source_of(agent), reason)
                self._withdraw(agent, reason)
            case events.GiveUp(reason):
                self.fail(FedgeError(reason))
            case events.Close(replies):
                self._outcome.set_result(replies)
                for reply in (reply for reply in replies if reply.state_was_lost):
                    self.context.log(source_of(reply.agent), _STATE_LOST)
                if isinstance(self.ask.who, Buffer):
                    self._unfinished = set(replies.unfinished)
                    self.context.spool.unfinished = {a: self.assignments.id_of(a) for a in replies.unfinished}
                # A link that went black looks open for a while yet. Closing it spares the next round the same wait.
                for agent in self.gather.silent & self._fleet.sessions.keys():
                    self._fleet.close(self._fleet.sessions[agent], "it went silent")

    def _assign(self, session: Session) -> None:
        if session.boot not in (boots := self._boots.get(session.name, ())):
            self._boots[session.name] = (*boots, session.boot)
        # It would fail this step. It is sent it when it comes back with a new certificate.
        if not (session.lacks_new_root and self.ask.work.kind == MASKING):
            self._fleet.send(session.name, self.assignments.message(session))

    def _why_not(self, session: Session) -> str:
        return self._why_not_selected(session) or self._why_it_sits_out(session)

    def _why_it_sits_out(self, session: Session) -> str:
        """Of an agent that the job selects."""
        must_renew = session.lacks_new_root and self.context.job.privacy.secure_aggregation
        sits_out = session.standing.sits_out or (_MUST_RENEW if must_renew else "")
        return f"sitting out ({sits_out})" if sits_out and not self._why_not_selected(session) else ""

    def _why_not_selected(self, session: Session) -> str:
        job, standing = self.context.job, session.standing
        if job.dataset not in standing.datasets:
            offered = listing(map(repr, sorted(standing.datasets))) or "none"
            return f"without the dataset {job.dataset!r} ([datasets] in agent.toml has {offered})"
        if job.agents.select and not job.agents.selects(dict(standing.labels)):
            return "outside [agents] select"
        return ""

    def _withdraw(self, agent: str, rejected_because: str = "") -> None:
        withdrawal = pb.Withdrawal(assignment=self.assignments.id_of(agent), rejected_because=rejected_because)
        self._fleet.send(agent, pb.CoordinatorMessage(withdrawal=withdrawal))

    def _spool_if_crowded(self, reply: Reply) -> Reply:
        if not isinstance(reply.payload.source, bytes):
            return reply
        self._bytes_in_memory += reply.payload.size
        if self._bytes_in_memory <= MAX_BYTES_IN_MEMORY:
            return reply
        path = self.context.spool.new_file()
        path.write_bytes(reply.payload.read())
        return replace(reply, payload=replace(reply.payload, source=path))
