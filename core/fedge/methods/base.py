"""What a method is given, and what it returns."""

from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedge.blob import Blob
from fedge.methods.exchange import Ask, Reply, Script
from fedge.settings import Settings
from fedge.tensors.model import Model


@dataclass(frozen=True)
class Round:
    number: int
    model: Model
    # What the method returned from the round before.
    state: Mapping[str, Blob]
    # The usual request: train from the global model, and send back checked weights.
    training: Ask
    # A new path for a blob that the method writes.
    new_file: Callable[[], Path]


@dataclass(frozen=True)
class Outcome:
    model: Model
    updates: list[Reply]
    # Committed with the model, so that a restarted coordinator goes on exactly where it was.
    state: Mapping[str, Blob] = field(default_factory=dict)


class Method(Settings):
    """An algorithm. Its fields are its keys under `[method]`."""

    name: str

    @abstractmethod
    def run_round(self, this: Round) -> Script[Outcome]: ...
