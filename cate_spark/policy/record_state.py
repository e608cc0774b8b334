"""The state of each record's purchases: its standing (status) for each product, and its remaining budget.

A record is an applicant, and a product is data that can be bought for one, such as a bureau report. Money is in
millionths of a currency unit. A fee is a charge that several products share, and that a record pays only once.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.data.prices import Prices, Quotes
from cate_spark.policy.overrides import MetOverrides

# A standing says that a product may be ordered (OPEN), is on its way (PENDING), was delivered but is not in the record
# (MISSING), is blocked (INELIGIBLE, UNAVAILABLE), is to be ordered again (RETRY), or has arrived (HELD).
OPEN, PENDING, MISSING, INELIGIBLE, UNAVAILABLE, RETRY, HELD = range(7)
ACTIONS = ("order", "pending", "missing", "ineligible", "unavailable", "order")  # the output's word for each

_UNLIMITED = 2**62


@dataclass(frozen=True, eq=False)
class RecordState:
    """The state of a batch of records. Its products are the model's, followed by any backup vendors' versions."""

    standing: Ints  # [product, record]
    booked: Flags  # [product, record]: ordered within the current budget period, `orders.review_days`
    required: Flags  # [product, record]
    fees_paid: Flags  # [fee, record]
    money_left: Ints  # [record]
    products_left: Ints  # [record]: how many more products it may buy
    rounds_left: Ints  # [record]: how many more rounds of orders it may place
    explored: Flags  # [record]: chosen at random to buy everything
    quotes: Quotes  # each record's price and fee for each product
    overrides: MetOverrides | None = None

    @classmethod
    def fresh(cls, held: Flags, prices: Prices, rounds: int, price_levels: Ints | None = None) -> RecordState:
        """Returns a state with a full budget and nothing blocked or required. `held` flags the data already present."""
        size, limit = held.shape[1], prices.budget.per_record
        return cls(
            standing=held.view(np.int8) * np.int8(HELD),
            booked=np.zeros_like(held),
            required=np.zeros_like(held),
            fees_paid=np.zeros((len(prices.fees), size), bool),
            money_left=np.full(size, _UNLIMITED if limit is None else limit),
            products_left=np.full(size, prices.max_products),
            rounds_left=np.full(size, rounds),
            explored=np.zeros(size, bool),
            quotes=prices.quotes(price_levels).only(slice(len(held))),
        )

    @property
    def held(self) -> Flags:
        """Which products have arrived, as [product, record]."""
        return self.standing == HELD

    @property
    def exploring(self) -> Flags:
        """As [product, record], the products that are not blocked, for just the records chosen to buy everything."""
        if not self.explored.any():
            return np.zeros_like(self.required)
        return self.explored & ~is_blocked(self.standing)

    def take(self, records: Ints) -> RecordState:
        arrays = {name: each for name, each in vars(self).items() if isinstance(each, np.ndarray)}
        taken = {name: each.take(records, axis=-1) for name, each in arrays.items()}
        overrides = self.overrides and self.overrides.take(records)
        return RecordState(**taken, quotes=self.quotes.take(records), overrides=overrides)

    def with_overrides(self, met: MetOverrides | None) -> RecordState:
        """Returns the state under the config's overrides. A record that they stop from buying is not explored."""
        return replace(self, overrides=met, explored=self.explored & ~met.stops_buying) if met else self

    def has_room(self, new: Flags, records: Ints | slice = slice(None)) -> Flags:
        """Returns whether each of these records' budgets allows its `new` orders, given as [product, record]."""
        count, bill = new.sum(axis=0), self.quotes.take(records).bill(new, self.fees_paid[:, records])
        return (count == 0) | ((bill <= self.money_left[records]) & (count <= self.products_left[records]))

    def after_ordering(self, ordered: Flags, standing: int) -> RecordState:
        """Returns the state after placing the [product, record] orders: they get `standing`, and use up budget."""
        if not ordered.any():
            return self
        return replace(
            self,
            standing=np.where(ordered, np.int8(standing), self.standing),
            fees_paid=self.fees_paid | self.quotes.fees_due(ordered),
            money_left=self.money_left - self.quotes.bill(ordered, self.fees_paid),
            products_left=self.products_left - ordered.sum(axis=0),
        )

    def forbid(self, product: int, records: Flags | bool, standing: int) -> None:
        """Blocks the product for these records by setting `standing` in place, but only where it is OPEN or RETRY."""
        row = self.standing[product]
        row[records & ((row == OPEN) | (row == RETRY))] = standing


def is_blocked(standing: Ints) -> Flags:
    """Returns where a product cannot be ordered, as the record is ineligible or the vendor unavailable."""
    return (standing == INELIGIBLE) | (standing == UNAVAILABLE)
