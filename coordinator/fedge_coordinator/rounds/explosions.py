"""Finds updates that are finite but have exploded."""

from collections.abc import Mapping, Sequence
from statistics import median_low

from fedge.methods.exchange import Reply

# How many accepted norms are remembered.
HISTORY = 32
# An update is never set aside for being this many times the largest recently accepted, or this many times
# its excess of samples: more data means more steps, and so a longer way.
_SPARED_FACTOR = 10


def find_explosions(replies: Mapping[str, Reply], recent: Sequence[float], max_ratio: float) -> dict[str, str]:
    """The reason for each agent whose update is over `max_ratio` times the usual one.

    The usual one is the lower median of the non-zero norms, the cohort's and the recent ones together. The lower
    one, so that of two agents the exploded one is not its own yardstick.
    """
    moved = [reply for reply in replies.values() if reply.norm]
    if not moved:
        return {}
    usual_norm = median_low([*(reply.norm for reply in moved), *recent])
    usual_samples = median_low(reply.samples for reply in moved)
    familiar = _SPARED_FACTOR * max(recent, default=0)
    return {
        reply.agent: f"exploded update: its norm is {reply.norm:.3g}, {reply.norm / usual_norm:.3g} times the usual"
        for reply in moved
        if reply.norm > max(familiar, usual_norm * max(max_ratio, _SPARED_FACTOR * reply.samples / usual_samples))
    }


def largest_norm(recent: Sequence[float], max_ratio: float) -> float | None:
    """The limit where only earlier rounds can be seen."""
    return max(_SPARED_FACTOR * max(recent), median_low(recent) * max_ratio) if recent else None


def remember(recent: Sequence[float], accepted: Sequence[Reply]) -> list[float]:
    """Add at most eight of a round's norms, evenly spaced down from its largest."""
    norms = sorted((reply.norm for reply in accepted if reply.norm), reverse=True)
    return [*recent, *norms[:: len(norms) // 8 + 1]][-HISTORY:]
