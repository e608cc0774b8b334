"""Rows of a Parquet table by their addresses: a file's name, and a row's number in that file.

Parquet files through Arrow: their schemas, and their rows.
"""

from __future__ import annotations

import hashlib
import json
import os
from bisect import bisect_right
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import accumulate, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.arrays import Floats, Ints
from cate_spark.config.names import name_key
from cate_spark.data.cells import duration_in_days, has_value
from cate_spark.errors import CateError, DataError
from cate_spark.readers import dates
from cate_spark.readers.layout import MAX_COLUMNS
from cate_spark.readers.parts import Block, Role, may_hold_dates
from cate_spark.storage.locations import TableFile

_SPARK_SCHEMA_KEY = b"org.apache.spark.sql.parquet.row.metadata"
_SPARK_DURATIONS = ("interval day", "interval hour", "interval minute", "interval second")
_BLOCK_CELLS = 1_000_000
_BUFFER_BYTES = 1 << 16
_TRAILER_BYTES = 8  # after the footer
_PAGE_BYTES = 1 << 20  # at which the usual writers end a page, or give up on a dictionary


@dataclass(frozen=True, eq=False)
class ParquetPart:
    file: TableFile
    names: tuple[str, ...]
    schema: pa.Schema
    row_groups: range
    first_rows: tuple[int, ...]  # of each row group in the file, and then the number of rows
    footer: str  # a digest, by which later readers know that it is still the same file
    column_shares: Floats  # of its bytes, going by its first row group
    date_format: str | None = None  # of dates that are stored as text

    @property
    def bytes_to_read_a_column(self) -> int:
        """About what a reader holds of it: a buffer, a page and a dictionary."""
        rows = max((end - start for start, end in pairwise(self.first_rows)), default=0)
        return _BUFFER_BYTES + 2 * min(8 * rows, _PAGE_BYTES)

    def share_of_bytes(self, names: Sequence[str]) -> float:
        """Returns about how much of the file these columns take."""
        wanted = set(map(name_key, names))
        return float(self.column_shares[[name_key(name) in wanted for name in self.names]].sum())

    def type_of(self, position: int) -> pa.DataType:
        """The nearest type that Spark has too."""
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
        kind = self.schema.field(position).type
        if pa.types.is_dictionary(kind):
            return kind.value_type
        return getattr(kind, "storage_type", kind)

    def split(self, size: int) -> list[ParquetPart]:
        step = max(len(self.row_groups) * size // self.file.size, 1)
        return [replace(self, row_groups=self.row_groups[at : at + step]) for at in self.row_groups[::step]]

    def blocks(self, positions: Sequence[int], roles: Mapping[int, Role]) -> Iterator[Block]:
        fields = [self.schema.field(position).name for position in positions]
        rows = max(_BLOCK_CELLS // max(len(fields), 16), 1)
        kinds = [self.type_of(position) for position in positions]
        stored = [self.stored_type(position) for position in positions]
        with _parquet(self.file, self.footer) as (parquet, _):
            groups, distinct = list(self.row_groups), list(dict.fromkeys(fields))
            for batch in parquet.iter_batches(rows, groups, distinct, use_threads=False) if groups else ():
                columns = list(map(_converted, map(batch.column, fields), stored, kinds))
                for index, position in enumerate(positions):
                    if (
                        self.date_format
                        and kinds[index] == pa.string()
                        and may_hold_dates(roles.get(position))
                    ):
                        columns[index] = dates.from_format(columns[index], self.date_format)
                yield Block(columns, pa.nulls(batch.num_rows, pa.string()))

    def any_filled(self, pools: Sequence[Sequence[int]]) -> Iterator[Block]:
        """For each pool of positions, true where any is filled, and else null. It holds few columns at once."""
        types = {
            self.schema.field(at).name: (self.stored_type(at), self.type_of(at))
            for pool in pools
            for at in pool
        }
        named = [[self.schema.field(at).name for at in pool] for pool in pools]

        def pooled(group: int, rows: int, fields: list[str]) -> pa.Array:
            filled, step = np.zeros(rows, bool), max(_BLOCK_CELLS // rows, 1)
            for start in range(0, len(fields), step):
                some = fields[start : start + step]
                table = parquet.read_row_group(group, some, use_threads=False)
                for name in some:
                    filled |= has_value(_converted(table[name], *types[name]))
            return pa.array(filled, mask=~filled)

        with _parquet(self.file, self.footer) as (parquet, _):
            for group in self.row_groups:
                if rows := self.first_rows[group + 1] - self.first_rows[group]:
                    yield Block(
                        [pooled(group, rows, fields) for fields in named], pa.nulls(rows, pa.string())
                    )


def open_parquet(file: TableFile, earlier_footer: str | None = None) -> ParquetPart:
    with _parquet(file, earlier_footer) as (parquet, footer):
        # INT96 is how Spark writes an instant, and it reads one back as nothing else.
        instants = frozenset(column.path for column in parquet.schema if column.physical_type == "INT96")
        stored_schema = parquet.schema_arrow.remove_metadata().serialize().to_pybytes()
        names, schema = _columns(stored_schema, instants, _spark_intervals(parquet))
        row_groups = range(parquet.num_row_groups)
        first_rows = accumulate(
            (parquet.metadata.row_group(group).num_rows for group in row_groups), initial=0
        )
        shares = _column_shares(parquet, schema)
    if len(schema) > MAX_COLUMNS:
        raise DataError(
            f"{file.name} has {len(schema):,} columns, and the limit is {MAX_COLUMNS:,}. Export fewer."
        )
    return ParquetPart(file, names, schema, row_groups, tuple(first_rows), footer, shares)


def as_type(column: pa.Array, kind: pa.DataType) -> pa.Array:
    # Even a cast that changes nothing is slow, beside a short block of thousands of columns.
    return column if column.type == kind else column.cast(kind, safe=False)


def _converted(column: pa.Array, stored: pa.DataType, kind: pa.DataType) -> pa.Array:
    return duration_in_days(column.cast(stored)) if pa.types.is_duration(stored) else as_type(column, kind)


def _column_shares(parquet: pq.ParquetFile, schema: pa.Schema) -> Floats:
    sizes = np.ones(len(schema), np.float32)
    if parquet.num_row_groups and (group := parquet.metadata.row_group(0)).num_columns == len(schema):
        sizes += [group.column(position).total_compressed_size for position in range(len(schema))]
    return sizes / max(sizes.sum(), 1)


def _spark_intervals(parquet: pq.ParquetFile) -> frozenset[str]:
    """The durations that Spark wrote. They are plain microseconds, and only its own copy of the schema tells them."""
    spark_schema = (parquet.metadata.metadata or {}).get(_SPARK_SCHEMA_KEY, b"")
    fields = json.loads(spark_schema)["fields"] if b'"interval ' in spark_schema else ()
    return frozenset(field["name"] for field in fields if str(field["type"]).startswith(_SPARK_DURATIONS))


@lru_cache(maxsize=16)
def _columns(
    stored_schema: bytes, instants: frozenset[str], intervals: frozenset[str]
) -> tuple[tuple[str, ...], pa.Schema]:
    """Files share these, or thousands of wide ones would fill the driver's memory."""
    types = dict.fromkeys(instants, pa.timestamp("us", "UTC")) | dict.fromkeys(intervals, pa.duration("us"))
    schema = pa.schema(
        (field.name, types.get(field.name, field.type))
        for field in pa.ipc.read_schema(pa.py_buffer(stored_schema))
    )
    return tuple("" if name.startswith("__index_level_") else name.strip() for name in schema.names), schema


@contextmanager
def _parquet(file: TableFile, earlier_footer: str | None) -> Iterator[tuple[pq.ParquetFile, str]]:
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


Files = Mapping[
    str, tuple[TableFile, str]
]  # by name, with the digest of the footer that each had when listed


class Cursor:
    """It takes addresses in any order, but reads each file just once if they come in that file's own."""

    def __init__(
        self, files: Files, schema: pa.Schema, read: Callable[[ParquetPart], Iterator[Block]]
    ) -> None:
        self._files, self._schema, self._read = files, schema, read
        self._part: ParquetPart | None = None
        self._blocks: Iterator[Block] = iter(())
        self._block, self._start, self._end = self._nothing(0), 0, 0

    def take(self, files: pa.Array, rows: pa.Array) -> list[pa.Array]:
        """The columns at these addresses, of which there must be some. A null address has null cells."""
        numbers = rows.fill_null(0).to_numpy()
        file_of = files.dictionary_encode().indices.fill_null(-1).to_numpy()
        turns = np.flatnonzero((np.diff(file_of) != 0) | (np.diff(numbers) < 0)) + 1
        pieces: list[pa.RecordBatch] = []
        for start, end in pairwise([0, *turns.tolist(), len(numbers)]):
            name = files[start].as_py()
            pieces += self._ascending(name, numbers[start:end]) if name else [self._nothing(end - start)]
        return [column.combine_chunks() for column in pa.Table.from_batches(pieces).columns]

    def _ascending(self, name: str, rows: Ints) -> Iterator[pa.RecordBatch]:
        while len(rows):
            self._reach(name, int(rows[0]))
            here, rows = np.split(rows, [np.searchsorted(rows, self._end)])
            if (np.diff(here) == 1).all():
                yield self._block.slice(here[0] - self._start, len(here))
            else:
                yield self._block.take(here - self._start)

    def _reach(self, name: str, row: int) -> None:
        """A row group can be read only from its start."""
        is_open = self._part is not None and self._part.file.name == name
        part = self._part = self._part if self._part and is_open else open_parquet(*self._files[name])
        group = bisect_right(part.first_rows, row) - 1
        if not is_open or row < self._start or part.first_rows[group] > self._end:
            self._blocks = self._read(replace(part, row_groups=part.row_groups[group:]))
            self._start = self._end = part.first_rows[group]
        while row >= self._end:
            columns = list(map(as_type, next(self._blocks).columns, self._schema.types))
            self._block = pa.RecordBatch.from_arrays(columns, schema=self._schema)
            self._start, self._end = self._end, self._end + len(self._block)

    def _nothing(self, rows: int) -> pa.RecordBatch:
        return pa.RecordBatch.from_arrays(
            [pa.nulls(rows, kind) for kind in self._schema.types], schema=self._schema
        )
