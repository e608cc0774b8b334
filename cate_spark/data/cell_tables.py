"""Helpers for Arrow tables that hold the user's columns ("cells") beside internal ones, and for merging columns."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags, Ints, scramble
from cate_spark.data.cells import is_filled, to_numbers, to_text
from cate_spark.data.encoder import Cells

_PREFIX = "cell:"  # before a user's column name, which could otherwise clash with an internal one


def with_cells(table: pa.Table, cells: Cells, prefix: str = _PREFIX) -> pa.Table:
    """Returns the table with the user's columns added, under names that cannot clash with its own."""
    fields = [*table.schema, *(pa.field(prefix + name, column.type) for name, column in cells.items())]
    return pa.Table.from_arrays([*table.columns, *cells.values()], schema=pa.schema(fields))


def cells_of(table: pa.Table, prefix: str = _PREFIX) -> dict[str, pa.Array]:
    """Returns the columns that `with_cells` added with this prefix, by the user's names for them."""
    columns = zip(table.column_names, table.columns, strict=True)
    return {name.removeprefix(prefix): flat(column) for name, column in columns if name.startswith(prefix)}


def cell_names(schema: pa.Schema) -> list[str]:
    """Returns the user's names for the columns that `with_cells` added."""
    return [name.removeprefix(_PREFIX) for name in schema.names if name.startswith(_PREFIX)]


def flat(column: pa.ChunkedArray) -> pa.Array:
    """Returns the column as one array, with no copy if it has one chunk."""
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def stack(tables: Sequence[pa.Table]) -> pa.Table:
    """Returns the rows of all these tables, which need not have the same columns, or the same types in them."""
    if all(table.schema == tables[0].schema for table in tables):
        return pa.concat_tables(tables)
    columns = {}
    for name in dict.fromkeys(name for table in tables for name in table.column_names):
        parts = [flat(each[name]) if name in each.schema.names else pa.nulls(len(each)) for each in tables]
        columns[name] = pa.chunked_array(in_one_type(parts))
    return pa.table(columns)


def overlay(where: Flags, new: pa.Array | None, old: pa.Array | None, is_quantity: bool = False) -> pa.Array:
    """Returns the `new` cells where `where` is true, and the `old` ones elsewhere. None stands for all nulls."""
    new, old = (pa.nulls(len(where)) if cells is None else cells for cells in (new, old))
    if where.all() or not where.any():
        return new if where.any() else old
    return pc.if_else(where, *in_one_type([new, old], is_quantity))


def in_one_type(columns: Sequence[pa.Array], is_quantity: bool = False) -> list[pa.Array]:
    """Returns the columns cast to one type that loses no information: the type they share, float64, or else text.

    Text is parsed as float64 only if `is_quantity` (the column holds amounts), as elsewhere 007 may be a code.
    """
    filled = [column for column in columns if column.null_count < len(column)]
    kinds = {column.type for column in filled or columns if column.type != pa.null()} or {pa.null()}
    if len(kinds) == 1 or not filled:
        kind = min(kinds, key=str)
        return [column if column.type == kind else pa.nulls(len(column), kind) for column in columns]
    if all(_is_number_type(kind) or (is_quantity and kind == pa.string()) for kind in kinds):
        with suppress(pa.ArrowInvalid):  # a word, or a whole number that no double holds
            return [_as_float64(column) for column in columns]
    return [to_text(column) for column in columns]


def has_content(cells: pa.Array) -> Flags:
    """Returns which cells are not null, NaN or blank. Lists and structs count unless they are null."""
    if pa.types.is_nested(cells.type):
        return is_not_null(cells)
    return is_filled(cells)


def is_true(flags: pa.Array) -> Flags:
    """Returns a column of booleans in NumPy, with false for null."""
    return flags.cast(pa.bool_()).fill_null(False).to_numpy(zero_copy_only=False)


def is_not_null(cells: pa.Array) -> Flags:
    if cells.null_count in (0, len(cells)):
        return np.full(len(cells), not cells.null_count)
    return cells.is_valid().to_numpy(zero_copy_only=False)


def row_hashes(cells: Cells, start: Ints) -> Ints:
    """Returns a hash of each row's cells and its number in `start`. 7, 7.0 and "7" hash alike, whatever their type."""
    hashes = start.astype(np.int64)
    for name in sorted(cells):
        column = cells[name]
        if pa.types.is_nested(column.type):
            column = pa.array(
                [None if cell is None else repr(cell) for cell in column.to_pylist()], pa.string()
            )
        numbers, is_text = to_numbers(column)
        bits = np.nan_to_num(numbers + 0.0, nan=np.pi).view(np.int64)
        if is_text.any():
            words = pc.utf8_lower(pc.utf8_trim_whitespace(to_text(column).filter(is_text)))
            bits[is_text] = pd.util.hash_array(words.to_numpy(zero_copy_only=False)).view(np.int64)
        hashes = scramble(hashes ^ bits, 0).view(np.int64)
    return hashes


def _is_number_type(kind: pa.DataType) -> bool:
    return pa.types.is_integer(kind) or pa.types.is_floating(kind)


def _as_float64(column: pa.Array) -> pa.Array:
    if column.type == pa.float32():
        return pa.array(to_numbers(column)[0], from_pandas=True)
    return column.cast(pa.float64())
