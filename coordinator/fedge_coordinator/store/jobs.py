"""Jobs, their rounds and their blobs. A round commits in one transaction, after its files are durable."""

import json
import secrets
import time
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

from sqlalchemy import Connection, bindparam, delete, func, insert, select, update

from fedge.blob import Blob
from fedge.errors import BadInput, FedgeError
from fedge.job import Job
from fedge.settings.schema import validate
from fedge.text import listing, suggest, timestamp
from fedge_coordinator.rounds.plan import HISTORY, Checkpoint
from fedge_coordinator.rounds.privacy.budget import Spend, epsilon
from fedge_coordinator.rounds.stopping import with_fresh_patience
from fedge_coordinator.store import deletions, ledger
from fedge_coordinator.store.blobs import BlobStore, Damaged, Key
from fedge_coordinator.store.damage import explain_job
from fedge_coordinator.store.database import write_audit
from fedge_coordinator.store.tables import blobs, jobs, logs, rounds

MAX_LOG_LINES = 10_000
# Among a warm start's files: the id of the job that its weights come from.
SOURCE = "source"
# Without `[model] keep`, as many of the latest rounds are kept as fit in this, but from 2 to 20.
KEPT_BYTES = 512 * 2**20

_RECORDS_AT_ONCE = 100
_LAST_ROUND = 2**31 - 1

_ADD_ROUND = insert(rounds)
_IS_COLLECTED = (
    (blobs.c.owner == bindparam("id"))
    & blobs.c.version.between(1, bindparam("newest"))
    & (blobs.c.version != bindparam("best"))
    & (blobs.c.version % bindparam("checkpoint") != 0)
)
# Two statements, since SQLite has RETURNING only from 3.35.
_FIND_COLLECTED, _COLLECT = select(blobs.c.file).where(_IS_COLLECTED), delete(blobs).where(_IS_COLLECTED)


@dataclass(frozen=True)
class StoredJob:
    number: int
    id: str
    name: str
    settings: str
    hash: str
    # running, paused, completed, failed or aborted.
    state: str
    reason: str
    submitted: float
    submitted_by: str

    def job(self) -> Job:
        return validate(Job, json.loads(self.settings), f"job {self.id}")


class JobStore:
    def __init__(self, blob_store: BlobStore) -> None:
        self._database, self._blobs = blob_store.database, blob_store

    def add(self, job: Job, files: Mapping[str, Blob], who: str) -> StoredJob:
        """`files` are its "bundle" and what a warm start brings. They are kept with round 0."""
        job_id = secrets.token_hex(4)
        saved = self._blobs.save(job_id, 0, files)
        row = {"id": job_id, "name": job.name, "settings": job.model_dump_json(exclude_unset=True, by_alias=True)}
        details = {"hash": files["bundle"].digest, "submitted": time.time(), "submitted_by": who}
        with self._database.transaction() as connection:
            connection.execute(insert(jobs), {**row, **details, "state": "running", "reason": ""})
            saved.add_to(connection)
            if job.privacy.is_differential:
                ledger.open_entry(connection, job_id, files[SOURCE].read().decode() if SOURCE in files else None)
            write_audit(connection, who, "job submit", job_id, f"{job.name}, hash {files['bundle'].digest}")
        return self.find(job_id)

    def all(self) -> list[StoredJob]:
        return [StoredJob(*row) for row in self._database.rows(select(jobs).order_by(jobs.c.number))]

    def count_by_state(self) -> dict[str, int]:
        return dict(self._database.rows(select(jobs.c.state, func.count()).group_by(jobs.c.state)))

    def find(self, id_or_name: str) -> StoredJob:
        matching = select(jobs).where((jobs.c.id == id_or_name) | (jobs.c.name == id_or_name))
        for row in self._database.rows(matching.order_by(jobs.c.id != id_or_name, jobs.c.number.desc()).limit(1)):
            return StoredJob(*row)
        if when := deletions.time_of(self._database, id_or_name):
            raise BadInput(f"job {id_or_name} was deleted at {timestamp(when)}")
        raise BadInput(f"there is no job {id_or_name!r}; {suggest(id_or_name, {job.name for job in self.all()})}")

    def set_state(self, job_id: str, state: str, reason: str, who: str = "", action: str = "") -> None:
        with self._database.transaction() as connection:
            connection.execute(update(jobs).where(jobs.c.id == job_id).values(state=state, reason=reason))
            if action:
                write_audit(connection, who, action, job_id)

    def resume_anew(self, stored: StoredJob, total: int, from_round: int | None, who: str) -> None:
        """Set a job that is not running to go on, even if it stopped early: until a new `total`, or `from_round`."""
        if from_round is not None:
            self.check_kept(stored.id, from_round)
            self.blobs(stored.id, from_round)
        start = self._newest(stored.id, through=_LAST_ROUND if from_round is None else from_round)
        done, memo = (start.round, json.loads(start.memo)) if start else (0, {})
        values = json.loads(stored.settings)
        if (total := total or values["rounds"]) <= done:
            if from_round is not None:
                raise BadInput(f"from round {done}, none of {total} is left to do; give a larger total with --rounds")
            raise BadInput(f"--rounds is the new total, and job {stored.id} has done {done} already")
        self._check_can_be_redone(stored, done)
        settings = json.dumps(values | {"rounds": total})
        replace(stored, settings=settings).job()
        # The round that was the best at an earlier one may have been collected since.
        if memo.get("best") and memo["best"]["round"] not in self.kept_rounds(stored.id):
            del memo["best"]
        of_the_job = rounds.c.job == stored.id
        with self._database.in_bulk(), self._database.transaction() as connection:
            connection.execute(delete(rounds).where(of_the_job, rounds.c.round > done))
            dropped = self._blobs.remove(connection, stored.id, blobs.c.version > done)
            ledger.rewind(connection, stored.id, done)
            fresh = json.dumps(with_fresh_patience(memo))
            connection.execute(update(rounds).where(of_the_job, rounds.c.round == done).values(memo=fresh))
            changes = {"settings": settings, "state": "running", "reason": ""}
            connection.execute(update(jobs).where(jobs.c.id == stored.id).values(changes))
            detail = f"until round {total}" + ("" if from_round is None else f", from round {done}")
            write_audit(connection, who, "job resume", stored.id, detail)
        self._blobs.discard(dropped)

    def check_kept(self, job_id: str, number: int) -> None:
        if number not in (kept := self.kept_rounds(job_id)):
            others = listing(map(str, reversed(kept)), 25)
            raise BadInput(f"the model of round {number} is not kept; these rounds are: {others or 'none'}")

    def delete(self, chosen: Sequence[StoredJob], who: str) -> None:
        """None may be running. Their privacy accounts stay."""

        def delete_rows(connection: Connection) -> None:
            for stored in chosen:
                for column in (rounds.c.job, logs.c.job, jobs.c.id):
                    connection.execute(delete(column.table).where(column == stored.id))
                write_audit(connection, who, "job delete", stored.id, stored.name)

        self._blobs.delete([stored.id for stored in chosen], delete_rows)

    def was_deleted(self, job_id: str) -> bool:
        return deletions.time_of(self._database, job_id) is not None

    def last_active(self) -> dict[str, float]:
        """When each job was last submitted, committed to or spoken of in its log."""
        times = dict(self._database.rows(select(jobs.c.id, jobs.c.submitted)))
        for job, time_of in ((rounds.c.job, rounds.c.committed), (logs.c.job, logs.c.time)):
            latest = dict(self._database.rows(select(job, func.max(time_of)).group_by(job)))
            times = {key: max(when, latest.get(key, when)) for key, when in times.items()}
        return times

    def stored_bytes(self) -> dict[str, int]:
        """Of each job's blobs. One that several rounds share counts once."""
        distinct = select(blobs.c.owner, blobs.c.digest, blobs.c.size).distinct().subquery()
        sums = self._database.rows(select(distinct.c.owner, func.sum(distinct.c.size)).group_by(distinct.c.owner))
        return {owner: int(size) for owner, size in sums}

    def commit(self, job_id: str, job: Job, checkpoint: Checkpoint, record: Mapping[str, Any]) -> dict[str, Blob]:
        """Also collects old rounds' blobs. The primary key refuses a second commit of one round."""
        saved = self._blobs.save(job_id, checkpoint.round, checkpoint.blobs)
        row = {"job": job_id, "round": checkpoint.round, "committed": time.time()}
        with self._database.transaction() as connection:
            connection.execute(_ADD_ROUND, {**row, "record": json.dumps(record), "memo": json.dumps(checkpoint.memo)})
            saved.add_to(connection)
            if "privacy" in record:
                ledger.charge(connection, job_id, checkpoint.round, record["privacy"])
            collected = _collect(connection, job_id, job, checkpoint)
        self._blobs.discard(collected)
        return saved.blobs

    def spent(self, job_id: str) -> dict[str, Spend]:
        return ledger.spent(self._database, job_id)

    def last_commit(self, job_id: str) -> tuple[Checkpoint, float] | None:
        """The newest checkpoint, and when it was made."""
        row = self._newest(job_id)
        return row and (Checkpoint(row.round, self.blobs(job_id, row.round), json.loads(row.memo)), row.committed)

    def progress(self, job_id: str) -> tuple[int, dict[str, Any]] | None:
        """The newest checkpoint's round and memo, without its blobs."""
        newest = self._newest(job_id)
        return newest and (newest.round, json.loads(newest.memo))

    def blobs(self, job_id: str, number: int, only: Collection[str] | None = None) -> dict[str, Blob]:
        try:
            return self._blobs.get(job_id, number, only)
        except Damaged as damage:
            raise Damaged(damage.key, ". ".join(explain_job(self._blobs, damage))) from None

    def hold(self) -> AbstractContextManager[None]:
        """No file goes meanwhile, even if its round is collected or its job deleted."""
        return self._blobs.holds.hold()

    def kept_rounds(self, job_id: str) -> list[int]:
        kept = select(blobs.c.version).where(blobs.c.owner == job_id, blobs.c.name == "model")
        return [row.version for row in self._database.rows(kept.order_by(blobs.c.version))]

    def records(self, job_id: str, after: int = 0, through: int = _LAST_ROUND) -> list[dict[str, Any]]:
        return list(self.each_record(job_id, after, through))

    def each_record(self, job_id: str, after: int = 0, through: int = _LAST_ROUND) -> Iterator[dict[str, Any]]:
        return map(json.loads, self.record_texts(job_id, after, through))

    def record_texts(self, job_id: str, after: int, through: int) -> Iterator[str]:
        """As JSON. Read a page at a time, since a long job's take much memory together."""
        in_order = select(rounds.c.round, rounds.c.record).where(rounds.c.job == job_id).order_by(rounds.c.round)
        while after < through:
            page = self._database.rows(
                in_order.where(rounds.c.round.between(after + 1, through)).limit(_RECORDS_AT_ONCE)
            )
            yield from (row.record for row in page)
            after = page[-1].round if page else through

    def last_counted(self, job_id: str, through: int = _LAST_ROUND) -> dict[str, int]:
        """For each agent, the last round that its update went into."""
        return {agent: record["round"] for record in self.each_record(job_id, 0, through) for agent in record["agents"]}

    def earlier_rounds(self, job_id: str) -> list[dict[str, Any]]:
        """Those of the jobs that this one was warm-started from, oldest first."""
        history = self.blobs(job_id, 0, [HISTORY]).get(HISTORY)
        return list(json.loads(history.read())) if history else []

    def add_logs(self, lines: Sequence[Mapping[str, Any]]) -> None:
        with self._database.transaction() as connection:
            connection.execute(insert(logs), lines)
            for job_id in {line["job"] for line in lines}:
                newest_first = select(logs.c.id).where(logs.c.job == job_id).order_by(logs.c.id.desc())
                too_old = newest_first.offset(MAX_LOG_LINES).limit(1).scalar_subquery()
                connection.execute(delete(logs).where(logs.c.job == job_id, logs.c.id <= func.coalesce(too_old, 0)))

    def logs(self, job_id: str, after: int) -> list[Any]:
        return self._database.rows(select(logs).where(logs.c.job == job_id, logs.c.id > after).order_by(logs.c.id))

    def check(self) -> None:
        self._blobs.check()

    def _check_can_be_redone(self, stored: StoredJob, after: int) -> None:
        """Sound rounds are not given up unless the privacy budget can pay for them again."""
        rules, spent = stored.job().privacy, self.spent(stored.id)
        if not (rules.epsilon and stored.id in spent):
            return
        later = [Key(stored.id, number, "model") for number in self.kept_rounds(stored.id) if number > after]
        if newest := max((key.version for key in later if not self._blobs.damage_of(key)), default=0):
            again = Spend(spent[stored.id].noise, spent[stored.id].sampling, newest - after)
            if epsilon([*spent.values(), again], rules.delta) > rules.epsilon:
                raise FedgeError(
                    f"job {stored.id} has too little privacy budget left to do the rounds after {after} again, so "
                    f"they are kept. To use round {after}, export or promote it with --round {after}"
                )

    def _newest(self, job_id: str, through: int = _LAST_ROUND) -> Any:
        theirs = select(rounds).where(rounds.c.job == job_id, rounds.c.round <= through)
        newest = theirs.order_by(rounds.c.round.desc()).limit(1)
        return next(iter(self._database.rows(newest)), None)


def _collect(connection: Connection, job_id: str, job: Job, checkpoint: Checkpoint) -> Sequence[str | None]:
    round_bytes = sum(blob.size for blob in checkpoint.blobs.values())
    keep = job.model.keep or min(20, max(2, KEPT_BYTES // round_bytes))
    best = (checkpoint.memo.get("best") or {}).get("round", 0)
    newest, every = max(0, checkpoint.round - keep), min(job.model.checkpoint or 2**30, 2**30)
    rule = {"id": job_id, "newest": newest, "best": best, "checkpoint": every}
    if files := connection.scalars(_FIND_COLLECTED, rule).all():
        connection.execute(_COLLECT, rule)
    return files
