"""The state machine of an order: how it is issued, answered, failed and booked. A night and `rebuild` both use it.

issued ──> error, expired ──> issued again, as the next attempt
   │             │
   └─────────────┴──> no_hit, hit, which are final

The orders of a batch of records, as one array for each field.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.prices import NO_FEE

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


@dataclass(frozen=True, eq=False)
class Answers:
    """What is reported of some orders, whether by responses, vendor files, the incoming table or the calendar."""

    order: Ints  # an index into the OrderTable; several answers may name one order
    event: Ints
    as_of: Floats  # the date of the answer's data, or NaN if it gives none

    @classmethod
    def undated(cls, orders: Ints, events: Ints | int) -> Answers:
        return cls(orders, np.broadcast_to(events, len(orders)), np.full(len(orders), np.nan))

    def __add__(self, other: Answers) -> Answers:
        return Answers(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def event_by_order(self, orders: int) -> Ints:
        """Returns [order]: the event that overrules the others, or NONE if no answer names that order."""
        events = np.full(orders, NONE, np.int8)
        np.maximum.at(events, self.order, self.event.astype(np.int8))
        return events


@dataclass(frozen=True, eq=False)
class OrderRequests:
    """Products that records want tonight, one element for each, in the order of the records."""

    record: Ints
    product: Ints
    is_order: Flags  # false if it is wanted but not sent, as when it is pending
    is_new: Flags  # whether it opens a new order, and is no retry
    uses_round: Flags
    price: Ints
    cost: Ints  # the price, and the shared fee if this order brings it due
    fee: Ints
    no_hit_discount: Ints
    explored: Ints
    explore_share: Ints


def apply_answers(table: OrderTable, answers: Answers, today: int) -> OrderTable:
    """Returns the orders after these answers. A hit or a no-hit is final, and only an issued order can fail."""
    if not len(answers.order):
        return table
    events = answers.event_by_order(len(table))
    moves = ~table.is_answered & ((events >= NO_HIT) | ((events > ISSUED) & (table.state == ISSUED)))
    as_of, is_dated = np.where(moves & (events != EXPIRED), today, table.as_of), ~np.isnan(answers.as_of)
    as_of[answers.order[is_dated]] = answers.as_of[is_dated]
    return replace(table, state=np.where(moves, events, table.state), as_of=as_of)


def book(before: OrderTable, after: OrderTable) -> tuple[OrderTable, Ints]:
    """Returns the orders `after` with their fees moved, and each order's change in booked money.

    A shared fee stays booked while any order that names it is live.
    """
    change = after.is_live.astype(np.int64) - before.is_live
    amounts: Ints = after.is_live * after.charge - before.is_live * before.charge
    sharing = np.flatnonzero(before.fee != NO_FEE)
    if not change[sharing].any():
        return after, amounts

    keys = np.array([before.record[sharing], before.period[sharing], before.fee[sharing]])
    group = np.unique(np.ravel_multi_index(tuple(keys), keys.max(axis=1) + 1), return_inverse=True)[1]
    was_booked = np.zeros(group.max() + 1, np.int64)
    np.add.at(was_booked, group, before.fee_booked[sharing])

    def one_of_each_group(chosen: Flags) -> tuple[Ints, Ints]:
        groups, first = np.unique(group[chosen[sharing]], return_index=True)
        return groups, sharing[chosen[sharing]][first]

    groups, carriers = one_of_each_group(after.is_live)
    now_booked, fee_booked = np.zeros_like(was_booked), np.zeros_like(before.fee_booked)
    now_booked[groups] = np.where(was_booked[groups] > 0, was_booked[groups], before.fee_price[carriers])
    fee_booked[carriers] = now_booked[groups]
    groups, movers = one_of_each_group(change != 0)
    amounts[movers] += (now_booked - was_booked)[groups]
    return replace(after, fee_booked=fee_booked), amounts


def issue(
    table: OrderTable, wanted: OrderRequests, latest: Ints, new_ids: np.ndarray, today: int, review_days: int
) -> OrderTable:
    """Returns each purchase's order: a new one, the next attempt, or the one that it waits on (attempt 0 if none).

    `latest` is the record's latest order of each purchase's product, or NONE. `new_ids` are those of the new orders.
    """
    size, records = len(wanted.record), max(table.record.max(initial=0), wanted.record.max(initial=0)) + 1
    current = table.take(in_review_period(table, today, review_days))
    period, rounds = np.full(records, today, np.int32), np.zeros(records, np.int8)
    period[current.record], rounds[current.record] = current.period, current.round
    rounds[wanted.record[wanted.uses_round]] += 1  # all of a night's new orders share one round

    # A shared fee has the price at which it is booked, by an earlier order or tonight.
    fee_booked, is_booked = wanted.cost - wanted.price, current.fee_booked > 0
    fees = np.zeros((max(current.fee.max(initial=0), wanted.fee.max(initial=0)) + 2, records), np.int64)
    fees[current.fee[is_booked], current.record[is_booked]] = current.fee_booked[is_booked]
    fees[wanted.fee[fee_booked > 0], wanted.record[fee_booked > 0]] = fee_booked[fee_booked > 0]

    order_id, tonight = of_latest(table.order_id, latest), np.full(size, today, np.int32)
    order_id[wanted.is_new] = new_ids
    return OrderTable(
        record=wanted.record,
        product=wanted.product,
        order_id=order_id,
        serial=of_latest(table.serial, latest) + wanted.is_new,
        opened=np.where(wanted.is_new, tonight, of_latest(table.opened, latest)),
        attempt=np.where(wanted.is_new, 1, of_latest(table.attempt, latest) + wanted.is_order),
        issued=tonight,
        state=np.full(size, ISSUED, np.int8),
        as_of=tonight,
        period=period[wanted.record],
        round=rounds[wanted.record],
        price=wanted.price,
        fee=wanted.fee,
        fee_price=fees[wanted.fee, wanted.record],
        fee_booked=fee_booked,
        explored=wanted.explored,
        explore_share=wanted.explore_share,
        no_hit_discount=wanted.no_hit_discount,
        values_hash=np.zeros(size, np.int64),
    )


def of_latest(values: np.ndarray, latest: Ints) -> np.ndarray:
    """Returns a field's value for each of these orders, and zero for NONE."""
    return np.concatenate([values, np.zeros(1, values.dtype)]).take(latest)


def in_review_period(table: OrderTable, today: int, review_days: int) -> Flags:
    """Returns whether each order is of its record's latest review period, and that period is still running."""
    is_running = today - table.period < review_days
    if not len(table) or table.period.min() == table.period.max():
        return is_running
    newest = np.zeros(table.record.max() + 1, table.period.dtype)
    np.maximum.at(newest, table.record, table.period)
    return (table.period == newest[table.record]) & is_running


def without_retried_attempts(table: OrderTable) -> OrderTable:
    """Returns the latest attempt of each order, so that no order id occurs twice."""
    if not (table.attempt > 1).any():
        return table
    latest, ids = table.latest_of_product(), table.order_id
    earlier = np.flatnonzero(latest != np.arange(len(table)))
    is_kept = np.ones(len(table), bool)
    is_kept[earlier] = ids[earlier] != ids[latest[earlier]]
    return table.take(is_kept)
