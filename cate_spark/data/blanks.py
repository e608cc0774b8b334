"""Finds the products whose empty cells could mean either that they returned no data or that they were not bought."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix
from scipy.special import chdtrc

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.column import EMPTY, FREE
from cate_spark.data.encoder import Encoded

_LEAST_SHARE = 0.05  # of the records, for the blank ones to be many
_LEAST_DISTANCE = 0.15  # the total variation distance between them and the rest, over the bins of one column
_LEAST_LOG_ODDS = np.log(1.5)  # for a class of the label, which may be too rare to move that distance
_FALSE_ALARMS = 0.001
_PRICED_COLUMNS = 100  # that are compared, besides the free ones


@dataclass(frozen=True)
class Blanks:
    """The records for which one product is wholly empty, where they are many and unlike the rest."""

    product: int
    share: float
    column: str  # one in which they differ from the rest


def ambiguous_blanks(
    spec: Spec,
    table_columns: Collection[str],
    batch: Encoded,
    weights: Floats,
    outcomes: Mapping[str, Ints],
    margin: float = 1.0,
) -> list[Blanks]:
    """The products that need the key `blank`, as neither it nor a status column says what their empty cells mean.

    `outcomes` are further columns to compare by, such as the label, as classes that are negative where unknown.
    A `margin` below one also finds the products that fall just short of the limits.
    """
    statuses = spec.marker_columns("status")
    is_open = np.array(
        [
            not product.blank and statuses.get(p, "") not in table_columns
            for p, product in enumerate(spec.products)
        ]
    )
    shares = batch.without_data @ weights / max(weights.sum(), 1e-9)
    products = np.flatnonzero(is_open & (shares >= margin * _LEAST_SHARE))
    if not len(products):
        return []
    # Records that a rule kept from a product do not hold it, and so are in neither group.
    blank = batch.without_data[products]
    groups = np.vstack([blank, batch.held[products] & ~blank]).T.astype(np.float32, order="C")

    columns = [*_comparable_columns(batch), *outcomes.items()]
    chances = np.ones((len(columns), len(products)))
    for index, (name, codes) in enumerate(columns):
        ours, theirs = np.hsplit(_counts(codes, groups), 2)
        is_large = _distances(ours, theirs) >= margin * _LEAST_DISTANCE
        if name in outcomes:
            is_large |= _largest_log_odds(ours, theirs) >= margin * _LEAST_LOG_ODDS
        chances[index] = np.where(is_large, _chances(ours, theirs), 1)
    is_unlike = chances.min(axis=0) < _FALSE_ALARMS / chances.size
    return [
        Blanks(int(product), float(shares[product]), columns[column][0])
        for product, column in zip(products[is_unlike], chances.argmin(axis=0)[is_unlike], strict=True)
    ]


def _comparable_columns(batch: Encoded) -> Iterator[tuple[str, Ints]]:
    """The free columns and the fullest priced ones, as bin codes.

    An empty priced cell gets a negative code, and so is left out: one no-hit may well empty several products.
    """
    is_free: Flags = np.array([column.product == FREE for column in batch.columns])
    priced = np.flatnonzero(~is_free)
    fullest = priced[np.argsort(np.isnan(batch.values).sum(axis=1)[priced], kind="stable")[:_PRICED_COLUMNS]]
    for index in *np.flatnonzero(is_free), *fullest:
        codes = batch.columns[index].coarse_codes(batch.values[index]).astype(np.intp)
        yield batch.columns[index].name, codes if is_free[index] else np.where(codes == EMPTY, -1, codes)


def _counts(codes: Ints, groups: np.ndarray) -> Floats:
    """[bin, group]: the number of records, from the [record, group] table of who is in which group."""
    known = np.flatnonzero(codes >= 0)
    shape = codes.max(initial=0) + 1, len(codes)
    return (csr_matrix((np.ones(len(known), np.float32), (codes[known], known)), shape) @ groups).astype(
        float
    )


def _distances(ours: Floats, theirs: Floats) -> Floats:
    return abs(ours / ours.sum(axis=0).clip(1) - theirs / theirs.sum(axis=0).clip(1)).sum(axis=0) / 2


def _largest_log_odds(ours: Floats, theirs: Floats) -> Floats:
    """For each product, the largest log odds ratio of any one class against the others."""
    our_odds, their_odds = ((each + 0.5) / (each.sum(axis=0) - each + 0.5) for each in (ours, theirs))
    return abs(np.log(our_odds / their_odds)).max(axis=0)


def _chances(ours: Floats, theirs: Floats) -> Floats:
    """For each product, the p-value of Pearson's test, over the bins that are large enough for it."""
    sizes = ours + theirs
    share = ours.sum(axis=0) / sizes.sum(axis=0).clip(1)
    variances = sizes * share * (1 - share)
    is_large = variances >= 3
    statistics = (is_large * (ours - sizes * share) ** 2 / variances.clip(3)).sum(axis=0)
    return chdtrc(is_large.sum(axis=0).clip(1), statistics)
