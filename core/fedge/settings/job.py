"""The tables of job.toml, all but `[method]`, whose keys are its method's."""

import math
import re
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from fedge.settings.privacy import Privacy
from fedge.settings.schema import AnyCase, Name, Seconds, Settings

# A word that ends in one of these names an error: "logloss" and "rmse" do, and "terrain" does not.
_ERROR = re.compile("(loss|err|errors?|mae|mse|perplexity|distance)(?![a-z])")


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


class ModelSettings(Settings):
    weights: str | None = None
    fresh: list[str] = []
    private: list[str] = []
    keep: int | None = Field(None, ge=1)
    checkpoint: int | None = Field(None, ge=1)


class Train(Settings):
    epochs: int | None = Field(None, ge=1)
    steps: int | None = Field(None, ge=1)
    batch_size: int = Field(32, ge=1)
    optimizer: Annotated[Literal["sgd", "damped_sgd", "adam", "adamw", "rmsprop"], AnyCase] = "sgd"
    lr: float | None = Field(None, ge=0)
    momentum: float = Field(0, ge=0, lt=1)
    weight_decay: float = Field(0, ge=0)
    schedule: Annotated[Literal["constant", "cosine", "linear", "step"], AnyCase] = "constant"
    warmup: int = Field(0, ge=0)
    decay: float | None = Field(None, gt=0, le=1)
    decay_every: int | None = Field(None, ge=1)
    keep_optimizer: bool = False
    mixed_precision: bool = False
    loader_workers: int = Field(0, ge=0, le=64)

    @model_validator(mode="after")
    def _settings_agree(self) -> Self:
        if self.epochs and self.steps:
            raise ValueError("give epochs or steps, not both")
        if self.momentum and self.optimizer.startswith("adam"):
            raise ValueError(f"{self.optimizer} takes no momentum; remove it, or use sgd")
        if (self.schedule == "step") != bool(self.decay) or (self.decay_every and not self.decay):
            raise ValueError("schedule = 'step' needs decay, such as 0.9; other schedules take no decay or decay_every")
        return self

    @property
    def is_scheduled(self) -> bool:
        return self.schedule != "constant" or self.warmup > 0

    def lr_scale(self, number: int, rounds: int) -> float:
        """What multiplies the learning rate in that round. It is never zero, so no round is wasted."""
        if number <= self.warmup:
            return number / (self.warmup + 1)
        done = number - self.warmup - 1
        if self.decay:
            return self.decay ** (done // (self.decay_every or 1))
        fraction = done / (rounds - self.warmup)
        return {"cosine": (1 + math.cos(math.pi * fraction)) / 2, "linear": 1 - fraction}.get(self.schedule, 1.0)


class Evaluate(Settings):
    every: int = Field(1, ge=0)
    agents: Annotated[Literal["cohort", "all"], AnyCase] = "cohort"
    metric: str | None = None
    goal: Annotated[Literal["min", "max"], AnyCase] | None = None
    patience: int | None = Field(None, ge=1)
    min_delta: float = Field(0, ge=0)
    target: float | None = None
    loss_below: float | None = None
    loss_change_below: float | None = Field(None, gt=0)

    @model_validator(mode="after")
    def _can_stop(self) -> Self:
        if self.patience or self.target is not None:
            if not self.metric:
                raise ValueError("patience and target need a metric, such as metric = 'accuracy'")
            if not self.every and not self.metric.startswith("train_"):
                raise ValueError(f"with every = 0, {self.metric} is only known at the end, too late to stop early")
        if self.min_delta and not self.patience:
            raise ValueError("min_delta needs patience")
        return self

    def gain(self, value: float, over: float) -> float:
        """How much better `value` is; negative if it is worse."""
        is_error = _ERROR.search(re.sub("(?<=[a-z])(?=[A-Z])", "_", self.metric or "").lower())
        return over - value if (self.goal == "min" if self.goal else is_error) else value - over


class Transfer(Settings):
    compression: Annotated[Literal["none", "auto", "float16", "fedpaq"], AnyCase] = "none"
    bits: int | None = Field(None, ge=2, le=16)

    @model_validator(mode="after")
    def _bits_are_fedpaqs(self) -> Self:
        if self.bits and self.compression != "fedpaq":
            raise ValueError("bits goes with compression = 'fedpaq'")
        return self


class JobSettings(Settings):
    name: Name
    task: str
    dataset: Name
    rounds: int = Field(ge=1, le=1_000_000)
    seed: int = 0
    include: list[str] = []
    agents: Agents = Agents()
    model: ModelSettings = ModelSettings()
    train: Train = Train()
    transfer: Transfer = Transfer()
    privacy: Privacy = Privacy()
    evaluate: Evaluate = Evaluate()
    params: dict[str, Any] = {}

    @property
    def samples_in_secret(self) -> bool:
        """A secure sum needs enough agents, so who is in it depends on who else was drawn, and earns nothing."""
        return self.privacy.is_differential and bool(self.agents.per_round) and not self.privacy.secure_aggregation
