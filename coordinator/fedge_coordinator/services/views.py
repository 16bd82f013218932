"""The JSON that `fedge --json` prints. These read the store, so they block."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

from fedge.text import timestamp
from fedge_coordinator.coordinator import Coordinator
from fedge_coordinator.rounds.privacy.budget import privacy_view
from fedge_coordinator.rounds.summary import summarise
from fedge_coordinator.store.jobs import StoredJob

View = dict[str, Any]
ENDED = ("completed", "failed", "aborted")


class Live(NamedTuple):
    """What a job's runner knows, which is more than the store does while the job runs."""

    state: str
    reason: str
    resting: Mapping[str, str]


def job_summary(coordinator: Coordinator, stored: StoredJob, live: Live | None) -> View:
    state, reason, resting = live if live and stored.state == "running" else (stored.state, stored.reason, {})
    settings, (number, memo) = json.loads(stored.settings), coordinator.jobs.progress(stored.id) or (0, {})
    return {
        "id": stored.id,
        "name": stored.name,
        "state": state,
        "reason": reason or "starting",
        "resting": [{"agent": agent, "reason": why} for agent, why in resting.items()],
        "round": number,
        "total_rounds": settings["rounds"],
        "best": memo.get("best"),
        "metric": settings.get("evaluate", {}).get("metric"),
        "method": settings.get("method", {}).get("name", "fedavg"),
        "dataset": settings["dataset"],
        "hash": stored.hash,
        "submitted": timestamp(stored.submitted),
        "submitted_by": stored.submitted_by,
        **({"privacy": privacy(coordinator, stored)} if settings.get("privacy") else {}),
    }


def privacy(coordinator: Coordinator, stored: StoredJob) -> View:
    spent = coordinator.jobs.spent(stored.id)
    return privacy_view(stored.job(), spent.get(stored.id), spent.values())


def job(
    coordinator: Coordinator, stored: StoredJob, live: Live | None, after: int = 0, latest: int | None = None
) -> View:
    """With the rounds after `after`, or the `latest`. A watcher, who has the others, is sent the summary at the end.

    Each round stays the JSON text that the store has, for `job_json`: parsed, it would take many times the memory.
    """
    view, store = job_summary(coordinator, stored, live), coordinator.jobs
    left_out = after if latest is None else max(0, view["round"] - latest)
    view["rounds"] = list(store.record_texts(stored.id, left_out, view["round"]))
    if latest != 0 and (not after or view["state"] in ENDED):
        view["summary"] = summarise(store.each_record(stored.id, 0, view["round"]), store.earlier_rounds(stored.id))
    return view


def job_json(view: View) -> str:
    rest = json.dumps({key: value for key, value in view.items() if key != "rounds"})
    return f'{rest[:-1]}, "rounds": [{", ".join(view["rounds"])}]}}'


def models(coordinator: Coordinator) -> list[View]:
    views = []
    for stored in coordinator.jobs.all():
        kept = coordinator.jobs.kept_rounds(stored.id)
        # It may be deleted meanwhile.
        for latest in coordinator.jobs.records(stored.id, kept[-1] - 1, kept[-1]) if kept else ():
            _, memo = coordinator.jobs.progress(stored.id) or (0, {})
            details = {"best": memo.get("best"), "kept_rounds": kept, "metrics": latest["metrics"]}
            views.append({"name": stored.name, "job": stored.id, "round": kept[-1], **details})
    return views


def logs(coordinator: Coordinator, id_or_name: str, after: int) -> list[View]:
    return [
        {"id": row.id, "time": timestamp(row.time), "source": row.source, "text": row.text}
        for row in coordinator.jobs.logs(coordinator.jobs.find(id_or_name).id, after)
    ]
