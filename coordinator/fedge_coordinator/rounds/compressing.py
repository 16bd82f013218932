"""The coordinator's half of `[transfer]`. It wraps a method, which sees whole models and whole updates."""

import itertools
import json
from collections.abc import Callable, Mapping
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Literal, Self

from fedge.blob import Blob, BlobWriter
from fedge.compression import Codec, adapts, codec_for, feeds_back, next_fineness, quantiser
from fedge.exchange.reply import Reply
from fedge.exchange.script import Ask, Script, as_it_is, through
from fedge.exchange.want import Want, WeightedMean
from fedge.exchange.who import Buffer
from fedge.exchange.work import Work
from fedge.job import Job
from fedge.methods.base import Outcome
from fedge.tensors import patch
from fedge.tensors.model import Model

# An agent applies each patch in turn, so beyond this many it takes the whole model even if that is larger.
_MOST_PATCHES = 100


@dataclass(frozen=True)
class Downlink:
    """The latest changes to the global model, committed with it."""

    # "patches", end to end and oldest first, and the "residual" that the newest left out.
    blobs: Mapping[str, Blob] = field(default_factory=dict)
    # The digest of each model that they pass through, and where in the patches it stands.
    stops: Mapping[str, int] = field(default_factory=dict)
    # How far `auto` has had to shrink its steps, in both directions.
    fineness: int = 0

    @classmethod
    def load(cls, blobs: Mapping[str, Blob]) -> Self:
        stops = json.loads(blobs["stops"].read()) if "stops" in blobs else {}
        fineness = int(blobs["fineness"].read()) if "fineness" in blobs else 0
        return cls({name: blobs[name] for name in ("patches", "residual") if name in blobs}, stops, fineness)

    def to_commit(self) -> dict[str, Blob]:
        notes = {"stops": self.stops, "fineness": self.fineness}
        return {**self.blobs, **{name: Blob.of(json.dumps(note).encode()) for name, note in notes.items() if note}}

    def between(self, held: str, wanted: str) -> Blob | None:
        if held in self.stops and self.stops[held] < self.stops.get(wanted, 0):
            return self.blobs["patches"].part(self.stops[held], self.stops[wanted])
        return None

    def advance(
        self, old: Model, target: Model, codec: Codec, new_file: Callable[[], Path]
    ) -> tuple[Model, "Downlink"]:
        """The next global model is the old one with a patch applied, so that every agent has exactly the same."""
        with (
            closing(BlobWriter(new_file())) as model,
            closing(BlobWriter(new_file())) as newest,
            closing(BlobWriter(new_file())) as residual,
        ):
            model.write(old.layout.header)
            for piece in patch.encode(old.layout, old.blob, target.blob, quantiser(codec), self.blobs.get("residual")):
                model.write(piece.values.view("u1").data)
                newest.write(piece.record)
                residual.write(piece.residual.tobytes() if feeds_back(codec) else b"")
        new = Model(old.layout, model.finish())
        # A step can carry a value that was near its type's limit past it.
        new.check_finite()
        blobs, stops = self._with(newest.finish(), old.blob, new.blob, new_file())
        return new, Downlink(blobs | ({"residual": residual.finish()} if residual.size else {}), stops)

    def _with(self, newest: Blob, old: Blob, new: Blob, path: Path) -> tuple[dict[str, Blob], dict[str, int]]:
        """Older patches are dropped once they add up to more than the model."""
        earlier = self.blobs.get("patches", Blob.of(b""))
        end, stops = earlier.size + newest.size, {**self.stops, old.digest: earlier.size}
        useful = sorted((start, digest) for digest, start in stops.items() if end - start < new.size)[-_MOST_PATCHES:]
        if not useful:
            return {}, {}
        first = useful[0][0]
        patches = Blob.write(itertools.chain(earlier.chunks(first), newest.chunks()), path)
        return {"patches": patches}, {digest: start - first for start, digest in useful} | {new.digest: end - first}


class Compressing:
    """One round's transfers."""

    def __init__(self, job: Job, model: Model, downlink: Downlink, new_file: Callable[[], Path]) -> None:
        self.downlink = downlink
        self._job, self._model, self._new_file = job, model, new_file
        self._is_model_shared = False

    def run(self, number: int, method: Script[Outcome]) -> Script[Outcome]:
        outcome = yield from through(lambda ask: as_it_is(self.wrap(ask)), method)
        # Where each agent has a model of its own, as in gossip, there is no one change to send to all.
        if self._is_model_shared and (codec := self._codec(number, "down")):
            fineness = self._next_fineness(outcome.model)
            model, downlink = self.downlink.advance(self._model, outcome.model, codec, self._new_file)
            self.downlink = replace(downlink, fineness=fineness)
            return replace(outcome, model=model)
        self.downlink = Downlink()
        return outcome

    def wrap(self, ask: Ask) -> Ask:
        if self._job.transfer.compression == "none":
            return ask
        is_an_update = isinstance(ask.want, WeightedMean)
        work, who = self._wrap_work(ask.work, is_an_update), ask.who
        if isinstance(who, Buffer):
            by_round = {each.round: each for each in who.earlier.values()}
            wrapped = {number: self._wrap_work(each, is_an_update) for number, each in by_round.items()}
            who = replace(who, earlier={agent: wrapped[each.round] for agent, each in who.earlier.items()})
        return Ask(work, who, self._unpacking(ask) if "codec" in work.options else ask.want)

    def _codec(self, number: int, direction: Literal["up", "down"]) -> Codec | None:
        return codec_for(self._job, self._job.method, number, direction, self.downlink.fineness)

    def _next_fineness(self, target: Model) -> int:
        if not (adapts(self._job.method) and (residual := self.downlink.blobs.get("residual"))):
            return 0
        return next_fineness(self.downlink.fineness, self._model.layout, self._model.blob, target.blob, residual)

    def _wrap_work(self, work: Work, is_an_update: bool) -> Work:
        if model := work.inputs.get("model"):
            self._is_model_shared, downlink = True, self.downlink
            work = replace(work, patch_from=cache(lambda held: downlink.between(held, model.digest)))
        codec = self._codec(work.round, "up") if is_an_update else None
        return work.adding(options={"codec": codec}) if codec else work

    def _unpacking(self, ask: Ask) -> Want:
        layout = self._model.layout

        def unpack(reply: Reply) -> Reply:
            patch.check_is_one(layout, reply.payload)
            whole = patch.apply(layout, ask.work_of(reply.agent).inputs_of(reply.agent)["model"], reply.payload)
            return replace(reply, payload=Blob.write(whole, self._new_file()))

        return replace(ask.want.checking_first(unpack), most_bytes=patch.most_bytes(layout))
