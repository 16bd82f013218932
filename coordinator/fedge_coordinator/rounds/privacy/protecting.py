"""Which of `[privacy]`'s wrappers each exchange of a job goes through."""

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

from fedge.blob import Blob
from fedge.job import Job
from fedge.methods.exchange import Ask, Replies, Script, as_it_is
from fedge.tensors.model import Model
from fedge_coordinator.rounds.privacy.noising import Ledger, Noising, Terms
from fedge_coordinator.rounds.privacy.securing import Securing

# The blob that holds differential privacy's Terms.
TERMS = "terms"


class Protection:
    """In a `rehearsal` the data is the user's own, so it is evaluated even under differential privacy."""

    def __init__(self, job: Job, new_file: Callable[[], Path], ledger: Ledger = tuple, rehearsal: bool = False) -> None:
        self._job, self._new_file, self._ledger = job, new_file, ledger
        self._securing = Securing(job, new_file) if job.privacy.secure_aggregation else None
        self.noising: Noising | None = None
        self.allows_evaluation = rehearsal or not job.privacy.is_differential

    def settle(self, roster: Iterable[str], first: Model) -> dict[str, Blob]:
        """What round 0 commits."""
        is_needed = self._job.privacy.is_differential
        return {TERMS: Terms.settle(self._job, roster, first, self._ledger).to_blob()} if is_needed else {}

    def adopt(self, blobs: Mapping[str, Blob]) -> None:
        if self._job.privacy.is_differential:
            self.noising = Noising(self._job, Terms.read(blobs[TERMS]), self._ledger, self._securing, self._new_file)

    def statement(self, number: int) -> dict[str, Any]:
        return self.noising.statement(number) if self.noising else {}

    def exhausted(self, number: int) -> str | None:
        return self.noising.exhausted(number) if self.noising else None

    def exchange(self, ask: Ask) -> Script[Replies]:
        if self.noising:
            return self.noising.exchange(ask) if ask.kind == "train" else as_it_is(ask)
        return self._securing.exchange(ask) if self._securing else as_it_is(ask)
