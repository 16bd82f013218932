"""The one primitive under every method: ask a cohort, gather a quorum, and get their replies."""

import json
from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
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
    state_was_lost: bool = False
    # Under `[privacy]` one reply stands for all these agents, and names none.
    summed: tuple[str, ...] | None = None

    @property
    def agents(self) -> tuple[str, ...]:
        return (self.agent,) if self.summed is None else self.summed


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
    # If some of `only` are lost and the job has a quorum without them, close short rather than wait for them.
    may_end_short: bool = False
    # What one agent gets on top of `inputs`. It must be the same if this round is played again.
    inputs_for: Callable[[str], Mapping[str, Blob]] = lambda agent: {}

    # Whether those who answer have an update in the round, so that what they keep moves on.
    settles_updates: bool = False
    # Its replies are packed vectors of this many whole numbers, of which only the sum is used.
    integers: int = 0

    # For `[privacy]`. Each agent is asked once, and it closes with whatever comes: they are `only`, or what `draw`
    # picks from those available.
    is_once: bool = False
    draw: Callable[[list[str]], list[str]] | None = None
    # A limit on the cohort besides `per_round`, and those who are invited last.
    most: int | None = None
    last_resort: frozenset[str] = frozenset()
    # Where `screen` cannot see single updates, each agent keeps back one that is longer than this.
    largest_norm: float | None = None

    # Close as soon as the quorum is in, and leave the others working. The next Ask says, under `earlier`, which of
    # them are to go on with what they were asked before.
    is_asynchronous: bool = False
    earlier: Mapping[str, "Ask"] = field(default_factory=dict)
    # Given the digest of a model that an agent has, what turns that into its "model" input, if anything smaller does.
    patch_from: Callable[[str], Blob | None] = lambda digest: None

    def of(self, agent: str) -> "Ask":
        return self.earlier.get(agent, self)

    def inputs_of(self, agent: str) -> dict[str, Blob]:
        return {**self.inputs, **self.inputs_for(agent)}


class Replies(list[Reply]):
    """Those that count, sorted by agent."""

    # After an asynchronous exchange, the agents that are still working.
    unfinished: tuple[str, ...] = ()
    # After an exchange that ended short, and so has no replies, the agents to start again with.
    present: frozenset[str] | None = None
    # After one that asked once, why agents failed, other than by declining or going silent.
    faults: Mapping[str, str] = {}
    # How many replies were left out, since so few could not hide in a sum.
    withheld: int = 0


@dataclass(frozen=True)
class Compute:
    """Work for the task's code in the coordinator's own worker. The driver sends back a Computed."""

    kind: str
    round: int
    inputs: Mapping[str, Blob]
    # Where the result goes.
    path: Path
    options: Mapping[str, Any] = field(default_factory=dict)
    # One of the coordinator's own datasets. The worker may read it, and finds its path in the option "dataset".
    dataset: str | None = None
    # Where its other outputs go, if it has any.
    more_outputs: Mapping[str, Path] = field(default_factory=dict)

    def collect(self, metrics: Mapping[str, float]) -> "Computed":
        """Once the worker has written its files. It blocks."""
        more = {name: Blob.from_file(path) for name, path in self.more_outputs.items()}
        return Computed(Blob.from_file(self.path), metrics, {name: blob for name, blob in more.items() if blob.size})


@dataclass(frozen=True)
class Computed:
    result: Blob
    metrics: Mapping[str, float]
    # Those of `more_outputs` that the worker wrote.
    more: Mapping[str, Blob] = field(default_factory=dict)


T = TypeVar("T")
# Code that yields each Ask and is sent its Replies, or a Compute. It does no I/O but on blobs, so
# the coordinator and a local run drive the very same script.
Script = Generator[Ask | Compute, Any, T]


def through(exchange: Callable[[Ask], Script[Replies]], script: Script[T]) -> Script[T]:
    """`script`, with each of its Asks carried out by `exchange`."""
    answer: Any = None
    while True:
        try:
            step = script.send(answer)
        except StopIteration as end:
            result: T = end.value
            return result
        answer = (yield from exchange(step)) if isinstance(step, Ask) else (yield step)


def as_it_is(ask: Ask) -> Script[Replies]:
    replies: Replies = yield ask
    return replies


def fingerprint(*work: object) -> str:
    return Blob.of(json.dumps(work).encode()).digest[:24]
