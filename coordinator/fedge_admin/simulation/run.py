"""Carries out one job's plan over virtual agents, as the coordinator's runner does over real ones."""

import time
from collections.abc import Callable
from typing import Any

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.exchange import Ask, Replies
from fedge_admin.simulation.exchange import Exchange
from fedge_admin.simulation.fleet import VirtualFleet
from fedge_admin.simulation.options import Conditions, Options
from fedge_admin.simulation.stage import Stage
from fedge_coordinator.rounds.plan import Checkpoint, Commit, Initialise, plan_job
from fedge_coordinator.rounds.record import Tally


class Run:
    def __init__(self, stage: Stage, job: Job, agents: list[str], options: Options) -> None:
        self.job, self.round = job, 0
        self.records: list[dict[str, Any]] = []
        # Round 0, the last round, and the best by the job's metric.
        self.checkpoints: dict[str, Checkpoint] = {}
        self._stage, self._agents, self._scratch = stage, agents, stage.new_scratch()
        self.fleet = VirtualFleet(stage.pool, self._scratch, Conditions(options, job, agents), stage.files.bundle)
        self._tally, self._committed_at = Tally(), (time.monotonic(), 0.0)

    async def play(self, first: Checkpoint | None = None, on_step: Callable[[str], None] = lambda doing: None) -> None:
        """From the start, or from another run's `first` weights. A FedgeError says why the job failed."""
        plan = plan_job(self.job, first, first.blobs["schema"] if first else None, self._scratch.new_file)
        answer: Any = None
        try:
            while True:
                match step := plan.send(answer):
                    case Ask():
                        self.round = step.round
                        on_step(step.kind)
                        answer = await self._ask(step)
                    case Initialise():
                        answer = await self._stage.workshop.initialise(step.schema, step.path)
                    case Commit():
                        answer = self._commit(step)
        except StopIteration:
            return
        except FedgeError as error:
            raise FedgeError(f"round {self.round}: {error}" if self.round else str(error)) from None

    def exported(self) -> tuple[int, dict[str, Blob]]:
        """The round that an export gives, and what a worker needs for it."""
        chosen = self.checkpoints.get("best", self.checkpoints["last"])
        return chosen.round, {"schema": self.checkpoints["first"].blobs["schema"], "model": chosen.blobs["model"]}

    async def _ask(self, ask: Ask) -> Replies:
        job, agents, split = self.job, self._agents, self._stage.population.split
        if ask.kind == "describe" and split and split.deals_items:
            # describe() reads the whole dataset, so every further agent would count it again.
            job, agents = for_one_agent(job), agents[:1]
        return await Exchange(self.fleet, job, agents, ask, self._tally).run()

    def _commit(self, commit: Commit) -> dict[str, Blob]:
        checkpoint, now = commit.checkpoint, (time.monotonic(), self.fleet.now)
        self.checkpoints["last"] = checkpoint
        if checkpoint.round:
            record = self._tally.record(commit, now[0] - self._committed_at[0])
            self.records.append(record | {"virtual_seconds": round(now[1] - self._committed_at[1], 6)})
            self._tally = Tally()
        else:
            self.checkpoints["first"] = checkpoint
        if (best := checkpoint.memo.get("best")) and best["round"] == checkpoint.round:
            self.checkpoints["best"] = checkpoint
        self._committed_at = now
        self.fleet.away.clear()
        committed = [blob for each in self.checkpoints.values() for blob in each.blobs.values()]
        self._scratch.keep_only([*committed, *self.fleet.blobs_in_use()])
        return dict(checkpoint.blobs)


def for_one_agent(job: Job) -> Job:
    rules = job.agents.model_copy(update={"min": 1, "per_round": None, "grace": None, "deadline": None})
    return job.model_copy(update={"agents": rules})
