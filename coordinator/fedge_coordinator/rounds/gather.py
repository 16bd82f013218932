"""One exchange as a state machine: how long to wait for those who were invited, and when it is over.

It does no I/O and reads no clock. A driver feeds it events with the time, calls again with Tick at `wake_at`,
and carries out the actions. An event costs constant time, except one that invites or closes.
"""

import math
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection

from fedge.exchange.reply import Cause, Replies, Reply
from fedge.exchange.script import Ask
from fedge.settings.job import JobSettings
from fedge.text import count, duration, listing
from fedge_coordinator.rounds import events
from fedge_coordinator.rounds.attendance import QUICK_TRIES, Attendance, Failure, by_reason
from fedge_coordinator.rounds.events import Action, Event

# An agent with no step for `stall` is left out once it has taken so many times as long as the slowest other.
_STALLED_FACTOR = 10
# In one exchange. After one, it may yet deliver what it had saved.
_MOST_RESTARTS = 2
# When so many have failed and none has succeeded, there is no need to ask the rest of a large fleet.
_CONCLUSIVE_FAILURES = 30


class Gather(ABC):
    """A subclass decides whom to invite."""

    def __init__(self, job: JobSettings, ask: Ask, attendance: Attendance) -> None:
        self._rules, self._ask, self._attendance = job.agents, ask, attendance
        attendance.note_exchange(ask.work.round)
        self._quorum, self._grace, self._most = ask.who.quorum, job.agents.grace, math.inf
        self.is_over = False
        # An invited agent is in exactly one of working, silent and accepted. Working is ordered by last sign of life.
        self.working: dict[str, float] = {}
        self.silent: set[str] = set()
        self.accepted: dict[str, Reply] = {}
        # Why each agent that was invited, or would have been, does not count.
        self.rejected: dict[str, str] = {}
        self._causes: dict[str, Cause] = {}
        # Those that failed here, as against being slow, silent or at rest.
        self._failed: dict[str, Cause] = {}
        self._available: set[str] = set()
        self._sitting_out: dict[str, str] = {}
        self._invited_at: dict[str, float] = {}
        self._progress: dict[str, str] = {}
        self._restarts, self._missed_deadlines = Counter[str](), Counter[str]()
        self._slowest = 0.0
        # When each working agent next misses the job's deadline, the soonest first.
        self._deadlines: dict[str, float] = {}
        self._grace_end = math.inf

    def handle(self, event: Event, now: float) -> list[Action]:
        if self.is_over:
            return []
        self._attendance.now = now
        actions = self._note(event, now)
        self._notice_silence(now)
        for step in (self._close_if_done, self._pass_deadline, self._go_on):
            actions += [] if self.is_over else step(now)
        return actions

    def awaits(self, agent: str) -> bool:
        return not self.is_over and (agent in self.working or agent in self.silent)

    @property
    def wake_at(self) -> float:
        quietest = next(iter(self.working.values()), math.inf) + self._rules.patience
        return min(quietest, self._deadline, self._grace_end)

    def reason(self, now: float) -> str:
        """What is awaited, in a sentence."""
        return f"{self._tally()}; waiting for {listing((self._awaited(a, now) for a in sorted(self.working)), 3, '; ')}"

    @abstractmethod
    def _go_on(self, now: float) -> list[Action]:
        """After each event that did not end the exchange."""

    @abstractmethod
    def _arrive(self, agents: Collection[str]) -> None: ...

    @abstractmethod
    def _reconsider(self, agent: str) -> None:
        """It has left, or failed, or can no longer be counted on."""

    @abstractmethod
    def _has_untried_agents(self) -> bool: ...

    @property
    def _deadline(self) -> float:
        return next(iter(self._deadlines.values()), math.inf)

    def _start_deadline(self, agent: str, now: float) -> None:
        self._deadlines.pop(agent, None)
        if self._rules.deadline:
            self._deadlines[agent] = now + self._rules.deadline

    def _tally(self) -> str:
        invited = len(self.accepted) + len(self.working) + len(self.silent)
        return f"{len(self.accepted)} of {max(invited, self._quorum)} {self._ask.want.noun} in"

    def _waiting_for_more(self, ready: int) -> str:
        needed = self._ask.who.quorum
        return f"waiting for {count(needed - ready, 'more agent')} ({needed} needed, {ready} ready)"

    def _awaited(self, agent: str, now: float) -> str:
        if (quiet := now - self.working[agent]) > self._rules.patience / 2:
            return f"{agent}, silent for {duration(quiet)}"
        return ", ".join(filter(None, [agent, self._progress.get(agent)]))

    def _note(self, event: Event, now: float) -> list[Action]:
        match event:
            case events.Available(agents, sitting_out):
                self._arrive(agents)
                self._sitting_out |= sitting_out
                for agent in self._sitting_out.keys() & agents:
                    del self._sitting_out[agent]
            case events.Unavailable(agent, reason):
                self._leave(agent)
                self._sitting_out |= {agent: reason} if reason else {}
            case events.Alive(agent, progress, is_stalled) if self.awaits(agent):
                self._hear_from(agent, now)
                self._progress |= {} if progress is None else {agent: progress}
                return self._leave_out_if_stuck(agent, now) if is_stalled else []
            case events.Restarted(agent) if self.awaits(agent):
                self._hear_from(agent, now)
                self._restarts[agent] += 1
                if self._restarts[agent] % _MOST_RESTARTS == 0:
                    reason = f"it restarted {count(self._restarts[agent], 'time')} without finishing its work"
                    return self._reject(agent, reason, Cause.SYSTEM_FAULT, now)
            case events.Delivered(reply) if self.awaits(reply.agent):
                self._unseat(reply.agent)
                self.accepted[reply.agent] = reply
                self._slowest = max(self._slowest, now - self._invited_at[reply.agent])
            case events.Failed(agent, reason, cause) if self.awaits(agent):
                return self._reject(agent, reason, cause, now)
            case events.Declined(agent, reason) if self.awaits(agent):
                self._fail(agent, f"declined: {reason}", Cause.DECLINED, now)
            case events.Revoked(agent):
                if self.awaits(agent) or agent in self.accepted or agent in self.rejected:
                    self._unseat(agent)
                    self._leave_out(agent, "revoked", Cause.REVOKED)
                self._leave(agent)
                self._attendance.forget(agent)
        return []

    def _hear_from(self, agent: str, now: float) -> None:
        self.working.pop(agent, None)
        self.working[agent] = now
        if agent in self.silent:
            self.silent.remove(agent)
            self._start_deadline(agent, now)
            self._reconsider(agent)

    def _leave(self, agent: str) -> None:
        self._available.discard(agent)
        if not self.awaits(agent):
            self._reconsider(agent)

    def _leave_out_if_stuck(self, agent: str, now: float) -> list[Action]:
        self._reconsider(agent)
        taken = now - self._invited_at[agent]
        if len(self.accepted) < max(self._quorum, 1) or taken < _STALLED_FACTOR * self._slowest:
            return []
        reason = f"it showed no step for {duration(self._rules.stall)}, and took over ten times as long as the others"
        return self._reject(agent, reason, Cause.SYSTEM_FAULT, now)

    def _notice_silence(self, now: float) -> None:
        while self.working and next(iter(self.working.values())) + self._rules.patience <= now:
            agent = next(iter(self.working))
            del self.working[agent]
            self._deadlines.pop(agent, None)
            self.silent.add(agent)
            self._reconsider(agent)

    def _close_if_done(self, now: float) -> list[Action]:
        actions: list[Action] = []
        if self._invited_at and len(self.accepted) >= self._quorum:
            if self._grace is not None:
                self._grace_end = min(self._grace_end, now + self._grace)
            if self.working and now < min(self._grace_end, self._deadline) and len(self.accepted) < self._most:
                return []
            for agent, reason in self._ask.want.screen(self.accepted).items():
                actions += self._reject(agent, reason, Cause.EXPLODED, now)
            if not self.is_over and len(self.accepted) >= self._quorum:
                return [*actions, self._close(now)]
        self._grace_end = math.inf
        return actions

    def _pass_deadline(self, now: float) -> list[Action]:
        """That try is over, but its work goes on into the next one rather than start again."""
        actions: list[Action] = []
        while self._deadline <= now:
            agent = next(iter(self._deadlines))
            self._start_deadline(agent, now)
            self._missed_deadlines[agent] += 1
            self._leave_out(agent, "missed the deadline", Cause.TOO_SLOW)
            self._reconsider(agent)
            if self._missed_deadlines[agent] % QUICK_TRIES == 0:
                reason = f"missed the deadline of {duration(self._rules.deadline or 0)} {QUICK_TRIES} times"
                actions += self._reject(agent, reason, Cause.TOO_SLOW, now)
        return actions

    def _invite(self, agents: Collection[str], now: float) -> None:
        for agent in agents:
            self.working[agent] = self._invited_at[agent] = now
            self._start_deadline(agent, now)

    def _reject(self, agent: str, reason: str, cause: Cause, now: float) -> list[Action]:
        if self.is_over:
            return []
        self._fail(agent, reason, cause, now)
        rejection = events.Reject(agent, reason)
        return [rejection, self._give_up()] if self._is_hopeless(agent) else [rejection]

    def _fail(self, agent: str, reason: str, cause: Cause, now: float) -> None:
        self._unseat(agent)
        # A reply that was rejected took no longer than a sound one would have.
        was_the_last = not cause.is_in_the_reply and (self.accepted or not self.working)
        held_up = max(0, now - self._invited_at[agent] - self._slowest) if was_the_last else 0
        self._note_failure(agent, reason, cause, held_up)
        self._failed[agent] = cause
        self._reconsider(agent)

    def _note_failure(self, agent: str, reason: str, cause: Cause, held_up: float) -> None:
        self._leave_out(agent, reason, cause)
        missed = QUICK_TRIES if cause == Cause.TOO_SLOW else 0
        when = self._ask.work.round, self._attendance.now
        self._attendance.note_failure(agent, Failure(reason, cause, *when, held_up, self._ask.want.is_optional, missed))

    @property
    def _have_many_failed(self) -> bool:
        return not self.accepted and len(self._failed) >= _CONCLUSIVE_FAILURES

    def _is_hopeless(self, agent: str) -> bool:
        """Whether the work has failed on every device, in a way that waiting would not mend."""
        is_conclusive = self._have_many_failed
        if self.accepted or not (is_conclusive or self._attendance.failure_of(agent).tries >= QUICK_TRIES):
            return False
        may_yet_succeed = any(other not in self._failed for other in self.working)
        if may_yet_succeed or (self._has_untried_agents() and not is_conclusive):
            return False
        # Data that has been read before may well come back.
        passing = {Cause.TOO_SLOW, *([Cause.DATA_FAULT, Cause.SYSTEM_FAULT] if self._ask.work.round > 1 else [])}
        causes = [cause for cause in self._failed.values() if cause != Cause.DECLINED]
        is_everywhere = is_conclusive or len(causes) >= max(self._quorum, len(self._sound_but_away()) + 1)
        return is_everywhere and passing.isdisjoint(causes)

    def _sound_but_away(self) -> set[str]:
        return self._attendance.have_counted - self._available - self.accepted.keys()

    def _give_up(self) -> events.GiveUp:
        self.is_over = True
        tries = self._attendance.most_tries()
        return events.GiveUp(
            f"{count(tries, 'try', 'tries')} ended with too few valid {self._ask.want.noun}: {self._reasons()}"
        )

    def _close(self, now: float) -> events.Close:
        self.is_over = True
        for agent in self.silent:
            reason, quiet = f"silent for over {duration(self._rules.patience)}", self._rules.patience
            held_up = min(max(0, now - self._invited_at[agent] - self._slowest), quiet) / len(self.silent)
            self._note_failure(agent, reason, Cause.SILENT, held_up)
        replies = Replies(self.accepted[agent] for agent in sorted(self.accepted))
        self._leave_behind(replies)
        replies.absent = self.rejected = {a: why for a, why in self.rejected.items() if a not in self.accepted}
        replies.causes = self._causes
        replies.faults = {agent: why for agent, why in self.rejected.items() if agent in self._failed}
        for agent in self.accepted:
            self._attendance.note_reply(agent, self._ask.work_of(agent), self._ask.want.is_optional)
        if not self._ask.want.is_optional:
            self._attendance.note_absent(self._sitting_out | self.rejected, self._causes)
        return events.Close(replies)

    def _leave_behind(self, replies: Replies) -> None:
        """Those who are still working when it closes."""
        for agent in self.working:
            self._leave_out(agent, "too slow for the job's grace or deadline", Cause.TOO_SLOW)

    def _leave_out(self, agent: str, reason: str, cause: Cause) -> None:
        self.rejected[agent], self._causes[agent] = reason, cause

    def _unseat(self, agent: str) -> None:
        self.working.pop(agent, None)
        self._deadlines.pop(agent, None)
        self.silent.discard(agent)
        self.accepted.pop(agent, None)

    def _reasons(self) -> str:
        return by_reason({agent: why for agent, why in self.rejected.items() if agent not in self.accepted})
