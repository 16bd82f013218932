"""A forest as the JSON model that `xgboost.Booster` loads."""

import json
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedge.tensors.layout import Array
from fedge.trees.forest import Forest, Heading, right_sets
from fedge.trees.params import MULTI

_NO_PARENT = 2**31 - 1


def export_xgboost(forest: Forest, metadata: Mapping[str, str]) -> bytes:
    heading, objective, trees = forest.heading, forest.heading.objective, list(forest.trees())
    classes = objective.outputs if objective.name == MULTI else 0
    if classes:
        # Older versions take one base score for all classes, so each class's goes into its first tree's leaves.
        for tree, margin in zip(trees, forest.first_margins, strict=False):
            tree["value"][tree["left"] == 0] += margin
        base_score, settings = 0.0, {"softmax_multiclass_param": {"num_class": str(classes)}}
    else:
        base_score = float(objective.predictions(forest.first_margins.astype(np.float64))[0])
        settings = {"reg_loss_param": {"scale_pos_weight": str(objective.positive_weight)}}
    model = {
        "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
        "iteration_indptr": list(range(0, len(trees) + 1, objective.outputs)),
        "tree_info": [int(tree["output"][0]) for tree in trees],
        "trees": [{"id": number, **_tree(tree, heading)} for number, tree in enumerate(trees)],
    }
    learner = {
        "attributes": dict(metadata),
        "feature_names": _names(heading.columns),
        "feature_types": ["c" if is_categorical else "float" for is_categorical in heading.is_categorical],
        "gradient_booster": {"name": "gbtree", "model": model},
        "learner_model_param": {
            "base_score": f"{base_score:.8E}",
            "boost_from_average": "0",
            "num_class": str(classes),
            "num_feature": str(len(heading.columns)),
            "num_target": "1",
        },
        "objective": {"name": objective.name, **settings},
    }
    # XGBoost's parser leaves \u escapes as they are.
    return json.dumps({"learner": learner, "version": [2, 1, 0]}, ensure_ascii=False, separators=(",", ":")).encode()


def _names(columns: list[str]) -> list[str]:
    """XGBoost refuses data whose names have [, ] or <."""
    names: dict[str, None] = {}
    for column in columns:
        name = re.sub(r"[\[\]<\x00-\x1f]", "_", column)
        while name in names or (name != column and name in columns):
            name += "_"
        names[name] = None
    return list(names)


def _tree(tree: Array, heading: Heading) -> dict[str, Any]:
    left, is_split = tree["left"], tree["left"] > 0
    by_category = np.flatnonzero(is_categorical := is_split & heading.is_categorical[tree["column"]])
    sets = right_sets(tree[by_category])
    fields = {
        "left_children": np.where(is_split, left, -1),
        "right_children": np.where(is_split, left + 1, -1),
        "parents": np.r_[_NO_PARENT, np.flatnonzero(is_split).repeat(2)],
        "split_indices": tree["column"],
        "split_conditions": tree["value"],
        "split_type": is_categorical.astype(int),
        "default_left": tree["missing_left"].astype(int),
        "base_weights": np.where(is_split, 0, tree["value"]),
        "loss_changes": tree["gain"],
        "sum_hessian": tree["cover"],
        "categories": sets.nonzero()[1],
        "categories_nodes": by_category,
        "categories_segments": sets.sum(axis=1).cumsum() - sets.sum(axis=1),
        "categories_sizes": sets.sum(axis=1),
    }
    sizes = {"num_nodes": len(tree), "num_feature": len(heading.columns), "num_deleted": 0, "size_leaf_vector": 1}
    return {name: v.tolist() for name, v in fields.items()} | {"tree_param": {k: str(v) for k, v in sizes.items()}}
