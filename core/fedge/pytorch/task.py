"""The class that a job's author writes."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fedge.errors import FedgeError
from fedge.pytorch.training import defaults, evaluation, loop
from fedge.pytorch.training.examples import random_example
from fedge.scores import Statistics
from fedge.settings.job import Train


class Task(ABC):
    """A model and how to read one device's data. Everything else has a default."""

    #: The job's `[params]` and `[train]` tables.
    params: dict[str, Any]
    settings: Train
    #: The fleet's pooled `describe`, and this device's own. `local` is None on the coordinator.
    schema: Any = None
    local: Any = None
    #: From 1; 0 before the first round.
    round: int = 0
    device: torch.device
    #: Call as `self.progress(step, steps)` from your own loop, to show in `fedge job show`.
    progress: Callable[[int, int], None]
    #: Patterns of tensors that start untrained if `[model] weights` lacks them, such as a head.
    new_tensors: tuple[str, ...] = ()
    _reported_input: Any = None
    _statistics: Statistics | None = None

    @abstractmethod
    def model(self) -> nn.Module: ...

    @abstractmethod
    def dataset(self, path: Path, split: str) -> Any:
        """A Dataset of (input, target) items for "train" or "test". None for "test" means no evaluation here."""

    def describe(self, path: Path) -> Any:
        """Facts to pool before round 1, such as `{"classes": {"cat", "dog"}, "rows": 120}`."""
        return None

    def loss(self, output: Any, target: Any) -> Tensor:
        """The mean over a batch: cross-entropy for whole-number targets, squared error for floats."""
        return defaults.loss(output, target)

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer:
        """Made anew each round, from `[train]`. The schedule, kept state and the method act on what it returns."""
        return defaults.optimizer(model, self.settings)

    def train(self, model: nn.Module, data: Any) -> dict[str, float]:
        """One round's work. The update weighs `len(data)`. Your own loop should step `self.optimizer(model)`."""
        return loop.train(self, model, data)

    def evaluate(self, model: nn.Module, data: Any) -> dict[str, float]:
        """Means over `data`. The coordinator weighs them by `len(data)`."""
        metrics, self._statistics = evaluation.evaluate(self, model, data)
        return metrics

    def distill(
        self, model: nn.Module, teachers: Iterator[nn.Module], path: Path, epochs: int, lr: float
    ) -> dict[str, float]:
        """On the coordinator: fit `model` to the sites' models, on the public data at `path`.

        Use up `teachers` first. Each is valid until the next, and only after the last does `model` hold their average.
        """
        raise FedgeError("[method] distill needs the task reid, or one that defines Task.distill")

    def export_model(self, model: nn.Module) -> nn.Module:
        """What goes into the ONNX file, such as the model with its preprocessing, or without its head."""
        return model

    def evaluate_exported(self, exported: nn.Module, data: Any) -> dict[str, float]:
        """Scores a promoted ONNX file on a device. `exported` can only be called, as `export_model`'s result is.

        Define it if you define `export_model`, whose result `evaluate` may not suit. Until then, nothing is scored.
        """
        return self.evaluate(exported, data) if type(self).export_model is Task.export_model else {}

    def export_metadata(self) -> dict[str, str]:
        """Added to the ONNX file's metadata, such as the classes' names."""
        return {}

    def example_input(self) -> Any:
        """A batch for ONNX export. The default is random, in the shape and dtype that the devices reported."""
        return random_example(self._reported_input)
