"""What the default loops use of a `Task`."""

from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fedge.settings.job import Train


class TaskHooks(Protocol):
    settings: Train
    device: torch.device
    progress: Callable[[int, int], None]

    def loss(self, output: Any, target: Any) -> Tensor: ...

    def optimizer(self, model: nn.Module) -> torch.optim.Optimizer: ...
