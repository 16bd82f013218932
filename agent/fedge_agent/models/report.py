"""All that a device tells the coordinator about its models is put together here."""

from dataclasses import replace

from fedge.v1 import rollout_pb2 as pb
from fedge_agent.models.reconciler import Reconciler
from fedge_agent.models.shelf import Findings

_MAX_REASON = 1000


def holding(reconciler: Reconciler) -> pb.Holding:
    shelf = reconciler.shelf
    trials = {key: _ready(version.findings) for key, version in shelf.versions.items()}
    trials |= {key: pb.Trial(state=e.state, reason=e.reason[:_MAX_REASON]) for key, e in reconciler.efforts.items()}
    return pb.Holding(name=shelf.name, running=shelf.current.id if shelf.current else "", trials=trials)


def _ready(found: Findings) -> pb.Trial:
    """`samples` and the scores come from the device's data. So does `int8`, and the reason given for it."""
    if found.is_confidential:
        found = replace(found, samples=0, score=None, current_score=None)
    return pb.Trial(
        state="ready",
        reason=found.reason,
        samples=found.samples,
        score=found.score,
        current_score=found.current_score,
        seconds=found.seconds,
        current_seconds=found.current_seconds,
        int8=found.int8,
        is_worse=found.is_worse,  # type: ignore[arg-type]  # The stub does not know that it is optional.
    )
