"""One coordinator with thousands of light agents, which speak the real protocol over TLS but run no worker."""

import argparse
import asyncio
import json
import os
import random
import resource
import sys
import time
from pathlib import Path

import psutil
import uvloop

from fedge.blob import Blob
from fedge.link import keys
from fedge.link.identity import Identity
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge_admin.job_files import read_job
from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from fedge_agent.connection import Connection, LinkLost
from fedge_agent.uplink import back_off
from fedge_coordinator.installation import open_registrar
from fedge_coordinator.store.members import new_member
from fedge_rounds import write_job
from harness import PeakMemory, isolated, rss_mb

DESCRIPTION = json.dumps({"facts": None, "input": None}).encode()
IDLE_SECONDS = 60


class LightAgent:
    """Sends the model back as its update. It redials as a real agent does."""

    def __init__(self, identity: Identity, online: set[str]) -> None:
        self._identity, self._online, self._model = identity, online, pb.Blob()

    async def run(self, delay: float) -> None:
        name, failures = self._identity.subject.name, 0
        await asyncio.sleep(delay)
        while True:
            self._connection = Connection(self._identity.addresses[0], self._identity, None)
            try:
                await self._connection.greet(pb.Hello(protocol=PROTOCOL, standing=pb.Standing(datasets=["none"])))
                self._online.add(name)
                self._connection.listen(self._answer)
                await self._connection.lost
                failures = 0
            except LinkLost:
                failures += 1
            self._online.discard(name)
            await self._connection.close()
            await asyncio.sleep(back_off(failures))

    def _answer(self, message: pb.CoordinatorMessage) -> None:
        if not message.HasField("assignment"):
            return
        work = message.assignment
        if work.inputs["model"].data:
            self._model = work.inputs["model"]
        plain = DESCRIPTION if work.kind == "describe" else b""
        payload = (
            self._model if work.kind == "train" else pb.Blob(digest=Blob.of(plain).digest, size=len(plain), data=plain)
        )
        result = pb.Result(assignment=work.id, samples=int(work.kind == "train"), payload=payload)
        self._connection.send(pb.AgentMessage(result=result))


def issue_identities(state_dir: Path, number: int) -> list[Identity]:
    """Straight from the authority, since enrolment is rate-limited for each address."""
    identities = []
    with open_registrar(state_dir) as registrar:
        authority, addresses = registrar.authority, registrar.config.addresses
        for index in range(number):
            member, key = registrar.store.add(new_member(f"light-{index}", "agent"), "bench", "join"), keys.new_key()
            public_key = keys.load_key(key).public_key()
            certificate = authority.certify_member(member.name, "agent", member.id, 0, public_key, 86400)
            identities.append(Identity(addresses, authority.roots, certificate, key, keys.subject_of(certificate)))
    return identities


def idle_bytes_a_minute(fleet: LoopbackFleet) -> float:
    """Of one real agent, with TCP and IP headers. Nothing else uses this namespace's loopback."""
    fleet.enrol("real", {})
    fleet.start("real")
    fleet.wait_until_online("real")
    time.sleep(2)
    before = psutil.net_io_counters(pernic=True)["lo"].bytes_sent
    time.sleep(IDLE_SECONDS)
    used = psutil.net_io_counters(pernic=True)["lo"].bytes_sent - before
    fleet.processes["real"].terminate()
    return used * 60 / IDLE_SECONDS


async def crowd(fleet: LoopbackFleet, identities: list[Identity], cohort: int) -> dict[str, float]:
    async def until_all_online() -> None:
        while len(online) < len(identities):
            await asyncio.sleep(0.1)

    online: set[str] = set()
    spread = len(identities) / 400
    agents = [asyncio.create_task(LightAgent(each, online).run(random.uniform(0, spread))) for each in identities]
    await until_all_online()
    print(f"{len(online)} agents connected, in {rss_mb(fleet.processes[COORDINATOR].pid):.0f} MiB")
    job = write_job(fleet.folder / "job", 10_000, 6, f"min = {cohort}\nper_round = {cohort}")
    submitted = await asyncio.to_thread(fleet.client.submit, read_job(job).bundle, None)
    while "first weights committed" not in fleet.log_file(COORDINATOR).read_text():
        await asyncio.sleep(0.1)
    with PeakMemory(fleet.processes[COORDINATOR].pid) as peak:
        *_, done = await asyncio.to_thread(list, fleet.client.watch(submitted["id"]))
    assert [len(each["agents"]) for each in done["rounds"]] == [cohort] * 6, done["reason"]
    started = time.monotonic()
    fleet.processes[COORDINATOR].kill()
    await asyncio.to_thread(fleet.processes[COORDINATOR].wait)
    # On this thread, since a daemon is ended when the thread that started it ends.
    fleet.start(COORDINATOR)
    await asyncio.sleep(1)
    with PeakMemory(fleet.processes[COORDINATOR].pid) as returning:
        await until_all_online()
    seconds_to_return, listed = time.monotonic() - started, await asyncio.to_thread(fleet.client.call, "ListAgents")
    assert sum(agent["state"] == "online" for agent in listed) == len(agents)
    return {
        "peak in rounds, MiB": peak.mb,
        "peak as all return, MiB": returning.mb,
        # The first round also evaluates, and the last does so on every agent.
        "slowest round, s": max(each["seconds"] for each in done["rounds"][1:-1]),
        "all back after a kill, s": seconds_to_return,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=5000)
    parser.add_argument("--cohort", type=int, default=1000)
    parser.add_argument("--skip-idle", action="store_true", help="leave out the minute of idling")
    options = parser.parse_args()
    os.environ["GRPC_VERBOSITY"] = "NONE"
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with isolated() as lab, LoopbackFleet(lab.folder) as fleet:
        identities = issue_identities(lab.folder / COORDINATOR, options.agents)
        fleet.start(COORDINATOR)
        figures = {} if options.skip_idle else {"idle link, bytes a minute": idle_bytes_a_minute(fleet)}
        figures |= uvloop.run(crowd(fleet, identities, options.cohort))
    limits = {
        "idle link, bytes a minute": 6000,
        "peak in rounds, MiB": 1024,
        "peak as all return, MiB": 1024,
        "slowest round, s": 3,
        "all back after a kill, s": 60,
    }
    for name, value in figures.items():
        print(f"{name:28}{value:9.1f}   under {limits[name]}: {'met' if value < limits[name] else 'missed'}")
    sys.exit(any(value >= limits[name] for name, value in figures.items()))


if __name__ == "__main__":
    main()
