"""`[privacy]`, in job.toml and in agent.toml."""

from typing import Self

from pydantic import Field, model_validator

from fedge.settings.schema import Settings

# Of two agents, each could work out the other's part from the sum.
SMALLEST_COHORT = 3
FACTS_ESCAPE = (
    "what describe() returns, such as class names and column statistics, is not covered by differential privacy; "
    "move it to [params], or set [privacy] public_facts = true if it is no secret"
)


class Privacy(Settings):
    """What a job promises."""

    secure_aggregation: bool = False
    min_cohort: int = Field(SMALLEST_COHORT, ge=SMALLEST_COHORT, le=10_000)
    epsilon: float | None = Field(None, ge=0.01, le=1e6)
    noise: float | None = Field(None, ge=0.01, le=1e6)
    delta: float = Field(1e-6, ge=1e-12, le=1e-3)
    clip: float = Field(1, ge=1e-9, le=1e9)
    public_facts: bool = False

    @model_validator(mode="after")
    def _no_key_is_idle(self) -> Self:
        given = self.model_fields_set
        if "min_cohort" in given and not self.secure_aggregation:
            raise ValueError("min_cohort needs secure_aggregation = true")
        if not self.is_differential and (idle := given & {"clip", "delta", "public_facts"}):
            raise ValueError(f"{min(idle)} needs epsilon or noise")
        return self

    @property
    def is_differential(self) -> bool:
        return bool(self.epsilon or self.noise)

    @property
    def is_on(self) -> bool:
        return self.secure_aggregation or self.is_differential


class Demands(Settings):
    """What a device's owner asks of every job."""

    secure_aggregation: bool = False
    min_cohort: int | None = Field(None, ge=SMALLEST_COHORT)
    max_epsilon: float | None = Field(None, gt=0)

    def refusal(self, job: Privacy) -> str | None:
        if (self.secure_aggregation or self.min_cohort) and not job.secure_aggregation:
            return "its owner requires [privacy] secure_aggregation = true"
        if self.min_cohort and job.min_cohort < self.min_cohort:
            return f"its owner requires [privacy] min_cohort = {self.min_cohort} or more"
        if self.max_epsilon and not (job.epsilon and job.epsilon <= self.max_epsilon):
            return f"its owner requires [privacy] epsilon = {self.max_epsilon:g} or less"
        if self.max_epsilon and job.public_facts:
            return "its owner limits epsilon, and [privacy] public_facts would get round that"
        return None
