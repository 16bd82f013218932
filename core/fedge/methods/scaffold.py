"""SCAFFOLD (Karimireddy et al., 2020), with its option II for the control variates.

An agent's control changes by (start - end) / (sum of its steps' learning rates) - the server's control. The
coordinator works that out from the update, so an upload is no larger than FedAvg's.
"""

import json
import math
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.base import Correction, Outcome, Round
from fedge.methods.exchange import Reply, Script
from fedge.methods.fedavg import FedAvg
from fedge.settings.job import JobSettings
from fedge.tensors.layout import Array, Slice
from fedge.tensors.vector import Vector, is_trained

if TYPE_CHECKING:
    from fedge.pytorch.training.local import LocalRound

_LR_SUM = "scaffold_lr_sum"
_NEEDS_SGD = "scaffold needs plain SGD with no momentum and one learning rate above 0"


class Scaffold(FedAvg):
    server_lr: float = Field(1, gt=0)

    # The coordinator and the device each work out its control from the update, and must nearly agree.
    coarsest_step = 1 / 16

    def check_job(self, job: JobSettings) -> None:
        if not job.train.optimizer.endswith("sgd") or job.train.momentum or job.train.lr == 0:
            raise ValueError(f"{_NEEDS_SGD}, as it estimates gradients from the distance moved; change [train]")
        if self.max_share < 1:
            raise ValueError("scaffold's controls need each agent's weight to be fixed; remove max_share")

    def models_written(self, cohort: int) -> int:
        return 2

    def run_round(self, this: Round) -> Script[Outcome]:
        inputs = {**this.training.inputs, **{name: b for name, b in this.state.items() if name == "control"}}
        updates = yield replace(this.training, inputs=inputs, check=lambda r: this.training.check(_has_lr_sum(r)))
        # The server's control is the weighted mean of the controls of all agents that have ever counted.
        known: dict[str, int] = json.loads(this.state["agents"].read()) if "agents" in this.state else {}
        weights = {update.agent: self.weight(update) for update in updates} | known
        total, absent = sum(weights.values()), sum(known.values()) - sum(weights[update.agent] for update in updates)
        control = Vector(this.model.layout, this.state.get("control"), this.new_file())
        mean = self.reducer(this, updates)

        def stepped(piece: Slice) -> Array:
            if not is_trained(piece):
                return mean(piece)
            start, summed = piece.read(this.model.blob).astype(np.float64), absent * control.read(piece)
            for update in updates:
                summed += (start - piece.read(update.payload)) * (weights[update.agent] / update.metrics[_LR_SUM])
            control.write(summed / total)
            return np.asarray(start + self.server_lr * (mean(piece) - start))

        model = this.model.rewrite(stepped, this.new_file())
        shown = [replace(u, metrics={name: v for name, v in u.metrics.items() if name != _LR_SUM}) for u in updates]
        return Outcome(model, shown, {"control": control.finish(), "agents": Blob.of(json.dumps(weights).encode())})

    def before_training(self, local: "LocalRound") -> Correction:
        server = local.vector("control")
        # Kept for now as own - server, which is both the correction, negated, and the start of the next control.
        local.kept = {name: local.kept.get(name, 0) - server[name] for name in local.start}
        corrections = {name: -value for name, value in local.kept.items()}
        return lambda name, _: corrections[name]

    def after_training(self, local: "LocalRound") -> dict[str, float]:
        if not (lr_sum := local.plain_sgd_lr_sum):
            raise FedgeError(f"{_NEEDS_SGD}; change Task.optimizer")
        for name, value in local.parameters.items():
            own = local.kept[name]
            own += (local.start[name].to(own.dtype) - value.detach()) / lr_sum
        return {_LR_SUM: lr_sum}


def _has_lr_sum(reply: Reply) -> Reply:
    if not 1e-12 < reply.metrics.get(_LR_SUM, 0) < math.inf:
        raise FedgeError("it reports no learning rate above 0, which scaffold needs")
    return reply
