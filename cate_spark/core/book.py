"""The orders of a batch of records: how answers and time change them, and what they leave a record free to do."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.core.arrays import Flags, Floats, Ints
from cate_spark.core.decide import Lines
from cate_spark.core.holdings import HELD, MISSING, OPEN, PENDING, RETRY, UNAVAILABLE, Holdings
from cate_spark.core.prices import NO_FEE, Prices
from cate_spark.core.spec import Orders

# An order's state is its latest event. A later one in this list overrules an earlier one on the same night.
EVENTS = ("issued", "expired", "error", "no_hit", "hit")
ISSUED, EXPIRED, ERROR, NO_HIT, HIT = range(5)

NONE = -1
_LATE_ANSWER_DAYS = 365  # how long a replaced order that was never answered is remembered


@dataclass(frozen=True, eq=False)
class Book:
    """One element per order, each record's in the order of issue. Dates are days since 1970.

    Products and fees are the model's, followed by any that only an earlier model knew.
    """

    record: Ints
    product: Ints
    serial: Ints  # counts the record's orders of this product; with `opened`, it makes the order id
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

    def __len__(self) -> int:
        return len(self.record)

    def __add__(self, other: Book) -> Book:
        joined = Book(*map(np.concatenate, zip(vars(self).values(), vars(other).values(), strict=True)))
        return joined.take(np.argsort(joined.record, kind="stable"))

    def take(self, orders: Ints | Flags) -> Book:
        return Book(*(array[orders] for array in vars(self).values()))

    @property
    def is_answered(self) -> Flags:
        return self.state >= NO_HIT

    @property
    def is_live(self) -> Flags:
        """Whether its money is booked."""
        return self.is_answered | (self.state == ISSUED)

    def latest(self, shape: tuple[int, ...], among: Flags | bool = True) -> Ints:
        """[product, record]: the index of the latest order, or NONE."""
        latest = np.full(shape, NONE, np.int32)
        orders = np.flatnonzero(among & (self.product < shape[0]))
        latest[self.product[orders], self.record[orders]] = orders
        return latest


@dataclass(frozen=True, eq=False)
class Delivery:
    """What tonight's incoming table shows of each [product, record]."""

    present: Flags
    no_hit: Flags
    as_of: dict[int, Floats]  # by product, where the table gives dates; NaN for none


@dataclass(frozen=True, eq=False)
class Settlement:
    book: Book
    events: Book  # the orders whose state changed tonight
    amounts: Ints  # [event], signed
    held: Flags  # [product, record]: the delivered data that is not stale


@dataclass(frozen=True, eq=False)
class Clerk:
    """Keeps the books for one night."""

    today: int
    terms: Orders
    prices: Prices
    rounds: int
    max_age: Floats  # [product], infinite where data never goes stale

    def settle(self, book: Book, responses: Ints, delivery: Delivery) -> Settlement:
        """Applies the responses (an event per order, or NONE), then the delivered data, then the calendar."""
        shape = delivery.present.shape
        current = self._current(book, shape[1])
        book, responses = book.take(current), responses[current]

        heard = ~book.is_answered & ((responses >= NO_HIT) | ((responses == ERROR) & (book.state == ISSUED)))
        state, as_of = np.where(heard, responses, book.state), np.where(heard, self.today, book.as_of)
        after = replace(book, state=state, as_of=as_of)

        held = self._fresh(after, delivery)
        latest = after.latest(shape)
        delivered = latest[held & (latest != NONE)]
        answers = delivered[state[delivered] < NO_HIT]
        state[answers] = np.where(delivery.no_hit[book.product[answers], book.record[answers]], NO_HIT, HIT)
        as_of[answers] = self.today
        for product, dates in delivery.as_of.items():
            dated = delivered[(book.product[delivered] == product) & ~np.isnan(dates[book.record[delivered]])]
            as_of[dated] = dates[book.record[dated]]

        state[(state == ISSUED) & (self.today - book.issued >= self.terms.pending_days)] = EXPIRED
        after, amounts = _rebook(book, after)
        changed = state != book.state
        return Settlement(after, after.take(changed), amounts[changed], held)

    def holdings(self, book: Book, held: Flags) -> Holdings:
        state = Holdings.fresh(held, self.prices, self.rounds)
        in_period = self._in_period(book)

        latest = book.latest(held.shape)
        last = book.take(latest[(latest != NONE) & ~held])
        is_fresh = self.today - last.as_of <= self.max_age[last.product]
        state.standing[last.product, last.record] = np.select(
            [
                last.state == ISSUED,
                last.is_answered & ~is_fresh,
                last.state == HIT,
                last.state == NO_HIT,
                ~self._in_period(last),
                last.attempt <= self.terms.retries,
            ],
            [PENDING, OPEN, MISSING, HELD, OPEN, RETRY],
            UNAVAILABLE,
        )

        # An order that failed keeps its place under the record's limits, as it may yet be answered late.
        period = book.take(in_period)
        known = period.product < len(held)
        state.booked[period.product[known], period.record[known]] = True
        paid = period.is_live & (period.fee != NO_FEE) & (period.fee < len(self.prices.fees))
        state.fees_paid[period.fee[paid], period.record[paid]] = True
        fees = np.zeros((period.fee.max(initial=0) + 2, held.shape[1]), np.int64)
        fees[period.fee, period.record] = period.fee_price
        np.subtract.at(state.money_left, period.record, period.price)
        state.money_left[:] -= fees.sum(axis=0)
        state.products_left[:] -= np.bincount(period.record, minlength=held.shape[1])
        state.rounds_left[period.record] = self.rounds - period.round
        return state

    def orders_for(self, book: Book, lines: Lines, shape: tuple[int, ...]) -> Book:
        """Each line's order: a new one, the next attempt, or else the one it waits on (attempt 0 if none)."""
        latest = book.latest(shape)[lines.product, lines.record]

        def previous(values: Ints) -> Ints:
            return np.append(values, 0)[latest]

        is_order = lines.is_order
        resumes = (latest != NONE) & ~previous(book.is_answered).astype(bool)
        is_new = is_order & ~(resumes & (previous(book.attempt) <= self.terms.retries))

        period, rounds = np.full(shape[1], self.today), np.zeros(shape[1], np.int64)
        current = book.take(self._in_period(book))
        period[current.record], rounds[current.record] = current.period, current.round
        rounds[lines.record[(lines.standing == OPEN) & ~lines.required]] += 1

        price, today = self.prices.price[lines.product], np.full(len(latest), self.today)
        return Book(
            record=lines.record,
            product=lines.product,
            serial=previous(book.serial) + is_new,
            opened=np.where(is_new, today, previous(book.opened)),
            attempt=np.where(is_new, 1, previous(book.attempt) + is_order),
            issued=today,
            state=np.full(len(latest), ISSUED),
            as_of=today,
            period=period[lines.record],
            round=rounds[lines.record],
            price=price,
            fee=self.prices.fee_of[lines.product],
            fee_price=self.prices.fee[lines.product],
            fee_booked=lines.cost - price,
        )

    def _in_period(self, book: Book) -> Flags:
        """Whether each order is of its record's latest period, and that is still running."""
        newest = np.zeros(book.record.max(initial=0) + 1, np.int64)
        np.maximum.at(newest, book.record, book.period)
        return (book.period == newest[book.record]) & (self.today - book.period < self.terms.review_days)

    def _current(self, book: Book, records: int) -> Flags:
        """Leaves out attempts that were retried, and orders that a later answer has made history."""
        shape, orders = (book.product.max(initial=0) + 1, records), np.arange(len(book))
        latest = book.latest(shape)[book.product, book.record]
        retried = (orders != latest) & (book.serial == book.serial[latest])
        replaced = orders < book.latest(shape, book.is_answered)[book.product, book.record]
        closed = book.is_answered | (self.today - book.issued > _LATE_ANSWER_DAYS)
        return ~retried & ~(replaced & closed & ~self._in_period(book))

    def _fresh(self, book: Book, delivery: Delivery) -> Flags:
        """Data is as old as the table says, or else as the ledger says. Of unknown age, it counts as fresh."""
        held = delivery.present.copy()
        ageing = np.flatnonzero(np.isfinite(self.max_age)).tolist()
        answers = book.latest(held.shape, book.is_answered) if len(ageing) else held
        for product in ageing:
            dates = np.append(book.as_of, np.nan)[answers[product]]
            if product in delivery.as_of:
                dates = np.where(np.isnan(delivery.as_of[product]), dates, delivery.as_of[product])
            held[product] &= ~(self.today - dates > self.max_age[product])
        return held


def _rebook(before: Book, after: Book) -> tuple[Book, Ints]:
    """Each order's change in booked money. A shared fee stays booked while any order that names it is live."""
    change = after.is_live.astype(np.int64) - before.is_live
    amounts = change * before.price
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
