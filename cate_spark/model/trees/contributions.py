"""How much each column moves a forest's output away from that of the reference applicants.

Exact TreeSHAP visits every leaf for every record. Here each leaf has a row of contributions, worked out once for
each basket, so that explaining a record takes one look-up a tree.
"""

from __future__ import annotations

from functools import lru_cache

import numpy as np

from cate_spark.arrays import Codes, Floats, distinct_columns
from cate_spark.features.column import NOT_BOUGHT
from cate_spark.model.trees.leaf_masks import LeafMasks, Splits

_CACHED_CELLS = 16_000_000  # of all baskets' tables together


class LeafContributions:
    def __init__(self, splits: Splits, values: Floats, reference: Floats) -> None:
        """`reference` is [column, code]: the shares among the reference applicants."""
        self._splits, self._values, self._columns = splits, values, len(reference)
        self._masks = LeafMasks(splits, values, 1)
        self._moving_shares = _moving_shares(splits, reference)
        self._table = lru_cache(max(1, _CACHED_CELLS // (values.size * self._columns)))(self._new_table)

    def of(self, codes: Codes) -> Floats:
        """[record, column], from codes [column, record]."""
        sums = np.empty(codes.shape[::-1])
        patterns, pattern_of = distinct_columns(codes == NOT_BOUGHT)
        for number, hidden in enumerate(patterns):
            records, table = np.flatnonzero(pattern_of == number), self._table(tuple(hidden.tolist()))
            own = np.zeros((len(records), self._columns), np.float32)
            for block, tree, leaves in self._masks.leaves(codes.take(records, axis=1)):
                own[block] += table[tree].take(leaves, axis=0, mode="wrap")
            sums[records] = own
        return sums

    def _new_table(self, hidden: tuple[bool, ...]) -> np.ndarray:
        """[tree, leaf, column]: each split on the way to a leaf is credited with the change in the expected output."""
        splits, trees = self._splits, np.arange(len(self._values))
        shares = np.where(
            np.array(hidden)[splits.column], splits.moving[:, :, NOT_BOUGHT], self._moving_shares
        )
        means, gaps = self._values.copy(), np.empty_like(shares)
        for split in reversed(range(len(shares))):
            gaps[split] = means[:, split + 1] - means[trees, splits.parent[split]]
            means[trees, splits.parent[split]] += shares[split] * gaps[split]

        table = np.zeros((*self._values.shape, self._columns), np.float32)
        for split, (parent, column) in enumerate(zip(splits.parent, splits.column, strict=True)):
            table[:, split + 1] = table[trees, parent]
            table[trees, split + 1, column] += (1 - shares[split]) * gaps[split]
            table[trees, parent, column] -= shares[split] * gaps[split]
        return table


def _moving_shares(splits: Splits, reference: Floats) -> Floats:
    """[split, tree]: of the reference applicants whose value passes the earlier splits on the same column."""
    shares, trees = np.empty(splits.parent.shape), np.arange(splits.parent.shape[1])
    # [leaf, split, tree]: 1 where the way to that leaf moves at that split, and -1 where it stays.
    turns = np.zeros((len(shares) + 1, *shares.shape), np.int8)
    for split, (parent, column) in enumerate(zip(splits.parent, splits.column, strict=True)):
        taken = turns[parent, :, trees].T
        earlier = (taken * (splits.column == column))[:split, :, None]
        passes = (earlier != np.where(splits.moving[:split], -1, 1)).all(axis=0)
        mass = reference[column] * passes
        shares[split] = (mass * splits.moving[split]).sum(axis=1) / mass.sum(axis=1).clip(1e-300)
        turns[split + 1] = taken
        turns[split + 1, split], turns[parent, split, trees] = 1, -1
    return shares
