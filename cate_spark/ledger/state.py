"""The Parquet tables of the ledger (the record of data ordered from vendors), and conversion to and from rows.

A record is an applicant, and its key is its id as text. Its input values are its cells.

    state      A row for each order. All rows of one record are in one row group, oldest first.
    closed     The result of each record that became final while its data came in vendors' files, in case it returns.
    deferred   The records whose orders wait under the nightly cap on spend.
    open       The undecided records, with their cells, which are carried to the next night.

A night stores the `state` and `closed` rows of the records that it changed in files of their own. Its run folder has a
copy of those files, which is how a lost ledger is rebuilt.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Ints
from cate_spark.data.cell_tables import with_cells
from cate_spark.data.encoder import Cells
from cate_spark.ledger.order_ids import ORDER_ID_TYPE, ids_to_arrow, ids_to_numpy
from cate_spark.ledger.orders import NONE, OrderTable

STATE, CLOSED, DEFERRED, OPEN = "state", "closed", "deferred", "open"
CHANGED = "changed_"  # before the name of a table, for its rows of the records that a night changed
REMOVED = "removed"  # in a run's folder: the keys of the records that have left the state
# The tables of which a run's folder has a copy, for `rebuild`. Only the latest run keeps its copy of OPEN.
COPIED = (CHANGED + STATE, CHANGED + CLOSED, DEFERRED, OPEN)
ERASED_KEY = "\x1ferased "  # starts the key under which an erased record's orders stay

# Stored from night to night: a change to any schema or prefix here is a new ledger format.
# The cells follow, each in its own type. A null cell is unknown, unless its column of EMPTY_FLAGS is true.
OPEN_SCHEMA = pa.schema([("key", pa.string()), ("id", pa.string()), ("arrived", pa.date32())])
EMPTY_FLAGS = "empty:"
# `inputs` names the free and rule columns, in JSON. The columns of `predictions` follow, after the prefix RESULT.
CLOSED_SCHEMA = pa.schema([("key", pa.string()), ("inputs", pa.string()), ("inputs_hash", pa.int64())])
RESULT = "result:"
DEFERRED_SCHEMA = pa.schema([("key", pa.string()), ("since", pa.date32())])

_DATE, _COUNT, _MICROS = pa.date32(), pa.int32(), pa.int64()
_NUMBERS = {
    "serial": _COUNT,
    "opened": _DATE,
    "attempt": _COUNT,
    "issued": _DATE,
    "state": pa.int8(),
    "as_of": _DATE,
    "period": _DATE,
    "round": pa.int8(),
    "price": _MICROS,
    "fee_price": _MICROS,
    "fee_booked": _MICROS,
    "explored": pa.int8(),
    "explore_share": _COUNT,
    "no_hit_discount": _MICROS,
    "values_hash": pa.int64(),
    "corrected": pa.int32(),
    "last_seen": pa.int32(),
    "lapsed": pa.int8(),
    "prior_hash": pa.int64(),
}
# OrderTable says what each column means.
STATE_SCHEMA = pa.schema(
    [
        pa.field("key", pa.string(), nullable=False),
        pa.field("order_id", ORDER_ID_TYPE, nullable=False),
        pa.field("product", pa.string(), nullable=False),
        pa.field("fee", pa.string()),
        *(pa.field(name, kind, nullable=False) for name, kind in _NUMBERS.items()),
    ]
)
NAME_COLUMNS = ("product", "fee")  # which are quicker to read and write as dictionaries


@dataclass(frozen=True)
class OrderNames:
    """The names of the products and fees that an OrderTable refers to by number."""

    products: tuple[str, ...] = ()
    fees: tuple[str, ...] = ()

    def of_products(self, numbers: Ints) -> pa.DictionaryArray:
        """Returns the name of the product that each number stands for."""
        return _names_at(numbers, self.products)


def state_rows(orders: OrderTable, names: OrderNames, keys: pa.Array) -> pa.Table:
    """Returns the orders as rows of the state. `keys` has the key of each record."""
    columns = {
        "key": keys.take(orders.record),
        "order_id": ids_to_arrow(orders.order_id),
        "product": names.of_products(orders.product),
        "fee": _names_at(orders.fee, names.fees),
    }
    for name, kind in _NUMBERS.items():
        columns[name] = pa.array(getattr(orders, name).astype(f"int{kind.bit_width}", copy=False)).view(kind)
    schema = pa.schema(field.with_type(columns[field.name].type) for field in STATE_SCHEMA)
    return pa.Table.from_pydict(columns, schema)


def open_rows(keys: pa.Array, ids: pa.Array, arrived: pa.Array, cells: Cells, is_empty: Cells) -> pa.Table:
    """Returns rows of the open table. Only text ids are stored, since any other can be restored from its key."""
    ids = ids if ids.type == pa.string() else pa.nulls(len(ids), pa.string())
    rows = with_cells(pa.Table.from_arrays([keys, ids, arrived], schema=OPEN_SCHEMA), cells)
    return with_cells(rows, is_empty, EMPTY_FLAGS)


def as_dates(days: Ints) -> pa.Array:
    """Returns days since 1970 as dates."""
    return pa.array(days, pa.int32()).view(pa.date32())


def record_runs(rows: pa.Table) -> tuple[pa.Array, Ints]:
    """Returns the key and the length of each run of consecutive rows that share a key."""
    keys = rows["key"].combine_chunks()
    is_first = np.ones(len(keys), bool)
    is_first[1:] = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)
    starts = np.flatnonzero(is_first)
    return keys.take(starts), np.diff(starts, append=len(keys))


def read_orders(
    rows: pa.Table,
    record: Ints,
    known: OrderNames,
    renamed_products: Mapping[str, str],
    renamed_fees: Mapping[str, str],
) -> tuple[OrderTable, OrderNames]:
    """Returns the `state` rows as an OrderTable, and the `known` product and fee names followed by any new ones.

    `record` is each row's record number. The rows keep their sequence; `in_order_of_issue` sorts them.
    """
    product, products = numbered(rows["product"], known.products, renamed_products)
    fee, fees = numbered(rows["fee"], known.fees, renamed_fees)
    numbers = {
        name: rows[name].combine_chunks().view(f"int{kind.bit_width}").to_numpy()
        for name, kind in _NUMBERS.items()
    }
    order_id = ids_to_numpy(rows["order_id"].combine_chunks())
    orders = OrderTable(record=record, product=product, fee=fee, order_id=order_id, **numbers)
    return orders, OrderNames(products, fees)


def in_order_of_issue(orders: OrderTable) -> Ints:
    """Returns the indices that sort the orders by record, and each record's orders from oldest to newest."""
    order = np.argsort(orders.record, kind="stable")
    # Ledger format 1 treated the ids '7.0' and '7' as different, so two of its records can turn out to be one.
    if ((np.diff(orders.issued.take(order)) < 0) & (np.diff(orders.record.take(order)) == 0)).any():
        return np.lexsort((orders.issued, orders.record))
    return order


def numbered(
    column: pa.ChunkedArray, known: Sequence[str], renamed: Mapping[str, str]
) -> tuple[Ints, tuple[str, ...]]:
    """Returns each row's index (NONE for a null) into a tuple of names, and that tuple: `known`, then new names."""
    numbers, chunks = {name: number for number, name in enumerate(known)}, [np.zeros(0, np.int32)]
    for chunk in column.dictionary_encode().chunks:
        names = (renamed.get(name, name) for name in chunk.dictionary.to_pylist())
        own = [numbers.setdefault(name, len(numbers)) for name in names]
        chunks.append(np.array([*own, NONE], np.int32).take(chunk.indices.fill_null(NONE).to_numpy()))
    return np.concatenate(chunks), tuple(numbers)


def _names_at(numbers: Ints, names: Sequence[str]) -> pa.DictionaryArray:
    is_none = numbers == NONE
    indices = pa.array(numbers.astype(np.int32, copy=False), mask=is_none if is_none.any() else None)
    return pa.DictionaryArray.from_arrays(indices, pa.array(names, pa.string()), safe=False)
