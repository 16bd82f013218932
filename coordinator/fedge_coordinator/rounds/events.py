"""What a driver tells the round machine, and what it is told to do."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

from fedge.exchange.reply import Cause, Replies, Reply


@dataclass(frozen=True, slots=True)
class Available:
    agents: Collection[str]
    # Why others that are online and selected are not.
    sitting_out: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True, slots=True)
class Unavailable:
    """The agent cannot be invited now. Work that it already holds is still awaited."""

    agent: str
    # Why, if it is online and selected.
    reason: str = ""


@dataclass(frozen=True, slots=True)
class Alive:
    agent: str
    # These two come with a heartbeat alone.
    progress: str | None = None
    is_stalled: bool = False


@dataclass(frozen=True, slots=True)
class Restarted:
    """The agent is back, but as a new process that must begin its work again."""

    agent: str


@dataclass(frozen=True, slots=True)
class Delivered:
    reply: Reply


@dataclass(frozen=True, slots=True)
class Failed:
    agent: str
    reason: str
    cause: Cause = Cause.INVALID


@dataclass(frozen=True, slots=True)
class Declined:
    agent: str
    reason: str


@dataclass(frozen=True, slots=True)
class Revoked:
    agent: str


@dataclass(frozen=True, slots=True)
class Tick:
    pass


@dataclass(frozen=True, slots=True)
class Invite:
    agents: list[str]


@dataclass(frozen=True, slots=True)
class Reject:
    agent: str
    reason: str


@dataclass(frozen=True, slots=True)
class Close:
    replies: Replies


@dataclass(frozen=True, slots=True)
class GiveUp:
    reason: str


Event = Available | Unavailable | Alive | Restarted | Delivered | Failed | Declined | Revoked | Tick
Action = Invite | Reject | Close | GiveUp
