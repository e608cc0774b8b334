"""Between scikit-learn's tree grower and our Forest: its input from our bin codes, our nodes from its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from sklearn.ensemble._hist_gradient_boosting.grower import TreeGrower

from cate_spark.arrays import Codes, Flags, Floats
from cate_spark.features.column import FREE, NOT_BOUGHT
from cate_spark.features.encoder import Encoded
from cate_spark.model.trees.forest import LEAF, Forest

_MISSING = 255
_FLAG = FREE - 1  # the owner of the features that say what is held
_COMPANY = 1 / 3  # the chance that a product joins a tree's first


class Features:
    """Each feature is a function of one column's fine code: its bin, or whether its product is held.

    "Not bought" is the missing bin, and so is a code that history never showed.
    """

    def __init__(self, batch: Encoded, flags: bool) -> None:
        features: list[tuple[int, np.ndarray, bool, int]] = []  # column, bins by code, is a category, owner
        flagged, visible = {FREE}, batch.visible(batch.held)
        for index, column in enumerate(batch.columns):
            seen = np.bincount(batch.codes[index, visible[index]], minlength=256) > 0
            if seen.sum() > 1:
                by_code = np.where(seen, np.cumsum(seen) - 1, _MISSING)
                features.append((index, by_code, column.is_category, column.product))
            if flags and column.product not in flagged:
                flagged.add(column.product)
                features.append((index, np.arange(256) != NOT_BOUGHT, False, _FLAG))
        columns, bins, is_category, owners = zip(*features or [(0, np.zeros(256), False, _FLAG)], strict=True)
        self._columns, self._is_category, self._owners = map(np.array, (columns, is_category, owners))
        by_code = np.array(bins, np.uint8)
        self._bins = np.where(by_code == _MISSING, 0, by_code).max(axis=1).astype(np.uint32) + 1
        self._missing = int(self._bins.max())
        self._by_code = np.minimum(by_code, np.uint8(self._missing))

    def of_a_few_products(self, rng: np.random.Generator) -> set[int]:
        """All features of some products, some free ones, and the flags.

        A tree that may use any product leans on the strongest. The others then go unlearnt, and above all
        what they tell together, which is just what a record without the strongest needs.
        """
        products = rng.permutation(np.unique(self._owners[self._owners > FREE]))
        chosen = products[: 1 + rng.binomial(max(len(products) - 1, 0), _COMPANY)]
        free = (self._owners == FREE) & (rng.random(len(self._owners)) < rng.random() ** 2)
        return set(np.flatnonzero(free | np.isin(self._owners, [*chosen, _FLAG])).tolist())

    def matrix(self, batch: Encoded, held: Flags) -> Codes:
        """[record, feature]"""
        codes = batch.codes | (~batch.visible(held)).view(np.uint8) * np.uint8(NOT_BOUGHT)
        return np.array([bins.take(codes[c]) for c, bins in zip(self._columns, self._by_code, strict=True)]).T

    def grower(self, batch: Encoded, held: Flags) -> Callable[..., TreeGrower]:
        """Starts a tree on these records, given their gradients, their hessians and its settings."""
        matrix = self.matrix(batch, held)
        return partial(
            TreeGrower,
            matrix,
            n_bins=self._missing + 1,
            n_bins_non_missing=self._bins,
            has_missing_values=matrix.max(axis=0) == self._missing,
            is_categorical=self._is_category,
            n_threads=1,  # its threads wait for each other at every node, which ruins a busy machine
        )

    def to_forest(self, roots: Sequence[Any], baseline: Floats) -> Forest:
        """From the root nodes of grown trees."""
        nodes = list(roots)
        for node in nodes:
            if not node.is_leaf:
                nodes += [node.left_child, node.right_child]
        is_split = np.array([not node.is_leaf for node in nodes])
        splits = [node.split_info for node in nodes if not node.is_leaf]
        features = np.array([split.feature_idx for split in splits], np.intp)

        by_bin = np.arange(256) <= np.array([split.bin_idx for split in splits])[:, None]
        for index in np.flatnonzero(self._is_category[features]):
            by_bin[index] = np.unpackbits(splits[index].left_cat_bitset.view(np.uint8), bitorder="little")
        by_bin[:, self._missing] = [split.missing_go_to_left for split in splits]

        column, goes_left = np.full(len(nodes), LEAF, np.int32), np.zeros((len(nodes), 32), np.uint8)
        column[is_split] = self._columns[features]
        goes_left[is_split] = np.packbits(np.take_along_axis(by_bin, self._by_code[features], axis=1), axis=1)
        left = (len(roots) + 2 * np.cumsum(is_split) - 2).astype(np.int32)
        value = np.where(is_split, 0.0, [node.value for node in nodes])
        return Forest(
            np.arange(len(roots), dtype=np.int32), column, goes_left, left, left + 1, value, baseline
        )


def join(forests: Sequence[Forest]) -> Forest:
    """One forest whose logits are the sum of theirs."""
    starts = np.cumsum([0, *(len(forest.column) for forest in forests[:-1])], dtype=np.int32)

    def chained(name: str, renumber: bool = False) -> np.ndarray:
        parts = [getattr(forest, name) for forest in forests]
        return np.concatenate([p + s for p, s in zip(parts, starts, strict=True)] if renumber else parts)

    return Forest(
        roots=chained("roots", renumber=True),
        column=chained("column"),
        goes_left=chained("goes_left"),
        left=chained("left", renumber=True),
        right=chained("right", renumber=True),
        value=chained("value"),
        baseline=np.sum([forest.baseline for forest in forests], axis=0),
    )
