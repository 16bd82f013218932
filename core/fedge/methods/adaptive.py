"""FedAdagrad, FedAdam and FedYogi: Algorithm 2 of Reddi et al. (2021), which has no bias correction."""

import numpy as np
from pydantic import Field

from fedge.methods.server_optimizer import ServerOptimizer
from fedge.tensors.layout import Array


class FedAdagrad(ServerOptimizer):
    inherited = ("first_moment", "second_moment")
    server_lr: float = Field(0.03, gt=0)
    beta1: float = Field(0, ge=0, lt=1)
    tau: float = Field(1e-3, ge=1e-12, le=1e6)

    def step(self, change: Array, moments: dict[str, Array]) -> Array:
        first = self.beta1 * moments["first_moment"] + (1 - self.beta1) * change
        # It starts at tau squared. Should it decay to zero, it starts there again.
        before = np.where(moments["second_moment"] == 0, self.tau**2, moments["second_moment"])
        second = self.second_moment(before, change * change)
        moments.update(first_moment=first, second_moment=second)
        return np.asarray(first / (np.sqrt(second) + self.tau))

    def second_moment(self, before: Array, squared: Array) -> Array:
        return np.asarray(before + squared)


class FedAdam(FedAdagrad):
    server_lr: float = Field(0.01, gt=0)
    beta1: float = Field(0.9, ge=0, lt=1)
    beta2: float = Field(0.99, gt=0, lt=1)

    def second_moment(self, before: Array, squared: Array) -> Array:
        return self.beta2 * before + (1 - self.beta2) * squared


class FedYogi(FedAdam):
    def second_moment(self, before: Array, squared: Array) -> Array:
        return np.asarray(before - (1 - self.beta2) * squared * np.sign(before - squared))
