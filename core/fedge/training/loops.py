"""The default training and evaluation loops. Sums stay on the device, so no step waits for a GPU."""

from collections import defaultdict
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from fedge.training import defaults
from fedge.training.batches import Batches
from fedge.training.nested import call_model, tensors_in

if TYPE_CHECKING:
    from fedge.task import Task


def train(task: "Task", model: nn.Module, data: Any) -> dict[str, float]:
    batches = Batches(data, task.settings, task.device, model)
    steps = task.settings.steps or (task.settings.epochs or 1) * batches.per_epoch
    optimizer, half = task.optimizer(model), _half_precision(task)
    scaler = torch.amp.GradScaler(enabled=half == torch.float16)
    total, seen = torch.zeros((), device=task.device), 0
    model.train()
    for step, (inputs, target) in enumerate(batches.shuffled(steps), start=1):
        if half:
            with torch.autocast("cuda", half):
                loss = task.loss(call_model(model, inputs), target)
        else:
            loss = task.loss(call_model(model, inputs), target)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        size = _batch_size(inputs, target)
        total.add_(loss.detach(), alpha=size)
        seen += size
        task.progress(step, steps)
    return {"loss": total.item() / seen}


def evaluate(task: "Task", model: nn.Module, data: Any) -> dict[str, float]:
    batches = Batches(data, task.settings, task.device, model)
    totals: dict[str, Tensor] = defaultdict(lambda: torch.zeros((), dtype=torch.float64, device=task.device))
    steps, seen = batches.per_epoch, 0
    model.eval()
    with torch.no_grad():
        for step, (inputs, target) in enumerate(batches.in_order(), start=1):
            output, size = call_model(model, inputs), _batch_size(inputs, target)
            for name, value in {"loss": task.loss(output, target), **defaults.scores(output, target)}.items():
                totals[name].add_(value, alpha=size)
            seen += size
            task.progress(step, steps)
    return {name: total.item() / seen for name, total in totals.items()}


def _batch_size(inputs: Any, target: Any) -> int:
    return (target if isinstance(target, Tensor) else tensors_in((inputs, target))[0]).shape[0]


def _half_precision(task: "Task") -> torch.dtype | None:
    if not task.settings.mixed_precision or task.device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
