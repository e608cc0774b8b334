"""Why each record of a history holds the products that it does, and so how many others it stands for."""

from __future__ import annotations

import csv
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from scipy.special import chdtrc

from cate_spark.arrays import Codes, Flags, Floats, Ints, distinct_columns
from cate_spark.config.spec import EXPLORE_SHARE, PLANNED_PRODUCTS, Spec
from cate_spark.data.cells import to_levels, to_numbers
from cate_spark.data.encoder import Cells, Encoded, RowErrors

FEWEST_HOLDERS = 20  # a product with fewer teaches nothing
FULL_COVERAGE = 0.98  # the rest is taken for vendors' errors
NO_WORDS = {"0", "no", "n", "f", "na", "n/a", "nan", "null"}

_FALSE_ALARMS = 0.001  # the chance that a random choice of records passes for a deliberate one
_YES_WORDS = {"1", "yes", "y", "t"}


@dataclass(frozen=True, eq=False)
class Purchases:
    """Which products some records of a history lack, and which of those were bought by chance."""

    partial: Flags  # [product]: those that a notable share of the records lacks
    random: Flags  # [product]: those of them that were bought by chance, for a known share of the records
    planned: Flags  # [product, record]: what each record would have held without that chance
    explored: (
        Floats | None
    )  # [record]: with a `random_sample`, how many records it stands for; zero outside it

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
        """[record]: one over its chance of holding the random part of its basket, or zero if it does not hold it."""
        needed = baskets & self.random[:, None]
        holds = (held | ~needed).all(axis=0).astype(float)
        if self.explored is not None:
            return holds * np.where((needed & ~self.planned).any(axis=0), self.explored, 1.0)
        patterns, pattern_of = distinct_columns(needed)
        coverage = np.array([held[pattern].all(axis=0).mean() for pattern in patterns])
        return holds / coverage.clip(1e-9)[pattern_of]


def find_purchases(
    spec: Spec, cells: Cells, batch: Encoded, labels: Ints, weights: Floats, explored: Flags | None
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
    """The column that best tells these records from the others, unless chance explains all. The label comes last."""
    tests = [(row[rows], members[rows]) for row, rows in zip(codes, shown, strict=True)]
    tests += [] if labels is None else [(labels, members)]
    statistics, freedoms = np.array([_chi_squared(*test) for test in tests]).T
    significant = chdtrc(freedoms, statistics) < _FALSE_ALARMS / len(tests)
    return int((statistics * significant).argmax()) if significant.any() else None


def read_weights(name: str, cells: pa.Array, row_errors: RowErrors) -> Floats:
    weights, _ = to_numbers(cells)
    row_errors.add(~(weights >= 0), name, "the weight {} is not a number of zero or more", cells)
    return weights


def read_flags(name: str, cells: pa.Array, row_errors: RowErrors) -> Flags:
    """An empty cell means no."""
    found = to_levels(cells)
    unknown = np.array([*(key not in _YES_WORDS | NO_WORDS for key in found.keys), False])
    row_errors.add(unknown[found.indices], name, "{} is neither true nor false", cells)
    return np.array([*(key in _YES_WORDS for key in found.keys), False])[found.indices]


def _chi_squared(codes: Ints, members: Flags) -> tuple[float, int]:
    """Pearson's statistic and its degrees of freedom, over the bins that are large enough for it."""
    sizes = np.bincount(codes)
    share = members.sum() / max(len(members), 1)
    variances = sizes * share * (1 - share)
    excess, large = np.bincount(codes, members) - sizes * share, variances >= 3
    return float((excess[large] ** 2 / variances[large]).sum()), max(int(large.sum()), 1)


def _planned(spec: Spec, cells: pa.Array) -> Flags:
    """[product, record], from lines of CSV."""
    found = to_levels(cells, exact=True)
    baskets = [*({name.strip() for name in row} for row in csv.reader(found.spellings)), set()]
    return np.array([[product.name in basket for basket in baskets] for product in spec.products])[
        :, found.indices
    ]
