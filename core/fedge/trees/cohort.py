"""Exchanges whose sums only fit together if they are over the very same sites."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from fedge.blob import Blob
from fedge.exchange.reply import Replies, Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import WholeNumbers
from fedge.exchange.who import SameCohort, Who
from fedge.exchange.work import Work
from fedge.tensors.layout import Array


class Cohort:
    """Those of `who` that answer its first exchange. If one is lost later, the round falls short and starts again."""

    def __init__(self, work: Work, who: Who, attempt: int) -> None:
        # Numbered, so that no site answers from before its rows changed.
        self._work, self._who = work.adding(options={"try": attempt}), who
        # One for each site, with the seconds and metrics of all its replies.
        self.updates: dict[str, Reply] = {}

    @property
    def rows(self) -> int:
        return sum(update.samples for update in self.updates.values())

    def total(
        self, options: Mapping[str, Any], inputs: Mapping[str, Blob], size: int, is_sound: Callable[[Array], Any]
    ) -> Script[Array]:
        """The sum of the sites' vectors, each of which must have this size and be sound."""
        want = WholeNumbers.of(size, is_sound)
        replies: Replies = yield Ask(self._work.adding(inputs, options), self._who, want)
        for reply in replies:
            first = self.updates.get(reply.agent, replace(reply, seconds=0))
            self.updates[reply.agent] = replace(first, seconds=first.seconds + reply.seconds)
        self._who = SameCohort(self._who.quorum, frozenset(agent for reply in replies for agent in reply.agents))
        return want.add(replies)
