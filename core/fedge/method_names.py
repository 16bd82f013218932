"""Training methods, chosen by `[method] name`. Other packages add theirs as entry points in the group below."""

import pkgutil
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from fedge.methods.adaptive import FedAdagrad, FedAdam, FedYogi
from fedge.methods.base import Method
from fedge.methods.composition import compose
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
    given = table.get("name", "fedavg")
    listed = given if isinstance(given, list) else str(given).split("+")
    names = tuple(dict.fromkeys(_folded(str(name)) for name in listed))
    method = _named(names or ("",))
    for key in table.keys() - method.model_fields.keys():
        _point_to_its_owner(key, names)
    return method.model_validate({**table, "name": "+".join(names)})


def _named(names: tuple[str, ...]) -> type[Method]:
    methods = {name: method_class(name) if name in METHODS else _installed(name) for name in names}
    return methods[names[0]] if len(names) == 1 else _composed(tuple(methods.items()))


@lru_cache(64)
def _composed(methods: tuple[tuple[str, type[Method]], ...]) -> type[Method]:
    return compose(dict(methods))


def _point_to_its_owner(key: str, names: tuple[str, ...]) -> None:
    """If the key belongs to just one method, and that could join these."""
    owners = [name for name, method in METHODS.items() if not isinstance(method, str) and key in method.model_fields]
    if len(owners) == 1:
        try:
            _named(joined := (*names, *owners))
        except ValueError:
            return
        raise ValueError(f"unknown key {key!r}; it is {owners[0]}'s, so write name = {'+'.join(joined)!r}")


def _folded(name: str) -> str:
    return name.strip().lower().replace("-", "_")


def method_class(name: str) -> type[Method]:
    method: type[Method] = pkgutil.resolve_name(found) if isinstance(found := METHODS[name], str) else found
    return method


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
