"""Blobs: many rows as one value, which is how a night's rows travel between workers.

Spark pays for every field of every row that it handles, and that costs more than scoring them. A blob is one row
to Spark, however many it holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.io.narrowing import concat_narrow, take_narrow, validity

# A worker holds so much before it cuts it into blobs, so that they do not get too small.
_CHUNK_BYTES = 64 << 20
_SPARSE_SHARE = 0.2  # of nulls in a column


class Blob(NamedTuple):
    bucket: int
    label: str  # says which table the rows are of
    data: bytes | pa.Buffer
    schema: bytes = b""  # of the Arrow batch in `data`. It is empty if `data` is a whole file


Blobs = Iterator[Blob]


def scatter(label: str, tables: Iterable[tuple[pa.Table, Ints]], narrow: bool = False) -> Blobs:
    """Yields the rows as blobs. Each table comes with the bucket of each of its rows, whose order is kept.

    With `narrow` they travel in fewer bytes, in any order, and `unpack_narrow` reads them.
    """
    waiting: list[pa.Table] = []
    buckets: list[Ints] = []
    size = 0
    for table, bucket in tables:
        if waiting and (size > _CHUNK_BYTES or table.schema != waiting[0].schema):
            yield from _cut(label, waiting, np.concatenate(buckets), narrow)
            buckets, size = [], 0
        waiting.append(table)
        buckets.append(bucket)
        size += table.get_total_buffer_size()
    if waiting:
        del table
        yield from _cut(label, waiting, np.concatenate(buckets), narrow)


def to_blob(bucket: int, label: str, table: pa.Table) -> Blobs:
    """Yields the table as one blob, unless it has no rows."""
    return scatter(label, [(table, np.full(len(table), bucket))])


def unpack(blobs: Iterable[Blob]) -> list[pa.Table]:
    """Returns the blobs' rows, as one table for each schema among them."""
    by_schema = defaultdict(list)
    for blob in blobs:
        by_schema[blob.schema].append(blob.data)
    tables = []
    for serialised, contents in by_schema.items():
        schema = pa.ipc.read_schema(pa.py_buffer(serialised))
        tables.append(pa.Table.from_batches([pa.ipc.read_record_batch(data, schema) for data in contents]))
    return tables


def unpack_narrow(blobs: Iterable[Blob], schema: pa.Schema) -> list[pa.Table]:
    """Returns the rows of narrow blobs as one or two tables, of which `narrowing.widen` can restore any slice."""
    tables = unpack(blobs)
    groups = (
        [table for table in tables if bool(table.schema.metadata) == is_bare] for is_bare in (True, False)
    )
    return [concat_narrow(group, schema) for group in groups if group]


def to_stream(rows: pa.RecordBatch | pa.Table, compression: str | None = None) -> pa.Buffer:
    """Returns the rows as an Arrow stream, which has their schema in it."""
    sink, options = (
        pa.BufferOutputStream(),
        pa.ipc.IpcWriteOptions(compression=compression, use_threads=False),
    )
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write(rows)
    return sink.getvalue()


def from_stream(data: bytes | pa.Buffer) -> pa.Table:
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _cut(label: str, tables: list[pa.Table], buckets: Ints, narrow: bool) -> Blobs:
    """Empties `tables` column by column, so that their rows are never held twice."""
    schema, columns = tables[0].schema, pa.concat_tables(tables).columns
    tables.clear()
    order = np.argsort(buckets.astype(np.min_scalar_type(buckets.max(initial=0))), kind="stable")
    groups = {False: order}
    if narrow:
        # Records that hold nothing travel apart, so that their priced columns take no room at all.
        is_bare = _lack_sparse_columns(columns, len(order)).take(order)
        groups = {bare: rows for bare in (True, False) if len(rows := order[is_bare == bare])}
    taken: dict[bool, list[tuple[pa.Field, pa.Array]]] = {bare: [] for bare in groups}
    for field in schema:
        column = columns.pop(0).combine_chunks()
        for bare, rows in groups.items():
            taken[bare].append(take_narrow(field, column, rows) if narrow else (field, column.take(rows)))
    for bare, rows in groups.items():
        fields, arrays = zip(*taken.pop(bare), strict=True)
        batch = pa.RecordBatch.from_arrays(
            list(arrays), schema=pa.schema(fields, {"bare": ""} if bare else None)
        )
        serialised, sizes = batch.schema.serialize().to_pybytes(), np.bincount(buckets.take(rows))
        for bucket, end in enumerate(np.cumsum(sizes).tolist()):
            if sizes[bucket]:
                yield Blob(
                    bucket, label, batch.slice(end - sizes[bucket], sizes[bucket]).serialize(), serialised
                )


def _lack_sparse_columns(columns: list[pa.ChunkedArray], size: int) -> Flags:
    """Returns whether each row is null in all the columns that have many nulls."""
    has_any = np.zeros(size, bool)
    for column in columns:
        if _SPARSE_SHARE * size < column.null_count < size:
            has_any |= np.concatenate([validity(chunk) for chunk in column.chunks])
    return ~has_any
