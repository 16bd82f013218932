"""Time to 82% on Fashion-MNIST with the coordinator's link at 10 Mbit/s: fedge's "auto" beside Flower's float32.

All get the same data, first weights and training, one thread an agent, and TLS. The clock starts when every agent is
connected and the job is submitted. The differences favour Flower: it is scored on its server, off the link, and its
deprecated clients load torch before the clock starts; fedge's time includes submitting and starting its workers.
Exits 1 when the target is missed or a contender fails.
"""

import argparse
import itertools
import json
import math
import os
import shutil
import sys
import time
import tomllib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tomli_w
import torch
from rich.console import Console
from rich.table import Table
from safetensors.numpy import load_file, save_file

from fedge_admin.virtual.splits import Deal, Split
from harness import BenchError, Case, Lab, isolated
from peers import driver, keys, venvs
from peers.fashion import mlp
from peers.flower import NO_REPORTING
from shaping import HOST, link_mb, slow_link, wait_for_port

HERE = Path(__file__).resolve().parent
EXAMPLES = HERE.parent / "examples"
CONTENDERS = ("fedge", "flower-legacy", "flower")
AGENTS = [f"agent{index}" for index in range(10)]
ACCURACY, LEAD = 0.82, 4
MOST_ROUNDS, MOST_SECONDS = 60, 3600
# Flower's deployment runtime is stopped once its best round points to this many times the other's time.
CLEARLY_SLOWER = 1.5

ADDRESS = f"{HOST}:{driver.PORT}"


@dataclass(frozen=True)
class Result:
    seconds: float
    rounds: int
    accuracy: float
    link_mb: float
    # Why it was stopped short of the accuracy, if it was.
    stopped: str = ""


def write_inputs(lab: Lab, seed: int) -> None:
    """Write the whole dataset, a folder of it for each agent, and the first weights."""
    lab.run("prepare", sys.executable, EXAMPLES / "fashion_mnist/prepare.py", "whole", "--devices", 1)
    whole = {part: dict(np.load(lab.folder / f"whole/pi-1/{part}.npz")) for part in ("train", "test")}
    deal = Deal(Split("dirichlet", len(AGENTS), 0.5), seed, lambda part: whole[part]["labels"])
    for part, arrays in whole.items():
        for name, rows in zip(AGENTS, deal.rows(part, len(arrays["labels"])), strict=True):
            (folder := lab.folder / "data" / name).mkdir(parents=True, exist_ok=True)
            np.savez(folder / f"{part}.npz", **{key: array[rows] for key, array in arrays.items()})
    torch.manual_seed(seed)
    np.savez(lab.folder / "first.npz", **{name: tensor.numpy() for name, tensor in mlp.build().state_dict().items()})


def write_job(lab: Lab, seed: int) -> None:
    job = shutil.copytree(EXAMPLES / "fashion_mlp", lab.folder / "job")
    save_file(dict(np.load(lab.folder / "first.npz")), job / "first.safetensors")
    changes = {
        "name": "bench",
        "rounds": MOST_ROUNDS,
        "seed": seed,
        "agents": {"min": len(AGENTS)},
        "model": {"weights": "first.safetensors"},
        "train": {"batch_size": mlp.BATCH_SIZE, "lr": mlp.LR},
        "evaluate": {"metric": "accuracy", "target": ACCURACY},
    }
    (job / "job.toml").write_text(tomli_w.dumps(tomllib.loads((job / "job.toml").read_text()) | changes))


def run_fedge(lab: Lab, far: list[str], seed: int) -> Result:
    fedge, agent, coordinator = (
        Path(sys.executable).with_name(f"fedge{end}") for end in ("", "-agent", "-coordinator")
    )
    admin = (fedge, "--profile", "coordinator/admin.toml")
    write_job(lab, seed)
    lab.run("init", coordinator, "init", "--state-dir", "coordinator", "--host", HOST)
    lab.spawn("coordinator", coordinator, "run", "--state-dir", "coordinator")
    wait_for_port(lab, 7443)
    token = lab.run("token", *admin, "token", "create", "--uses", len(AGENTS)).split()[-1]
    for index, name in enumerate(AGENTS):
        own = ["--state-dir", name, "--name", name, "--dataset", f"fashion=data/{name}"]
        lab.run("join", *far, agent, "join", token, *own)
        lab.spawn(name, *far, agent, "run", "--state-dir", name, "--metrics", f"127.0.0.1:{9800 + index}")
    lab.wait_for(lambda: lab.log("coordinator").count(" connected") == len(AGENTS), "the agents")
    started, mb_before = time.monotonic(), link_mb()
    lab.run("submit", *admin, "job", "submit", "job")
    endings = ("coordinator: completed", "coordinator: failed")
    lab.wait_for(lambda: any(each in lab.log("coordinator") for each in endings), "the job", MOST_SECONDS)
    seconds, mb = time.monotonic() - started, link_mb() - mb_before
    job = json.loads(lab.run("show", *admin, "job", "show", "bench", "--json"))
    if job["state"] != "completed":
        raise BenchError(f"fedge's job failed: {job['reason']}")
    # Scored again as Flower is, so that the result does not rest on fedge's own word.
    lab.run("export", *admin, "model", "export", "bench", "-o", "model.safetensors")
    weights, test = load_file(lab.folder / "model.safetensors"), mlp.load(lab.folder / "whole/pi-1/test.npz")
    accuracy = mlp.accuracy((weights[name] for name in mlp.build().state_dict()), test)
    if accuracy < ACCURACY:
        raise BenchError(f"fedge's model scores {accuracy:.2%} after {len(job['rounds'])} rounds")
    return Result(seconds, len(job["rounds"]), accuracy, mb)


def prepare_flower(lab: Lab, venv: Path) -> None:
    venvs.activate(lab, venv)
    driver.prepare(lab, Case(params=0, clients=len(AGENTS), rounds=MOST_ROUNDS))
    lab.env.update(NO_REPORTING, FLWR_HOME=str(lab.folder), BENCH_ADDRESS=ADDRESS)
    keys.write_tls(lab.folder, HOST)


def flower_env(lab: Lab, name: str) -> dict[str, str]:
    return {"FLWR_HOME": str(lab.folder / name), "BENCH_DATA": str(lab.folder / "data" / name / "train.npz")}


def flower_rounds(lab: Lab) -> list[dict[str, float]]:
    """When each round ended, and its accuracy, from round 0."""
    return [json.loads(line) for line in Path(lab.env["BENCH_RECORD"]).read_text().split("\n")[:-1]]


def run_flower_legacy(lab: Lab, far: list[str]) -> Result:
    lab.spawn("server", "python", "-m", "peers.fashion.legacy_server")
    wait_for_port(lab, driver.PORT)
    for name in AGENTS:
        lab.spawn(name, *far, "python", "-m", "peers.fashion.legacy_client", env=flower_env(lab, name))
    lab.wait_for(lambda: flower_rounds(lab), "the clients", seconds=300)
    return follow_flower(lab, started=flower_rounds(lab)[0]["end"], rival=None)


def run_flower(lab: Lab, far: list[str], rival: Result | None) -> Result:
    (lab.folder / "config.toml").write_text(
        tomli_w.dumps({"superlink": {"bench": {"address": ADDRESS, "root-certificates": str(lab.folder / "ca.pem")}}})
    )
    tls = ["--ssl-ca-certfile", "ca.pem", "--ssl-certfile", "tls.pem", "--ssl-keyfile", "tls.key"]
    options = ["--enable-supernode-auth", "--disable-runtime-dependency-installation"]
    lab.spawn("link", "flower-superlink", *tls, "--host", HOST, "--port", driver.PORT, *options)
    wait_for_port(lab, driver.PORT)
    for index, name in enumerate(AGENTS):
        keys.write_ssh_pair(lab.folder / f"{name}.key")
        lab.run("register", "flwr", "supernode", "register", f"{name}.pub", "bench")
        link = ["--superlink", ADDRESS, "--root-certificates", "ca.pem"]
        own = ["--auth-supernode-private-key", f"{name}.key", "--port", 9100 + index]
        lab.spawn(name, *far, "flower-supernode", *link, *own, env=flower_env(lab, name))
    lab.wait_for(lambda: all("SuperNode ID" in lab.log(name) for name in AGENTS), "the nodes")
    time.sleep(3)  # Each node's executor process is still starting.
    lab.run("submit", "flwr", "run", shutil.copytree(HERE / "peers/fashion/app", lab.folder / "app"), "bench")
    return follow_flower(lab, time.monotonic(), rival)


def follow_flower(lab: Lab, started: float, rival: Result | None) -> Result:
    """Wait for the accuracy, or until it is clear that the rival, which needs the same rounds, is faster."""
    mb_before = link_mb()

    def outcome() -> Result | None:
        rounds, seconds, mb = flower_rounds(lab), time.monotonic() - started, link_mb() - mb_before
        done, accuracy = max(len(rounds) - 1, 0), rounds[-1]["accuracy"] if rounds else math.nan
        if accuracy >= ACCURACY:
            return Result(rounds[-1]["end"] - started, done, accuracy, mb)
        if done == MOST_ROUNDS:
            raise BenchError(f"Flower's model scores {accuracy:.2%} after {done} rounds")
        if rival and seconds > rival.seconds:
            return Result(seconds, done, accuracy, mb, "it had passed flower-legacy's time")
        # Not after one round, which also carries the app.
        if rival and done >= 2:
            best = min(after["end"] - before["end"] for before, after in itertools.pairwise(rounds))
            if best * rival.rounds > CLEARLY_SLOWER * rival.seconds:
                why = f"at its best, {best:.1f} s a round, {rival.rounds} rounds would take {best * rival.rounds:.0f} s"
                return Result(seconds, done, accuracy, mb, why)
        return None

    lab.wait_for(outcome, f"{ACCURACY:.0%}", MOST_SECONDS)
    return outcome()


def report(results: dict[str, Result]) -> bool:
    """Print the table and the verdict, and return whether the target was missed."""
    table = Table("Contender", box=None)
    for heading in ("Time (s)", "Rounds", "Accuracy", "On the link (MB)"):
        table.add_column(heading, justify="right")
    for name, each in results.items():
        seconds = f"{'over ' if each.stopped else ''}{each.seconds:.1f}"
        table.add_row(name, seconds, str(each.rounds), f"{each.accuracy:.2%}", f"{each.link_mb:.1f}")
    Console().print(table, "")
    for name, each in results.items():
        if each.stopped:
            print(f"{name} was stopped early: {each.stopped}")
    target = f"{ACCURACY:.0%} accuracy, {LEAD}x sooner or more"
    peers = {name: each.seconds for name, each in results.items() if name != "fedge" and not each.stopped}
    if "fedge" not in results or not peers:
        print(f"{target}: not run")
        return False
    fastest = min(peers, key=peers.get)
    lead = peers[fastest] / results["fedge"].seconds
    absent = "".join(f" ({name} was not run)" for name in CONTENDERS if name not in results)
    print(f"{target}: {lead:.2f}x against {fastest}{absent}: {'met' if lead >= LEAD else 'missed'}")
    return lead < LEAD


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=CONTENDERS, help="run just these contenders")
    parser.add_argument("--seed", type=int, default=0, help="for the split and the first weights")
    args = parser.parse_args()
    # The environment of Flower's that has torch.
    venv = venvs.ensure("flower-simulation") if set(args.only) != {"fedge"} else None
    results: dict[str, Result] = {}
    for name in (each for each in CONTENDERS if each in args.only):
        with isolated() as lab, slow_link(lab, 10) as far:
            print(f"{name}: starting, at a load of {os.getloadavg()[0]:.1f} on {os.cpu_count()} cores", file=sys.stderr)
            lab.env["OMP_NUM_THREADS"] = "1"
            write_inputs(lab, args.seed)
            if name == "fedge":
                results[name] = run_fedge(lab, far, args.seed)
            else:
                prepare_flower(lab, venv)
                rival = results.get("flower-legacy")
                results[name] = run_flower(lab, far, rival) if name == "flower" else run_flower_legacy(lab, far)
            print(f"{name}: {results[name].seconds:.1f} s, {results[name].rounds} rounds", file=sys.stderr)
    return int(report(results))


if __name__ == "__main__":
    sys.exit(main())
