"""One exchange on a virtual clock: the real round machine, fed with what the virtual agents would send, and when."""

import heapq
import itertools
import math
from dataclasses import dataclass

from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.exchange import Ask, Replies
from fedge.privacy import MASKING
from fedge_admin.simulation.fleet import Done, VirtualFleet
from fedge_coordinator.rounds import gather
from fedge_coordinator.rounds.once import gather_for
from fedge_coordinator.rounds.record import Tally

# An agent that drops out comes back this long after the job's patience ran out, if the round still needs it.
OUTAGE_SECONDS = 60.0


@dataclass(frozen=True, slots=True)
class _Start:
    agent: str


class Exchange:
    def __init__(self, fleet: VirtualFleet, job: Job, agents: list[str], ask: Ask, tally: Tally) -> None:
        self._fleet, self._agents, self._ask, self._tally = fleet, agents, ask, tally
        self._gather = gather_for(job, ask)
        self._heartbeat, self._outage = job.agents.patience * 0.9, job.agents.patience + OUTAGE_SECONDS
        self._events: list[tuple[float, int, gather.Event | _Start | Done]] = []
        self._order = itertools.count()
        self._busy: set[str] = set()
        self._arrived: dict[str, Done] = {}

    async def run(self) -> Replies:
        fleet = self._fleet
        # Those in a secure sum have just answered, so they are back.
        away = set() if self._ask.kind == MASKING else fleet.away
        self._after(0, gather.Available([agent for agent in self._agents if agent not in away]))
        if away:
            self._after(self._outage, gather.Available(sorted(away)))
        while True:
            for action in self._gather.handle(await self._next_event(), fleet.now):
                match action:
                    case gather.Invite(agents):
                        self._invite(agents)
                    case gather.Reject(_, reason) if len(self._agents) == 1:
                        raise FedgeError(reason)
                    case gather.GiveUp(reason):
                        raise FedgeError(reason)
                    case gather.Close(replies):
                        fleet.accept(self._arrived[reply.agent] for reply in replies)
                        self._tally.add_rejections(self._ask.kind, self._gather.rejected)
                        if self._ask.is_asynchronous:
                            self._leave_running(replies.unfinished)
                        return replies

    def _leave_running(self, agents: tuple[str, ...]) -> None:
        self._fleet.unfinished = {
            done.agent: (self._ask.of(done.agent).round, due, done)
            for due, _, done in self._events
            if isinstance(done, Done) and done.agent in agents
        }

    def _invite(self, agents: list[str]) -> None:
        fleet = self._fleet
        for agent in agents:
            asked, due, done = (
                fleet.unfinished.pop(agent, (0, 0.0, None)) if self._ask.is_asynchronous else (0, 0.0, None)
            )
            if done and asked == self._ask.of(agent).round:
                self._busy.add(agent)
                self._after(0, gather.Alive(agent))
                # What arrived between exchanges counts first, in the order in which it came.
                self._after(due - fleet.now, done)
                continue
            drops_out = agent not in fleet.away and fleet.conditions.drops_out(agent, self._ask.round)
            if drops_out:
                fleet.away.add(agent)
            # Before all else, so that no exchange closes on earlier work while those just invited have not begun.
            self._after(self._outage if drops_out else -math.inf, _Start(agent))

    async def _next_event(self) -> gather.Event:
        fleet = self._fleet
        if not self._events:
            raise FedgeError(self._gather.reason(fleet.now))
        if self._gather.wake_at < self._events[0][0]:
            fleet.now = self._gather.wake_at
            return gather.Tick()
        due, _, event = heapq.heappop(self._events)
        fleet.now = max(fleet.now, due)
        match event:
            case _Start(agent):
                await self._start(agent)
                return gather.Tick()
            case Done(agent=agent):
                self._busy.remove(agent)
                self._arrived[agent] = event
                self._tally.bytes_up += event.bytes_up
                return event.outcome
            case gather.Alive(agent) if agent not in self._busy:
                return gather.Tick()
            case gather.Alive():
                self._after(self._heartbeat, event)
        return event

    async def _start(self, first: str) -> None:
        """Do the work of all who start at this instant side by side, and only then let the clock go on."""
        agents = [first]
        while self._events and self._events[0][0] <= self._fleet.now and isinstance(self._events[0][2], _Start):
            agents.append(self._events[0][2].agent)
            heapq.heappop(self._events)
        self._busy.update(agents)
        for agent in agents:
            self._after(0, gather.Alive(agent))
        for done in await self._fleet.work(agents, self._ask):
            self._tally.bytes_down += done.bytes_down
            self._after(done.seconds, done)

    def _after(self, seconds: float, event: gather.Event | _Start | Done) -> None:
        heapq.heappush(self._events, (self._fleet.now + seconds, next(self._order), event))
