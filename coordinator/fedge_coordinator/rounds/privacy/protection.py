"""Which of `[privacy]`'s wrappers each exchange of a job goes through."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge.exchange.reply import Replies
from fedge.exchange.script import Ask, Script, as_it_is
from fedge.exchange.want import WeightedMean
from fedge.job import Job
from fedge.tensors.model import Model
from fedge_coordinator.rounds.privacy.central_dp import CentralDP, Ledger, NoiseTerms
from fedge_coordinator.rounds.privacy.secure_aggregation import SecureAggregation

# The blob that holds differential privacy's NoiseTerms.
TERMS = "terms"


class Protection:
    """In a `rehearsal` the data is the user's own, so it is evaluated even under differential privacy."""

    def __init__(self, job: Job, new_file: Callable[[], Path], ledger: Ledger = tuple, rehearsal: bool = False) -> None:
        self._job, self._new_file, self._ledger = job, new_file, ledger
        self._secure_aggregation = (
            SecureAggregation(job.privacy.min_cohort, new_file) if job.privacy.secure_aggregation else None
        )
        self.central_dp: CentralDP | None = None
        self.allows_evaluation = rehearsal or not job.privacy.is_differential

    def settle(self, roster: Iterable[str], first: Model) -> dict[str, Blob]:
        """What round 0 commits."""
        is_needed = self._job.privacy.is_differential
        return {TERMS: NoiseTerms.settle(self._job, roster, first, self._ledger).to_blob()} if is_needed else {}

    def adopt(self, blobs: Mapping[str, Blob]) -> None:
        if self._job.privacy.is_differential:
            self.central_dp = CentralDP(
                self._job, NoiseTerms.read(blobs[TERMS]), self._ledger, self._secure_aggregation, self._new_file
            )

    def statement(self, number: int) -> dict[str, Any]:
        return self.central_dp.statement(number) if self.central_dp else {}

    def exhausted(self, number: int) -> str | None:
        return self.central_dp.exhausted(number) if self.central_dp else None

    def exchange(self, ask: Ask) -> Script[Replies]:
        if self.central_dp:
            return self.central_dp.exchange(ask, ask.want) if isinstance(ask.want, WeightedMean) else as_it_is(ask)
        return self._secure_aggregation.exchange(ask) if self._secure_aggregation else as_it_is(ask)
