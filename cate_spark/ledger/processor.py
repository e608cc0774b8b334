"""One night's orders for products (paid data): settling earlier orders, finding what may be ordered, and ordering it.

To settle is to apply tonight's expiries and vendors' answers (a hit has data, a no-hit has none) and record the spend.
A record's standing with a product says whether it has the data, awaits it, or may order it. A record's limits on
money, products and rounds (nights of new orders) count over a review period. A fee is a charge that products share.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.operations import Orders
from cate_spark.data.prices import NO_FEE, Prices
from cate_spark.ledger.order_ids import new_order_ids
from cate_spark.ledger.orders import (
    EXPIRED,
    HIT,
    ISSUED,
    NO_HIT,
    NONE,
    Answers,
    OrderRequests,
    OrderTable,
    apply_answers,
    book,
    issue,
    take_or_zero,
)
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
from cate_spark.policy.routing import POLICY, PlanLines

_LATE_ANSWER_DAYS = 365  # how long a failed or stale order is remembered
_SERIALS_PER_ERASURE = 100


@dataclass(frozen=True, eq=False)
class Delivery:
    """The purchased data in the incoming table (tonight's input records), in arrays of shape [product, record]."""

    present: Flags
    no_hit: Flags
    as_of: dict[int, Floats]  # by product, where the table gives dates; NaN for none
    # Whether the data can answer an order. False if it was kept from an earlier night or came from a vendor's file.
    is_news: Flags | bool = True

    def events(self, products: Ints, records: Ints) -> Ints:
        """Returns HIT or NO_HIT for each of these pairs of a product and a record."""
        return np.where(self.no_hit[products, records], NO_HIT, HIT)


@dataclass(frozen=True, eq=False)
class Settlement:
    """A batch's orders after tonight's answers and expiries, with the changes in recorded spend."""

    order_table: OrderTable
    events: OrderTable  # the orders whose state changed tonight
    amounts: Ints  # the change in recorded spend for each of those events
    held: Flags  # [product, record]: the delivered data that is not stale


@dataclass(frozen=True, eq=False)
class Exploration:
    """Which records are explored, that is, chosen at random to buy every product."""

    explored: Flags
    share: Ints  # each record's probability of being explored, in millionths


@dataclass(frozen=True, eq=False)
class OrderProcessor:
    """A processor that settles and issues orders on one date, under one model's prices."""

    today: int
    terms: Orders  # the config's `orders`
    prices: Prices
    rounds: int
    max_age: Floats  # the days for which each product's data stays fresh, which may be infinite
    # How many erasures came earlier on this date. It keeps an erased id that returns from getting its old order ids.
    erasures: int = 0

    def settle(self, table: OrderTable, answers: Answers, delivery: Delivery) -> Settlement:
        """Returns the orders after applying `answers`, then the incoming table's data as answers, and then expiries."""
        is_current = self._still_matters(table)
        table, after = table.take(is_current), apply_answers(table, answers, self.today).take(is_current)
        held = self._fresh(after, delivery)
        after = apply_answers(after, _delivered(after, held, delivery), self.today)
        expiries = Answers.undated(np.flatnonzero(self.is_due(after)), EXPIRED)
        after = apply_answers(after, expiries, self.today)
        after, amounts = book(table, after)
        changed = after.state != table.state
        return Settlement(self._pruned(after, delivery), after.take(changed), amounts[changed], held)

    def settled_states(self, table: OrderTable, answers: Answers, delivery: Delivery) -> Ints:
        """Returns each order's state after `answers` and the incoming table's data, and before any expiries."""
        after = apply_answers(table, answers, self.today)
        return apply_answers(
            after, _delivered(after, self._fresh(after, delivery), delivery), self.today
        ).state

    def undated_answers(self, table: OrderTable, delivery: Delivery, others: Answers) -> Answers:
        """Returns an answer for each order that would expire while the incoming table has undated data for it.

        Without dates or vendors' response files, new data cannot be told from stale data, so a retry would pay twice.
        """
        undated = delivery.present & delivery.is_news
        for product, days in delivery.as_of.items():
            undated[product] &= np.isnan(days)
        is_unanswered = others.event_by_order(len(table)) == NONE
        orders = np.flatnonzero(self.is_due(table) & is_unanswered & (table.product < len(undated)))
        orders = orders[undated[table.product[orders], table.record[orders]]]
        return Answers.undated(orders, delivery.events(table.product[orders], table.record[orders]))

    def record_state(self, table: OrderTable, held: Flags, price_levels: Ints | None = None) -> RecordState:
        """Returns each record's standing with each product, and its remaining money, products and rounds."""
        state = RecordState.fresh(held, self.prices, self.rounds, price_levels)
        latest = table.latest(held.shape)
        if not table.is_live.all():
            # A failed order is not tried again if an earlier one has been answered, or still may be.
            has_fresh_answer = table.is_answered & (table.days_stale(self.today, self.max_age) <= 0)
            earlier = table.latest(held.shape, (table.state == ISSUED) | has_fresh_answer)
            latest = np.where(earlier == NONE, latest, earlier)
        is_last = np.zeros(len(table), bool)
        is_last[latest[(latest != NONE) & ~held]] = True
        last = table.take(is_last)
        is_fresh = last.days_stale(self.today, self.max_age) <= 0
        cases = [  # the first that holds decides
            (last.state == ISSUED, PENDING),
            (last.is_answered & ~is_fresh, OPEN),
            (last.state == HIT, MISSING),
            (last.state == NO_HIT, HELD),
            (~self._in_review_period(last), OPEN),
            (last.attempt <= self.terms.retries, RETRY),
        ]
        conditions, standings = zip(*cases, strict=True)
        state.standing[last.product, last.record] = np.select(conditions, standings, UNAVAILABLE)

        # An order that failed still counts against the record's limits, as it may yet be answered late.
        period = table.take(self._in_review_period(table))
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
        """Takes each retry's price rise off `state.money_left`, or makes it ineligible if the rise does not fit."""
        retries = last.take(state.standing[last.product, last.record] == RETRY)
        for product in np.unique(retries.product):
            failed, fee = retries.take(retries.product == product), state.quotes.fee_of[product, 0]
            records, fee_rise = failed.record, np.zeros(len(failed), np.int64)
            if fee != NO_FEE:
                is_unpaid = ~state.fees_paid[fee, records]
                fee_rise = np.maximum(self.prices.fees[fee] - fees[fee, records], 0) * is_unpaid
            rise = state.quotes.at(product, records)[0] - failed.price + fee_rise
            fits = (rise <= state.money_left[records]) & (state.products_left[records] >= 0)
            state.standing[product, records[~fits]] = INELIGIBLE
            state.money_left[records[fits]] -= np.maximum(rise[fits], 0)
            fees[fee, records[fits]] += fee_rise[fits]

    def exploration(self, table: OrderTable, draws: Floats, share: float) -> Exploration:
        """Returns which records buy everything: those with a draw below `share`. A choice lasts the review period."""
        shares = np.full(len(draws), round(UNIT * share))
        explored, in_period = draws * UNIT < shares, self._in_review_period(table)
        records = table.record[in_period]  # of a record's orders, the latest is written last
        explored[records], shares[records] = table.explored[in_period], table.explore_share[in_period]
        return Exploration(explored, shares)

    def orders_for(
        self,
        table: OrderTable,
        lines: PlanLines,
        state: RecordState,
        exploration: Exploration,
        keys: pa.Array,
        product_names: pa.Array,
    ) -> OrderTable:
        """Returns a row for each product that a record wants: tonight's order, an earlier one, or else attempt 0."""
        latest = table.latest(state.standing.shape)[lines.product, lines.record]
        is_retry = take_or_zero(~table.is_answered & (table.attempt <= self.terms.retries), latest)
        price, fee = state.quotes.at(lines.product, lines.record)
        wanted = OrderRequests(
            lines.record,
            lines.product,
            is_order=lines.is_order,
            is_new=lines.is_order & ~is_retry,
            uses_round=(lines.standing == OPEN) & (lines.basis == POLICY),
            price=price,
            cost=lines.cost,
            fee=fee,
            no_hit_discount=np.maximum(price - self.prices.no_hit_price[lines.product], 0),
            explored=exploration.explored[lines.record].astype(np.int8),
            explore_share=exploration.share[lines.record],
        )
        new = np.flatnonzero(wanted.is_new)
        products = pa.DictionaryArray.from_arrays(lines.product[new], product_names)
        serials, days = take_or_zero(table.serial, latest[new]) + 1, np.full(len(new), self.today)
        serials += self.erasures * _SERIALS_PER_ERASURE
        ids = new_order_ids(keys.take(lines.record[new]), products, serials, days)
        return issue(table, wanted, latest, ids, self.today, self.terms.review_days)

    def _in_review_period(self, table: OrderTable) -> Flags:
        return table.in_review_period(self.today, self.terms.review_days)

    def is_due(self, table: OrderTable) -> Flags:
        """Returns whether each order expires unless it is answered tonight."""
        return (table.state == ISSUED) & (self.today - table.issued >= self.terms.pending_days)

    def _still_matters(self, table: OrderTable) -> Flags:
        """Returns which orders to keep. It drops answered or year-old ones of past periods that have a newer answer."""
        if (in_period := self._in_review_period(table)).all():
            return in_period
        replaced = np.arange(len(table)) < table.latest_of_product(table.is_answered)
        # An order answered by a vendor's file is kept, so that the file's row is recognised if it is read again.
        is_old = self.today - table.issued > _LATE_ANSWER_DAYS
        closed = (table.is_answered & (table.values_hash == 0)) | is_old
        return in_period | ~(replaced & closed)

    def _pruned(self, table: OrderTable, delivery: Delivery) -> OrderTable:
        """Returns the orders without the year-old ones that failed, or whose data went stale over a year ago."""
        old = self.today - table.issued > _LATE_ANSWER_DAYS
        if not old.any():
            return table
        stale = table.is_answered & (table.days_stale(self.today, self.max_age) > _LATE_ANSWER_DAYS)
        # While the incoming table still has the data, its order may be the only evidence of the data's age.
        stale[stale] = ~delivery.present[table.product[stale], table.record[stale]]
        return table.take(~(old & (stale | ~table.is_live) & ~self._in_review_period(table)))

    def _fresh(self, table: OrderTable, delivery: Delivery) -> Flags:
        """Returns [product, record] flags of fresh or undated data. The incoming table's date overrides the order's."""
        held = delivery.present.copy()
        ageing = np.flatnonzero(np.isfinite(self.max_age)).tolist()
        answers = table.latest(held.shape, table.is_answered) if len(ageing) else held
        for product in ageing:
            dates = np.append(table.as_of, np.nan)[answers[product]]
            if product in delivery.as_of:
                dates = np.where(np.isnan(delivery.as_of[product]), dates, delivery.as_of[product])
            held[product] &= ~(self.today - dates > self.max_age[product])
        return held


def _delivered(table: OrderTable, held: Flags, delivery: Delivery) -> Answers:
    """Returns the answers in the incoming table: fresh data for a product answers that product's latest order."""
    latest = table.latest(held.shape)
    orders = latest[held & delivery.is_news & (latest != NONE)]
    products, records, as_of = table.product[orders], table.record[orders], np.full(len(orders), np.nan)
    for product, days in delivery.as_of.items():
        as_of[products == product] = days[records[products == product]]
    return Answers(orders, delivery.events(products, records), as_of)
