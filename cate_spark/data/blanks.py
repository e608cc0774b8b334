"""The search for products whose empty cells in a history are ambiguous.

A product is a set of columns that are bought together. Where all of them are empty, either it was bought and returned
no data (a no-hit), or it was never bought. That matters if such records are many, and unlike the rest.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_matrix

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.column import EMPTY, FREE
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import FALSE_ALARMS, pearson_test

_LEAST_SHARE = 0.05  # a product is reported only if it is empty for at least this share of the records
_LEAST_DISTANCE = 0.15  # the total variation distance between blank and other records, over one column's bins
_LEAST_LOG_ODDS = np.log(1.5)  # an alternative test for the label, as a rare class barely moves that distance
_PRICED_COLUMNS = 100  # the most that are compared, besides the free columns, which need no purchase


@dataclass(frozen=True)
class Blanks:
    """A product that is wholly empty for a large `share` of the records, which are unlike the rest."""

    product: int
    share: float
    column: str  # a column in which those records differ from the rest


def ambiguous_blanks(
    spec: Spec,
    table_columns: Collection[str],
    batch: EncodedBatch,
    weights: Floats,
    outcomes: Mapping[str, Ints],
    margin: float = 1.0,
) -> list[Blanks]:
    """Returns the products that need the config key `blank`, as nothing says what their empty cells mean.

    `outcomes` are further columns to compare, such as the label. Each holds class numbers, negative where unknown.
    A `margin` below one also finds the products that fall just short of the `_LEAST_*` thresholds.
    """
    statuses = spec.marker_columns("status")
    has_status = np.array([statuses.get(p, "") in table_columns for p in range(len(spec.products))])
    is_unexplained = ~has_status & [not product.blank for product in spec.products]
    shares = batch.without_data @ weights / max(weights.sum(), 1e-9)
    products = np.flatnonzero(is_unexplained & (shares >= margin * _LEAST_SHARE))
    if not len(products):
        return []
    # Records that were ineligible for a product never bought it, and so are in neither group.
    blank = batch.without_data[products]
    groups = np.vstack([blank, batch.held[products] & ~blank]).T.astype(np.float32, order="C")

    columns = [*_comparable_columns(batch), *outcomes.items()]
    p_values = np.ones((len(columns), len(products)))
    for index, (name, codes) in enumerate(columns):
        blank_counts, other_counts = np.hsplit(_counts(codes, groups), 2)
        is_large = _total_variation_distances(blank_counts, other_counts) >= margin * _LEAST_DISTANCE
        if name in outcomes:
            is_large |= _largest_log_odds(blank_counts, other_counts) >= margin * _LEAST_LOG_ODDS
        _, p_value = pearson_test(blank_counts, blank_counts + other_counts)
        p_values[index] = np.where(is_large, p_value, 1)
    is_unlike = p_values.min(axis=0) < FALSE_ALARMS / p_values.size
    return [
        Blanks(int(product), float(shares[product]), columns[column][0])
        for product, column in zip(products[is_unlike], p_values.argmin(axis=0)[is_unlike], strict=True)
    ]


def _comparable_columns(batch: EncodedBatch) -> Iterator[tuple[str, Ints]]:
    """Yields the name and the bin codes of each free column, and of the priced ones with the fewest empty cells.

    An empty priced cell gets a negative code, and so is left out: one no-hit may well empty several products.
    """
    is_free: Flags = np.array([column.product == FREE for column in batch.columns])
    priced = np.flatnonzero(~is_free)
    fullest = priced[np.argsort(np.isnan(batch.values).sum(axis=1)[priced], kind="stable")[:_PRICED_COLUMNS]]
    for index in *np.flatnonzero(is_free), *fullest:
        codes = batch.columns[index].coarse_codes(batch.values[index]).astype(np.intp)
        yield batch.columns[index].name, codes if is_free[index] else np.where(codes == EMPTY, -1, codes)


def _counts(codes: Ints, groups: np.ndarray) -> Floats:
    """Returns the number of records as [bin, group], given who is in which group as [record, group]."""
    known = np.flatnonzero(codes >= 0)
    shape = codes.max(initial=0) + 1, len(codes)
    in_bin = csr_matrix((np.ones(len(known), np.float32), (codes[known], known)), shape)
    return (in_bin @ groups).astype(float)


def _total_variation_distances(one: Floats, other: Floats) -> Floats:
    return abs(one / one.sum(axis=0).clip(1) - other / other.sum(axis=0).clip(1)).sum(axis=0) / 2


def _largest_log_odds(one: Floats, other: Floats) -> Floats:
    """Returns each product's largest log odds ratio of a class against the rest, from counts as [class, product]."""
    odds, other_odds = ((each + 0.5) / (each.sum(axis=0) - each + 0.5) for each in (one, other))
    return abs(np.log(odds / other_odds)).max(axis=0)
