"""Exchanges whose sums only fit together if they are over the very same sites."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import count
from typing import Any, TypeVar

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.exchange import Ask, Replies, Reply, Script
from fedge.tensors import whole_numbers
from fedge.tensors.layout import Array
from fedge.text import listing

T = TypeVar("T")

_MOST_SETBACKS = 10


class StartAgain(Exception):
    """The sites are no longer those that the earlier sums were over, or no longer have the same rows."""

    def __init__(self, present: frozenset[str] | None = None) -> None:
        self.present = present


class Cohort:
    """Those who answer its first exchange."""

    def __init__(self, ask: Ask) -> None:
        self._ask = ask
        # One for each site, with the seconds and metrics of all its replies.
        self.updates: dict[str, Reply] = {}
        self.agents: frozenset[str] = frozenset()

    @property
    def rows(self) -> int:
        return sum(update.samples for update in self.updates.values())

    def total(
        self, options: Mapping[str, Any], inputs: Mapping[str, Blob], size: int, is_sound: Callable[[Array], Any]
    ) -> Script[Array]:
        """The sum of the sites' vectors, each of which must have this size and be sound."""
        # Replies are unpacked to be checked, in any thread, so they are added up there too.
        total, added, lock = np.zeros(size, np.int64), Counter[str](), threading.Lock()

        def check(reply: Reply) -> Reply:
            values = whole_numbers.unpack(reply.payload.read(), size)
            if not (reply.samples and is_sound(values)):
                raise FedgeError("its sums cannot have come from any rows")
            with lock:
                np.add(total, values, out=total)
                added[reply.payload.digest] += 1
            return reply

        ask = self._ask
        replies: Replies = yield replace(
            ask,
            inputs={**ask.inputs, **inputs},
            options={**ask.options, **options},
            max_reply_bytes=whole_numbers.most_bytes(size),
            check=check,
            integers=size,
        )
        if replies.present is not None:
            raise StartAgain(replies.present)
        with lock:
            # A check that is still running must not add to what is returned.
            found, total = total, np.empty(size, np.int64)
            were_all_counted = added == Counter(reply.payload.digest for reply in replies)
        if not were_all_counted:
            found = sum(
                (whole_numbers.unpack(reply.payload.read(), size) for reply in replies), np.zeros(size, np.int64)
            )
        for reply in replies:
            first = self.updates.get(reply.agent, replace(reply, seconds=0))
            self.updates[reply.agent] = replace(first, seconds=first.seconds + reply.seconds)
        self.agents = frozenset(agent for reply in replies for agent in reply.agents)
        self._ask = replace(ask, only=self.agents, quorum=len(self.agents), sampled=False, may_end_short=True)
        return found


def with_one_cohort(first: Ask, work: Callable[[Cohort], Script[T]]) -> Script[tuple[T, list[Reply]]]:
    """Do `work`, and do it again with those who are present whenever a site is lost on the way."""
    ask, lost, setbacks = first, set[str](), 0
    for attempt in count():
        # Numbered, so that no site answers from before its rows changed.
        cohort = Cohort(replace(ask, options={**ask.options, "try": attempt}))
        try:
            return (yield from work(cohort)), list(cohort.updates.values())
        except StartAgain as setback:
            present = setback.present
        lost |= cohort.agents - (present or cohort.agents)
        if present and len(present - lost) >= (first.quorum or 1):
            ask = replace(first, only=present - lost, may_end_short=True)
        elif (setbacks := setbacks + 1) < _MOST_SETBACKS:
            ask = first
        else:
            break
    cause = f"{listing(sorted(lost))} kept dropping out" if lost else "the sites' sums did not agree between levels"
    raise FedgeError(f"its trees were started {_MOST_SETBACKS} times or more, and {cause}")
