"""Blobs, which are many rows serialised as one value. The nightly job sends rows between Spark's workers as blobs.

Spark pays for every field of every row that it handles, and that costs more than scoring them. A blob is one row to
Spark, however many it holds. Its rows all belong to one bucket: a range of the id's hash, which one task handles.

A narrow table has each column in the smallest type that restores it to the last bit. Spark copies, compresses and
checksums every byte several times, so a byte saved is worth a few passes of NumPy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, repeat
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.data.cell_tables import flat

_CHUNK_BYTES = 20 << 20  # how many bytes a worker splits into blobs at once, so that blobs are not tiny
_NARROWED_BYTES = 6 << 20  # how many bytes a worker converts to narrow tables at once
_BUCKET = "bucket of the row"  # the name of a temporary column
_IN_CENTS = {b"in": b"cents"}  # the metadata of a field that holds a hundred times its values
_BARE = {b"rows": b"bare"}  # the metadata of a table whose rows are null in every sparse column
_SPARSE_SHARE = 0.2  # a column with a greater share of nulls is sparse
_TRIED_CELLS = 256  # a smaller type is tried on this many cells before the rest
_WHOLE_TYPES = (np.int8, np.int16, np.int32)


class Blob(NamedTuple):
    """Some rows of one table and one bucket, as bytes."""

    bucket: int
    label: str  # the name of the table that the rows belong to
    data: bytes | pa.Buffer
    schema: bytes = b""  # of the Arrow batch in `data`. It is empty if `data` is a whole file


Blobs = Iterator[Blob]


def scatter(label: str, tables: Iterable[tuple[pa.Table, Ints]]) -> Blobs:
    """Yields the rows as blobs. Each table comes with the bucket of each of its rows.

    The rows that one table has for one bucket stay together, and in their order.
    """
    for _, alike in groupby(map(_with_bucket_column, tables), lambda table: table.schema):
        for chunk in _chunks(alike, _CHUNK_BYTES):
            yield from _cut_by_bucket(label, pa.concat_tables(chunk))


def scatter_narrow(label: str, tables: Iterable[tuple[pa.Table, Ints]], schema: pa.Schema) -> Blobs:
    """Yields tables of one schema as narrow blobs, in any order. `join_narrow` and `widen` restore the rows."""
    schema = schema.append(pa.field(_BUCKET, pa.int32()))
    wide = _chunks(map(_with_bucket_column, tables), _NARROWED_BYTES)
    narrow = (table for each in wide for table in _narrow_tables(pa.concat_tables(each)))
    for chunk in _chunks(narrow, _CHUNK_BYTES):
        joined = join_narrow(chunk, schema)
        chunk.clear()
        while joined:
            yield from _cut_by_bucket(label, joined.pop())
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


def join_narrow(tables: Sequence[pa.Table], schema: pa.Schema) -> list[pa.Table]:
    """Returns narrow tables concatenated into at most two: the `_BARE` ones, and the rest.

    Only a column whose type differs among the tables is widened to its type in `schema`.
    """
    bare = [table for table in tables if table.schema.metadata == _BARE]
    others = [table for table in tables if table.schema.metadata != _BARE]
    return [_concatenated(group, schema) for group in (bare, others) if group]


def widen(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns the narrow table with its columns restored to the types in `schema`, each as one chunk."""
    return pa.Table.from_arrays(list(map(_widened, table.columns, table.schema, schema.types)), schema=schema)


def to_stream(rows: pa.RecordBatch | pa.Table, compression: str | None = None) -> pa.Buffer:
    """Returns the rows as an Arrow stream, which has their schema in it."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)
    with pa.ipc.new_stream(sink, rows.schema, options=options) as writer:
        writer.write(rows)
    return sink.getvalue()


def from_stream(data: bytes | pa.Buffer) -> pa.Table:
    """Returns the rows in an Arrow stream, such as one from `to_stream`."""
    return pa.ipc.open_stream(data, options=pa.ipc.IpcReadOptions(use_threads=False)).read_all()


def _with_bucket_column(rows: tuple[pa.Table, Ints]) -> pa.Table:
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


def _cut_by_bucket(label: str, table: pa.Table) -> Blobs:
    """Yields one blob for each bucket that has rows in the table."""
    if not len(table):
        return
    buckets = table[_BUCKET].to_numpy()
    sizes = np.bincount(buckets)
    order = np.argsort(buckets.astype(np.min_scalar_type(buckets.max())), kind="stable")
    table = table.drop_columns(_BUCKET)
    batch = pa.RecordBatch.from_arrays(
        [_take(column, order) for column in table.columns], schema=table.schema
    )
    schema = batch.schema.serialize().to_pybytes()
    for bucket, (end, size) in enumerate(zip(np.cumsum(sizes).tolist(), sizes.tolist(), strict=True)):
        if size:
            yield Blob(bucket, label, batch.slice(end - size, size).serialize(), schema)


def _take(column: pa.ChunkedArray, rows: Ints) -> pa.Array:
    """Returns these rows of a column. For plain numbers, NumPy does that several times as fast as Arrow."""
    cells = flat(column)
    if not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        return cells.take(rows)
    return _from_values(_values(cells).take(rows), _validity(cells).take(rows) if cells.null_count else None)


def _narrow_tables(table: pa.Table) -> Iterator[pa.Table]:
    """Yields the rows with each column in the smallest type that holds it exactly.

    Rows that are null in every sparse column, such as records with no bought data, come as a separate `_BARE` table,
    in which those columns take no room at all.
    """
    columns, has_any = list(map(flat, table.columns)), np.zeros(len(table), bool)
    for column in columns:
        if _SPARSE_SHARE * len(table) < column.null_count < len(table):
            has_any |= _validity(column)
    for rows, metadata in ((np.flatnonzero(~has_any), _BARE), (np.flatnonzero(has_any), None)):
        if len(rows):
            fields, arrays = zip(*map(_take_narrow, table.schema, columns, repeat(rows)), strict=True)
            yield pa.Table.from_arrays(list(arrays), schema=pa.schema(fields, metadata))


def _take_narrow(field: pa.Field, column: pa.Array, rows: Ints) -> tuple[pa.Field, pa.Array]:
    """Returns the field and the cells of these rows of a column, in their smallest type."""
    is_valid = _validity(column).take(rows) if column.null_count else None
    if is_valid is not None and not is_valid.any():
        return pa.field(field.name, pa.null()), pa.nulls(len(rows))
    is_whole = len(rows) == len(column)
    if not (pa.types.is_signed_integer(column.type) or column.type == pa.float64()):
        return field, column if is_whole else column.take(rows)
    values, in_cents = _narrow_numbers(_values(column) if is_whole else _values(column).take(rows))
    cells = _from_values(values, is_valid)
    return pa.field(field.name, cells.type, metadata=_IN_CENTS if in_cents else None), cells


def _narrow_numbers(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns the numbers in a smaller type, if one holds them exactly, and whether they were multiplied by 100."""
    forms: list[tuple[type, bool]] = [(kind, False) for kind in _WHOLE_TYPES if np.dtype(kind) < values.dtype]
    if values.dtype == float:
        forms += [(np.int32, True), (np.float32, False)]
    with np.errstate(all="ignore"):
        for kind, in_cents in forms:
            for tried in (values[:_TRIED_CELLS], values):
                small: np.ndarray = (np.rint(tried * 100) if in_cents else tried).astype(kind)
                restored = small / 100 if in_cents else small.astype(tried.dtype)
                if restored.tobytes() != tried.tobytes():
                    break
            else:
                return small, in_cents
    return values, False


def _concatenated(tables: Sequence[pa.Table], schema: pa.Schema) -> pa.Table:
    """Returns narrow tables as one. A column whose type differs among them is widened to its type in `schema`."""
    fields, columns = [], []
    for index, wide in enumerate(schema):
        own = [(table.column(index), table.field(index)) for table in tables]
        if all(field.equals(own[0][1], check_metadata=True) for _, field in own):
            field, chunks = own[0][1], [chunk for column, _ in own for chunk in column.chunks]
        else:
            field, chunks = wide, [_widened(column, field, wide.type) for column, field in own]
        fields.append(field)
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields, tables[0].schema.metadata))


def _widened(column: pa.ChunkedArray, field: pa.Field, kind: pa.DataType) -> pa.Array:
    """Returns a narrow column as one array of the type `kind`, divided by 100 if its `field` says it is in cents."""
    if field.type == pa.null():
        return pa.nulls(len(column), kind)
    cells = flat(column)
    if field.metadata != _IN_CENTS:
        return cells if cells.type == kind else cells.cast(kind, safe=False)
    bits = cells.is_valid().buffers()[1] if cells.null_count else None
    return pa.Array.from_buffers(kind, len(cells), [bits, pa.py_buffer(_values(cells) / 100)])


def _from_values(values: np.ndarray, is_valid: Flags | None) -> pa.Array:
    """Returns the numbers as a column, with no copy. They are null where `is_valid` is given and is false."""
    bits = None
    if is_valid is not None and not is_valid.all():
        bits = pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    return pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(values), [bits, pa.py_buffer(values)])


def _validity(column: pa.Array) -> Flags:
    """Returns whether each cell is not null."""
    if column.null_count in (0, len(column)):
        return np.full(len(column), not column.null_count)
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return bits[column.offset : column.offset + len(column)].view(bool)


def _values(column: pa.Array) -> np.ndarray:
    """Returns the numbers in the column's buffer, including whatever stands in the place of a null."""
    kind = column.type.to_pandas_dtype()
    return np.frombuffer(column.buffers()[1], kind, column.offset + len(column))[column.offset :]
