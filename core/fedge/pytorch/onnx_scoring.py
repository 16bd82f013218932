"""Scores an ONNX file with the task's own evaluation, by passing it off as a torch module."""

from collections.abc import Callable, Mapping
from contextlib import nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from fedge.pytorch.loaded import checked_metrics, count_samples
from fedge.pytorch.runner import TaskRunner
from fedge.pytorch.training.nested import map_tensors, tensors_in
from fedge.worker.faults import classify
from fedge.worker.runners import Predict
from fedge.worker_messages import Fault, Files, Report, Request, WorkFailed


class OnnxScorer(TaskRunner):
    def score(self, predict: Predict, request: Request, inputs: Files) -> Report:
        self._task.round = request.round
        try:
            self._adopt_schema(inputs["schema"].read())
            # A device that only tests may have nothing to describe, and only private tensors depend on that.
            with nullcontext() if self._job.private else suppress(Exception):
                self._adopt_site()
            data = self._data("test")
        except Exception as error:
            failure = classify(error, self._setup)
            raise WorkFailed(Fault.UNFIT, f"its test data cannot be read: {failure}", failure.private) from None
        if not (samples := count_samples(data)):
            return Report()
        stand_in = _StandIn(predict, self._task.export_model(self._model.eval()), self._task.device)
        self._seed("evaluate", request.round, self._agent)
        try:
            metrics = checked_metrics(self._task.evaluate_exported(stand_in, data), "evaluate")
        except _NotInTheFile:
            metrics = {}
        return Report(samples, metrics if stand_in.calls else {})


class _NotInTheFile(AttributeError):
    """An evaluation wants a part of the model, and an ONNX file can only be called."""


class _StandIn(nn.Module):
    """`untrained` is what was exported. It is called once, to learn how its outputs are nested."""

    def __init__(self, predict: Predict, untrained: nn.Module, device: torch.device) -> None:
        super().__init__()
        self.calls, self._predict, self._device = 0, predict, device
        self._call_untrained: Callable[..., Any] = untrained.__call__
        # For evaluations that look for the model's device and precision in its parameters.
        self._anchor = nn.Parameter(next(untrained.parameters(), torch.zeros(0)).new_zeros(0), requires_grad=False)
        self._nesting: Any = None

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            raise _NotInTheFile(name) from None

    def __getitem__(self, key: object) -> Any:
        raise _NotInTheFile(key)

    def forward(self, *inputs: Any, **named: Tensor) -> Any:
        if not self.calls:
            with torch.no_grad():
                self._nesting = self._call_untrained(*inputs, **named)
        self.calls += 1
        arrays = [tensor.numpy(force=True) for tensor in tensors_in(inputs)]
        answers = iter(self._predict(arrays, {name: tensor.numpy(force=True) for name, tensor in named.items()}))
        outputs = map_tensors(lambda _: torch.from_numpy(next(answers)).to(self._device), self._nesting)
        # A named tuple, or a mapping with attributes as in transformers, must keep its names.
        if hasattr(kind := type(self._nesting), "_fields"):
            return kind(*outputs)
        return kind(outputs) if isinstance(self._nesting, Mapping) else outputs
