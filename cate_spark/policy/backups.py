"""The choice between a product (priced data) and its backups, which are other sources of the same columns.

A backup is ordered when the product is unavailable or returns no data (a no-hit). The purchase policy knows only
products, so each product is shown to it with the price and standing (order status) of the source chosen to deliver it.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.data.prices import Quotes
from cate_spark.policy.record_state import (
    HELD,
    MISSING,
    OPEN,
    PENDING,
    RETRY,
    UNAVAILABLE,
    RecordState,
    is_blocked,
)
from cate_spark.policy.routing import PlanLines


@dataclass(frozen=True, eq=False)
class Sources:
    """The source chosen to deliver each product to each record, and the order statuses and budgets that result."""

    state: RecordState  # has no rows for backups: each product has its source's standing and price
    source: Ints | None = None  # [product, record]: index of the product or a backup; None if no backups

    @classmethod
    def of(cls, state: RecordState, no_hit: Flags, chains: Mapping[int, tuple[int, ...]]) -> Sources:
        """Chooses the sources. `chains` gives each product's backups, whose rows come last in `state` and `no_hit`."""
        count = len(no_hit) - sum(map(len, chains.values()))
        if len(state.standing) == count:
            return cls(state)
        standing, booked = state.standing[:count].copy(), state.booked[:count].copy()
        source = np.arange(count)[:, None].repeat(standing.shape[1], axis=1)
        for product, chain in chains.items():
            own, is_no_hit = standing[product], no_hit[product]
            for backup in chain:
                theirs = state.standing[backup]
                has_hit = (own == HELD) & ~is_no_hit
                has_failed = ((own == HELD) & is_no_hit) | (own == UNAVAILABLE)
                # If the product is unavailable and was not yet ordered, the backup is ordered in its place.
                takes_place = (own == UNAVAILABLE) & ~booked[product] & (theirs == OPEN)
                state, follows = _reserve(state, backup, has_failed & (theirs == OPEN) & ~takes_place)
                has_begun = np.isin(theirs, (PENDING, MISSING, RETRY, HELD))
                gives_way = has_failed | (own == OPEN) | is_blocked(own)
                takes_over = takes_place | follows | (has_begun & gives_way)
                # The product is not tried again while its backup's data is on its way.
                takes_over |= (own == RETRY) & np.isin(theirs, (PENDING, MISSING))
                takes_over |= ~has_hit & (theirs == HELD) & ~no_hit[backup]
                own[takes_over] = np.where(follows, RETRY, theirs)[takes_over]
                source[product, takes_over] = backup
                is_no_hit = np.where(takes_over, no_hit[backup], is_no_hit)
                booked[product] |= state.booked[backup]
        quotes = Quotes(*state.quotes.at(source, np.arange(source.shape[1])), state.quotes.fees)
        required = state.required[:count]
        return cls(replace(state, standing=standing, booked=booked, required=required, quotes=quotes), source)

    def addressed(self, lines: PlanLines) -> PlanLines:
        """Returns the planned purchases with each product replaced by its source. Orders of a backup become RETRY."""
        if self.source is None:
            return lines
        source = self.source[lines.product, lines.record]
        standing = np.where((source != lines.product) & lines.is_order, np.int8(RETRY), lines.standing)
        return replace(lines, product=source, standing=standing)


def _reserve(state: RecordState, backup: int, wanted: Flags) -> tuple[RecordState, Flags]:
    """Returns the state with budget set aside for the backup where it is `wanted`, and which records can afford it."""
    ordered = np.zeros_like(state.booked)
    ordered[backup] = wanted
    ordered[backup] &= state.has_room(ordered)
    after = state.after_ordering(ordered, OPEN)
    return replace(after, fees_paid=state.fees_paid), ordered[backup]
