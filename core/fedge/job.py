"""The schema of job.toml."""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, SerializeAsAny, field_validator, model_validator

from fedge.methods import choose_method
from fedge.methods.base import Method
from fedge.settings import AnyCase, Name, Seconds, Settings, parse_toml, validate
from fedge.tasks import BUILT_IN
from fedge.text import listing


class Agents(Settings):
    min: int = Field(2, ge=1)
    per_round: int | None = Field(None, ge=1)
    select: dict[str, str | list[str]] = {}
    grace: Seconds | None = None
    deadline: Annotated[Seconds, Field(gt=0)] | None = None
    # Heartbeats come every two seconds, so less would drop healthy agents.
    patience: Annotated[Seconds, Field(ge=3)] = 10
    stall: Annotated[Seconds, Field(ge=1)] = 600
    max_norm_ratio: float = Field(1000, gt=1)

    @model_validator(mode="after")
    def _cohort_can_reach_quorum(self) -> Self:
        if self.per_round is not None and self.per_round < self.min:
            raise ValueError(f"per_round ({self.per_round}) is below min ({self.min}), so no round could count")
        return self

    def selects(self, labels: dict[str, str]) -> bool:
        return all(
            labels.get(key) in ([wanted] if isinstance(wanted, str) else wanted) for key, wanted in self.select.items()
        )


class Model(Settings):
    weights: str | None = None
    fresh: list[str] = []
    private: list[str] = []
    keep: int | None = Field(None, ge=1)
    checkpoint: int | None = Field(None, ge=1)


class Train(Settings):
    epochs: int | None = Field(None, ge=1)
    steps: int | None = Field(None, ge=1)
    batch_size: int = Field(32, ge=1)
    optimizer: Annotated[Literal["sgd", "adam", "adamw", "rmsprop"], AnyCase] = "sgd"
    lr: float | None = Field(None, ge=0)
    momentum: float = Field(0, ge=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    mixed_precision: bool = False
    loader_workers: int = Field(0, ge=0, le=64)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if self.momentum and self.optimizer.startswith("adam"):
            raise ValueError(f"{self.optimizer} takes no momentum; remove it, or use sgd")
        return self


class Transfer(Settings):
    compression: Annotated[Literal["none"], AnyCase] = "none"


class Evaluate(Settings):
    every: int = Field(1, ge=0)
    agents: Annotated[Literal["cohort", "all"], AnyCase] = "cohort"
    metric: str | None = None
    goal: Annotated[Literal["min", "max"], AnyCase] | None = None

    def is_better(self, value: float, best: float) -> bool:
        is_error = re.search("loss|err|mae|mse|perplexity", self.metric or "")
        return value < best if (self.goal == "min" if self.goal else is_error) else value > best


class Job(Settings):
    name: Name
    task: str
    dataset: Name
    rounds: int = Field(ge=1, le=1_000_000)
    seed: int = 0
    include: list[str] = []
    agents: Agents = Agents()
    model: Model = Model()
    train: Train = Train()
    method: SerializeAsAny[Method] = Field({}, validate_default=True)
    transfer: Transfer = Transfer()
    evaluate: Evaluate = Evaluate()
    params: dict[str, Any] = {}

    @field_validator("task")
    @classmethod
    def _names_a_task(cls, task: str) -> str:
        if task not in BUILT_IN and not re.fullmatch(r"\w+(\.\w+)*:\w+", task):
            built_in = f", or a built-in task ({listing(BUILT_IN, 10)})" if BUILT_IN else ""
            raise ValueError(f"{task!r} is not module:Class, such as 'task:Digits'{built_in}")
        return task

    @field_validator("method", mode="before")
    @classmethod
    def _chosen_by_name(cls, table: Any) -> Any:
        return choose_method(table) if isinstance(table, dict) else table


def parse_job(data: bytes) -> Job:
    return validate(Job, parse_toml(data, "job.toml"), "job.toml")
