"""A job's rounds in a few figures."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from fedge_coordinator.rounds.stopping import LOSS

Record = Mapping[str, Any]


def summarise(records: Iterable[Record], earlier: Sequence[Record] = ()) -> dict[str, Any]:
    """`earlier` are the rounds of the jobs that this one was warm-started from."""
    losses, totals = [record["metrics"].get(LOSS) for record in earlier], {"seconds": 0, "bytes_up": 0, "bytes_down": 0}
    time: defaultdict[str, float] = defaultdict(float)
    agents: defaultdict[str, dict[str, float]] = defaultdict(lambda: {"rounds": 0, "missed": 0, "seconds": 0.0})
    for record in records:
        losses.append(record["metrics"].get(LOSS))
        totals = {key: total + record[key] for key, total in totals.items()}
        for part, seconds in record["time"].items():
            time[part] += seconds
        for agent in record["agents"]:
            figures = agents[agent]
            figures["rounds"] += 1
            figures["seconds"] += record["sites"].get(agent, {}).get("seconds", 0)
        for agent in {rejection["agent"] for rejection in record["rejected"]}.difference(record["agents"]):
            agents[agent]["missed"] += 1
    return {
        "loss_history": losses,
        "earlier_rounds": list(earlier),
        **totals,
        "time": {part: round(seconds, 4) for part, seconds in time.items()},
        "agents": {agent: each | {"seconds": round(each["seconds"], 4)} for agent, each in sorted(agents.items())},
    }
