"""A model's versions, and which of them a device should run.

A version is a "canary" while a few devices try it, and then "live" or "rolled_back". Each device runs the newest live
version that selects it, so the older live ones are what a rollback returns to, until they are "retired".
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any

from pydantic import Field

from fedge.errors import BadInput, FedgeError
from fedge.settings.schema import OneOrMore, Seconds, Settings
from fedge.text import listing

# A live version is retired once this many newer ones reach all of its devices.
KEPT_VERSIONS = 5


class RolloutPolicy(Settings):
    """What the operator asked for, with the job's defaults filled in."""

    # For each label, the values that a device may have.
    select: dict[str, Annotated[list[str], OneOrMore]] = {}
    metric: str = Field("", max_length=64)
    lower_is_better: bool = False
    tolerance: float = Field(0.01, ge=0, allow_inf_nan=False)
    int8: bool = False
    # The share of the devices that tries it first; 0 for none.
    canary: float = Field(0, ge=0, le=1)
    max_slowdown: float = Field(1.5, ge=1, allow_inf_nan=False)
    deadline: Annotated[Seconds, Field(gt=0, le=366 * 86400)] = 86400

    def selects(self, labels: Mapping[str, str]) -> bool:
        return all(labels.get(key) in values for key, values in self.select.items())

    def covers(self, other: "RolloutPolicy") -> bool:
        return all(key in other.select and set(other.select[key]) <= set(own) for key, own in self.select.items())


class Contents(Settings):
    """What was made of a job's round."""

    job: str
    round: int
    # The digest of that round's weights, since a round can be done again. Empty if version 0.1.0 promoted it.
    source: str = ""
    metrics: dict[str, Any]
    dataset: str
    # The digest and size of each.
    files: dict[str, tuple[str, int]]
    task_version: int
    stall: float
    # For a personal model: its file's metadata, and the last round in which each agent's update counted.
    metadata: dict[str, str] = {}
    kept_rounds: dict[str, int] = {}
    # Who was in its rounds is not known, so each device uses what it kept last.
    sampled_in_secret: bool = False

    def is_made_from(self, job: str, round_number: int, source: str) -> bool:
        return (self.job, self.round) == (job, round_number) and self.source in ("", source)

    @property
    def is_personal(self) -> bool:
        return "weights" in self.files

    @property
    def main_file(self) -> tuple[str, int]:
        return self.files["weights" if self.is_personal else "model"]


@dataclass(frozen=True)
class Version:
    id: str
    name: str
    number: int
    state: str
    reason: str
    promoted: float
    promoted_by: str
    policy: RolloutPolicy
    contents: Contents
    # The ids of the members that have been asked to try it.
    canaries: frozenset[str] = frozenset()

    @property
    def has_files(self) -> bool:
        return self.state in ("canary", "live")


@dataclass(frozen=True)
class TrialReport:
    """As in the protocol."""

    state: str = "pending"
    reason: str = ""
    samples: int = 0
    score: float | None = None
    current_score: float | None = None
    seconds: float | None = None
    current_seconds: float | None = None
    int8: bool = False
    is_worse: bool | None = None

    @property
    def is_under_way(self) -> bool:
        return self.state in ("pending", "fetching", "checking")


@dataclass(frozen=True)
class Holding:
    running: str = ""
    trials: Mapping[str, TrialReport] = field(default_factory=dict)


@dataclass(frozen=True)
class Device:
    """An agent, as one model sees it."""

    id: str
    name: str
    is_online: bool = True
    labels: Mapping[str, str] = field(default_factory=dict)
    datasets: Sequence[str] = ()
    holding: Holding = Holding()

    def trial(self, version: Version) -> TrialReport:
        return self.holding.trials.get(version.id, TrialReport())


def target(versions: Sequence[Version], labels: Mapping[str, str]) -> Version | None:
    """`versions` are one model's, oldest first, here and below."""
    return next((v for v in reversed(versions) if v.state == "live" and v.policy.selects(labels)), None)


def on_trial(versions: Sequence[Version]) -> Version | None:
    """Nothing is promoted past a canary, so it can only be the newest."""
    return versions[-1] if versions and versions[-1].state == "canary" else None


def successors(versions: Sequence[Version], version: Version) -> list[Version]:
    return [v for v in versions if v.state == "live" and v.number > version.number and v.policy.covers(version.policy)]


def to_retire(versions: Sequence[Version]) -> list[Version]:
    return [v for v in versions if v.state == "live" and len(successors(versions, v)) >= KEPT_VERSIONS]


def to_roll_back(versions: Sequence[Version], to: int) -> list[Version]:
    """The newest, or with `to` all after that one."""
    name, active = versions[0].name, [version for version in versions if version.has_files]
    live = [version.number for version in active if version.state == "live"]
    if to and to not in live:
        raise BadInput(
            f"{name} cannot return to version {to}; those it can are: {listing(map(str, live), 9) or 'none'}"
        )
    if to:
        return [version for version in active if version.number > to]
    if not on_trial(versions) and len(live) < 2:
        raise FedgeError(f"{name} has no earlier version to return to; promote another job or round instead")
    return active[-1:]
