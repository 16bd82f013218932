"""The coordinator's half of one boosting round. A job's first round also agrees on the bins and the first margins."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from fedge.blob import Blob
from fedge.errors import FedgeError
from fedge.exchange.script import Script
from fedge.exchange.who import Sample
from fedge.exchange.work import Work
from fedge.methods.base import Outcome, Round
from fedge.seeds import derive_seed
from fedge.tensors.layout import Array
from fedge.tensors.model import Model
from fedge.trees import forest_chunks
from fedge.trees.bins import Bins
from fedge.trees.cohort import Cohort
from fedge.trees.forest import Forest
from fedge.trees.growing import grow
from fedge.trees.params import Parameters
from fedge.trees.quantiles import agree_on_bins

# In the histograms of one level, at 16 bytes each.
MAX_SLOTS = 2**25
_SHOWN_COLUMNS = 20


def boost(params: Parameters, this: Round) -> Script[Outcome]:
    forest, state, usual = Forest.read(this.model.blob.read()), this.state, this.training
    if "bins" not in state:
        everyone = Cohort(about_forest(usual.work, forest, {}), Sample(usual.who.quorum), this.attempt)
        forest, state = yield from _prepare(everyone, params, forest)
    bins = Bins.read(state["bins"].read(), len(forest.heading.columns))
    cohort = Cohort(about_forest(usual.work, forest, state), usual.who, this.attempt)
    nodes = yield from grow(cohort, params, forest, bins, _draw_columns(params, forest, this.seed))
    grown = replace(forest, nodes=np.concatenate([forest.nodes, nodes]))
    model = Model.of(Blob.write(grown.pieces(), this.new_file()))
    return Outcome(model, [*cohort.updates.values()], state, details={"importance": grown.importance(_SHOWN_COLUMNS)})


def about_forest(work: Work, forest: Forest, state: Mapping[str, Blob]) -> Work:
    """The usual work, with chunks for its model. It always names the bins, or an agent would let go of them."""
    inputs, options = forest_chunks.pack(forest)
    options["bins"] = state["bins"].digest[:32] if state else None
    return replace(work, inputs={"schema": work.inputs["schema"], **state, **inputs}, options=options)


def _prepare(cohort: Cohort, params: Parameters, forest: Forest) -> Script[tuple[Forest, Mapping[str, Blob]]]:
    objective = forest.heading.objective
    label_sums = yield from cohort.total({"step": "labels"}, {}, objective.label_sums_size, objective.are_label_sums)
    if not forest.rounds:
        forest = replace(forest, first_margins=objective.first_margins(label_sums, params.base_score))
    bins = yield from agree_on_bins(cohort, forest.heading, params.max_bin)
    if (slots := objective.outputs * min(2 ** (params.max_depth - 1), cohort.rows) * bins.slots) > MAX_SLOTS:
        raise FedgeError(
            f"the deepest level's histograms could have {slots:,} slots (trees x nodes x bins), and the limit is "
            f"{MAX_SLOTS:,}; lower max_depth or max_bin, or use fewer columns"
        )
    return forest, {"bins": Blob.of(bins.to_bytes())}


def _draw_columns(params: Parameters, forest: Forest, seed: int) -> Array:
    columns, random = len(forest.heading.columns), np.random.default_rng(derive_seed(seed, "columns", forest.rounds))
    drawn = np.arange(columns) < max(1, int(params.colsample_bytree * columns + 1e-9))
    return random.permuted(np.tile(drawn, (forest.heading.objective.outputs, 1)), axis=1)
