"""A job's rounds in a few figures."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedge_coordinator.rounds.stopping import LOSS

Record = Mapping[str, Any]


def summarise(records: Sequence[Record], earlier: Sequence[Record] = ()) -> dict[str, Any]:
    """`earlier` are the rounds of the jobs that this one was warm-started from."""
    time: dict[str, float] = {}
    agents: dict[str, dict[str, Any]] = {}

    def entry(agent: str) -> dict[str, Any]:
        return agents.setdefault(agent, {"rounds": 0, "missed": 0, "seconds": 0.0})

    for record in records:
        for part, seconds in record["time"].items():
            time[part] = round(time.get(part, 0) + seconds, 4)
        for agent in record["agents"]:
            figures = entry(agent)
            figures["rounds"] += 1
            figures["seconds"] = round(figures["seconds"] + record["sites"].get(agent, {}).get("seconds", 0), 4)
        for agent in {rejection["agent"] for rejection in record["rejected"]}.difference(record["agents"]):
            entry(agent)["missed"] += 1
    return {
        "loss_history": [record["metrics"].get(LOSS) for record in (*earlier, *records)],
        "earlier_rounds": list(earlier),
        **{key: sum(record[key] for record in records) for key in ("seconds", "bytes_up", "bytes_down")},
        "time": time,
        "agents": dict(sorted(agents.items())),
    }
