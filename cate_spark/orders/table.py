"""The orders of a batch of records, as one array for each field."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Ints

# An order's state is its latest event. A later one in this list overrules an earlier one on the same night.
EVENTS = ("issued", "expired", "error", "no_hit", "hit")
ISSUED, EXPIRED, ERROR, NO_HIT, HIT = range(5)

NONE = -1
COMPARED = 2


@dataclass(frozen=True, eq=False)
class OrderTable:
    """One element per order, each record's in the order of issue. Dates are days since 1970.

    Products and fees are the model's, followed by any that only an earlier model knew.
    """

    record: Ints
    product: Ints
    serial: Ints  # counts the record's orders of this product; with `opened`, it makes the order id
    opened: Ints  # the date of the first attempt
    fixed_id: (
        Ints  # stands for its id, if the record's key or the product's name has changed since; else NONE
    )
    attempt: Ints
    issued: Ints  # the date of the latest attempt
    state: Ints
    as_of: Ints  # the date of the answer's data
    period: Ints  # the first day of its review period
    round: Ints  # rounds used in that period, this one included
    price: Ints
    fee: Ints
    fee_price: Ints
    fee_booked: Ints  # one live order carries a fee for all that share it
    explored: (
        Ints  # 1 if its record was explored in that period, and COMPARED once it has tested a certificate
    )
    explore_share: Ints  # the chance of that, in millionths
    no_hit_discount: Ints  # of its price, what a no-hit releases
    values_hash: Ints  # of the vendor's row that answered it, or 0; negative if another hit came first

    def __len__(self) -> int:
        return len(self.record)

    def __add__(self, other: OrderTable) -> OrderTable:
        joined = OrderTable(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
        return joined.take(np.argsort(joined.record, kind="stable"))

    def take(self, orders: Ints | Flags) -> OrderTable:
        return OrderTable(*(array[orders] for array in vars(self).values()))

    @property
    def is_answered(self) -> Flags:
        return self.state >= NO_HIT

    @property
    def is_live(self) -> Flags:
        """Whether its money is booked."""
        return self.is_answered | (self.state == ISSUED)

    @property
    def charge(self) -> Ints:
        """Without its fee, if it is live."""
        return self.price - self.no_hit_discount * (self.state == NO_HIT)

    def latest(self, shape: tuple[int, ...], among: Flags | bool = True) -> Ints:
        """[product, record]: the index of the latest order, or NONE."""
        latest = np.full(shape, NONE, np.int32)
        orders = np.flatnonzero(among & (self.product < shape[0]))
        latest[self.product[orders], self.record[orders]] = orders
        return latest
