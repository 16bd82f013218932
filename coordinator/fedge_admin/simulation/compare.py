"""Is federating worth it? The same job and first weights on all the data in one place, and on each agent's alone."""

from collections.abc import Sequence
from typing import Any

from fedge.errors import FedgeError
from fedge.exchange.reply import Reply
from fedge.seeds import derive_seed
from fedge_admin.simulation.fleet import together
from fedge_admin.simulation.options import Options
from fedge_admin.simulation.run import Run, for_one_agent
from fedge_admin.simulation.stage import Stage
from fedge_admin.virtual.splits import POOLED
from fedge_coordinator.rounds.pooling import pool_evaluations

# Each costs a whole run of its own.
MOST_ALONE = 20


async def compare(stage: Stage, federated: Run, options: Options) -> dict[str, Any]:
    """The last round's metrics. Each agent's test data is scored by the model that the agent would end up with."""
    job, shared = federated.job, {reply.agent: reply for reply in federated.evaluations}
    if job.privacy.is_on:
        return {"error": "[privacy] hides each agent's scores; compare without it"}
    if not shared:
        return {"error": "no agent has test data to compare on"}

    async def by_itself(agent: str) -> Reply | str:
        run = Run(stage, for_one_agent(job), [agent], Options())
        try:
            await run.play(federated.checkpoints["first"])
        except FedgeError as error:
            return str(error)
        return run.evaluations[0] if run.evaluations else "it was not evaluated"

    drawn = sorted(sorted(shared, key=lambda agent: derive_seed(job.seed, "alone", agent))[:MOST_ALONE])
    names = [POOLED] * ("pooled" in options.compare) + drawn * ("alone" in options.compare)
    own = dict(zip(names, await together(map(by_itself, names)), strict=True))
    comparison: dict[str, Any] = {"pooled": _score([own[POOLED]])} if POOLED in own else {}
    comparison["federated"] = _score(federated.evaluations)
    if "alone" in options.compare:
        if len(drawn) < len(shared):
            comparison["federated_same_agents"] = _score([shared[agent] for agent in drawn])
        comparison["alone"] = _score([own[agent] for agent in drawn])
        comparison["agents"] = {a: {"federated": _score([shared[a]]), "alone": _score([own[a]])} for a in drawn}
    return comparison


def _score(outcomes: Sequence[Reply | str]) -> dict[str, Any]:
    replies = [outcome for outcome in outcomes if isinstance(outcome, Reply)]
    if len(replies) < len(outcomes):
        return {"error": next(outcome for outcome in outcomes if isinstance(outcome, str))}
    return {**pool_evaluations(replies), "test_samples": sum(reply.samples for reply in replies)}
