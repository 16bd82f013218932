"""The one primitive under every method: ask a cohort, gather a quorum, and get their replies."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from typing import Any, TypeVar

from fedge.blob import Blob


@dataclass(frozen=True, slots=True)
class Reply:
    agent: str
    samples: int
    metrics: Mapping[str, float]
    seconds: float
    payload: Blob
    # How far the update moved the model, once it has been checked.
    norm: float = 0.0


@dataclass(frozen=True)
class Ask:
    """What each agent of a cohort is to do."""

    kind: str
    round: int
    inputs: Mapping[str, Blob] = field(default_factory=dict)
    options: Mapping[str, Any] = field(default_factory=dict)
    max_reply_bytes: int = 0
    # Runs on each reply as it arrives. It returns the reply to keep, or raises a FedgeError to reject it.
    check: Callable[[Reply], Reply] = lambda reply: reply
    # Runs on the replies together, before they count. It returns the agents to set aside, with reasons.
    screen: Callable[[Mapping[str, Reply]], dict[str, str]] = lambda replies: {}
    # Whether `per_round` limits the cohort. The exchanges of one round draw the same agents.
    sampled: bool = True
    # Default: the job's.
    quorum: int | None = None
    # The agents that may be invited. Default: any that the job selects.
    only: frozenset[str] | None = None
    # What one agent gets on top of `inputs`. It must be the same if this round is played again.
    inputs_for: Callable[[str], Mapping[str, Blob]] = lambda agent: {}

    def inputs_of(self, agent: str) -> dict[str, Blob]:
        return {**self.inputs, **self.inputs_for(agent)}


T = TypeVar("T")
# Code that yields each Ask and is sent the accepted replies, sorted by agent. It does no I/O but on blobs, so
# the coordinator and a local run drive the very same script.
Script = Generator[Ask, list[Reply], T]
