"""An exchange that invites whoever is there, replaces those who fail, and never closes below its quorum."""

import math
from collections.abc import Collection
from itertools import filterfalse

from fedge.exchange.reply import Cause, Replies
from fedge.exchange.script import Ask
from fedge.exchange.who import Buffer, Sample
from fedge.seeds import derive_seed
from fedge.settings.job import JobSettings
from fedge.text import duration, listing
from fedge_coordinator.rounds.attendance import Attendance
from fedge_coordinator.rounds.events import Action, Invite
from fedge_coordinator.rounds.gather import Gather


class Sampling(Gather):
    def __init__(self, job: JobSettings, ask: Ask, who: Sample, attendance: Attendance) -> None:
        super().__init__(job, ask, attendance)
        self._who, self._seed, self._most = who, job.seed, who.most or math.inf
        # An available agent with no seat is in one of these.
        self._fresh, self._resting = set[str](), set[str]()
        # Those at work that have given no cause for doubt since they were invited: the fresh, and the resting.
        self._relied_on, self._on_trial = set[str](), set[str]()
        self._paused_until, attendance.paused_until = attendance.paused_until, 0.0
        # When to look again at whom to invite.
        self._due = 0.0

    @property
    def wake_at(self) -> float:
        return min(super().wake_at, self._due)

    def reason(self, now: float) -> str:
        if self.working:
            return super().reason(now)
        ready = len(self.accepted) + len(self._fresh)
        if ready >= self._quorum:
            pause = duration(max(0, self._paused_until - now))
            return f"starting again in {pause}, since {self._attendance.paused_because}"
        parts = [self._tally()] if self._invited_at else []
        parts.append(self._waiting_for_more(ready))
        parts += [f"{listing(sorted(self.silent))} went silent"] if self.silent else []
        return "; ".join(filter(None, [*parts, self._reasons()]))

    def _arrive(self, agents: Collection[str]) -> None:
        if self._who.among is not None:
            agents = self._who.among.intersection(agents)
        if self._available and not self._available.issuperset(agents):
            self._paused_until = 0.0
        self._available.update(agents)
        for agent in agents:
            if not (self.awaits(agent) or agent in self.accepted):
                self._reconsider(agent)

    def _reconsider(self, agent: str) -> None:
        self._due = 0.0
        for group in (self._fresh, self._resting, self._relied_on, self._on_trial):
            group.discard(agent)
        if agent not in self._available or self.awaits(agent) or agent in self.accepted:
            return
        if self._attendance.rests(agent, self._ask.want.is_optional):
            self._resting.add(agent)
            if agent not in self._failed:
                self._leave_out(agent, self._attendance.why_it_rests(agent), Cause.RESTING)
        else:
            self._fresh.add(agent)

    def _unseat(self, agent: str) -> None:
        super()._unseat(agent)
        self._relied_on.discard(agent)
        self._on_trial.discard(agent)
        self._due = 0.0

    def _has_untried_agents(self) -> bool:
        return bool(self._fresh) or not self._resting <= self._failed.keys()

    def _go_on(self, now: float) -> list[Action]:
        if now < self._due:
            return []
        self._due, certain = math.inf, len(self.accepted) + len(self._relied_on)
        # If all may be failing, those at work will tell, and no more need try meanwhile.
        if certain >= self._quorum or (self._relied_on and self._have_many_failed):
            return []
        if not self.working and self._is_out_of_tries():
            return [self._give_up()]
        if now < self._paused_until:
            self._due = self._paused_until
            return []
        retried = self._to_try_again(self._quorum - certain - len(self._on_trial) - len(self._fresh), now)
        within_reach = len(self.accepted) + len(self.working) + len(self._fresh) + len(retried)
        if not (self._fresh or retried) or (within_reach < self._quorum and not self._who.in_turns):
            return []
        fresh = self._draw(self._fresh, self._most - certain)
        retried = self._draw(retried, self._most - certain - len(fresh))
        self._fresh.difference_update(fresh)
        self._resting.difference_update(retried)
        self._relied_on.update(fresh)
        self._on_trial.update(retried)
        self._invite(invited := sorted([*fresh, *retried]), now)
        return [Invite(invited)]

    def _to_try_again(self, needed: int, now: float) -> list[str]:
        """Of the resting whose pause is over, those with the fewest failed rounds, and all who have no more."""
        if needed <= 0:
            return []
        # Or agents that are slow to fail could take turns, and there would never be a moment to give up.
        eligible = filterfalse(self._attendance.has_used_its_tries, self._resting) if self._on_trial else self._resting
        due = {agent: self._attendance.next_try_at(agent) for agent in eligible}
        self._due = min((at for at in due.values() if at > now), default=math.inf)
        failed_rounds = {agent: self._attendance.failure_of(agent).rounds for agent, at in due.items() if at <= now}
        most = max(sorted(failed_rounds.values())[:needed], default=0)
        return [agent for agent, rounds in failed_rounds.items() if rounds <= most]

    def _is_out_of_tries(self) -> bool:
        """Whether the quorum hangs on agents that have used theirs, and no agent that is away could stand in."""
        used_up = sum(map(self._attendance.has_used_its_tries, self._resting))
        present = len(self.accepted) + len(self.silent) + len(self._fresh) + len(self._resting)
        if not present - used_up < self._quorum <= present:
            return False
        away = self._sound_but_away() - self.silent
        return present - used_up + len(away if self._who.among is None else away & self._who.among) < self._quorum

    def _draw(self, agents: Collection[str], room: float) -> list[str]:
        if room >= len(agents):
            return list(agents)
        earlier, number = self._who.earlier if isinstance(self._who, Buffer) else {}, self._ask.work.round
        ranked = sorted(
            agents, key=lambda agent: (agent not in earlier, derive_seed(self._seed, "cohort", number, agent))
        )
        return ranked[: int(room)]

    def _leave_behind(self, replies: Replies) -> None:
        super()._leave_behind(replies)
        # Where a sample is drawn from many, most of those that rest would not have been in it anyway.
        for agent in self._resting - self._invited_at.keys() if self._fresh else ():
            del self.rejected[agent]


class Buffering(Sampling):
    def __init__(self, job: JobSettings, ask: Ask, who: Buffer, attendance: Attendance) -> None:
        super().__init__(job, ask, who, attendance)
        self._grace = 0

    def _leave_behind(self, replies: Replies) -> None:
        super()._leave_behind(replies)
        replies.unfinished = tuple(self.working)
        for agent in self.working:
            del self.rejected[agent]
        never_counted = (agent for agent in self.working if not self._attendance.has_counted(agent))
        self._attendance.note_absent(dict.fromkeys(never_counted, "too slow to finish an update"))
