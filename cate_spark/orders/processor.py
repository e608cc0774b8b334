"""How answers and time change the orders of a batch, and what they leave each record free to order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.orders.table import ERROR, EXPIRED, HIT, ISSUED, NO_HIT, NONE, OrderTable
from cate_spark.policy.plan_lines import PlanLines
from cate_spark.policy.record_state import HELD, MISSING, OPEN, PENDING, RETRY, UNAVAILABLE, RecordState
from cate_spark.spec.operations import Orders
from cate_spark.spec.prices import NO_FEE, Prices

_LATE_ANSWER_DAYS = 365  # how long a replaced order that was never answered is remembered


@dataclass(frozen=True, eq=False)
class Delivery:
    """What tonight's incoming table shows of each [product, record]."""

    present: Flags
    no_hit: Flags
    as_of: dict[int, Floats]  # by product, where the table gives dates; NaN for none


@dataclass(frozen=True, eq=False)
class Settlement:
    order_table: OrderTable
    events: OrderTable  # the orders whose state changed tonight
    amounts: Ints  # [event], signed
    held: Flags  # [product, record]: the delivered data that is not stale


@dataclass(frozen=True, eq=False)
class OrderProcessor:
    """Applies one night's answers and new orders."""

    today: int
    terms: Orders
    prices: Prices
    rounds: int
    max_age: Floats  # [product], infinite where data never goes stale

    def settle(self, table: OrderTable, responses: Ints, delivery: Delivery) -> Settlement:
        """Applies the responses (an event per order, or NONE), then the delivered data, then the calendar."""
        shape = delivery.present.shape
        current = self._current(table, shape[1])
        table, responses = table.take(current), responses[current]

        heard = ~table.is_answered & (
            (responses >= NO_HIT) | ((responses == ERROR) & (table.state == ISSUED))
        )
        state, as_of = np.where(heard, responses, table.state), np.where(heard, self.today, table.as_of)
        after = replace(table, state=state, as_of=as_of)

        held = self._fresh(after, delivery)
        latest = after.latest(shape)
        delivered = latest[held & (latest != NONE)]
        answers = delivered[state[delivered] < NO_HIT]
        state[answers] = np.where(delivery.no_hit[table.product[answers], table.record[answers]], NO_HIT, HIT)
        as_of[answers] = self.today
        for product, dates in delivery.as_of.items():
            dated = delivered[
                (table.product[delivered] == product) & ~np.isnan(dates[table.record[delivered]])
            ]
            as_of[dated] = dates[table.record[dated]]

        state[(state == ISSUED) & (self.today - table.issued >= self.terms.pending_days)] = EXPIRED
        after, amounts = _rebook(table, after)
        changed = state != table.state
        return Settlement(after, after.take(changed), amounts[changed], held)

    def record_state(self, table: OrderTable, held: Flags) -> RecordState:
        state = RecordState.fresh(held, self.prices, self.rounds)
        in_period = self._in_period(table)

        latest = table.latest(held.shape)
        last = table.take(latest[(latest != NONE) & ~held])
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
        period = table.take(in_period)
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

    def orders_for(self, table: OrderTable, lines: PlanLines, shape: tuple[int, ...]) -> OrderTable:
        """Each line's order: a new one, the next attempt, or else the one it waits on (attempt 0 if none)."""
        latest = table.latest(shape)[lines.product, lines.record]

        def previous(values: Ints) -> Ints:
            return np.append(values, 0)[latest]

        is_order = lines.is_order
        resumes = (latest != NONE) & ~previous(table.is_answered).astype(bool)
        is_new = is_order & ~(resumes & (previous(table.attempt) <= self.terms.retries))

        period, rounds = np.full(shape[1], self.today), np.zeros(shape[1], np.int64)
        current = table.take(self._in_period(table))
        period[current.record], rounds[current.record] = current.period, current.round
        rounds[lines.record[(lines.standing == OPEN) & ~lines.required]] += 1

        price, today = self.prices.price[lines.product], np.full(len(latest), self.today)
        return OrderTable(
            record=lines.record,
            product=lines.product,
            serial=previous(table.serial) + is_new,
            opened=np.where(is_new, today, previous(table.opened)),
            attempt=np.where(is_new, 1, previous(table.attempt) + is_order),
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

    def _in_period(self, table: OrderTable) -> Flags:
        """Whether each order is of its record's latest period, and that is still running."""
        newest = np.zeros(table.record.max(initial=0) + 1, np.int64)
        np.maximum.at(newest, table.record, table.period)
        return (table.period == newest[table.record]) & (self.today - table.period < self.terms.review_days)

    def _current(self, table: OrderTable, records: int) -> Flags:
        """Leaves out attempts that were retried, and orders that a later answer has made history."""
        shape, orders = (table.product.max(initial=0) + 1, records), np.arange(len(table))
        latest = table.latest(shape)[table.product, table.record]
        retried = (orders != latest) & (table.serial == table.serial[latest])
        replaced = orders < table.latest(shape, table.is_answered)[table.product, table.record]
        closed = table.is_answered | (self.today - table.issued > _LATE_ANSWER_DAYS)
        return ~retried & ~(replaced & closed & ~self._in_period(table))

    def _fresh(self, table: OrderTable, delivery: Delivery) -> Flags:
        """Data is as old as the table says, or else as the ledger says. Of unknown age, it counts as fresh."""
        held = delivery.present.copy()
        ageing = np.flatnonzero(np.isfinite(self.max_age)).tolist()
        answers = table.latest(held.shape, table.is_answered) if len(ageing) else held
        for product in ageing:
            dates = np.append(table.as_of, np.nan)[answers[product]]
            if product in delivery.as_of:
                dates = np.where(np.isnan(delivery.as_of[product]), dates, delivery.as_of[product])
            held[product] &= ~(self.today - dates > self.max_age[product])
        return held


def _rebook(before: OrderTable, after: OrderTable) -> tuple[OrderTable, Ints]:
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
