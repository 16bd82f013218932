"""What a method is given, and what it returns."""

from abc import abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

from fedge.blob import Blob
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.work import Work
from fedge.settings.job import JobSettings
from fedge.settings.runners import NETWORKS
from fedge.settings.schema import Settings
from fedge.tensors.layout import Array
from fedge.tensors.model import Model

if TYPE_CHECKING:
    from torch import Tensor

# Given a shared parameter's name and its value now, the term to add to its gradient.
Correction = Callable[[str, "Tensor"], "Tensor"]
# Gives each trained tensor's name, with what the coordinator receives less what training gave.
Errors = Callable[[], Iterable[tuple[str, Array]]]
# Of the method's tensors, in the file that a device keeps.
KEPT_PREFIX = "method/"


class Local(Protocol):
    """One round on a device, as a method's other half sees it."""

    # The method's tensors from this device's last round that counted. What it leaves here is kept in turn.
    kept: dict[str, "Tensor"]
    # Those of the round's Work.
    options: Mapping[str, Any]
    samples: int
    # The sum of the steps' learning rates; None unless all were plain SGD at one rate.
    plain_sgd_lr_sum: float | None

    @property
    def parameters(self) -> dict[str, "Tensor"]:
        """The shared parameters that train, as they are now."""

    @property
    def start(self) -> dict[str, "Tensor"]:
        """Their values in the global model. Read this before training, which is when it is copied."""

    def vector(self, name: str) -> dict[str, "Tensor"]:
        """The Vector that the coordinator sent as this input, or zeros."""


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
    # Its work as it was in an earlier round, with that round's model.
    training_at: Callable[[int, Blob], Work]
    seed: int = 0
    # How often this round has fallen short and started again.
    attempt: int = 0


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
    # The oldest protocol whose agents have its device half as it is now.
    protocol: ClassVar[int] = 1
    # Whether agents may still be working on earlier rounds.
    is_asynchronous: ClassVar[bool] = False
    # How coarsely `compression = "auto"` may round, in root mean squares of a tensor's change. This default suits
    # any method; a plain mean can take far more, since it does not mind in which round a change arrives. With 0,
    # "auto" leaves its transfers as they are.
    coarsest_step: ClassVar[float] = 1 / 16
    # What it trains. The job's task says which runner serves that.
    kind_of_model: ClassVar[str] = NETWORKS
    # For a model that no task knows, each as module:Class: what serves its workers' requests, and what scores its
    # ONNX file on a device.
    runner: ClassVar[str | None] = None
    scorer: ClassVar[str | None] = None
    formats: ClassVar[tuple[str, ...]] = ("onnx", "safetensors")

    @property
    def trains_a_network(self) -> bool:
        return self.kind_of_model == NETWORKS and not self.runner

    @property
    def fewest_agents(self) -> int:
        """The quorum is at least this. `fedge check` still runs the method on one agent."""
        return 1

    @property
    def needs_single_replies(self) -> str | None:
        """Why it cannot work from the sum of a cohort's replies, as `[privacy]` needs; None if it can."""
        return f"{self.name} needs each agent's own update; use fedavg, fedprox, fedbn, scaffold or a server optimiser"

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

    def before_training(self, local: Local) -> Correction | None:
        """The device's half: a change to every step of the task's optimiser."""
        return None

    def after_training(self, local: Local) -> dict[str, float]:
        """Numbers to add to the reply's metrics."""
        return {}

    def after_rounding(self, kept: Mapping[str, Array], errors: Errors, metrics: Mapping[str, float]) -> None:
        """Under compression, the device's chance to bring `local.kept` into line with what was sent, in place."""
