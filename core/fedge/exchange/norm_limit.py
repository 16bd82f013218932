"""Finds updates that are finite but have exploded. Nothing that one agent sends or claims raises its own limit."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median_low

from fedge.exchange.reply import Reply

# How many accepted norms are remembered.
HISTORY = 32
# While one site has converged and another has not, the limit falls no lower than this many of the largest lately.
_SPARED_FACTOR = 10


@dataclass(frozen=True)
class NormLimit:
    """`ratio` times the usual norm, which is the lower median, so that of two agents neither is its own yardstick."""

    ratio: float
    recent: Sequence[float] = ()
    # The limit of the round before. Only a rise in the usual norm takes the limit above it.
    ceiling: float | None = None

    def usual(self, norms: Iterable[float] = ()) -> float:
        """0 while nothing has moved."""
        return median_low([*norms, *self.recent] or [0])

    def largest(self, norms: Iterable[float] = ()) -> float:
        spared = _SPARED_FACTOR * max(self.recent, default=0)
        return max(self.ratio * self.usual(norms), min(spared, self.ceiling or spared))

    def find_explosions(self, replies: Mapping[str, Reply]) -> dict[str, str]:
        norms = _norms(replies.values())
        usual, largest = self.usual(norms), self.largest(norms)
        return {
            agent: f"exploded update: its norm is {reply.norm:.3g}, {reply.norm / usual:.3g} times the usual; "
            f"[agents] max_norm_ratio allows {self.ratio:g}"
            for agent, reply in replies.items()
            if reply.norm > largest
        }

    def after(self, accepted: Iterable[Reply]) -> "NormLimit":
        """It remembers at most eight of a round's norms, evenly spaced down from its largest."""
        norms = _norms(accepted)
        recent = [*self.recent, *norms[:: len(norms) // 8 + 1]][-HISTORY:]
        return NormLimit(self.ratio, recent, self.largest(norms) or None)


def _norms(replies: Iterable[Reply]) -> list[float]:
    """An agent that did not move is no yardstick."""
    return sorted((reply.norm for reply in replies if reply.norm), reverse=True)
