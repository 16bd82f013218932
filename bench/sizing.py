"""The rows of docs/sizing.md: agents, model size and link speed against a round's time, memory and disk.

The coordinator is real. The agents speak the real protocol over TLS, and send the model back without training it.
"""

import asyncio
import os
import statistics
import subprocess
import sys
import tempfile
from contextlib import suppress
from pathlib import Path

import uvloop

from fedge.blob import Blob
from fedge.daemon.threads import stop
from fedge.link.identity import Identity
from fedge.v1 import fleet_pb2 as pb
from fedge_admin.job_files import read_job
from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from fedge_agent.connection import LinkLost, TooLate
from fedge_coordinator.backup import back_up, restore
from fedge_coordinator.cluster.credentials import from_options
from fedge_rounds import write_job
from harness import BenchError, PeakMemory, isolated
from scale import LightAgent, issue_identities

# Parameters, agents, the link in Mbit/s (0 is loopback), rounds, and whether the store is PostgreSQL and S3.
CASES = [
    (1_000_000, 10, 0, 8, False),
    (1_000_000, 100, 0, 4, False),
    (10_000_000, 10, 0, 5, False),
    (10_000_000, 30, 0, 3, False),
    (50_000_000, 3, 0, 3, False),
    (1_000_000, 3, 100, 3, False),
    (100_000, 3, 10, 3, False),
    (10_000, 10, 0, 100, False),
    (10_000, 10, 0, 100, True),
    (10_000_000, 10, 0, 5, True),
]
HEADINGS = "Parameters", "Agents", "Link", "Store", "A round", "Coordinator's peak", "Its spool"


class EchoAgent(LightAgent):
    """Also moves models that are too large for a message."""

    def __init__(self, identity: Identity, online: set[str], folder: Path) -> None:
        super().__init__(identity, online)
        self._folder, self._name = folder, identity.subject.name

    async def run(self, delay: float) -> None:
        try:
            await super().run(delay)
        finally:
            await self._connection.close()

    def _answer(self, message: pb.CoordinatorMessage) -> None:
        work = message.assignment
        if work.kind == "train" and work.inputs["model"].size > 2**16:
            self._echoing = asyncio.create_task(self._echo(work, work.inputs["model"]))
        else:
            super()._answer(message)

    async def _echo(self, work: pb.Assignment, model: pb.Blob) -> None:
        path, spare = self._folder / self._name, self._folder / f"{self._name}.spare"
        with suppress(LinkLost, TooLate):
            await self._connection.download(work.id, model, path, spare, lambda *_: None)
            path.rename(spare)
            result = pb.Result(assignment=work.id, samples=1, payload=pb.Blob(digest=model.digest, size=model.size))
            await self._connection.upload(result, Blob(model.digest, model.size, spare), lambda *_: None)


def bytes_in(folder: Path) -> int:
    total = 0
    for path in folder.glob("*/*"):
        with suppress(FileNotFoundError):
            total += path.stat().st_blocks * 512
    return total


async def measure(fleet: LoopbackFleet, params: int, agents: int, rounds: int) -> tuple[float, float, int]:
    state, online = fleet.folder / COORDINATOR, set[str]()
    identities = issue_identities(state, agents)
    fleet.start(COORDINATOR)
    tasks = [asyncio.create_task(EchoAgent(each, online, fleet.folder).run(0)) for each in identities]
    bundle = read_job(write_job(fleet.folder / "job", params, rounds, f"min = {agents}")).bundle
    job = (await asyncio.to_thread(fleet.client.submit, bundle, None))["id"]
    watching, spool = asyncio.ensure_future(asyncio.to_thread(list, fleet.client.watch(job))), 0
    while not (watching.done() or "first weights committed" in fleet.log_file(COORDINATOR).read_text()):
        await asyncio.sleep(0.05)
    with PeakMemory(fleet.processes[COORDINATOR].pid) as peak:
        while not watching.done():
            spool = max(spool, bytes_in(state / "spool"))
            await asyncio.sleep(0.1)
    for task in tasks:
        await stop(task)
    done = watching.result()[-1]
    if [len(each["agents"]) for each in done["rounds"]] != [agents] * rounds:
        raise BenchError(f"the job ended as {done['state']}: {done['reason']}")
    # The first round warms up, and the last one evaluates.
    return statistics.median(each["seconds"] for each in done["rounds"][1:-1]), peak.mb, spool


def shape_loopback(mbit: int) -> None:
    """Both directions share the rate. A round uses them one after the other."""
    limit = (
        f"replace dev lo root tbf rate {mbit}mbit burst {max(32, mbit)}kb latency 100ms" if mbit else "del dev lo root"
    )
    subprocess.run(["ip", "link", "set", "lo", "mtu", "1500" if mbit else "65536"], check=True)
    subprocess.run(["tc", "qdisc", *limit.split()], check=bool(mbit), stderr=subprocess.DEVNULL)


async def run_cases(folder: Path) -> None:
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from support.services import Services

    print(f"| {' | '.join(HEADINGS)} |\n|{' --- |' * len(HEADINGS)}")
    for case in (case for case in CASES if not case[-1]):
        await run_case(folder, *case[:-1])
    with Services(folder) as services:
        for case in (case for case in CASES if case[-1]):
            await run_case(folder, *case[:-1], services.urls(services.new_database()))


async def run_case(
    folder: Path, params: int, agents: int, mbit: int, rounds: int, urls: tuple[str, str] | None = None
) -> None:
    shape_loopback(mbit)
    with tempfile.TemporaryDirectory(dir=folder) as name, LoopbackFleet(Path(name)) as fleet:
        if urls:
            move_to_cluster(fleet, urls)
        seconds, peak, spool = await measure(fleet, params, agents, rounds)
    link, store = f"{mbit} Mbit/s" if mbit else "Loopback", "PostgreSQL and S3" if urls else "Embedded"
    took = f"{seconds:.2f} s" if seconds > 0.1 else f"{seconds * 1000:.0f} ms"
    print(f"| {params:,} | {agents} | {link} | {store} | {took} | {peak:.0f} MiB | {spool / 1e6:,.0f} MB |", flush=True)


def move_to_cluster(fleet: LoopbackFleet, urls: tuple[str, str]) -> None:
    state, files = fleet.folder / COORDINATOR, [fleet.folder / name for name in ("database", "blobs")]
    for file, url in zip(files, urls, strict=True):
        file.write_text(url)
    back_up(state, fleet.folder / "backup")
    restore(fleet.folder / "backup", state, from_options(state, *map(str, files), None))


def main() -> None:
    os.environ["GRPC_VERBOSITY"] = "NONE"
    # Where `make test-cluster` puts it.
    os.environ["PATH"] += f":{sys.prefix}/seaweedfs/bin"
    with isolated() as lab:
        uvloop.run(run_cases(lab.folder))


if __name__ == "__main__":
    main()
