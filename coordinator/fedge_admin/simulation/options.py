"""What a simulation can be told, beyond the job and its data."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from fedge.exchange.work import TRAIN, Work
from fedge.job import Job
from fedge.seeds import derive_seed
from fedge.settings.schema import AnyCase, Settings

MAX_AGENTS = 100_000
# An agent that drops out comes back this long after the job's patience ran out, if the round still needs it.
OUTAGE_SECONDS = 60.0

_Commas = BeforeValidator(lambda value: value.split(",") if isinstance(value, str) else value)


class Options(Settings):
    agents: int | None = Field(None, ge=1, le=MAX_AGENTS)
    split: str = "iid"
    compare: Annotated[list[Annotated[Literal["pooled", "alone"], AnyCase]], _Commas] = []
    # The coordinator's own, for a method that reads one.
    datasets: dict[str, Path] = {}

    workers: int | None = Field(None, ge=1, le=1024)
    threads: int = Field(1, ge=1, le=1024)
    device: Annotated[str, AnyCase] = Field("auto", pattern=r"^(auto|cpu|cuda(:\d+)?)$")
    ray: str | None = None

    # The chance that an agent misses a round that it was invited to.
    dropout: float = Field(0, ge=0, lt=1)
    # The share of agents that work `slowdown` times slower.
    slow: float = Field(0, ge=0, le=1)
    slowdown: float = Field(10, ge=1, le=1000)
    # Items a second. 0 takes the time that the work really took.
    speed: float = Field(1000, ge=0)
    # Each agent's link, each way, in Mbit/s.
    link: float | None = Field(None, ge=0.001)


class Conditions:
    """Who drops out, and how long work and transfers take on the virtual clock. The job's seed decides."""

    def __init__(self, options: Options, job: Job, agents: list[str]) -> None:
        self._options, self._job = options, job
        ranked = sorted(agents, key=lambda agent: derive_seed(job.seed, "slow", agent))
        self.slow = set(ranked[: round(options.slow * len(agents))])
        # When each agent that has dropped out is back.
        self.back_at: dict[str, float] = {}

    def begin_round(self, number: int) -> None:
        self.back_at = {}

    def note_invitation(self, agent: str, work: Work, now: float) -> None:
        """The moment at which an agent may drop out."""
        chance = derive_seed(self._job.seed, "dropout", work.round, agent) / 2**63 if self._options.dropout else 1
        if work.round and chance < self._options.dropout:
            self.back_at.setdefault(agent, now + self._job.agents.patience + OUTAGE_SECONDS)

    def work_seconds(self, agent: str, work: Work, samples: int, measured: float) -> float:
        train, items = self._job.train, samples
        if work.kind == TRAIN:
            items = train.steps * train.batch_size if train.steps else samples * (train.epochs or 1)
        seconds = items / self._options.speed if self._options.speed else measured
        return seconds * self._options.slowdown if agent in self.slow else seconds

    def link_seconds(self, agent: str, size: int) -> float:
        return size * 8 / (self._options.link * 1e6) if self._options.link else 0.0
