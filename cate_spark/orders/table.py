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

    Products and fees are numbered as in the model, followed by any that only an earlier model knew. No array is
    ever changed in place.
    """

    record: Ints
    product: Ints
    order_id: np.ndarray  # the same for every attempt
    serial: Ints  # counts the record's orders of this product
    opened: Ints  # the date of the first attempt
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

    def __add__(self, later: OrderTable) -> OrderTable:
        """Returns the orders of both tables, with each record's `later` ones last."""
        if not (len(self) and len(later)):
            return self if len(self) else later
        joined = OrderTable(*map(np.concatenate, zip(vars(self).values(), vars(later).values(), strict=True)))
        return joined.take(np.argsort(joined.record, kind="stable"))

    def take(self, orders: Ints | Flags) -> OrderTable:
        if orders.dtype == bool:
            if orders.all():
                return self
            orders = np.flatnonzero(orders)
        return OrderTable(*(array.take(orders) for array in vars(self).values()))

    @property
    def is_answered(self) -> Flags:
        return self.state >= NO_HIT

    @property
    def is_live(self) -> Flags:
        """Whether its money is booked."""
        return self.is_answered | (self.state == ISSUED)

    @property
    def charge(self) -> Ints:
        """What it costs while it is live, without its fee."""
        return self.price - self.no_hit_discount * (self.state == NO_HIT)

    def latest(self, shape: tuple[int, ...], among: Flags | bool = True) -> Ints:
        """Returns [product, record]: the index of the latest order, or NONE."""
        latest = np.full(shape[0] * shape[1], NONE, np.int32)
        orders = np.flatnonzero(among & (self.product < shape[0]))
        latest[(self.product.astype(np.intp) * shape[1] + self.record).take(orders)] = orders
        return latest.reshape(shape)

    def latest_of_product(self, among: Flags | bool = True) -> Ints:
        """Returns [order]: the index of its record's latest order of the same product, or NONE."""
        shape = int(self.product.max(initial=0)) + 1, int(self.record.max(initial=0)) + 1
        return self.latest(shape, among)[self.product, self.record]
