"""What the byte budget allows a job: its work today, a part of its download today, or nothing."""

import time
from collections.abc import Sequence

from fedge import text
from fedge.v1 import fleet_pb2 as pb
from fedge_agent.budget import Budget, OverBudget

_LEAST_STEADY_SECONDS = 60.0


class Rationing:
    def __init__(self, budget: Budget) -> None:
        # Of the job's next update, as far as that is known.
        self.update_bytes = 0
        self._budget = budget
        # The blob that is too large for today, and since when the job has asked for it.
        self._wanted, self._wanted_since = "", 0.0
        # Once the job has dropped a blob before it was used, the next must last this long before any is fetched.
        self._steady_seconds = 0.0

    def admit(self, user: object, kind: str, blobs: Sequence[pb.Blob], missing_bytes: int) -> bool:
        """True, with its bytes reserved, if the work fits today; False if a part of its download does.

        Otherwise it raises OverBudget, in the same words for as long as nothing changes.
        """
        budget = self._budget
        if self.update_bytes > budget.daily:
            raise OverBudget(f"an update of {text.size(self.update_bytes)} can never fit {budget.name}")
        needed = missing_bytes + (self.update_bytes if kind == "train" else 0)
        if needed <= budget.left(user):
            budget.reserve(user, needed)
            self._wanted, self._steady_seconds = "", 0.0
            return True
        if not missing_bytes or needed <= budget.daily - budget.room:
            raise OverBudget(budget.too_little_left)
        largest = max(blobs, key=lambda blob: blob.size)
        if not self._is_steady(largest.digest):
            never = f"its model can never fit: it changes faster than {budget.name} can fetch it"
            raise OverBudget(never if needed > budget.daily else budget.too_little_left)
        if budget.left(user) <= budget.room:
            spread = f"a download of {text.size(largest.size)} is spread over days"
            raise OverBudget(f"{budget.too_little_left}; {spread}, with {text.size(missing_bytes)} to go")
        return False

    def _is_steady(self, digest: str) -> bool:
        now = time.monotonic()
        if digest != self._wanted:
            if self._wanted:
                self._steady_seconds = max(_LEAST_STEADY_SECONDS, 2 * (now - self._wanted_since))
            self._wanted, self._wanted_since = digest, now
        return now - self._wanted_since >= self._steady_seconds
