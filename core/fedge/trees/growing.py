"""One round's trees, grown side by side with one exchange for each level."""

import numpy as np

from fedge.blob import Blob
from fedge.exchange.reply import FellShort
from fedge.exchange.script import Script
from fedge.tensors.layout import Array
from fedge.trees.bins import Bins
from fedge.trees.cohort import Cohort
from fedge.trees.forest import Forest, Heading
from fedge.trees.params import Parameters
from fedge.trees.splits import Splitter

# XGBoost makes no split for less.
_LEAST_GAIN = 1e-6


def grow(cohort: Cohort, params: Parameters, forest: Forest, bins: Bins, allowed: Array) -> Script[Array]:
    """The round's nodes. `allowed` says which columns each output's tree may use."""
    heading, splitter = forest.heading, Splitter(params, forest.heading, bins)

    def leaves(outputs: Array, sums: Array) -> Array:
        made = np.zeros(len(outputs), heading.node)
        made["round"], made["output"] = forest.rounds, outputs
        made["value"], made["cover"] = params.eta * splitter.weights(sums), sums[1] * heading.objective.hessian_unit
        return made

    level = np.arange(heading.objective.outputs)
    sent = yield from _histograms(cohort, bins, leaves(level, np.zeros((2, len(level)))), level)
    totals = _totals(sent, bins)
    nodes, histograms = leaves(level, totals), splitter.running_sums(sent, totals).astype(np.float64)
    for depth in range(1, params.max_depth + 1):
        best = splitter.best(histograms, totals, allowed[nodes["output"][level]])
        chosen = np.flatnonzero((best.nodes["gain"] > _LEAST_GAIN) & (best.nodes["gain"] >= params.gamma))
        parents, pairs = level[chosen], np.arange(len(chosen))
        for field in ("column", "value", "gain", "missing_left", "right_set"):
            nodes[field][parents] = best.nodes[field][chosen]
        nodes["left"][parents] = len(nodes) + 2 * pairs
        totals = np.stack([best.left, totals - best.left], axis=-1)[:, chosen].reshape(2, -1)
        level = len(nodes) + np.arange(2 * len(chosen))
        nodes = np.concatenate([nodes, leaves(nodes["output"][parents].repeat(2), totals)])
        if depth == params.max_depth or not len(chosen):
            break
        # Sites send the smaller of two siblings. The other is what that leaves of their parent.
        smaller = 2 * pairs + (totals[1, 1::2] < totals[1, ::2])
        sent = yield from _histograms(cohort, bins, nodes, level[smaller])
        if not np.array_equal(sent_totals := _totals(sent, bins), totals[:, smaller]):
            raise FellShort("the sites' sums did not agree between levels")
        above, histograms = histograms, np.empty((2, len(level), bins.slots))
        sent = splitter.running_sums(sent, sent_totals)
        for pair, (parent, child) in enumerate(zip(chosen.tolist(), smaller.tolist(), strict=True)):
            histograms[:, child] = sent[:, pair]
            np.subtract(above[:, parent], histograms[:, child], out=histograms[:, child ^ 1])
    return nodes


def read_level(data: bytes, heading: Heading) -> tuple[Array, list[int]]:
    """A site's half: the round's nodes so far, and those whose histograms are wanted."""
    nodes = np.frombuffer(data, heading.node, len(data) // (heading.node.itemsize + 1))
    return nodes, np.flatnonzero(np.frombuffer(data, bool, offset=nodes.nbytes)).tolist()


def _histograms(cohort: Cohort, bins: Bins, nodes: Array, wanted: Array) -> Script[Array]:
    shape, is_wanted = (2, len(wanted), bins.slots), np.zeros(len(nodes), bool)
    is_wanted[wanted] = True

    def is_sound(values: Array) -> bool:
        by_column = np.add.reduceat(values.reshape(shape), bins.first_slots, axis=2)
        return bool(values.reshape(shape)[1].min() >= 0 and (by_column == by_column[..., :1]).all())

    inputs = {"level": Blob.of(nodes.tobytes() + is_wanted.tobytes())}
    total = yield from cohort.total({"step": "level"}, inputs, 2 * len(wanted) * bins.slots, is_sound)
    return total.reshape(shape)


def _totals(histograms: Array, bins: Bins) -> Array:
    return np.asarray(histograms[..., : bins.missing_slots[0] + 1].sum(axis=2))
