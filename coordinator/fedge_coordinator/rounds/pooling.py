"""The fleet's metrics from its agents'."""

import math
from collections.abc import Sequence

from fedge import scores
from fedge.exchange.reply import Reply

Metrics = dict[str, float | None]


def pool_metrics(replies: Sequence[Reply], prefix: str = "") -> Metrics:
    """Means weighted by samples. One that is not finite becomes None, which JSON can hold."""
    totals: dict[str, tuple[float, int]] = {}
    for reply in replies:
        for name, value in reply.metrics.items():
            total, samples = totals.get(name, (0.0, 0))
            totals[name] = total + value * reply.samples, samples + reply.samples
    return {
        prefix + name.removeprefix(prefix): total / samples if math.isfinite(total) else None
        for name, (total, samples) in sorted(totals.items())
    }


def pool_evaluations(replies: Sequence[Reply]) -> Metrics:
    """From the summed statistics, except a metric that a task's own `evaluate` changed or left out."""
    total: scores.Statistics = {}
    changed: set[str] = set()
    for reply in replies:
        if not (statistics := scores.decode(reply.payload.read())):
            return pool_metrics(replies)
        changed |= scores.changed(statistics, reply.metrics)
        scores.add_to(total, statistics)
    return pool_metrics(replies) | {name: v for name, v in scores.metrics(total).items() if name not in changed}
