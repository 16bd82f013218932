"""The work that every simulator is timed on: a 784-200-200-10 MLP on Fashion-MNIST, one epoch a round at batch 10."""

import functools
import gzip
import json
import os
import statistics
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path

import numpy as np
import torch
from torch import nn

SOURCE = Path("/usr/share/datasets/fashion-mnist")
BATCH, LR = 10, 0.05


def case() -> tuple[int, int, int]:
    """Agents, agents a round, and rounds."""
    return tuple(json.loads(os.environ["BENCH_CASE"]))


def mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10))


@functools.cache
def fashion(split: str) -> tuple[torch.Tensor, torch.Tensor]:
    prefix = {"train": "train", "test": "t10k"}[split]
    images = bytearray(gzip.decompress((SOURCE / f"{prefix}-images-idx3-ubyte.gz").read_bytes()))
    labels = bytearray(gzip.decompress((SOURCE / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()))
    pixels = torch.from_numpy(np.frombuffer(images, np.uint8, offset=16)).reshape(-1, 784)
    return pixels / 255, torch.from_numpy(np.frombuffer(labels, np.uint8, offset=8)).long()


def shuffled_share(agent: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For the peers, which leave the split to their user."""
    images, labels = fashion("train")
    each = len(labels) // case()[0]
    rows = agent * each + torch.randperm(each)
    return images[rows], labels[rows]


def report(round_ends: Sequence[float], model: nn.Module) -> None:
    images, labels = fashion("test")
    with torch.no_grad():
        accuracy = (model(images).argmax(1) == labels).float().mean().item()
    seconds = statistics.median(end - start for start, end in pairwise(round_ends))
    Path("result.json").write_text(json.dumps({"round_s": round(seconds, 5), "accuracy": round(accuracy, 4)}))
