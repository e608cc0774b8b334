"""The table of orders for data, and the state machine that the nightly job and `rebuild` both apply to it.

issued ──> error, expired ──> issued again, as the next attempt
   │             │
   └─────────────┴──> no_hit (the vendor has no data), hit (it sent data), which are final

An order buys one data product for one record (an applicant). It is live, and its money is booked (counted as spent),
unless it has failed. A fee is a charge that several products share, and is paid once. A round is a night of new orders
for a record. A record's limits on money and rounds hold for a review period: `review_days` from its first order.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import date

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.prices import NO_FEE

# An order's state is its latest event. If it has two events on one night, the one later in this list wins.
EVENTS = ("issued", "expired", "error", "no_hit", "hit")
ISSUED, EXPIRED, ERROR, NO_HIT, HIT = range(5)
CORRECTED = "corrected"  # an event that replaces an order's answer, and is no state of its own

NONE = -1  # in place of an index
COMPARED = 2  # a value of `OrderTable.explored`: the record has been used to test the model's error bound
# A value of `OrderTable.last_seen`. With it, the orders of a record that comes every night need not change.
IN_LATEST_RUN = 0
# A correction's time is its date times this, plus the number of earlier runs on that date that brought corrections.
TIMES_PER_DAY = 1000


@dataclass(frozen=True, eq=False)
class OrderTable:
    """A batch's orders. Each array has one element per order, and a record's orders run from oldest to newest.

    Dates are days since 1970, and money is in millionths of a currency unit. Products and fees are numbered as in the
    model, and any that only an earlier model knew come last. No array is ever changed in place.
    """

    record: Ints
    product: Ints
    order_id: np.ndarray  # the same for every attempt
    serial: Ints  # 1 for the record's first order of this product, 2 for its second, and so on
    opened: Ints  # the date of the first attempt
    attempt: Ints
    issued: Ints  # the date of the latest attempt
    state: Ints
    as_of: Ints  # the date of the answer's data
    period: Ints  # the first day of its review period
    round: Ints  # rounds used in that period, this one included
    price: Ints
    fee: Ints  # the index of its shared fee, or NO_FEE
    fee_price: Ints  # that fee's amount of money
    fee_booked: Ints  # the fee, on just one of the live orders that share it, and 0 on the others
    explored: Ints  # 1 or COMPARED if its record was chosen at random to buy everything in that period
    explore_share: Ints  # the probability of being chosen for that, in millionths
    no_hit_discount: Ints  # the part of its price that is not charged for a no-hit
    # A hash of the vendor's row that answered the order, or 0 if none did. It is negative if the row's data goes
    values_hash: Ints  # unused, because an earlier hit already supplied the same columns for the record.
    corrected: Ints  # the time of the correction that last replaced its answer (see TIMES_PER_DAY), or 0
    last_seen: Ints  # the date on which its record was last in the incoming table, or IN_LATEST_RUN
    lapsed: Ints  # 1 if its record has since come back as a new application, which may buy the product again
    # For a backup's order, a hash of the values that its columns already had, which are not its answer. Otherwise 0.
    prior_hash: Ints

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
        """Whether each order's money is booked: it is answered, or still awaited."""
        return self.is_answered | (self.state == ISSUED)

    @property
    def corrected_on(self) -> Ints:
        """The date on which a correction last replaced each order's answer, or 0."""
        return self.corrected // TIMES_PER_DAY

    @property
    def charge(self) -> Ints:
        """What each order costs while it is live, without its fee."""
        return self.price - self.no_hit_discount * (self.state == NO_HIT)

    def latest(self, shape: tuple[int, ...], among: Flags | bool = True) -> Ints:
        """Returns, by [product, record], the index of the latest order that `among` flags, or NONE."""
        latest = np.full(shape[0] * shape[1], NONE, np.int32)
        orders = np.flatnonzero(among & (self.product < shape[0]))
        latest[(self.product.astype(np.intp) * shape[1] + self.record).take(orders)] = orders
        return latest.reshape(shape)

    def foremost(self, candidates: Ints, is_preferred: Flags) -> Ints:
        """Returns the place of each record's foremost order among these [place, record] indices, which may be NONE.

        That is one of the latest review period, then one that `is_preferred`, and then the latest order.
        """
        precedence = (2 * self.period.astype(np.int64) + is_preferred) << 32 | np.arange(len(self))
        return np.append(precedence, NONE)[candidates].argmax(axis=0)

    def latest_of_product(self, among: Flags | bool = True) -> Ints:
        """Returns, for each order, the index of its record's latest order of the same product, or NONE."""
        shape = int(self.product.max(initial=0)) + 1, int(self.record.max(initial=0)) + 1
        return self.latest(shape, among)[self.product, self.record]

    def days_stale(self, today: int, max_age: Floats) -> Floats:
        """Returns each order's data age minus its product's `max_age`, in days, or -inf if there is no such limit.

        The data of an order that has lapsed is stale, whatever its age.
        """
        days = today - self.as_of - np.append(max_age, np.inf)[np.minimum(self.product, len(max_age))]
        return np.where(self.lapsed, np.maximum(days, 1), days) if self.lapsed.any() else days

    def of_records(self, chosen: Flags | Ints, size: int) -> Flags:
        """Returns whether each of `size` records has an order among the `chosen` ones."""
        flags = np.zeros(size, bool)
        flags[self.record[chosen]] = True
        return flags

    def differing_records(self, other: OrderTable, size: int) -> Flags:
        """Returns whether each of `size` records has other orders here than in the `other` table."""
        differs = np.bincount(self.record, minlength=size) != np.bincount(other.record, minlength=size)
        ours, theirs = (each.take(~differs[each.record]) for each in (self, other))
        for own, others in zip(vars(ours).values(), vars(theirs).values(), strict=True):
            if own is not others:
                differs[ours.record[own != others]] = True
        return differs

    def in_review_period(self, today: int, review_days: int) -> Flags:
        """Returns whether each order is of its record's latest review period, and that period is still running."""
        is_running = today - self.period < review_days
        if not len(self) or self.period.min() == self.period.max():
            return is_running
        newest = np.zeros(self.record.max() + 1, self.period.dtype)
        np.maximum.at(newest, self.record, self.period)
        return (self.period == newest[self.record]) & is_running

    def without_retried_attempts(self) -> OrderTable:
        """Returns the latest attempt of each order, so that no order id occurs twice."""
        if not (self.attempt > 1).any():
            return self
        latest, ids = self.latest_of_product(), self.order_id
        earlier = np.flatnonzero(latest != np.arange(len(self)))
        is_kept = np.ones(len(self), bool)
        is_kept[earlier] = ids[earlier] != ids[latest[earlier]]
        return self.take(is_kept)


@dataclass(frozen=True, eq=False)
class Answers:
    """New events for existing orders, which come from response files, vendor files, the input table or expiry."""

    order: Ints  # an index into the OrderTable; several answers may name one order
    event: Ints
    as_of: Floats  # the date of the answer's data, or NaN if it gives none

    @classmethod
    def undated(cls, orders: Ints, events: Ints | int) -> Answers:
        """Returns answers with these events for these orders, which give no date for their data."""
        return cls(orders, np.broadcast_to(events, len(orders)), np.full(len(orders), np.nan))

    def __add__(self, other: Answers) -> Answers:
        return Answers(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))

    def event_by_order(self, orders: int) -> Ints:
        """Returns each order's winning event (see EVENTS), or NONE if it has none. `orders` is the number of orders."""
        events = np.full(orders, NONE, np.int8)
        np.maximum.at(events, self.order, self.event.astype(np.int8))
        return events


@dataclass(frozen=True, eq=False)
class OrderRequests:
    """The products that records want tonight: one array element per record and product, sorted by record."""

    record: Ints
    product: Ints
    is_order: Flags  # false if it is wanted but not sent, as when it is pending
    is_new: Flags  # whether it opens a new order, rather than retrying a failed one
    uses_round: Flags  # whether it counts against the record's limit on rounds
    price: Ints
    cost: Ints  # the price, and the shared fee if this order is the one that incurs it
    fee: Ints  # the index of its shared fee, or NO_FEE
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
    """Returns `after` with its `fee_booked` updated, and each order's change in booked money since `before`.

    A shared fee stays booked while any order that shares it is live, and is recorded on just one of those orders.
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
    """Returns an order for each request. If the request is sent, that is a new order or a failed one's next attempt.

    An unsent request repeats the id and attempt of its `latest` order, or has attempt 0 if there is no such order.
    `latest` is the index of the record's latest order of that product, or NONE. `new_ids` are the new orders' ids.
    """
    size, records = len(wanted.record), max(table.record.max(initial=0), wanted.record.max(initial=0)) + 1
    current = table.take(table.in_review_period(today, review_days))
    period, rounds = np.full(records, today, np.int32), np.zeros(records, np.int8)
    period[current.record], rounds[current.record] = current.period, current.round
    rounds[wanted.record[wanted.uses_round]] += 1  # all of a night's new orders share one round

    # A shared fee keeps the amount at which it was booked, whether by an earlier order or by one of tonight's.
    fee_booked, is_booked = wanted.cost - wanted.price, current.fee_booked > 0
    fees = np.zeros((max(current.fee.max(initial=0), wanted.fee.max(initial=0)) + 2, records), np.int64)
    fees[current.fee[is_booked], current.record[is_booked]] = current.fee_booked[is_booked]
    fees[wanted.fee[fee_booked > 0], wanted.record[fee_booked > 0]] = fee_booked[fee_booked > 0]

    order_id, tonight = take_or_zero(table.order_id, latest), np.full(size, today, np.int32)
    order_id[wanted.is_new] = new_ids
    return OrderTable(
        record=wanted.record,
        product=wanted.product,
        order_id=order_id,
        serial=take_or_zero(table.serial, latest) + wanted.is_new,
        opened=np.where(wanted.is_new, tonight, take_or_zero(table.opened, latest)),
        attempt=np.where(wanted.is_new, 1, take_or_zero(table.attempt, latest) + wanted.is_order),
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
        corrected=np.zeros(size, np.int32),
        last_seen=np.full(size, IN_LATEST_RUN, np.int32),
        lapsed=np.zeros(size, np.int8),
        prior_hash=np.zeros(size, np.int64),
    )


def take_or_zero(values: np.ndarray, indices: Ints) -> np.ndarray:
    """Returns the values at these indices, and zero where an index is NONE."""
    return np.concatenate([values, np.zeros(1, values.dtype)]).take(indices)


def day_number(day: date) -> int:
    """Returns the date in days since 1970."""
    return (day - date(1970, 1, 1)).days
