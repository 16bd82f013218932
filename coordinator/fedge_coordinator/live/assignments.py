"""An Ask as the message that each agent gets."""

import json
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from fedge.blob import INLINE_BYTES, Blob
from fedge.job import Job
from fedge.methods.exchange import Ask, fingerprint
from fedge.privacy import MASKING
from fedge.settings.built_in import task_version
from fedge.v1 import PROTOCOL
from fedge.v1 import fleet_pb2 as pb
from fedge_coordinator.live.fleet import Session
from fedge_coordinator.live.spool import Spool
from fedge_coordinator.rounds.record import Tally


@dataclass(frozen=True)
class JobContext:
    """What all exchanges of a job share."""

    id: str
    job: Job
    bundle: Blob
    spool: Spool
    # For each agent, the last committed round that has its update, and those who have one in the round under way.
    kept_rounds: Mapping[str, int]
    contributors: Collection[str]
    on_rejection: Callable[[str, str], None]
    # For each agent, the digest of the last model that it is known to have used.
    models_held: dict[str, str] = field(default_factory=dict)


class Assignments:
    def __init__(self, context: JobContext, ask: Ask, tally: Tally, max_inline_bytes: int) -> None:
        self._context, self._ask, self._tally, self._max_inline_bytes = context, ask, tally, max_inline_bytes
        self._ids: dict[int, str] = {}

    def id_of(self, agent: str) -> str:
        """A function of the work alone, so that after a restart agents see that they have done it already."""
        ask = self._ask.of(agent)
        if ask.round not in self._ids:
            digests = [blob.digest for blob in ask.inputs.values()]
            self._ids[ask.round] = fingerprint(self._context.id, ask.round, ask.kind, digests, ask.options)
        return self._ids[ask.round]

    def message(self, session: Session) -> pb.CoordinatorMessage:
        context, agent, ask = self._context, session.name, self._ask.of(session.name)
        inputs, patch = ask.inputs_of(agent), self._patch(agent)
        has = {context.models_held.get(agent), *([inputs["model"].digest] if patch else [])}
        assignment = pb.Assignment(
            id=self.id_of(agent),
            job=context.id,
            round=ask.round,
            kind=ask.kind,
            bundle=self._offer(context.bundle, session),
            inputs={name: self._offer(blob, session, blob.digest in has) for name, blob in inputs.items()},
            patch=self._offer(patch, session) if patch else None,
            patch_base=context.models_held[agent] if patch else "",
            options=json.dumps(ask.options),
            max_result_bytes=ask.max_reply_bytes,
            max_riding_bytes=self._max_inline_bytes,
            kept_round=self._kept_round(agent, ask),
            stall_seconds=context.job.agents.stall,
            protocol=PROTOCOL,
            task_version=task_version(context.job.task),
        )
        return pb.CoordinatorMessage(assignment=assignment)

    def blob(self, agent: str, digest: str) -> Blob | None:
        """None unless it is part of this agent's assignment."""
        assigned = (self._context.bundle, *self._ask.of(agent).inputs_of(agent).values(), self._patch(agent))
        return next((blob for blob in assigned if blob and blob.digest == digest), None)

    def upload_file(self, agent: str, digest: str) -> tuple[Path, Path | None]:
        """A secure sum may be tried any number of times, so each try is written over the one before."""
        name = self._ask.options["step"] if self._ask.kind == MASKING else self.id_of(agent)
        return self._context.spool.upload(name, agent, digest)

    def note_done(self, agent: str) -> None:
        if model := self._ask.of(agent).inputs_of(agent).get("model"):
            self._context.models_held[agent] = model.digest

    def _kept_round(self, agent: str, ask: Ask) -> int:
        # Who was in a secret sample is not stored, so each goes on from whatever it kept last.
        if ask.draw:
            return ask.round - 1
        is_ahead = ask.kind != "train" and agent in self._context.contributors
        return ask.round if is_ahead else self._context.kept_rounds.get(agent, 0)

    def _patch(self, agent: str) -> Blob | None:
        held = self._context.models_held.get(agent)
        return self._ask.of(agent).patch_from(held) if held else None

    def _offer(self, blob: Blob, session: Session, is_needless: bool = False) -> pb.Blob:
        """A small blob goes inline unless the agent should have it. If it has not, it can still download it."""
        is_inline = blob.size <= INLINE_BYTES and not is_needless and blob.digest not in session.has
        if blob.digest in session.has:
            session.has.remove(blob.digest)
        session.has.append(blob.digest)
        self._tally.bytes_down += blob.size * is_inline
        return pb.Blob(digest=blob.digest, size=blob.size, data=blob.read() if is_inline else b"")
