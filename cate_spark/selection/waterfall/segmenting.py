"""The growing of segments: for each basket (set of paid products), a tree that tells whom more data would help.

A score says how near a record is to a cut-off, but not whose report is likely to hold a surprise. So a regression tree
learns what each further purchase gains, from the columns in hand and the score so far. Its leaves are the segments.
They depend on no price. A code is a value's bin, and a settled record, which no data can change, has a NaN score.
"""

from __future__ import annotations

import hashlib
from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field

import numpy as np
from sklearn.tree import DecisionTreeRegressor

from cate_spark.arrays import Codes, Floats, Ints
from cate_spark.data.column import FREE, OTHER, Column
from cate_spark.data.privacy import round_edges
from cate_spark.policy.policy import Basket
from cate_spark.policy.segments import CODES, SCORE, Segments
from cate_spark.selection.losses import BasketLosses

_MOST_ROWS = 30_000  # to grow one tree on
_LEAF_ROWS, _LEAF_SHARE = 100, 0.005  # a leaf has at least this many rows, and this share of them
_MOST_TARGETS = 8  # the next purchases whose gains one tree learns, besides that of buying all the rest
_SCORE_BINS = 32
_PRIOR_ROWS = 20  # a level's mean gain is shrunk to the overall mean as if by this many rows
_LEFT, _RIGHT, _COLUMN, _EDGE, _FIRST_CODE = range(5)  # the columns of a table with a row for each node


@dataclass(frozen=True, eq=False)
class Segmenter:
    """The grower of each basket's segments, on a sample's out-of-fold losses."""

    losses: BasketLosses
    candidates: Sequence[Basket]  # the baskets that may be bought, smallest first
    leaves: int  # the most in one tree
    tables: MutableMapping[str, np.ndarray] = field(default_factory=dict)  # grown trees, kept for `replan`

    def segments(self, held: Basket, records: Ints | None = None) -> Segments:
        """Returns the tree for records that hold this basket. It is grown on `records`, or else on the sample."""
        losses, scores = self.losses, self.losses.routing_scores(held)
        records = np.arange(len(scores)) if records is None else records
        records = records[~np.isnan(scores[records])][:_MOST_ROWS]
        larger = [basket for basket in self.candidates if set(held) < set(basket)]
        if not larger or len(records) < 2 * _LEAF_ROWS:
            return Segments()
        nearest = [basket for basket in larger if len(basket) == len(larger[0])][:_MOST_TARGETS]
        gains = np.array(
            [losses.saved(basket, held)[records] for basket in dict.fromkeys([*nearest, larger[-1]])]
        )
        # The square root lets a product of small gains shape the tree too, though less than one of large gains does.
        spreads = gains.std(axis=1, keepdims=True)
        gains = (gains / np.sqrt(spreads * spreads.max()).clip(1e-300)).round(4)
        key = f"segments:{sorted(held)}:{self.leaves}:{hashlib.sha256(gains.tobytes()).hexdigest()[:16]}"
        if key not in self.tables:
            self.tables[key] = self._grown_table(held, records, scores[records], gains.T)
        return _tree_of(self.tables[key])

    def _grown_table(self, held: Basket, records: Ints, scores: Floats, gains: Floats) -> Floats:
        """Returns the table of a regression tree of the [record, purchase] gains."""
        batch, weights = self.losses.predictions.sample.batch, self.losses.shares[records]
        shown = [index for index, column in enumerate(batch.columns) if column.product in (FREE, *held)]
        codes = batch.codes[shown].take(records, axis=1)
        ranks = [_ranks(batch.columns[c], own, gains[:, -1]) for c, own in zip(shown, codes, strict=True)]
        edges = _score_edges(scores)
        features = [*map(np.take, ranks, codes), np.searchsorted(edges, scores)]
        tree = DecisionTreeRegressor(
            max_leaf_nodes=self.leaves,
            min_samples_leaf=max(_LEAF_ROWS, round(_LEAF_SHARE * len(records))),
            random_state=0,
        )
        nodes = tree.fit(np.array(features, np.float32).T, gains, weights / weights.mean()).tree_
        table = np.zeros((nodes.node_count, _FIRST_CODE + CODES))
        table[:, _LEFT], table[:, _RIGHT] = nodes.children_left, nodes.children_right
        for node in np.flatnonzero(nodes.children_left >= 0):
            feature, threshold = nodes.feature[node], nodes.threshold[node]
            if feature == len(shown):
                table[node, [_COLUMN, _EDGE]] = SCORE, edges[int(threshold)]
            else:
                table[node, _COLUMN], table[node, _FIRST_CODE:] = shown[feature], ranks[feature] <= threshold
        return table


def _ranks(column: Column, codes: Codes, gains: Floats) -> Floats:
    """Returns the order in which a split may cut a column's codes: that of the numbers, or of the levels' mean gain."""
    if not column.is_category:
        return np.arange(CODES, dtype=float)
    # A rule may not name a rare level, so those go wherever OTHER goes, and so do codes that never occur.
    pooled = column.with_rare_levels_pooled(np.arange(CODES, dtype=float)).astype(np.intp)
    pooled[np.bincount(codes, minlength=CODES) == 0] = OTHER
    sums, sizes = (np.bincount(pooled[codes], each, CODES) for each in (gains - gains.mean(), None))
    return np.unique((sums / (sizes + _PRIOR_ROWS))[pooled], return_inverse=True)[1].astype(float)


def _score_edges(scores: Floats) -> Floats:
    """Returns round edges that cut the scores into bins of about equal size."""
    distinct = np.unique(scores)
    lower = np.unique(np.quantile(scores, np.arange(1, _SCORE_BINS) / _SCORE_BINS, method="lower"))
    lower = lower[lower < distinct[-1]]
    return round_edges(lower, distinct[np.searchsorted(distinct, lower, "right")])


def _tree_of(table: Floats, node: int = 0) -> Segments:
    row = table[node]
    if row[_LEFT] < 0:
        return Segments()
    children = tuple(_tree_of(table, int(child)) for child in row[[_LEFT, _RIGHT]])
    codes = tuple(np.flatnonzero(row[_FIRST_CODE:]).tolist())
    return Segments(int(row[_COLUMN]), codes, float(row[_EDGE]), children)
