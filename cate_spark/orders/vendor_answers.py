"""Which order each row of a vendor's file answers, and whose values stand."""

from __future__ import annotations

from dataclasses import dataclass, replace
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Floats, Ints, scramble
from cate_spark.features.cell_maps import joined_maps
from cate_spark.model.results import nest
from cate_spark.orders.state import COUNT, parents
from cate_spark.orders.table import ERROR, HIT, ISSUED, NO_HIT, NONE, OrderTable
from cate_spark.orders.vendor_rows import COLUMN_BITS
from cate_spark.spec import Spec

RESULTS = ("answered", "late", "failed", "repeated", "conflicting", "unknown", "unreadable")
ANSWERED, LATE, FAILED, REPEATED, CONFLICTING, UNKNOWN, UNREADABLE = range(7)

ANSWER = pa.struct(
    [
        ("product", COUNT),
        ("result", COUNT),
        ("fault", pa.string()),
        ("place", COUNT),  # among the record's orders, of the one that it changes; or NONE
        ("event", COUNT),
        ("as_of", pa.float64()),
        ("values_hash", pa.int64()),
    ]
)


@dataclass(frozen=True, eq=False)
class VendorAnswers:
    spec: Spec
    today: int
    max_age: Floats  # [orderable]

    def match(self, table: OrderTable, lists: pa.ListArray) -> tuple[pa.ListArray, pa.MapArray]:
        """For each record an ANSWER to each of its rows, and the cells that they supply.

        A row has the fields of ROW, its `number` in its file, and its order's `place` if it gave an order id.
        """
        rows, record = lists.flatten(), parents(lists)
        file = pc.rank(rows.field("file"), tiebreaker="dense").to_numpy()
        rows = rows.take(np.lexsort((rows.field("number").to_numpy(), file, record)))
        numeric = (field.name for field in rows.type if pa.types.is_primitive(field.type))
        row = SimpleNamespace(
            record=record, **{n: rows.field(n).to_numpy(zero_copy_only=False) for n in numeric}
        )
        shape, first_order = (len(self.max_age), len(lists)), np.searchsorted(table.record, record)
        order = np.where(row.place == NONE, table.latest(shape)[row.product, record], first_order + row.place)

        result = np.where(rows.field("fault").is_valid().to_numpy(zero_copy_only=False), UNREADABLE, UNKNOWN)
        known = np.flatnonzero((result == UNKNOWN) & (np.append(table.product, NONE)[order] == row.product))
        own = SimpleNamespace(order=order[known], **{name: each[known] for name, each in vars(row).items()})
        result[known], changes, after = self._apply(table, own, shape)

        place, hashes = np.full(len(rows), NONE), np.zeros(len(rows), np.int64)
        changing = known[changes]
        place[changing], hashes[changing] = (
            (order - first_order)[changing],
            after.values_hash[order[changing]],
        )
        is_current = (
            after.latest(shape, after.is_answered)[row.product[changing], record[changing]] == order[changing]
        )
        supplying = changing[is_current & (hashes[changing] > 0) & self._is_fresh(after)[order[changing]]]
        as_of = np.where(row.event == ERROR, np.nan, row.as_of)
        fields = row.product, result, rows.field("fault"), place, row.event, as_of, hashes
        answers = pa.StructArray.from_arrays(
            list(map(pa.array, fields, (f.type for f in ANSWER))), fields=list(ANSWER)
        )
        cells = joined_maps(rows.field("cells").take(supplying), record[supplying], len(lists))
        return nest(answers, np.bincount(record, minlength=len(lists))), cells

    def _apply(
        self, table: OrderTable, row: SimpleNamespace, shape: tuple[int, int]
    ) -> tuple[Ints, Flags, OrderTable]:
        """Each row's result, whether it is the one that speaks for its order, and the orders then."""
        order, is_old = table.take(row.order), self._is_old(table, row, shape)
        # A hash of other columns, by an earlier model, says nothing of this row.
        comparable = (order.values_hash != 0) & (
            (np.abs(order.values_hash) ^ row.values_hash) % (1 << COLUMN_BITS) == 0
        )
        agrees = (order.state == row.event) & (~comparable | (np.abs(order.values_hash) == row.values_hash))
        may_answer = (row.event >= NO_HIT) & (~order.is_answered | agrees)
        candidates = np.flatnonzero(~is_old & (may_answer | ((row.event == ERROR) & (order.state == ISSUED))))
        candidates = candidates[
            np.argsort(-row.event[candidates], kind="stable")
        ]  # a hit outranks the others
        first = candidates[np.unique(row.order[candidates], return_index=True)[1]]
        answers = first[row.event[first] != ERROR]

        state, as_of, hashes = table.state.copy(), table.as_of.copy(), table.values_hash.copy()
        state[row.order[first]] = row.event[first]
        dates = np.where(np.isnan(row.as_of), np.where(order.is_answered, order.as_of, self.today), row.as_of)
        as_of[row.order[answers]] = dates[answers]
        hashes[row.order[answers]] = np.where(order.values_hash < 0, -row.values_hash, row.values_hash)[
            answers
        ]
        after = replace(table, state=state, as_of=as_of, values_hash=hashes)
        second = self._second_hits(table, after, shape)
        hashes[second] = -np.abs(hashes[second])

        is_repeat = is_old | (row.event == ERROR) | (np.abs(hashes[row.order]) == row.values_hash)
        result = np.where(is_repeat, REPEATED, CONFLICTING)
        news = first[order.values_hash[first] == 0]
        result[news] = np.select(
            [row.event == ERROR, second[row.order], ~order.is_live], [FAILED, CONFLICTING, LATE], ANSWERED
        )[news]
        return result, np.isin(np.arange(len(result)), first), after

    def _is_old(self, table: OrderTable, row: SimpleNamespace, shape: tuple[int, int]) -> Flags:
        """Whether a row speaks of an earlier order, or an error of an earlier attempt. In doubt, it does."""
        order, has_no_date = table.take(row.order), np.isnan(row.as_of)
        is_earlier = table.is_answered & ~np.isin(np.arange(len(table)), table.latest(shape))
        earlier = table.take(is_earlier)
        earlier_date = np.append(table.as_of, np.nan)[
            table.latest(shape, is_earlier)[row.product, row.record]
        ]
        was_given = np.isin(_identities(row), _identities(earlier))
        old_answer = (row.as_of <= earlier_date) | (was_given & has_no_date & (row.name_read <= order.opened))
        old_answer |= (row.content_read <= order.opened) | (
            self.today - row.as_of > self.max_age[row.product]
        )
        old_answer &= (row.place == NONE) & (np.abs(order.values_hash) != row.values_hash)

        has_past = (order.attempt > 1) | ((row.place == NONE) & (order.serial > 1))
        old_error = (row.content_read <= order.issued) | (row.as_of < order.issued)
        old_error |= has_past & has_no_date & (row.name_read <= order.issued)
        old_error = np.where(row.attempt > 0, row.attempt < order.attempt, old_error)
        return np.where(row.event == ERROR, old_error, old_answer)

    def _second_hits(self, before: OrderTable, after: OrderTable, shape: tuple[int, int]) -> Flags:
        """[order]: tonight's hits for columns that a product or its backup has filled already."""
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
        return (
            self.today - table.as_of
            <= np.append(self.max_age, np.inf)[table.product.clip(max=len(self.max_age))]
        )


def apply_answers(table: OrderTable, responses: Ints, lists: pa.ListArray) -> Floats:
    """Adds them to the `responses`, and their hashes to the table. Returns each order's date, or NaN."""
    answers, dates = lists.flatten(), np.full(len(table), np.nan)
    place, event, as_of, hashes = (
        answers.field(name).to_numpy(zero_copy_only=False)
        for name in ("place", "event", "as_of", "values_hash")
    )
    own = place != NONE
    orders = (np.searchsorted(table.record, parents(lists)) + place)[own]
    responses[orders] = np.maximum(responses[orders], event[own])
    table.values_hash[orders], dates[orders] = hashes[own], as_of[own]
    return dates


def _identities(rows: OrderTable | SimpleNamespace) -> Floats:
    return scramble(
        scramble(rows.record << 20 | rows.product, 0).view(np.int64) ^ np.abs(rows.values_hash), 0
    )
