"""The default evaluation loop."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedge.training import defaults
from fedge.training.batches import Batches, batch_size
from fedge.training.nested import call_model

if TYPE_CHECKING:
    from fedge.task import Task


def evaluate(task: "Task", model: nn.Module, data: Any) -> dict[str, float]:
    batches = Batches(data, task.settings, task.device, model)
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=task.device))
    steps, seen = batches.per_epoch, 0
    model.eval()
    with torch.no_grad():
        for step, (inputs, target) in enumerate(batches.in_order(), start=1):
            output, size = call_model(model, inputs), batch_size(inputs, target)
            for name, value in {"loss": task.loss(output, target), **defaults.scores(output, target)}.items():
                totals[name].add_(value, alpha=size)
            seen += size
            task.progress(step, steps)
    return {name: total.item() / seen for name, total in totals.items()}
