"""FedProx (Li et al., 2020): local training also minimises mu/2 times the squared distance from the global model."""

from pydantic import Field

from fedge.methods.base import Correction, Local
from fedge.methods.fedavg import FedAvg


class FedProx(FedAvg):
    mu: float = Field(0.01, ge=0)

    def before_training(self, local: Local) -> Correction:
        start = local.start
        return lambda name, value: (value - start[name]).mul_(self.mu)
