"""Accuracy against epsilon: examples/fashion_private on 1,000 simulated agents."""

import argparse
import tempfile
from pathlib import Path

from fashion_jobs import prepare, simulated_rounds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("epsilons", nargs="*", type=float, default=[0, 8, 4, 2, 1], help="0 for no privacy")
    epsilons = parser.parse_args().epsilons
    with tempfile.TemporaryDirectory() as name:
        data = prepare(Path(name))
        for epsilon in epsilons:
            privacy = {"epsilon": epsilon, "delta": 1e-4, "clip": 0.5} if epsilon else {}
            last = simulated_rounds("fashion_private", {"privacy": privacy}, data, agents=1000)[-1]
            terms = "epsilon {epsilon:.2f}, noise {noise:.2f}".format(**last["privacy"]) if epsilon else "no privacy"
            print(f"{terms}: {last['metrics']['accuracy']:.1%}", flush=True)


if __name__ == "__main__":
    main()
