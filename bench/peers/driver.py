"""The outside of `peers.app`: hands a peer the case, then follows and verifies its rounds."""

import json
import math
from pathlib import Path

from harness import BenchError, Case, Lab

PORT = 8002  # Always free, as each run has its own network.
ADDRESS = f"127.0.0.1:{PORT}"

_RECORD = "rounds.jsonl"


def prepare(lab: Lab, case: Case) -> None:
    (lab.folder / _RECORD).touch()
    lab.env.update(
        BENCH_PARAMS=str(case.params),
        BENCH_CLIENTS=str(case.clients),
        BENCH_ROUNDS=str(case.rounds),
        BENCH_ADDRESS=ADDRESS,
        BENCH_RECORD=str(lab.folder / _RECORD),
        HOME=str(lab.folder),
        TMPDIR=str(lab.folder),
        PYTHONPATH=str(Path(__file__).resolve().parents[1]),
    )


def follow_rounds(lab: Lab, case: Case) -> list[float]:
    """Wait for the last round, check that each one added 1 to every tensor, and return when each ended."""
    record = lab.folder / _RECORD
    lab.wait_for(lambda: record.read_bytes().count(b"\n") >= case.rounds, f"{case.rounds} rounds", seconds=300)
    rounds = [json.loads(line) for line in record.read_text().splitlines()]
    for number, seen in enumerate(rounds, start=1):
        if not all(math.isclose(seen[bound], number, abs_tol=0.01) for bound in ("low", "high")):
            raise BenchError(f"after round {number} the weights had gone up by {seen['low']} to {seen['high']}")
    return [seen["end"] for seen in rounds]
