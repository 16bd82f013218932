"""The virtual agents. All that one holds is a file of private state and the names of what it last downloaded."""

import asyncio
import secrets
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import TypeVar

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.exchange import Ask, Reply
from fedge.privacy import MASKING
from fedge.privacy.guard import Guard
from fedge.settings.privacy import Privacy
from fedge.worker_messages import Request, WorkFailed
from fedge_admin.simulation.options import Conditions
from fedge_admin.simulation.scratch import Scratch
from fedge_admin.simulation.stage import Stage
from fedge_coordinator.rounds.gather import Delivered, Failed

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
    kept: Blob | None = None


class VirtualFleet:
    def __init__(self, stage: Stage, privacy: Privacy, scratch: Scratch, conditions: Conditions) -> None:
        self.conditions, self.now = conditions, 0.0
        self.kept: dict[str, Blob] = {}
        # Who has dropped out of this round.
        self.away: set[str] = set()
        self._pool, self._scratch, self._bundle = stage.pool, scratch, stage.files.bundle
        agents, split = stage.population.agents, stage.population.split
        # Where items are dealt out, describe() reads the whole dataset, so every further agent would count it again.
        self.sole_describer = agents[0] if split and split.deals_items else None
        self._privacy, self._guard_of = privacy, cache(lambda agent: Guard(privacy, agent, lambda: None))
        # Work that an asynchronous exchange left running: the round that it was asked in, when it ends, and how.
        self.unfinished: dict[str, tuple[int, float, Done]] = {}
        self._downloaded: dict[str, dict[str, str]] = {}

    async def work(self, agents: Iterable[str], ask: Ask) -> list[Done]:
        return await together(self._work(agent, ask.of(agent)) for agent in agents)

    def accept(self, counted: Iterable[Done]) -> None:
        """Private state moves on only with a reply that counts."""
        self.kept.update((done.agent, done.kept) for done in counted if done.kept)

    def blobs_in_use(self) -> list[Blob]:
        waiting = [done for _, _, done in self.unfinished.values()]
        payloads = [done.outcome.reply.payload for done in waiting if isinstance(done.outcome, Delivered)]
        return [*self.kept.values(), *payloads, *(done.kept for done in waiting if done.kept)]

    async def _work(self, agent: str, ask: Ask) -> Done:
        inputs, request = ask.inputs_of(agent), Request(ask.kind, ask.round, dict(ask.options), agent)
        down = self._download(agent, ask, {"bundle": self._bundle, **inputs})
        try:
            reply, kept = await self._reply(request, ask, inputs)
            seconds = reply.seconds
            # Differential privacy allows no evaluation on a real fleet, and here it is what the user wants to see.
            is_exempt = self._privacy.is_differential and ask.kind == "evaluate"
            if self._privacy.is_on and ask.kind != MASKING and not is_exempt:
                reply = self._guard_of(agent).release(request, inputs.get("model"), reply, self._scratch.new_file())
        except FedgeError as error:
            # A real agent would decline and wait for its owner, and a virtual one has none.
            reason = error.in_full if isinstance(error, WorkFailed) else str(error)
            if isinstance(error, WorkFailed) and error.fault.declines:
                raise FedgeError(reason) from None
            return Done(agent, Failed(agent, reason), self.conditions.link_seconds(down), down)
        up = reply.payload.size
        return Done(agent, _checked(ask, reply), seconds + self.conditions.link_seconds(down + up), down, up, kept)

    async def _reply(self, request: Request, ask: Ask, inputs: dict[str, Blob]) -> tuple[Reply, Blob | None]:
        agent = request.agent
        if ask.kind == MASKING:
            answer = self._guard_of(agent).answer(ask.options, inputs.get("letter"), self._scratch.new_file())
            return Reply(agent, 0, {}, 0, answer), None
        if ask.kind == "describe" and self.sole_describer not in (None, agent):
            return Reply(agent, 0, {}, 0, _NO_DESCRIPTION), None
        inputs = inputs | ({"kept": self.kept[agent]} if agent in self.kept else {})
        files = {name: self._scratch.on_disk(blob) for name, blob in inputs.items()}
        outputs = {name: self._scratch.output(f"{name} of {ask.kind}") for name in ("result", "kept")}
        report, measured = await self._pool.call(request, files, outputs)
        payload, kept = _unhashed(outputs["result"]), _unhashed(outputs["kept"])
        working = self.conditions.work_seconds(agent, ask, report.samples, measured)
        return Reply(agent, report.samples, report.metrics, working, payload), kept if kept.size else None

    def _download(self, agent: str, ask: Ask, blobs: dict[str, Blob]) -> int:
        """Only counted: a patch gives a real agent the very model that a virtual one reads in place."""
        if ask.kind == MASKING:
            return sum(blob.size for name, blob in blobs.items() if name != "bundle")
        has = self._downloaded.get(agent, {})
        self._downloaded[agent] = {name: blob.digest for name, blob in blobs.items()}
        missing = {name: blob for name, blob in blobs.items() if blob.digest not in has.values()}
        if "model" in missing and (patch := ask.patch_from(has.get("model", ""))):
            missing["model"] = patch
        return sum(blob.size for blob in missing.values())


def _unhashed(path: Path) -> Blob:
    """Nothing here crosses a link that could damage it, so any name that is unique serves as its digest."""
    return Blob(secrets.token_hex(32), path.stat().st_size, path)


def _checked(ask: Ask, reply: Reply) -> Delivered | Failed:
    try:
        if reply.payload.size > ask.max_reply_bytes:
            raise FedgeError(
                f"its result has {reply.payload.size} bytes, and this exchange allows {ask.max_reply_bytes}"
            )
        return Delivered(ask.check(reply))
    except FedgeError as error:
        return Failed(reply.agent, str(error))


async def together(work: Iterable[Awaitable[T]]) -> list[T]:
    """Like asyncio.gather, but the first error also stops the rest."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
