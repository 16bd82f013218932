"""Whom an exchange invites, and when it is over.

Once `quorum` replies are in, the others are awaited only within the job's `grace`, `deadline` and `stall`.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from fedge.exchange.work import Work


@dataclass(frozen=True)
class Sample:
    """Whoever is there, drawn by the job's seed. It replaces those who fail, and never closes below its quorum."""

    quorum: int
    # The exchanges of one round draw the same agents. Default: all.
    most: int | None = None
    # Default: any that the job selects.
    among: frozenset[str] | None = None
    # Whether to start before a quorum is online, for agents that may never be online together.
    in_turns: bool = False


@dataclass(frozen=True)
class Buffer(Sample):
    """Closes as soon as the quorum is in, and leaves the others working."""

    in_turns: bool = True
    # Those who are to go on with what they were asked before.
    earlier: Mapping[str, Work] = field(default_factory=dict)


@dataclass(frozen=True)
class BestEffort:
    """Asks each of `agents` once, and closes with whatever comes. With no quorum, only those online are asked."""

    quorum: int
    agents: frozenset[str]


@dataclass(frozen=True)
class SameCohort(BestEffort):
    """For sums that only fit together if they are over the very same agents. Without all of them it falls short."""


@dataclass(frozen=True)
class SecretDraw:
    """Waits until a quorum is online, asks once those that `draw` picks of them, and closes with whatever comes."""

    quorum: int
    draw: Callable[[list[str]], list[str]]
    # The draws that have given nothing but failures since one gave an update. Each costs privacy, so it pauses first.
    failed_draws: int = 0


Who = Sample | BestEffort | SecretDraw
