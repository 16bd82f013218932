"""Multi-Krum (Blanchard et al., 2017): the plain mean of the updates that lie closest to their neighbours."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from fedge.exchange.reply import Reply
from fedge.methods.base import Outcome, Round
from fedge.methods.fedavg import Aggregation, Reducer
from fedge.tensors.reduce import squared_distances, weighted_mean


class MultiKrum(Aggregation):
    faulty: int = Field(1, ge=1)
    keep: int | None = Field(None, ge=1)

    @property
    def fewest_agents(self) -> int:
        return max(2 * self.faulty + 3, (self.keep or 0) + self.faulty)

    def combine(self, this: Round, updates: list[Reply]) -> Outcome:
        distances = squared_distances(this.model, [update.payload for update in updates])
        # Each row's smallest is the distance to itself; then come its n - f - 2 neighbours.
        scores = np.sort(distances)[:, 1 : len(updates) - self.faulty - 1].sum(axis=1)
        ranked, keep = np.argsort(scores, kind="stable"), self.keep or max(1, len(updates) - self.faulty)
        outcome = self.apply(this, updates, self.reducer(this, [updates[index] for index in sorted(ranked[:keep])]))
        return replace(outcome, details={"left_out": [updates[index].agent for index in sorted(ranked[keep:])]})

    def reducer(self, this: Round, updates: list[Reply]) -> Reducer:
        payloads = [update.payload for update in updates]
        return lambda piece: weighted_mean(piece, this.model.blob, payloads, [1 / len(payloads)] * len(payloads))
