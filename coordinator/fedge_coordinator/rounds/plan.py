"""A job from its first exchange to its last commit, as a script that a driver carries out."""

import json
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedge import facts
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.base import Round
from fedge.methods.exchange import Ask, Reply, Script
from fedge.tensors.layout import BadPayload
from fedge.tensors.model import Model
from fedge.text import suggest
from fedge_coordinator.rounds.explosions import find_explosions, remember

_STATE_PREFIX = "state."


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to go on after a round. Round 0 holds the first weights."""

    round: int
    # "model", "schema" in round 0, and the method's state.
    blobs: Mapping[str, Blob]
    # JSON: "norms", the recently accepted ones, and "best", the round and value of the job's metric.
    memo: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Initialise:
    """Have a worker build the first weights. The driver sends back their blob."""

    schema: Blob
    path: Path


@dataclass(frozen=True)
class Commit:
    """Make a round durable. The driver sends back the blobs as they are stored."""

    checkpoint: Checkpoint
    updates: Sequence[Reply] = ()
    evaluations: Sequence[Reply] = ()
    metrics: Mapping[str, float | None] = field(default_factory=dict)


Step = Ask | Initialise | Commit
Plan = Generator[Step, Any, None]


def plan_job(job: Job, last: Checkpoint | None, schema: Blob | None, new_file: Callable[[], Path]) -> Plan:
    """Start a job, or go on from its `last` checkpoint with its `schema`. A FedgeError fails the job."""
    if last is None or schema is None:
        schema = yield from _agree_on_schema()
        first_weights = yield Initialise(schema, new_file())
        try:
            Model.of(first_weights).check_finite()
        except BadPayload as error:
            raise FedgeError(f"the first weights cannot be used: {error}") from None
        stored = yield Commit(Checkpoint(0, {"model": first_weights, "schema": schema}))
        last, schema = Checkpoint(0, stored), stored["schema"]
    layout = Model.of(last.blobs["model"]).layout
    without_test_data: set[str] = set()
    for number in range(last.round + 1, job.rounds + 1):
        model, norms = Model(layout, last.blobs["model"]), last.memo.get("norms", [])
        state = {
            name.removeprefix(_STATE_PREFIX): b for name, b in last.blobs.items() if name.startswith(_STATE_PREFIX)
        }
        training = _training(job, number, model, schema, norms)
        outcome = yield from job.method.run_round(Round(number, model, state, training, new_file))
        evaluations: list[Reply] = []
        is_due = job.evaluate.every and number % job.evaluate.every == 0
        if number == job.rounds or (is_due and any(u.agent not in without_test_data for u in outcome.updates)):
            replies = yield _evaluation(job, number, outcome.model, schema)
            evaluations = [reply for reply in replies if reply.samples]
            without_test_data.update(reply.agent for reply in replies if not reply.samples)
        metrics = pool_metrics(outcome.updates, "train_") | pool_metrics(evaluations)
        memo = {
            "norms": remember(norms, outcome.updates),
            "best": _best(job, last.memo.get("best"), number, metrics, bool(evaluations)),
        }
        blobs = {"model": outcome.model.blob, **{_STATE_PREFIX + name: b for name, b in outcome.state.items()}}
        stored = yield Commit(Checkpoint(number, blobs, memo), outcome.updates, evaluations, metrics)
        last = Checkpoint(number, stored, memo)


def pool_metrics(replies: Sequence[Reply], prefix: str = "") -> dict[str, float | None]:
    """Means weighted by samples. One that is not finite becomes None, which JSON can hold."""
    totals: dict[str, tuple[float, int]] = {}
    for reply in replies:
        for name, value in reply.metrics.items():
            total, samples = totals.get(name, (0.0, 0))
            totals[name] = total + value * reply.samples, samples + reply.samples
    return {
        prefix + name.removeprefix(prefix): total / samples if math.isfinite(total) else None
        for name, (total, samples) in sorted(totals.items())
    }


def _agree_on_schema() -> Script[Blob]:
    ask = Ask("describe", 0, max_reply_bytes=facts.MAX_BYTES, check=_check_description, sampled=False)
    descriptions = _descriptions((yield ask))
    pooled = facts.pool({agent: description["facts"] for agent, description in descriptions.items()})
    if pooled is not None:
        # Reading the data may take the pooled facts, so the shape of an input is asked for only now.
        descriptions = _descriptions((yield replace(ask, inputs={"schema": _schema(pooled, None)}, sampled=True)))
    shapes = [description["input"] for description in descriptions.values() if description["input"]]
    return _schema(pooled, max(shapes[:100], key=shapes.count, default=None))


def _schema(pooled: Any, example: Any) -> Blob:
    return Blob.of(json.dumps({"facts": pooled, "input": example}).encode())


def _descriptions(replies: Sequence[Reply]) -> dict[str, Any]:
    return {reply.agent: json.loads(reply.payload.read()) for reply in replies}


def _check_description(reply: Reply) -> Reply:
    try:
        description = json.loads(reply.payload.read())
        _ = description["input"], facts.pool({reply.agent: description["facts"]})
    except (ValueError, LookupError, TypeError, OverflowError, RecursionError):
        raise FedgeError("what its describe() returned cannot be pooled") from None
    return reply


def _training(job: Job, number: int, model: Model, schema: Blob, norms: Sequence[float]) -> Ask:
    def check(reply: Reply) -> Reply:
        if not reply.samples:
            raise FedgeError("it has zero training samples")
        return replace(reply, norm=model.distance_to(reply.payload))

    return Ask(
        "train",
        number,
        {"model": model.blob, "schema": schema},
        max_reply_bytes=model.blob.size,
        check=check,
        screen=partial(find_explosions, recent=norms, max_ratio=job.agents.max_norm_ratio),
    )


def _evaluation(job: Job, number: int, model: Model, schema: Blob) -> Ask:
    is_sampled = number < job.rounds and job.evaluate.agents == "cohort"
    return Ask("evaluate", number, {"model": model.blob, "schema": schema}, sampled=is_sampled, quorum=1)


def _best(job: Job, best: Any, number: int, metrics: Mapping[str, float | None], was_evaluated: bool) -> Any:
    name = job.evaluate.metric
    if name and was_evaluated and name not in metrics:
        raise FedgeError(f"[evaluate] metric: the task reports no {name!r}; {suggest(name, metrics)}")
    value = metrics.get(name or "")
    if value is not None and (best is None or job.evaluate.is_better(value, best["value"])):
        return {"round": number, "value": value}
    return best
