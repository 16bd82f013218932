"""One exchange as a state machine: whom to invite, how long to wait, and when it counts.

It does no I/O and reads no clock. A driver feeds it events with the time, calls again with Tick at `wake_at`,
and carries out the actions. An event costs constant time, except one that invites or closes.
"""

import math
from collections.abc import Callable, Collection
from dataclasses import dataclass

from fedge.job import Job
from fedge.methods.exchange import Ask, Replies, Reply
from fedge.privacy import MASKING
from fedge.seeds import derive_seed
from fedge.text import count, duration, listing

TRIES = 3
ASK_AGAIN_SECONDS = 5.0


@dataclass(frozen=True, slots=True)
class Available:
    agents: Collection[str]


@dataclass(frozen=True, slots=True)
class Unavailable:
    """The agent cannot be invited now. Work that it already holds is still awaited."""

    agent: str


@dataclass(frozen=True, slots=True)
class Alive:
    agent: str
    progress: str | None = None


@dataclass(frozen=True, slots=True)
class Delivered:
    reply: Reply


@dataclass(frozen=True, slots=True)
class Failed:
    agent: str
    reason: str


@dataclass(frozen=True, slots=True)
class Declined:
    agent: str
    reason: str


@dataclass(frozen=True, slots=True)
class Revoked:
    agent: str


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class Invite:
    agents: list[str]


@dataclass(frozen=True, slots=True)
class Reject:
    agent: str
    reason: str


@dataclass(frozen=True, slots=True)
class Close:
    replies: Replies


@dataclass(frozen=True, slots=True)
class GiveUp:
    reason: str


Event = Available | Unavailable | Alive | Delivered | Failed | Declined | Revoked | Tick
Action = Invite | Reject | Close | GiveUp

_NOUNS = {"train": "updates", "evaluate": "evaluations", "describe": "descriptions", MASKING: "masked replies"}


class Gather:
    def __init__(self, job: Job, ask: Ask) -> None:
        self._rules, self._noun = job.agents, _NOUNS.get(ask.kind, "replies")
        self._cohort = ask.most or (job.agents.per_round if ask.sampled else None) or math.inf
        self._rank: Callable[[str], int] = lambda agent: derive_seed(job.seed, "cohort", ask.round, agent)
        self._ask = ask
        self._grace = 0 if ask.is_asynchronous else job.agents.grace
        self.quorum = ask.quorum or job.agents.min
        self.is_over = False
        # An invited agent is in exactly one of working, silent and accepted. Working is ordered by last sign of life.
        self.working: dict[str, float] = {}
        self.silent: set[str] = set()
        self.accepted: dict[str, Reply] = {}
        # Why each agent that was invited does not count.
        self.rejected: dict[str, str] = {}
        self._available: set[str] = set()
        self._invitable: set[str] = set()
        # Available, but not among the Ask's `only`.
        self._bystanders: set[str] = set()
        self._resting_until: dict[str, float] = {}
        self._progress: dict[str, str] = {}
        self._try_of: dict[str, int] = {}
        self._failed_tries = 0
        self._deadline = self._grace_end = math.inf

    def handle(self, event: Event, now: float) -> list[Action]:
        if self.is_over:
            return []
        actions = self._note(event, now)
        self._pass_time(now)
        actions += self._close_if_done(now)
        actions += [] if self.is_over else self._fill_quorum(now)
        return actions if self.is_over or self.working else actions + self._end_short()

    def awaits(self, agent: str) -> bool:
        return not self.is_over and (agent in self.working or agent in self.silent)

    @property
    def wake_at(self) -> float:
        quietest = next(iter(self.working.values()), math.inf) + self._rules.patience
        return min(quietest, self._deadline, self._grace_end, next(iter(self._resting_until.values()), math.inf))

    def reason(self, now: float) -> str:
        """What is awaited, in a sentence."""
        invited = len(self.accepted) + len(self.working) + len(self.silent)
        tally = f"{len(self.accepted)} of {max(invited, self.quorum)} {self._noun} in"
        if self.working:
            return f"{tally}; waiting for {listing((self._awaited(a, now) for a in sorted(self.working)), 3, '; ')}"
        ready = len(self.accepted) + len(self._invitable)
        parts = [tally] if invited else []
        parts.append(f"waiting for {count(self.quorum - ready, 'more agent')} ({self.quorum} needed, {ready} ready)")
        parts += [f"{listing(sorted(self.silent))} went silent"] if self.silent else []
        return "; ".join(parts + ([self._reasons()] if self.rejected else []))

    def _awaited(self, agent: str, now: float) -> str:
        if (quiet := now - self.working[agent]) > self._rules.patience / 2:
            return f"{agent}, silent for {duration(quiet)}"
        return ", ".join(filter(None, [agent, self._progress.get(agent)]))

    def _note(self, event: Event, now: float) -> list[Action]:
        match event:
            case Available(agents):
                if (only := self._ask.only) is not None:
                    self._bystanders.update(agent for agent in agents if agent not in only)
                    agents = [agent for agent in agents if agent in only]
                self._available.update(agents)
                for agent in agents:
                    self._resting_until.pop(agent, None)
                    self._offer(agent)
            case Unavailable(agent):
                self._available.discard(agent)
                self._invitable.discard(agent)
                self._bystanders.discard(agent)
            case Alive(agent, progress) if self.awaits(agent):
                self._unseat(agent)
                self.working[agent] = now
                if progress is not None:
                    self._progress[agent] = progress
            case Delivered(reply) if self.awaits(reply.agent):
                self._unseat(reply.agent)
                self.accepted[reply.agent] = reply
            case Failed(agent, reason) if self.awaits(agent):
                return [self._reject(agent, reason)]
            case Declined(agent, reason) if self.awaits(agent):
                self._unseat(agent)
                self.rejected[agent] = f"declined: {reason}"
                self._resting_until[agent] = now + ASK_AGAIN_SECONDS
            case Revoked(agent):
                self._note(Unavailable(agent), now)
                if self.awaits(agent) or agent in self.accepted:
                    self._unseat(agent)
                    self.rejected[agent] = "revoked"
        return []

    def _pass_time(self, now: float) -> None:
        while self.working and next(iter(self.working.values())) + self._rules.patience <= now:
            agent = next(iter(self.working))
            self._unseat(agent)
            self.silent.add(agent)
        while self._resting_until and next(iter(self._resting_until.values())) <= now:
            agent = next(iter(self._resting_until))
            del self._resting_until[agent]
            self._offer(agent)

    def _close_if_done(self, now: float) -> list[Action]:
        actions: list[Action] = []
        if len(self.accepted) >= self.quorum:
            if self._grace is not None:
                self._grace_end = min(self._grace_end, now + self._grace)
            if self.working and now < min(self._grace_end, self._deadline):
                return []
            actions += [self._reject(agent, reason) for agent, reason in self._ask.screen(self.accepted).items()]
        if len(self.accepted) < self.quorum:
            self._grace_end = math.inf
            return actions
        self._finish()
        replies = Replies(self.accepted[agent] for agent in sorted(self.accepted))
        if self._ask.is_asynchronous:
            replies.unfinished = tuple(self.working)
        else:
            self.rejected |= dict.fromkeys(self.working, "too slow for the job's grace or deadline")
        return [*actions, Close(replies)]

    def _end_short(self, still_working: Collection[str] = ()) -> list[Action]:
        if not self._ask.may_end_short:
            return []
        present = {*self.accepted, *still_working, *self._bystanders, *self._invitable.difference(self.rejected)}
        if len(present) < self._rules.min:
            return []
        self.rejected = dict.fromkeys((self._ask.only or present) - present, "it left in mid-round") | self.rejected
        self._finish()
        replies = Replies()
        replies.present = frozenset(present)
        return [Close(replies)]

    def _finish(self) -> None:
        self.is_over = True
        self.rejected |= dict.fromkeys(self.silent, f"silent for over {duration(self._rules.patience)}")
        self.rejected = {agent: reason for agent, reason in self.rejected.items() if agent not in self.accepted}

    def _fill_quorum(self, now: float) -> list[Action]:
        missed_deadline = now >= self._deadline and bool(self.working)
        if now >= self._deadline:
            # That try is over, but its work goes on into the next one rather than start again.
            self._failed_tries += missed_deadline
            self._deadline = math.inf
            self.rejected |= dict.fromkeys(self.working, "missed the deadline")
        counted_on = len(self.accepted) + len(self.working)
        if self._failed_tries >= TRIES and (missed_deadline or counted_on + len(self.silent) < self.quorum):
            if short := self._end_short(() if missed_deadline else self.working):
                return short
            self.is_over = True
            return [GiveUp(f"{TRIES} tries ended with too few valid {self._noun}: {self._reasons()}")]
        can_invite = counted_on < self.quorum <= counted_on + len(self._invitable)
        actions: list[Action] = [self._invite(self._cohort - counted_on, now)] if can_invite else []
        if self._rules.deadline and self.working and (can_invite or self._deadline == math.inf):
            self._deadline = now + self._rules.deadline
        return actions

    def _invite(self, room: float, now: float) -> Invite:
        chosen = sorted(self._invitable)
        if room < len(chosen):
            earlier, last = self._ask.earlier, self._ask.last_resort.union(self.rejected)
            chosen.sort(key=lambda agent: (agent in last, agent not in earlier, self._rank(agent)))
            del chosen[int(room) :]
        self._invitable.difference_update(chosen)
        for agent in chosen:
            self.working[agent], self._try_of[agent] = now, self._failed_tries + 1
        return Invite(chosen)

    def _reject(self, agent: str, reason: str) -> Reject:
        self._unseat(agent)
        self.rejected[agent] = reason
        # Many agents failing in one try make one failed try, and the next starts without waiting for the slow.
        self._failed_tries = max(self._failed_tries, self._try_of[agent])
        self._offer(agent)
        return Reject(agent, reason)

    def _unseat(self, agent: str) -> None:
        self.working.pop(agent, None)
        self.silent.discard(agent)
        self.accepted.pop(agent, None)

    def _offer(self, agent: str) -> None:
        if agent in self._available and not self.awaits(agent) and agent not in self.accepted:
            self._invitable.add(agent)

    def _reasons(self) -> str:
        agents_by_reason: dict[str, list[str]] = {}
        for agent in sorted(self.rejected.keys() - self.accepted.keys()):
            agents_by_reason.setdefault(self.rejected[agent], []).append(agent)
        return listing((f"{listing(agents)}: {reason}" for reason, agents in agents_by_reason.items()), 3, "; ")
