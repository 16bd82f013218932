"""Training methods, chosen by `[method] name`."""

from collections.abc import Mapping
from typing import Any

from fedge.methods.base import Method
from fedge.methods.fedavg import FedAvg
from fedge.text import suggest

METHODS: dict[str, type[Method]] = {"fedavg": FedAvg}


def choose_method(table: Mapping[str, Any]) -> Method:
    name = str(table.get("name", "fedavg")).strip().lower()
    if name not in METHODS:
        raise ValueError(f"unknown method {name!r}; {suggest(name, METHODS)}")
    return METHODS[name].model_validate({**table, "name": name})
