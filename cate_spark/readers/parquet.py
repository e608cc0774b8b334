"""The reader of Parquet files through Arrow, in blocks of rows."""

from __future__ import annotations

import hashlib
import json
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.arrays import Floats
from cate_spark.config.names import name_key
from cate_spark.data.cells import duration_in_days, has_value
from cate_spark.errors import CateError, DataError
from cate_spark.readers import dates
from cate_spark.readers.layout import refuse_too_many_columns
from cate_spark.readers.parts import Block, Part, Role, may_hold_dates
from cate_spark.storage.locations import TableFile

_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_DURATIONS = ("interval day", "interval hour", "interval minute", "interval second")
_BLOCK_CELLS = 1_000_000
_BUFFER_BYTES = 1 << 16
_TRAILER_BYTES = 8  # after the footer
_PAGE_BYTES = 1 << 20  # the size at which the usual writers end a page, or give up on a dictionary


def open_parquet(file: TableFile) -> ParquetPart:
    """Returns a file's reader. Raises DataError if it is damaged."""
    with _opened(file, None) as (parquet, footer):
        # Spark writes UTC timestamps as INT96, and always reads INT96 as such a timestamp.
        instants = frozenset(column.path for column in parquet.schema if column.physical_type == "INT96")
        stored_schema = parquet.schema_arrow.remove_metadata().serialize().to_pybytes()
        names, schema = _names_and_schema(stored_schema, instants, _spark_intervals(parquet))
        row_groups = range(parquet.num_row_groups)
        sizes = [parquet.metadata.row_group(group).num_rows for group in row_groups]
        shares = _column_shares(parquet, schema)
    refuse_too_many_columns(len(schema), file.name)
    return ParquetPart(file, names, schema, row_groups, tuple(accumulate(sizes, initial=0)), footer, shares)


@dataclass(frozen=True, eq=False)
class ParquetPart(Part):
    """A reader of a Parquet file, or of some of its row groups."""

    schema: pa.Schema
    row_groups: range
    first_rows: tuple[int, ...]  # of each row group in the file, and then the number of rows
    footer: str  # a digest, by which later readers know that it is still the same file
    column_shares: Floats  # each column's share of the file's bytes, going by the first row group
    date_format: str | None = None  # of dates that are stored as text

    @property
    def bytes_to_read_a_column(self) -> int:
        """The memory that a reader needs for one column, roughly: a buffer, a page and a dictionary."""
        rows = max((end - start for start, end in pairwise(self.first_rows)), default=0)
        return _BUFFER_BYTES + 2 * min(8 * rows, _PAGE_BYTES)

    def share_of_bytes(self, names: Sequence[str]) -> float:
        """Returns the approximate fraction of the file's bytes that these columns take."""
        wanted = set(map(name_key, names))
        return float(self.column_shares[[name_key(name) in wanted for name in self.names]].sum())

    def type_of(self, position: int) -> pa.DataType:
        """Returns the type in which a column is read: the nearest to its stored type that Spark also has."""
        kind = self.stored_type(position)
        if pa.types.is_timestamp(kind):
            return pa.timestamp("us", kind.tz and "UTC")
        if pa.types.is_date(kind):
            return pa.date32()
        if pa.types.is_unsigned_integer(kind):
            return {8: pa.int16(), 16: pa.int32(), 32: pa.int64(), 64: pa.decimal128(20)}[kind.bit_width]
        if pa.types.is_decimal(kind):
            return pa.decimal128(kind.precision, kind.scale) if kind.precision <= 38 else pa.string()
        if pa.types.is_float16(kind):
            return pa.float32()
        if pa.types.is_duration(kind):
            return pa.float64()  # of days
        return pa.string() if pa.types.is_time(kind) or str(kind) in ("large_string", "string_view") else kind

    def stored_type(self, position: int) -> pa.DataType:
        """Returns a column's type in the file, looking through a dictionary or an extension type."""
        kind = self.schema.field(position).type
        if pa.types.is_dictionary(kind):
            return kind.value_type
        return getattr(kind, "storage_type", kind)

    def split(self, size: int) -> list[ParquetPart]:
        """Returns readers for consecutive row groups, each covering about `size` bytes."""
        step = max(len(self.row_groups) * size // self.file.size, 1)
        return [replace(self, row_groups=self.row_groups[at : at + step]) for at in self.row_groups[::step]]

    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]:
        """Yields these columns in blocks of rows. `date_format` is applied to text, unless its role is id or exact."""
        fields = [self.schema.field(position).name for position in positions]
        rows = max(_BLOCK_CELLS // max(len(fields), 16), 1)
        kinds = [self.type_of(position) for position in positions]
        stored = [self.stored_type(position) for position in positions]
        texts = [index for index, kind in enumerate(kinds) if kind == pa.string()]
        datable = [index for index in texts if may_hold_dates(roles.get(positions[index]))]
        with _opened(self.file, self.footer) as (parquet, _):
            groups, distinct = list(self.row_groups), list(dict.fromkeys(fields))
            for batch in parquet.iter_batches(rows, groups, distinct, use_threads=False) if groups else ():
                columns = list(map(_converted, map(batch.column, fields), stored, kinds))
                if self.date_format:
                    for index in datable:
                        columns[index] = dates.from_format(columns[index], self.date_format)
                yield Block(columns, pa.nulls(batch.num_rows, pa.string()))

    def any_filled(self, pools: Sequence[Sequence[int]]) -> Iterator[Block]:
        """Yields blocks with a column per pool (list of columns): true if a row has a value in the pool, else null."""
        name_at = {at: self.schema.field(at).name for pool in pools for at in pool}
        types = {name: (self.stored_type(at), self.type_of(at)) for at, name in name_at.items()}

        def pooled(group: int, rows: int, pool: Sequence[int]) -> pa.Array:
            filled, step = np.zeros(rows, bool), max(_BLOCK_CELLS // rows, 1)
            for start in range(0, len(pool), step):  # a few columns at a time, since there may be thousands
                names = [name_at[at] for at in pool[start : start + step]]
                table = parquet.read_row_group(group, names, use_threads=False)
                for name in names:
                    filled |= has_value(_converted(table[name], *types[name]))
            return pa.array(filled, mask=~filled)

        with _opened(self.file, self.footer) as (parquet, _):
            for group in self.row_groups:
                if rows := self.first_rows[group + 1] - self.first_rows[group]:
                    yield Block([pooled(group, rows, pool) for pool in pools], pa.nulls(rows, pa.string()))


def as_type(column: pa.Array, kind: pa.DataType) -> pa.Array:
    """Returns the column cast to `kind`. It skips a needless cast, whose overhead adds up over thousands of columns."""
    return column if column.type == kind else column.cast(kind, safe=False)


def _converted(column: pa.Array, stored: pa.DataType, kind: pa.DataType) -> pa.Array:
    """Returns the column cast from its `stored` type to `kind`. A duration becomes a number of days."""
    return duration_in_days(column.cast(stored)) if pa.types.is_duration(stored) else as_type(column, kind)


def _column_shares(parquet: pq.ParquetFile, schema: pa.Schema) -> Floats:
    """Returns each column's share of the bytes in the first row group, or equal shares if that cannot be told."""
    sizes = np.ones(len(schema), np.float32)
    if parquet.num_row_groups and (group := parquet.metadata.row_group(0)).num_columns == len(schema):
        sizes += [group.column(position).total_compressed_size for position in range(len(schema))]
    return sizes / max(sizes.sum(), 1)


def _spark_intervals(parquet: pq.ParquetFile) -> frozenset[str]:
    """Returns the columns of durations that Spark wrote as plain microseconds. Only Spark's schema marks them."""
    spark_schema = (parquet.metadata.metadata or {}).get(_SPARK_SCHEMA_KEY, b"")
    fields = json.loads(spark_schema)["fields"] if b'"interval ' in spark_schema else ()
    return frozenset(field["name"] for field in fields if str(field["type"]).startswith(_SPARK_DURATIONS))


@lru_cache(maxsize=16)
def _names_and_schema(
    stored_schema: bytes, instants: frozenset[str], intervals: frozenset[str]
) -> tuple[tuple[str, ...], pa.Schema]:
    """Returns the names and the schema, cached because a copy for each of thousands of wide files would fill memory."""
    types = dict.fromkeys(instants, pa.timestamp("us", "UTC")) | dict.fromkeys(intervals, pa.duration("us"))
    schema = pa.schema(
        (field.name, types.get(field.name, field.type))
        for field in pa.ipc.read_schema(pa.py_buffer(stored_schema))
    )
    return tuple("" if name.startswith("__index_level_") else name.strip() for name in schema.names), schema


@contextmanager
def _opened(file: TableFile, earlier_footer: str | None) -> Iterator[tuple[pq.ParquetFile, str]]:
    """Opens a file, and gives its reader and the digest of its footer."""
    try:
        with file.open(read_ahead=False) as stream:
            buffer = _BUFFER_BYTES if file.content is None else 0  # content in memory is read where it lies
            parquet = pq.ParquetFile(
                stream, coerce_int96_timestamp_unit="us", buffer_size=buffer, pre_buffer=False
            )
            stream.seek(-parquet.metadata.serialized_size - _TRAILER_BYTES, os.SEEK_END)
            footer = hashlib.sha256(stream.read()).hexdigest()
            if earlier_footer not in (None, footer):
                raise DataError(f"{file.name} changed during the run. Run again once it has been written.")
            yield parquet, footer
    except CateError:
        raise
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{file.name} is not a whole Parquet file: it is damaged, or still being written ({error})"
        ) from None
