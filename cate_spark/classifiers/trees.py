"""Between scikit-learn's boosted trees and ours: its input from our bin codes, our Forest from its nodes."""

from __future__ import annotations

from typing import Any

import numpy as np

from cate_spark.core.arrays import Codes, Flags, Floats
from cate_spark.core.column import FREE, NOT_BOUGHT
from cate_spark.core.encoder import Encoded
from cate_spark.core.forest import LEAF, Forest


class Features:
    """Each feature is a function of one column's fine code: its bin, or whether its product is held.

    "Not bought" is NaN, and so is a code that history never showed. Categories come first, which is the
    order that scikit-learn gives them in any case.
    """

    def __init__(self, batch: Encoded, flags: bool) -> None:
        every_code = np.arange(256, dtype=float)
        features: list[tuple[int, Floats]] = []
        flagged, visible = {FREE}, batch.visible(batch.held)
        self.categories = 0
        for index, column in enumerate(batch.columns):
            seen = np.bincount(batch.codes[index, visible[index]], minlength=256) > 0
            if seen.sum() > 1 and column.is_category:
                features.insert(self.categories, (index, np.where(seen, np.cumsum(seen) - 1, np.nan)))
                self.categories += 1
            elif seen.sum() > 1:
                features.append((index, np.where(seen, every_code, np.nan)))
            if flags and column.product not in flagged:
                flagged.add(column.product)
                features.append((index, (every_code != NOT_BOUGHT).astype(float)))
        features = features or [(0, np.zeros(256))]
        self.columns = np.array([index for index, _ in features])
        self.by_code = np.array([values for _, values in features])

    @property
    def is_category(self) -> Flags:
        return np.arange(len(self.columns)) < self.categories

    def matrix(self, batch: Encoded, held: Flags) -> Floats:
        """[record, feature]"""
        codes: Codes = np.where(batch.visible(held), batch.codes, np.uint8(NOT_BOUGHT))
        rows = [values[codes[index]] for index, values in zip(self.columns, self.by_code, strict=True)]
        return np.array(rows).T

    def to_forest(self, model: Any, rounds: int | None = None) -> Forest:
        """The first `rounds` of a fitted HistGradientBoosting model, whose trees have no public form."""
        trees = [tree for trees in model._predictors[:rounds] for tree in trees]
        sizes = [len(tree.nodes) for tree in trees]
        roots = np.cumsum(sizes) - sizes
        nodes = np.concatenate([tree.nodes for tree in trees])
        tree_of = np.repeat(np.arange(len(trees)), sizes)

        by_code = (
            self.by_code
            if model._preprocessor is None
            else model._preprocess_X(self.by_code.T, reset=False).T
        )
        values = by_code[nodes["feature_idx"]]
        goes_left = values <= nodes["num_threshold"][:, None]
        for node in np.flatnonzero(nodes["is_categorical"]):
            bitset = trees[tree_of[node]].raw_left_cat_bitsets[nodes["bitset_idx"][node]]
            members = np.flatnonzero(np.unpackbits(bitset.view(np.uint8), bitorder="little"))
            goes_left[node] = np.isin(values[node], members)
        goes_left = np.where(np.isnan(values), nodes["missing_go_to_left"][:, None] > 0, goes_left)

        is_leaf = nodes["is_leaf"] > 0
        return Forest(
            roots=roots.astype(np.int32),
            column=np.where(is_leaf, LEAF, self.columns[nodes["feature_idx"]]).astype(np.int32),
            goes_left=np.packbits(goes_left & ~is_leaf[:, None], axis=1),
            left=(nodes["left"] + roots[tree_of]).astype(np.int32),
            right=(nodes["right"] + roots[tree_of]).astype(np.int32),
            value=np.where(is_leaf, nodes["value"], 0),
            baseline=model._baseline_prediction.ravel().astype(float),
        )
