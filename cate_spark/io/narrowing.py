"""Columns in fewer bytes for their trip through a shuffle, and back again to the last bit.

Spark copies, compresses and checksums every byte several times, so a byte saved is worth a few passes of NumPy.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints

_IN_CENTS = {b"in": b"cents"}  # the metadata of a field that holds a hundred times its values
_TRIED_CELLS = 256


def take_narrow(field: pa.Field, column: pa.Array, rows: Ints) -> tuple[pa.Field, pa.Array]:
    """Returns these rows of a column in the smallest type that holds them exactly, and a field that describes it."""
    is_valid = validity(column).take(rows) if column.null_count else None
    if is_valid is not None and not is_valid.any():
        return field.with_type(pa.null()), pa.nulls(len(rows))
    if not (pa.types.is_signed_integer(column.type) or column.type == pa.float64()):
        return field, column.take(rows)
    values, in_cents = _narrowed(_values(column).take(rows))
    bits = (
        None if is_valid is None or is_valid.all() else pa.py_buffer(np.packbits(is_valid, bitorder="little"))
    )
    narrow = pa.Array.from_buffers(pa.from_numpy_dtype(values.dtype), len(rows), [bits, pa.py_buffer(values)])
    return pa.field(field.name, narrow.type, metadata=_IN_CENTS if in_cents else None), narrow


def widen(table: pa.Table, schema: pa.Schema) -> pa.Table:
    """Returns a table of narrow columns in the types of `schema`, each column as one chunk."""
    return pa.Table.from_arrays(list(map(_widened, table.columns, table.schema, schema.types)), schema=schema)


def concat_narrow(tables: Sequence[pa.Table], schema: pa.Schema) -> pa.Table:
    """Returns the rows of all these narrow tables. Only a column that differs among them is widened."""
    fields, columns = [], []
    for index, wide in enumerate(schema):
        own = [(table.column(index), table.field(index)) for table in tables]
        if all(field.equals(own[0][1], check_metadata=True) for _, field in own):
            field, chunks = own[0][1], [chunk for column, _ in own for chunk in column.chunks]
        else:
            field, chunks = wide, [_widened(column, field, wide.type) for column, field in own]
        fields.append(field)
        columns.append(pa.chunked_array(chunks, field.type))
    return pa.Table.from_arrays(columns, schema=pa.schema(fields))


def validity(column: pa.Array) -> Flags:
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
        narrow = (np.rint(some * 100) if in_cents else some).astype(kind)
        restored = narrow / 100 if in_cents else narrow.astype(some.dtype)
        return narrow if restored.tobytes() == some.tobytes() else None

    forms = [(kind, False) for kind in (np.int8, np.int16, np.int32) if kind(0).itemsize < values.itemsize]
    if values.dtype == float:
        forms += [(np.int32, True), (np.float32, False)]
    with np.errstate(all="ignore"):
        for form in forms:
            if (
                stored(values[:_TRIED_CELLS], *form) is not None
                and (narrow := stored(values, *form)) is not None
            ):
                return narrow, form[1]
    return values, False


def _widened(column: pa.ChunkedArray, field: pa.Field, kind: pa.DataType) -> pa.Array:
    if field.type == pa.null():
        return pa.nulls(len(column), kind)
    cells = column.combine_chunks()
    if field.metadata != _IN_CENTS:
        return cells if cells.type == kind else cells.cast(kind, safe=False)
    bits = cells.is_valid().buffers()[1] if cells.null_count else None
    return pa.Array.from_buffers(kind, len(cells), [bits, pa.py_buffer(_values(cells) / 100)])
