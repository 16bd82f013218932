"""SCAFFOLD (Karimireddy et al., 2020), with its option II for the control variates.

An agent's control changes by (start - end) / (sum of its steps' learning rates) - the server's control. The
coordinator works that out from the updates, or from their sum, so an upload is no larger than FedAvg's.

The server's control must stay the weighted mean of the devices' own. Any gap between them is a push in one
direction that never fades, so both sides work from the same numbers, and all start again if a device loses its own.
"""

import json
import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from pydantic import Field

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import WEIGHT_PER_SAMPLE
from fedge.methods.base import Correction, Errors, Local, Outcome, Round
from fedge.methods.composition import Part
from fedge.methods.fedavg import FedAvg, Reducer
from fedge.settings.job import JobSettings
from fedge.tensors.layout import Array, Slice
from fedge.tensors.vector import Vector, is_trained

if TYPE_CHECKING:
    from torch import Tensor

# Metrics, for each sample so that they pool: the weight of the agent's control, the same if that is new and else 0,
# and the weight over the sum of learning rates. That last one weighs its change in the server's control.
_WEIGHT, _JOINED, _PULL = "scaffold_weight", "scaffold_joined", WEIGHT_PER_SAMPLE
# Kept beside a device's control: the round that the controls date from, and its weight, which is fixed from then on.
_SINCE, _KEPT_WEIGHT = "controls since", "weight of the control"
_NEEDS_SGD = "scaffold needs plain SGD with no momentum and one learning rate above 0"
# With fewer, each round's rounding goes into the next one's controls and grows.
_FEWEST_BITS = 6


@dataclass(frozen=True)
class _Controls:
    since: int
    # Of all agents that have counted since then.
    weight: float = 0.0


class Scaffold(FedAvg):
    server_lr: float = Field(1, gt=0)

    parts: ClassVar = {Part.LOCAL_RULE, Part.REDUCER}
    works_from_a_sum = True
    protocol = 2
    # What rounding changes in an update goes into the next round's corrections.
    coarsest_step = 1 / 16

    def check_job(self, job: JobSettings) -> None:
        if not job.train.optimizer.endswith("sgd") or job.train.momentum or job.train.lr == 0:
            raise ValueError(f"{_NEEDS_SGD}, as it estimates gradients from the distance moved; change [train]")
        if self.max_share < 1:
            raise ValueError("scaffold's controls need each agent's weight to be fixed; remove max_share")
        if job.privacy.is_differential:
            raise ValueError(
                "[privacy]: clipping and noise would pull scaffold's controls apart; use fedavg or fedprox"
            )
        if (job.transfer.bits or _FEWEST_BITS) < _FEWEST_BITS:
            raise ValueError(
                f"coarse rounding builds up in scaffold's controls; raise [transfer] bits to {_FEWEST_BITS}"
            )

    def models_written(self, cohort: int) -> int:
        return 2

    def run_round(self, this: Round) -> Script[Outcome]:
        controls, control = _Controls(this.number), None
        if "controls" in this.state:
            controls, control = _Controls(**json.loads(this.state["controls"].read())), this.state["control"]
        updates = yield _training(this, controls, control)
        if must_restart := bool(control) and any(update.state_was_lost for update in updates):
            controls, control = _Controls(this.number), None
            updates = yield _training(this, controls, control)
        outcome = self.combine(this, updates)
        weight = controls.weight + math.fsum(update.total(_JOINED) for update in updates)
        state = {
            **outcome.state,
            "control": _next_control(this, updates, control, controls.weight, weight),
            "controls": Blob.of(json.dumps(asdict(replace(controls, weight=weight))).encode()),
        }
        details = {"controls": "started again, since a device had lost its own"} if must_restart else {}
        return replace(outcome, updates=list(map(_without_own_metrics, updates)), state=state, details=details)

    def apply(self, this: Round, updates: list[Reply], combined: Reducer) -> Outcome:
        def stepped(piece: Slice) -> Array:
            if not is_trained(piece):
                return combined(piece)
            start = piece.read(this.model.blob).astype(np.float64)
            return np.asarray(start + self.server_lr * (combined(piece) - start))

        return super().apply(this, updates, stepped)

    def before_training(self, local: Local) -> Correction:
        server, since = local.vector("control"), local.options["controls_since"]
        if local.kept.get(_SINCE) != since:
            local.kept = {_SINCE: _as_tensor(since, local)}
        # Kept for now as own - server, which is both the correction, negated, and the start of the next control.
        local.kept |= {name: local.kept.get(name, 0) - server[name] for name in local.start}
        corrections = {name: -local.kept[name] for name in local.start}
        return lambda name, _: corrections[name]

    def after_training(self, local: Local) -> dict[str, float]:
        if not (lr_sum := local.plain_sgd_lr_sum):
            raise FedgeError(f"{_NEEDS_SGD}; change Task.optimizer")
        for name, value in local.parameters.items():
            own = local.kept[name]
            own += (local.start[name].to(own.dtype) - value.detach()) / lr_sum
        is_new = _KEPT_WEIGHT not in local.kept
        kept_weight = local.kept.setdefault(
            _KEPT_WEIGHT, _as_tensor(local.samples if self.weighs_by_samples else 1, local)
        )
        weight = kept_weight.item() / local.samples
        return {_WEIGHT: weight, _JOINED: weight * is_new, _PULL: weight / lr_sum}

    def after_rounding(self, kept: Mapping[str, Array], errors: Errors, metrics: Mapping[str, float]) -> None:
        lr_sum = metrics[_WEIGHT] / metrics[_PULL]
        for name, error in errors():
            if name in kept:
                kept[name][...] -= error / lr_sum


def _as_tensor(number: int, local: Local) -> "Tensor":
    """Made from a parameter, since the coordinator imports this file and has no torch."""
    return next(iter(local.parameters.values())).new_zeros(()).long() + number


def _training(this: Round, controls: _Controls, control: Blob | None) -> Ask:
    work = this.training.work.adding({"control": control} if control else {}, {"controls_since": controls.since})
    return Ask(work, this.training.who, this.training.want.checking_first(_check_metrics))


def _next_control(this: Round, updates: list[Reply], old: Blob | None, old_weight: float, weight: float) -> Blob:
    """The weighted mean of the controls of all agents that have counted, which weigh `weight` together."""
    control = Vector(this.model.layout, old, this.new_file())
    # Each agent of the round took the old control from its own, newcomers too.
    rest = old_weight - math.fsum(update.total(_WEIGHT) for update in updates)
    for piece in filter(is_trained, this.model.layout.slices):
        start, summed = piece.read(this.model.blob).astype(np.float64), rest * control.read(piece)
        for update in updates:
            summed += (start - piece.read(update.payload)) * update.total(_PULL)
        control.write(summed / weight)
    return control.finish()


def _check_metrics(reply: Reply) -> Reply:
    weight, joined, pull = (reply.metrics.get(name, math.nan) for name in (_WEIGHT, _JOINED, _PULL))
    if not (0 < pull < 1e12 * weight < math.inf and joined in (0, weight)):
        raise FedgeError("it reports no learning rate above 0, which scaffold needs")
    return reply


def _without_own_metrics(update: Reply) -> Reply:
    shown = {name: value for name, value in update.metrics.items() if name not in (_WEIGHT, _JOINED, _PULL)}
    return replace(update, metrics=shown)
