"""The default training loop. Sums stay on the device, so no step waits for a GPU."""

from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from fedge.pytorch.training.batches import Batches, batch_size
from fedge.pytorch.training.hooks import TaskHooks
from fedge.pytorch.training.nested import call_model


def train(task: TaskHooks, model: nn.Module, data: Any) -> dict[str, float]:
    batches = Batches(data, task.settings, task.device, model)
    steps = task.settings.steps or (task.settings.epochs or 1) * batches.per_epoch
    optimizer, half = task.optimizer(model), _half_precision(task)
    scaler = torch.amp.GradScaler() if half == torch.float16 else None
    total, seen = torch.zeros((), device=task.device), 0
    model.train()
    for step, (inputs, target) in enumerate(batches.shuffled(steps), start=1):
        if half:
            with torch.autocast("cuda", half):
                loss = task.loss(call_model(model, inputs), target)
        else:
            loss = task.loss(call_model(model, inputs), target)
        _zero_grad(optimizer)
        if scaler:
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
        else:
            loss.backward()
            optimizer.step()
        size = batch_size(inputs, target)
        total.add_(loss.detach(), alpha=size)
        seen += size
        task.progress(step, steps)
    return {"loss": total.item() / seen}


def _zero_grad(optimizer: Optimizer) -> None:
    if type(optimizer).zero_grad is not Optimizer.zero_grad:
        optimizer.zero_grad()
        return
    # What torch's own does, without the profiler's and compiler's wrappers, which show in small batches.
    for group in optimizer.param_groups:
        for parameter in group["params"]:
            parameter.grad = None


def _half_precision(task: TaskHooks) -> torch.dtype | None:
    if not task.settings.mixed_precision or task.device.type != "cuda":
        return None
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
