"""An Ask as the message that each agent gets."""

import json
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from functools import cached_property, lru_cache
from pathlib import Path

from fedge.blob import INLINE_BYTES, WHOLE_BYTES, Blob
from fedge.exchange.script import Ask
from fedge.exchange.who import SecretDraw
from fedge.exchange.work import MASKING, fingerprint
from fedge.job import Job
from fedge.privacy.masks import LARGEST_SMALL_COHORT
from fedge.settings.built_in import task_version
from fedge.v1 import fleet_pb2 as pb
from fedge_coordinator.live.session import Session
from fedge_coordinator.live.spool import Spool
from fedge_coordinator.rounds.attendance import Attendance, Stamp
from fedge_coordinator.rounds.record import Tally

# Small replies stay in memory up to this much in all, and are spooled like large ones after that.
MAX_BYTES_IN_MEMORY = 64 * 2**20


@dataclass(frozen=True)
class JobContext:
    """What all exchanges of a job share."""

    id: str
    job: Job
    bundle: Blob
    spool: Spool
    attendance: Attendance
    # Takes an agent, and a line about it for the job's log.
    log: Callable[[str, str], None]
    # Fails the open exchange if what it sends has been damaged while it waited.
    check_stored: Callable[[], Awaitable[None]]
    # For each agent, the digest of the last model that it is known to have used.
    models_held: dict[str, str] = field(default_factory=dict)


class Assignments:
    def __init__(self, context: JobContext, ask: Ask, tally: Tally, online: int) -> None:
        self._context, self._ask, self._tally, self._online = context, ask, tally, max(online, 1)

    @cached_property
    def _protocol(self) -> int:
        """The oldest that can do the work, so that agents that are not yet upgraded go on wherever they can."""
        job = self._context.job
        cohort = min(job.agents.per_round or self._online, self._online)
        has_new_graph = job.privacy.secure_aggregation and cohort > LARGEST_SMALL_COHORT
        return max(job.method.protocol, 2 if has_new_graph else 1)

    def id_of(self, agent: str) -> str:
        return _id(self._context.id, self._ask.work_of(agent).digest)

    def message(self, session: Session) -> pb.CoordinatorMessage:
        context, agent, work = self._context, session.name, self._ask.work_of(session.name)
        inputs, patch, kept = work.inputs_of(agent), self._patch(agent), self._kept(agent)
        has = {context.models_held.get(agent), *([inputs["model"].digest] if patch else [])}
        assignment = pb.Assignment(
            id=self.id_of(agent),
            job=context.id,
            round=work.round,
            kind=work.kind,
            bundle=self._offer(context.bundle, session),
            inputs={name: self._offer(blob, session, blob.digest in has) for name, blob in inputs.items()},
            patch=self._offer(patch, session) if patch else None,
            patch_base=context.models_held[agent] if patch else "",
            options=json.dumps(work.options),
            max_result_bytes=self._ask.want.most_bytes,
            max_riding_bytes=min(WHOLE_BYTES, MAX_BYTES_IN_MEMORY // self._online),
            kept_round=kept.round,
            kept_work=kept.digest and _id(context.id, kept.digest),
            stall_seconds=context.job.agents.stall,
            protocol=self._protocol,
            task_version=task_version(context.job.task),
        )
        return pb.CoordinatorMessage(assignment=assignment)

    def blob(self, agent: str, digest: str) -> Blob | None:
        """None unless it is part of this agent's assignment."""
        assigned = (self._context.bundle, *self._ask.work_of(agent).inputs_of(agent).values(), self._patch(agent))
        return next((blob for blob in assigned if blob and blob.digest == digest), None)

    def upload_file(self, agent: str, digest: str) -> tuple[Path, Path | None]:
        """A secure sum may be tried any number of times, so each try is written over the one before."""
        name = self._ask.work.options["step"] if self._ask.work.kind == MASKING else self.id_of(agent)
        return self._context.spool.upload(name, agent, digest)

    def note_done(self, agent: str) -> None:
        if model := self._ask.work_of(agent).inputs_of(agent).get("model"):
            self._context.models_held[agent] = model.digest

    def _kept(self, agent: str) -> Stamp:
        # Who was in a secret sample is not stored, so each goes on from whatever it kept last.
        if isinstance(self._ask.who, SecretDraw):
            return Stamp(self._ask.work.round - 1)
        return self._context.attendance.kept.get(agent, Stamp(0))

    def _patch(self, agent: str) -> Blob | None:
        held = self._context.models_held.get(agent)
        return self._ask.work_of(agent).patch_from(held) if held else None

    def _offer(self, blob: Blob, session: Session, is_needless: bool = False) -> pb.Blob:
        """A small blob goes inline unless the agent should have it. If it has not, it can still download it."""
        # What an agent that keeps declining is sent unasked would still count against its owner's budget.
        is_needless = is_needless or self._context.attendance.has_declined(session.name)
        is_inline = blob.size <= INLINE_BYTES and not is_needless and blob.digest not in session.has
        if blob.digest in session.has:
            session.has.remove(blob.digest)
        session.has.append(blob.digest)
        self._tally.bytes_down += blob.size * is_inline
        return pb.Blob(digest=blob.digest, size=blob.size, data=blob.read() if is_inline else b"")


@lru_cache(256)
def _id(job_id: str, digest_of_work: str) -> str:
    return fingerprint(job_id, digest_of_work)
