"""Carries out one job's plan. All that it holds can be rebuilt from the last commit, which is how it recovers."""

import asyncio
import logging
import math
import shutil
import time
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedge import text
from fedge.blob import INLINE_BYTES, Blob
from fedge.daemon.logs import about
from fedge.daemon.threads import in_thread
from fedge.errors import FedgeError
from fedge.exchange.reply import Replies
from fedge.exchange.script import Ask, Compute, Computed
from fedge.exchange.work import TRAIN
from fedge.job import Job
from fedge.tensors.layout import Layout
from fedge.worker_messages import Request
from fedge_coordinator import metrics
from fedge_coordinator.live.assignments import JobContext
from fedge_coordinator.live.exchange import Exchange
from fedge_coordinator.live.fleet import Fleet
from fedge_coordinator.live.in_use import OF_EVERY_ROUND, InUse
from fedge_coordinator.live.job_log import JobLog
from fedge_coordinator.live.local_worker import LocalWorker
from fedge_coordinator.live.spool import Spool
from fedge_coordinator.rounds.attendance import Attendance
from fedge_coordinator.rounds.disk_space import round_bytes
from fedge_coordinator.rounds.plan import Commit, Plan, Step, plan_job
from fedge_coordinator.rounds.privacy.budget import Spend, epsilon
from fedge_coordinator.rounds.privacy.protection import Protection
from fedge_coordinator.rounds.record import Tally
from fedge_coordinator.rounds.round_zero import INITIALISE
from fedge_coordinator.store.blobs import Damaged
from fedge_coordinator.store.database import is_from_a_plug_in, storage_trouble
from fedge_coordinator.store.jobs import JobStore, StoredJob

log = logging.getLogger(__name__)

_RETRY_SECONDS = 2.0
# Left free for the database, so that a job can still be aborted and an agent revoked.
_RESERVE_BYTES = 4 * 2**20


class NoRoom(OSError):
    """The next exchange would not fit on the disk."""


@dataclass(frozen=True)
class Facilities:
    store: JobStore
    fleet: Fleet
    local_worker: LocalWorker
    job_log: JobLog
    spool: Path


class JobRunner:
    def __init__(self, stored: StoredJob, facilities: Facilities) -> None:
        self.stored = stored
        # The round in progress; 0 until the first weights are committed.
        self.round = 0
        self._attendance = Attendance()
        self._with = facilities
        self._exchange: Exchange | None = None
        self._doing, self._trouble = "starting", ""
        self._tally, self._committed_at = Tally(), time.time()
        self._in_use = InUse(facilities.store, stored.id)

    @cached_property
    def job(self) -> Job:
        """Read once it runs, so that a method that is no longer installed fails this job alone."""
        return self.stored.job()

    @cached_property
    def _layout(self) -> Layout:
        return Layout.read(self._in_use.blobs["model"])

    def status(self) -> tuple[str, str]:
        """The job's state, and one sentence on what it waits for."""
        fleet, where = self._with.fleet, f"round {self.round}: " if self.round else ""
        if self._trouble:
            return "paused", f"{self._trouble}; the job goes on by itself once that is mended"
        if not fleet.settled.is_set():
            return "waiting", f"the coordinator restarted; giving {text.listing(fleet.expected)} time to reconnect"
        if exchange := self._exchange:
            is_moving = exchange.gather.working or exchange.gather.is_over
            return "running" if is_moving else "waiting", where + exchange.reason()
        return "running", where + self._doing

    async def run(self) -> str:
        """Go on from the last commit until the job ends, and return how. Storage trouble only pauses it."""
        await self._with.fleet.settled.wait()
        while True:
            try:
                if self._trouble:
                    # Or the agents would deliver the round over and over, for as long as the bucket is away.
                    await in_thread(self._with.store.check)
                state, reason = await self._play_to_the_end()
                await in_thread(self._with.store.set_state, self.stored.id, state, reason)
                return f"{state}: {reason}"
            except Exception as error:
                trouble = str(error) if isinstance(error, NoRoom) else storage_trouble(error) or repr(error)
                if not self._trouble:
                    self._with.job_log.add(self.stored.id, "coordinator", f"paused: {trouble}", self.round)
                self._trouble = trouble
                await asyncio.sleep(_RETRY_SECONDS)

    def holds_update_of(self, agent: str) -> bool:
        """Whether an exchange that has closed put this agent's update into the uncommitted round."""
        return agent in self._attendance.answered

    def resting(self) -> dict[str, str]:
        """Why each agent that rests does. In a secret sample, that would show that it had been drawn."""
        resting = self._attendance.resting()
        return {} if resting and self.job.samples_in_secret else resting

    async def _play_to_the_end(self) -> tuple[str, str]:
        try:
            plan, context = await in_thread(self._load)
            step = await in_thread(self._advance, plan, None)
            while not isinstance(step, str):
                answer = await (self._ask(step, context) if isinstance(step, Ask) else self._compute(step))
                # Always in a thread: an exchange may close at once, and the loop must get its turn between two.
                step = await in_thread(self._advance, plan, answer)
        except Exception as error:
            if storage_trouble(error):
                raise
            return "failed", await in_thread(self._why_it_failed, error)
        finally:
            for lingering in [each for each in self._with.fleet.exchanges if each.context.id == self.stored.id]:
                lingering.end()
        return "completed", step

    def _why_it_failed(self, error: Exception) -> str:
        try:
            # Devices that were sent a damaged model can only say that their downloads failed.
            self._in_use.check()
        except Damaged as damage:
            error = damage
        where = f"round {self.round}: " if self.round else ""
        if isinstance(error, FedgeError):
            return str(error) if isinstance(error, Damaged) else f"{where}{error}"
        log.error("job %s hit an unexpected exception", self.stored.id, exc_info=error)
        advice = "see the coordinator's log, then `fedge job resume`"
        if isinstance(error, OSError) and is_from_a_plug_in(error):
            return f"{where}the method {self.job.method.name} raised {type(error).__name__}: {error}; {advice}"
        return f"a fault in fedge ({error!r}); {advice}"

    def _check_in_mid_exchange(self) -> Awaitable[None]:
        return self._in_use.check_in_background(self._fail_exchange)

    def _fail_exchange(self, error: Exception) -> None:
        """Between exchanges, the next step checks for itself."""
        if self._exchange:
            self._exchange.fail(error)

    def _load(self) -> tuple[Plan, JobContext]:
        store, job_id = self._with.store, self.stored.id
        for name in self.job.method.datasets:
            self._with.local_worker.find_dataset(name)
        self._in_use = InUse(store, job_id)
        first = store.blobs(job_id, 0, OF_EVERY_ROUND)
        last, self._committed_at = store.last_commit(job_id) or (None, time.time())
        self._in_use.go_on_from(last.round if last else 0, {**first, **(last.blobs if last else {})})
        self._tally, self._attendance = Tally(), Attendance(store.each_record(job_id))
        self._spool = Spool(self._with.spool / job_id)
        context = JobContext(
            job_id, self.job, first["bundle"], self._spool, self._attendance, self._log, self._check_in_mid_exchange
        )
        if (rules := self.job.privacy).is_differential:
            metrics.EPSILON.labels(self.job.name).set(epsilon(store.spent(job_id).values(), rules.delta))
            metrics.EPSILON_BUDGET.labels(self.job.name).set(rules.epsilon or math.inf)
        protection = Protection(self.job, self._spool.new_file, self._spent_elsewhere)
        return plan_job(
            self.job, last, first.get("schema"), self._spool.new_file, protection, self._attendance
        ), context

    def _spent_elsewhere(self) -> list[Spend]:
        return [spend for job_id, spend in self._with.store.spent(self.stored.id).items() if job_id != self.stored.id]

    def _advance(self, plan: Plan, answer: Any) -> Ask | Compute | str:
        """Run the plan, committing what it says to, until it needs agents or a worker, or says why it is complete."""
        with self._phase("reduce", "combining the replies"):
            self._in_use.check()
            step = _next_step(plan, answer)
        while isinstance(step, Commit):
            with self._phase("commit", "saving it"), self._in_use.lock:
                stored = self._commit(step)
            step = _next_step(plan, stored)
        return step

    def _commit(self, commit: Commit) -> dict[str, Blob]:
        number, now = commit.checkpoint.round, time.time()
        record = self._tally.record(commit, max(0.0, now - self._committed_at))
        stored = self._with.store.commit(self.stored.id, self.job, commit.checkpoint, record)
        self._committed_at = now
        if number:
            self._tally = Tally()
            metrics.count_round(self.job.name, record)
            # Rounds of milliseconds would flood the journal.
            if record["seconds"] > 0.1 or number % 100 == 0:
                cohort = text.count(len(record["agents"]), "agent") if record["agents"] else "a secret sample"
                message = "job %s: round %d committed with %s"
                log.info(message, self.stored.id, number, cohort, extra=about(self.stored.id, number))
        else:
            self._with.job_log.add(self.stored.id, "coordinator", "first weights committed")
            # With what a warm start brought at submit.
            stored = self._with.store.blobs(self.stored.id, 0)
        self._spool.turn_over()
        self._in_use.go_on_from(number, stored)
        return stored

    async def _ask(self, ask: Ask, context: JobContext) -> Replies:
        self.round = ask.work.round
        exchange = Exchange(self._with.fleet, context, ask, self._tally)
        self._check_room(exchange)
        self._exchange, self._trouble = exchange, ""
        try:
            with self._phase(ask.work.kind, "combining the replies"):
                replies = await exchange.run()
        finally:
            self._exchange = None
        self._tally.add_exchange(ask, replies)
        return replies

    async def _compute(self, step: Compute) -> Computed:
        is_first = step.kind == INITIALISE
        doing = "building the first weights" if is_first else f"{step.kind}, on the coordinator"
        with self._phase(INITIALISE if is_first else "reduce", doing):
            wanted = ("bundle", "weights") if is_first else ("bundle",)
            inputs = {**step.inputs, **await in_thread(self._with.store.blobs, self.stored.id, 0, wanted)}
            request = Request(step.kind, step.round, dict(step.options))
            report = await self._with.local_worker.run(
                self.stored, request, inputs, step.path, step.dataset, step.more_outputs
            )
            return await in_thread(step.collect, report.metrics)

    def _check_room(self, exchange: Exchange) -> None:
        want, job = exchange.ask.want, self.job
        is_training = exchange.ask.work.kind == TRAIN and job.method.trains_a_network
        each = self._layout.size if is_training else want.most_bytes if want.is_bulky else 0
        if each <= INLINE_BYTES and not self._trouble:
            return
        able = max(len(exchange.candidates()), job.quorum())
        cohort = min(able, job.agents.per_round or able)
        if is_training:
            needed = round_bytes(job, self._layout, cohort) + _RESERVE_BYTES
        else:
            needed = (cohort + job.method.models_written(cohort)) * each + _RESERVE_BYTES
        if (free := shutil.disk_usage(self._with.spool).free + self._spool.used_bytes()) < needed:
            raise NoRoom(
                f"the coordinator's disk is too full: a round of {cohort} updates needs {text.size(needed)}, and "
                f"{text.size(free)} is free. Free some space, or lower [agents] per_round"
            )

    def _log(self, agent: str, line: str) -> None:
        self._with.job_log.add(self.stored.id, agent, f"round {self.round}: {line}", self.round)
        # What went inline has no download before which to check it.
        self._check_in_mid_exchange()

    @contextmanager
    def _phase(self, name: str, doing: str) -> Iterator[None]:
        self._doing, started = doing, time.monotonic()
        yield
        seconds = time.monotonic() - started
        # The time taken to combine a secret sample would tell its size.
        if not self.job.samples_in_secret:
            metrics.PHASE_SECONDS.labels(name).observe(seconds)
        if name in ("reduce", "commit", "initialise"):
            self._tally.coordinator_seconds += seconds


def _next_step(plan: Plan, answer: Any) -> Step | str:
    try:
        return plan.send(answer)
    except StopIteration as end:
        return str(end.value)
