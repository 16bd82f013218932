"""The tasks of width.py's jobs. `size` is what grows."""

import torch
from torch import nn
from torch.utils.data import TensorDataset

import fedge
from fedge.methods.fedreid import COSINE_DISTANCE

INPUTS = 187


class Mlp(fedge.Task):
    """About `size` parameters, and so little data that a round's time is the framework's."""

    def model(self):
        width = self.params["size"] // (INPUTS + 13)
        return nn.Sequential(nn.Linear(INPUTS, width), nn.BatchNorm1d(width), nn.ReLU(), nn.Linear(width, 10))

    def dataset(self, path, split):
        return TensorDataset(torch.randn(20, INPUTS), torch.arange(20) % 10)

    def train(self, model, data):
        # What fedreid weighs by.
        return super().train(model, data) | {COSINE_DISTANCE: 0.1}


class Tiny(fedge.Task):
    """`size` tensors of 17 values."""

    def model(self):
        return nn.ParameterList(torch.randn(17) for _ in range(self.params["size"]))

    def dataset(self, path, split):
        return [0] if split == "train" else None

    def train(self, model, data):
        torch._foreach_mul_([parameter.detach() for parameter in model.parameters()], 0.999)


class Huge(Tiny):
    """One tensor of `size` values."""

    def model(self):
        return nn.ParameterList([torch.randn(self.params["size"])])
