"""A forest as one ONNX file, checked in onnxruntime against fedge's own predictions."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from onnx import NodeProto, TensorProto, helper

from fedge.errors import FedgeError
from fedge.onnx_files.reference import Mismatch, Reference, verify
from fedge.onnx_files.session import open_session
from fedge.tensors.layout import Array
from fedge.trees.forest import Forest, right_sets
from fedge.trees.params import BINARY, REGRESSION

_CHECKED_ROWS = 512
# As a share of the largest prediction. Float32 sums in another order differ by far less.
_TOLERANCE = 1e-4


def export_onnx(forest: Forest, metadata: Mapping[str, str], result: BinaryIO) -> tuple[Reference, float]:
    """Write the file. Returns a reference, and the largest difference that the check saw."""
    heading, objective = forest.heading, forest.heading.objective
    ensemble = helper.make_node(
        "TreeEnsembleRegressor",
        ["input"],
        ["margins"],
        domain="ai.onnx.ml",
        n_targets=objective.outputs,
        base_values=forest.first_margins.tolist(),
        **_attributes(forest),
    )
    graph = helper.make_graph(
        [ensemble, *_link(objective.name)],
        "trees",
        [helper.make_tensor_value_info("input", TensorProto.FLOAT, ["batch", len(heading.columns)])],
        [helper.make_tensor_value_info("output", TensorProto.FLOAT, ["batch", len(heading.classes or "1")])],
    )
    versions = [helper.make_opsetid("", 17), helper.make_opsetid("ai.onnx.ml", 3)]
    model = helper.make_model(graph, opset_imports=versions, ir_version=8, producer_name="fedge")
    output = "a probability for each class" if heading.classes else "the label"
    helper.set_model_props(model, {"output": output, **metadata})
    serialised, reference = model.SerializeToString(), _reference(forest)
    try:
        difference = verify(open_session(serialised, cuda=False), [reference], _TOLERANCE)
    except Mismatch as error:
        raise FedgeError(f"in onnxruntime the model differs from its trees: {error}; try --format xgboost") from None
    result.write(serialised)
    return reference, difference


def _link(objective: str) -> list[NodeProto]:
    if objective == REGRESSION:
        return [helper.make_node("Identity", ["margins"], ["output"])]
    if objective != BINARY:
        return [helper.make_node("Softmax", ["margins"], ["output"], axis=1)]
    return [
        helper.make_node("Neg", ["margins"], ["against"]),
        helper.make_node("Concat", ["against", "margins"], ["both"], axis=1),
        helper.make_node("Sigmoid", ["both"], ["output"]),
    ]


def _attributes(forest: Forest) -> dict[str, Any]:
    lists: dict[str, list[Any]] = defaultdict(list)

    def add(prefix: str, **fields: object) -> None:
        for name, value in fields.items():
            lists[f"{prefix}_{name}"].append(value)

    for number, tree in enumerate(forest.trees()):
        sets = right_sets(tree)
        # A split by category is a chain of tests, one for each that goes right.
        firsts = np.r_[0, np.maximum(sets.sum(axis=1), 1).cumsum()].tolist()
        records = tree[["output", "left", "column", "value", "missing_left"]].tolist()
        for index, (output, left, column, value, missing_left) in enumerate(records):
            first = firsts[index]
            if not left:
                add("target", treeids=number, nodeids=first, ids=output, weights=value)
                tests = [("LEAF", 0.0, 0, 0, False)]
            elif forest.heading.is_categorical[column]:
                codes = np.flatnonzero(sets[index]).tolist()
                onwards = zip(codes, [*range(first + 1, first + len(codes)), firsts[left]], strict=True)
                tests = [("BRANCH_EQ", float(code), firsts[left + 1], to, not missing_left) for code, to in onwards]
            else:
                tests = [("BRANCH_LT", value, firsts[left], firsts[left + 1], missing_left)]
            for node, (mode, operand, if_true, if_false, missing_is_true) in enumerate(tests, first):
                add("nodes", treeids=number, nodeids=node, featureids=column, modes=mode, values=operand)
                add("nodes", truenodeids=if_true, falsenodeids=if_false, missing_value_tracks_true=int(missing_is_true))
    return lists


def _reference(forest: Forest) -> Reference:
    inputs, objective = _trial_rows(forest), forest.heading.objective
    expected = objective.predictions(forest.margins(inputs)).T
    both = np.hstack([1 - expected, expected]) if objective.name == BINARY else expected
    return Reference({"input": inputs}, {"output": both})


def _trial_rows(forest: Forest) -> Array:
    """Cells on and just below the thresholds, every category, and missing ones."""
    random, splits, columns = np.random.default_rng(0), forest.nodes[forest.nodes["left"] > 0], []
    for column, categories in enumerate(forest.heading.categories):
        if categories is None:
            thresholds = splits["value"][splits["column"] == column]
            values = np.r_[thresholds, np.nextafter(thresholds, np.float32(-np.inf))]
        else:
            values = np.arange(len(categories))
        columns.append(random.choice(np.r_[values, np.full(len(values) // 8 + 1, np.nan)], _CHECKED_ROWS))
    return np.stack(columns, axis=1).astype(np.float32)
