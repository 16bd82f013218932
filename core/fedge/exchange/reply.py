"""What comes back from an exchange."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.tensors.layout import NotFinite


@dataclass(frozen=True, slots=True)
class Reply:
    agent: str
    samples: int
    metrics: Mapping[str, float]
    seconds: float
    payload: Blob
    # How far the update moved the model, once it has been checked.
    norm: float = 0.0
    # The device had nothing that it could trust from its last round, so `local.kept` started empty.
    state_was_lost: bool = False
    # Under `[privacy]` one reply stands for all these agents, and names none.
    summed: tuple[str, ...] | None = None

    @property
    def agents(self) -> tuple[str, ...]:
        return (self.agent,) if self.summed is None else self.summed

    def total(self, metric: str) -> float:
        """Metrics are means over samples, so this is right for a summed reply too."""
        return self.metrics[metric] * self.samples


class Cause(StrEnum):
    """Why an agent did not count, for programs. Records and metrics have these values."""

    DECLINED = "declined"
    JOB_FAULT = "job_fault"
    DATA_FAULT = "data_fault"
    SYSTEM_FAULT = "system_fault"
    EXPLODED = "exploded"
    NON_FINITE = "non_finite"
    INVALID = "invalid"
    SILENT = "silent"
    TOO_SLOW = "too_slow"
    REVOKED = "revoked"
    # It was not invited, since it had failed before.
    RESTING = "resting"

    @classmethod
    def of_fault(cls, fault: str) -> "Cause":
        """Of the code in an agent's Failure."""
        known = {
            "data": cls.DATA_FAULT,
            "system": cls.SYSTEM_FAULT,
            "exploded": cls.EXPLODED,
            "non_finite": cls.NON_FINITE,
        }
        return known.get(fault, cls.JOB_FAULT)

    @classmethod
    def of_check(cls, error: FedgeError) -> "Cause":
        return cls.NON_FINITE if isinstance(error, NotFinite) else cls.INVALID

    @property
    def is_in_the_reply(self) -> bool:
        """The work was done, and doing it again would most likely give the same."""
        return self in (Cause.EXPLODED, Cause.NON_FINITE, Cause.INVALID)

    @property
    def is_in_the_link(self) -> bool:
        return self in (Cause.SILENT, Cause.TOO_SLOW)


class Replies(list[Reply]):
    """Those that count, sorted by agent."""

    # Why each other agent that was asked does not count.
    absent: Mapping[str, str] = {}
    causes: Mapping[str, Cause] = {}
    # The part of that which agents reported themselves or which a check found, and so not silence or slowness.
    faults: Mapping[str, str] = {}
    # After a Buffer, the agents that are still working.
    unfinished: tuple[str, ...] = ()
    # How many replies were left out, since so few could not hide in a sum.
    withheld: int = 0


class FellShort(Exception):
    """The script cannot go on with what came back, and is to start again. Agents keep the work that they finished."""

    def __init__(self, reason: str, lost: Mapping[str, str] = {}) -> None:
        super().__init__(reason)
        # With none, the fault lies in the replies, and waiting is unlikely to mend it.
        self.lost = lost
