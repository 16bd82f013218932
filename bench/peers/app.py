"""What a peer's own processes import: the case, the first weights and the record of finished rounds."""

import json
import os
import time
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from shapes import sizes

PARAMS = int(os.environ["BENCH_PARAMS"])
CLIENTS = int(os.environ["BENCH_CLIENTS"])
ROUNDS = int(os.environ["BENCH_ROUNDS"])
ADDRESS = os.environ["BENCH_ADDRESS"]


def initial_weights() -> dict[str, np.ndarray]:
    """Random tensors that each end in 0, so that their last values count the rounds."""
    random = np.random.default_rng(0)
    weights = {f"t{index}": random.standard_normal(size, np.float32) for index, size in enumerate(sizes(PARAMS))}
    for tensor in weights.values():
        tensor[-1] = 0
    return weights


def last_value(serialised: bytes) -> float:
    """Read the end of a serialised float32 tensor, without charging the peer for a copy."""
    return float(np.frombuffer(serialised[-4:], np.float32)[0])


def record_round(last_values: Iterable[float]) -> None:
    values = [float(value) for value in last_values]
    with Path(os.environ["BENCH_RECORD"]).open("a") as record:
        record.write(json.dumps({"end": time.monotonic(), "low": min(values), "high": max(values)}) + "\n")
