"""FedProx (Li et al., 2020): local training also minimises mu/2 times the squared distance from the global model."""

from typing import TYPE_CHECKING

from pydantic import Field

from fedge.methods.base import Correction
from fedge.methods.fedavg import FedAvg

if TYPE_CHECKING:
    from fedge.pytorch.training.local import LocalRound


class FedProx(FedAvg):
    mu: float = Field(0.01, ge=0)

    def before_training(self, local: "LocalRound") -> Correction:
        start = local.start
        return lambda name, value: (value - start[name]).mul_(self.mu)
