"""The kernel that scores boosted trees for a single record, in a few NumPy calls however many trees there are.

As in QuickScorer (Lucchese et al., SIGIR 2015), a table gives for each column and code (bin) the leaves of each tree
that such a record can still reach, one bit to a leaf. The AND of a record's rows leaves one bit in each tree.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.data.column import FREE, NOT_BOUGHT, Column
from cate_spark.model.trees.forest import Forest, join_forests
from cate_spark.model.trees.leaf_masks import Splits


class LeafTable:
    """Forests that read the same `columns`, prepared for one record at a time. Their outputs follow each other."""

    def __init__(self, forests: Sequence[Forest], columns: Sequence[Column]) -> None:
        firsts = np.cumsum([0, *(len(each.baseline) for each in forests)])
        outputs = (np.arange(len(each.roots)) % len(each.baseline) for each in forests)
        self._output_of = np.concatenate([own + first for own, first in zip(outputs, firsts, strict=False)])
        self._baseline = np.concatenate([each.baseline for each in forests])

        joined = join_forests(forests)
        splits, values = joined.as_splits()
        leaves, used = len(splits.parent) + 1, joined.used_columns.tolist()
        self._values, self._every_leaf = values[:, :leaves].ravel(), (1 << leaves) - 1
        self._before_first_leaf = np.arange(len(values)) * leaves - 1
        masks = _reachable_leaves(splits, len(used))
        rows = [
            masks[place][:, [NOT_BOUGHT, *range(columns[index].fine_bins)]].T
            for place, index in enumerate(used)
        ]
        self._masks = np.concatenate([np.empty((0, len(values)), masks.dtype), *rows])
        # A column's first row is for NOT_BOUGHT, and its codes follow.
        starts = np.cumsum([0, *map(len, rows)]).tolist()
        self._places = [
            (index, columns[index].product, start) for index, start in zip(used, starts, strict=False)
        ]

    def leaves(self, codes: Sequence[int], shown: Collection[int]) -> Ints:
        """Returns the record's leaf in each tree, numbered across all trees. Only `shown` products count as bought."""
        rows = [
            start + 1 + codes[index] if product == FREE or product in shown else start
            for index, product, start in self._places
        ]
        reached = np.bitwise_and.reduce(self._masks.take(rows, axis=0), axis=0, initial=self._every_leaf)
        return self._before_first_leaf + np.frexp(reached)[1]

    def logits(self, codes: Sequence[int], shown: Collection[int]) -> list[float]:
        """Returns the record's outputs. The trees are added in order, so each bit equals that of `Forest.logits`."""
        values = self._values.take(self.leaves(codes, shown))
        sums: list[float] = (
            np.bincount(self._output_of, values, len(self._baseline)) + self._baseline
        ).tolist()
        return sums


def _reachable_leaves(splits: Splits, columns: int) -> Ints:
    """Returns the bits of the leaves that each code does not rule out, as [column, tree, code]."""
    count, trees = len(splits.parent), np.arange(splits.parent.shape[1])
    kind: Any = np.uint32 if count < 32 else np.uint64
    masks = np.full((columns, len(trees), 256), np.iinfo(kind).max, kind)
    # Going back from the last split, this has the final leaves into which each leaf so far is divided.
    below = (kind(1) << np.arange(count + 1, dtype=kind))[:, None].repeat(len(trees), axis=1)
    for split in reversed(range(count)):
        moved, stayed = below[split + 1], below[splits.parent[split], trees]
        masks[splits.column[split], trees] &= ~np.where(splits.moving[split], stayed[:, None], moved[:, None])
        below[splits.parent[split], trees] |= moved
    return masks
