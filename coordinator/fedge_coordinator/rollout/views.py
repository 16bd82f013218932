"""The registry as `fedge model --json` prints it, and as Prometheus sees it."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

from fedge.text import timestamp
from fedge_coordinator import metrics
from fedge_coordinator.model_versions import Device, TrialReport, Version, on_trial, successors, target
from fedge_coordinator.rollout.roster import Census

View = dict[str, Any]
_NAMED_TROUBLES = 10


def model(versions: Sequence[Version], census: Census, with_devices: bool = True) -> View:
    devices, numbers = census.devices(versions[0].name), {version.id: version.number for version in versions}
    running = Counter(device.holding.running for device in devices)
    rows = [_device(versions, numbers, device) for device in devices]
    rows = [row for row in rows if row["version"] or row["wanted"] or row["canary"]]
    bound_for: dict[int | None, list[View]] = {}
    for row in rows:
        bound_for.setdefault(row["wanted"], []).append(row)
    return {
        "name": versions[0].name,
        "live": next((version.number for version in reversed(versions) if version.state == "live"), None),
        "versions": [
            _version(versions, v) | {"running_on": running[v.id]} | _progress(bound_for.get(v.number, []))
            for v in versions
        ],
        **_progress([row for row in rows if row["wanted"]]),
        **({"devices": rows} if with_devices else {}),
    }


def set_gauges(models: Mapping[str, Sequence[Version]], census: Census) -> None:
    for name, versions in models.items():
        view = model(versions, census, with_devices=False)
        metrics.MODEL_VERSION.labels(name).set(view["live"] or 0)
        metrics.MODEL_CANARY.labels(name).set(bool(on_trial(versions)))
        for state, number in view["progress"].items():
            metrics.MODEL_DEVICES.labels(name, state).set(number)


def forget_gauges(name: str) -> None:
    for gauge in (metrics.MODEL_VERSION, metrics.MODEL_CANARY):
        gauge.remove(name)
    for state in metrics.DEVICE_STATES:
        metrics.MODEL_DEVICES.remove(name, state)


def _progress(rows: Sequence[View]) -> View:
    counts = Counter(row["state"] for row in rows)
    troubled = [row for state in ("failed", "waiting", "skipped") for row in rows if row["state"] == state]
    return {
        "progress": {state: counts[state] for state in metrics.DEVICE_STATES},
        "troubles": [{key: row[key] for key in ("name", "state", "reason")} for row in troubled[:_NAMED_TROUBLES]],
    }


def _version(versions: Sequence[Version], version: Version) -> View:
    contents = version.contents
    return {
        "name": version.name,
        "version": version.number,
        "state": "superseded" if version.state == "live" and successors(versions, version) else version.state,
        "reason": version.reason,
        "job": contents.job,
        "round": contents.round,
        "metrics": contents.metrics,
        "hash": contents.main_file[0],
        "bytes": contents.main_file[1],
        "personal": contents.is_personal,
        "terms": version.policy.model_dump(),
        "promoted": timestamp(version.promoted),
        "promoted_by": version.promoted_by,
    }


def _device(versions: Sequence[Version], numbers: Mapping[str, int], device: Device) -> View:
    """The figures are for the version that it runs, and under "canary" for the newest, if it was asked to try that."""
    wanted, holding, newest = target(versions, device.labels), device.holding, versions[-1]
    own = holding.trials.get(holding.running, TrialReport())
    trial = device.trial(wanted) if wanted else own
    if not wanted or holding.running == wanted.id:
        state = "running"
    elif trial.state in ("failed", "skipped"):
        state = trial.state
    else:
        state = "offline" if not device.is_online else "waiting" if trial.state == "waiting" else "updating"
    reason = f"{trial.state} {trial.reason}".strip() if trial.is_under_way and state == "updating" else trial.reason
    is_canary = device.id in newest.canaries and (newest.id in holding.trials or newest.state == "canary")
    return {
        **vars(own),
        "name": device.name,
        "online": device.is_online,
        "version": numbers.get(holding.running),
        "wanted": wanted.number if wanted else None,
        "state": state,
        "reason": reason,
        "canary": vars(device.trial(newest)) if is_canary else None,
    }
