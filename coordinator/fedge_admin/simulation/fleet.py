"""The virtual agents. All that one holds is a file of private state and the names of what it last downloaded."""

import asyncio
import secrets
from collections.abc import Awaitable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import TypeVar

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.methods.exchange import Ask, Reply
from fedge.worker.messages import Fault, Request, WorkFailed
from fedge_admin.simulation.options import Conditions
from fedge_admin.simulation.pool import Pool
from fedge_admin.simulation.scratch import Scratch
from fedge_coordinator.rounds.gather import Delivered, Failed

T = TypeVar("T")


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
    def __init__(self, pool: Pool, scratch: Scratch, conditions: Conditions, bundle: Blob) -> None:
        self.conditions, self.now = conditions, 0.0
        self.kept: dict[str, Blob] = {}
        # Who has dropped out of this round.
        self.away: set[str] = set()
        self._pool, self._scratch, self._bundle = pool, scratch, bundle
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
        inputs = ask.inputs_of(agent)
        down = self._download(agent, ask, {"bundle": self._bundle, **inputs})
        inputs |= {"kept": self.kept[agent]} if agent in self.kept else {}
        files = {name: self._scratch.on_disk(blob) for name, blob in inputs.items()}
        outputs = {name: self._scratch.output(f"{name} of {ask.kind}") for name in ("result", "kept")}
        try:
            report, measured = await self._pool.call(
                Request(ask.kind, ask.round, dict(ask.options), agent), files, outputs
            )
        except WorkFailed as error:
            # A real agent would decline and wait for its owner, and a virtual one has none.
            if error.fault == Fault.UNFIT:
                raise FedgeError(error.in_full) from None
            return Done(agent, Failed(agent, error.in_full), self.conditions.link_seconds(down), down)
        payload, kept = _unhashed(outputs["result"]), _unhashed(outputs["kept"])
        working = self.conditions.work_seconds(agent, ask, report.samples, measured)
        outcome = _checked(ask, Reply(agent, report.samples, report.metrics, working, payload))
        return Done(
            agent,
            outcome,
            working + self.conditions.link_seconds(down + payload.size),
            down,
            payload.size,
            kept if kept.size else None,
        )

    def _download(self, agent: str, ask: Ask, blobs: dict[str, Blob]) -> int:
        """Only counted: a patch gives a real agent the very model that a virtual one reads in place."""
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
