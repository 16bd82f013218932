"""A job from its first exchange to its last commit, as a script that a driver carries out."""

import json
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from fedge import facts, scores
from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.base import Round, check_update
from fedge.methods.exchange import Ask, Compute, Reply, Script, through
from fedge.tensors.layout import BadPayload
from fedge.tensors.model import Model
from fedge.text import count
from fedge_coordinator.rounds import stopping
from fedge_coordinator.rounds.compressing import Compressing, Downlink
from fedge_coordinator.rounds.explosions import find_explosions, largest_norm, remember
from fedge_coordinator.rounds.pooling import check_evaluation, pool_evaluations, pool_metrics
from fedge_coordinator.rounds.privacy.protecting import TERMS, Protection

STATE_PREFIX = "state."
# A warm start's JSON blob in round 0: the earlier job's rounds, with their metrics.
HISTORY = "history"
# The Compute that builds the first weights. The driver adds the submitted "weights" to its inputs.
INITIALISE = "initialise"


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to go on after a round. Round 0 holds the first weights."""

    round: int
    # "model", "schema" in round 0, the method's state, the Downlink's, and any first values of "private" tensors.
    blobs: Mapping[str, Blob]
    # JSON: "norms", the recently accepted ones, "best", the round and value of the job's metric, and stopping's.
    memo: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Commit:
    """Make a round durable. The driver sends back the blobs as they are stored."""

    checkpoint: Checkpoint
    updates: Sequence[Reply] = ()
    evaluations: Sequence[Reply] = ()
    metrics: Mapping[str, float | None] = field(default_factory=dict)
    details: Mapping[str, Any] = field(default_factory=dict)
    # What differential privacy has cost with this round. It must be stored in the same transaction.
    privacy: Mapping[str, Any] = field(default_factory=dict)


Step = Ask | Compute | Commit
# It returns why the job is complete.
Plan = Generator[Step, Any, str]


def plan_job(
    job: Job,
    last: Checkpoint | None,
    schema: Blob | None,
    new_file: Callable[[], Path],
    protection: Protection | None = None,
) -> Plan:
    """Start a job, or go on from its `last` checkpoint with its `schema`. A FedgeError fails the job."""
    protection = protection or Protection(job, new_file)
    if last is None or schema is None:
        schema, roster = yield from through(protection.exchange, _agree_on_schema())
        built = yield Compute(INITIALISE, 0, {"schema": schema}, new_file())
        first = _first_weights(job, built.result, new_file)
        first |= protection.settle(roster, Model.of(first["model"]))
        protection.adopt(first)
        stored = yield Commit(Checkpoint(0, {**first, "schema": schema}), privacy=protection.statement(0))
        last, schema = Checkpoint(0, stored), stored["schema"]
    protection.adopt(last.blobs)
    model = Model.of(last.blobs["model"])
    no_test_data: set[str] = set()
    if HISTORY in last.blobs and (earlier := json.loads(last.blobs[HISTORY].read())):
        last = replace(last, memo={"loss": earlier[-1]["metrics"].get(stopping.LOSS)})
    while not (reason := stopping.ending(job, last.round, last.memo) or protection.exhausted(last.round + 1)):
        model = model.succeeded_by(last.blobs["model"])
        script = _play_round(job, last, model, schema, new_file, no_test_data, protection)
        commit = yield from through(protection.exchange, script)
        # Another job of the same account may have spent the rest meanwhile.
        if reason := protection.exhausted(last.round + 1):
            break
        last = replace(commit.checkpoint, blobs=(yield replace(commit, privacy=protection.statement(last.round + 1))))
        if protection.noising:
            protection.noising.check_learning(last.round >= job.rounds)
    return reason


def _play_round(
    job: Job,
    last: Checkpoint,
    model: Model,
    schema: Blob,
    new_file: Callable[[], Path],
    no_test_data: set[str],
    protection: Protection,
) -> Script[Commit]:
    number, norms, rules = last.round + 1, last.memo.get("norms", []), job.evaluate
    state = {name.removeprefix(STATE_PREFIX): b for name, b in last.blobs.items() if name.startswith(STATE_PREFIX)}
    private = {name: blob for name, blob in last.blobs.items() if name == "private"}
    inputs = {"schema": schema, **private}
    training_at = partial(_training, job, inputs=inputs, norms=norms)
    this = Round(number, model, state, training_at(number, model), new_file, training_at, job.seed)
    transfers = Compressing(job, model, Downlink.load(last.blobs), new_file)
    outcome = yield from transfers.run(number, job.method.run_round(this))
    trained = {agent for update in outcome.updates for agent in update.agents}
    metrics, details = pool_metrics(outcome.updates, "train_"), dict(outcome.details)
    memo = {**last.memo, "norms": remember(norms, outcome.updates), **stopping.judge_loss(rules, last.memo, metrics)}
    is_last, evaluations = bool(stopping.ending(job, number, memo) or protection.exhausted(number + 1)), []
    if protection.allows_evaluation and (
        is_last or (rules.every and number % rules.every == 0 and trained - no_test_data)
    ):
        ask = transfers.wrap(job.method.evaluation(_evaluation(job, number, outcome.model, inputs, is_last), outcome))
        replies = (
            yield replace(ask, only=_quick(outcome.updates)) if job.method.is_asynchronous and not is_last else ask
        )
        evaluations = [reply for reply in replies if reply.samples]
        no_test_data.update(reply.agent for reply in replies if not reply.samples and reply.agent in trained)
        if withheld := replies.withheld:
            details["evaluation"] = f"withheld: {count(withheld, 'agent')} with test data cannot hide in a sum"
    metrics |= pool_evaluations(evaluations) | {n: v if math.isfinite(v) else None for n, v in outcome.metrics.items()}
    memo |= stopping.judge_metric(rules, memo, number, metrics, bool(evaluations))
    blobs = {"model": outcome.model.blob, **{STATE_PREFIX + name: blob for name, blob in outcome.state.items()}}
    blobs |= {name: blob for name, blob in last.blobs.items() if name == TERMS} | private
    blobs |= transfers.downlink.to_commit()
    return Commit(Checkpoint(number, blobs, memo), outcome.updates, evaluations, metrics, details)


def _quick(updates: Sequence[Reply]) -> frozenset[str]:
    """Who evaluates in an asynchronous job. The others are busy training, and a slow one would hold everyone up."""
    quickest = min(update.seconds for update in updates)
    return frozenset(update.agent for update in updates if update.seconds <= 4 * abs(quickest))


def _first_weights(job: Job, built: Blob, new_file: Callable[[], Path]) -> dict[str, Blob]:
    blobs = {"model": built}
    if job.private and job.model.weights:
        end = min(built.size, 8 + int.from_bytes(built.read(0, 8), "little"))
        blobs = {"model": Blob.write(built.chunks(end), new_file())}
        blobs |= {"private": Blob.write(built.chunks(8, end), new_file())} if end > 8 else {}
    try:
        Model.of(blobs["model"]).check_finite()
    except BadPayload as error:
        raise FedgeError(f"the first weights cannot be used: {error}") from None
    return blobs


def _agree_on_schema() -> Script[tuple[Blob, list[str]]]:
    """The schema, and the agents that it is from."""
    ask = Ask("describe", 0, max_reply_bytes=facts.MAX_BYTES, check=_check_description, sampled=False)
    descriptions = _descriptions(replies := (yield ask))
    roster = [agent for reply in replies for agent in reply.agents]
    pooled = facts.pool({agent: description["facts"] for agent, description in descriptions.items()})
    if pooled is not None:
        # Reading the data may take the pooled facts, so the shape of an input is asked for only now.
        descriptions = _descriptions((yield replace(ask, inputs={"schema": _schema(pooled, None)}, sampled=True)))
    shapes = [description["input"] for description in descriptions.values() if description["input"]]
    return _schema(pooled, max(shapes[:100], key=shapes.count, default=None)), roster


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


def _training(job: Job, number: int, model: Model, inputs: Mapping[str, Blob], norms: Sequence[float]) -> Ask:
    return Ask(
        "train",
        number,
        {"model": model.blob, **inputs},
        # Worked out here, because a job that was given more rounds has the same job.toml on its devices.
        options={"lr_scale": job.train.lr_scale(number, job.rounds)} if job.train.is_scheduled else {},
        max_reply_bytes=model.blob.size,
        check=partial(check_update, model),
        screen=partial(find_explosions, recent=norms, max_ratio=job.agents.max_norm_ratio),
        largest_norm=largest_norm(norms, job.agents.max_norm_ratio),
        quorum=job.agents.min,
        settles_updates=True,
    )


def _evaluation(job: Job, number: int, model: Model, inputs: Mapping[str, Blob], is_last: bool) -> Ask:
    return Ask(
        "evaluate",
        number,
        {"model": model.blob, **inputs},
        max_reply_bytes=scores.MAX_BYTES,
        check=check_evaluation,
        sampled=not is_last and job.evaluate.agents == "cohort",
        quorum=1,
    )
