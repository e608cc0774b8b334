"""A model's own trees in LightGBM's text format, so that the rivals score the very same forest."""

from __future__ import annotations

import numpy as np

from cate_spark.data.column import NOT_BOUGHT, Column
from cate_spark.model.model import Model
from cate_spark.model.trees.forest import LEAF, Forest

_NAN_IS_MISSING, _MISSING_GOES_LEFT = 8, 2  # bits of a split's decision_type
_BEYOND = 1e300


def lightgbm_text(model: Model) -> str:
    """For two classes and number columns, in which NaN stands for "not bought" and for nothing else."""
    forest, columns = model.classifier.scorer, model.encoder.columns
    assert isinstance(forest, Forest)
    header = {
        "version": "v4",
        "num_class": 1,
        "num_tree_per_iteration": 1,
        "label_index": 0,
        "max_feature_idx": len(columns) - 1,
        "objective": "binary sigmoid:1",
        "feature_names": [column.name for column in columns],
        "feature_infos": ["[-1:1]"] * len(columns),
    }
    start = float(forest.baseline[0] + model.classifier.offset[0])
    trees = [
        _block({"Tree": number, **_tree(forest, columns, root, 0.0 if number else start)})
        for number, root in enumerate(forest.roots)
    ]
    header["tree_sizes"] = [len(tree) + 1 for tree in trees]
    return "\n".join(["tree\n" + _block(header), *trees, "end of trees\n\npandas_categorical:null\n"])


def _tree(forest: Forest, columns: tuple[Column, ...], root: int, start: float) -> dict[str, object]:
    nodes = [root]
    for node in nodes:
        nodes += [] if forest.column[node] == LEAF else [forest.left[node], forest.right[node]]
    splits = [node for node in nodes if forest.column[node] != LEAF]
    leaves = [node for node in nodes if forest.column[node] == LEAF]
    number = {node: place for place, node in enumerate(splits)}
    number |= {node: ~place for place, node in enumerate(leaves)}
    goes_left = np.unpackbits(forest.goes_left[splits], axis=1)
    return {
        "num_leaves": len(leaves),
        "num_cat": 0,
        "split_feature": forest.column[splits].tolist(),
        "threshold": [
            _threshold(columns[forest.column[n]], left) for n, left in zip(splits, goes_left, strict=True)
        ],
        "decision_type": (_NAN_IS_MISSING + _MISSING_GOES_LEFT * goes_left[:, NOT_BOUGHT]).tolist(),
        "left_child": [number[node] for node in forest.left[splits]],
        "right_child": [number[node] for node in forest.right[splits]],
        "leaf_value": (forest.value[leaves] + start).tolist(),
        "shrinkage": 1,
    }


def _threshold(column: Column, goes_left: np.ndarray) -> float:
    return float([-_BEYOND, *column.edges, _BEYOND][goes_left[1 : column.fine_bins].sum()])


def _block(fields: dict[str, object]) -> str:
    words = {key: value if isinstance(value, list) else [value] for key, value in fields.items()}
    return "".join(f"{key}={' '.join(map(str, value))}\n" for key, value in words.items())
