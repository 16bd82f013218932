"""One exchange on a virtual clock: the real round machine, fed with what the virtual agents would send, and when."""

import heapq
import itertools
import math
from dataclasses import dataclass

from fedge.errors import FedgeError
from fedge.exchange.reply import Replies
from fedge.exchange.script import Ask
from fedge.exchange.who import Buffer
from fedge.job import Job
from fedge_admin.simulation.fleet import Done, VirtualFleet
from fedge_coordinator.rounds import events
from fedge_coordinator.rounds.attendance import TRIES
from fedge_coordinator.rounds.machine import machine_for
from fedge_coordinator.rounds.record import Tally


class Stuck(FedgeError):
    """A real job would wait here, for agents that a simulation will never have."""


@dataclass(frozen=True, slots=True)
class _Start:
    agent: str


class Exchange:
    def __init__(self, fleet: VirtualFleet, job: Job, agents: list[str], ask: Ask, tally: Tally) -> None:
        self._fleet, self._agents, self._ask, self._tally = fleet, agents, ask, tally
        self._gather, self._heartbeat = machine_for(job, ask, fleet.attendance), job.agents.patience * 0.9
        self._events: list[tuple[float, int, events.Event | _Start | Done]] = []
        self._order = itertools.count()
        # What each agent at work will send.
        self._busy: dict[str, Done] = {}

    async def run(self) -> Replies:
        fleet = self._fleet
        away = {agent: back for agent, back in fleet.conditions.back_at.items() if back > fleet.now}
        self._at(fleet.now, events.Available([agent for agent in self._agents if agent not in away]))
        for agent, back in away.items():
            self._at(back, events.Available([agent]))
            # Like any agent that connects, it is given the work that is awaited from it.
            self._at(back, _Start(agent))
        while True:
            for action in self._gather.handle(await self._next_event(), fleet.now):
                match action:
                    case events.Invite(agents):
                        self._invite(agents)
                    case events.Reject(_, reason) if len(self._agents) == 1:
                        raise FedgeError(reason)
                    case events.Reject(agent):
                        self._busy.pop(agent, None)
                    case events.GiveUp(reason):
                        raise FedgeError(reason)
                    case events.Close(replies):
                        self._tally.add_exchange(self._ask, replies)
                        if isinstance(self._ask.who, Buffer):
                            self._leave_running(set(replies.unfinished))
                        return replies

    def _leave_running(self, agents: set[str]) -> None:
        self._fleet.unfinished = {
            done.agent: (self._ask.work_of(done.agent).round, due, done)
            for due, _, done in self._events
            if isinstance(done, Done) and done.agent in agents and self._busy.get(done.agent) is done
        }

    def _invite(self, agents: list[str]) -> None:
        fleet = self._fleet
        for agent in agents:
            work, left = self._ask.work_of(agent), fleet.unfinished if isinstance(self._ask.who, Buffer) else {}
            asked, due, done = left.pop(agent, (0, 0.0, None))
            if done and asked == work.round:
                # What arrived between exchanges counts first, in the order in which it came.
                self._expect(done, due)
                continue
            fleet.conditions.note_invitation(agent, work, fleet.now)
            back = fleet.conditions.back_at.get(agent, 0)
            # Before all else, so that no exchange closes on earlier work while those just invited have not begun.
            self._at(back if back > fleet.now else -math.inf, _Start(agent))

    async def _next_event(self) -> events.Event:
        fleet, wake_at = self._fleet, self._gather.wake_at
        # A real job goes on trying a broken agent for as long as a sound one may yet come back.
        if not self._events and (wake_at == math.inf or fleet.attendance.most_tries() > 2 * TRIES):
            raise Stuck(self._gather.reason(fleet.now))
        if not self._events or max(wake_at, fleet.now) < self._events[0][0]:
            fleet.now = max(wake_at, fleet.now)
            return events.Tick()
        due, _, event = heapq.heappop(self._events)
        fleet.now = max(fleet.now, due)
        match event:
            case _Start(agent):
                await self._start(agent)
            case Done(agent=agent) if self._busy.get(agent) is event:
                del self._busy[agent]
                self._tally.bytes_up += event.bytes_up
                return event.outcome
            case events.Alive(agent) if agent in self._busy:
                self._at(fleet.now + self._heartbeat, event)
                return event
            case events.Available():
                return event
        return events.Tick()

    async def _start(self, first: str) -> None:
        """Do the work of all who start at this instant side by side, and only then let the clock go on."""
        agents = [first]
        while self._events and self._events[0][0] <= self._fleet.now and isinstance(self._events[0][2], _Start):
            agents.append(self._events[0][2].agent)
            heapq.heappop(self._events)
        awaited = [agent for agent in dict.fromkeys(agents) if self._gather.awaits(agent) and agent not in self._busy]
        for done in await self._fleet.work(awaited, self._ask):
            self._tally.bytes_down += done.bytes_down
            self._expect(done, self._fleet.now + done.seconds)

    def _expect(self, done: Done, due: float) -> None:
        self._busy[done.agent] = done
        self._at(self._fleet.now, events.Alive(done.agent))
        self._at(due, done)

    def _at(self, due: float, event: events.Event | _Start | Done) -> None:
        if due < math.inf:
            heapq.heappush(self._events, (due, next(self._order), event))
