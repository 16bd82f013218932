"""The benchmark's task: add 1 to every weight."""

from collections.abc import Sized
from pathlib import Path

import torch
from torch import nn

import fedge
from shapes import sizes


class AddOne(fedge.Task):
    def model(self) -> nn.Module:
        tensors = [torch.randn(size) for size in sizes(self.params["total"])]
        for tensor in tensors:
            tensor[0] = 0
        return nn.ParameterList(tensors)

    def dataset(self, path: Path, split: str) -> Sized | None:
        return [0] if split == "train" else None

    def train(self, model: nn.Module, data: Sized) -> dict[str, float]:
        for parameter in model.parameters():
            parameter.data += 1
        return {}
