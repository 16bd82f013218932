"""What a worker asks of the code that serves a job's requests."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

from fedge.worker_messages import Files, Report, Request

# A model's outputs, in order, for its inputs in order and by name.
Predict = Callable[[list[Any], Mapping[str, Any]], list[Any]]


class Runner(Protocol):
    def run(self, request: Request, inputs: Files, outputs: Files) -> Report: ...


class Scorer(Runner, Protocol):
    def score(self, predict: Predict, request: Request, inputs: Files) -> Report:
        """No samples: there is no test data. No metrics: the job cannot score an ONNX file."""
