"""An earlier job's forest, for a fleet whose columns may be in another order and whose categories may have changed."""

import numpy as np
from safetensors import SafetensorError

from fedge.data.tables.cells import category_key
from fedge.data.tables.params import column_key
from fedge.errors import FedgeError
from fedge.tensors.layout import Array
from fedge.text import listing
from fedge.trees.forest import Forest, Heading, by_round, pack_sets, right_sets


def carried_over(weights: bytes, heading: Heading) -> Forest:
    old = _read(weights)
    if _predicts(old.heading) != _predicts(heading):
        raise FedgeError(f"[model] weights are for {_predicts(old.heading)}, and this job is {_predicts(heading)}")
    nodes = np.zeros(len(old.nodes), heading.node)
    for field in set(heading.node.names or ()) - {"right_set"}:
        nodes[field] = old.nodes[field]
    positions = {column_key(name): position for position, name in enumerate(heading.columns)}
    for column in np.unique(old.nodes["column"][old.nodes["left"] > 0]).tolist():
        name, categories = old.heading.columns[column], old.heading.categories[column]
        position = positions.get(column_key(name))
        if position is None or heading.is_categorical[position] != (categories is not None):
            kind = "numeric" if categories is None else "categorical"
            raise FedgeError(f"[model] weights split on the {kind} column {name!r}, which this job does not have")
        splits = (old.nodes["left"] > 0) & (old.nodes["column"] == column)
        nodes["column"][splits] = position
        if categories is not None:
            sets = _renumbered(old.nodes[splits], categories, heading.categories[position] or [])
            nodes["right_set"][splits] = pack_sets(sets, heading.node)
    return Forest(heading, old.first_margins, nodes)


def _read(weights: bytes) -> Forest:
    try:
        forest = Forest.read(weights)
        if _is_sound(forest) and _predicts(forest.heading):
            return forest
    except (SafetensorError, LookupError, ValueError, TypeError, AttributeError, RecursionError):
        pass
    raise FedgeError("[model] weights are not fedge's trees; name a trees job, or its export with --format safetensors")


def _is_sound(forest: Forest) -> bool:
    """Whether every walk from a root ends in a leaf of the same tree."""
    outputs, columns = forest.heading.objective.outputs, forest.nodes["column"]
    for number, nodes in enumerate(by_round(forest.nodes)):
        splits = np.flatnonzero(nodes["left"])
        if not (
            nodes["round"][0] == number
            and np.array_equal(nodes["left"][splits], outputs + 2 * np.arange(len(splits)))
            and (nodes["left"][splits] > splits).all()
            and np.array_equal(nodes["output"], np.r_[:outputs, nodes["output"][splits].repeat(2)])
        ):
            return False
    in_range = ((columns >= 0) & (columns < len(forest.heading.columns))).all()
    return bool(in_range and forest.first_margins.shape == (outputs,) and forest.first_margins.dtype == np.float32)


def _predicts(heading: Heading) -> str:
    classes = [category_key(name) for name in heading.classes or ()]
    return heading.objective.name + (f" with the classes {listing(classes, len(classes))}" if classes else "")


def _renumbered(splits: Array, old: list[str], new: list[str]) -> Array:
    """To the old trees a new category was a missing cell, so it goes that way."""
    positions = {category_key(name): position for position, name in enumerate(old)}
    sets = np.column_stack([right_sets(splits)[:, : len(old)], ~splits["missing_left"]])
    sets = sets[:, [positions.get(category_key(name), len(old)) for name in new]]
    # Exports cannot hold an empty set, so one gets a position that no category has.
    return np.column_stack([sets, ~sets.any(axis=1)])
