"""The speed and memory that fedge must reach, and what it aims for."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

Figures = Mapping[str, float | None]
Results = Mapping[str, Mapping[str, Figures]]  # By case, then by contender.

PEERS = ("flower", "flower-legacy", "flare", "flare-executor")


@dataclass(frozen=True)
class Verdict:
    level: str  # "must" or "aim"
    target: str
    measured: float | None
    unit: str
    outcome: str  # "met", "missed" or "not run"


def judge(results: Results) -> list[Verdict]:
    def figure(case: str, contender: str, key: str = "round_s") -> float:
        """NaN where it was not measured, which carries through the arithmetic."""
        return results.get(case, {}).get(contender, {}).get(key) or math.nan

    def lead(case: str, *peers: str) -> float:
        """How many times faster fedge is than the fastest of these, if all of them ran."""
        times = [figure(case, peer) for peer in peers]
        return math.nan if any(map(math.isnan, times)) else min(times) / figure(case, "fedge")

    def peak(case: str) -> float:
        return figure(case, "fedge", "server_peak_rss_mb")

    return [
        at_least("must", "large round, against the fastest peer", lead("large", *PEERS), 2.2, "x"),
        at_least("aim", "large round, against the fastest peer", lead("large", *PEERS), 3, "x"),
        at_least("must", "small round, against flare", lead("small", "flare"), 40, "x"),
        at_least("aim", "small round, against flare-executor", lead("small", "flare-executor"), 40, "x"),
        at_most("aim", "small round", 1000 * figure("small", "fedge"), 12, " ms"),
        at_most("must", "coordinator's peak, 4 agents", peak("large"), 400, " MiB"),
        at_most("must", "coordinator's peak, 8 agents", peak("large-8"), 400, " MiB"),
        at_most("must", "coordinator's peak, 16 agents", peak("large-16"), 400, " MiB"),
        at_most("must", "idle agent", figure("large", "fedge", "idle_client_rss_mb"), 65, " MiB"),
        at_most("aim", "idle agent, after that job", figure("large", "fedge", "idle_after_job_mb"), 65, " MiB"),
    ]


def at_least(level: str, what: str, measured: float, bound: float, unit: str) -> Verdict:
    return _verdict(level, f"{what}: {bound}{unit} or more", measured, unit, measured >= bound)


def at_most(level: str, what: str, measured: float, bound: float, unit: str) -> Verdict:
    return _verdict(level, f"{what}: {bound}{unit} or less", measured, unit, measured <= bound)


def _verdict(level: str, target: str, measured: float, unit: str, met: bool) -> Verdict:
    if math.isnan(measured):
        return Verdict(level, target, None, unit.strip(), "not run")
    return Verdict(level, target, round(measured, 2), unit.strip(), "met" if met else "missed")
