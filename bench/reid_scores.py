"""Time and memory of fedge.reid.scores at Market-1501's size: 3,368 queries, 19,732 in the gallery, 512 wide."""

import resource
import time

import numpy as np

from fedge import reid

MOST_SECONDS, MOST_MIB = 3, 500


def main():
    random, columns = np.random.default_rng(0), []
    # Random features are the slowest case: nearly the whole gallery outranks a query's worst match.
    for rows in (3368, 19732):
        features = random.standard_normal((rows, 512), np.float32)
        columns += [features, random.integers(-1, 751, rows), random.integers(1, 7, rows)]
    started, cpu_started = time.perf_counter(), time.process_time()
    reid.scores(*columns)
    seconds, cpu = time.perf_counter() - started, time.process_time() - cpu_started
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    verdict = "met" if seconds < MOST_SECONDS and peak < MOST_MIB else "missed"
    print(f"{seconds:.2f} s ({cpu:.2f} s of CPU), and {peak:.0f} MiB at the process's peak")
    print(f"under {MOST_SECONDS} s and {MOST_MIB} MiB: {verdict}")


if __name__ == "__main__":
    main()
