"""The default evaluation loop."""

from typing import Any

import torch
from torch import Tensor, nn

from fedge import scores
from fedge.pytorch.training.batches import Batches, batch_size
from fedge.pytorch.training.defaults import scores_and_labels
from fedge.pytorch.training.hooks import TaskHooks
from fedge.pytorch.training.nested import call_model

_IGNORED_LABEL = -100
# Outputs wait on the device until there are this many, so that few batches wait for a GPU.
_WAITING_VALUES = 2**20
# Wider targets, such as images, count as one column.
_MAX_COLUMNS = 256


def evaluate(task: TaskHooks, model: nn.Module, data: Any) -> tuple[dict[str, float], scores.Statistics]:
    batches, tally = Batches(data, task.settings, task.device, model), _Tally()
    loss, steps, seen = torch.zeros((), dtype=torch.float64, device=task.device), batches.per_epoch, 0
    model.eval()
    with torch.no_grad():
        for step, (inputs, target) in enumerate(batches.in_order(), start=1):
            output, size = call_model(model, inputs), batch_size(inputs, target)
            loss.add_(task.loss(output, target), alpha=size)
            if isinstance(output, Tensor) and isinstance(target, Tensor):
                tally.add(output, target)
            seen += size
            task.progress(step, steps)
    statistics = tally.total()
    found = {name: value for name, value in scores.metrics(statistics).items() if value is not None}
    return {"loss": loss.item() / seen, **found}, statistics


class _Tally:
    """Statistics of the batches whose output and target have a form that gives them a meaning."""

    def __init__(self) -> None:
        self._statistics: scores.Statistics = {}
        self._waiting: list[tuple[Tensor, ...]] = []
        self._values = 0

    def add(self, output: Tensor, target: Tensor) -> None:
        if columns := _columns(output, target):
            if self._waiting and self._waiting[0][0].shape[1:] != columns[0].shape[1:]:
                self.total()
            self._waiting.append(columns)
            self._values += target.numel()
        if self._values > _WAITING_VALUES:
            self.total()

    def total(self) -> scores.Statistics:
        if self._waiting:
            predictions, targets, *margins = (torch.cat(column).cpu() for column in zip(*self._waiting, strict=True))
            if targets.is_floating_point():
                more = scores.of_numbers(predictions.double().numpy(), targets.double().numpy())
            else:
                counted = targets != _IGNORED_LABEL
                margin = margins[0][counted].double().numpy() if margins else None
                more = scores.of_classes(predictions[counted].numpy(), targets[counted].numpy(), margin)
            scores.add_to(self._statistics, more)
            self._waiting, self._values = [], 0
        return self._statistics


def _columns(output: Tensor, target: Tensor) -> tuple[Tensor, ...]:
    """Predictions, targets and, for two classes, margins."""
    if output.numel() == target.numel():
        if target.is_floating_point():
            width = target.shape[-1] if target.ndim == 2 and target.shape[-1] <= _MAX_COLUMNS else 1
            return output.reshape(-1, width), target.reshape(-1, width)
        return (output > 0).flatten().long(), (target > 0).flatten().long(), output.flatten()
    if target.is_floating_point() or output.ndim < 2:
        return ()
    by_class, labels = scores_and_labels(output, target)
    if by_class.shape[:1] + by_class.shape[2:] != labels.shape:
        return ()
    margins = [(by_class[:, 1] - by_class[:, 0]).flatten()] if by_class.shape[1] == 2 else []
    return by_class.argmax(1).flatten(), labels.flatten(), *margins
