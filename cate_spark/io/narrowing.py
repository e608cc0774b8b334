"""Columns in fewer bytes for their trip through a shuffle, and back again to the last bit.

Spark copies, compresses and checksums every byte several times, so a byte saved is worth a few passes of NumPy.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import repeat

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.features.cell_tables import flat

_IN_CENTS = {b"in": b"cents"}  # the metadata of a field that holds a hundred times its values
_BARE = {b"rows": b"bare"}  # and of a table whose rows lack all of the sparse columns
_SPARSE_SHARE = 0.2  # of nulls in a column
_TRIED_CELLS = 256
_WHOLE_TYPES = (np.int8, np.int16, np.int32)


def narrow(table: pa.Table) -> Iterator[pa.Table]:
    """Yields the rows with each column in the smallest type that holds it exactly.

    Records that hold nothing come as a table of their own, in which the priced columns take no room at all.
    """
    columns, has_any = list(map(flat, table.columns)), np.zeros(len(table), bool)
    for column in columns:
        if _SPARSE_SHARE * len(table) < column.null_count < len(table):
            has_any |= _validity(column)
    for rows, metadata in ((np.flatnonzero(~has_any), _BARE), (np.flatnonzero(has_any), None)):
        if len(rows):
            fields, arrays = zip(*map(_take_narrow, table.schema, columns, repeat(rows)), strict=True)
            yield pa.Table.from_arrays(list(arrays), schema=pa.schema(fields, metadata))


def join_narrow(tables: Sequence[pa.Table], schema: pa.Schema) -> list[pa.Table]:
    """Returns the rows of narrow tables as at most two. Only a column that differs among them is widened."""
    groups = (
        [table for table in tables if (table.schema.metadata == _BARE) == is_bare]
        for is_bare in (True, False)
    )
    return [_concatenated(group, schema) for group in groups if group]


def widen(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns a table of narrow columns in the types of `schema`, each column as one chunk."""
    return pa.Table.from_arrays(list(map(_widened, table.columns, table.schema, schema.types)), schema=schema)


def take(column: pa.ChunkedArray, rows: Ints) -> pa.Array:
    """Returns these rows of a column. For plain numbers, NumPy does that several times as fast as Arrow."""
    cells = flat(column)
    if cells.null_count or not (pa.types.is_integer(cells.type) or pa.types.is_floating(cells.type)):
        return cells.take(rows)
    return pa.array(_values(cells).take(rows))


def _take_narrow(field: pa.Field, column: pa.Array, rows: Ints) -> tuple[pa.Field, pa.Array]:
    is_valid = _validity(column).take(rows) if column.null_count else None
    if is_valid is not None and not is_valid.any():
        return pa.field(field.name, pa.null()), pa.nulls(len(rows))
    is_whole = len(rows) == len(column)
    if not (pa.types.is_signed_integer(column.type) or column.type == pa.float64()):
        return field, column if is_whole else column.take(rows)
    values, in_cents = _narrowed(_values(column) if is_whole else _values(column).take(rows))
    bits = (
        None if is_valid is None or is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    )
    cells = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(rows), [bits, pa.py_buffer(values)])
    return pa.field(field.name, cells.type, metadata=_IN_CENTS if in_cents else None), cells


def _concatenated(tables: Sequence[pa.Table], schema: pa.Schema) -> pa.Table:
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


def _validity(column: pa.Array) -> Flags:
    if column.null_count in (0, len(column)):
        return np.full(len(column), not column.null_count)
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return bits[column.offset : column.offset + len(column)].view(bool)


def _values(column: pa.Array) -> np.ndarray:
    """Returns the numbers in the column's buffer, including whatever stands in the place of a null."""
    kind = column.type.to_pandas_dtype()
    return np.frombuffer(column.buffers()[1], kind, column.offset + len(column))[column.offset :]


def _narrowed(values: np.ndarray) -> tuple[np.ndarray, bool]:
    """Returns the numbers in the first type that gives every one back, and whether they are then in cents."""

    def stored(some: np.ndarray, kind: type, in_cents: bool) -> np.ndarray | None:
        small: np.ndarray = (np.rint(some * 100) if in_cents else some).astype(kind)
        restored = small / 100 if in_cents else small.astype(some.dtype)
        return small if restored.tobytes() == some.tobytes() else None

    forms: list[tuple[type, bool]] = [(kind, False) for kind in _WHOLE_TYPES if np.dtype(kind) < values.dtype]
    if values.dtype == float:
        forms += [(np.int32, True), (np.float32, False)]
    with np.errstate(all="ignore"):
        for form in forms:
            if (
                stored(values[:_TRIED_CELLS], *form) is not None
                and (small := stored(values, *form)) is not None
            ):
                return small, form[1]
    return values, False


def _widened(column: pa.ChunkedArray, field: pa.Field, kind: pa.DataType) -> pa.Array:
    if field.type == pa.null():
        return pa.nulls(len(column), kind)
    cells = flat(column)
    if field.metadata != _IN_CENTS:
        return cells if cells.type == kind else cells.cast(kind, safe=False)
    bits = cells.is_valid().buffers()[1] if cells.null_count else None
    return pa.Array.from_buffers(kind, len(cells), [bits, pa.py_buffer(_values(cells) / 100)])
