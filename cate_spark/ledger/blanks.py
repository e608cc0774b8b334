"""No-hits that show only as blanks in the incoming table (tonight's input), with no status to tell of them.

A no-hit is an order for which the vendor had no data. Without a status it looks like an order that is not yet answered,
until the order's time is up. The orders of one product that were first issued on one day are a cohort. If a cohort's
share of blanks is then about the history's share of no-hits, they are no-hits. A larger share is a late or short file.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import sqrt

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.ledger.orders import NO_HIT, Answers, OrderTable

Cohort = tuple[int, int]  # the product, and the day of first issue
_ORDERS, _BLANK, _TOLD, _TAKEN = "orders", "blank", "told", "taken"
_MARGIN, _STANDARD_ERRORS = 0.02, 3  # by which a cohort's share of blanks may pass the history's


@dataclass(frozen=True)
class BlankNoHits:
    """A rule that takes blanks for no-hits when their orders would expire, except in the cohorts that it `excepts`."""

    products: Sequence[
        int
    ] = ()  # those that had no-hits in the history, and of whose answers nothing else tells
    excepts: frozenset[Cohort] = frozenset()

    def answers(self, orders: OrderTable, is_due: Flags, is_blank: Flags) -> Answers:
        """Returns a no-hit for each order that `is_due` to expire, if its [product, record] `is_blank` tonight."""
        chosen = np.flatnonzero(is_due & np.isin(orders.product, self.products))
        chosen = chosen[is_blank[orders.product[chosen], orders.record[chosen]]]
        excepted = [product << 32 | day for product, day in self.excepts]
        return Answers.undated(chosen[~np.isin(_cohorts(orders)[chosen], excepted)], NO_HIT)

    def count(self, before: OrderTable, is_answered: Flags, taken: Answers) -> Counter[tuple[int, int, str]]:
        """Returns the counts by cohort that `misfits` needs. `is_answered` flags the orders that data has answered."""
        is_counted, is_taken = np.isin(before.product, self.products), np.zeros(len(before), bool)
        is_taken[taken.order] = True
        is_told = (before.values_hash != 0) | (before.state == NO_HIT)
        kinds = {_ORDERS: True, _BLANK: ~is_answered, _TOLD: is_told, _TAKEN: is_taken}
        counts, cohorts = Counter[tuple[int, int, str]](), _cohorts(before)
        for kind, flags in kinds.items():
            found, sizes = np.unique(cohorts[is_counted & flags], return_counts=True)
            pairs = zip(found.tolist(), sizes.tolist(), strict=True)
            counts.update({(cohort >> 32, cohort & 0xFFFFFFFF, kind): size for cohort, size in pairs})
        return counts


def misfits(counts: Mapping[tuple[int, int, str], int], usual: Mapping[int, float]) -> frozenset[Cohort]:
    """Returns the cohorts whose blanks were taken for no-hits, and should not be. `usual` is each product's rate."""

    def fits(product: int, day: int) -> bool:
        orders, blank, told = (counts.get((product, day, kind), 0) for kind in (_ORDERS, _BLANK, _TOLD))
        rate = usual[product]
        most = rate + _MARGIN + _STANDARD_ERRORS * sqrt(rate * (1 - rate) / orders)
        return not told and blank < orders and blank / orders <= most

    return frozenset(
        (product, day) for product, day, kind in counts if kind == _TAKEN and not fits(product, day)
    )


def _cohorts(orders: OrderTable) -> Ints:
    return orders.product.astype(np.int64) << 32 | orders.opened
