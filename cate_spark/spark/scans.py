"""From the parts of a table to one DataFrame: by Spark's Parquet reader where it can, else by ours."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import reduce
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
from cate_spark.spark.batches import Batches
from cate_spark.spark.conditions import FLOATS, text_sql
from cate_spark.spark.files import can_name, map_parts, quoted, read_parquet
from cate_spark.spark.internals import from_arrow_type, to_arrow_type

_BATCH_ROWS = 20_000

SOURCE, ROW, PROBLEM = "__source", "__row", "__problem"
NO_ROW, NO_PROBLEM = f"CAST(NULL AS BIGINT) AS {ROW}", f"CAST(NULL AS STRING) AS {PROBLEM}"


def slot(index: int) -> str:
    """The name of a scan's column, which no condition will mention by accident."""
    return f"__c{index}"


class Scan(NamedTuple):
    frame: DataFrame  # one slot for each name, then SOURCE, ROW and PROBLEM
    addressed: Sequence[ParquetPart] = ()  # the files, if every row has its ROW in one that a worker can open
    plain: Mapping[str, pa.DataType] = {}  # the names that Arrow reads just as Spark does


class _Layout(NamedTuple):
    """What the files of one scan share."""

    types: tuple[T.DataType, ...]  # NullType where the files have nothing
    fields: tuple[str | None, ...] | None = None  # the names that Spark reads; None if it cannot
    folders: tuple[str, ...] = ()  # the keys of the partition folders, if any is needed
    base: str = ""
    depth: int = 0


def scan(spark: SparkSession, parts: Sequence[Part], names: Sequence[str], roles: Mapping[str, Role]) -> Scan:
    refuse_renamed_columns(parts, names)
    groups = defaultdict(list)
    for part in parts:
        groups[_layout(part, names, roles)].append(part)
    common = [
        _common_type({layout.types[index] for layout in groups}, roles.get(name) in ("id", "exact"))
        for index, name in enumerate(names)
    ]
    frames = []
    for layout, group in groups.items():
        if layout.fields is None:
            frame = _read_in_workers(spark, group, layout, names, roles)
        else:
            frame = _read_parquet(spark, group, layout)
        columns = map(_converted, map(slot, range(len(names))), layout.types, common)
        frames.append(frame.selectExpr(*columns, SOURCE, NO_ROW if layout.fields is None else ROW, PROBLEM))
    has_rows = all(layout.fields is not None for layout in groups) and not parts[0].file.through_spark
    plain = {
        name: to_arrow_type(kind)
        for index, (name, kind) in enumerate(zip(names, common, strict=True))
        if _is_plain(kind, {layout.types[index] for layout in groups})
    }
    addressed = [part for part in parts if isinstance(part, ParquetPart)] if has_rows else []
    return Scan(reduce(lambda above, below: above.union(below), frames), addressed, plain)


def spark_can_read(part: Part, names: Sequence[str], roles: Mapping[str, Role]) -> bool:
    """Returns whether Spark's own reader gives these columns of the part their right values."""
    return _layout(part, names, roles).fields is not None


def _layout(part: Part, names: Sequence[str], roles: Mapping[str, Role]) -> _Layout:
    places = locate(part, names)
    types = tuple(_spark_type(part, place) for place in places)
    if not isinstance(part, ParquetPart) or not _is_plain_parquet(part, places):
        return _Layout(types)
    texts = (name for name, kind in zip(names, types, strict=True) if kind == T.StringType())
    if part.date_format and any(may_hold_dates(roles.get(name)) for name in texts):
        return _Layout(types)
    fields = tuple(
        None if kind == T.NullType() else part.schema.field(place).name if isinstance(place, int) else place
        for place, kind in zip(places, types, strict=True)
    )
    depth = part.file.name.count("/") + 1
    if not any(isinstance(place, str) for place in places):
        return _Layout(types, fields, depth=depth)
    folders = tuple(part.file.partitions)
    return _Layout(types, fields, folders, part.file.url.rsplit("/", len(folders) + 1)[0], depth)


def _spark_type(part: Part, place: int | str | None) -> T.DataType:
    if not isinstance(place, int):
        return T.NullType() if place is None else T.StringType()
    kind = part.type_of(place)
    if kind == pa.string():
        return T.StringType()
    try:
        return from_arrow_type(kind, prefer_timestamp_ntz=True)
    except TypeError:
        raise DataError(
            f"{part.file.name}: the column {part.names[place]!r} has the type {kind}, "
            "but only numbers, text, booleans and dates can be used."
        ) from None


def _is_plain_parquet(part: ParquetPart, places: Sequence[int | str | None]) -> bool:
    if not can_name(part.file):
        return False
    folders = part.file.name.split("/")[:-1]
    keys = part.file.partitions
    spellings = Counter(name.lower() for name in [*part.schema.names, *keys, "_metadata"])
    if any(isinstance(place, str) for place in places):
        if not all("=" in folder[:-1] for folder in folders[-len(keys) :]):
            return False
        if any(spellings[key.lower()] > 1 for key in keys):
            return False
    return spellings["_metadata"] == 1 and all(
        spellings[part.schema.field(place).name.lower()] == 1 and _spark_has(part.stored_type(place))
        for place in places
        if isinstance(place, int)
    )


def _spark_has(kind: pa.DataType) -> bool:
    if pa.types.is_timestamp(kind):
        return kind.unit != "ns"
    odd = (pa.types.is_time, pa.types.is_duration, pa.types.is_float16, pa.types.is_decimal256)
    return not any(test(kind) for test in odd)


def _read_parquet(spark: SparkSession, parts: Sequence[Part], layout: _Layout) -> DataFrame:
    assert layout.fields is not None
    stored = {field: kind for field, kind in zip(layout.fields, layout.types, strict=True) if field}
    stored.update(dict.fromkeys(layout.folders, T.StringType()))
    schema = T.StructType([T.StructField(*item) for item in stored.items()])
    frame = read_parquet(spark, (part.file.url for part in parts), schema, layout.base)
    # Not selectExpr, which takes a name's ${usd} for a variable.
    columns = [F.col(quoted(field)) if field else F.lit(None) for field in layout.fields]
    return frame.select(
        *(column.alias(slot(index)) for index, column in enumerate(columns)),
        _file_name([part.file.name for part in parts], layout.depth).alias(SOURCE),
        F.col("_metadata.row_index").alias(ROW),
        F.expr(NO_PROBLEM),
    )


def _file_name(names: Sequence[str], depth: int) -> Column:
    if len(names) == 1:
        return F.lit(names[0])
    if all(quote(name, safe="/=") == name for name in names):
        return (
            F.col("_metadata.file_name")
            if depth == 1
            else F.substring_index("_metadata.file_path", "/", -depth)
        )
    return F.url_decode(
        F.replace(F.substring_index("_metadata.file_path", "/", -depth), F.lit("+"), F.lit("%2B"))
    )


def _read_in_workers(
    spark: SparkSession,
    parts: Sequence[Part],
    layout: _Layout,
    names: Sequence[str],
    roles: Mapping[str, Role],
) -> DataFrame:
    kinds = [T.StringType() if kind == T.NullType() else kind for kind in layout.types]
    fields = {
        **{slot(i): kind for i, kind in enumerate(kinds)},
        SOURCE: T.StringType(),
        PROBLEM: T.StringType(),
    }
    labels, names, roles, most = list(fields), list(names), dict(roles), _BATCH_ROWS

    def read(numbered: Iterator[tuple[int, Part]]) -> Batches:
        blocks = ((part, block) for _, part in numbered for block in read_part(part, names, roles))
        for part, (columns, problems) in blocks:
            columns = [pa.nulls(len(c), pa.string()) if c.type == pa.null() else c for c in columns]
            source = pa.repeat(part.file.name, len(problems))
            yield from in_slices([pa.RecordBatch.from_arrays([*columns, source, problems], labels)], most)

    return map_parts(spark, parts, read, T.StructType([T.StructField(*item) for item in fields.items()]))


def _common_type(kinds: set[T.DataType], exact: bool) -> T.DataType:
    kinds = kinds - {T.NullType()}
    if len(kinds) <= 1:
        return kinds.pop() if kinds else T.StringType()
    if all(isinstance(kind, T.IntegralType) for kind in kinds):
        return T.LongType()
    if not exact and all(isinstance(kind, (T.IntegralType, *FLOATS)) for kind in kinds):
        return T.DoubleType()
    return T.StringType()


def _is_plain(common: T.DataType, kinds: set[T.DataType]) -> bool:
    """The two differ on calendars and time zones, and in how they write numbers as text."""
    return isinstance(common, T.NumericType | T.BooleanType) or kinds <= {T.StringType(), T.NullType()}


def _converted(column: str, own: T.DataType, common: T.DataType) -> str:
    if own == common:
        return column
    if common == T.StringType():
        return f"{text_sql(column, own)} AS {column}"
    return f"CAST({column} AS {common.simpleString()}) AS {column}"
