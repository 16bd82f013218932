"""What secure aggregation costs: beside a plain round and Flower's SecAgg+, and with 100 agents, 10 dropping out."""

import argparse
import asyncio
import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import uvloop
from rich.console import Console

from fedge.blob import Blob
from fedge.exchange.reply import Reply
from fedge.exchange.work import MASKING
from fedge.link.identity import Identity
from fedge.privacy.guard import Guard
from fedge.settings.privacy import Privacy
from fedge.tensors.model import Model
from fedge.v1 import fleet_pb2 as pb
from fedge.worker_messages import Request
from fedge_admin.job_files import read_job
from fedge_admin.loopback import COORDINATOR, LoopbackFleet
from fedge_rounds import write_job
from harness import Case, isolated
from rounds import LARGE, SMALL, measure, targets_table
from scale import DESCRIPTION, LightAgent, issue_identities
from targets import at_least, at_most

CROWD, PATIENCE, ROUNDS = 100, 3, 5


class MaskingAgent(LightAgent):
    """The real guard, with no worker. A leaver goes silent at the worst moment: once others have masked with it."""

    def __init__(self, identity: Identity, online: set[str], scratch: Path, is_leaver: bool) -> None:
        super().__init__(identity, online)
        self._guard = Guard(Privacy(secure_aggregation=True), identity.subject.name, lambda: identity)
        self._scratch, self._is_leaver = scratch, is_leaver

    def _answer(self, message: pb.CoordinatorMessage) -> None:
        work, options = message.assignment, json.loads(message.assignment.options or "{}")
        if not work.id or (self._is_leaver and options.get("step") == "masked" and "units" in options):
            return
        if work.kind == MASKING:
            letter = Blob.of(work.inputs["letter"].data)
            reply = Reply("", 0, {}, 0, self._guard.answer(options, letter, self._scratch))
        else:
            self._model = work.inputs["model"] if work.inputs["model"].data else self._model
            start, payload = Blob.of(self._model.data), Blob.of(DESCRIPTION if work.kind == "describe" else b"")
            if work.kind == "train":
                payload = Model.of(start).rewrite(lambda piece, start=start: piece.read(start) + 1, self._scratch).blob
            reply = Reply("", int(work.kind == "train"), {}, 0, payload)
            reply = self._guard.release(Request(work.kind, work.round, options), start, reply, self._scratch)
        blob = pb.Blob(digest=reply.payload.digest, size=reply.payload.size, data=reply.payload.read())
        self._connection.send(
            pb.AgentMessage(result=pb.Result(assignment=work.id, samples=reply.samples, payload=blob))
        )


async def crowd(fleet: LoopbackFleet) -> None:
    identities, online = issue_identities(fleet.folder / COORDINATOR, CROWD), set[str]()
    fleet.start(COORDINATOR)
    agents = [MaskingAgent(each, online, fleet.folder / "unused", n % 10 == 0) for n, each in enumerate(identities)]
    running = [asyncio.create_task(agent.run(0)) for agent in agents]
    while len(online) < len(running):
        await asyncio.sleep(0.1)
    rules = f"min = {CROWD * 9 // 10}\npatience = {PATIENCE}\n[privacy]\nsecure_aggregation = true"
    submitted = await asyncio.to_thread(
        fleet.client.submit, read_job(write_job(fleet.folder / "job", SMALL, ROUNDS, rules)).bundle, None
    )
    *_, done = await asyncio.to_thread(list, fleet.client.watch(submitted["id"]))
    assert [len(each["agents"]) for each in done["rounds"]] == [CROWD * 9 // 10] * ROUNDS, done["reason"]
    # A leaver that has not redialled by the next round is simply not in it.
    seconds = statistics.median(each["seconds"] for each in done["rounds"] if each["rejected"])
    print(f"{CROWD} agents in one process, a tenth dropping out: {seconds:.1f} s a round, {PATIENCE} s of it waiting")


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--crowd", action="store_true", help="run only the 100 agents")
    parser.add_argument("--no-peer", action="store_true", help="leave out Flower")
    options = parser.parse_args()
    if options.crowd:
        os.environ["GRPC_VERBOSITY"] = "NONE"
        with isolated() as lab, LoopbackFleet(lab.folder) as fleet:
            uvloop.run(crowd(fleet))
        return 0
    plain, secure = (measure(contender, Case(LARGE, 8, 7)) for contender in ("fedge", "fedge-secure"))
    flower = {} if options.no_peer else measure("flower-secure", Case(LARGE, 8, 2))
    for name, figures in (("plain", plain), ("secure", secure), ("Flower's SecAgg+", flower)):
        print(f"{name}: {json.dumps(figures)}", flush=True)
    verdicts = [
        at_most("must", "time, against a plain round", secure["round_s"] / plain["round_s"], 2, "x"),
        at_most("must", "bytes, against a plain round", secure["round_mb"] / plain["round_mb"], 1.05, "x"),
        at_least("must", "against Flower's SecAgg+", flower.get("round_s", float("nan")) / secure["round_s"], 2, "x"),
    ]
    Console().print(targets_table(verdicts))
    failed = subprocess.call([sys.executable, __file__, "--crowd"]) or not (flower or options.no_peer)
    return int(failed or any(verdict.outcome == "missed" for verdict in verdicts))


if __name__ == "__main__":
    sys.exit(main())
