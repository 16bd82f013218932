from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import TensorDataset

from fedge.data.tables.params import Params
from fedge.data.tables.reader import read_split
from fedge.data.tables.schema import Schema, describe
from fedge.pytorch.task import Task
from fedge.settings.schema import validate
from fedge.tasks.table.network import Network


class Table(Task):
    def __init__(self) -> None:
        self._params = validate(Params, self.params, "job.toml: params")
        self._label_scale, self._skipped = 1.0, 0.0

    def describe(self, path: Path) -> Any:
        table = read_split(path, "train", self._params)
        assert table is not None
        return describe(table, self._params)

    def model(self) -> nn.Module:
        schema = Schema(self.schema, self._params)
        self._label_scale = schema.label.scale
        return Network(schema, self._params)

    def dataset(self, path: Path, split: str) -> TensorDataset | None:
        if (table := read_split(path, split, self._params)) is None:
            return None
        rows = Schema(self.schema, self._params).encode(table, split)
        if split == "train":
            self._skipped = rows.skipped / max(len(table), 1)
        return TensorDataset(torch.from_numpy(rows.inputs), torch.from_numpy(rows.targets))

    def loss(self, output: Any, target: Any) -> Tensor:
        # In units of the label's spread, so that one learning rate suits prices and fractions alike.
        return super().loss(output, target) / self._label_scale**2

    def train(self, model: nn.Module, data: Any) -> dict[str, float]:
        return super().train(model, data) | {"skipped_share": self._skipped}

    def example_input(self) -> Tensor:
        return torch.zeros(2, len(Schema(self.schema, self._params).features))

    def export_metadata(self) -> dict[str, str]:
        schema = Schema(self.schema, self._params)
        return schema.metadata() | {"output": "a logit for each class" if schema.label.categories else "the label"}
