"""The model: one array of nodes, a round after a round.

A round's nodes start with a root for each output, and go on level by level. So a node keeps its number as its tree
grows, and a forest only ever grows at its end.
"""

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property, lru_cache
from typing import Any, Self

import numpy as np
import safetensors.numpy

from fedge.data.tables.schema import Schema
from fedge.tensors.layout import DTYPES, Array, Layout, TensorSpec
from fedge.trees.objective import Objective

_DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}


@dataclass(frozen=True)
class Heading:
    """What a forest takes and gives."""

    objective: Objective
    columns: list[str]
    # None for a numeric column.
    categories: list[list[str] | None]
    classes: list[str] | None

    @classmethod
    def of(cls, schema: Schema, objective: Objective) -> Self:
        features = schema.features
        return cls(objective, [f.name for f in features], [f.categories for f in features], schema.label.categories)

    @cached_property
    def text(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @cached_property
    def is_categorical(self) -> Array:
        return np.array([categories is not None for categories in self.categories])

    @cached_property
    def node(self) -> np.dtype[Any]:
        most_categories = max(len(categories or ()) for categories in self.categories)
        return np.dtype(
            [
                ("round", "<i4"),
                ("output", "<i4"),
                # The left child's number within the round, or 0 in a leaf. The right child comes next.
                ("left", "<i4"),
                ("column", "<i4"),
                # What a leaf adds to the margin. In a split, numbers below it go left.
                ("value", "<f4"),
                ("gain", "<f4"),
                # The sum of its rows' hessians.
                ("cover", "<f4"),
                ("missing_left", "?"),
                # A bit for each category that goes right.
                ("right_set", "u1", (most_categories // 8 + 1,)),
            ]
        )


@dataclass(frozen=True)
class Forest:
    heading: Heading
    first_margins: Array
    nodes: Array

    @classmethod
    def read(cls, data: bytes) -> Self:
        tensors = safetensors.numpy.load(data)
        heading = _read_heading(tensors["heading"].tobytes())
        nodes = np.zeros(len(tensors["nodes.round"]), heading.node)
        for name in heading.node.names or ():
            nodes[name] = tensors[f"nodes.{name}"]
        return cls(heading, tensors["first_margins"], nodes)

    def pieces(self) -> Iterator[bytes]:
        """A safetensors file in the form of every fedge model."""
        tensors = {f"nodes.{name}": self.nodes[name] for name in self.heading.node.names or ()}
        tensors["first_margins"] = self.first_margins
        tensors["heading"] = np.frombuffer(self.heading.text, np.uint8)
        layout = Layout(TensorSpec(name, _DTYPE_NAMES[each.dtype], each.shape) for name, each in tensors.items())
        yield layout.header
        yield from (tensors[spec.name].tobytes() for spec in layout.tensors)

    @property
    def rounds(self) -> int:
        return int(self.nodes["round"][-1]) + 1 if len(self.nodes) else 0

    def margins(self, inputs: Array) -> Array:
        """Float32 (outputs, rows)."""
        margins = np.repeat(self.first_margins[:, None], len(inputs), axis=1)
        for nodes in by_round(self.nodes):
            margins += leaf_values(self.heading, nodes, inputs)
        return margins

    def trees(self) -> Iterator[Array]:
        """Each tree by itself, with its nodes numbered from its root."""
        for nodes in by_round(self.nodes):
            for output in range(self.heading.objective.outputs):
                tree = nodes[numbers := np.flatnonzero(nodes["output"] == output)]
                tree["left"] = np.searchsorted(numbers, tree["left"])
                yield tree

    def importance(self, most: int) -> dict[str, float]:
        """The columns with the largest shares of all gain."""
        gains = np.bincount(self.nodes["column"], self.nodes["gain"])
        ranked = np.argsort(-gains, kind="stable")[:most]
        return {self.heading.columns[at]: round(float(gains[at] / gains.sum()), 4) for at in ranked if gains[at]}


@lru_cache(maxsize=4)
def _read_heading(text: bytes) -> Heading:
    """Every round of a job has the same, and it may list thousands of categories."""
    fields = json.loads(text)
    return Heading(**fields | {"objective": Objective(**fields["objective"])})


def by_round(nodes: Array) -> list[Array]:
    return np.split(nodes, np.flatnonzero(np.diff(nodes["round"])) + 1) if len(nodes) else []


def right_sets(nodes: Array) -> Array:
    """Whether each category goes right. There is always at least one position to spare."""
    return np.unpackbits(nodes["right_set"], axis=-1, bitorder="little").view(bool)


def pack_sets(goes_right: Array, node: np.dtype[Any]) -> Array:
    padded = np.zeros((len(goes_right), 8 * node["right_set"].itemsize), bool)
    padded[:, : goes_right.shape[1]] = goes_right
    return np.packbits(padded, axis=-1, bitorder="little")


def leaf_values(heading: Heading, nodes: Array, inputs: Array) -> Array:
    """What one round's `nodes` add to the margins of raw rows."""
    left, column, value, missing_left = (nodes[name].copy() for name in ("left", "column", "value", "missing_left"))
    sets, rows = right_sets(nodes), np.arange(len(inputs))
    at = np.repeat(np.arange(heading.objective.outputs)[:, None], len(inputs), axis=1)
    while (children := left[at]).any():
        cells = inputs[rows, columns := column[at]]
        goes_right, is_missing = cells >= value[at], np.isnan(cells)
        if (is_category := heading.is_categorical[columns] & ~is_missing).any():
            goes_right[is_category] = sets[at[is_category], cells[is_category].astype(np.intp)]
        goes_right[is_missing] = ~missing_left[at[is_missing]]
        at = np.where(children, children + goes_right, at)
    return np.asarray(value[at])
