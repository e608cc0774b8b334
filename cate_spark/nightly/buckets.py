"""Buckets of records: how many a nightly run has, and the join of one bucket's rows into facts about its records.

A bucket is a range of the hash of a record's key, which is its id as text. Its rows arrive as blobs, which pack many
rows in one value. They come from the incoming table (tonight's input), the ledger of earlier orders for data, vendors'
answers to those orders, and the carried records: those that an earlier night kept because they were undecided.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise
from math import ceil

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from cate_spark.arrays import Flags, Ints
from cate_spark.data.cell_tables import cells_of, flat, is_not_null, stack
from cate_spark.data.encoder import EMPTY_ID, REPEATED_ID, Cells
from cate_spark.data.ids import ids_from_keys, key_hashes
from cate_spark.ledger.answers import ANSWER_SCHEMA, ANSWERS, ORDER_ID
from cate_spark.ledger.order_ids import find_ids, ids_to_arrow
from cate_spark.ledger.orders import NONE, OrderTable, take_or_zero
from cate_spark.ledger.products import ProductChanges
from cate_spark.ledger.runner import CONDITIONS
from cate_spark.ledger.state import (
    CLOSED,
    CLOSED_SCHEMA,
    DEFERRED,
    DEFERRED_SCHEMA,
    EMPTY_FLAGS,
    ERASED_KEY,
    NAME_COLUMNS,
    OPEN,
    OPEN_SCHEMA,
    STATE,
    STATE_SCHEMA,
    OrderNames,
    in_order_of_issue,
    read_orders,
    record_runs,
)
from cate_spark.nightly.incoming import INCOMING, IncomingLayout
from cate_spark.nightly.recall import RECALLED, latest_rows
from cate_spark.storage.blobs import Blob, join_narrow, unpack, widen

BUCKET_BYTES = 256 << 20  # of a worker's memory, for one bucket's rows and its finished files
_MOST_SPLITS = 12  # the most parts into which a full bucket is cut to keep idle cores busy
_EMPTY_TABLES = {
    OPEN: OPEN_SCHEMA.empty_table(),
    STATE: STATE_SCHEMA.empty_table(),
    CLOSED: CLOSED_SCHEMA.empty_table(),
    DEFERRED: DEFERRED_SCHEMA.empty_table(),
    RECALLED: OPEN_SCHEMA.empty_table(),
    ANSWERS: ANSWER_SCHEMA.empty_table(),
    CONDITIONS: pa.table({"key": pa.nulls(0, pa.string())}),
}


def choose_buckets(load: float, current: int, least: int, cores: int) -> int:
    """Returns the number of buckets for a night whose rows need `load` bytes. The ledger now has `current` buckets.

    `current` is kept if it is near enough to the ideal number, since a change means decoding the whole ledger.
    """
    needed = max(ceil(load / BUCKET_BYTES), least)
    if needed == 1:
        return 1
    wanted = max(needed, min(cores, ceil(_MOST_SPLITS * load / BUCKET_BYTES)))
    if wanted > cores:  # so that the last wave of tasks leaves no core idle
        wanted = ceil(wanted / cores) * cores
    return current if max(0.8 * wanted, least) <= current <= 2 * wanted else wanted


@dataclass(frozen=True, eq=False)
class Facts:
    """All that is known tonight of a batch of records. A record may be incoming, carried, or only have orders."""

    ids: pa.Array
    keys: pa.Array  # null if the id is empty or repeated
    hashes: Ints  # of the keys, for the records that are incoming or carried
    incoming: Cells  # null for the others
    source_files: pa.Array  # the file of each incoming record, and null for the others
    problems: pa.Array  # why an incoming row is rejected, or null
    carried: Cells  # the carried records' cells, without columns that are null throughout
    carried_empty: Cells  # by column: true where a carried record's null cell is empty, and not unknown
    arrived: pa.Array  # the day on which each carried record first came, and null for the others
    is_recalled: (
        Flags  # whether its carried cells come from an earlier run's `records/`, and not from the ledger
    )
    closed: pa.Table  # each record's row of the `closed` table, which is null if it has none
    deferred_since: pa.Array  # the day since which each record has waited under the cap on spend, or null
    orders: OrderTable
    order_names: OrderNames
    answers: pa.Table  # of ANSWER_SCHEMA, by record and then in the order of their files
    answer_records: Ints  # the record that each answer is for, or NONE
    answer_orders: Ints  # the order whose id each answer gives, or NONE
    spark_conditions: dict[str, Flags]  # the results of the rules' conditions that only Spark can evaluate

    def __len__(self) -> int:
        return len(self.keys)

    @cached_property
    def is_incoming(self) -> Flags:
        return is_not_null(self.source_files)

    @cached_property
    def was_carried(self) -> Flags:
        return is_not_null(self.arrived)

    @cached_property
    def is_present(self) -> Flags:
        return self.is_incoming | self.was_carried


class Bucket:
    """One bucket's tables, joined by key. The incoming rows are its first records, and any other records follow."""

    def __init__(
        self, blobs: list[Blob], layout: IncomingLayout, names: OrderNames, changes: ProductChanges
    ) -> None:
        self._layout, self._schema = layout, layout.schema
        self._incoming = join_narrow(unpack(blob for blob in blobs if blob.label == INCOMING), self._schema)
        tables = _other_tables(blobs)
        state, self._carried, self._conditions = tables[STATE], tables[OPEN], tables[CONDITIONS]
        self._closed, self._deferred, self._first_recalled = (
            tables[CLOSED],
            tables[DEFERRED],
            len(self._carried),
        )
        if len(tables[RECALLED]):
            self._carried = stack([self._carried, latest_rows(tables[RECALLED])])

        # Every key of any table becomes a numbered record.
        ids, (state_keys, orders_per_key) = self._incoming_ids(), record_runs(state)
        self._ids = flat(ids["id"])
        others = (flat(table["key"]) for table in (self._carried, self._closed, self._deferred))
        index = _KeyIndex(layout.keys(self._ids), ids, [*others, state_keys])
        self._keys, self._id_problems = index.keys, index.problems
        *other_records, state_records = index.known_records

        # The tables stay in the order in which they came, each with an index from the records to its rows.
        rows = (_rows_by_record(records, len(self._keys)) for records in other_records)
        self._carried_row, self._closed_row, self._deferred_row = rows
        self._condition_row = _rows_by_record(index.find(flat(self._conditions["key"])), len(self._keys))
        self._index_orders(state, np.repeat(state_records, orders_per_key), names, changes)
        self._index_answers(tables[ANSWERS], state["order_id"], index)

    def batches(self, most_records: int) -> Iterator[Facts]:
        """Yields the facts of all its records, in at least one batch. No batch mixes incoming records with others."""
        start = 0
        for table in self._incoming:
            for first, stop in _spans(0, len(table), most_records):
                yield self._facts_of_records(start + first, start + stop, table[first:stop])
            start += len(table)
        for first, stop in _spans(start, len(self._keys), most_records) if len(self._keys) else [(0, 0)]:
            yield self._facts_of_records(first, stop, None)

    def _incoming_ids(self) -> pa.Table:
        """Returns the `id`, `hash` and `problem` of every incoming row."""
        schema = pa.schema(map(self._schema.field, ["id", "hash", "problem"]))
        tables = (widen(table.select(schema.names), schema) for table in self._incoming)
        return pa.concat_tables([schema.empty_table(), *tables])

    def _index_orders(
        self, state: pa.Table, record: Ints, names: OrderNames, changes: ProductChanges
    ) -> None:
        self._orders, self._names = read_orders(state, record, names, changes.renamed, changes.renamed_fees)
        self._order_rows = in_order_of_issue(self._orders)
        self._order_records = record.take(self._order_rows)

    def _index_answers(self, answers: pa.Table, order_ids: pa.ChunkedArray, index: _KeyIndex) -> None:
        """Finds each answer's record by the order id that it gives, or else by its key."""
        order, by_key = find_ids(flat(answers[ORDER_ID]), order_ids), index.find(flat(answers["key"]))
        record = np.where(order == NONE, by_key, take_or_zero(self._orders.record, order))
        self._answer_rows = np.lexsort((answers["position"].to_numpy(), answers["file"].to_numpy(), record))
        self._answers, self._answer_records = answers.combine_chunks(), record.take(self._answer_rows)

    def _facts_of_records(self, start: int, stop: int, incoming: pa.Table | None) -> Facts:
        keys, size, schema = self._keys[start:stop], stop - start, self._schema
        carried = _taken(self._carried, self._carried_row[start:stop], OPEN_SCHEMA.names)
        if incoming is not None:
            rows = widen(incoming, schema)
            ids, hashes = self._ids[start:stop], rows["hash"].to_numpy()
            problems = pc.coalesce(flat(rows["problem"]), self._id_problems[start:stop])
        else:
            rows = pa.Table.from_arrays([pa.nulls(size, kind) for kind in schema.types], schema=schema)
            is_erased = pc.starts_with(keys, ERASED_KEY)
            ids = ids_from_keys(
                pc.if_else(is_erased, None, keys) if is_erased.true_count else keys, self._ids.type
            )
            problems = flat(rows["problem"])
            ids = pc.coalesce(flat(carried["id"]), ids) if ids.type == pa.string() else ids
            hashes = np.zeros(size, np.int64)
            was_carried = np.flatnonzero(self._carried_row[start:stop] != NONE)
            hashes[was_carried] = key_hashes(keys.take(was_carried))
        source_files = pa.DictionaryArray.from_arrays(flat(rows["file"]), self._layout.file_names, safe=False)

        span = slice(*np.searchsorted(self._order_records, [start, stop]))
        orders = self._orders.take(self._order_rows[span])
        orders = replace(orders, record=orders.record - start).without_retried_attempts()
        # The answers that match no record go with the first batch, to be counted.
        span = slice(*np.searchsorted(self._answer_records, [start or NONE, stop]))
        answers = self._answers.take(self._answer_rows[span])
        conditions = _taken(self._conditions, self._condition_row[start:stop], self._conditions.column_names)
        aliases = conditions.column_names[1:]
        return Facts(
            ids=ids,
            keys=keys,
            hashes=hashes,
            incoming=cells_of(rows),
            source_files=source_files,
            problems=problems,
            carried={name: cells for name, cells in cells_of(carried).items() if cells.null_count < size},
            carried_empty=cells_of(carried, EMPTY_FLAGS),
            arrived=flat(carried["arrived"]),
            is_recalled=self._carried_row[start:stop] >= self._first_recalled,
            closed=_taken(self._closed, self._closed_row[start:stop], CLOSED_SCHEMA.names),
            deferred_since=flat(_taken(self._deferred, self._deferred_row[start:stop], ["since"])["since"]),
            orders=orders,
            order_names=self._names,
            answers=answers,
            answer_records=self._answer_records[span] - start,
            answer_orders=find_ids(flat(answers[ORDER_ID]), ids_to_arrow(orders.order_id)),
            spark_conditions={name: conditions[name].fill_null(False).to_numpy() for name in aliases},
        )


class _KeyIndex:
    """The numbering of a bucket's records: each incoming row, then each `known` key that no valid row has."""

    def __init__(self, incoming: pa.Array, rows: pa.Table, known: list[pa.Array]) -> None:
        """`rows` has the `hash` and the `problem` of each of the `incoming` keys."""
        is_surplus = pc.equal(rows["problem"], REPEATED_ID).fill_null(False).to_numpy()
        is_empty = incoming.is_null().to_numpy(zero_copy_only=False)
        is_valid = ~is_empty & ~is_surplus & ~_is_repeated(incoming, rows["hash"].to_numpy())
        which_problem = pa.array(is_empty.view(np.int8), mask=is_valid)
        self.problems = pa.array([REPEATED_ID, EMPTY_ID]).take(which_problem)
        incoming = incoming if is_valid.all() else pc.if_else(is_valid, incoming, None)

        found = pa.concat_arrays(known).dictionary_encode()
        record = np.full(len(found.dictionary) + 1, NONE)  # by known key, plus a spare slot
        if len(found):
            known_key = pc.index_in(incoming, found.dictionary).fill_null(NONE).to_numpy()
            record[known_key] = np.arange(len(incoming))
        others = np.flatnonzero(record[:-1] == NONE)
        record[others] = len(incoming) + np.arange(len(others))
        self.keys = pa.concat_arrays([incoming, found.dictionary.take(others)])
        ends = np.cumsum(list(map(len, known[:-1])))
        self.known_records = np.split(record.take(found.indices.to_numpy()), ends)  # for each array of keys

    def find(self, keys: pa.Array) -> Ints:
        """Returns the record of each key, or NONE."""
        if keys.null_count == len(keys):
            return np.full(len(keys), NONE)
        return pc.index_in(keys, self.keys, skip_nulls=True).fill_null(NONE).to_numpy()


def _is_repeated(keys: pa.Array, hashes: Ints) -> Flags:
    """Returns whether each key occurs more than once. On most nights the hashes show at once that none does."""
    ordered, is_repeated = np.sort(hashes), np.zeros(len(keys), bool)
    if len(shared := ordered[1:][ordered[1:] == ordered[:-1]]):
        suspects = np.flatnonzero(np.isin(hashes, shared))
        codes = keys.take(suspects).dictionary_encode(null_encoding="encode").indices.to_numpy()
        is_repeated[suspects] = np.bincount(codes)[codes] > 1
    return is_repeated


def _other_tables(blobs: list[Blob]) -> dict[str, pa.Table]:
    """Returns the rows of all but the incoming table, by label. It empties the list, which frees the files' bytes."""
    tables, by_label = defaultdict(list), defaultdict(list)
    for blob in (blob for blob in blobs if blob.label in _EMPTY_TABLES):
        if blob.schema:
            by_label[blob.label].append(blob)
        elif len(blob.data):
            names = NAME_COLUMNS if blob.label == STATE else None
            file = pq.ParquetFile(pa.BufferReader(blob.data), read_dictionary=names)
            tables[blob.label].append(file.read(use_threads=False))
    blobs.clear()
    tables.update({label: unpack(own) for label, own in by_label.items()})
    return {label: stack(tables.pop(label, [empty])) for label, empty in _EMPTY_TABLES.items()}


def _rows_by_record(records: Ints, size: int) -> Ints:
    """Returns the inverse of the row-to-record map `records`: the row of each of `size` records, or NONE."""
    rows = np.full(size + 1, NONE)  # the spare last slot takes the rows whose record is NONE
    rows[records] = np.arange(len(records))
    return rows[:-1]


def _taken(table: pa.Table, rows: Ints, at_least: list[str]) -> pa.Table:
    """Returns these rows, with nulls for NONE. If all are NONE, it has only the columns `at_least`."""
    if (rows == NONE).all():
        return pa.table({name: pa.nulls(len(rows), table[name].type) for name in at_least})
    return table.take(pa.array(rows, mask=rows == NONE))


def _spans(start: int, stop: int, most: int) -> Iterator[tuple[int, int]]:
    """Yields the start and the stop of about equal batches."""
    return pairwise(np.linspace(start, stop, ceil((stop - start) / most) + 1).round().astype(int).tolist())
