"""What a site says of its table, and the columns, scales and classes that the fleet's pooled facts give."""

import json
import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedge.data.tables import cells
from fedge.data.tables.columns import Column
from fedge.data.tables.params import Params, column_key
from fedge.data.tables.reader import Table
from fedge.errors import FedgeError
from fedge.facts import Alike
from fedge.tensors.layout import Array
from fedge.text import suggest

MAX_CLASSES = 4096
# A numeric label with more values than this is a quantity, unless the job says otherwise.
_MOST_GUESSED_CLASSES = 20
_LONGEST_CATEGORY = 100
_ADVICE = "correct the file, or under [params] add the column to ignore or categorical"


def describe(table: Table, params: Params) -> dict[str, Any]:
    """All that leaves a site before round 1. It is of the labelled rows."""
    table = table.take(~np.isnan(table.columns[params.label_key].values))
    if not len(table):
        raise FedgeError(f"{table.file} has no rows with a value in the column {params.label!r}")
    columns = {key: _facts(column, params, key == params.label_key) for key, column in table.columns.items()}
    kinds = {key: column.kind for key, column in table.columns.items()}
    return {"kinds": Alike("column", kinds, _ADVICE), "rows": len(table), "columns": columns, "ignored": table.ignored}


def _facts(column: Column, params: Params, is_label: bool) -> dict[str, Any]:
    present = column.present
    facts: dict[str, Any] = {"spellings": {column.name}, "missing": len(column.values) - len(present)}
    if is_label and (params.classes or params.positive):
        return facts
    # Sums over very few rows would give their values away.
    if column.words is None and len(present) >= params.min_category_rows:
        facts["sums"] = np.array([len(present), present.sum(), present @ present])
    if column.words is None:
        if not is_label or params.kind == "regression":
            return facts
        if (present % 1).any() or len(np.unique(present)) > _MOST_GUESSED_CLASSES:
            return facts | {"sites_with_quantities": 1}
    common = Counter(
        {
            word: rows
            for word, rows in column.counts().items()
            if rows >= params.min_category_rows and len(word) <= _LONGEST_CATEGORY
        }
    )
    return facts | {"categories": dict(common.most_common(MAX_CLASSES + 1 if is_label else params.max_categories))}


@dataclass(frozen=True)
class Field:
    name: str
    # None for a number.
    categories: list[str] | None = None
    mean: float = 0.0
    scale: float = 1.0
    has_missing: bool = False


@dataclass(frozen=True)
class Encoded:
    # Float32, (rows, features): a number as it is, a category's position, NaN for a missing or unknown one.
    inputs: Array
    # Int64 positions of classes, or float32 quantities.
    targets: Array
    # Rows left out because their label is missing, or is not among the classes.
    skipped: int


class Schema:
    """The same at every site, and on the coordinator."""

    def __init__(self, pooled: Mapping[str, Any], params: Params) -> None:
        self._params, kinds, columns = params, pooled["kinds"], pooled["columns"]
        for name in params.ignore:
            if column_key(name) not in pooled["ignored"]:
                raise FedgeError(f"[params] ignore: no site has the column {name!r}; {suggest(name, kinds)}")
        order = dict.fromkeys([*map(column_key, params.features or params.columns), *kinds])
        self.features = [
            _field(columns[key], kinds[key], params.max_categories)
            for key in order
            if key in kinds and key != params.label_key
        ]
        if not any(field.categories != [] for field in self.features):
            raise FedgeError(f"there is no column to learn from, besides the label {params.label!r}")
        self.label = self._label(columns[params.label_key], kinds[params.label_key], pooled["rows"])
        self._kinds: Mapping[str, str | None] = kinds

    def encode(self, table: Table, split: str, by_column: bool = False) -> Encoded:
        for field in (*self.features, self.label):
            self._check(table, field, split)
        targets = self._targets(table.columns[self._params.label_key])
        is_known = ~np.isnan(targets)
        if 2 * is_known.sum() < len(table.columns[self._params.label_key].present):
            raise FedgeError(
                f"{table.file}: most values in the column {self.label.name!r} are not among the fleet's classes; "
                "spell them alike everywhere, or list them under [params] in classes or positive"
            )
        inputs = encode_inputs(table, self.features, is_known, by_column)
        dtype = np.int64 if self.label.categories else np.float32
        return Encoded(inputs, targets[is_known].astype(dtype), len(table) - len(inputs))

    def metadata(self) -> dict[str, str]:
        """How to feed an exported model."""
        classes = {"classes": json.dumps(self.label.categories)} if self.label.categories else {}
        return classes | {
            "input": "float32 (batch, columns): raw numbers, a category's position in its list, NaN where missing",
            "columns": json.dumps([field.name for field in self.features]),
            "categories": json.dumps({f.name: f.categories for f in self.features if f.categories is not None}),
            "label": self.label.name,
            "table": json.dumps(self._file_form()),
        }

    def _file_form(self) -> dict[str, Any]:
        """The settings with which a file is read, for `read_inputs`."""
        params = self._params
        form = params.model_dump(include={"label", "columns", "missing", "decimal"})
        if isinstance(params.label, int) and not params.features:
            form["columns"] = params.names_by_position(len(self._kinds) + len(set(params.ignore)))
        return form

    def _label(self, facts: Mapping[str, Any], kind: str, rows: int) -> Field:
        params, name = self._params, min(facts["spellings"])
        if params.classes or params.positive:
            classes = params.classes or ["negative", "positive"]
            if len(set(map(cells.category_key, classes))) < len(classes):
                raise FedgeError("[params] classes names a class twice")
            return Field(name, classes)
        if params.kind == "regression" and kind == "text":
            raise FedgeError(f"a regression needs numbers, and the column {name!r} is text")
        counts = facts.get("categories", {})
        is_quantity = facts.get("sites_with_quantities") or len(counts) > _MOST_GUESSED_CLASSES
        if kind == "numeric" and (is_quantity or 2 * sum(counts.values()) < rows):
            return _field(facts, kind, 0)
        if not 2 <= len(classes := _categories(counts, MAX_CLASSES + 1)) <= MAX_CLASSES:
            raise FedgeError(
                f"the column {name!r} needs 2 to {MAX_CLASSES} classes with {params.min_category_rows} or more rows "
                f"at some site, and has {len(classes)}; list them in [params] classes"
            )
        return Field(name, classes)

    def _targets(self, column: Column) -> Array:
        if self._params.positive:
            return np.asarray(np.sign(column.positions_in(self._params.positive, otherwise=-1) + 1))
        return column.positions_in(self.label.categories) if self.label.categories else column.values

    def _check(self, table: Table, field: Field, split: str) -> None:
        """For test files, and for sites that came after the facts were pooled."""
        if (key := column_key(field.name)) not in table.columns:
            raise FedgeError(f"{table.file} has no column {field.name!r}")
        ours, theirs = table.columns[key].kind, self._kinds[key]
        # A few test rows may happen to have only those categories that look like numbers.
        if ours and theirs and ours != theirs and (ours == "text" or split == "train"):
            raise FedgeError(f"{table.file}: the column {field.name!r} is {ours} here but {theirs} in the fleet")


def encode_inputs(table: Table, fields: Sequence[Field], wanted: Array | None = None, by_column: bool = False) -> Array:
    """`Encoded.inputs`, of all rows or of those where `wanted` is true. `by_column` is its order in memory."""
    rows = np.ones(len(table), bool) if wanted is None else wanted
    inputs = np.empty((rows.sum(), len(fields)), np.float32, "F" if by_column else "C")
    for position, field in enumerate(fields):
        column = table.columns[column_key(field.name)].take(rows)
        inputs[:, position] = column.values if field.categories is None else column.positions_in(field.categories)
    return inputs


def _field(facts: Mapping[str, Any], kind: str | None, most_categories: int) -> Field:
    name = min(facts["spellings"])
    if kind != "numeric":
        return Field(name, _categories(facts.get("categories", {}), most_categories))
    rows, total, squares = facts.get("sums", (1, 0, 0))
    mean, mean_square = total / rows, squares / rows
    # Rounding leaves a constant column a variance that is not quite zero.
    varies = mean_square - mean**2 > 1e-13 * mean_square
    return Field(name, None, mean, math.sqrt(mean_square - mean**2) if varies else 1.0, facts["missing"] > 0)


def _categories(counts: Mapping[str, int], most: int) -> list[str]:
    """The commonest, each in its commonest spelling: numbers in order, and then words."""
    totals: Counter[str] = Counter()
    spellings: dict[str, str] = {}
    for spelling in sorted(counts, key=lambda spelling: (-counts[spelling], spelling)):
        totals[key := cells.category_key(spelling)] += counts[spelling]
        spellings.setdefault(key, spelling)
    numbers = {key: cells.number(key, ".") for key, _ in totals.most_common(most)}
    return [spellings[key] for key in sorted(numbers, key=lambda key: (numbers[key] is None, numbers[key] or 0, key))]
