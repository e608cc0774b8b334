"""Shapley values for trees: how far each column moves a record's output from that of the reference applicants.

Exact TreeSHAP visits every leaf for every record. Here each leaf has the Shapley values that a record in it can
expect, worked out once for each set of bought columns. A second table corrects each column for the record's own code
(its bin). So explaining a record takes one look-up a tree and one a column. Columns are taken to be independent.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from cate_spark.arrays import Codes, Flags, Floats, Ints, distinct_columns
from cate_spark.data.column import NOT_BOUGHT
from cate_spark.model.trees.leaf_masks import LeafMasks, Splits

_CACHED_CELLS = 16_000_000  # of all baskets' tables together
# A Shapley value is an integral over the chance that each other column is the record's. These are Gauss's points.
_CHANCES = 0.5 + np.array([-0.5, 0.5]) / np.sqrt(3)
_TINY = 1e-9


class LeafContributions:
    """The explainer of one forest, against one set of reference applicants."""

    def __init__(self, splits: Splits, values: Floats, reference: Floats) -> None:
        """Prepares trees whose `values` are [tree, leaf], against `reference` shares of [column, code]."""
        self._masks, self._columns = LeafMasks(splits, values, 1), len(reference)
        shares = reference + _TINY
        shares /= shares.sum(axis=1, keepdims=True)
        values = values[:, : len(splits.parent) + 1]
        self._shape = (*values.shape, self._columns)
        self._trees = [_Tree(splits, tree, values[tree], shares) for tree in range(len(values))]
        self._tables = lru_cache(max(1, _CACHED_CELLS // (values.size * self._columns)))(self._new_tables)

    def of(self, codes: Codes) -> Floats:
        """Returns the contributions as [record, column], from codes that are [column, record]."""
        sums = np.empty(codes.shape[::-1])
        patterns, pattern_of = distinct_columns(codes == NOT_BOUGHT)
        for number, hidden in enumerate(patterns):
            records = np.flatnonzero(pattern_of == number)
            by_leaf, by_code = self._tables(tuple(hidden.tolist()))
            own = codes.take(records, axis=1)
            total = np.take_along_axis(by_code, own.astype(np.intp), axis=1).T.astype(np.float32, order="C")
            for block, tree, leaves in self._masks.leaves(own):
                total[block] += by_leaf[tree].take(leaves, axis=0, mode="wrap")
            sums[records] = total
        return sums

    def _new_tables(self, hidden: tuple[bool, ...]) -> tuple[np.ndarray, Floats]:
        """Returns the values as [tree, leaf, column], and their corrections as [column, code]."""
        by_leaf, by_code = np.zeros(self._shape, np.float32), np.zeros((self._columns, 256))
        for own, tree in zip(by_leaf, self._trees, strict=True):
            own[:, tree.columns], corrections = tree.tables(np.array(hidden)[tree.columns])
            by_code[tree.columns] += corrections
        return by_leaf, by_code


class _Tree:
    """One tree, with the chance that each of its columns lets a record pass to each leaf."""

    def __init__(self, splits: Splits, tree: int, values: Floats, shares: Floats) -> None:
        columns, allowed = _paths(splits, tree)
        self.columns, self._allowed, self._values = columns, np.packbits(allowed, axis=2), values
        masses = allowed * shares[columns, None]
        self._reference = masses.sum(axis=2)[:, None]  # [column, 1, leaf]: the chance of passing to that leaf
        both = masses @ allowed.transpose(0, 2, 1)
        # [column, own leaf, leaf]: the same for a record, of which only its own leaf is known.
        self._own = (both / self._reference.transpose(0, 2, 1).clip(_TINY**2)).astype(np.float32)

    def tables(self, hidden: Flags) -> tuple[Floats, Floats]:
        """Returns the tables of [leaf, column] and [column, code], where nobody has the `hidden` columns."""
        allowed, shown = np.unpackbits(self._allowed, axis=2), ~hidden
        values = self._values * allowed[hidden, :, NOT_BOUGHT].all(axis=0)
        own, reference = self._own[shown], self._reference[shown]
        weights = np.mean([_of_others(t * own + (1 - t) * reference) for t in _CHANCES], axis=0) * values
        usual = _of_others(reference) * values
        by_leaf, by_code = np.zeros((len(hidden), len(values))), np.zeros((len(hidden), 256))
        by_leaf[shown] = (weights * (own - reference) - usual * own).sum(axis=2)
        by_code[shown] = (usual @ allowed[shown])[:, 0]
        return by_leaf.T, by_code


def _of_others(chances: Floats) -> Floats:
    """Returns, for each column, the product of the chances of all the other columns."""
    chances = chances.clip(_TINY**2)
    return chances.prod(axis=0) / chances


def _paths(splits: Splits, tree: int) -> tuple[Ints, Flags]:
    """Returns the tree's columns, and whether the way to a leaf lets a code pass, as [column, leaf, code]."""
    columns, places = np.unique(splits.column[:, tree], return_inverse=True)
    allowed = np.ones((len(columns), len(places) + 1, 256), bool)
    steps = zip(places, splits.parent[:, tree], splits.moving[:, tree], strict=True)
    for leaf, (place, parent, moving) in enumerate(steps, 1):
        allowed[:, leaf] = allowed[:, parent]
        allowed[place, leaf] &= moving
        allowed[place, parent] &= ~moving
    return columns, allowed
