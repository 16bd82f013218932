"""What a method's script yields: an Ask for the agents, or a Compute for the coordinator's own worker."""

from collections.abc import Callable, Generator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from fedge.blob import Blob
from fedge.exchange.reply import Replies
from fedge.exchange.want import Want
from fedge.exchange.who import Buffer, Who
from fedge.exchange.work import Work


@dataclass(frozen=True)
class Ask:
    work: Work
    who: Who
    want: Want = field(default_factory=Want)

    def work_of(self, agent: str) -> Work:
        return self.who.earlier.get(agent, self.work) if isinstance(self.who, Buffer) else self.work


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
