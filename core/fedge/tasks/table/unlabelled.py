"""Rows to predict for, read as the model's training rows were. The label's column may be there or not."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from fedge.errors import FedgeError
from fedge.tasks.table.params import Params, column_key
from fedge.tasks.table.reader import read_table
from fedge.tasks.table.schema import Field, encode_inputs
from fedge.tensors.layout import Array
from fedge.text import listing


class _Unlabelled(Params):
    @property
    def named_columns(self) -> list[str]:
        return self.features

    def uses(self, key: str) -> bool:
        return key in map(column_key, self.features)

    def could_be_header(self, keys: Sequence[str]) -> bool:
        return 2 * len(set(map(column_key, self.features)).intersection(keys)) >= len(self.features)

    def no_header(self) -> str:
        return f"no header row names the model's columns: {listing(self.features, 20)}"

    def names_by_position(self, width: int) -> list[str]:
        if width == len(self.columns) - 1:
            return [name for name in self.columns if column_key(name) != self.label_key]
        return super().names_by_position(width)


def read_inputs(path: Path, metadata: Mapping[str, str]) -> tuple[Array, str, list[int]]:
    """The model's input, and where each row of it came from: "line" or "row", and the numbers."""
    names, categories = json.loads(metadata["columns"]), json.loads(metadata["categories"])
    # Not validated: they were when the job was submitted.
    params = _Unlabelled.model_construct(**json.loads(metadata["table"]), features=names, categorical=[*categories])
    table = read_table(path, params)
    if not len(table):
        raise FedgeError(f"{path.name} has no rows")
    for name in names:
        if name not in categories and table.columns[column_key(name)].kind == "text":
            raise FedgeError(f"{path.name}: the column {name!r} is text, and the model takes numbers")
    inputs = encode_inputs(table, [Field(name, categories.get(name)) for name in names])
    if table.lines is None:
        return inputs, "row", [*range(1, len(table) + 1)]
    return inputs, "line", table.lines.tolist()
