"""What passes between a daemon and its worker: JSON datagrams, with open files attached.

The daemon opens every file, so the worker needs no access to the state folder and cannot hand back a link.
The first is in memory, and holds the "small" inputs end to end.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, BinaryIO

from fedge.errors import FedgeError, is_disk_full

MAX_MESSAGE_BYTES = 64 * 1024
MAX_FILES = 17
MAX_METRICS = 64
MAX_METRIC_NAME = 64
# A JSON file in the scratch folder, which is the worker's home: the socket of each remote input, by name.
REMOTE_INPUTS = "fedge-remote-inputs.json"

# A request's inputs or outputs, as the worker has them.
Files = Mapping[str, BinaryIO]


@dataclass(frozen=True)
class Setup:
    """What a worker is started for. The coordinator's has no dataset."""

    job_folder: str
    scratch: str
    agent: str = ""
    dataset: str | None = None
    device: str = "cpu"
    threads: int | None = None
    sandboxed: bool = False
    also_readable: list[str] = field(default_factory=list)
    # Kept out of reach even where they lie inside something readable.
    hidden: list[str] = field(default_factory=list)
    # A simulation's worker serves many agents, and this `Split` says which part of the dataset each has.
    split: dict[str, Any] | None = None
    # The module:Class that serves its requests, if not the job's own.
    runner: str | None = None


@dataclass(frozen=True)
class Request:
    kind: str
    round: int = 0
    options: dict[str, Any] = field(default_factory=dict)
    # Whose turn it is, in a simulation.
    agent: str = ""
    # The id that the output "kept" is stamped with, and the one that the input "kept" should have, if that is known.
    work: str = ""
    kept_work: str = ""
    # The device has nothing from the round that it last counted in. Any input "kept" is from another.
    is_out_of_step: bool = False


@dataclass(frozen=True)
class Report:
    samples: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    state_was_lost: bool = False


class Fault(StrEnum):
    JOB = "job"
    # The device's data could not be read, or there is none. That may pass by itself.
    DATA = "data"
    SYSTEM = "system"
    # Under `[privacy]` a device checks its own update.
    NON_FINITE = "non_finite"
    EXPLODED = "exploded"
    # This device cannot run the job at all, such as for want of a package.
    UNFIT = "unfit"
    DISK_FULL = "disk_full"
    # An export depends on private tensors, so only a device that has them can make it.
    NEEDS_PRIVATE = "needs_private"

    @property
    def declines(self) -> bool:
        """Whether it says nothing against the work, which may be asked for again."""
        return self in (Fault.UNFIT, Fault.DISK_FULL)


class WorkFailed(FedgeError):
    """`str()` quotes no data and may go to the operator. `private` may quote some."""

    def __init__(self, fault: Fault, reason: str, private: str = "") -> None:
        super().__init__(reason)
        self.fault, self.private = fault, private

    @classmethod
    def of(cls, error: FedgeError | OSError) -> "WorkFailed":
        """For an error of the daemon's own, around the work. Trouble with the disk says nothing against the job."""
        if is_disk_full(error):
            return cls.for_a_full_disk(str(error))
        if isinstance(error, OSError):
            return cls(Fault.UNFIT, f"system fault: {error.strerror}", str(error))
        if isinstance(error, WorkFailed):
            return error
        return cls(Fault.NON_FINITE if error.code == Fault.NON_FINITE else Fault.JOB, str(error))

    @classmethod
    def for_a_full_disk(cls, private: str = "") -> "WorkFailed":
        return cls(Fault.DISK_FULL, "the disk is full", private)

    @property
    def in_full(self) -> str:
        return f"{self}: {self.private}" if self.private else str(self)

    def on_the_coordinator(self) -> "WorkFailed":
        """That worker has seen no device's data, so all of its error can be shown."""
        return WorkFailed(self.fault, f"on the coordinator: {self.in_full}")
