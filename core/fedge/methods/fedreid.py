"""FedReID's remedies for unequal sites (Zhuang et al., 2020)."""

from dataclasses import replace
from typing import Annotated, Literal

from fedge.errors import FedgeError
from fedge.methods.base import Outcome, Round
from fedge.methods.exchange import Reply, Script
from fedge.methods.fedavg import FedAvg
from fedge.settings import AnyCase

# The training metric: how far a round moved a site's outputs on one batch, from 0 to 2.
COSINE_DISTANCE = "cosine_distance"


class FedReID(FedAvg):
    weighting: Annotated[Literal["cosine", "samples", "equal"], AnyCase] = "cosine"  # type: ignore[assignment]

    def run_round(self, this: Round) -> Script[Outcome]:
        updates = yield replace(this.training, check=lambda reply: this.training.check(self._weighable(reply)))
        outcome = self.apply(this, updates, self.reducer(this, updates))
        shares = {update.agent: share for update, share in zip(updates, self.shares(updates), strict=True)}
        return replace(outcome, details={"shares": shares})

    def weight(self, update: Reply) -> int:
        if self.weighting != "cosine":
            return super().weight(update)
        # In billionths, and never zero: sites that all stood still weigh the same.
        return max(1, round(update.metrics[COSINE_DISTANCE] * 1e9))

    def _weighable(self, reply: Reply) -> Reply:
        if self.weighting == "cosine" and not 0 <= reply.metrics.get(COSINE_DISTANCE, -1) <= 2:
            raise FedgeError(
                f"cosine weighting needs Task.train to return {COSINE_DISTANCE}, from 0 to 2, as reid does"
            )
        return reply
