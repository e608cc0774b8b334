"""How answers and time change the orders of a batch, and what they leave each record free to order."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.orders.table import ERROR, EXPIRED, HIT, ISSUED, NO_HIT, NONE, OrderTable
from cate_spark.policy.plan_lines import POLICY, PlanLines
from cate_spark.policy.record_state import (
    HELD,
    INELIGIBLE,
    MISSING,
    OPEN,
    PENDING,
    RETRY,
    UNAVAILABLE,
    RecordState,
)
from cate_spark.spec.money import UNIT
from cate_spark.spec.operations import Orders
from cate_spark.spec.prices import Prices
from cate_spark.spec.quotes import NO_FEE

_LATE_ANSWER_DAYS = 365  # how long an order that prevents no purchase is remembered


@dataclass(frozen=True, eq=False)
class Delivery:
    """What tonight's incoming table shows of each [product, record]."""

    present: Flags
    no_hit: Flags
    as_of: dict[int, Floats]  # by product, where the table gives dates; NaN for none
    is_news: Flags | bool = (
        True  # false of what was carried or is from a vendor's file, which answers no order here
    )


@dataclass(frozen=True, eq=False)
class Settlement:
    order_table: OrderTable
    events: OrderTable  # the orders whose state changed tonight
    amounts: Ints  # [event], signed
    held: Flags  # [product, record]: the delivered data that is not stale


@dataclass(frozen=True, eq=False)
class Exploration:
    explored: Flags  # [record]
    share: Ints  # its chance of that, in millionths


@dataclass(frozen=True, eq=False)
class OrderProcessor:
    """Applies one night's answers and new orders."""

    today: int
    terms: Orders
    prices: Prices
    rounds: int
    max_age: Floats  # [product], infinite where data never goes stale

    def settle(
        self, table: OrderTable, responses: Ints, delivery: Delivery, dates: Floats | None = None
    ) -> Settlement:
        """Applies the responses (an event per order, or NONE), then the delivered data, then the calendar.

        `dates` has, for each order, the date of the data that a vendor's file gave, or NaN.
        """
        shape = delivery.present.shape
        current = self._current(table, shape[1])
        table, responses = table.take(current), responses[current]

        heard = ~table.is_answered & (
            (responses >= NO_HIT) | ((responses == ERROR) & (table.state == ISSUED))
        )
        state, as_of = np.where(heard, responses, table.state), np.where(heard, self.today, table.as_of)
        if dates is not None:
            as_of = np.where(np.isnan(dates[current]), as_of, dates[current]).astype(np.int64)
        after = replace(table, state=state, as_of=as_of)

        held = self._fresh(after, delivery)
        latest = after.latest(shape)
        delivered = latest[held & delivery.is_news & (latest != NONE)]
        answers = delivered[state[delivered] < NO_HIT]
        state[answers] = np.where(delivery.no_hit[table.product[answers], table.record[answers]], NO_HIT, HIT)
        as_of[answers] = self.today
        for product, days in delivery.as_of.items():
            dated = delivered[
                (table.product[delivered] == product) & ~np.isnan(days[table.record[delivered]])
            ]
            as_of[dated] = days[table.record[dated]]

        state[(state == ISSUED) & (self.today - table.issued >= self.terms.pending_days)] = EXPIRED
        after, amounts = _rebook(table, after)
        changed = state != table.state
        return Settlement(self._pruned(after, delivery), after.take(changed), amounts[changed], held)

    def answer_undated(self, table: OrderTable, delivery: Delivery, responses: Ints) -> None:
        """Adds to the `responses` an answer for each order that would expire while the table has undated data for it.

        With no dates and no responses, new data cannot be told from the stale, and a retry would buy it a second time.
        """
        undated = delivery.present & delivery.is_news
        for product, days in delivery.as_of.items():
            undated[product] &= np.isnan(days)
        is_due = (table.state == ISSUED) & (self.today - table.issued >= self.terms.pending_days)
        orders = np.flatnonzero(is_due & (responses == NONE) & (table.product < len(undated)))
        orders = orders[undated[table.product[orders], table.record[orders]]]
        responses[orders] = np.where(
            delivery.no_hit[table.product[orders], table.record[orders]], NO_HIT, HIT
        )

    def record_state(self, table: OrderTable, held: Flags, price_levels: Ints | None = None) -> RecordState:
        state = RecordState.fresh(held, self.prices, self.rounds, price_levels)
        in_period = self._in_period(table)

        latest = table.latest(held.shape)
        if not table.is_live.all():
            # A failed order is not tried again if an earlier one has been answered, or still may be.
            stands = table.latest(
                held.shape, (table.state == ISSUED) | (self._days_stale(table) <= 0) & table.is_answered
            )
            latest = np.where(stands == NONE, latest, stands)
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
        fees = np.zeros((period.fee.max(initial=len(self.prices.fees)) + 1, held.shape[1]), np.int64)
        sharing = period.fee != NO_FEE
        np.maximum.at(fees, (period.fee[sharing], period.record[sharing]), period.fee_price[sharing])
        np.subtract.at(state.money_left, period.record, period.charge)
        state.money_left[:] -= fees.sum(axis=0)
        if isinstance(self.prices.budget.max_products, int):
            state.products_left[:] -= np.bincount(period.record, minlength=held.shape[1])
        state.rounds_left[period.record] = self.rounds - period.round
        self._reserve_retries(state, last, fees)
        return state

    def _reserve_retries(self, state: RecordState, last: OrderTable, fees: Ints) -> None:
        """A retry is at today's prices, so any rise must fit the record's limits. `fees` has what is set aside."""
        retries = last.take(state.standing[last.product, last.record] == RETRY)
        for product in np.unique(retries.product):
            failed, fee = retries.take(retries.product == product), state.quotes.fee_of[product, 0]
            records, fee_rise = failed.record, np.zeros(len(failed), np.int64)
            if fee != NO_FEE:
                fee_rise = (
                    np.maximum(self.prices.fees[fee] - fees[fee, records], 0) * ~state.fees_paid[fee, records]
                )
            rise = state.quotes.at(product, records)[0] - failed.price + fee_rise
            fits = (rise <= state.money_left[records]) & (state.products_left[records] >= 0)
            state.standing[product, records[~fits]] = INELIGIBLE
            state.money_left[records[fits]] -= np.maximum(rise[fits], 0)
            fees[fee, records[fits]] += fee_rise[fits]

    def exploration(self, table: OrderTable, draws: Floats, share: float) -> Exploration:
        """A record keeps the choice under which its review period began. Any other is explored if its draw is low."""
        shares = np.full(len(draws), round(UNIT * share))
        explored, in_period = draws * UNIT < shares, self._in_period(table)
        records = table.record[in_period]  # of a record's orders, the latest is written last
        explored[records], shares[records] = table.explored[in_period], table.explore_share[in_period]
        return Exploration(explored, shares)

    def orders_for(
        self, table: OrderTable, lines: PlanLines, state: RecordState, exploration: Exploration
    ) -> OrderTable:
        """Each line's order: a new one, the next attempt, or else the one it waits on (attempt 0 if none)."""
        shape = state.standing.shape
        latest = table.latest(shape)[lines.product, lines.record]

        def previous(values: Ints, none: int = 0) -> Ints:
            return np.append(values, none)[latest]

        is_order = lines.is_order
        resumes = (latest != NONE) & ~previous(table.is_answered).astype(bool)
        is_new = is_order & ~(resumes & (previous(table.attempt) <= self.terms.retries))

        period, rounds = np.full(shape[1], self.today), np.zeros(shape[1], np.int64)
        current = table.take(self._in_period(table))
        period[current.record], rounds[current.record] = current.period, current.round
        rounds[lines.record[(lines.standing == OPEN) & (lines.basis == POLICY)]] += 1

        (price, fee), today = state.quotes.at(lines.product, lines.record), np.full(len(latest), self.today)
        # A shared fee has the price at which it is booked, by an earlier order or tonight.
        booked = current.fee_booked > 0
        fees = np.zeros((current.fee.max(initial=len(self.prices.fees)) + 2, shape[1]), np.int64)
        fees[current.fee[booked], current.record[booked]] = current.fee_booked[booked]
        fee_booked = lines.cost - price
        fees[fee[fee_booked > 0], lines.record[fee_booked > 0]] = fee_booked[fee_booked > 0]

        return OrderTable(
            record=lines.record,
            product=lines.product,
            serial=previous(table.serial) + is_new,
            opened=np.where(is_new, today, previous(table.opened)),
            fixed_id=np.where(is_new, NONE, previous(table.fixed_id, NONE)),
            attempt=np.where(is_new, 1, previous(table.attempt) + is_order),
            issued=today,
            state=np.full(len(latest), ISSUED),
            as_of=today,
            period=period[lines.record],
            round=rounds[lines.record],
            price=price,
            fee=fee,
            fee_price=fees[fee, lines.record],
            fee_booked=fee_booked,
            explored=exploration.explored[lines.record],
            explore_share=exploration.share[lines.record],
            no_hit_discount=np.maximum(price - self.prices.no_hit_price[lines.product], 0),
            values_hash=np.zeros_like(price),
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
        same_id = (table.serial == table.serial[latest]) & (table.fixed_id == table.fixed_id[latest])
        retried = (orders != latest) & same_id
        replaced = orders < table.latest(shape, table.is_answered)[table.product, table.record]
        # One that a vendor's file answered is remembered, so that its row is known if it is read again.
        closed = (table.is_answered & (table.values_hash == 0)) | (
            self.today - table.issued > _LATE_ANSWER_DAYS
        )
        return ~retried & ~(replaced & closed & ~self._in_period(table))

    def _pruned(self, table: OrderTable, delivery: Delivery) -> OrderTable:
        """Without the orders that can prevent no purchase: those that failed, or whose data went stale, long ago."""
        old = self.today - table.issued > _LATE_ANSWER_DAYS
        if not old.any():
            return table
        stale = table.is_answered & (self._days_stale(table) > _LATE_ANSWER_DAYS)
        # While the incoming table still has the data, its order may be all that says how old that is.
        stale[stale] = ~delivery.present[table.product[stale], table.record[stale]]
        return table.take(~(old & (stale | ~table.is_live) & ~self._in_period(table)))

    def _days_stale(self, table: OrderTable) -> Floats:
        max_age = np.append(self.max_age, np.inf)[np.minimum(table.product, len(self.max_age))]
        return self.today - table.as_of - max_age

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
