"""`make chaos`: a seeded run of faults against real processes, after which the weights must be exactly right.

The seed fixes the faults and their order; where in a round each one lands is up to the machine.
"""

import argparse
import os
import random
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import psutil

from support.disks import fill, small_disk
from support.fleet import Fleet
from support.relay import Relay

SITES = {"a": {"samples": 1, "step": 1}, "b": {"samples": 3, "step": 10}, "c": {"samples": 4, "step": 100}}
DAEMONS = ["coordinator", *SITES]
SIZE, MODULUS = 200_000, 8191
# Every weight depends on every round before it, and on a private count of the device's accepted rounds. So a
# round lost, an update counted twice, or private state that ran ahead would change the result for good.
TASK = f"""
class Job(Adder):
    def model(self):
        model = nn.Module()
        model.weight, model.rounds = nn.Parameter(torch.arange({SIZE}.0)), nn.Parameter(torch.zeros(()))
        return model

    def train(self, model, data):
        time.sleep(0.05)
        model.rounds.data += 1
        model.weight.data = (model.weight.floor() * 3 + model.rounds * self.site()["step"]) % {MODULUS}
        return {{}}
"""


def expected_weights(rounds):
    weights = np.arange(SIZE, dtype=np.float64)
    for number in range(1, rounds + 1):
        updates = [site["samples"] * ((weights // 1 * 3 + number * site["step"]) % MODULUS) for site in SITES.values()]
        weights = sum(updates) / 8
    return weights.astype(np.float32)


class Chaos:
    def __init__(self, fleet, relays, job, seed):
        self.fleet, self.relays, self.job, self.random = fleet, relays, job, random.Random(seed)

    def let_a_round_pass(self):
        before = self.fleet.show(self.job)["round"]
        self.fleet.until(self.job, lambda view: view["round"] > before, seconds=180)

    def kill_coordinator(self):
        self.fleet.restart("coordinator")

    def kill_agent(self):
        self.fleet.restart(self.random.choice(list(SITES)))

    def kill_worker(self):
        name = self.random.choice(list(SITES))
        # Three dead workers in one round fail a job, by design.
        self.let_a_round_pass()
        for worker in self.fleet.workers(name):
            with suppress(psutil.Error):
                worker.kill()

    def cut_power(self):
        """A device dies, and the end of each file that it did not sync is lost."""
        name = self.random.choice(list(SITES))
        self.fleet.kill(name)
        for path in filter(Path.is_file, (self.fleet.folder / name / "work").rglob("*")):
            os.truncate(path, path.stat().st_size // 2)
        self.fleet.start(name)

    def cut_link(self):
        self.random.choice(self.relays).cut()

    def cut_link_in_mid_transfer(self):
        relay, direction = self.random.choice(self.relays), self.random.choice(["up", "down"])
        relay.limit = {direction: relay.moved[direction] + self.random.randrange(4 * SIZE)}

    def black_hole(self):
        relay = self.random.choice(self.relays)
        relay.black_hole()
        # Mostly the far end comes back with a reset. Sometimes only the keepalive can find out.
        if self.random.random() < 0.8:
            time.sleep(self.random.uniform(0, 2))
            relay.cut()

    def fill_disk(self):
        ballast = self.fleet.folder / self.random.choice(DAEMONS) / "ballast"
        fill(ballast)
        time.sleep(self.random.uniform(0.2, 1.5))
        ballast.unlink()

    def run(self, faults):
        weights = {
            self.kill_coordinator: 4,
            self.kill_agent: 2,
            self.kill_worker: 2,
            self.cut_power: 1,
            self.cut_link: 2,
            self.cut_link_in_mid_transfer: 3,
            self.black_hole: 1,
            self.fill_disk: 2,
        }
        done = Counter()
        for number, fault in enumerate(self.random.choices(list(weights), list(weights.values()), k=faults), start=1):
            # Faults often overlap, but the job must also be seen to move between them.
            if self.random.random() < 0.3:
                self.let_a_round_pass()
            time.sleep(self.random.uniform(0, 0.3))
            print(f"{number}: {fault.__name__}", flush=True)
            fault()
            done[fault.__name__] += 1
        self.let_a_round_pass()
        return done


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--secure", action="store_true", help="with secure aggregation")
    options = parser.parse_args()
    if not os.environ.get("CHAOS_HAS_MOUNTS"):
        # A mount namespace of its own, for the small disks.
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {"CHAOS_HAS_MOUNTS": "1"})
    os.environ["GRPC_VERBOSITY"] = "NONE"
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedge-chaos-")))
        for name in DAEMONS:
            stack.enter_context(small_disk(folder / name, "64m"))
        fleet = stack.enter_context(Fleet(folder))
        fleet.start("coordinator")
        relays = [stack.enter_context(Relay(fleet.port)) for _ in SITES]
        for (name, site), relay in zip(SITES.items(), relays, strict=True):
            fleet.add_agents(name, coordinator=relay.address)
            fleet.site(name, **site)
        tables = {"agents": {"min": 3}, "model": {"private": ["rounds"]}}
        job = fleet.submit(TASK, rounds=100_000, privacy={"secure_aggregation": options.secure}, **tables)
        faults = Chaos(fleet, relays, job, options.seed).run(options.faults)
        rounds = fleet.client.call("AbortJob", job=job)["rounds"]
        assert [(each["round"], each["agents"]) for each in rounds] == [(n + 1, [*SITES]) for n in range(len(rounds))]
        np.testing.assert_array_equal(fleet.weights(job)["weight"], expected_weights(len(rounds)))
    print(f"{options.faults} faults ({dict(faults)}), {len(rounds)} rounds, and the weights are exactly right.")


if __name__ == "__main__":
    main()
