"""Scores each round on Flower's server, off the link."""

import json
import os
import time
from pathlib import Path

import numpy as np

from peers.fashion import mlp

_FOLDER = Path(os.environ["BENCH_RECORD"]).parent
_TEST = mlp.load(_FOLDER / "whole/pi-1/test.npz")


def first_weights() -> mlp.Weights:
    return list(np.load(_FOLDER / "first.npz").values())


def record_round(weights: mlp.Weights) -> None:
    """The clock is read first: a round has its accuracy before anyone measures it."""
    line = json.dumps({"end": time.monotonic(), "accuracy": mlp.accuracy(weights, _TEST)})
    with Path(os.environ["BENCH_RECORD"]).open("a") as record:
        record.write(line + "\n")
