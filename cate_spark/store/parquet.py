"""Parquet files through Arrow: their schemas, and the rows of those that Spark cannot read itself."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

import pyarrow as pa
import pyarrow.parquet as pq

from cate_spark.errors import DataError
from cate_spark.store.headers import MAX_COLUMNS
from cate_spark.store.locations import TableFile
from cate_spark.store.parts import Block

_BLOCK_CELLS = 1_000_000


@dataclass(frozen=True)
class ParquetPart:
    file: TableFile
    names: tuple[str, ...]
    schema: pa.Schema
    row_groups: range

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
            return pa.int64()
        return pa.string() if pa.types.is_time(kind) or str(kind) in ("large_string", "string_view") else kind

    def stored_type(self, position: int) -> pa.DataType:
        kind = self.schema.field(position).type
        if pa.types.is_dictionary(kind):
            return kind.value_type
        return getattr(kind, "storage_type", kind)

    def split(self, size: int) -> list[ParquetPart]:
        step = max(len(self.row_groups) * size // self.file.size, 1)
        return [replace(self, row_groups=self.row_groups[at : at + step]) for at in self.row_groups[::step]]

    def blocks(self, positions: Sequence[int], verbatim: Collection[int]) -> Iterator[Block]:
        fields = [self.schema.field(position).name for position in positions]
        rows = max(_BLOCK_CELLS // max(len(fields), 16), 1)
        with _parquet(self.file) as parquet:
            groups, distinct = list(self.row_groups), list(dict.fromkeys(fields))
            for batch in parquet.iter_batches(rows, groups, distinct, use_threads=False) if groups else ():
                columns = [
                    batch[field].cast(self.type_of(position), safe=False)
                    for field, position in zip(fields, positions, strict=True)
                ]
                yield Block(columns, pa.nulls(batch.num_rows, pa.string()))


def open_parquet(file: TableFile) -> ParquetPart:
    with _parquet(file) as parquet:
        # INT96 is how Spark writes an instant, and it reads one back as nothing else.
        instants = {column.path for column in parquet.schema if column.physical_type == "INT96"}
        schema = pa.schema(
            (field.name, pa.timestamp("us", "UTC") if field.name in instants else field.type)
            for field in parquet.schema_arrow
        )
        row_groups = range(parquet.num_row_groups)
    if len(schema) > MAX_COLUMNS:
        raise DataError(
            f"{file.name} has {len(schema):,} columns, and the limit is {MAX_COLUMNS:,}. Export fewer."
        )
    names = ("" if name.startswith("__index_level_") else name.strip() for name in schema.names)
    return ParquetPart(file, tuple(names), schema, row_groups)


@contextmanager
def _parquet(file: TableFile) -> Iterator[pq.ParquetFile]:
    try:
        with file.open() as stream:
            yield pq.ParquetFile(
                stream, coerce_int96_timestamp_unit="us", buffer_size=1 << 16, pre_buffer=False
            )
    except (pa.ArrowException, OSError) as error:
        raise DataError(
            f"{file.name} is not a whole Parquet file: it is damaged, or still being written ({error})"
        ) from None
