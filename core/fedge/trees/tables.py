"""Whose rows a request is about: a device's own table, or in a simulation each agent's part of the dataset."""

from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fedge import facts
from fedge.data.tables.params import Params
from fedge.data.tables.reader import Table, read_split
from fedge.data.tables.schema import Encoded, Schema, describe
from fedge.errors import FedgeError
from fedge.tensors.layout import Array
from fedge.worker.splits import POOLED, Deal, Split, site_folders


class Tables:
    def __init__(self, root: Path, split: Split | None, params: Params) -> None:
        self._root, self._split, self._params = root, split, params
        self._facts: dict[Path, Any] = {}
        # The table last described, which is about to be wanted again.
        self._latest: dict[Path, Table | None] = {}

    def facts(self, agent: str) -> Any:
        if (path := self._path(agent)) not in self._facts:
            table = read_split(path, "train", self._params)
            assert table is not None
            self._facts[path], self._latest = facts.encode(describe(table, self._params)), {path: table}
        return self._facts[path]

    def use(self, schema: Schema, seed: int) -> None:
        """Call this before `rows`."""
        self._schema, self._whole = schema, cache(lambda part: self._read(self._root, part))
        if self._split:
            self._dealt = cache(Deal(self._split, seed, self._labels).rows)

    def rows(self, agent: str, part: str) -> Encoded | None:
        """`part` is "train" or "test"."""
        if self._split and self._split.deals_items:
            if (whole := self._whole(part)) is None or agent == POOLED:
                return whole
            own = self._dealt(part, len(whole.targets))[self._split.index_of(agent)]
            return Encoded(whole.inputs[own], whole.targets[own], whole.skipped * len(own) // max(len(whole.inputs), 1))
        if agent != POOLED:
            return self._read(self._path(agent), part)
        if not (found := [rows for name in site_folders(self._root) if (rows := self.rows(name, part))]):
            return None
        inputs, targets = np.concatenate([r.inputs for r in found]), np.concatenate([r.targets for r in found])
        return Encoded(inputs, targets, sum(rows.skipped for rows in found))

    def _path(self, agent: str) -> Path:
        return self._root / agent / self._split.file if self._split and not self._split.deals_items else self._root

    def _read(self, path: Path, part: str) -> Encoded | None:
        is_at_hand = part == "train" and path in self._latest
        table = self._latest.pop(path) if is_at_hand else read_split(path, part, self._params)
        return None if table is None else self._schema.encode(table, part, by_column=True)

    def _labels(self, part: str) -> Array:
        if not self._schema.label.categories:
            raise FedgeError("a regression has no classes to split by; try --split iid or --split column:NAME")
        whole = self._whole(part)
        assert whole
        return whole.targets
