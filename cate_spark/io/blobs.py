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

from cate_spark.arrays import Ints

# A worker holds so much before it cuts it into blobs, so that they do not get too small.
_CHUNK_BYTES = 64 << 20
_TRIED_CELLS = 256


class Blob(NamedTuple):
    bucket: int
    label: str  # says which table the rows are of
    data: bytes | pa.Buffer
    schema: bytes = b""  # of the Arrow batch in `data`. It is empty if `data` is a whole file


Blobs = Iterator[Blob]


def scatter(label: str, tables: Iterable[tuple[pa.Table, Ints]], narrow: bool = False) -> Blobs:
    """Yields the rows as blobs. Each table comes with the bucket of each of its rows, whose order is kept.

    With `narrow`, 64-bit numbers travel in fewer bits where that is exact. `unpack_narrow` reads such blobs.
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


def unpack_narrow(blobs: Iterable[Blob], schema: pa.Schema) -> pa.Table:
    """Returns the rows of blobs that were made with `narrow`, as one table that must still be cast to `schema`."""
    tables = unpack(blobs) or [schema.empty_table()]
    kinds = zip(schema, zip(*(table.schema.types for table in tables), strict=True), strict=True)
    common = pa.schema(field.with_type(own[0]) if len(set(own)) == 1 else field for field, own in kinds)
    return pa.concat_tables(table.cast(common) for table in tables)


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
    fields, columns = list(tables[0].schema), pa.concat_tables(tables).columns
    tables.clear()
    sizes = np.bincount(buckets)
    order = np.argsort(buckets.astype(np.min_scalar_type(len(sizes))), kind="stable")
    for index, field in enumerate(fields):
        columns[index] = _reordered(columns[index].combine_chunks(), order, narrow)
        fields[index] = field.with_type(columns[index].type)
    batch = pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))
    schema, ends = batch.schema.serialize().to_pybytes(), np.cumsum(sizes)
    for bucket in np.flatnonzero(sizes).tolist():
        yield Blob(
            bucket, label, batch.slice(ends[bucket] - sizes[bucket], sizes[bucket]).serialize(), schema
        )


def _reordered(column: pa.Array, order: Ints, narrow: bool) -> pa.Array:
    """Numbers are moved by NumPy, which is several times as fast as Arrow where some are null."""
    if column.null_count == len(column):
        return column
    if not (pa.types.is_signed_integer(column.type) or column.type == pa.float64()):
        return column.take(order)
    values = np.frombuffer(column.buffers()[1], column.type.to_pandas_dtype(), column.offset + len(column))[
        column.offset :
    ]
    values = (_narrowed(values) if narrow and values.itemsize == 8 else values).take(order)
    validity = None
    if column.null_count:
        is_valid = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
        validity = pa.py_buffer(np.packbits(is_valid[column.offset :].take(order), bitorder="little"))
    return pa.Array.from_buffers(
        pa.from_numpy_dtype(values.dtype), len(values), [validity, pa.py_buffer(values)]
    )


def _narrowed(values: np.ndarray) -> np.ndarray:
    """Returns the numbers in the smallest type that gives every one back to the last bit."""

    def are_kept(some: np.ndarray, narrowed: np.ndarray) -> bool:
        return bool((narrowed.astype(some.dtype).view(np.int64) == some.view(np.int64)).all())

    tried = values[:_TRIED_CELLS]
    with np.errstate(all="ignore"):
        for kind in (np.int8, np.int32, *[np.float32] * (values.dtype == float)):
            if are_kept(tried, tried.astype(kind)) and are_kept(values, narrowed := values.astype(kind)):
                return narrowed
    return values
