"""Vendors' answers to orders: a reader that converts them to one schema, and a matcher that finds each one's order.

An order buys one data product for one record (an applicant). Its answer is an event: a hit (the vendor found data), a
no-hit (it has none) or an error. An answer is a row either of a table of responses, which gives only an order's status,
or of a vendor's file, which also has the product's data cells. Matching is part of a nightly batch job ("tonight").
The first answer to an order stands, unless a correction replaces it, which is a vendor's file that the user marks so.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from itertools import compress
from typing import NamedTuple
from zlib import crc32

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns, scramble
from cate_spark.config.spec import Spec
from cate_spark.data.cell_tables import cells_of, is_true, row_hashes, with_cells
from cate_spark.data.cells import (
    has_value,
    is_filled,
    is_missing_word,
    to_days,
    to_levels,
    to_numbers,
    to_text,
)
from cate_spark.data.encoder import Cells, Encoder, RowErrors
from cate_spark.data.ids import id_keys
from cate_spark.ledger.order_ids import ORDER_ID_TYPE, from_hex
from cate_spark.ledger.orders import (
    CORRECTED,
    ERROR,
    HIT,
    ISSUED,
    NO_HIT,
    NONE,
    Answers,
    OrderTable,
    take_or_zero,
)
from cate_spark.readers.file_table import RowBlock
from cate_spark.readers.layout import FOOTNOTE, TOTALS

ANSWERS = "answers"  # the name of the table
ORDER_ID, STATUS, AS_OF, ATTEMPT = "order_id", "status", "as_of", "attempt"
_COLUMN_BITS = 12  # this many low bits of a `values_hash` identify the columns that were hashed
TONIGHT = np.iinfo(np.int32).max  # stands for the day of first reading, for a file that is new tonight
_EVENTS = {"hit": HIT, "nohit": NO_HIT, "error": ERROR}
_BAD_STATUS = -2  # in place of an event

# The result of matching a row. "late": its order had expired or failed. "unknown": no order matches the row.
RESULTS = ("answered", "late", "failed", "repeated", "conflicting", "unknown", "unreadable", CORRECTED)
ANSWERED, LATE, FAILED, REPEATED, CONFLICTING, UNKNOWN, UNREADABLE, CORRECTING = range(8)

# A row of a vendor's file has its product's cells after these columns. A response has no cells, and no product.
# A column that the row's file lacks is true among the LACKING_FLAGS.
LACKING_FLAGS = "lacking:"
ANSWER_SCHEMA = pa.schema(
    [
        (ORDER_ID, ORDER_ID_TYPE),
        ("key", pa.string()),  # the record's id as text, only if the row gives no order id
        ("product", pa.int32()),  # its index in `spec.orderable`, or NONE
        ("event", pa.int8()),
        (AS_OF, pa.float64()),  # the date of its data, in days since 1970
        (ATTEMPT, pa.int32()),  # 0 if the row gives none
        ("values_hash", pa.int64()),  # of its event and its cells
        ("name_read", pa.int32()),  # the day on which the row's file was first read, going by its name
        ("content_read", pa.int32()),  # the day on which that file was first read with this content
        ("copy_read", pa.int32()),  # the day on which that file was first read, as a correction or not
        ("correction_time", pa.int32()),  # when that content was last a new correction, or 0
        ("is_new_correction", pa.int32()),  # 1 if the file is a correction that the last run was not given
        ("file", pa.int32()),  # the file's index among tonight's files of answers, sorted by name
        ("position", pa.int64()),  # sorts the rows of one file
        ("fault", pa.string()),  # why the row cannot be read, or null
    ]
)


@dataclass(frozen=True, eq=False)
class AnswerReader:
    """A reader of one table of responses, or of one product's vendor files, into rows of ANSWER_SCHEMA."""

    encoder: Encoder
    product: int  # NONE for responses
    markers: Mapping[str, str]  # the table's column for each of STATUS, AS_OF and ATTEMPT that it has
    files: Ints  # a row for each of ANSWER_SCHEMA's `name_read` to `file`, and a column for each of the table's files
    # For each of the product's columns that some of the table's files lack, whether each file does.
    lacking: Mapping[str, Flags] = field(default_factory=dict)

    @property
    def has_status(self) -> bool:
        return STATUS in self.markers

    def read(self, rows: RowBlock) -> pa.Table:
        """Returns the rows as answers, without any line of totals or footnotes."""
        size, spec, row_errors = len(rows), self.encoder.spec, RowErrors.of_problems(rows.problems)
        nothing = pa.nulls(size, pa.string())
        order_ids, keys = rows.cells.get(ORDER_ID, nothing), id_keys(rows.cells.get(spec.id_column, nothing))
        names_order = is_filled(order_ids)
        markers = {marker: rows.cells[name] for marker, name in self.markers.items()}
        values: Cells = {}
        if self.product != NONE:
            row_errors.add(~names_order & ~is_filled(keys), None, "it names no order or record")
            names = spec.products[spec.primary_of[self.product]].columns
            values = {name: rows.cells.get(name, nothing) for name in names}

        event = self._events(values, markers.get(STATUS), row_errors)
        days, unreadable = to_days(markers.get(AS_OF, pa.nulls(size, pa.date32())))
        row_errors.add(unreadable, AS_OF, "{} is not a date like 2025-01-31", markers.get(AS_OF))
        attempt = np.nan_to_num(to_numbers(markers.get(ATTEMPT, pa.nulls(size, pa.int32())))[0])
        cells = typed_cells(self.encoder, values, event == HIT)
        lacking = {name: files[rows.files] for name, files in self.lacking.items()}
        columns = [
            from_hex(order_ids),
            pc.if_else(names_order, None, keys),
            np.full(size, self.product),
            event,
            np.floor(days),
            attempt.clip(0, TONIGHT).astype(np.int32),
            values_hashes(cells, lacking, event) if cells else np.zeros(size, np.int64),
            *self.files[:, rows.files],
            rows.position + np.arange(size),
            _faults(row_errors),
        ]
        table = with_cells(pa.Table.from_arrays(columns, schema=ANSWER_SCHEMA), cells)
        table = with_cells(table, {name: pa.array(flags) for name, flags in lacking.items()}, LACKING_FLAGS)
        is_remark = pc.is_in(rows.problems, pa.array([TOTALS, FOOTNOTE]))
        return table.filter(pc.invert(is_remark)) if is_remark.true_count else table

    def _events(self, values: Cells, statuses: pa.Array | None, row_errors: RowErrors) -> Ints:
        """Returns each row's event. Where a vendor's row has no status, it is a hit if it has any value."""
        event = np.where(self._has_data(values, row_errors), HIT, NO_HIT) if values else _BAD_STATUS
        if statuses is None:
            return np.asarray(event)
        stated = _stated_events(statuses)
        event = np.where(stated == NONE, event, stated)
        row_errors.add(event == _BAD_STATUS, STATUS, "{} is not hit, no_hit or error", statuses)
        return event

    def _has_data(self, values: Cells, row_errors: RowErrors) -> Flags:
        """Returns whether each row has any value of the product. Unreadable cells are added to `row_errors`."""
        has_data = np.any([has_value(own) for own in values.values()], axis=0)
        for column in (column for column in self.encoder.columns if column.name in values):
            read, unreadable = column.read(values[column.name])
            has_data |= column.is_delivered(read)
            if not column.is_category:
                row_errors.add(unreadable, column.name, f"{{}} is not a {column.kind}", values[column.name])
        return has_data


@dataclass(frozen=True, eq=False)
class Match:
    """The result of matching a batch's rows of answers to its orders."""

    orders: (
        OrderTable  # after any corrections, and with `values_hash` set for those that a vendor's row answers
    )
    corrected: Ints  # the orders whose answers were replaced
    answers: Answers  # the events to apply to those orders
    results: Ints  # for each row, an index into RESULTS
    supplying_rows: Ints  # the vendors' rows whose cells are to be scored
    supplied_records: Ints  # and the record of each


@dataclass(frozen=True, eq=False)
class _AnswerRows:
    """Rows of ANSWER_SCHEMA as NumPy arrays, each with the record and the order that it is for."""

    row: Ints
    record: Ints
    order: Ints
    by_record: Flags  # whether the row gave a record's id, and no order id
    columns_lacking: Ints  # how many of the product's columns its file lacks
    product: Ints
    event: Ints
    as_of: Floats
    attempt: Ints
    values_hash: Ints
    name_read: Ints
    content_read: Ints
    copy_read: Ints
    correction_time: Ints
    is_new_correction: Ints

    @property
    def corrects(self) -> Flags:
        return self.is_new_correction > 0

    def take(self, rows: Flags | Ints) -> _AnswerRows:
        return _AnswerRows(*(array[rows] for array in vars(self).values()))


class _VendorOutcome(NamedTuple):
    results: Ints  # for each vendor's row, an index into RESULTS
    is_chosen: Flags  # whether it is the one row that counts for its order
    orders: OrderTable  # after the chosen rows


@dataclass(frozen=True, eq=False)
class AnswerMatcher:
    """A matcher of tonight's answers to orders, which passes over those that are repeated or out of date."""

    spec: Spec
    today: int
    max_age: Floats  # for each product that can be ordered, the days for which its data stays fresh

    def match(self, table: OrderTable, answers: pa.Table, record: Ints, order: Ints, size: int) -> Match:
        """Returns the events to apply to the orders in `table`, of `size` records, and each answer row's result.

        The rows are in file order. `record` and `order` hold the indices that each row refers to, or NONE.
        """
        if not len(answers):
            return Match(table, order, Answers.undated(order, NONE), order, order, order)
        shape = len(self.max_age), size
        numbers = (answers[field.name].to_numpy() for field in fields(_AnswerRows)[5:])
        lacking = sum(map(is_true, cells_of(answers, LACKING_FLAGS).values()), np.zeros(len(answers), int))
        rows = _AnswerRows(np.arange(len(answers)), record, order, order == NONE, lacking, *numbers)
        is_readable = answers["fault"].is_null().to_numpy()
        results = np.where(is_readable, UNKNOWN, UNREADABLE)

        rows = rows.take(is_readable & (record != NONE))
        responses = rows.take((rows.product == NONE) & ~rows.by_record)
        results[responses.row] = ANSWERED
        responses = responses.take((responses.event != ERROR) | ~_is_old_error(table, responses))

        rows = rows.take(rows.product != NONE)
        latest = table.latest(shape)[rows.product, rows.record]
        rows = replace(rows, order=np.where(rows.by_record, latest, rows.order))
        rows = rows.take((rows.order != NONE) & (take_or_zero(table.product, rows.order) == rows.product))
        table, corrections = self._corrected(table, rows)
        results[rows.row], is_chosen, after = self._apply(table, rows, shape)
        results[corrections.row] = CORRECTING

        rows = rows.take(is_chosen)
        is_current = after.latest(shape, after.is_answered)[rows.product, rows.record] == rows.order
        supplying = rows.take(is_current & ((after.values_hash > 0) & self._is_fresh(after))[rows.order])
        reported = Answers(rows.order, rows.event, np.where(rows.event == ERROR, np.nan, rows.as_of))
        reported += Answers.undated(responses.order, responses.event)
        orders = replace(table, values_hash=after.values_hash)
        return Match(orders, corrections.order, reported, results, supplying.row, supplying.record)

    def _corrected(self, table: OrderTable, rows: _AnswerRows) -> tuple[OrderTable, _AnswerRows]:
        """Returns the orders with their answers replaced by any corrections that differ, and the rows that did so."""
        rows = rows.take(rows.corrects & (rows.event >= NO_HIT) & table.is_answered[rows.order])
        rows = rows.take(np.unique(rows.order, return_index=True)[1])
        # Two no-hits are the same answer, though their hashes differ if the model's columns have changed.
        has_hit = (rows.event == HIT) | (table.state[rows.order] == HIT)
        rows = rows.take(has_hit & (np.abs(table.values_hash[rows.order]) != rows.values_hash))
        if not len(rows.row):
            return table, rows
        standing = table.take(rows.order)
        replaced = {
            "state": rows.event,
            "values_hash": np.where(standing.values_hash < 0, -rows.values_hash, rows.values_hash),
            "corrected": rows.correction_time,
            # A correction costs nothing and refunds nothing, even if it turns a no-hit into a hit.
            "price": standing.charge,
            "no_hit_discount": 0,
        }
        arrays = {name: getattr(table, name).copy() for name in replaced}
        for name, values in replaced.items():
            arrays[name][rows.order] = values
        return replace(table, **arrays), rows

    def _apply(self, table: OrderTable, row: _AnswerRows, shape: tuple[int, int]) -> _VendorOutcome:
        """Returns each vendor row's result, the one row that counts for each order, and the orders after those rows."""
        order, is_old_answer = table.take(row.order), self._is_old_answer(table, row, shape)
        is_old = np.where(row.event == ERROR, _is_old_error(table, row), is_old_answer)
        is_same = np.abs(order.values_hash) == row.values_hash
        was_replaced = (row.copy_read <= order.corrected_on) & (row.correction_time < order.corrected)
        is_old |= was_replaced & ~is_same
        # An earlier model may have hashed other columns, and then its hash cannot be compared with this row's.
        comparable = (order.values_hash != 0) & _have_same_columns(np.abs(order.values_hash), row.values_hash)
        agrees = (order.state == row.event) & (~comparable | is_same)
        may_answer = (row.event >= NO_HIT) & (~order.is_answered | agrees)
        candidates = np.flatnonzero(~is_old & (may_answer | ((row.event == ERROR) & (order.state == ISSUED))))
        # Among the rows for one order tonight's correction wins, then a hit over a no-hit over an error, then the
        # widest row, and then the latest of the earlier corrections.
        ranks = -row.correction_time, row.columns_lacking, -row.event, ~row.corrects
        candidates = candidates[np.lexsort([each[candidates] for each in ranks])]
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

        stands = np.abs(hashes[row.order])
        is_repeat = is_old | (row.event == ERROR) | (stands == row.values_hash)
        is_repeat |= (state[row.order] == row.event) & ~_have_same_columns(stands, row.values_hash)
        result, is_chosen = np.where(is_repeat, REPEATED, CONFLICTING), np.zeros(len(is_repeat), bool)
        news, is_chosen[first] = first[order.values_hash[first] == 0], True
        cases = [row.event == ERROR, second[row.order], ~order.is_live]
        result[news] = np.select(cases, [FAILED, CONFLICTING, LATE], ANSWERED)[news]
        return _VendorOutcome(result, is_chosen, after)

    def _is_old_answer(self, table: OrderTable, row: _AnswerRows, shape: tuple[int, int]) -> Flags:
        """Flags the rows with no order id that answer, or may answer, an order before their record's latest one."""
        if not row.by_record.any():
            return row.by_record
        order = table.take(row.order)
        is_earlier = table.is_answered & (table.latest_of_product() != np.arange(len(table)))
        earlier = table.latest(shape, is_earlier)[row.product, row.record]
        was_given = np.isin(_identities(row), _identities(table.take(is_earlier)))
        is_old = row.as_of <= np.append(table.as_of, np.nan)[earlier]
        is_old |= was_given & np.isnan(row.as_of) & (row.name_read <= order.opened)
        is_old |= (row.content_read <= order.opened) | (self.today - row.as_of > self.max_age[row.product])
        return is_old & row.by_record & ~row.corrects & (np.abs(order.values_hash) != row.values_hash)

    def _second_hits(self, before: OrderTable, after: OrderTable, shape: tuple[int, int]) -> Flags:
        """Flags the orders with a new but redundant hit: the product or a backup vendor already supplied its data."""
        second, is_new = np.zeros(len(after), bool), np.append(~before.is_answered, False)
        hits = after.latest(shape, (after.state == HIT) & (after.values_hash >= 0) & self._is_fresh(after))
        for product, chain in self.spec.backup_chains.items():
            members = hits[[product, *chain]]
            is_filled = ((members != NONE) & ~is_new[members]).any(axis=0)
            for orders in members:
                second[orders[is_new[orders] & is_filled]] = True
                is_filled |= orders != NONE
        return second

    def _is_fresh(self, table: OrderTable) -> Flags:  # for each order's data
        return table.days_stale(self.today, self.max_age) <= 0


def _stated_events(statuses: pa.Array) -> Ints:
    """Returns the event that each status spells, or NONE for an empty cell. `No hit` and `NO-HIT` are no_hit."""
    found = to_levels(statuses)
    events = [_EVENTS.get("".join(filter(str.isalpha, key)), _BAD_STATUS) for key in found.keys]
    events = [NONE if is_missing_word(key) else event for key, event in zip(found.keys, events, strict=True)]
    return np.array([*events, NONE])[found.indices]


def _faults(row_errors: RowErrors) -> pa.Array:
    """Returns the reason why each row cannot be read, or null."""
    causes = [": ".join(filter(None, why)) for _, why in sorted(row_errors.reasons.items())]
    places = pa.array(np.cumsum(row_errors.refused) - 1, mask=~row_errors.refused)
    return pa.array(causes, pa.string()).take(places)


def typed_cells(encoder: Encoder, cells: Cells, is_hit: Flags) -> Cells:
    """Returns each column as doubles if the model reads it as numbers, or else as text. Only hits are not null."""

    def typed(name: str, own: pa.Array) -> pa.Array:
        if not any(column.name == name and column.kind == "number" for column in encoder.columns):
            return pc.if_else(is_hit, to_text(own), None)
        numbers, _ = to_numbers(to_text(own) if own.type == pa.float32() else own)
        return pa.array(numbers, mask=~is_hit | np.isnan(numbers))

    return {name: typed(name, own) for name, own in cells.items()}


def values_hashes(cells: Cells, lacking: Mapping[str, Flags], event: Ints) -> Ints:
    """Returns a hash, which is above zero, of each row's event and of the cells that its file has."""
    if lacking:
        hashes = np.zeros(len(event), np.int64)
        patterns, pattern_of = distinct_columns(np.array(list(lacking.values())))
        for number, pattern in enumerate(patterns):
            rows, absent = pattern_of == number, set(compress(lacking, pattern))
            own = {name: column.filter(rows) for name, column in cells.items() if name not in absent}
            hashes[rows] = values_hashes(own, {}, event[rows])
        return hashes
    mixed = (scramble(row_hashes(cells, event), 1) * 2**48).astype(np.int64) + 1
    return mixed << _COLUMN_BITS | crc32(repr(sorted(cells)).encode()) % (1 << _COLUMN_BITS)


def _have_same_columns(hashes: Ints, others: Ints) -> Flags:
    return (hashes ^ others) % (1 << _COLUMN_BITS) == 0


def _is_old_error(table: OrderTable, row: _AnswerRows) -> Flags:
    """Returns whether each row, taken as an error, reports an earlier attempt of its order. True if in doubt."""
    attempt, issued = table.attempt[row.order], table.issued[row.order]
    has_past = (attempt > 1) | (row.by_record & (table.serial[row.order] > 1))
    is_old = (row.content_read <= issued) | (row.as_of < issued)
    is_old |= has_past & np.isnan(row.as_of) & (row.name_read <= issued)
    return np.where(row.attempt > 0, row.attempt < attempt, is_old)


def _identities(rows: OrderTable | _AnswerRows) -> Floats:
    """Returns a hash of each row's record, product and values."""
    whose = scramble(rows.record.astype(np.int64) << 20 | rows.product, 0).view(np.int64)
    return scramble(whose ^ np.abs(rows.values_hash), 0)
