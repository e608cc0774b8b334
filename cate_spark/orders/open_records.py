"""The carried records as they are stored: a Parquet table with each record's key, id, day of arrival and cells."""

from __future__ import annotations

import pyarrow as pa

from cate_spark.features.cell_tables import with_cells
from cate_spark.features.encoder import Cells

OPEN = "open"  # the name of this table among a night's files

# Stored from night to night: a change here is a new ledger format. The cells follow, each in its own type.
OPEN_SCHEMA = pa.schema([("key", pa.string()), ("id", pa.string()), ("arrived", pa.date32())])


def open_rows(keys: pa.Array, ids: pa.Array, arrived: pa.Array, cells: Cells) -> pa.Table:
    """Returns the rows for these records. An id is kept only if it is text, since its key gives back any other."""
    ids = ids if ids.type == pa.string() else pa.nulls(len(ids), pa.string())
    return with_cells(pa.Table.from_arrays([keys, ids, arrived], schema=OPEN_SCHEMA), cells)
