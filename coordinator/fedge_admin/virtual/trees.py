"""A simulation's worker for trees, in which each agent's rows are its part of one dataset."""

from functools import cache
from pathlib import Path

import numpy as np

from fedge.data.tables.params import Params
from fedge.data.tables.schema import Encoded, Schema
from fedge.errors import FedgeError
from fedge.tensors.layout import Array
from fedge.trees.runner import TreeRunner
from fedge.trees.tables import Tables
from fedge.worker_messages import Setup
from fedge_admin.virtual.splits import POOLED, Deal, Split, site_folders


class VirtualTreeRunner(TreeRunner):
    def _open_tables(self, setup: Setup) -> Tables:
        assert setup.split and setup.dataset
        root, split = Path(setup.dataset), Split(**setup.split)
        if split.deals_items:
            return _DealtTables(root, self._table_params, split, self._seed)
        return _FolderTables(root, self._table_params, split.file)


class _FolderTables(Tables):
    def __init__(self, root: Path, params: Params, file: str) -> None:
        super().__init__(root, params)
        self._file = file

    def rows(self, agent: str, part: str) -> Encoded | None:
        if agent != POOLED:
            return super().rows(agent, part)
        found = [rows for name in site_folders(self._root) if (rows := self.rows(name, part))]
        if not found:
            return None
        inputs = np.concatenate([rows.inputs for rows in found])
        targets = np.concatenate([rows.targets for rows in found])
        return Encoded(inputs, targets, sum(rows.skipped for rows in found))

    def _path(self, agent: str) -> Path:
        return self._root / agent / self._file


class _DealtTables(Tables):
    def __init__(self, root: Path, params: Params, split: Split, seed: int) -> None:
        super().__init__(root, params)
        self._split, self._seed = split, seed

    def use(self, schema: Schema) -> None:
        super().use(schema)
        self._whole = cache(lambda part: Tables.rows(self, POOLED, part))
        self._dealt = cache(Deal(self._split, self._seed, self._labels).rows)

    def rows(self, agent: str, part: str) -> Encoded | None:
        whole = self._whole(part)
        if whole is None or agent == POOLED:
            return whole
        own = self._dealt(part, len(whole.targets))[self._split.index_of(agent)]
        skipped = whole.skipped * len(own) // max(len(whole.inputs), 1)
        return Encoded(whole.inputs[own], whole.targets[own], skipped)

    def _labels(self, part: str) -> Array:
        if not self._schema.label.categories:
            raise FedgeError("a regression has no classes to split by; try --split iid or --split column:NAME")
        whole = self._whole(part)
        assert whole
        return whole.targets
