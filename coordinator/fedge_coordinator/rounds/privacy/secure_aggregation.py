"""The coordinator's half of secure aggregation. It wraps an exchange, and gives back one reply for the whole cohort."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.named_sums import NamedSums
from fedge.exchange.reply import FellShort, Replies, Reply
from fedge.exchange.script import Ask, Script
from fedge.exchange.want import Want, WeightedMean, WholeNumbers, weight_of
from fedge.exchange.who import SameCohort
from fedge.exchange.work import fingerprint
from fedge.methods.fedavg import Reducer
from fedge.privacy import sparse
from fedge.privacy.changes import REACH_LIMBS, Units, moved
from fedge.privacy.guard import LOG_NORM_STEPS
from fedge.privacy.secure_sum import SecureSum, Total
from fedge.tensors import whole_numbers

_FIRST_ENTRIES = 16
_HEAD_LANES = 2


@dataclass
class _Results:
    """The results of one exchange, which the agents hold. Each sum is over those who are still there."""

    ask: Ask
    receipts: Replies
    agents: Sequence[str]
    fewest: int


class SecureAggregation:
    """Its scripts raise FellShort when too few are left for a sum. Nothing is revealed then."""

    def __init__(self, min_cohort: int, new_file: Callable[[], Path]) -> None:
        self._min_cohort, self._new_file = min_cohort, new_file
        # For each kind of reply, the size of table that is likely to do.
        self._cells: dict[type[Want], int] = {}

    def exchange(self, ask: Ask) -> Script[Replies]:
        results = yield from self._have_work_done(ask)
        others = Replies(receipt for receipt in results.receipts if not receipt.samples)
        others.faults = results.receipts.faults
        if len(results.agents) < results.fewest:
            if not ask.want.is_optional:
                raise FedgeError(f"a secure sum needs {results.fewest} agents, and {len(results.agents)} have a part")
            others.withheld = len(results.agents)
            return others
        match ask.want:
            case WeightedMean() as want:
                summed = yield from self._mean(results, want)
            case WholeNumbers(size=size):
                pooled, total = yield from self._sum_with_table(results, {"integers": size}, 8 * size)
                summed = ask.want.check(
                    replace(pooled, payload=Blob.of(whole_numbers.pack(total.take(size, np.int64))))
                )
            case NamedSums():
                pooled, _ = yield from self._sum_with_table(results, {}, 0)
                summed = ask.want.check(pooled)
            case _:
                raise FedgeError("the method wants each agent's own reply, which secure aggregation hides")
        return Replies([summed, *others])

    def summed_in(self, units: Units, ask: Ask, options: Mapping[str, Any]) -> Script[tuple[Reply, Reducer]]:
        """The sum of the updates' changes, in units that are known to fit."""
        results = yield from self._have_work_done(ask)
        pooled, total = yield from self._sum_with_table(results, options, units.nbytes)
        return pooled, units.reader(total.take)

    def _have_work_done(self, ask: Ask) -> Script[_Results]:
        receipts: Replies = yield replace(ask, want=ask.want.as_receipts())
        agents = [receipt.agent for receipt in receipts if receipt.samples]
        needed = len(ask.who.agents) if isinstance(ask.who, SameCohort) else ask.who.quorum
        return _Results(ask, receipts, agents, max(needed, self._min_cohort))

    def _mean(self, results: _Results, want: WeightedMean) -> Script[Reply]:
        units, norm = yield from self._measure(results, want, want.limit.largest() if want.limit else 0)
        options = {"units": units.pack(), "by_samples": want.by_samples}
        pooled, total = yield from self._sum_with_table(results, options, units.nbytes)
        start, change, weight = want.start, units.reader(total.take), weight_of(pooled, want.by_samples)
        mean = start.rewrite(lambda piece: moved(start, piece, change(piece) / weight), self._new_file())
        was_lost = any(each.state_was_lost and each.agent in pooled.agents for each in results.receipts)
        return replace(pooled, payload=mean.blob, norm=norm, state_was_lost=was_lost)

    def _measure(self, results: _Results, want: WeightedMean, largest_norm: float) -> Script[tuple[Units, float]]:
        """A first, small sum finds the units that cannot overflow, and the geometric mean of the updates' norms."""
        layout = want.start.layout
        options = {"by_samples": want.by_samples, "largest_norm": largest_norm, "cells": 0}
        options["usual_norm"] = want.limit.usual() if want.limit else 0
        lanes = REACH_LIMBS * (1 + len(layout.tensors))
        total, entries = yield from self._sum(results, options, 8 * (2 + lanes))
        self._cells.setdefault(type(want), sparse.cells_for(entries / len(total.agents)))
        movers, logarithms = total.take(2, np.int64).tolist()
        norms, *reaches = sparse.from_limbs(total.take(lanes, np.uint64), REACH_LIMBS)
        usual = math.exp(logarithms / movers / LOG_NORM_STEPS) if movers else 0.0
        # With no earlier rounds to go by, this one's own mean is the yardstick.
        if want.limit and not largest_norm and norms / 2**64 > want.limit.largest([usual]) > 0:
            return (yield from self._measure(results, want, want.limit.largest([usual])))
        return Units.of_reaches(layout, reaches), usual

    def _sum_with_table(self, results: _Results, options: Mapping[str, Any], size: int) -> Script[tuple[Reply, Total]]:
        """The named numbers come first, in a table that grows until it can be read."""
        want = results.ask.want
        named, form = want if isinstance(want, NamedSums) else NamedSums(), type(want)
        while True:
            cells = self._cells.get(form, sparse.cells_for(_FIRST_ENTRIES))
            lanes = cells * sparse.CELL_LIMBS
            total, entries = yield from self._sum(results, {**options, "cells": cells}, 8 * lanes + size)
            if (numbers := sparse.decode(total.take(lanes, np.uint64), total.name)) is not None:
                self._cells[form] = min(sparse.cells_for(1.2 * sparse.count_entries(numbers)), sparse.MAX_CELLS)
                return named.finish(numbers, total.agents), total
            if cells >= min(4 * sparse.cells_for(entries), sparse.MAX_CELLS):
                raise FedgeError(f"the agents' {want.noun} are too large to be masked, or cannot be read")
            self._cells[form] = min(max(2 * cells, sparse.cells_for(entries / len(total.agents))), sparse.MAX_CELLS)

    def _sum(self, results: _Results, options: Mapping[str, Any], size: int) -> Script[tuple[Total, int]]:
        """Also gives how many entries the agents' tables have between them."""
        work = results.ask.work
        about = {"work": fingerprint(work.kind, work.round, work.options), **options}
        total = yield from SecureSum(work.round, results.agents, results.fewest, about).run(8 * _HEAD_LANES + size)
        heads, entries = total.take(_HEAD_LANES, np.uint64).tolist()
        if heads != len(total.agents):
            raise FellShort("a secure sum went wrong: the masks of one of the agents did not cancel")
        results.agents = total.agents
        return total, entries
