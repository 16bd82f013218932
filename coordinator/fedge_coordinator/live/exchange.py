"""One open exchange: it turns agents' messages into the round machine's events, and its actions into messages."""

import asyncio
import json
import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

from fedge.blob import INLINE_BYTES, Blob
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.exchange import Ask, Reply
from fedge.tasks import task_version
from fedge.text import count, listing
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge_coordinator.live.fleet import Fleet, Session
from fedge_coordinator.live.spool import Spool
from fedge_coordinator.rounds import gather
from fedge_coordinator.rounds.record import Tally

# Small replies stay in memory up to this much in all, and are spooled like large ones after that.
_MAX_BYTES_IN_MEMORY = 64 * 2**20


@dataclass(frozen=True)
class JobContext:
    """What all exchanges of a job share."""

    id: str
    job: Job
    bundle: Blob
    spool: Spool
    # For each agent, the last round in which its update counted.
    kept_rounds: Mapping[str, int]
    on_rejection: Callable[[str, str], None]


class Exchange:
    def __init__(self, fleet: Fleet, context: JobContext, ask: Ask, tally: Tally) -> None:
        self.context, self.ask, self.tally = context, ask, tally
        self.gather = gather.Gather(context.job, ask)
        self._fleet, self._options = fleet, json.dumps(ask.options)
        # A function of the work alone, so that after a restart agents see that they have done it already.
        work = (context.id, ask.round, ask.kind, [blob.digest for blob in ask.inputs.values()], self._options)
        self.id = Blob.of(repr(work).encode()).digest[:24]
        self._loop = asyncio.get_running_loop()
        self._outcome: asyncio.Future[list[Reply]] = self._loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._timer_due = math.inf
        self._bytes_in_memory = 0

    def candidates(self) -> list[str]:
        return [name for name, session in self._fleet.sessions.items() if not self._why_not(session)]

    async def run(self) -> list[Reply]:
        self._fleet.exchanges[self.id] = self
        try:
            self.feed(gather.Available(self.candidates()))
            return await self._outcome
        finally:
            del self._fleet.exchanges[self.id]
            self.gather.is_over = True
            if self._timer:
                self._timer.cancel()
            for agent in (*self.gather.working, *self.gather.silent):
                self._withdraw(agent)

    def fail(self, error: Exception) -> None:
        if not self._outcome.done():
            self._outcome.set_exception(error)

    def reason(self) -> str:
        sentence = self.gather.reason(self._fleet.now())
        if self.gather.working:
            return sentence
        unfit = Counter(filter(None, map(self._why_not, self._fleet.sessions.values())))
        notes = listing((f"{count(number, 'online agent')} {why}" for why, number in unfit.most_common()), 3, "; ")
        return "; ".join(filter(None, [sentence, notes if self._fleet.sessions else "no agent is online"]))

    def welcome(self, session: Session) -> None:
        if self.gather.awaits(session.name):
            self._assign(session)
            self.feed(gather.Alive(session.name))
        self.reconsider(session.name)

    def reconsider(self, agent: str) -> None:
        session = self._fleet.sessions.get(agent)
        self.feed(gather.Available([agent]) if session and not self._why_not(session) else gather.Unavailable(agent))

    def blob_for(self, agent: str, digest: str) -> Blob | None:
        assigned = (self.context.bundle, *self.ask.inputs_of(agent).values())
        return next((blob for blob in assigned if blob.digest == digest), None)

    def admit(self, agent: str, result: pb.Result) -> bool:
        """Whether to take this result's payload. One too large is rejected here, before any of it is stored."""
        if result.payload.size > self.ask.max_reply_bytes:
            limit = f"its payload has {result.payload.size} bytes, and this exchange allows {self.ask.max_reply_bytes}"
            self.feed(gather.Failed(agent, limit))
        return self.gather.awaits(agent) and result.payload.size <= self.ask.max_reply_bytes

    async def deliver(self, agent: str, result: pb.Result, payload: Blob) -> None:
        """Check a reply that has wholly arrived. Only then does it count."""
        seconds = result.seconds if math.isfinite(result.seconds) else 0.0
        reply = Reply(agent, result.samples, dict(result.metrics), seconds, payload)
        try:
            if payload.size > INLINE_BYTES:
                reply = await in_thread(self.ask.check, reply)
            else:
                reply = self._spool_if_crowded(self.ask.check(reply))
        except FedgeError as error:
            self.feed(gather.Failed(agent, str(error)))
        except OSError as error:
            self.fail(error)
        else:
            self.feed(gather.Delivered(reply))

    def feed(self, event: gather.Event) -> None:
        if self._outcome.done():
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
        self.feed(gather.Tick())

    def _act(self, action: gather.Action) -> None:
        match action:
            case gather.Invite(agents):
                for agent in agents:
                    self._assign(self._fleet.sessions[agent])
            case gather.Reject(agent, reason):
                self.context.on_rejection(agent, reason)
                self._withdraw(agent, reason)
            case gather.GiveUp(reason):
                self.fail(FedgeError(reason))
            case gather.Close(replies):
                self._outcome.set_result(replies)
                # A link that went black looks open for a while yet. Closing it spares the next round the same wait.
                for agent in self.gather.silent & self._fleet.sessions.keys():
                    self._fleet.close(self._fleet.sessions[agent], "it went silent")

    def _why_not(self, session: Session) -> str:
        job, standing = self.context.job, session.standing
        if job.dataset not in standing.datasets:
            return f"without the dataset {job.dataset!r}"
        if job.agents.select and not job.agents.selects(dict(standing.labels)):
            return "outside [agents] select"
        return standing.sits_out and f"sitting out ({standing.sits_out})"

    def _assign(self, session: Session) -> None:
        context, ask = self.context, self.ask
        assignment = pb.Assignment(
            id=self.id,
            job=context.id,
            round=ask.round,
            kind=ask.kind,
            bundle=self._offer(context.bundle, session),
            inputs={name: self._offer(blob, session) for name, blob in ask.inputs_of(session.name).items()},
            options=self._options,
            max_result_bytes=ask.max_reply_bytes,
            kept_round=context.kept_rounds.get(session.name, 0),
            stall_seconds=context.job.agents.stall,
            protocol=PROTOCOL,
            task_version=task_version(context.job.task),
        )
        self._fleet.send(session.name, pb.CoordinatorMessage(assignment=assignment))

    def _offer(self, blob: Blob, session: Session) -> pb.Blob:
        rides_along = blob.size <= INLINE_BYTES and blob.digest not in session.has
        if blob.digest in session.has:
            session.has.remove(blob.digest)
        session.has.append(blob.digest)
        self.tally.bytes_down += blob.size * rides_along
        return pb.Blob(digest=blob.digest, size=blob.size, data=blob.read() if rides_along else b"")

    def _withdraw(self, agent: str, rejected_because: str = "") -> None:
        withdrawal = pb.Withdrawal(assignment=self.id, rejected_because=rejected_because)
        self._fleet.send(agent, pb.CoordinatorMessage(withdrawal=withdrawal))

    def _spool_if_crowded(self, reply: Reply) -> Reply:
        self._bytes_in_memory += reply.payload.size
        if self._bytes_in_memory <= _MAX_BYTES_IN_MEMORY:
            return reply
        path = self.context.spool.new_file()
        path.write_bytes(reply.payload.read())
        return replace(reply, payload=replace(reply.payload, source=path))
