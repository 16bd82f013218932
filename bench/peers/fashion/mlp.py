"""The model and the training of examples/fashion_mlp, in plain torch."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn

Weights = list[np.ndarray]
Data = tuple[Tensor, Tensor]

BATCH_SIZE, LR = 64, 0.05


def build(weights: Iterable[np.ndarray] = ()) -> nn.Module:
    model = nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))
    for tensor, values in zip(model.state_dict().values(), weights, strict=False):
        tensor.numpy()[...] = values
    return model


def load(path: Path) -> Data:
    arrays = np.load(path)
    return torch.tensor(arrays["images"]).flatten(1) / 255, torch.tensor(arrays["labels"]).long()


def train(weights: Weights, data: Data, round_number: int) -> Weights:
    """One epoch. Its order depends on the round alone, so that both runtimes need the same rounds."""
    (images, labels), model = data, build(weights)
    optimizer = torch.optim.SGD(model.parameters(), lr=LR, fused=True)
    for rows in torch.randperm(len(labels), generator=torch.Generator().manual_seed(round_number)).split(BATCH_SIZE):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(images.index_select(0, rows)), labels[rows]).backward()
        optimizer.step()
    return [tensor.numpy() for tensor in model.state_dict().values()]


@torch.no_grad()
def accuracy(weights: Iterable[np.ndarray], data: Data) -> float:
    images, labels = data
    return int((build(weights)(images).argmax(1) == labels).sum()) / len(labels)
