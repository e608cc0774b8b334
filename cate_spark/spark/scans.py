"""The reading of a table's files into one DataFrame: by Spark's Parquet reader where it can, else by the workers.

A part is a file or a stretch of one. Parts may differ in the names, order and types of their columns, so those with
one layout are read together, and each column is then cast to a type that suits every part.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple
from urllib.parse import quote

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.arrays import in_slices
from cate_spark.errors import DataError
from cate_spark.readers.parquet import ParquetPart
from cate_spark.readers.parts import Part, Role, may_hold_dates
from cate_spark.readers.tables import locate, read_part, refuse_renamed_columns
from cate_spark.spark.batches import Batches, union
from cate_spark.spark.conditions import FLOATS, text_sql
from cate_spark.spark.files import NumberedPart, can_name, map_parts, quoted, read_parquet
from cate_spark.spark.internals import from_arrow_type

Roles = Mapping[str, Role]  # by column: whether it is an id, exact text or a category, and so not a quantity

_BATCH_ROWS = 20_000

# The columns for a row's file, its number in that file, and why it cannot be read.
SOURCE, ROW, PROBLEM = "__source", "__row", "__problem"
NO_ROW, NO_PROBLEM = f"CAST(NULL AS BIGINT) AS {ROW}", f"CAST(NULL AS STRING) AS {PROBLEM}"


def slot(index: int) -> str:
    """Returns the DataFrame's name for the column with this index. No user's SQL will mention it by accident."""
    return f"__c{index}"


class _Layout(NamedTuple):
    """The way in which a part holds the wanted columns. Parts with equal layouts are read together."""

    types: tuple[T.DataType, ...]  # NullType where the files have nothing
    fields: tuple[str | None, ...] | None = None  # the stored column names; None if Spark cannot parse it
    folders: tuple[str, ...] = ()  # the keys of the partition folders, if any is needed
    base: str = ""  # the URL above those folders
    depth: int = 0  # how many trailing components of a file's path form its name within the table


def scan(spark: SparkSession, parts: Sequence[Part], names: Sequence[str], roles: Roles) -> DataFrame:
    """Returns a `slot` column for each name, null where a part lacks it, and then SOURCE, ROW and PROBLEM."""
    refuse_renamed_columns(parts, names)
    groups = defaultdict(list)
    for part in parts:
        groups[_layout_of_part(part, names, roles)].append(part)
    common = []
    for index, name in enumerate(names):
        kinds = {layout.types[index] for layout in groups} - {T.NullType()}
        common.append(_common_type(kinds, exact=roles.get(name) in ("id", "exact")))
    frames = []
    for layout, group in groups.items():
        if layout.fields is None:
            frame = _read_in_workers(spark, group, layout, names, roles)
        else:
            frame = _read_parquet(spark, group, layout)
        columns = map(_cast_to_common_type_sql, map(slot, range(len(names))), layout.types, common)
        frames.append(frame.selectExpr(*columns, SOURCE, NO_ROW if layout.fields is None else ROW, PROBLEM))
    return union(frames)


def spark_can_read(part: Part, names: Sequence[str], roles: Roles) -> bool:
    """Returns whether Spark's own reader gives these columns of the part their right values."""
    return _layout_of_part(part, names, roles).fields is not None


def _layout_of_part(part: Part, names: Sequence[str], roles: Roles) -> _Layout:
    positions = locate(part, names)  # each is a column's index, the key of a partition folder, or None
    types = tuple(_spark_type_of_column(part, position) for position in positions)
    if not isinstance(part, ParquetPart) or not _is_plain_parquet(part, positions):
        return _Layout(types)
    texts = (name for name, kind in zip(names, types, strict=True) if kind == T.StringType())
    if part.date_format and any(may_hold_dates(roles.get(name)) for name in texts):
        return _Layout(types)
    fields = tuple(
        None if kind == T.NullType() else part.schema.field(at).name if isinstance(at, int) else at
        for at, kind in zip(positions, types, strict=True)
    )
    depth = part.file.name.count("/") + 1
    if not any(isinstance(position, str) for position in positions):
        return _Layout(types, fields, depth=depth)
    folders = tuple(part.file.partitions)
    return _Layout(types, fields, folders, part.file.url.rsplit("/", len(folders) + 1)[0], depth)


def _spark_type_of_column(part: Part, position: int | str | None) -> T.DataType:
    if not isinstance(position, int):
        return T.NullType() if position is None else T.StringType()
    kind = part.type_of(position)
    if kind == pa.string():
        return T.StringType()
    try:
        return from_arrow_type(kind, prefer_timestamp_ntz=True)
    except TypeError:
        raise DataError(
            f"{part.file.name}: the column {part.names[position]!r} has the type {kind}, "
            "but only numbers, text, booleans and dates can be used."
        ) from None


def _is_plain_parquet(part: ParquetPart, positions: Sequence[int | str | None]) -> bool:
    """Returns whether Spark can open the file, tell these columns from all others, and read their types."""
    if not can_name(part.file):
        return False
    folders = part.file.name.split("/")[:-1]
    keys = part.file.partitions
    spellings = Counter(name.lower() for name in [*part.schema.names, *keys, "_metadata"])
    if any(isinstance(position, str) for position in positions):
        if not all("=" in folder[:-1] for folder in folders[-len(keys) :]):
            return False
        if any(spellings[key.lower()] > 1 for key in keys):
            return False
    stored = [position for position in positions if isinstance(position, int)]
    wanted = ["_metadata", *(part.schema.field(position).name for position in stored)]
    are_unique = all(spellings[name.lower()] == 1 for name in wanted)
    return are_unique and all(_spark_has_type(part.stored_type(position)) for position in stored)


def _spark_has_type(kind: pa.DataType) -> bool:
    if pa.types.is_timestamp(kind):
        return kind.unit != "ns"
    odd = (pa.types.is_time, pa.types.is_duration, pa.types.is_float16, pa.types.is_decimal256)
    return not any(test(kind) for test in odd)


def _read_parquet(spark: SparkSession, parts: Sequence[Part], layout: _Layout) -> DataFrame:
    """Returns the parts' columns as `scan` does, before casting, parsed by Spark's Parquet reader."""
    assert layout.fields is not None
    stored = {field: kind for field, kind in zip(layout.fields, layout.types, strict=True) if field}
    stored.update(dict.fromkeys(layout.folders, T.StringType()))
    schema = T.StructType([T.StructField(*item) for item in stored.items()])
    frame = read_parquet(spark, (part.file.url for part in parts), schema, layout.base)
    # Not selectExpr, which would treat ${usd} in a column's name as a variable to substitute.
    columns = [F.col(quoted(field)) if field else F.lit(None) for field in layout.fields]
    return frame.select(
        *(column.alias(slot(index)) for index, column in enumerate(columns)),
        _file_name([part.file.name for part in parts], layout.depth).alias(SOURCE),
        F.col("_metadata.row_index").alias(ROW),
        F.expr(NO_PROBLEM),
    )


def _file_name(names: Sequence[str], depth: int) -> Column:
    """Returns the name of each row's file, which is one of `names`. Spark gives paths in their URL encoding."""
    if len(names) == 1:
        return F.lit(names[0])
    encoded = F.substring_index("_metadata.file_path", "/", -depth)
    if all(quote(name, safe="/=") == name for name in names):
        return F.col("_metadata.file_name") if depth == 1 else encoded
    return F.url_decode(F.replace(encoded, F.lit("+"), F.lit("%2B")))


def _read_in_workers(
    spark: SparkSession, parts: Sequence[Part], layout: _Layout, names: Sequence[str], roles: Roles
) -> DataFrame:
    """Returns the parts' columns, SOURCE and PROBLEM, parsed by Python workers."""
    kinds = [T.StringType() if kind == T.NullType() else kind for kind in layout.types]
    fields = {slot(index): kind for index, kind in enumerate(kinds)}
    fields |= dict.fromkeys([SOURCE, PROBLEM], T.StringType())
    labels, names, roles, most = list(fields), list(names), dict(roles), _BATCH_ROWS

    def read(numbered: Iterator[NumberedPart]) -> Batches:
        blocks = ((part, block) for _, part in numbered for block in read_part(part, names, roles))
        for part, (columns, problems) in blocks:
            columns = [pa.nulls(len(c), pa.string()) if c.type == pa.null() else c for c in columns]
            source = pa.repeat(part.file.name, len(problems))
            yield from in_slices([pa.RecordBatch.from_arrays([*columns, source, problems], labels)], most)

    return map_parts(spark, parts, read, T.StructType([T.StructField(*item) for item in fields.items()]))


def _common_type(kinds: set[T.DataType], exact: bool) -> T.DataType:
    """Returns a type that holds all these types, or else text. An `exact` column is never widened to a double."""
    if len(kinds) <= 1:
        return next(iter(kinds), T.StringType())
    if all(isinstance(kind, T.IntegralType) for kind in kinds):
        return T.LongType()
    if not exact and all(isinstance(kind, (T.IntegralType, *FLOATS)) for kind in kinds):
        return T.DoubleType()
    return T.StringType()


def _cast_to_common_type_sql(column: str, own: T.DataType, common: T.DataType) -> str:
    if own == common:
        return column
    if common == T.StringType():
        return f"{text_sql(column, own)} AS {column}"
    return f"CAST({column} AS {common.simpleString()}) AS {column}"
