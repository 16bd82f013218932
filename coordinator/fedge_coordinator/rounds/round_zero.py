"""What comes before round 1: the agents agree on a schema, and the coordinator builds the first weights."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from fedge import facts
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.named_sums import Descriptions
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask, Compute, Computed, Script
from fedge.exchange.who import Sample
from fedge.exchange.work import DESCRIBE, Work
from fedge.job import Job
from fedge.tensors.layout import BadPayload
from fedge.tensors.model import Model

# The Compute that builds the first weights. The driver adds the submitted "weights" to its inputs.
INITIALISE = "initialise"
_MOST_INPUT_FORMS = 4


def agree_on_schema(job: Job) -> Script[tuple[Blob, list[str]]]:
    """The schema, and the agents that it is from."""
    everyone = Sample(job.quorum(), in_turns=job.method.is_asynchronous)
    ask = Ask(Work(DESCRIBE, 0), everyone, Descriptions())
    descriptions = _descriptions(replies := (yield ask))
    roster = [agent for reply in replies for agent in reply.agents]
    pooled = facts.pool({agent: description["facts"] for agent, description in descriptions.items()})
    if pooled is not None:
        # Reading the data may take the pooled facts, so the shape of an input is asked for only now.
        work, cohort = ask.work.adding({"schema": _schema(pooled)}), replace(everyone, most=job.agents.per_round)
        descriptions = _descriptions((yield Ask(work, cohort, ask.want)))
    shapes = [description["input"] for description in descriptions.values() if description["input"]]
    distinct = [shape for place, shape in enumerate(shapes[:100]) if shape not in shapes[:place]]
    return _schema(pooled, *sorted(distinct, key=shapes.count, reverse=True)[:_MOST_INPUT_FORMS]), roster


def first_weights(schema: Blob, new_file: Callable[[], Path]) -> Script[dict[str, Blob]]:
    """The "model" and, if the submitted weights have any, the "private" tensors that devices start from."""
    built: Computed = yield Compute(INITIALISE, 0, {"schema": schema}, new_file(), more_outputs={"private": new_file()})
    try:
        Model.of(built.result).check_finite()
    except BadPayload as error:
        raise FedgeError(f"the first weights cannot be used: {error}") from None
    return {"model": built.result, **built.more}


def _schema(pooled: Any, example: Any = None, *rarer: Any) -> Blob:
    """The commonest input may be from a device with the wrong data, so an export can try the `rarer` ones too."""
    return Blob.of(
        json.dumps({"facts": pooled, "input": example, **({"rarer_inputs": rarer} if rarer else {})}).encode()
    )


def _descriptions(replies: Sequence[Reply]) -> dict[str, Any]:
    return {reply.agent: json.loads(reply.payload.read()) for reply in replies}
