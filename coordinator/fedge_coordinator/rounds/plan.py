"""A job from its first exchange to its last commit, as a script that a driver carries out."""

import json
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

from fedge.blob import Blob
from fedge.exchange.named_sums import Scores
from fedge.exchange.norm_limit import NormLimit
from fedge.exchange.reply import Replies, Reply
from fedge.exchange.script import Ask, Compute, Script, as_it_is, through
from fedge.exchange.want import WeightedMean
from fedge.exchange.who import BestEffort, Sample, Who
from fedge.exchange.work import EVALUATE, TRAIN, Work
from fedge.job import Job
from fedge.methods.base import Outcome, Round
from fedge.tensors.model import Model
from fedge.text import count
from fedge_coordinator.rounds import stopping
from fedge_coordinator.rounds.attendance import Attendance, Stamp
from fedge_coordinator.rounds.compressing import Compressing, Downlink
from fedge_coordinator.rounds.pooling import pool_evaluations, pool_metrics
from fedge_coordinator.rounds.privacy.protection import TERMS, Protection
from fedge_coordinator.rounds.retry import retrying
from fedge_coordinator.rounds.round_zero import agree_on_schema, first_weights

STATE_PREFIX = "state."
# A warm start's JSON blob in round 0: the earlier job's rounds, with their metrics.
HISTORY = "history"
# Norms from rounds whose learning rate was so many times lower say nothing of what is usual now.
_RATE_JUMP = 10

T = TypeVar("T")


@dataclass(frozen=True)
class Checkpoint:
    """All that is needed to go on after a round. Round 0 holds the first weights."""

    round: int
    # "model", "schema" in round 0, the method's state, the Downlink's, and any first values of "private" tensors.
    blobs: Mapping[str, Blob]
    # JSON: the NormLimit's, "best", which is the round and value of the job's metric, and stopping's.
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
    stamps: Mapping[str, Stamp] = field(default_factory=dict)


Step = Ask | Compute | Commit
# It returns why the job is complete.
Plan = Generator[Step, Any, str]


def plan_job(
    job: Job,
    last: Checkpoint | None,
    schema: Blob | None,
    new_file: Callable[[], Path],
    protection: Protection,
    attendance: Attendance,
) -> Plan:
    """Start a job, or go on from its `last` checkpoint with its `schema`. A FedgeError fails the job."""

    def persist(script: Callable[[int], Script[T]]) -> Script[T]:
        return retrying(attendance, lambda attempt: through(protection.exchange, script(attempt)))

    if last is None or schema is None:
        schema, roster = yield from persist(lambda _: agree_on_schema(job))
        attendance.note_counted(roster)
        first = yield from first_weights(schema, new_file)
        first |= protection.settle(roster, Model.of(first["model"]))
        protection.adopt(first)
        stored = yield Commit(Checkpoint(0, {**first, "schema": schema}), privacy=protection.statement(0))
        last, schema = Checkpoint(0, stored), stored["schema"]
    else:
        protection.adopt(last.blobs)
    rounds = _Rounds(job, schema, Model.of(last.blobs["model"]), new_file, protection, attendance, persist)
    if HISTORY in last.blobs and (earlier := json.loads(last.blobs[HISTORY].read())):
        last = replace(last, memo={"loss": earlier[-1]["metrics"].get(stopping.LOSS)})
    while not (reason := rounds.ending(last.round, last.memo)):
        commit = yield from rounds.play_after(last)
        # Another job of the same account may have spent the rest meanwhile.
        if reason := protection.exhausted(last.round + 1):
            break
        last = replace(commit.checkpoint, blobs=(yield replace(commit, privacy=protection.statement(last.round + 1))))
        attendance.note_commit()
        if protection.central_dp:
            protection.central_dp.check_learning(last.round >= job.rounds)
    left_out = "" if job.samples_in_secret else attendance.left_out()
    return f"{reason}; it went without {left_out}" if left_out else reason


@dataclass
class _Rounds:
    """What one round hands to the next besides its Checkpoint. None of it is needed after a restart."""

    job: Job
    schema: Blob
    model: Model
    new_file: Callable[[], Path]
    protection: Protection
    attendance: Attendance
    # Carries out a script under `[privacy]`, and again whenever it falls short.
    persist: Callable[[Callable[[int], Script[Any]]], Script[Any]]
    no_test_data: set[str] = field(default_factory=set)
    has_evaluated: bool = False

    def ending(self, number: int, memo: Mapping[str, Any]) -> str | None:
        """Why no round follows that one."""
        return stopping.ending(self.job, number, memo) or self.protection.exhausted(number + 1)

    def play_after(self, last: Checkpoint) -> Script[Commit]:
        """Train, evaluate, and put together what is to be committed."""
        job, number = self.job, last.round + 1
        self.model = model = self.model.succeeded_by(last.blobs["model"])
        state = {name.removeprefix(STATE_PREFIX): b for name, b in last.blobs.items() if name.startswith(STATE_PREFIX)}
        inputs, limit = {"schema": self.schema, **_among(last.blobs, "private")}, _norm_limit(job, number, last.memo)
        training_at = partial(_training, job, inputs)
        want = WeightedMean.of(model, job.method.weighs_by_samples, limit)
        training = Ask(training_at(number, model.blob), Sample(job.quorum(), job.agents.per_round), want)
        this = partial(Round, number, model, state, training, self.new_file, training_at, job.seed)
        transfers = Compressing(job, model, Downlink.load(last.blobs), self.new_file)
        outcome: Outcome = yield from self.persist(lambda n: transfers.run(number, job.method.run_round(this(n))))
        stamps = self.attendance.note_updates(outcome.updates)

        metrics, details = pool_metrics(outcome.updates, "train_"), dict(outcome.details)
        memo = {**last.memo, **_norm_memo(job, number, limit.after(outcome.updates))}
        memo |= stopping.judge_loss(job.evaluate, last.memo, metrics)
        is_last = bool(self.ending(number, memo))
        replies = yield from self._evaluate(number, outcome, inputs, transfers, is_last)
        evaluations = [reply for reply in replies if reply.samples]
        if withheld := replies.withheld:
            details["evaluation"] = f"withheld: {count(withheld, 'agent')} with test data cannot hide in a sum"
        metrics |= pool_evaluations(evaluations)
        metrics |= {name: value if math.isfinite(value) else None for name, value in outcome.metrics.items()}
        memo |= stopping.judge_metric(job.evaluate, memo, number, metrics, bool(evaluations))

        blobs = {"model": outcome.model.blob, **{STATE_PREFIX + name: blob for name, blob in outcome.state.items()}}
        blobs |= _among(last.blobs, TERMS, "private") | transfers.downlink.to_commit()
        return Commit(Checkpoint(number, blobs, memo), outcome.updates, evaluations, metrics, details, stamps=stamps)

    def _evaluate(
        self, number: int, outcome: Outcome, inputs: Mapping[str, Blob], transfers: Compressing, is_last: bool
    ) -> Script[Replies]:
        job, trained = self.job, {agent for update in outcome.updates for agent in update.agents}
        is_due = job.evaluate.every and number % job.evaluate.every == 0 and trained - self.no_test_data
        if not (self.protection.allows_evaluation and (is_last or is_due)):
            return Replies()

        def evaluation_by(who: Who) -> Script[Replies]:
            usual = Ask(Work(EVALUATE, number, {"model": outcome.model.blob, **inputs}), who, Scores())
            return self.persist(lambda _: as_it_is(transfers.wrap(job.method.evaluation(usual, outcome))))

        cohort = Sample(1, job.agents.per_round if job.evaluate.agents == "cohort" and not is_last else None)
        is_hurried = job.method.is_asynchronous and not is_last
        replies = yield from evaluation_by(BestEffort(0, _quick(outcome.updates)) if is_hurried else cohort)
        # Or a fault in the task's evaluate would show only in the job's last round.
        if replies.faults and not (replies or self.has_evaluated):
            replies = yield from evaluation_by(cohort)
        self.has_evaluated |= bool(replies)
        self.no_test_data.update(reply.agent for reply in replies if not reply.samples and reply.agent in trained)
        return replies


def _among(blobs: Mapping[str, Blob], *names: str) -> dict[str, Blob]:
    return {name: blobs[name] for name in names if name in blobs}


def _quick(updates: Sequence[Reply]) -> frozenset[str]:
    """Who evaluates in an asynchronous job. The others are busy training, and a slow one would hold everyone up."""
    quickest = min(update.seconds for update in updates)
    return frozenset(update.agent for update in updates if update.seconds <= 4 * abs(quickest))


def _training(job: Job, inputs: Mapping[str, Blob], number: int, model: Blob) -> Work:
    # Worked out here, because a job that was given more rounds has the same job.toml on its devices.
    options = {"lr_scale": job.train.lr_scale(number, job.rounds)} if job.train.is_scheduled else {}
    return Work(TRAIN, number, {"model": model, **inputs}, options)


def _norm_limit(job: Job, number: int, memo: Mapping[str, Any]) -> NormLimit:
    """The rate jumps when a schedule that has run out is stretched over more rounds."""
    if job.train.is_scheduled and job.train.lr_scale(number, job.rounds) > _RATE_JUMP * memo.get("lr_scale", 0):
        return NormLimit(job.agents.max_norm_ratio)
    return NormLimit(job.agents.max_norm_ratio, memo.get("norms", ()), memo.get("norm_limit"))


def _norm_memo(job: Job, number: int, limit: NormLimit) -> dict[str, Any]:
    return {"norms": limit.recent, "norm_limit": limit.ceiling, "lr_scale": job.train.lr_scale(number, job.rounds)}
