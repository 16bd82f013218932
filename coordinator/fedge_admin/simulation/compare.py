"""Is federating worth it? The same job and first weights on all the data in one place, and on each agent's alone."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedge.errors import FedgeError
from fedge.seeds import derive_seed
from fedge.worker.splits import POOLED
from fedge_admin.simulation.fleet import together
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.run import Run, for_one_agent
from fedge_admin.simulation.stage import Stage

# Each costs a whole run of its own.
MOST_ALONE = 20

# An agent's entry under a round's "sites", or {"error": why it has none}.
Score = Mapping[str, Any]


async def compare(stage: Stage, federated: Run, options: Options) -> dict[str, Any]:
    """The last round's metrics. Each agent's test data is scored by the model that the agent would end up with."""
    job, sites = for_one_agent(federated.job), federated.records[-1]["sites"]
    scores = {agent: site for agent, site in sites.items() if site.get("test_samples")}
    if not scores:
        return {"error": "no agent has test data to compare on"}

    async def by_itself(agent: str) -> Score:
        run = Run(stage, job, [agent], Options())
        try:
            await run.play(federated.checkpoints["first"])
        except FedgeError as error:
            return {"error": str(error)}
        score: Score = run.records[-1]["sites"][agent]
        return score

    drawn = sorted(sorted(scores, key=lambda agent: derive_seed(job.seed, "alone", agent))[:MOST_ALONE])
    names = [POOLED] * ("pooled" in options.compare) + drawn * ("alone" in options.compare)
    others = dict(zip(names, await together(map(by_itself, names)), strict=True))
    comparison: dict[str, Any] = {"federated": _mean(list(scores.values()))}
    if "pooled" in options.compare:
        comparison["pooled"] = _mean([others[POOLED]])
    if "alone" in options.compare:
        comparison["alone"] = _mean([others[agent] for agent in drawn])
        comparison["agents"] = {
            agent: {"federated": _mean([scores[agent]]), "alone": _mean([others[agent]])} for agent in drawn
        }
    return comparison


def _mean(scores: Sequence[Score]) -> dict[str, Any]:
    if error := next((score["error"] for score in scores if "error" in score), None):
        return {"error": error}
    means = {}
    for name in dict.fromkeys(name for score in scores for name in score["metrics"] if not name.startswith("train_")):
        pairs = [(s["metrics"][name], s["test_samples"]) for s in scores if s["metrics"].get(name) is not None]
        means[name] = sum(value * weight for value, weight in pairs) / sum(w for _, w in pairs) if pairs else None
    return means | {"test_samples": sum(score.get("test_samples", 0) for score in scores)}
