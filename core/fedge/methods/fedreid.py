"""FedReID's remedies for unequal sites (Zhuang et al., 2020)."""

from dataclasses import replace
from typing import Annotated, ClassVar, Literal

from pydantic import Field

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.reply import Reply
from fedge.exchange.script import Compute, Computed, Script
from fedge.methods.base import Outcome, Round
from fedge.methods.composition import Part
from fedge.methods.fedavg import FedAvg
from fedge.settings.schema import AnyCase, Name
from fedge.tensors.model import Model

# The training metric: how far a round moved a site's outputs on one batch, from 0 to 2.
COSINE_DISTANCE = "cosine_distance"


class FedReID(FedAvg):
    weighting: Annotated[Literal["cosine", "samples", "equal"], AnyCase] = "cosine"  # type: ignore[assignment]
    # The coordinator's dataset of unlabelled public images.
    distill: Name | None = None
    distill_epochs: int = Field(1, ge=1)
    distill_lr: float = Field(0.0005, gt=0)

    parts: ClassVar = {Part.REDUCER}

    @property
    def datasets(self) -> list[str]:
        return [self.distill] if self.distill else []

    def models_written(self, cohort: int) -> int:
        return 2 + cohort if self.distill else 1

    def run_round(self, this: Round) -> Script[Outcome]:
        updates = yield replace(this.training, want=this.training.want.checking_first(self._weighable))
        outcome = self.combine(this, updates)
        shares = {update.agent: share for update, share in zip(updates, self.shares(updates), strict=True)}
        # The average of one site is that site, which has nothing to teach it.
        if self.distill and len(updates) > 1:
            outcome = yield from self._distilled(this, outcome)
        return replace(outcome, details={"shares": shares})

    def _distilled(self, this: Round, averaged: Outcome) -> Script[Outcome]:
        # End to end in one file, since a worker takes only a few.
        pieces = (chunk for update in averaged.updates for chunk in update.payload.chunks())
        inputs = {
            **this.training.work.inputs,
            "model": averaged.model.blob,
            "teachers": Blob.write(pieces, this.new_file()),
        }
        options = {"teachers": len(averaged.updates), "epochs": self.distill_epochs, "lr": self.distill_lr}
        taught: Computed = yield Compute("distill", this.number, inputs, this.new_file(), options, self.distill)
        try:
            averaged.model.distance_to(taught.result)
        except FedgeError as error:
            raise FedgeError(f"after distillation {error}; lower [method] distill_lr") from None
        return replace(averaged, model=Model(this.model.layout, taught.result), metrics=taught.metrics)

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
