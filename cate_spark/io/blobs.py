"""Blobs: many rows as one value, which is how a night's rows travel between workers.

Spark pays for every field of every row that it handles, and that costs more than scoring them. A blob is one row
to Spark, however many it holds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.io.narrowing import join_narrow, narrow, take

_CHUNK_BYTES = 20 << 20  # a worker cuts so much at once into blobs, so that they do not get too small
_NARROWED_BYTES = 6 << 20  # and narrows so much at once

_BUCKET = "bucket of the row"


class Blob(NamedTuple):
    bucket: int
    label: str  # says which table the rows are of
    data: bytes | pa.Buffer
    schema: bytes = b""  # of the Arrow batch in `data`. It is empty if `data` is a whole file


Blobs = Iterator[Blob]


def scatter(label: str, tables: Iterable[tuple[pa.Table, Ints]]) -> Blobs:
    """Yields the rows as blobs. Each table comes with the bucket of each of its rows.

    The rows that one table has for one bucket stay together, and in their order.
    """
    for _, alike in groupby(map(_with_buckets, tables), lambda table: table.schema):
        for chunk in _chunks(alike, _CHUNK_BYTES):
            yield from _cut(label, pa.concat_tables(chunk))


def scatter_narrow(label: str, tables: Iterable[tuple[pa.Table, Ints]], schema: pa.Schema) -> Blobs:
    """Like `scatter` for tables of one schema, but in fewer bytes and in any order. `narrowing` restores the rows."""
    schema, wide = (
        schema.append(pa.field(_BUCKET, pa.int32())),
        _chunks(map(_with_buckets, tables), _NARROWED_BYTES),
    )
    for chunk in _chunks((table for each in wide for table in narrow(pa.concat_tables(each))), _CHUNK_BYTES):
        joined = join_narrow(chunk, schema)
        chunk.clear()
        while joined:
            yield from _cut(label, joined.pop())
        pa.default_memory_pool().release_unused()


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


def _with_buckets(rows: tuple[pa.Table, Ints]) -> pa.Table:
    return rows[0].append_column(_BUCKET, pa.array(rows[1].astype(np.int32)))


def _chunks(tables: Iterable[pa.Table], most_bytes: int) -> Iterator[list[pa.Table]]:
    """Yields the tables in lists of about this size. Each list is emptied when the next is asked for."""
    chunk, size = [], 0
    for table in tables:
        chunk.append(table)
        if (size := size + table.get_total_buffer_size()) >= most_bytes:
            yield chunk
            chunk.clear()
            size = 0
    if chunk:
        yield chunk


def _cut(label: str, table: pa.Table) -> Blobs:
    if not len(table):
        return
    buckets = table[_BUCKET].to_numpy()
    sizes, order = (
        np.bincount(buckets),
        np.argsort(buckets.astype(np.min_scalar_type(buckets.max())), kind="stable"),
    )
    table = table.drop_columns(_BUCKET)
    batch = pa.RecordBatch.from_arrays([take(column, order) for column in table.columns], schema=table.schema)
    schema = batch.schema.serialize().to_pybytes()
    for bucket, (end, size) in enumerate(zip(np.cumsum(sizes).tolist(), sizes.tolist(), strict=True)):
        if size:
            yield Blob(bucket, label, batch.slice(end - size, size).serialize(), schema)
