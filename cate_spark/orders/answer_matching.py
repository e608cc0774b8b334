"""Which order each response and each row of a vendor's file answers, and whose values stand."""

from __future__ import annotations

from dataclasses import dataclass, fields, replace

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints, scramble
from cate_spark.orders.answer_rows import COLUMN_BITS
from cate_spark.orders.lifecycle import Answers, of_latest
from cate_spark.orders.table import ERROR, HIT, ISSUED, NO_HIT, NONE, OrderTable
from cate_spark.spec import Spec

RESULTS = ("answered", "late", "failed", "repeated", "conflicting", "unknown", "unreadable")
ANSWERED, LATE, FAILED, REPEATED, CONFLICTING, UNKNOWN, UNREADABLE = range(7)


@dataclass(frozen=True, eq=False)
class Match:
    """What a batch's rows of answers come to."""

    orders: OrderTable  # unchanged, but for the hashes of the rows that answer them
    answers: Answers
    results: Ints  # [row], as in RESULTS
    supplying_rows: Ints  # those whose cells stand
    supplied_records: Ints  # and the record of each


@dataclass(frozen=True, eq=False)
class _Rows:
    """The rows that name a known order, with the numbers of ANSWER_SCHEMA."""

    row: Ints
    record: Ints
    order: Ints
    by_record: Flags  # whether the row gave a record's id, and no order id
    product: Ints
    event: Ints
    as_of: Floats
    attempt: Ints
    values_hash: Ints
    name_read: Ints
    content_read: Ints

    def take(self, rows: Flags) -> _Rows:
        return _Rows(*(array[rows] for array in vars(self).values()))


@dataclass(frozen=True, eq=False)
class AnswerMatcher:
    spec: Spec
    today: int
    max_age: Floats  # [orderable]

    def match(self, table: OrderTable, answers: pa.Table, record: Ints, order: Ints, size: int) -> Match:
        """Matches rows of ANSWER_SCHEMA, in the order of their files, to the orders of `size` records.

        `record` is whom each row is for, and `order` is the one whose id it gives. Either may be NONE.
        """
        if not len(answers):
            return Match(table, Answers.undated(order, NONE), order, order, order)
        shape = len(self.max_age), size
        numbers = (answers[field.name].to_numpy() for field in fields(_Rows)[4:])
        rows = _Rows(np.arange(len(answers)), record, order, order == NONE, *numbers)
        is_readable = answers["fault"].is_null().to_numpy()
        results = np.where(is_readable, UNKNOWN, UNREADABLE)

        rows = rows.take(is_readable & (record != NONE))
        responses = rows.take((rows.product == NONE) & ~rows.by_record)
        results[responses.row] = ANSWERED
        responses = responses.take((responses.event != ERROR) | ~_is_old_error(table, responses))

        rows = rows.take(rows.product != NONE)
        rows = replace(
            rows, order=np.where(rows.by_record, table.latest(shape)[rows.product, rows.record], rows.order)
        )
        rows = rows.take((rows.order != NONE) & (of_latest(table.product, rows.order) == rows.product))
        results[rows.row], speaks, after = self._apply(table, rows, shape)

        rows = rows.take(speaks)
        is_current = after.latest(shape, after.is_answered)[rows.product, rows.record] == rows.order
        supplying = rows.take(is_current & ((after.values_hash > 0) & self._is_fresh(after))[rows.order])
        heard = Answers(rows.order, rows.event, np.where(rows.event == ERROR, np.nan, rows.as_of))
        heard += Answers.undated(responses.order, responses.event)
        return Match(
            replace(table, values_hash=after.values_hash), heard, results, supplying.row, supplying.record
        )

    def _apply(self, table: OrderTable, row: _Rows, shape: tuple[int, int]) -> tuple[Ints, Flags, OrderTable]:
        """Returns each vendor's row's result, whether it is the one that speaks for its order, and the orders then."""
        order = table.take(row.order)
        is_old = np.where(
            row.event == ERROR, _is_old_error(table, row), self._is_old_answer(table, row, shape)
        )
        # A hash of other columns, by an earlier model, says nothing of this row.
        comparable = (order.values_hash != 0) & (
            (np.abs(order.values_hash) ^ row.values_hash) % (1 << COLUMN_BITS) == 0
        )
        agrees = (order.state == row.event) & (~comparable | (np.abs(order.values_hash) == row.values_hash))
        may_answer = (row.event >= NO_HIT) & (~order.is_answered | agrees)
        candidates = np.flatnonzero(~is_old & (may_answer | ((row.event == ERROR) & (order.state == ISSUED))))
        # A hit outranks the others.
        candidates = candidates[np.argsort(-row.event[candidates], kind="stable")]
        first = candidates[np.unique(row.order[candidates], return_index=True)[1]]
        answers = first[row.event[first] != ERROR]

        state, as_of, hashes = table.state.copy(), table.as_of.copy(), table.values_hash.copy()
        state[row.order[first]] = row.event[first]
        dates = np.where(np.isnan(row.as_of), np.where(order.is_answered, order.as_of, self.today), row.as_of)
        as_of[row.order[answers]] = dates[answers]
        signed_hashes = np.where(order.values_hash < 0, -row.values_hash, row.values_hash)
        hashes[row.order[answers]] = signed_hashes[answers]
        after = replace(table, state=state, as_of=as_of, values_hash=hashes)
        second = self._second_hits(table, after, shape)
        hashes[second] = -np.abs(hashes[second])

        is_repeat = is_old | (row.event == ERROR) | (np.abs(hashes[row.order]) == row.values_hash)
        result, speaks = np.where(is_repeat, REPEATED, CONFLICTING), np.zeros(len(is_repeat), bool)
        news, speaks[first] = first[order.values_hash[first] == 0], True
        result[news] = np.select(
            [row.event == ERROR, second[row.order], ~order.is_live], [FAILED, CONFLICTING, LATE], ANSWERED
        )[news]
        return result, speaks, after

    def _is_old_answer(self, table: OrderTable, row: _Rows, shape: tuple[int, int]) -> Flags:
        """Returns whether a row that gives no order id speaks of an earlier order. In doubt, it does."""
        if not row.by_record.any():
            return row.by_record
        order = table.take(row.order)
        is_earlier = table.is_answered & (table.latest_of_product() != np.arange(len(table)))
        earlier = table.latest(shape, is_earlier)[row.product, row.record]
        was_given = np.isin(_identities(row), _identities(table.take(is_earlier)))
        is_old = row.as_of <= np.append(table.as_of, np.nan)[earlier]
        is_old |= was_given & np.isnan(row.as_of) & (row.name_read <= order.opened)
        is_old |= (row.content_read <= order.opened) | (self.today - row.as_of > self.max_age[row.product])
        return is_old & row.by_record & (np.abs(order.values_hash) != row.values_hash)

    def _second_hits(self, before: OrderTable, after: OrderTable, shape: tuple[int, int]) -> Flags:
        """Returns [order]: tonight's hits for columns that a product or its backup has filled already."""
        second, is_new = np.zeros(len(after), bool), np.append(~before.is_answered, False)
        hits = after.latest(shape, (after.state == HIT) & (after.values_hash >= 0) & self._is_fresh(after))
        for product, chain in self.spec.backup_chains.items():
            members = hits[[product, *chain]]
            is_filled = ((members != NONE) & ~is_new[members]).any(axis=0)
            for orders in members:
                second[orders[is_new[orders] & is_filled]] = True
                is_filled |= orders != NONE
        return second

    def _is_fresh(self, table: OrderTable) -> Flags:
        max_age = np.append(self.max_age, np.inf)[table.product.clip(max=len(self.max_age))]
        return self.today - table.as_of <= max_age


def _is_old_error(table: OrderTable, row: _Rows) -> Flags:
    """Returns whether each row, if it is an error, is one of an earlier attempt. In doubt, it is."""
    attempt, issued = table.attempt[row.order], table.issued[row.order]
    has_past = (attempt > 1) | (row.by_record & (table.serial[row.order] > 1))
    is_old = (row.content_read <= issued) | (row.as_of < issued)
    is_old |= has_past & np.isnan(row.as_of) & (row.name_read <= issued)
    return np.where(row.attempt > 0, row.attempt < attempt, is_old)


def _identities(rows: OrderTable | _Rows) -> Floats:
    whose = scramble(rows.record.astype(np.int64) << 20 | rows.product, 0).view(np.int64)
    return scramble(whose ^ np.abs(rows.values_hash), 0)
