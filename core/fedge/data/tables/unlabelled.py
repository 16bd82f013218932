"""Rows to predict for, read as the model's training rows were. The label's column may be there or not."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from fedge.data.tables.params import Params, column_key
from fedge.data.tables.reader import read_table
from fedge.data.tables.schema import Field, encode_inputs
from fedge.errors import FedgeError
from fedge.tensors.layout import Array
from fedge.text import listing, printable

_log = logging.getLogger(__name__)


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
    unit, numbers = ("row", np.arange(1, len(table) + 1)) if table.lines is None else ("line", table.lines)
    inputs = encode_inputs(table, [Field(name, categories.get(name)) for name in names])

    def warn(rows: Array, problem: str) -> None:
        if rows.any():
            _log.warning(
                "warning: %s, %s %s: %s", printable(path.name), unit, listing(map(str, numbers[rows])), problem
            )

    is_blank = np.asarray(np.isnan(inputs).all(axis=1))
    for name, values in zip(names, inputs.T, strict=True):
        column = table.columns[column_key(name)]
        if name not in categories and column.kind == "text":
            raise FedgeError(f"{path.name}: the column {name!r} is text, and the model takes numbers")
        is_unknown = np.isnan(values) & ~np.isnan(column.values) & ~is_blank
        warn(is_unknown, f"the model does not know this category of {name!r}, and takes it as missing")
    if is_blank.all():
        raise FedgeError(f"{path.name} has no rows with a value that the model can use")
    warn(is_blank, "left out, for want of any value that the model can use")
    return inputs[~is_blank], unit, numbers[~is_blank].tolist()
