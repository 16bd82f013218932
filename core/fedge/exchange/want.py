"""What an exchange's replies are, and how they add. Privacy and compression act on this, whatever the work is."""

import threading
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, Self

import numpy as np

from fedge.errors import FedgeError
from fedge.exchange.norm_limit import NormLimit
from fedge.exchange.reply import Reply
from fedge.tensors import whole_numbers
from fedge.tensors.layout import Array
from fedge.tensors.model import Model

Check = Callable[[Reply], Reply]

# A metric by which a method's device half can say what its update weighs in a secure sum, for each sample.
WEIGHT_PER_SAMPLE = "weight_per_sample"


def _as_it_is(reply: Reply) -> Reply:
    return reply


@dataclass(frozen=True, kw_only=True)
class Want:
    """Each reply by itself. The subclasses can be summed."""

    most_bytes: int = 0
    # Runs on each reply as it arrives. It returns the reply to keep, or raises a FedgeError to reject it.
    check: Check = _as_it_is

    noun: ClassVar[str] = "replies"
    # Whether a reply may well be as large as `most_bytes`.
    is_bulky: ClassVar[bool] = False
    # Whether the model is the same without them. An agent that fails to give one can still train.
    is_optional: ClassVar[bool] = False

    def screen(self, replies: Mapping[str, Reply]) -> dict[str, str]:
        """Runs on the replies together, before they count. It returns the agents to set aside, with reasons."""
        return {}

    def checking_first(self, check: Check) -> Self:
        return replace(self, check=lambda reply: self.check(check(reply)))

    def as_receipts(self) -> Self:
        """For agents that keep their results, and only say that they have one."""
        return replace(self, check=_as_it_is)


@dataclass(frozen=True, kw_only=True)
class WeightedMean(Want):
    """Whole models, each trained from `start`."""

    start: Model
    by_samples: bool = True
    limit: NormLimit | None = None

    noun = "updates"
    is_bulky = True

    @classmethod
    def of(cls, start: Model, by_samples: bool = True, limit: NormLimit | None = None) -> Self:
        check = partial(check_update, start)
        return cls(most_bytes=start.blob.size, check=check, start=start, by_samples=by_samples, limit=limit)

    def screen(self, replies: Mapping[str, Reply]) -> dict[str, str]:
        return self.limit.find_explosions(replies) if self.limit else {}

    def as_receipts(self) -> Self:
        return replace(super().as_receipts(), limit=None)


def weight_of(reply: Reply, by_samples: bool) -> float:
    """Of one agent's update, and equally of a summed one."""
    if WEIGHT_PER_SAMPLE in reply.metrics:
        return reply.total(WEIGHT_PER_SAMPLE)
    return reply.samples if by_samples else len(reply.agents)


def check_update(start: Model, reply: Reply) -> Reply:
    if not reply.samples:
        raise FedgeError("it has zero training samples")
    return replace(reply, norm=start.distance_to(reply.payload))


class _RunningSum:
    """Replies are unpacked to be checked, in any thread, so they are added up there too."""

    def __init__(self, size: int, is_sound: Callable[[Array], Any]) -> None:
        self._size, self._is_sound = size, is_sound
        self._total, self._added, self._lock = np.zeros(size, np.int64), Counter[str](), threading.Lock()

    def check(self, reply: Reply) -> Reply:
        values = self._unpack(reply)
        if not (reply.samples and self._is_sound(values)):
            raise FedgeError("its sums cannot have come from any rows")
        with self._lock:
            self._total += values
            self._added[reply.payload.digest] += 1
        return reply

    def over(self, replies: Sequence[Reply]) -> Array:
        with self._lock:
            # A check that is still running must not add to what is returned.
            total, self._total = self._total, np.zeros(self._size, np.int64)
            added, self._added = self._added, Counter()
        if added == Counter(reply.payload.digest for reply in replies):
            return total
        return sum(map(self._unpack, replies), np.zeros(self._size, np.int64))

    def _unpack(self, reply: Reply) -> Array:
        return whole_numbers.unpack(reply.payload.read(), self._size)


@dataclass(frozen=True, kw_only=True)
class WholeNumbers(Want):
    """Packed vectors of `size` whole numbers, of which only the sum is used."""

    size: int
    add: Callable[[Sequence[Reply]], Array]

    noun = "updates"
    is_bulky = True

    @classmethod
    def of(cls, size: int, is_sound: Callable[[Array], Any] = lambda values: True) -> Self:
        running = _RunningSum(size, is_sound)
        return cls(most_bytes=whole_numbers.most_bytes(size), check=running.check, size=size, add=running.over)
