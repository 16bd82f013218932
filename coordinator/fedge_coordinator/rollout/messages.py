"""Between the protocol's messages and the registry's own terms. Nothing that an agent reports is trusted."""

from collections.abc import Sequence
from itertools import islice

from fedge.v1 import rollout_pb2 as pb
from fedge.v1.fleet_pb2 import Blob
from fedge_coordinator.model_versions import Device, Holding, TrialReport, Version, on_trial, target

_STATES = ("fetching", "checking", "ready", "waiting", "skipped", "failed")
_MAX_TRIALS, _MAX_ID, _MAX_REASON = 8, 64, 1000
# So that no sum of reports overflows.
_LARGEST, _MOST_SAMPLES = 1e100, 2**40


def holding_of(message: pb.Holding) -> Holding:
    trials = {key[:_MAX_ID]: _trial_of(trial) for key, trial in islice(message.trials.items(), _MAX_TRIALS)}
    return Holding(message.running[:_MAX_ID], trials)


def ordered(versions: Sequence[Version], device: Device) -> dict[str, Version]:
    """What this device is to "run", and to try as a "canary"."""
    canary = on_trial(versions)
    is_canary = canary and device.id in canary.canaries and canary.policy.selects(device.labels)
    roles = {"run": target(versions, device.labels), "canary": canary if is_canary else None}
    return {role: version for role, version in roles.items() if version}


def order_for(versions: Sequence[Version], device: Device) -> pb.Order | None:
    releases = {role: _release(version, device) for role, version in ordered(versions, device).items()}
    withdrawn = [v.id for v in versions if v.state == "rolled_back" and v.id in device.holding.trials]
    if not (releases or withdrawn):
        return None
    return pb.Order(name=versions[0].name, run=releases.get("run"), canary=releases.get("canary"), withdrawn=withdrawn)


def _release(version: Version, device: Device) -> pb.Release:
    policy, contents = version.policy, version.contents
    return pb.Release(
        id=version.id,
        number=version.number,
        job=contents.job,
        round=contents.round,
        files={name: Blob(digest=digest, size=size) for name, (digest, size) in contents.files.items()},
        dataset=contents.dataset,
        metric=policy.metric,
        lower_is_better=policy.lower_is_better,
        int8=policy.int8,
        tolerance=policy.tolerance,
        kept_round=contents.kept_rounds.get(device.name, contents.round if contents.sampled_in_secret else 0),
        stall_seconds=contents.stall,
        task_version=contents.task_version,
        metadata=contents.metadata,
    )


def _trial_of(message: pb.Trial) -> TrialReport:
    def number(name: str) -> float | None:
        value: float = getattr(message, name)
        return value if message.HasField(name) and abs(value) < _LARGEST else None

    return TrialReport(
        message.state if message.state in _STATES else "waiting",
        message.reason[:_MAX_REASON].replace("\0", ""),
        min(message.samples, _MOST_SAMPLES),
        number("score"),
        number("current_score"),
        number("seconds"),
        number("current_seconds"),
        message.int8,
        message.is_worse if message.HasField("is_worse") else None,
    )
