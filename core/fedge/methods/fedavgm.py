"""FedAvgM (Hsu et al., 2019): momentum on the coordinator."""

from pydantic import Field

from fedge.methods.server_optimizer import ServerOptimizer
from fedge.tensors.layout import Array


class FedAvgM(ServerOptimizer):
    inherited = ("velocity",)
    momentum: float = Field(0.9, ge=0, lt=1)

    def step(self, change: Array, moments: dict[str, Array]) -> Array:
        moments["velocity"] = self.momentum * moments["velocity"] + change
        return moments["velocity"]
