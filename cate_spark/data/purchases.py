"""The analysis of a selective history, in which not every record bought every product (a set of priced columns).

Where a product was bought by chance, its holders can be weighted to stand for all records. Where it was bought for a
reason, they cannot. An explored record is one of the `random_sample`, which was chosen by chance to buy everything.
"""

from __future__ import annotations

import csv
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags, Floats, Ints, distinct_columns
from cate_spark.config.spec import EXPLORE_SHARE, PLANNED_PRODUCTS, Spec
from cate_spark.data.cells import to_levels, to_numbers
from cate_spark.data.encoder import Cells, EncodedBatch, RowErrors

FEWEST_HOLDERS = 20  # a product with fewer teaches nothing
FULL_COVERAGE = 0.98  # the rest is taken for vendors' errors
WORDS_FOR_NO = {"0", "no", "n", "f", "na", "n/a", "nan", "null"}
FALSE_ALARMS = 0.001  # the chance that a random choice of records passes for a deliberate one

_YES_WORDS = {"1", "yes", "y", "t"}


@dataclass(frozen=True, eq=False)
class Purchases:
    """Which products some records of a history lack, and which of those were bought by chance."""

    partial: Flags  # [product]: those that a notable share of the records lacks
    random: Flags  # [product]: those of them that were bought by chance, for a known share of the records
    planned: Flags  # [product, record]: what each record would have held without that chance
    explored: Floats | None  # [record]: how many records it stands for if it was explored, and otherwise zero

    @classmethod
    def complete(cls, held: Flags) -> Purchases:
        """Returns the purchases of a history in which practically every record holds everything."""
        return cls(np.zeros(len(held), bool), np.zeros(len(held), bool), held, None)

    @property
    def is_selective(self) -> bool:
        """Whether a notable share of the records lacks some product."""
        return bool(self.partial.any())

    def take(self, records: Ints) -> Purchases:
        explored = None if self.explored is None else self.explored[records]
        return replace(self, planned=self.planned[:, records], explored=explored)

    def weights(self, baskets: Flags, held: Flags) -> Floats:
        """Returns one over each record's chance of holding the random part of its basket, or zero if it does not."""
        needed = baskets & self.random[:, None]
        holds = (held | ~needed).all(axis=0).astype(float)
        if self.explored is not None:
            return holds * np.where((needed & ~self.planned).any(axis=0), self.explored, 1.0)
        patterns, pattern_of = distinct_columns(needed)
        coverage = np.array([held[pattern].all(axis=0).mean() for pattern in patterns])
        return holds / coverage.clip(1e-9)[pattern_of]


def find_purchases(
    spec: Spec, cells: Cells, batch: EncodedBatch, labels: Ints, weights: Floats, explored: Flags | None
) -> Purchases:
    """Returns why the records hold what they do. `explored` marks the records of the `random_sample`."""
    held = batch.held
    partial = held @ weights < FULL_COVERAGE * weights.sum()
    if not partial.any():
        return Purchases.complete(held)
    if explored is None or not explored.any():
        random = partial & (held.sum(axis=1) >= FEWEST_HOLDERS)
        codes, shown = batch.coarse_codes(), batch.visible(held)
        for product in np.flatnonzero(random):
            random[product] = related_column(held[product], codes, shown, labels) is None
        return Purchases(partial, random, held & ~random[:, None], None)

    stands_for = explored.astype(float)
    if EXPLORE_SHARE in cells:
        shares = to_numbers(cells[EXPLORE_SHARE])[0]
        stands_for /= np.where(shares > 0, shares, explored.mean())
    random = partial & (held[:, explored].sum(axis=1) >= FEWEST_HOLDERS)
    planned = _planned(spec, cells[PLANNED_PRODUCTS]) if PLANNED_PRODUCTS in cells else np.zeros_like(held)
    stands_for *= weights.sum() / (stands_for @ weights)
    return Purchases(partial, random, held & (planned | ~random[:, None]), stands_for)


def related_column(members: Flags, codes: Codes, shown: Flags, labels: Ints | None = None) -> int | None:
    """Returns the column that best tells the `members` from the other records, or None if chance explains them.

    `codes` and `shown` are [column, record]. The label counts as one more column, after the last.
    """
    columns = [(row[rows], members[rows]) for row, rows in zip(codes, shown, strict=True)]
    columns += [] if labels is None else [(labels, members)]
    tests = [pearson_test(np.bincount(bins, is_member), np.bincount(bins)) for bins, is_member in columns]
    statistics, p_values = np.array(tests).T
    significant = p_values < FALSE_ALARMS / len(tests)
    return int((statistics * significant).argmax()) if significant.any() else None


def pearson_test(members: np.ndarray, sizes: np.ndarray) -> tuple[Floats, Floats]:
    """Returns the chi-squared statistic and p-value of the test that `members` are the same share of every bin.

    The bins are the first axis of both counts. Those that are too small for the test are left out.
    """
    from scipy.special import chdtrc  # loading a model imports this module, and must not need SciPy

    share = members.sum(axis=0) / sizes.sum(axis=0).clip(1)
    variances = sizes * share * (1 - share)
    is_large = variances >= 3
    statistic = (is_large * (members - sizes * share) ** 2 / variances.clip(3)).sum(axis=0)
    return statistic, chdtrc(is_large.sum(axis=0).clip(1), statistic)


def read_flags(name: str, cells: pa.Array, row_errors: RowErrors) -> Flags:
    """Returns a column of yes and no as booleans, and refuses any other word. An empty cell means no."""
    found = to_levels(cells)
    is_unknown = found.map(lambda key: key not in _YES_WORDS | WORDS_FOR_NO, False)
    row_errors.add(is_unknown, name, "{} is neither true nor false", cells)
    return found.map(lambda key: key in _YES_WORDS, False)


def _planned(spec: Spec, cells: pa.Array) -> Flags:
    """Returns which products each cell names in its line of CSV, as [product, record]."""
    found = to_levels(cells, exact=True)
    baskets = [*({name.strip() for name in row} for row in csv.reader(found.spellings)), set()]
    in_basket = np.array([[product.name in basket for basket in baskets] for product in spec.products])
    return in_basket[:, found.indices]
