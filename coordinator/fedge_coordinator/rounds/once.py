"""Exchanges that ask each agent once, and close with whatever comes."""

from collections.abc import Collection
from itertools import filterfalse

from fedge.exchange.script import Ask
from fedge.exchange.who import BestEffort, SameCohort, SecretDraw
from fedge.settings.job import JobSettings
from fedge.text import duration
from fedge_coordinator.rounds.attendance import Attendance, pause_after
from fedge_coordinator.rounds.events import Action, Invite
from fedge_coordinator.rounds.gather import Gather


class _Once(Gather):
    _has_asked = False

    def _arrive(self, agents: Collection[str]) -> None:
        self._available.update(agents)

    def _reconsider(self, agent: str) -> None:
        pass

    def _has_untried_agents(self) -> bool:
        return False

    def _ask_all(self, agents: Collection[str], now: float) -> list[Action]:
        """One that is reconnecting is awaited too, and gets its work when it is back."""
        self._has_asked = True
        self._invite(agents := sorted(agents), now)
        return [Invite([agent for agent in agents if agent in self._available])]

    def _close_if_idle(self, now: float) -> list[Action]:
        return [self._close(now)] if self._has_asked and not self.working else []


class AskingOnce(_Once):
    def __init__(self, job: JobSettings, ask: Ask, who: BestEffort, attendance: Attendance) -> None:
        super().__init__(job, ask, attendance)
        self._who = who
        # Leaving out the slow would only make it fall short.
        self._grace = None if isinstance(who, SameCohort) else self._grace

    def _go_on(self, now: float) -> list[Action]:
        actions = [] if self._has_asked else self._ask_all(self._who.agents if self._quorum else self._at_hand(), now)
        return actions + self._close_if_idle(now)

    def _at_hand(self) -> list[str]:
        online = self._who.agents & self._available
        return [agent for agent in online if not self._attendance.rests(agent, self._ask.want.is_optional)]

    def _is_hopeless(self, agent: str) -> bool:
        return len(self._failed) == len(self._who.agents) and super()._is_hopeless(agent)


class Drawing(_Once):
    """Who rests has no bearing on the draw, and a draw is never repeated, whatever comes of it."""

    def __init__(self, job: JobSettings, ask: Ask, who: SecretDraw, attendance: Attendance) -> None:
        super().__init__(job, ask, attendance)
        self._who, self._quorum = who, 0
        self._paused_until = attendance.now + pause_after(who.failed_draws) if who.failed_draws else 0.0

    @property
    def wake_at(self) -> float:
        return self._paused_until or super().wake_at

    def reason(self, now: float) -> str:
        if self._paused_until:
            return f"drawing again in {duration(max(0, self._paused_until - now))}, since all who were drawn failed"
        return "training; who takes part is secret" if self._has_asked else self._waiting_for_more(len(self._available))

    def _go_on(self, now: float) -> list[Action]:
        if now >= self._paused_until:
            self._paused_until = 0.0
        if self._has_asked or self._paused_until or len(self._available) < self._who.quorum:
            return self._close_if_idle(now)
        drawn = self._who.draw(sorted(self._available))
        asked = drawn if self._who.failed_draws else list(filterfalse(self._attendance.rests, drawn))
        return self._ask_all(asked, now) + self._close_if_idle(now)

    def _is_hopeless(self, agent: str) -> bool:
        return False
