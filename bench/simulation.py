"""Time fedge's simulator, Flower's simulation engine and Apple's pfl on the same work, one after another.

Exits 1 when a "must" target is missed or a contender fails.
"""

import argparse
import dataclasses
import json
import math
import os
import sys
import time
from pathlib import Path

from rich.console import Console
from rich.table import Table

from harness import BenchError, Lab, isolated
from peers import venvs
from peers.flower import NO_REPORTING
from rounds import targets_table
from targets import Figures, Results, Verdict, at_least

CORES = len(os.sched_getaffinity(0))
PFL = ["-m", "peers.simulations.apple_pfl"]
TORCHRUN = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={CORES}"]
# Each one's environment and arguments to Python.
CONTENDERS = {
    "fedge": (None, ["-m", "simulation_fedge"]),
    "flower": ("flower-simulation", ["-m", "peers.simulations.flower"]),
    "pfl": ("pfl", PFL),
    "pfl-torchrun": ("pfl", [*TORCHRUN, *PFL]),
}
# Agents, agents a round, rounds, and the accuracy that shows that the work was done.
CASES = {"100": (100, 10, 12, 0.7), "1000": (1000, 100, 6, 0.25)}
TARGETS = [("must", "flower", 2), ("must", "pfl", 1), ("must", "pfl-torchrun", 1), ("aim", "pfl", 2)]


def measure(lab: Lab, contender: str, python: Path, case: str) -> Figures:
    *work, least_accuracy = CASES[case]
    print(f"{contender}: {work[0]} agents, {work[1]} a round, {work[2]} rounds", file=sys.stderr)
    own = Lab(lab.folder / f"{contender}-{case}")
    own.folder.mkdir()
    own.env.update(NO_REPORTING, RAY_USAGE_STATS_ENABLED="0", GLOO_SOCKET_IFNAME="lo", FLWR_HOME=str(own.folder))
    search = [str(Path(__file__).resolve().parent), *filter(None, [os.environ.get("PYTHONPATH")])]
    own.env.update(BENCH_CASE=json.dumps(work), PYTHONPATH=os.pathsep.join(search))
    # As in fedge's workers. Threads that spin for longer make a round 20 times slower when anything else is running.
    own.env.update(GOMP_SPINCOUNT="2000")
    started = time.monotonic()
    own.run(contender, python, *CONTENDERS[contender][1], seconds=240)
    if not (own.folder / "result.json").exists():
        raise BenchError(f"{contender} ended without a result\n{own.log(contender)[-1500:]}")
    figures = json.loads((own.folder / "result.json").read_text())
    if figures["accuracy"] < least_accuracy:
        raise BenchError(f"{contender} reached only {figures['accuracy']:.1%}, so it did not do the work")
    print(f"  {figures}", file=sys.stderr)
    return {**figures, "total_s": round(time.monotonic() - started, 1)}


def judge(results: Results) -> list[Verdict]:
    def lead(case: str, peer: str) -> float:
        ours, theirs = (results[case].get(name, {}).get("round_s", math.nan) for name in ("fedge", peer))
        return theirs / ours

    return [
        at_least(level, f"{case} agents, against {peer}", lead(case, peer), bound, "x")
        for case in results
        for level, peer, bound in TARGETS
    ]


def figures_table(results: Results) -> Table:
    table = Table("Agents", "Contender", "Round (ms)", "Whole run (s)", "Accuracy", box=None)
    for case, contenders in results.items():
        for name, figures in contenders.items():
            cells = f"{1000 * figures['round_s']:,.0f}", f"{figures['total_s']:.1f}", f"{figures['accuracy']:.1%}"
            table.add_row(case, name, *cells)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run just these contenders")
    parser.add_argument("--case", nargs="+", choices=CASES, default=CASES, help="run just these numbers of agents")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    args = parser.parse_args()

    peers = {name: CONTENDERS[name][0] for name in args.only}
    pythons = {
        name: venvs.ensure(peer) / "bin/python" if peer else Path(sys.executable) for name, peer in peers.items()
    }
    with isolated() as lab:
        results = {case: {name: measure(lab, name, pythons[name], case) for name in args.only} for case in args.case}
    verdicts = judge(results)
    if args.json:
        print(json.dumps({"results": results, "targets": [dataclasses.asdict(verdict) for verdict in verdicts]}))
    else:
        Console().print(figures_table(results), "", targets_table(verdicts))
    return int(any(verdict.level == "must" and verdict.outcome == "missed" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
