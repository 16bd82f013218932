"""Carries out one job's plan over virtual agents, as the coordinator's runner does over real ones."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Replies, Reply
from fedge.exchange.script import Ask, Compute
from fedge.exchange.who import Sample
from fedge.exchange.work import DESCRIBE
from fedge.job import Job
from fedge_admin.simulation.exchange import Exchange
from fedge_admin.simulation.fleet import VirtualFleet
from fedge_admin.simulation.options import Conditions, Options
from fedge_admin.simulation.stage import Stage
from fedge_coordinator.rounds.plan import Checkpoint, Commit, plan_job
from fedge_coordinator.rounds.privacy.budget import Spend, privacy_view
from fedge_coordinator.rounds.privacy.protection import Protection
from fedge_coordinator.rounds.record import Tally


class Run:
    def __init__(self, stage: Stage, job: Job, agents: list[str], options: Options) -> None:
        self.job, self.round, self._datasets = job, 0, options.datasets
        self.records: list[dict[str, Any]] = []
        self.evaluations: Sequence[Reply] = ()
        # Round 0, the last round, and the best by the job's metric.
        self.checkpoints: dict[str, Checkpoint] = {}
        self._stage, self._agents, self._scratch = stage, agents, stage.new_scratch()
        self.fleet = VirtualFleet(stage, job.privacy, self._scratch, Conditions(options, job, agents))
        self._tally, self._committed_at = Tally(), (time.monotonic(), 0.0)

    async def play(self, first: Checkpoint | None = None, on_step: Callable[[str], None] = lambda kind: None) -> str:
        """From the start, or from another run's `first` weights. Returns why it is complete, or raises FedgeError."""
        new_file = self._scratch.new_file
        protection = Protection(self.job, new_file, rehearsal=True)
        schema = first.blobs["schema"] if first else None
        plan = plan_job(self.job, first, schema, new_file, protection, self.fleet.attendance)
        answer: Any = None
        try:
            while True:
                match step := plan.send(answer):
                    case Ask():
                        self.round = step.work.round
                        on_step(step.work.kind)
                        answer = await self._ask(step)
                    case Compute():
                        answer = await self._stage.local_worker.compute(step, self._datasets)
                    case Commit():
                        answer = self._commit(step)
        except StopIteration as end:
            return str(end.value)
        except FedgeError as error:
            raise FedgeError(f"round {self.round}: {error}" if self.round else str(error)) from None

    def privacy(self) -> dict[str, Any]:
        terms = self.records[-1].get("privacy") if self.records else None
        own = Spend(terms["noise"], terms["sampling"], len(self.records)) if terms else None
        return privacy_view(self.job, own, [own] if own else [])

    def exported(self) -> tuple[int, dict[str, Blob]]:
        """The round that an export gives, and what a worker needs for it."""
        chosen = self.checkpoints.get("best", self.checkpoints["last"])
        return chosen.round, {"schema": self.checkpoints["first"].blobs["schema"], "model": chosen.blobs["model"]}

    async def _ask(self, ask: Ask) -> Replies:
        if ask.work.kind == DESCRIBE and self.fleet.sole_describer:
            ask = replace(ask, who=Sample(len(self._agents)))
        return await Exchange(self.fleet, self.job, self._agents, ask, self._tally).run()

    def _commit(self, commit: Commit) -> dict[str, Blob]:
        checkpoint, now = commit.checkpoint, (time.monotonic(), self.fleet.now)
        self.checkpoints["last"] = checkpoint
        if checkpoint.round:
            record = self._tally.record(commit, now[1] - self._committed_at[1])
            wall_seconds = round(now[0] - self._committed_at[0], 6)
            self.records.append(record | {"seconds": wall_seconds, "virtual_seconds": record["seconds"]})
            self.evaluations = commit.evaluations
            self._tally = Tally()
        else:
            self.checkpoints["first"] = checkpoint
        if (best := checkpoint.memo.get("best")) and best["round"] == checkpoint.round:
            self.checkpoints["best"] = checkpoint
        self._committed_at = now
        self.fleet.conditions.begin_round(checkpoint.round + 1)
        committed = [blob for each in self.checkpoints.values() for blob in each.blobs.values()]
        self._scratch.keep_only([*committed, *self.fleet.blobs_in_use(), *(each.payload for each in self.evaluations)])
        return dict(checkpoint.blobs)


class _Alone(Job):
    def quorum(self, population: int = 0) -> int:
        return 1


def for_one_agent(job: Job) -> Job:
    """One agent's sum would be its update, so there is no secure aggregation."""
    agents = job.agents.model_copy(update={"deadline": None, "per_round": None})
    privacy = job.privacy.model_copy(update={"secure_aggregation": False})
    tables: dict[str, Any] = dict(job) | {"agents": agents, "privacy": privacy}
    return _Alone.model_construct(job.model_fields_set, **tables)
