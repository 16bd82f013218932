"""The best round, and when a job stops early. Both are functions of a checkpoint's memo and a round's metrics."""

from collections.abc import Mapping
from typing import Any

from fedge.errors import FedgeError
from fedge.job import Job
from fedge.settings.job import Evaluate
from fedge.text import count, suggest
from fedge_coordinator.rounds.pooling import Metrics

Memo = Mapping[str, Any]
LOSS = "train_loss"


def judge_loss(rules: Evaluate, memo: Memo, metrics: Metrics) -> dict[str, Any]:
    """The memo's "loss" and "stopped". It comes before evaluation, so that a last round is known to be the last."""
    if LOSS not in metrics and (rules.loss_below is not None or rules.loss_change_below):
        raise FedgeError("[evaluate] stops on the training loss, so Task.train must return it: {'loss': ...}")
    loss, before, stopped = metrics.get(LOSS), memo.get("loss"), None
    if loss is not None and rules.loss_below is not None and loss < rules.loss_below:
        stopped = f"the training loss, {loss:.4g}, is below {rules.loss_below:g}"
    elif loss is not None and before is not None and abs(loss - before) < (rules.loss_change_below or 0):
        stopped = f"the training loss changed by {abs(loss - before):.2g}, less than {rules.loss_change_below:g}"
    return {"loss": loss, "stopped": stopped}


def judge_metric(rules: Evaluate, memo: Memo, number: int, metrics: Metrics, was_evaluated: bool) -> dict[str, Any]:
    """What changes in the memo: "best", the "mark" to beat, how long it has been "stale", and "stopped"."""
    if not (name := rules.metric) or (name not in metrics and not was_evaluated):
        return {}
    if name not in metrics:
        raise FedgeError(f"[evaluate] metric: the task reports no {name!r}; {suggest(name, metrics)}")
    value, best, mark, stale = metrics[name], memo.get("best"), memo.get("mark"), memo.get("stale", 0) + 1
    if value is not None and (best is None or rules.gain(value, best["value"]) > 0):
        best = {"round": number, "value": value}
    if value is not None and (mark is None or rules.gain(value, mark) > rules.min_delta):
        mark, stale = value, 0
    changes = {"best": best, "mark": mark, "stale": stale}
    if value is not None and rules.target is not None and rules.gain(value, rules.target) >= 0:
        return changes | {"stopped": f"{name}, {value:.4g}, reached the target of {rules.target:g}"}
    if rules.patience and stale >= rules.patience:
        return changes | {"stopped": f"{name} did not improve in {count(stale, 'evaluation')}"}
    return changes


def with_fresh_patience(memo: Memo) -> dict[str, Any]:
    """For a job that is given more rounds."""
    return {**memo, "stopped": None, "stale": 0}


def ending(job: Job, number: int, memo: Memo) -> str | None:
    """Why the job is complete after this round; None if it goes on."""
    if number >= job.rounds:
        return f"all {count(job.rounds, 'round')} done"
    return f"stopped early, after round {number} of {job.rounds}: {memo['stopped']}" if memo.get("stopped") else None
