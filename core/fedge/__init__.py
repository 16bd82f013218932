"""Federated learning for real fleets of edge devices."""

import pkgutil
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from fedge.pytorch.task import Task
    from fedge.serving.predictor import Predictor

__all__ = ["Predictor", "Task"]
__version__ = "0.1.0"

# Task needs torch, which the daemons and the commands must not pay for.
_ON_FIRST_USE = {
    "Predictor": "fedge.serving.predictor:Predictor",
    "Task": "fedge.pytorch.task:Task",
    "errors": "fedge.errors",
    "facts": "fedge.facts",
    "reid": "fedge.reid",
    "streams": "fedge.streams",
}


def __getattr__(name: str) -> Any:
    if name not in _ON_FIRST_USE:
        raise AttributeError(f"module 'fedge' has no attribute {name!r}")
    return pkgutil.resolve_name(_ON_FIRST_USE[name])
