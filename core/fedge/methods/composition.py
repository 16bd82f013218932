"""Methods joined with "+", such as "fedprox+median". Each changes other parts of FedAvg, so all can apply at once."""

import types
from collections.abc import Mapping
from enum import StrEnum
from itertools import combinations

from fedge.methods.base import Method
from fedge.methods.fedavg import Aggregation, FedAvg
from fedge.settings.job import JobSettings


class Part(StrEnum):
    LOCAL_RULE = "the local step"
    REDUCER = "how updates combine"
    SERVER_OPTIMIZER = "the coordinator's step"


_HOOKS = {
    Part.LOCAL_RULE: {"before_training", "after_training"},
    Part.REDUCER: {"run_round", "combine", "reducer", "weight", "shares"},
    Part.SERVER_OPTIMIZER: {"run_round", "apply"},
}


def parts_of(method: type[Method]) -> set[Part]:
    """Those whose hooks it defines. A class whose own `run_round` leaves a part open lists its `parts` instead."""
    if not issubclass(method, Aggregation):
        return set(Part)
    found: set[Part] = set()
    for own in (vars(each) for each in method.__mro__ if each not in FedAvg.__mro__):
        found |= own.get("parts") or {part for part, hooks in _HOOKS.items() if not hooks.isdisjoint(own)}
    return found


def compose(named: Mapping[str, type[Method]]) -> type[Method]:
    """One method with the keys and hooks of all. Raises ValueError if two of them change the same part."""
    for (one, first), (other, second) in combinations(named.items(), 2):
        if not (issubclass(first, Aggregation) and issubclass(second, Aggregation)):
            raise ValueError(f"{one} and {other} cannot be joined: only methods that average can")
        if clash := parts_of(first) & parts_of(second):
            raise ValueError(f"{one} and {other} cannot be joined: both change {min(clash)}")
    methods = list(named.values())
    needed = [one for one in methods if not any(other is not one and issubclass(other, one) for other in methods)]
    # A reducer need not derive from FedAvg, and so must come before it. A local rule's own server step gives way.
    bases = sorted(needed, key=lambda each: (Part.LOCAL_RULE in parts_of(each), Part.REDUCER not in parts_of(each)))

    def check_job(self: Method, job: JobSettings) -> None:
        if not issubclass(bases[0], FedAvg) and (idle := self.model_fields_set & {"weighting", "max_share"}):
            raise ValueError(f"{self.name} counts all agents alike; remove [method] {min(idle)}")
        for base in bases:
            base.check_job(self, job)

    merged = {
        "check_job": check_job,
        "fewest_agents": property(lambda self: max(base.fewest_agents.__get__(self) for base in bases)),
        "models_written": lambda self, cohort: 1 + sum(base.models_written(self, cohort) - 1 for base in bases),
        "coarsest_step": min(base.coarsest_step for base in bases),
        "protocol": max(base.protocol for base in bases),
        "private": tuple(pattern for base in bases for pattern in base.private),
        "inherited": tuple(name for base in bases for name in base.inherited),
        "__module__": __name__,
    }
    return types.new_class("+".join(named), tuple(bases), exec_body=lambda body: body.update(merged))
