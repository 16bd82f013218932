"""`make chaos`: seeded faults against real processes, under which a series of jobs must end on exact weights.

The seed fixes the jobs, the faults and their order; the job and the moment in which each lands are up to the machine.
"""

import argparse
import os
import random
import shutil
import sys
import tempfile
import time
from collections import Counter
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil

from fedge_admin.client import ENDED
from fedge_admin.job_files import read_job
from support.chaos_jobs import METHODS, SITES, SIZE, draw_jobs, reference, write_datasets
from support.commands import eventually
from support.disks import fill, leave_room, small_disk
from support.fleet import Fleet
from support.relay import Relay

DAEMONS = ["coordinator", *SITES]
BURSTS_IN_A_JOB, FAULTS_IN_A_BURST = 5, 8
FREE_MEGABYTES = 64
PATIENCE_SECONDS = 180


class Chaos:
    def __init__(self, fleet, relays, faults, seed):
        self.fleet, self.relays, self.random = fleet, relays, random.Random(seed)
        self.job, self.done = None, Counter()
        # A killed process takes seconds to start again, so faults of the links are the commonest.
        weights = {
            self.kill_coordinator: 3,
            self.kill_agent: 2,
            self.kill_worker: 1,
            self.cut_power: 1,
            self.cut_link: 3,
            self.cut_link_in_mid_transfer: 4,
            self.black_hole: 1,
            self.fill_disk: 2,
        }
        self.left = self.random.choices(list(weights), list(weights.values()), k=faults)

    def disturb(self, job, rounds):
        """Faults come in bursts, so that they overlap and the job still moves. Those that miss it go to the next."""
        self.job = job
        for number in sorted(self.random.sample(range(rounds), BURSTS_IN_A_JOB)):
            self.wait_for_round(number)
            for fault in self.left[:FAULTS_IN_A_BURST]:
                if fault == self.kill_worker:
                    # So that there is a worker to kill, and not too many die in one round, which would fail the job.
                    self.wait_for_round(self.glance()["round"] + 1)
                time.sleep(self.random.uniform(0, 0.2))
                view = self.glance()
                if view["state"] in ENDED:
                    return
                self.left.pop(0)
                self.done[fault.__name__] += 1
                print(f"  {self.done.total()}: {fault.__name__} after round {view['round']}", flush=True)
                fault()

    def wait_for_round(self, number):
        eventually(lambda: (view := self.glance())["round"] >= number or view["state"] in ENDED, PATIENCE_SECONDS)

    def glance(self):
        """The job without its rounds, which would keep the coordinator busy."""
        return self.fleet.client.call("ShowJob", job=self.job, latest=0)

    def kill_coordinator(self):
        self.fleet.restart("coordinator")

    def kill_agent(self):
        self.fleet.restart(self.random.choice(list(SITES)))

    def kill_worker(self):
        name = self.random.choice(list(SITES))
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
        if self.random.random() < 0.9:
            time.sleep(self.random.uniform(0, 1))
            relay.cut()

    def fill_disk(self):
        ballast = self.fleet.folder / self.random.choice(DAEMONS) / "ballast"
        fill(ballast)
        time.sleep(self.random.uniform(0.2, 1))
        ballast.unlink()


def check_job(chaos, draw, name):
    """Run one job under faults. An AssertionError says what went wrong."""
    fleet, folder = chaos.fleet, draw.write(chaos.fleet.folder / name)
    for daemon in DAEMONS:
        leave_room(fleet.folder / daemon, FREE_MEGABYTES)
    with reference(draw, folder) as right_weights:
        job = fleet.client.submit(read_job(folder).bundle, None)["id"]
        try:
            chaos.disturb(job, draw.rounds)
            rounds = fleet.finish(job, seconds=PATIENCE_SECONDS)["rounds"]
        except AssertionError as error:
            view = fleet.show(job)
            if view["state"] not in ENDED:
                fleet.client.call("AbortJob", job=job)
            raise AssertionError(f"{error}; it was {view['state']}: {view['reason']}") from None
        expected = right_weights()
    counted = [(each["round"], each["agents"]) for each in rounds]
    assert counted == [(number + 1, [*SITES]) for number in range(draw.rounds)], f"its rounds were {counted}"
    weights = fleet.weights(job)
    assert weights.keys() == expected.keys(), f"its tensors are {list(weights)}"
    wrong = [tensor for tensor in weights if weights[tensor].tobytes() != expected[tensor].tobytes()]
    assert not wrong, f"the bits of {wrong} differ from the reference's"


def run_jobs(chaos, draws):
    """Each job's verdict: true if it was right. One that is wrong does not stop the rest."""
    verdicts = []
    while chaos.left:
        draw, name = next(draws), f"job-{len(verdicts) + 1}"
        print(f"{name}: {draw}", flush=True)
        faults_before, started = chaos.done.total(), time.monotonic()
        try:
            check_job(chaos, draw, name)
            verdict = "exactly the closed form" if draw.has_closed_form else "exactly the simulation"
            verdicts.append(True)
        except AssertionError as error:
            verdict = f"WRONG: {error}. The daemons' logs are in {keep_logs(chaos.fleet)}"
            verdicts.append(False)
        cost = f"{chaos.done.total() - faults_before} faults in {time.monotonic() - started:.0f} s"
        print(f"{name}: {draw}: {cost}: {verdict}", flush=True)
    return verdicts


def keep_logs(fleet):
    folder = tempfile.mkdtemp(prefix="fedge-chaos-logs-")
    for daemon in DAEMONS:
        shutil.copy(fleet.log_file(daemon), folder)
    return folder


def start_fleet(stack):
    """Each daemon has a small disk, and each agent a relay."""
    folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedge-chaos-")))
    for name in DAEMONS:
        stack.enter_context(small_disk(folder / name))
    fleet = stack.enter_context(Fleet(folder))
    fleet.start("coordinator")
    relays = [stack.enter_context(Relay(fleet.port)) for _ in SITES]
    for name, relay in zip(SITES, relays, strict=True):
        fleet.enrol(name, write_datasets(fleet, name), coordinator=relay.address, device="cpu")
        fleet.start(name)
    fleet.wait_until_online(*SITES)
    return fleet, relays


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=200)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--secure", action="store_true", help="draw only jobs with secure aggregation")
    parser.add_argument("--method", action="append", choices=METHODS, help="draw only this method; may be repeated")
    options = parser.parse_args()
    if not os.environ.get("CHAOS_HAS_MOUNTS"):
        # A mount namespace of its own, for the small disks.
        unshare = ["unshare", "--mount", *(["--map-root-user"] if os.geteuid() else [])]
        os.execvpe("unshare", [*unshare, sys.executable, *sys.argv], os.environ | {"CHAOS_HAS_MOUNTS": "1"})
    os.environ["GRPC_VERBOSITY"] = "NONE"
    # Most of a run goes on starting processes, which would otherwise compile fedge each time.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    draws = draw_jobs(random.Random(f"jobs {options.seed}"), options.method or METHODS, options.secure)
    with ExitStack() as stack:
        chaos = Chaos(*start_fleet(stack), options.faults, options.seed)
        verdicts = run_jobs(chaos, draws)
    print(f"{options.faults} faults ({dict(chaos.done)}).")
    print(f"{sum(verdicts)} of {len(verdicts)} jobs ended on exactly the right weights.")
    sys.exit(0 if all(verdicts) else 1)


if __name__ == "__main__":
    main()
