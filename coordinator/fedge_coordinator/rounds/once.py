"""An exchange that asks each agent once, and closes with whatever comes: a step of a secure sum, or a secret sample."""

import math

from fedge.job import Job
from fedge.methods.exchange import Ask, Replies
from fedge.text import count
from fedge_coordinator.rounds.gather import Action, Close, Gather, Invite, Reject


def gather_for(job: Job, ask: Ask) -> Gather:
    return (Once if ask.is_once else Gather)(job, ask)


class Once(Gather):
    """It asks the Ask's `only`, even those who are reconnecting. Else it waits for a quorum to `draw` from."""

    def __init__(self, job: Job, ask: Ask) -> None:
        super().__init__(job, ask)
        self._has_asked, self._faults = False, dict[str, str]()

    def reason(self, now: float) -> str:
        if not self._ask.draw:
            return super().reason(now) if self.working else f"starting a secure sum again; {self._reasons()}"
        if self._has_asked:
            return "training; who takes part is secret"
        ready = len(self._invitable)
        return f"waiting for {count(self.quorum - ready, 'more agent')} ({self.quorum} needed, {ready} ready)"

    def _close_if_done(self, now: float) -> list[Action]:
        actions = [] if self._has_asked else self._ask_all(now)
        is_enough = len(self.accepted) >= self.quorum or self._ask.draw
        if self._has_asked and is_enough and self._grace is not None:
            self._grace_end = min(self._grace_end, now + self._grace)
        if not self._has_asked or (self.working and now < min(self._grace_end, self._deadline)):
            return actions
        # What is tried again at once would only be declined again.
        if self._resting_until and not is_enough:
            self._deadline = self._grace_end = math.inf
            return actions
        self._finish()
        self.rejected |= dict.fromkeys(self.working, "too slow for the job's grace or deadline")
        replies = Replies(self.accepted[agent] for agent in sorted(self.accepted))
        # A drawn agent that declines is not asked again, so that too is worth telling.
        self._faults |= {agent: self.rejected[agent] for agent in self._resting_until if self._ask.draw}
        replies.faults = self._faults
        return [*actions, Close(replies)]

    def _ask_all(self, now: float) -> list[Action]:
        if self._ask.draw and len(self._invitable) < self.quorum:
            return []
        chosen = sorted(self._ask.draw(sorted(self._invitable)) if self._ask.draw else self._ask.only or ())
        self._has_asked, self._deadline = True, now + (self._rules.deadline or math.inf)
        for agent in chosen:
            self.working[agent], self._try_of[agent] = now, 1
        return [Invite([agent for agent in chosen if agent in self._available])]

    def _reject(self, agent: str, reason: str) -> Reject:
        self._faults[agent] = reason
        return super()._reject(agent, reason)

    def _fill_quorum(self, now: float) -> list[Action]:
        return []
