"""The virtual agents. One holds only what a device would keep, and the names of what it last downloaded."""

import asyncio
import secrets
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass, replace
from functools import cache, partial
from pathlib import Path
from typing import TypeVar

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.named_sums import Scores
from fedge.exchange.reply import Cause, Reply
from fedge.exchange.script import Ask
from fedge.exchange.want import Want
from fedge.exchange.work import DESCRIBE, MASKING, Work, fingerprint
from fedge.privacy.guard import Guard
from fedge.settings.privacy import Privacy
from fedge.worker.device_state import DeviceState
from fedge.worker_messages import Request, WorkFailed
from fedge_admin.simulation.options import Conditions
from fedge_admin.simulation.scratch import Scratch
from fedge_admin.simulation.stage import Stage
from fedge_coordinator.rounds.attendance import Attendance, Stamp
from fedge_coordinator.rounds.events import Delivered, Failed

T = TypeVar("T")

_NO_DESCRIPTION = Blob.of(b'{"facts": null, "input": null}')


@dataclass(frozen=True, slots=True)
class Done:
    agent: str
    outcome: Delivered | Failed
    # On the virtual clock, from the start of the download to the end of the upload.
    seconds: float
    bytes_down: int
    bytes_up: int = 0


class VirtualFleet:
    def __init__(self, stage: Stage, privacy: Privacy, scratch: Scratch, conditions: Conditions) -> None:
        self.conditions, self.attendance, self.now = conditions, Attendance(), 0.0
        self._pool, self._scratch, self._bundle = stage.pool, scratch, stage.files.bundle
        agents, split = stage.population.agents, stage.population.split
        # Where items are dealt out, describe() reads the whole dataset, so every further agent would count it again.
        self.sole_describer = agents[0] if split and split.deals_items else None
        self._privacy, self.guard_of = privacy, cache(lambda agent: Guard(privacy, agent, lambda: None))
        # Work that an asynchronous exchange left running: the round that it was asked in, when it ends, and how.
        self.unfinished: dict[str, tuple[int, float, Done]] = {}
        self._downloaded: dict[str, dict[str, str]] = {}

    async def work(self, agents: Iterable[str], ask: Ask) -> list[Done]:
        return await together(self._work(agent, ask) for agent in agents)

    def state_of(self, agent: str) -> DeviceState:
        return DeviceState(self._scratch.folder, fingerprint(agent))

    def blobs_in_use(self) -> list[Blob]:
        outcomes = (done.outcome for _, _, done in self.unfinished.values())
        return [outcome.reply.payload for outcome in outcomes if isinstance(outcome, Delivered)]

    async def _work(self, agent: str, ask: Ask) -> Done:
        work, link_seconds = ask.work_of(agent), partial(self.conditions.link_seconds, agent)
        inputs = work.inputs_of(agent)
        down = self._download(agent, work, inputs)
        try:
            if work.kind == MASKING:
                answer = self.guard_of(agent).answer(work.options, inputs.get("letter"), self._scratch.new_file())
                reply, seconds = Reply(agent, 0, {}, 0, answer), 0.0
            else:
                reply, seconds = await self._released(agent, ask, work, inputs)
        except FedgeError as error:
            failed = WorkFailed.of(error)
            # A real agent would decline and wait for its owner, and a virtual one has none.
            if failed.fault.declines:
                raise FedgeError(failed.in_full) from None
            return Done(agent, Failed(agent, failed.in_full, Cause.of_fault(failed.fault)), link_seconds(down), down)
        up = reply.payload.size
        return Done(agent, _checked(ask.want, reply), seconds + link_seconds(down + up), down, up)

    async def _released(self, agent: str, ask: Ask, work: Work, inputs: dict[str, Blob]) -> tuple[Reply, float]:
        """What leaves the device, and how long its work took."""
        request = Request(work.kind, work.round, dict(work.options), agent)
        if work.kind == DESCRIBE and self.sole_describer not in (None, agent):
            reply = Reply(agent, 0, {}, 0, _NO_DESCRIPTION)
        else:
            reply = await self._run(request, work, inputs)
        # Differential privacy allows no evaluation on a real fleet, and here it is what the user wants to see.
        if not self._privacy.is_on or (self._privacy.is_differential and isinstance(ask.want, Scores)):
            return reply, reply.seconds
        released = self.guard_of(agent).release(request, inputs.get("model"), reply, self._scratch.new_file())
        return released, reply.seconds

    async def _run(self, request: Request, work: Work, inputs: dict[str, Blob]) -> Reply:
        agent = request.agent
        state, stamp = self.state_of(agent), self.attendance.kept.get(agent, Stamp(0))
        start = state.starting_point(stamp.round)
        request = replace(request, work=work.digest, kept_work=stamp.digest, is_out_of_step=start.is_out_of_step)
        files = {name: self._scratch.on_disk(blob) for name, blob in inputs.items()}
        files |= {name: _unhashed(path) for name, path in start.inputs.items()}
        outputs = {name: self._scratch.output(f"{name} of {work.kind}") for name in ("result", "kept")}
        report, measured = await self._pool.call(request, files, outputs)
        if work.keeps_state and outputs["kept"].stat().st_size:
            state.keep_only(start)
            state.save(outputs["kept"], work.round, Path.replace)
        seconds = self.conditions.work_seconds(agent, work, report.samples, measured)
        payload = _unhashed(outputs["result"])
        return Reply(agent, report.samples, report.metrics, seconds, payload, state_was_lost=report.state_was_lost)

    def _download(self, agent: str, work: Work, inputs: dict[str, Blob]) -> int:
        """Only counted: a patch gives a real agent the very model that a virtual one reads in place."""
        if work.kind == MASKING:
            return sum(blob.size for blob in inputs.values())
        has, blobs = self._downloaded.get(agent, {}), {"bundle": self._bundle, **inputs}
        self._downloaded[agent] = {name: blob.digest for name, blob in blobs.items()}
        missing = {name: blob for name, blob in blobs.items() if blob.digest not in has.values()}
        if "model" in missing and (patch := work.patch_from(has.get("model", ""))):
            missing["model"] = patch
        return sum(blob.size for blob in missing.values())


def _unhashed(path: Path) -> Blob:
    """Nothing here crosses a link that could damage it, so any name that is unique serves as its digest."""
    return Blob(secrets.token_hex(32), path.stat().st_size, path)


def _checked(want: Want, reply: Reply) -> Delivered | Failed:
    try:
        if reply.payload.size > want.most_bytes:
            raise FedgeError(f"its result has {reply.payload.size} bytes, and this exchange allows {want.most_bytes}")
        return Delivered(want.check(reply))
    except FedgeError as error:
        return Failed(reply.agent, str(error), Cause.of_check(error))


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like asyncio.gather, but the first error also stops the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
