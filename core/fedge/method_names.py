"""Training methods, chosen by `[method] name`. Other packages add theirs as entry points in the group below."""

import pkgutil
from collections.abc import Mapping
from typing import Any

from fedge.methods.adaptive import FedAdagrad, FedAdam, FedYogi
from fedge.methods.base import Method
from fedge.methods.fedavg import FedAvg
from fedge.methods.fedavgm import FedAvgM
from fedge.methods.fedbn import FedBN
from fedge.methods.fedbuff import FedBuff
from fedge.methods.fedprox import FedProx
from fedge.methods.fedreid import FedReID
from fedge.methods.gossip import Gossip
from fedge.methods.krum import MultiKrum
from fedge.methods.scaffold import Scaffold
from fedge.methods.trimmed import Median, TrimmedMean
from fedge.text import suggest

ENTRY_POINTS = "fedge.methods"
# A method that lives with its runner, on a floor above, is given as module:Class.
METHODS: dict[str, type[Method] | str] = {
    "fedavg": FedAvg,
    "fedprox": FedProx,
    "fedbn": FedBN,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "fedadagrad": FedAdagrad,
    "fedreid": FedReID,
    "scaffold": Scaffold,
    "median": Median,
    "trimmed_mean": TrimmedMean,
    "multi_krum": MultiKrum,
    "fedbuff": FedBuff,
    "gossip": Gossip,
    "trees": "fedge.trees.method:Trees",
}


def choose_method(table: Mapping[str, Any]) -> Method:
    name = _folded(str(table.get("name", "fedavg")))
    return method_class(name).model_validate({**table, "name": name})


def method_class(name: str) -> type[Method]:
    found = METHODS.get(name) or _installed(name)
    return pkgutil.resolve_name(found) if isinstance(found, str) else found


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def _installed(name: str) -> type[Method]:
    from importlib.metadata import entry_points

    points = {_folded(point.name): point for point in entry_points(group=ENTRY_POINTS)}
    if name not in points:
        raise ValueError(f"no method {name!r} is built in or installed; {suggest(name, [*METHODS, *points])}")
    try:
        found = points[name].load()
    except Exception as error:
        raise ValueError(f"the method {name!r} cannot be loaded from {points[name].value}: {error!r}") from None
    if not (isinstance(found, type) and issubclass(found, Method)):
        raise ValueError(f"{points[name].value} is not a subclass of fedge.methods.Method")
    return found
