"""The coordinator's half of differential privacy (McMahan et al., 2018). The method sees one reply: the noisy mean."""

import json
import os
import secrets
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, Self

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Replies, Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import WeightedMean
from fedge.exchange.who import Sample, SecretDraw
from fedge.job import Job
from fedge.methods.fedavg import Reducer
from fedge.privacy.changes import Units, clip_factor, difference, moved
from fedge.privacy.guard import buffer_escapes
from fedge.tensors.layout import Array, Slice
from fedge.tensors.model import Model
from fedge.tensors.vector import is_trained
from fedge.text import count, listing
from fedge_coordinator.rounds.attendance import QUICK_TRIES, TRIES
from fedge_coordinator.rounds.privacy import budget
from fedge_coordinator.rounds.privacy.budget import Spend
from fedge_coordinator.rounds.privacy.secure_aggregation import SecureAggregation

# What the other jobs of the same account have spent, and any rounds of this one that a restore undid.
Ledger = Callable[[], Sequence[Spend]]


@dataclass(frozen=True)
class NoiseTerms:
    """Fixed before round 1, and committed with every round."""

    noise: float
    sampling: float
    # What the noisy sum is divided by, however many agents are in it.
    cohort: int
    # The agents that were there at the start.
    roster: list[str]

    @classmethod
    def settle(cls, job: Job, roster: Iterable[str], first: Model, ledger: Ledger) -> Self:
        for tensor in first.layout.tensors:
            if tensor.is_buffer and tensor.name.endswith("running_mean"):
                raise FedgeError(buffer_escapes(tensor.name))
        rules, names = job.privacy, sorted(roster)
        cohort = min(job.agents.per_round or len(names), len(names))
        sampling = cohort / len(names) if job.samples_in_secret else 1.0
        noise = rules.noise or budget.least_noise(rules.epsilon or 0, rules.delta, sampling, job.rounds, ledger())
        return cls(noise, sampling, cohort, names)

    @classmethod
    def read(cls, blob: Blob) -> Self:
        return cls(**json.loads(blob.read()))

    def to_blob(self) -> Blob:
        return Blob.of(json.dumps(asdict(self)).encode())


class CentralDP:
    def __init__(
        self,
        job: Job,
        terms: NoiseTerms,
        ledger: Ledger,
        secure_aggregation: SecureAggregation | None,
        new_file: Callable[[], Path],
    ) -> None:
        self._job, self._rules, self._terms, self._ledger = job, job.privacy, terms, ledger
        self._secure_aggregation, self._new_file = secure_aggregation, new_file
        # Why the latest secret samples gave no update, for each round since one did.
        self._barren: list[Iterable[str]] = []
        self._has_learnt = False

    def statement(self, number: int) -> dict[str, Any]:
        """What has been spent once that round is released."""
        terms = {key: value for key, value in asdict(self._terms).items() if key != "roster"}
        return {"epsilon": self._epsilon(number), **terms, "secret_sample": self._job.samples_in_secret}

    def exhausted(self, number: int) -> str | None:
        """Why that round may not be released."""
        if self._rules.epsilon and (needed := self._epsilon(number)) > self._rules.epsilon:
            over = f"{needed:.4g}, over {self._rules.epsilon:g}"
            return f"the privacy budget is spent: round {number} would take epsilon to {over}"
        return None

    def check_learning(self, is_over: bool) -> None:
        """Only after a round has been released, so that no sample is ever drawn again."""
        tries = TRIES if self._has_learnt else QUICK_TRIES
        if len(self._barren) >= tries or (is_over and self._barren and not self._has_learnt):
            reasons = listing(sorted({reason for reasons in self._barren for reason in reasons}), 3, "; ")
            raise FedgeError(
                f"no agent that was drawn gave an update, in {count(len(self._barren), 'round')}: {reasons}"
            )

    def exchange(self, ask: Ask, want: WeightedMean) -> Script[Replies]:
        start, clip, cohort = want.start, self._rules.clip, self._terms.cohort
        is_secret = self._job.samples_in_secret
        quorum = self._job.quorum(len(self._terms.roster) if is_secret else cohort)
        who = SecretDraw(quorum, self._draw, len(self._barren)) if is_secret else Sample(quorum, cohort)
        # Clipping bounds every update, and a screen would make one agent's fate depend on another's data.
        ask = Ask(ask.work, who, replace(want, limit=None))
        if self._secure_aggregation:
            units = Units.of_clip(start.layout, clip, cohort)
            pooled, total = yield from self._secure_aggregation.summed_in(units, ask, {"most_agents": cohort})
            agents = pooled.agents
        else:
            updates = yield ask
            self._note(updates)
            agents, total = tuple(update.agent for update in updates), _clipped_sum(start, updates, clip)

        def noisy_mean(piece: Slice) -> Array:
            if not is_trained(piece):
                return piece.read(start.blob)
            return moved(start, piece, (total(piece) + self._terms.noise * clip * gaussian(piece.count)) / cohort)

        return Replies([Reply("", 1, {}, 0, start.rewrite(noisy_mean, self._new_file()).blob, summed=agents)])

    def _epsilon(self, number: int) -> float:
        own = Spend(self._terms.noise, self._terms.sampling, number)
        return budget.epsilon([*self._ledger(), own], self._rules.delta)

    def _draw(self, available: list[str]) -> list[str]:
        """Newcomers take only the places of those who are away, or the sum would outgrow what it is divided by."""
        roster, chance = set(self._terms.roster), secrets.SystemRandom()
        eligible = sorted(available, key=lambda agent: agent not in roster)[: len(roster)]
        return [agent for agent in eligible if chance.random() < self._terms.sampling]

    def _note(self, updates: Replies) -> None:
        if updates:
            self._barren, self._has_learnt = [], True
        elif self._job.samples_in_secret and updates.faults:
            self._barren.append(updates.faults.values())


def gaussian(length: int) -> Array:
    """Straight from the operating system, with no seed or state that could be recovered."""
    from scipy.special import ndtri

    bits = np.frombuffer(os.urandom(8 * length), np.uint64)
    return np.asarray(ndtri(((bits >> 12) + 0.5) * 2.0**-52))


def _clipped_sum(start: Model, updates: Sequence[Reply], clip: float) -> Reducer:
    """Devices have clipped already. Doing it again covers their rounding, and a device that did not."""

    def total(piece: Slice) -> Array:
        summed = np.zeros(piece.count)
        for update in updates:
            summed += difference(start, piece, update.payload) * clip_factor(update.norm, clip)
        return summed

    return total
