"""FedOpt (Reddi et al., 2021): the mean change of the weights is the step of an optimiser on the coordinator."""

from abc import abstractmethod

import numpy as np
from pydantic import Field

from fedge.exchange.reply import Reply
from fedge.methods.base import Outcome, Round
from fedge.methods.fedavg import FedAvg, Reducer
from fedge.tensors.layout import Array, Slice
from fedge.tensors.vector import Vector, is_trained


class ServerOptimizer(FedAvg):
    """Its moments are the state that `inherited` names, each with one number for every trained value."""

    server_lr: float = Field(1, gt=0)

    coarsest_step = 1.0

    @abstractmethod
    def step(self, change: Array, moments: dict[str, Array]) -> Array:
        """Update `moments`, which start at zero, and return the step before `server_lr` scales it."""

    def models_written(self, cohort: int) -> int:
        return 1 + len(self.inherited)

    def apply(self, this: Round, updates: list[Reply], combined: Reducer) -> Outcome:
        vectors = {name: Vector(this.model.layout, this.state.get(name), this.new_file()) for name in self.inherited}

        def stepped(piece: Slice) -> Array:
            # Buffers are statistics, not weights: momentum could carry a variance below zero.
            if not is_trained(piece):
                return combined(piece)
            weights = piece.read(this.model.blob).astype(np.float64)
            moments = {name: vector.read(piece) for name, vector in vectors.items()}
            step = self.step(combined(piece) - weights, moments)
            for name, vector in vectors.items():
                vector.write(moments[name])
            return weights + self.server_lr * step

        model = this.model.rewrite(stepped, this.new_file())
        return Outcome(model, updates, {name: vector.finish() for name, vector in vectors.items()})
