"""Bytes and accuracy with `compression = "auto"` beside exact rounds, on Fashion-MNIST, and the codec's speed."""

import argparse
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np

from fashion_jobs import prepare, simulated_rounds
from fedge.blob import Blob
from fedge.tensors import patch
from fedge.tensors.layout import Layout, TensorSpec
from shapes import sizes

# The example that each starts from, its agents, and what it changes in job.toml.
CASES: dict[str, tuple[str, int, dict[str, Any]]] = {
    "mlp": ("fashion_mlp", 10, {}),
    "adam": ("fashion_mlp", 10, {"train": {"optimizer": "adam", "batch_size": 64}}),
    "sampled": ("fashion_mlp", 100, {"rounds": 200, "agents": {"per_round": 10}, "evaluate": {"every": 0}}),
    "fedadam": ("fashion_mlp", 10, {"method": {"name": "fedadam"}}),
    "median": ("fashion_mlp", 10, {"method": {"name": "median"}}),
    "batchnorm-cnn": ("fashion_mnist", 10, {"rounds": 20}),
    "niid-bench": ("niid_bench", 10, {"evaluate": {"every": 0}}),
}


def run(case: str, compression: str, seed: int, data: Path, options: dict[str, Any]) -> tuple[float, int]:
    """The last round's accuracy, and every payload's bytes."""
    example, agents, changes = CASES[case]
    changes = changes | {"seed": seed, "transfer": {"compression": compression}}
    rounds = simulated_rounds(example, changes, data, agents=agents, split="dirichlet:0.5", **options)
    return rounds[-1]["metrics"]["accuracy"], sum(each["bytes_up"] + each["bytes_down"] for each in rounds)


def codec_speeds() -> dict[str, float]:
    """MB of float32 a second, on one core, for a model of ResNet-18's shape."""
    layout = Layout(TensorSpec(f"t{index}", "F32", (size,)) for index, size in enumerate(sizes(11_700_000)))
    values = np.random.default_rng(0).normal(size=(2, 11_700_000)).astype(np.float32)
    before, after = (Blob.of(layout.header + row.tobytes()) for row in values)
    residual = Blob.of(bytes(patch.residual_bytes(layout)))

    def speed(work: Callable[[], object]) -> float:
        started = time.process_time()
        work()
        return layout.size / 1e6 / (time.process_time() - started)

    def both_ways(name: str, quantise: patch.Quantiser) -> dict[str, float]:
        records: list[bytes] = []
        encoding = speed(
            lambda: records.extend(e.record for e in patch.encode(layout, before, after, quantise, residual))
        )
        packed = Blob.of(b"".join(records))
        return {
            f"{name}, encode": encoding,
            f"{name}, decode": speed(lambda: sum(map(len, patch.apply(layout, before, packed)))),
        }

    quantisers = {
        "auto": patch.nearest(3),
        "auto at its finest": patch.nearest(1 / 16),
        "fedpaq": patch.stochastic(8, np.random.default_rng(0)),
        "float16": patch.half_precision,
    }
    return {key: value for name, quantise in quantisers.items() for key, value in both_ways(name, quantise).items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["speed", "mlp"], help=f"speed, {', '.join(CASES)}")
    parser.add_argument("--seeds", type=int, default=1)
    parser.add_argument("--at-once", type=int, default=1, help="simulations side by side")
    parser.add_argument("--workers", type=int, help="of each simulation")
    options, is_met = parser.parse_args(), []
    for name, value in codec_speeds().items() if "speed" in options.cases else ():
        is_met.append(value >= 200)
        print(f"{name:28}{value:6.0f} MB/s   200 or more: {'met' if is_met[-1] else 'missed'}")
    with tempfile.TemporaryDirectory() as name, ThreadPoolExecutor(options.at_once) as threads:
        data = prepare(Path(name))
        pool, cases = {"workers": options.workers, "device": "cpu"}, [case for case in options.cases if case != "speed"]
        runs = {
            (case, kind): [threads.submit(run, case, kind, seed, data, pool) for seed in range(options.seeds)]
            for case in cases
            for kind in ("none", "auto")
        }
        for case in cases:
            exact, auto = ([each.result() for each in runs[case, kind]] for kind in ("none", "auto"))
            (exact_score, exact_bytes), (score, moved) = (
                map(statistics.mean, zip(*r, strict=True)) for r in (exact, auto)
            )
            is_met.append(score >= exact_score - 0.005 and (case != "mlp" or exact_bytes >= 20 * moved))
            each_seed = " ".join(f"{100 * (b - a):+.2f}" for (a, _), (b, _) in zip(exact, auto, strict=True))
            scores = f"exact {exact_score:.2%}, auto {score:.2%} ({each_seed}), {exact_bytes / moved:.1f}x fewer bytes"
            print(f"{case:16}{scores}: {'met' if is_met[-1] else 'missed'}", flush=True)
    sys.exit(not all(is_met))


if __name__ == "__main__":
    main()
