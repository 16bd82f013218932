"""Time federated rounds in fedge and its peers, one after another, and check fedge against its targets.

Exits 1 when a "must" target is missed or a contender fails.
"""

import argparse
import dataclasses
import json
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.table import Table

from harness import Case
from targets import Figures, Results, Verdict, judge

CONTENDERS = {
    "fedge": ["fedge_rounds.py"],
    "fedge-secure": ["fedge_secure_rounds.py"],
    "flower-secure": ["-m", "peers.flower_secure"],
    "floor": ["-m", "peers.floor"],
    "flower": ["-m", "peers.flower"],
    "flower-legacy": ["-m", "peers.flower_legacy"],
    "flare": ["-m", "peers.flare"],
    "flare-executor": ["-m", "peers.flare_executor"],
}

LARGE, SMALL = 11_700_000, 10_000

# Fast contenders get more rounds, for a stable median in about the same time.
CASES = {
    "large": {
        "fedge": Case(LARGE, clients=4, rounds=10),
        "floor": Case(LARGE, clients=4, rounds=10),
        "flower": Case(LARGE, clients=4, rounds=3),
        "flower-legacy": Case(LARGE, clients=4, rounds=6),
        "flare": Case(LARGE, clients=4, rounds=6),
        "flare-executor": Case(LARGE, clients=4, rounds=8),
    },
    "small": {
        "fedge": Case(SMALL, clients=4, rounds=300),
        "floor": Case(SMALL, clients=4, rounds=1000),
        "flower": Case(SMALL, clients=4, rounds=3),
        "flower-legacy": Case(SMALL, clients=4, rounds=300),
        "flare": Case(SMALL, clients=4, rounds=10),
        "flare-executor": Case(SMALL, clients=4, rounds=20),
    },
    "large-8": {"fedge": Case(LARGE, clients=8, rounds=4)},
    "large-16": {"fedge": Case(LARGE, clients=16, rounds=4)},
}


def measure(contender: str, case: Case) -> Figures:
    """Return the contender's result line, or nothing if it failed; it has then said why on stderr."""
    print(f"{contender}: {case.params:,} parameters, {case.clients} agents, {case.rounds} rounds", file=sys.stderr)
    options = [f"--{name}={value}" for name, value in dataclasses.asdict(case).items()]
    command = [sys.executable, *CONTENDERS[contender], *options]
    with subprocess.Popen(command, cwd=Path(__file__).parent, stdout=subprocess.PIPE, text=True) as process:
        try:
            output, _ = process.communicate()
        except KeyboardInterrupt:
            process.wait()  # It got the interrupt too, and is ending its own processes.
            sys.exit(130)
    return json.loads(output.splitlines()[-1]) if process.returncode == 0 else {}


def figures_table(results: Results) -> Table:
    table = Table("Case", "Contender", box=None)
    for heading in ("Round (ms)", "Server peak (MiB)", "Idle client (MiB)"):
        table.add_column(heading, justify="right")
    for case, contenders in results.items():
        for contender, figures in contenders.items():
            if not figures:
                table.add_row(case, contender, "failed")
                continue
            memory = (figures[key] for key in ("server_peak_rss_mb", "idle_client_rss_mb"))
            cells = ("-" if mb is None else f"{mb:.0f}" for mb in memory)
            table.add_row(case, contender, f"{1000 * figures['round_s']:,.1f}", *cells)
    return table


def targets_table(verdicts: list[Verdict]) -> Table:
    table = Table("", "Target", "Measured", "", box=None)
    for verdict in verdicts:
        measured = "-" if verdict.measured is None else f"{verdict.measured:g} {verdict.unit}"
        table.add_row(verdict.level, verdict.target, measured, verdict.outcome)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run just these contenders")
    parser.add_argument("--case", nargs="+", choices=CASES, default=CASES, help="run just these cases")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    args = parser.parse_args()

    results = {
        name: {contender: measure(contender, case) for contender, case in CASES[name].items() if contender in args.only}
        for name in args.case
    }
    verdicts = judge(results)
    if args.json:
        print(json.dumps({"results": results, "targets": [dataclasses.asdict(verdict) for verdict in verdicts]}))
    else:
        Console().print(figures_table(results), "", targets_table(verdicts))
    failed = any(not figures for contenders in results.values() for figures in contenders.values())
    missed = any(verdict.level == "must" and verdict.outcome == "missed" for verdict in verdicts)
    return int(failed or missed)


if __name__ == "__main__":
    sys.exit(main())
