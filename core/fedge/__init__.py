"""Federated learning for real fleets of edge devices."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedge.pytorch.task import Task
    from fedge.serving.predictor import Predictor

__all__ = ["Predictor", "Task"]
__version__ = "0.1.0"


def __getattr__(name: str) -> Any:
    # Task needs torch, which the daemons and the commands must not pay for.
    if name == "Task":
        from fedge.pytorch.task import Task

        return Task
    if name == "Predictor":
        from fedge.serving.predictor import Predictor

        return Predictor
    if name in ("reid", "streams"):
        return importlib.import_module(f"fedge.{name}")
    raise AttributeError(f"module 'fedge' has no attribute {name!r}")
