"""What rounds of the Gaussian mechanism cost, by dp-accounting's Rényi accountant."""

import logging
from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any

from fedge.errors import FedgeError
from fedge.job import Job

_LEAST_NOISE, _MOST_NOISE = 0.01, 1e6


@dataclass(frozen=True)
class Spend:
    # The noise's standard deviation, in clips.
    noise: float
    # Each agent's chance of being in a round; 1 unless that is secret.
    sampling: float
    rounds: int


def epsilon(spent: Iterable[Spend], delta: float) -> float:
    if not (costs := [(*_cost_of_a_round(each.noise, each.sampling), each.rounds) for each in spent if each.rounds]):
        return 0.0
    from dp_accounting.rdp import compute_epsilon

    return float(compute_epsilon(costs[0][0], sum(cost * rounds for _, cost, rounds in costs), delta)[0])


def least_noise(budget: float, delta: float, sampling: float, rounds: int, spent: Iterable[Spend]) -> float:
    """To within 0.1%, the noise with which those further rounds stay inside the budget."""
    earlier, low, high = list(spent), _LEAST_NOISE, _MOST_NOISE

    def fits(noise: float) -> bool:
        return epsilon([*earlier, Spend(noise, sampling, rounds)], delta) <= budget

    if not fits(high):
        already = f"the jobs that it starts from have spent {epsilon(earlier, delta):.3g}" if earlier else "too small"
        raise FedgeError(f"[privacy] epsilon = {budget:g} leaves no room for a round: {already}")
    while high > low * 1.001:
        low, high = (low, middle) if fits(middle := (low * high) ** 0.5) else (middle, high)
    return high


def privacy_view(job: Job, own: Spend | None, account: Collection[Spend]) -> dict[str, Any]:
    """For `fedge job show --json`. `account` includes `own`."""
    rules = job.privacy
    if not rules.is_differential:
        return {"secure_aggregation": rules.secure_aggregation}
    return {
        "secure_aggregation": rules.secure_aggregation,
        "epsilon": epsilon(account, rules.delta),
        # This holds even against someone who knows who was in each round.
        "epsilon_without_sampling": epsilon((replace(each, sampling=1) for each in account), rules.delta),
        "delta": rules.delta,
        "budget": rules.epsilon,
        "secret_sample": job.samples_in_secret,
        "public_facts": rules.public_facts,
        **({"noise": own.noise, "sampling": own.sampling} if own else {}),
    }


@lru_cache(256)
def _cost_of_a_round(noise: float, sampling: float) -> tuple[Any, Any]:
    """The orders, and the divergence at each. Rounds add."""
    from dp_accounting import GaussianDpEvent, PoissonSampledDpEvent
    from dp_accounting.rdp import RdpAccountant

    # It warns of each order that it leaves out, which is safe and usual.
    logging.getLogger("absl").setLevel(logging.ERROR)
    accountant = RdpAccountant().compose(PoissonSampledDpEvent(sampling, GaussianDpEvent(noise)))
    return accountant.orders, accountant.rdp
