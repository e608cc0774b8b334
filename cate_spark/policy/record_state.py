"""Where each record stands with each product, and how much room its limits leave."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.data.prices import Prices, Quotes

# Standings. The first five are also what a plan row says of a wanted product; a RETRY is an order too.
OPEN, PENDING, MISSING, INELIGIBLE, UNAVAILABLE, RETRY, HELD = range(7)
ACTIONS = ("order", "pending", "missing", "ineligible", "unavailable", "order")

_UNLIMITED = 2**62


@dataclass(frozen=True, eq=False)
class RecordState:
    """Its products are the model's and then, if backups can be ordered, those."""

    standing: Ints  # [product, record]
    booked: Flags  # [product, record]: ordered in this review period
    required: Flags  # [product, record]
    fees_paid: Flags  # [fee, record]
    money_left: Ints  # [record]
    products_left: Ints
    rounds_left: Ints
    explored: Flags  # [record]: chosen at random to buy everything
    quotes: Quotes

    @classmethod
    def fresh(cls, held: Flags, prices: Prices, rounds: int, price_levels: Ints | None = None) -> RecordState:
        """Records with no orders behind them, and no rules."""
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
        return self.standing == HELD

    @property
    def exploring(self) -> Flags:
        """[product, record]: all that the rules allow an explored record."""
        return (
            self.explored & ~is_blocked(self.standing)
            if self.explored.any()
            else np.zeros_like(self.required)
        )

    def take(self, records: Ints) -> RecordState:
        arrays = {name: each.take(records, axis=-1) for name, each in vars(self).items() if name != "quotes"}
        return RecordState(**arrays, quotes=self.quotes.take(records))

    def has_room(self, new: Flags, records: Ints | slice = slice(None)) -> Flags:
        """Whether the limits of each of these records allow its `new` [product, record] orders."""
        count = new.sum(axis=0)
        affordable = (
            self.quotes.take(records).bill(new, self.fees_paid[:, records]) <= self.money_left[records]
        )
        return (count == 0) | (affordable & (count <= self.products_left[records]))

    def after_ordering(self, ordered: Flags, standing: int) -> RecordState:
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
    return (standing == INELIGIBLE) | (standing == UNAVAILABLE)
