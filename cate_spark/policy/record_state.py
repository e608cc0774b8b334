"""The state of each record's purchases: its standing with each product (priced data), and its remaining budget."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.data.prices import Prices, Quotes

# A standing says that a product may be ordered (OPEN), is on its way (PENDING), was delivered but is not in the record
# (MISSING), is blocked (INELIGIBLE, UNAVAILABLE), is to be ordered again (RETRY), or has arrived (HELD).
OPEN, PENDING, MISSING, INELIGIBLE, UNAVAILABLE, RETRY, HELD = range(7)
ACTIONS = ("order", "pending", "missing", "ineligible", "unavailable", "order")  # as output, by standing

_UNLIMITED = 2**62


@dataclass(frozen=True, eq=False)
class RecordState:
    """The state of a batch of records. Its products are the model's, and then any backup sources of them."""

    standing: Ints  # [product, record]
    booked: Flags  # [product, record]: ordered within the current budget period, `orders.review_days`
    required: Flags  # [product, record]
    fees_paid: Flags  # [fee, record]
    money_left: Ints  # [record]
    products_left: Ints
    rounds_left: Ints  # [record]: how many more times it may go to the vendors
    explored: Flags  # [record]: chosen at random to buy everything
    quotes: Quotes

    @classmethod
    def fresh(cls, held: Flags, prices: Prices, rounds: int, price_levels: Ints | None = None) -> RecordState:
        """Returns the state of records that hold these products, with a full budget and nothing blocked or required."""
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
        """The products that are not blocked for each explored record, as [product, record]."""
        if not self.explored.any():
            return np.zeros_like(self.required)
        return self.explored & ~is_blocked(self.standing)

    def take(self, records: Ints) -> RecordState:
        arrays = {name: each.take(records, axis=-1) for name, each in vars(self).items() if name != "quotes"}
        return RecordState(**arrays, quotes=self.quotes.take(records))

    def has_room(self, new: Flags, records: Ints | slice = slice(None)) -> Flags:
        """Returns whether each of these records' budgets allows its `new` orders, given as [product, record]."""
        count, bill = new.sum(axis=0), self.quotes.take(records).bill(new, self.fees_paid[:, records])
        return (count == 0) | ((bill <= self.money_left[records]) & (count <= self.products_left[records]))

    def after_ordering(self, ordered: Flags, standing: int) -> RecordState:
        """Returns the state in which these orders have this standing, and count against the budget."""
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
        """Blocks new orders and retries. What is held or on its way is not affected."""
        row = self.standing[product]
        row[records & ((row == OPEN) | (row == RETRY))] = standing


def is_blocked(standing: Ints) -> Flags:
    """Returns where a product cannot be ordered, as the record is ineligible or the vendor unavailable."""
    return (standing == INELIGIBLE) | (standing == UNAVAILABLE)
