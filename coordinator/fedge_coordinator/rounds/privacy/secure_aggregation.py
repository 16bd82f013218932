"""The coordinator's half of secure aggregation. It wraps an exchange, and gives back one reply for the whole cohort."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.job import Job
from fedge.methods.exchange import Ask, Replies, Reply, Script, fingerprint
from fedge.methods.fedavg import Reducer
from fedge.privacy import sparse, tallies
from fedge.privacy.changes import REACH_LIMBS, Units, moved
from fedge.privacy.guard import LOG_NORM_STEPS
from fedge.privacy.secure_sum import FellShort, SecureSum, Total
from fedge.tensors import whole_numbers
from fedge.tensors.model import Model
from fedge.text import listing
from fedge_coordinator.rounds.gather import TRIES

T = TypeVar("T")

_FIRST_ENTRIES = 16
_HEAD_LANES = 2


@dataclass
class _Try:
    """Sums over the work of one exchange, by those who are still there."""

    ask: Ask
    agents: Sequence[str]
    fewest: int


class SecureAggregation:
    def __init__(self, job: Job, new_file: Callable[[], Path]) -> None:
        self._job, self._new_file = job, new_file
        # For each kind of work, the size of table that is likely to do.
        self._cells: dict[str, int] = {}

    def exchange(self, ask: Ask) -> Script[Replies]:
        if ask.kind == "train" and not ask.integers:
            start = Model.of(ask.inputs["model"])
            pooled, total = yield from self.summed_changes(ask)
            weight = pooled.samples if self._job.method.weighs_by_samples else len(pooled.agents)
            mean = start.rewrite(lambda piece: moved(start, piece, total(piece) / weight), self._new_file())
            return Replies([replace(pooled, payload=mean.blob)])
        receipts, summed = yield from self._until_summed(ask, self._sum_of_replies)
        return Replies([*summed, *(each for each in receipts if not each.samples)]) if summed else _without(receipts)

    def summed_changes(
        self, ask: Ask, units: Units | None = None, options: Mapping[str, Any] | None = None
    ) -> Script[tuple[Reply, Reducer]]:
        """Without `units`, a first, small sum finds those that fit."""

        def attempt(this: _Try) -> Script[tuple[Reply, Reducer]]:
            chosen, norm = (units, 0.0) if units else (yield from self._measure(this))
            wanted = options or {"units": chosen.pack(), "by_samples": self._job.method.weighs_by_samples}
            pooled, total = yield from self._sum_with_table(this, wanted, chosen.nbytes)
            return replace(pooled, norm=norm), chosen.reader(total.take)

        _, summed = yield from self._until_summed(ask, attempt)
        assert summed
        return summed

    def _until_summed(self, ask: Ask, attempt: Callable[[_Try], Script[T]]) -> Script[tuple[Replies, T | None]]:
        """Agents keep their results, so another try costs no work. There is no sum if too few have any to add."""
        fewest = max(ask.quorum or self._job.agents.min, self._job.privacy.min_cohort)
        work = replace(ask, check=lambda receipt: receipt, screen=lambda receipts: {}, settles_updates=False)
        work, faulty_tries = work if ask.kind == "evaluate" else replace(work, quorum=fewest), 0
        while True:
            receipts: Replies = yield work
            agents = [receipt.agent for receipt in receipts if receipt.samples or ask.kind != "evaluate"]
            if len(agents) < fewest:
                return receipts, None
            try:
                return receipts, (yield from attempt(_Try(ask, agents, fewest)))
            except FellShort as short:
                work = replace(work, last_resort=work.last_resort.union(short.faults))
                if (faulty_tries := faulty_tries + bool(short.faults)) == TRIES:
                    faults = listing((f"{agent}: {reason}" for agent, reason in short.faults.items()), 3, "; ")
                    raise FedgeError(f"in {TRIES} tries, {short}: {faults}") from None

    def _sum_of_replies(self, this: _Try) -> Script[list[Reply]]:
        length = this.ask.integers
        pooled, total = yield from self._sum_with_table(this, {"integers": length}, 8 * length)
        if length:
            pooled = replace(pooled, payload=Blob.of(whole_numbers.pack(total.take(length, np.int64))))
        return [this.ask.check(pooled)]

    def _measure(self, this: _Try, largest_norm: float | None = None) -> Script[tuple[Units, float]]:
        """The units that cannot overflow, and the geometric mean of the updates' norms."""
        layout, limit = Model.of(this.ask.inputs["model"]).layout, largest_norm or this.ask.largest_norm
        options = {"by_samples": self._job.method.weighs_by_samples, "largest_norm": limit, "cells": 0}
        lanes = REACH_LIMBS * (1 + len(layout.tensors))
        total, entries = yield from self._sum(this, options, 8 * (2 + lanes))
        self._cells.setdefault("train", sparse.cells_for(entries / len(total.agents)))
        movers, logarithms = total.take(2, np.int64).tolist()
        norms, *reaches = sparse.from_limbs(total.take(lanes, np.uint64), REACH_LIMBS)
        usual = math.exp(logarithms / movers / LOG_NORM_STEPS) if movers else 0.0
        # With no earlier rounds to go by, this one's own mean is the yardstick.
        if not limit and norms / 2**64 > (limit := usual * self._job.agents.max_norm_ratio) > 0:
            return (yield from self._measure(this, limit))
        return Units.of_reaches(layout, reaches), usual

    def _sum_with_table(self, this: _Try, options: Mapping[str, Any], size: int) -> Script[tuple[Reply, Total]]:
        kind = this.ask.kind
        while True:
            cells = self._cells.get(kind, sparse.cells_for(_FIRST_ENTRIES))
            lanes = cells * sparse.CELL_LIMBS
            total, entries = yield from self._sum(this, {**options, "cells": cells}, 8 * lanes + size, is_last=True)
            if (numbers := sparse.decode(total.take(lanes, np.uint64), total.name)) is not None:
                self._cells[kind] = min(sparse.cells_for(1.2 * sparse.count_entries(numbers)), sparse.MAX_CELLS)
                return tallies.pooled(kind, numbers, total.agents), total
            if cells >= min(4 * sparse.cells_for(entries), sparse.MAX_CELLS):
                raise FedgeError(f"what the agents' {kind}() returned is too large to be masked, or cannot be read")
            self._cells[kind] = min(max(2 * cells, sparse.cells_for(entries / len(total.agents))), sparse.MAX_CELLS)

    def _sum(
        self, this: _Try, options: Mapping[str, Any], size: int, is_last: bool = False
    ) -> Script[tuple[Total, int]]:
        """Also gives how many entries the agents' tables have between them."""
        ask = this.ask
        work = {"work": fingerprint(ask.kind, ask.round, ask.options), **options}
        secure_sum = SecureSum(ask.round, this.agents, this.fewest, work)
        total = yield from secure_sum.run(8 * _HEAD_LANES + size, is_last and ask.settles_updates)
        heads, entries = total.take(_HEAD_LANES, np.uint64).tolist()
        if heads != len(total.agents):
            raise FellShort("a secure sum went wrong", {"one of the agents": "its masks did not cancel"})
        this.agents = total.agents
        return total, entries


def _without(receipts: Replies) -> Replies:
    """An exchange that ended short, or one whose replies are withheld, since too few could have hidden them."""
    replies = Replies(receipt for receipt in receipts if not receipt.samples)
    replies.present, replies.withheld = receipts.present, len(receipts) - len(replies)
    return replies
