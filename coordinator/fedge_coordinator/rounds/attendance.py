"""What a job remembers of its agents between exchanges: who counted, who failed, and so who rests and for how long.

An agent that has failed is a spare or it is needed. A spare rests, so that the others do not wait for it in every
round. One that the quorum needs is tried again after pauses that double, until its tries are used up.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from fedge.exchange.reply import Cause, Reply
from fedge.exchange.work import Work
from fedge.text import count, listing

# In one round. With their pauses they take ten minutes.
TRIES = 12
# For what waiting is unlikely to mend.
QUICK_TRIES = 3
ASK_AGAIN_SECONDS = 5.0
_LONGEST_PAUSE_SECONDS = 120.0
# A spare rests for a number of rounds that doubles, within this time.
_REST_SECONDS = 600.0
# It also rests for so many times as long as it held the others up, within the longer time.
_REST_FACTOR, _LONGEST_REST_SECONDS = 20, 3600.0
_NAMED_AGENTS = 10


def pause_after(tries: int) -> float:
    return min(2.0 ** min(tries - 1, TRIES), _LONGEST_PAUSE_SECONDS) if tries else 0.0


@dataclass(frozen=True, slots=True)
class Stamp:
    """The work that an agent's update answered. What its device kept after that is what it goes on from."""

    round: int
    # Empty in the records of version 0.1.0.
    digest: str = ""


@dataclass(frozen=True, slots=True)
class Failure:
    reason: str
    cause: Cause
    round: int
    at: float
    # How much longer the exchange took for waiting for it.
    held_up: float = 0.0
    # It happened in work that the model can do without, and bars the agent from no other.
    is_optional: bool = False
    # Each uses up a try.
    missed_deadlines: int = 0
    # The rounds with a failure since the agent last counted, and the tries that it has used in the latest.
    rounds: int = 1
    tries: int = 1


class Attendance:
    """It reads no clock. The round machine sets `now`."""

    def __init__(self, records: Iterable[Mapping[str, Any]] = ()) -> None:
        self.now = 0.0
        # No exchange starts before then, unless an agent arrives.
        self.paused_until, self.paused_because = 0.0, ""
        self.kept: dict[str, Stamp] = {}
        # Whose work the uncommitted round holds.
        self.answered: dict[str, Stamp] = {}
        self._round, self._failures = 0, dict[str, Failure]()
        self._last_counted: dict[str, int] = {}
        # Why each has not counted since.
        self._absent: dict[str, str] = {}
        for record in records:
            self._recall(record)

    @property
    def have_counted(self) -> set[str]:
        """And have not failed since, other than by being away."""
        excused = (Cause.SILENT, Cause.DECLINED)
        return self._last_counted.keys() - {a for a, failure in self._failures.items() if failure.cause not in excused}

    def note_failure(self, agent: str, failure: Failure) -> None:
        failure = replace(failure, tries=max(1, failure.missed_deadlines))
        if before := self._failures.get(agent):
            is_same_round = before.round == failure.round
            rounds, tries = before.rounds + (not is_same_round), before.tries * is_same_round + failure.tries
            is_optional = failure.is_optional and before.is_optional
            failure = replace(failure, rounds=rounds, tries=tries, is_optional=is_optional)
        self._failures[agent] = replace(failure, tries=0) if failure.cause == Cause.DECLINED else failure

    def note_lost(self, lost: Mapping[str, str]) -> None:
        """Those for want of whom a script fell short. Those that were merely slow have not failed until now."""
        slow = [agent for agent in lost if not self._in_this_round(agent)]
        for agent in slow:
            self.note_failure(agent, Failure(lost[agent], Cause.TOO_SLOW, self._round, self.now))

    def note_exchange(self, number: int) -> None:
        self._round = number

    def note_reply(self, agent: str, work: Work, is_optional: bool) -> None:
        if work.keeps_state:
            self.answered[agent] = Stamp(work.round, work.digest)
        elif is_optional and agent in self._failures and self._failures[agent].is_optional:
            del self._failures[agent]

    def note_absent(self, reasons: Mapping[str, str], causes: Mapping[str, str] = {}) -> None:
        """One that rests keeps the reason for which it does."""
        for agent, reason in reasons.items():
            if causes.get(agent) not in (Cause.RESTING, Cause.REVOKED) and self._last_counted.get(agent) != self._round:
                self._absent[agent] = reason

    def note_counted(self, agents: Iterable[str]) -> None:
        """Once their part in the round is certain, short of a crash."""
        for agent in agents:
            self._last_counted[agent] = self._round
            self._absent.pop(agent, None)
            if agent in self._failures and not self._failures[agent].is_optional:
                del self._failures[agent]

    def note_updates(self, updates: Iterable[Reply]) -> dict[str, Stamp]:
        stamps = {agent: self.answered[agent] for update in updates for agent in update.agents}
        self.kept |= stamps
        self.note_counted(stamps)
        return stamps

    def note_commit(self) -> None:
        self.answered = {}

    def forget(self, agent: str) -> None:
        for by_agent in (self._failures, self._last_counted, self._absent):
            by_agent.pop(agent, None)

    def has_counted(self, agent: str) -> bool:
        return bool(self._last_counted.get(agent))

    def has_declined(self, agent: str) -> bool:
        """Whether that is the last that it did, since it last counted."""
        return agent in self._failures and self._failures[agent].cause == Cause.DECLINED

    def failure_of(self, agent: str) -> Failure:
        failure = self._failures[agent]
        return failure if failure.round == self._round else replace(failure, tries=0)

    def rests(self, agent: str, is_optional: bool = False) -> bool:
        """Whether it is invited only if the quorum needs it."""
        if not (failure := self._failures.get(agent)):
            return False
        if failure.is_optional and not is_optional:
            return False
        # An agent whose update was rejected can still score the model, and costs nobody any time.
        if is_optional and not failure.is_optional and failure.cause.is_in_the_reply:
            return False
        return failure.round == self._round or self._has_rest_left(failure)

    def why_it_rests(self, agent: str) -> str:
        failure = self._failures[agent]
        if failure.round == self._round or failure.cause == Cause.DECLINED:
            return failure.reason
        return f"resting after {count(failure.rounds, 'failed round')}: {failure.reason}"

    def resting(self) -> dict[str, str]:
        """Those that keep failing to train, with the latest reason. The plan may be running in a thread meanwhile."""
        failures = sorted(self._failures.copy().items())
        return {
            agent: each.reason
            for agent, each in failures
            if not each.is_optional and (each.tries > 1 or _keeps_failing(each))
        }

    def next_try_at(self, agent: str) -> float:
        """Of one that rests and is needed."""
        failure = self.failure_of(agent)
        return failure.at + (ASK_AGAIN_SECONDS if failure.cause == Cause.DECLINED else pause_after(failure.tries))

    def most_tries(self) -> int:
        return max((self.failure_of(agent).tries for agent in self._failures), default=0)

    def has_used_its_tries(self, agent: str) -> bool:
        failure = self.failure_of(agent)
        return failure.tries >= (QUICK_TRIES if failure.cause.is_in_the_reply or failure.missed_deadlines else TRIES)

    def left_out(self) -> str:
        """Who never counted, or stopped counting, and why. Empty if nobody did."""
        since = {agent: self._last_counted.get(agent) for agent in self._absent}
        named = {f"{a} after round {since[a]}" if since[a] else a: reason for a, reason in self._absent.items()}
        return by_reason(named, _NAMED_AGENTS)

    def _in_this_round(self, agent: str) -> bool:
        return agent in self._failures and self._failures[agent].round == self._round

    def _has_rest_left(self, failure: Failure) -> bool:
        if not _keeps_failing(failure):
            return False
        rested = self.now - failure.at
        if rested < min(_REST_FACTOR * failure.held_up, _LONGEST_REST_SECONDS):
            return True
        if failure.cause == Cause.DECLINED or failure.cause.is_in_the_link:
            return rested < ASK_AGAIN_SECONDS
        # In rounds, so that a simulation and a fleet leave out the same updates.
        return self._round - failure.round < 2 ** min(failure.rounds - 1, 30) and rested < _REST_SECONDS

    def _recall(self, record: Mapping[str, Any]) -> None:
        self._round = number = record["round"]
        self.note_absent({each["agent"]: each["reason"] for each in record["rejected"]}, record.get("causes", {}))
        self.note_counted(record["agents"])
        for work in record.get("work", ()):
            self.kept |= dict.fromkeys(work["agents"], Stamp(work["round"], work["digest"]))
        if "work" not in record:
            # A record of version 0.1.0, where only FedBuff's staleness tells when an update was asked for.
            staleness = record.get("method", {}).get("staleness", {})
            self.kept |= {agent: Stamp(number - staleness.get(agent, 0)) for agent in record["agents"]}


def _keeps_failing(failure: Failure) -> bool:
    """Anyone may fail once, and links fail all the time."""
    return failure.rounds > (2 if failure.cause.is_in_the_link else 1)


def by_reason(reasons: Mapping[str, str], most: int = 3) -> str:
    agents_by_reason: dict[str, list[str]] = {}
    for agent in sorted(reasons):
        agents_by_reason.setdefault(reasons[agent], []).append(agent)
    return listing((f"{listing(agents, most)}: {reason}" for reason, agents in agents_by_reason.items()), most, "; ")
