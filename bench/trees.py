"""Boosted trees beside XGBoost's federated plugin: 300,000 x 28 numbers on 3 sites, depth 6, mutual TLS.

Both clocks start with the rows read, and include agreeing on bins. fedge's also includes a durable commit for each
round. Bytes are counted on the network device. Exits 1 when a "must" is missed or a contender fails.
"""

import argparse
import contextlib
import json
import os
import sys
import time
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import duckdb
import numpy as np
import psutil
import tomli_w
import xgboost
from rich.console import Console
from rich.table import Table

from fedge.trees.bins import Bins
from harness import BenchError, Lab, isolated
from peers import keys, venvs
from rounds import targets_table
from shaping import HOST, link_mb, slow_link, wait_for_port
from targets import Verdict, at_least, at_most

HERE = Path(__file__).resolve().parent
ROWS, COLUMNS, SITES, ROUNDS, MBIT = 300_000, 28, 3, 50, 100
PLUGIN_PORT = 9091
# Of the run with ten times the rows, which is set against as many rounds of the usual one.
LARGE_ROUNDS = 10
# On loopback the two differ by less than runs do, so they take turns, and each one's median run counts.
TURNS = 5
CASES = ("loopback", "link", "large")


@dataclass(frozen=True)
class Result:
    rows: int
    rounds: int
    seconds: float
    mb: float
    # On rows that no site has.
    accuracy: float
    # fedge's alone: each round's time, the time from submitting to the end, and a site's worker in the last rounds.
    round_seconds: tuple[float, ...] = ()
    whole_seconds: float | None = None
    worker_mb: float | None = None


def make_rows(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    """Every column matters a little and some interact, so that trees fill their depth."""
    random = np.random.default_rng(seed)
    inputs = random.standard_normal((count, COLUMNS), np.float32)
    signal = inputs @ np.linspace(0.6, 0.1, COLUMNS) + inputs[:, 0] * inputs[:, 1] + np.sin(2 * inputs[:, 2])
    return inputs, (signal + random.logistic(size=count) > 0).astype(np.int32)


def accuracy(model: Path) -> float:
    inputs, labels = make_rows(20_000, SITES)
    booster = xgboost.Booster(model_file=model)
    return float(((booster.inplace_predict(inputs, validate_features=False) > 0.5) == labels).mean())


def run_fedge(lab: Lab, far: list[str], rows: int, rounds: int) -> Result:
    fedge, agent, coordinator = (
        Path(sys.executable).with_name(f"fedge{end}") for end in ("", "-agent", "-coordinator")
    )
    admin, device = (fedge, "--profile", "coordinator/admin.toml"), "slow" if far else "lo"
    lab.run("init", coordinator, "init", "--state-dir", "coordinator", "--host", HOST if far else "127.0.0.1")
    lab.spawn("coordinator", coordinator, "run", "--state-dir", "coordinator")
    wait_for_port(lab, 7443)
    token, agents = lab.run("token", *admin, "token", "create", "--uses", SITES).split()[-1], []
    for site in range(SITES):
        name, (inputs, labels) = f"site{site}", make_rows(rows // SITES, site)
        table = {f"x{column}": inputs[:, column].copy() for column in range(COLUMNS)} | {"y": labels}
        duckdb.register("site", table).table("site").write_parquet(str(lab.folder / f"{name}.parquet"))
        own = ["--state-dir", name, "--name", name, "--dataset", f"rows={name}.parquet"]
        lab.run("join", *far, agent, "join", token, *own)
        agents.append(lab.spawn(name, *far, agent, "run", "--state-dir", name, "--metrics", f"127.0.0.1:{9800 + site}"))
    method = {"name": "trees", "objective": "binary:logistic", "max_depth": 6, "eta": 0.1}
    job = {"name": "bench", "task": "table", "dataset": "rows", "rounds": rounds, "agents": {"min": SITES}}
    (lab.folder / "job").mkdir()
    (lab.folder / "job/job.toml").write_text(tomli_w.dumps(job | {"params": {"label": "y"}, "method": method}))
    lab.wait_for(lambda: lab.log("coordinator").count(" connected") == SITES, "the agents")
    started, mb_before, resident = time.monotonic(), link_mb(device), []
    lab.run("submit", *admin, "job", "submit", "job")
    lab.wait_for(lambda: "first weights committed" in lab.log("coordinator"), "the rows to be read")
    (worker,) = psutil.Process(agents[0]).children()

    def has_ended() -> bool:
        with contextlib.suppress(psutil.Error):
            resident.extend(filter(None, [worker.memory_info().rss]))
        return any(f"coordinator: {state}" in lab.log("coordinator") for state in ("completed", "failed"))

    lab.wait_for(has_ended, "the job", 600)
    whole, mb = time.monotonic() - started, link_mb(device) - mb_before
    shown = json.loads(lab.run("show", *admin, "job", "show", "bench", "--json"))
    if shown["state"] != "completed":
        raise BenchError(f"fedge's job failed: {shown['reason']}")
    lab.run("export", *admin, "model", "export", "bench", "-o", "model.json")
    seconds, score = tuple(each["seconds"] for each in shown["rounds"]), accuracy(lab.folder / "model.json")
    return Result(rows, rounds, sum(seconds), mb, score, seconds, whole, max(resident[-5:]) / 1e6)


def run_plugin(lab: Lab, far: list[str], venv: Path, rounds: int) -> Result:
    host, device = (HOST, "slow") if far else ("127.0.0.1", "lo")
    plugin = (venv / "bin/python", "-P", HERE / "peers/xgboost_plugin.py")
    keys.write_tls(lab.folder, host)
    lab.spawn("server", *plugin, "server", SITES)
    wait_for_port(lab, PLUGIN_PORT)
    mb_before, names = link_mb(device), [f"site{site}" for site in range(SITES)]
    for site, name in enumerate(names):
        inputs, labels = make_rows(ROWS // SITES, site)
        np.savez(lab.folder / f"{name}.npz", inputs=inputs, labels=labels)
        lab.spawn(name, *far, *plugin, "site", SITES, site, host, rounds)
    lab.wait_for(lambda: all('"seconds"' in lab.log(name) for name in names), "the plugin", 600)
    seconds = max(json.loads(lab.log(name).splitlines()[-1])["seconds"] for name in names)
    return Result(ROWS, rounds, seconds, link_mb(device) - mb_before, accuracy(lab.folder / "plugin0.json"))


def bytes_for_each_binned_cell() -> float:
    inputs, _ = make_rows(ROWS // SITES, 0)
    edges = np.quantile(inputs, np.arange(1, 256) / 256, axis=0).astype(np.float32)
    return Bins(list(edges.T)).encode(inputs).nbytes / inputs.size


def judge(results: dict[tuple[str, str], Result]) -> list[Verdict]:
    def lead(case: str, figure: str) -> float:
        theirs, ours = results.get((case, "plugin")), results.get((case, "fedge"))
        return getattr(theirs, figure) / getattr(ours, figure) if theirs and ours else np.nan

    usual, large = results.get(("loopback", "fedge")), results.get(("large", "fedge"))
    growth = large.seconds / sum(usual.round_seconds[:LARGE_ROUNDS]) if usual and large else np.nan
    return [
        at_least("must", "fewer bytes than the plugin", lead("loopback", "mb"), 5, "x"),
        at_least("must", "speed on loopback", lead("loopback", "seconds"), 1, "x"),
        at_least("aim", "speed on loopback", lead("loopback", "seconds"), 2, "x"),
        at_least("must", f"speed at {MBIT} Mbit/s", lead("link", "seconds"), 3, "x"),
        at_most("must", "time for ten times the rows", growth, 10, "x"),
        at_most("must", "a binned cell", bytes_for_each_binned_cell(), 1.1, " bytes"),
    ]


def figures_table(results: dict[tuple[str, str], Result]) -> Table:
    table = Table("Case", "Who", box=None)
    for heading in ("Rows", "Rounds", "Time (s)", "MB", "Accuracy", "From submit (s)", "Worker (MB)"):
        table.add_column(heading, justify="right")
    for names, each in results.items():
        own = ("-", "-") if each.worker_mb is None else (f"{each.whole_seconds:.1f}", f"{each.worker_mb:.0f}")
        shared = (f"{each.rows:,}", str(each.rounds), f"{each.seconds:.2f}", f"{each.mb:.0f}", f"{each.accuracy:.2%}")
        table.add_row(*names, *shared, *own)
    return table


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--link-rounds", type=int, default=20, help="rounds on the shaped link, for both")
    args = parser.parse_args()
    venv, results = venvs.ensure("xgboost"), {}
    for case in args.cases:
        rounds = {"loopback": ROUNDS, "link": args.link_rounds, "large": LARGE_ROUNDS}[case]
        runs = defaultdict(list)
        for name in ("fedge",) if case == "large" else ("fedge", "plugin") * (TURNS if case == "loopback" else 1):
            with isolated() as lab, slow_link(lab, MBIT) if case == "link" else contextlib.nullcontext([]) as far:
                print(f"{case}, {name}: at a load of {os.getloadavg()[0]:.1f}", file=sys.stderr)
                lab.env["OMP_NUM_THREADS"] = "1"
                if name == "fedge":
                    runs[name].append(run_fedge(lab, far, ROWS * (10 if case == "large" else 1), rounds))
                else:
                    runs[name].append(run_plugin(lab, far, venv, rounds))
        for name, own in runs.items():
            print(f"{case}, {name}: {', '.join(f'{each.seconds:.2f}' for each in own)} s", file=sys.stderr)
            results[case, name] = sorted(own, key=lambda each: each.seconds)[len(own) // 2]
    verdicts = judge(results)
    Console(width=120).print(figures_table(results), "", targets_table(verdicts))
    return int(any(verdict.level == "must" and verdict.outcome == "missed" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
