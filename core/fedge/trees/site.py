"""What a worker holds for one site. It is only a cache: any request has all that it takes to build it again."""

import math
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import numpy as np

from fedge import scores
from fedge.data.tables.schema import Encoded
from fedge.tensors.layout import Array
from fedge.trees import quantiles
from fedge.trees.binned import SHARD_ROWS, BinnedRows, Gradients
from fedge.trees.bins import Bins
from fedge.trees.forest import Heading, leaf_values
from fedge.trees.forest_chunks import Margins, read
from fedge.trees.growing import read_level
from fedge.worker.faults import data_fault
from fedge.worker.steps import step
from fedge.worker_messages import Files, Report

Options = Mapping[str, Any]


class RawRows:
    """Rows as they were read: the test rows, and the training rows until they are binned."""

    def __init__(self, heading: Heading, rows: Encoded) -> None:
        self._heading, self.inputs, self.labels = heading, rows.inputs, rows.targets
        self.skipped_share = rows.skipped / max(len(rows.targets) + rows.skipped, 1)
        self._margins: Margins | None = None
        self._keys: dict[int, Array] = {}

    def margins(self, options: Options, inputs: Files) -> Margins:
        while not (self._margins and self._margins.catch_up(options, inputs, self._add_round)):
            self._margins = Margins(self._heading, len(self.labels), options["first_margins"])
        return self._margins

    def keys(self, column: int) -> Array:
        if column not in self._keys:
            self._keys[column] = quantiles.sorted_keys(self.inputs[:, column])
        return self._keys[column]

    def _add_round(self, nodes: Array) -> None:
        assert self._margins
        self._margins.values += leaf_values(self._heading, nodes, self.inputs)
        step()


class Training:
    """Binned rows. Trees from before, as after a warm start, may split within a bin, so they met the raw rows."""

    def __init__(self, heading: Heading, raw: RawRows, options: Options, inputs: Files) -> None:
        self.labels, self.skipped_share, self.margins = raw.labels, raw.skipped_share, raw.margins(options, inputs)
        self.bins, self._bins_digest = Bins.read(read(inputs["bins"]), len(heading.columns)), options["bins"]
        length = math.ceil(len(self.labels) / math.ceil(len(self.labels) / SHARD_ROWS))
        stretches = (slice(start, start + length) for start in range(0, len(self.labels), length))
        self.shards = [(rows, BinnedRows(heading, self.bins, raw.inputs[rows])) for rows in stretches]

    def catch_up(self, options: Options, inputs: Files) -> bool:
        return options["bins"] == self._bins_digest and self.margins.catch_up(options, inputs, self._add_round)

    def _add_round(self, nodes: Array) -> None:
        for rows, shard in self.shards:
            shard.add_leaves(nodes, self.margins.values[:, rows])


class TreeSite:
    def __init__(
        self, heading: Heading, read_rows: Callable[[str], Encoded | None], subsample: float, seed: int
    ) -> None:
        self._heading, self._read_rows, self._subsample, self._seed = heading, read_rows, subsample, seed
        self._training: Training | None = None
        # The forest that they are for, each shard's gradients, and the loss.
        self._gradients: tuple[str, list[Gradients], float] | None = None

    @cached_property
    def raw(self) -> RawRows:
        rows = self._read_rows("train")
        if rows is None or not len(rows.targets):
            raise data_fault("it has zero training samples")
        return RawRows(self._heading, rows)

    def train(self, options: Options, inputs: Files) -> tuple[Array, Report]:
        if options["step"] == "labels":
            return self._heading.objective.label_sums(self.raw.labels), Report(len(self.raw.labels))
        if options["step"] == "survey":
            counts = quantiles.count_ranges(read(inputs["ranges"]), options["shift"], self.raw.keys)
            return counts, Report(len(self.raw.labels))
        if not (self._training and self._training.catch_up(options, inputs)):
            self._training = self._gradients = None
            self._training = Training(self._heading, self.raw, options, inputs)
            del self.raw
        training, (nodes, wanted) = self._training, read_level(read(inputs["level"]), self._heading)
        if not self._gradients or self._gradients[0] != options["forest"]:
            self._gradients = options["forest"], *self._differentiate(training, int(nodes["round"][0]))
        _, gradients, loss = self._gradients
        metrics = {"loss": loss, "skipped_share": training.skipped_share}
        histograms = np.zeros((2, len(wanted), training.bins.slots), np.int64)
        for (_, shard), own in zip(training.shards, gradients, strict=True):
            shard.add_histograms(nodes, wanted, own, histograms)
            step()
        return histograms, Report(len(training.labels), metrics)

    def evaluate(self, options: Options, inputs: Files) -> tuple[scores.Statistics | None, Report]:
        if not (test := self._test):
            return None, Report()
        objective, margins = self._heading.objective, test.margins(options, inputs).values
        statistics = objective.statistics(margins, test.labels)
        metrics = {name: value for name, value in scores.metrics(statistics).items() if value is not None}
        return statistics, Report(len(test.labels), {"loss": objective.loss(margins, test.labels), **metrics})

    @cached_property
    def _test(self) -> RawRows | None:
        rows = self._read_rows("test")
        return RawRows(self._heading, rows) if rows and len(rows.targets) else None

    def _differentiate(self, training: Training, number: int) -> tuple[list[Gradients], float]:
        objective, margins = self._heading.objective, training.margins.values
        first, second = objective.gradients(margins, training.labels)
        if self._subsample < 1:
            is_drawn = np.random.default_rng([self._seed, number]).random(margins.shape) < self._subsample
            first, second = first * is_drawn, second * is_drawn
        gradients = [shard.gradients(first[:, rows], second[:, rows]) for rows, shard in training.shards]
        return gradients, objective.loss(margins, training.labels)
