"""FedAvg (McMahan et al., 2017), and the shape of a round that most other methods share with it."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedge.exchange.reply import Reply
from fedge.exchange.script import Script
from fedge.methods.base import Method, Outcome, Round
from fedge.settings.schema import AnyCase
from fedge.tensors.layout import Array, Slice
from fedge.tensors.reduce import weighted_mean

Reducer = Callable[[Slice], Array]

_MAKE_THE_MEAN = {"run_round", "combine", "reducer", "weight", "shares"}


class Aggregation(Method):
    """One exchange a round, in three parts that can each be replaced: a local rule, a reducer and a server's step."""

    def run_round(self, this: Round) -> Script[Outcome]:
        return self.combine(this, (yield this.training))

    def combine(self, this: Round, updates: list[Reply]) -> Outcome:
        # Under [privacy] the one reply is already the mean.
        if updates[0].summed is not None and type(self).apply is Aggregation.apply:
            return Outcome(replace(this.model, blob=updates[0].payload), updates)
        return self.apply(this, updates, self.reducer(this, updates))

    @abstractmethod
    def reducer(self, this: Round, updates: list[Reply]) -> Reducer:
        """How one slice of the agents' weights becomes one slice of combined weights."""

    def apply(self, this: Round, updates: list[Reply], combined: Reducer) -> Outcome:
        return Outcome(this.model.rewrite(combined, this.new_file()), updates)


class FedAvg(Aggregation):
    weighting: Annotated[Literal["samples", "equal"], AnyCase] = "samples"
    max_share: float = Field(1, ge=1e-6, le=1)

    coarsest_step = 3.0
    # A class that changes how the mean is made says so if it can still do with one reply for the whole cohort.
    works_from_a_sum: ClassVar[bool] = False

    @property
    def fewest_agents(self) -> int:
        return math.ceil(1 / self.max_share - 1e-9)

    @property
    def needs_single_replies(self) -> str | None:
        if self.max_share < 1:
            return "max_share needs each agent's sample count"
        written = (vars(each) for each in type(self).__mro__ if each not in FedAvg.__mro__)
        is_a_plain_mean = all(own.get("works_from_a_sum") or _MAKE_THE_MEAN.isdisjoint(own) for own in written)
        return None if is_a_plain_mean else super().needs_single_replies

    @property
    def weighs_by_samples(self) -> bool:
        return self.weighting == "samples"

    def reducer(self, this: Round, updates: list[Reply]) -> Reducer:
        payloads, shares = [update.payload for update in updates], self.shares(updates)
        return lambda piece: weighted_mean(piece, this.model.blob, payloads, shares)

    def weight(self, update: Reply) -> int:
        return update.samples if self.weighs_by_samples else 1

    def shares(self, updates: Sequence[Reply]) -> list[float]:
        """They sum to one. What the cap takes from the largest goes to the others, in proportion."""
        weights = [self.weight(update) for update in updates]
        cap, share_left, weight_left = max(self.max_share, 1 / len(weights)), 1.0, sum(weights)
        for weight in sorted(weights, reverse=True)[:-1]:
            if weight * share_left <= cap * weight_left:
                break
            share_left, weight_left = share_left - cap, weight_left - weight
        return [min(cap, weight * share_left / weight_left) for weight in weights]
