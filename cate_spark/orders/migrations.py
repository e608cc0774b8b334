"""Turns the ledger's files of formats 1 and 2 into the tables of today.

Their state has a row for each record, with its orders as a list, and without their ids. Their carried records have
all cells as one map from a column's name to text.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.features.ids import id_keys
from cate_spark.orders.open_records import open_rows
from cate_spark.orders.order_ids import from_hex, ids_to_arrow, new_order_ids
from cate_spark.orders.state import STATE_SCHEMA

_ORDER_LISTS, _CELL_MAPS = "book", "carried"
_MAP_ENTRIES = pa.list_(pa.struct([pa.field("key", pa.string(), nullable=False), ("value", pa.string())]))


def is_outdated(schema: pa.Schema) -> bool:
    return _ORDER_LISTS in schema.names or _CELL_MAPS in schema.names


def migrate_rows(batch: pa.RecordBatch) -> pa.Table:
    """Returns the rows of an outdated file of the state, or of the carried records, in today's layout."""
    return _state(batch) if _ORDER_LISTS in batch.schema.names else _open_records(batch)


def _state(batch: pa.RecordBatch) -> pa.Table:
    orders, record = batch[_ORDER_LISTS].flatten(), pc.list_parent_indices(batch[_ORDER_LISTS])
    stored = {field.name: orders.field(field.name) for field in orders.type}
    serials, days = stored["serial"].to_numpy(), stored["opened"].view(pa.int32()).to_numpy()
    ids = new_order_ids(batch["key"].take(record), stored["product"].dictionary_encode(), serials, days)
    # An order whose key or product had been renamed kept its id in `fixed_id`.
    fixed_ids = from_hex(stored.get("fixed_id", pa.nulls(len(orders))))
    # Format 1 kept 7.0 in text apart from 7, and lacked some numbers, which were zero.
    stored |= {
        "key": id_keys(batch["key"]).take(record),
        "order_id": pc.coalesce(fixed_ids, ids_to_arrow(ids)),
    }
    columns = [stored.get(field.name, pa.nulls(len(orders), field.type)) for field in STATE_SCHEMA]
    columns = [column.fill_null(0) if pa.types.is_integer(column.type) else column for column in columns]
    return pa.Table.from_arrays(columns, schema=STATE_SCHEMA)


def _open_records(batch: pa.RecordBatch) -> pa.Table:
    entries = batch[_CELL_MAPS].cast(_MAP_ENTRIES)
    record, (names, texts) = pc.list_parent_indices(entries).to_numpy(), entries.flatten().flatten()
    names = names.dictionary_encode()
    places = np.full((len(names.dictionary), len(batch)), -1, np.int32)
    places[names.indices.to_numpy(), record] = np.arange(len(record))
    columns = (texts.take(pa.array(own, mask=own < 0)) for own in places)
    cells = dict(zip(names.dictionary.to_pylist(), columns, strict=True))
    return open_rows(batch["key"], batch["carried_id"], batch["arrived"], cells)
