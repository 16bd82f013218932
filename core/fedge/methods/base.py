"""What a method is given, and what it returns."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.exchange import Ask, Reply, Script
from fedge.settings.job import JobSettings
from fedge.settings.runners import NETWORKS
from fedge.settings.schema import Settings
from fedge.tensors.layout import Array
from fedge.tensors.model import Model

if TYPE_CHECKING:
    from torch import Tensor

    from fedge.pytorch.training.local import LocalRound

# Given a shared parameter's name and its value now, the term to add to its gradient.
Correction = Callable[[str, "Tensor"], "Tensor"]
# Gives each trained tensor's name, with what the coordinator receives less what training gave.
Errors = Callable[[], Iterable[tuple[str, Array]]]
# Of the method's tensors, in the file that a device keeps.
KEPT_PREFIX = "method/"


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
    # The usual request as it was in an earlier round, with that round's model.
    training_at: Callable[[int, Model], Ask]
    seed: int = 0


@dataclass(frozen=True)
class Outcome:
    model: Model
    # Every accepted reply, used or not: the state that an agent keeps advances with each.
    updates: list[Reply]
    # Committed with the model, so that a restarted coordinator goes on exactly where it was.
    state: Mapping[str, Blob] = field(default_factory=dict)
    # Shown among the round's metrics.
    metrics: Mapping[str, float] = field(default_factory=dict)
    # JSON, shown as the round's "method".
    details: Mapping[str, Any] = field(default_factory=dict)


class Method(Settings):
    """An algorithm. Its fields are its keys under `[method]`."""

    name: str
    # The parts of its state that a warm start from a job with the same method takes over.
    inherited: ClassVar[tuple[str, ...]] = ()
    # Patterns added to `[model] private`.
    private: ClassVar[tuple[str, ...]] = ()
    # Whether agents may still be working on earlier rounds.
    is_asynchronous: ClassVar[bool] = False
    # How coarsely `compression = "auto"` may round, in root mean squares of a tensor's change. This default suits
    # any method; a plain mean can take far more, since it does not mind in which round a change arrives. With 0,
    # "auto" leaves its transfers as they are.
    coarsest_step: ClassVar[float] = 1 / 16
    # What it trains. The job's task says which runner serves that.
    model_kind: ClassVar[str] = NETWORKS
    # For a model that no task knows, each as module:Class: what serves its workers' requests, and what scores its
    # ONNX file on a device.
    runner: ClassVar[str | None] = None
    scorer: ClassVar[str | None] = None
    formats: ClassVar[tuple[str, ...]] = ("onnx", "safetensors")

    @property
    def trains_a_network(self) -> bool:
        return self.model_kind == NETWORKS and not self.runner

    @property
    def fewest_agents(self) -> int:
        """`[agents] min` is raised to this. `fedge check` still runs the method on one agent."""
        return 1

    @property
    def needs_single_replies(self) -> str | None:
        """Why it cannot work from the sum of a cohort's replies, as `[privacy]` needs; None if it can."""
        return f"{self.name} needs each agent's own update; use fedavg, fedprox, fedbn or a server optimiser"

    @property
    def weighs_by_samples(self) -> bool:
        return False

    @property
    def files(self) -> list[str]:
        """The files of the job's folder that it reads at submit."""
        return []

    @property
    def datasets(self) -> list[str]:
        """The coordinator's own datasets that it will name in a Compute. A job fails at once without them."""
        return []

    def models_written(self, cohort: int) -> int:
        """The disk space that a round of so many updates takes besides them, in models. It waits for as much."""
        return 1

    def with_files(self, files: Mapping[str, bytes]) -> Self:
        return self

    def check_job(self, job: JobSettings) -> None:
        """Raise ValueError, with the reason, if the job's other settings cannot work with this method."""

    @abstractmethod
    def run_round(self, this: Round) -> Script[Outcome]:
        """The coordinator's half."""

    def evaluation(self, ask: Ask, outcome: Outcome) -> Ask:
        """The request to evaluate a round's outcome, given the usual one."""
        return ask

    def before_training(self, local: "LocalRound") -> Correction | None:
        """The device's half: a change to every step of the task's optimiser."""
        return None

    def after_training(self, local: "LocalRound") -> dict[str, float]:
        """Numbers to add to the reply's metrics."""
        return {}

    def after_rounding(self, kept: Mapping[str, Array], errors: Errors, metrics: Mapping[str, float]) -> None:
        """Under compression, the device's chance to bring `local.kept` into line with what was sent, in place."""


def check_update(start: Model, reply: Reply) -> Reply:
    if not reply.samples:
        raise FedgeError("it has zero training samples")
    return replace(reply, norm=start.distance_to(reply.payload))
