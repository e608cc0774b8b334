"""A user's table, wherever and however it is saved, as a DataFrame of just the columns that a job needs.

`open_table` returns a `Source`, which knows the table's column names. Its `read` returns a `Table` of some of them.
"""

from __future__ import annotations

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import reduce
from operator import or_
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F
from pyspark.sql import types as T

from cate_spark.conditions.condition import Condition
from cate_spark.config.names import match_names
from cate_spark.config.operations import TextFormat
from cate_spark.data.ids import AS_FRACTION, FRACTION_MARKS
from cate_spark.errors import DataError
from cate_spark.readers.file_table import FileTable
from cate_spark.readers.parts import Part, Role, may_hold_dates
from cate_spark.readers.tables import column_names, open_parts
from cate_spark.spark.batches import STREAMS, collect_streams, map_packed, to_streams
from cate_spark.spark.catalog import CATALOG_PREFIX, name_and_snapshot, pinned, read_table
from cate_spark.spark.conditions import answer_conditions, any_filled_sql, from_date_format
from cate_spark.spark.internals import to_arrow_schema
from cate_spark.spark.scans import NO_PROBLEM, NO_ROW, PROBLEM, ROW, SOURCE, scan, slot
from cate_spark.storage.locations import fingerprint_files


def open_table(spark: SparkSession, location: str, expected: Sequence[str], text: TextFormat) -> Source:
    """Returns a `Source` for a file, folder, glob or `table:catalog.name`. `expected` names locate the header row."""
    if not location.startswith(CATALOG_PREFIX):
        return FileSource(spark, location, open_parts(location, expected, text))
    return _open_pinned_catalog_table(spark, location, text.date_format)


def open_folders(spark: SparkSession, name: str, folders: Sequence[str]) -> Source:
    """Returns Parquet folders as one `Source`. Read it only through `Table.frame`, as file names may repeat."""
    return FileSource(
        spark, name, [part for folder in folders for part in open_parts(folder, (), TextFormat())]
    )


def from_frame(frame: DataFrame) -> Source:
    return _FrameSource(frame, "DataFrame")


def fingerprint(spark: SparkSession, location: str) -> dict[str, Any]:
    """Returns the table's `location`, `files` and `bytes`, and a `digest` that stays equal while it is unchanged."""
    if location.startswith(CATALOG_PREFIX):
        return _open_pinned_catalog_table(spark, location).fingerprint()
    return fingerprint_files(location)


def _open_pinned_catalog_table(
    spark: SparkSession, location: str, date_format: str | None = None
) -> _FrameSource:
    name, snapshot = name_and_snapshot(location := pinned(spark, location))
    return _FrameSource(read_table(spark, location), CATALOG_PREFIX + name, date_format, snapshot)


class Source(ABC):
    """An open table, of files or in a catalog. Its `columns` are known, and none of its rows has been read."""

    def __init__(self, location: str, columns: Sequence[str]) -> None:
        self.location = location
        self.columns = tuple(columns)

    def read(
        self,
        names: Sequence[str],
        verbatim: Collection[str] = (),
        conditions: Mapping[str, str] | None = None,
        pools: Sequence[Sequence[str]] = (),
        roles: Mapping[str, Role] = {},
    ) -> Table:
        """Returns a `Table` of those `names` that exist, and a boolean column per `conditions` entry (name: SQL).

        Each of `pools` is a group of columns that is merged into one, named as the first: true where any has a value,
        else null. `verbatim` names the id columns, and `roles` marks other columns that hold codes, not quantities.
        """
        found = match_names(names, self.columns)
        pools = [kept for pool in pools if (kept := [name for name in pool if name in found])]
        merged = {name for pool in pools for name in pool[1:]}
        present = tuple(name for name in names if name in found and name not in merged)
        labels = {name: f"c{index}" for index, name in enumerate(present)}
        pooled = {labels[pool[0]]: [found[name] for name in pool] for pool in pools}
        single = {label: found[name] for name, label in labels.items() if label not in pooled}

        parsed = {alias: Condition(sql, self.columns) for alias, sql in (conditions or {}).items()}
        mentioned = [name for condition in parsed.values() for name in condition.names]
        needed = list(dict.fromkeys([*found.values(), *mentioned]))
        slots = {name: slot(index) for index, name in enumerate(needed)}
        roles = {**roles, **dict.fromkeys(verbatim, "id")}
        roles = {spelling: roles[name] for name, spelling in match_names(roles, needed).items()}
        frame = self._scan(needed, roles)
        exact = {name for name, role in roles.items() if role == "exact"}
        frame, answers = answer_conditions(frame, list(parsed.values()), slots, exact)

        kinds = {field.name: field.dataType for field in frame.schema}
        sql = {label: slots[name] for label, name in single.items()}
        sql |= {label: any_filled_sql([slots[n] for n in pool], kinds) for label, pool in pooled.items()}
        frame = frame.selectExpr(*(sql[label] for label in labels.values()), SOURCE, ROW, PROBLEM, *answers)
        frame = frame.toDF(*labels.values(), "source", "row", "problem", *parsed)
        return Table(frame, present)

    @property
    def files(self) -> FileTable | None:
        """The same table as files that workers can parse, or None if it is not stored as files."""
        return None

    def unchanged(self, names: Sequence[str]) -> AbstractContextManager[None]:
        """Returns a context that raises a DataError if these columns change meanwhile. Only catalog tables check."""
        return nullcontext()

    @abstractmethod
    def _scan(self, names: Sequence[str], roles: Mapping[str, Role]) -> DataFrame:
        """Returns a DataFrame of these columns, then each row's file, row number and any read error."""


class FileSource(Source):
    """A table that is stored as files."""

    def __init__(self, spark: SparkSession, location: str, parts: Sequence[Part]) -> None:
        super().__init__(location, column_names(parts))
        self._spark = spark
        self._parts = parts

    @property
    def files(self) -> FileTable:
        """The same table as files that workers can parse."""
        return FileTable(self.location, (), TextFormat(), self._parts)

    def _scan(self, names: Sequence[str], roles: Mapping[str, Role]) -> DataFrame:
        return scan(self._spark, self._parts, names, roles)


class _FrameSource(Source):
    """A catalog table, or a DataFrame that the caller made."""

    def __init__(
        self, frame: DataFrame, location: str, date_format: str | None = None, snapshot: int | None = None
    ) -> None:
        super().__init__(location, [name.strip() for name in frame.columns])
        self._date_format, self._snapshot = date_format, snapshot
        self._types = [field.dataType for field in frame.schema]
        self._frame = frame.toDF(*(f"__in{index}" for index in range(len(self.columns))))

    def fingerprint(self) -> dict[str, Any]:
        """Returns a fingerprint of the rows, in any order: a view has no files, and a compacted table has new ones."""
        digest = self._hash_of_rows(self.columns)
        facts: dict[str, Any] = {"location": self.location, "files": None, "bytes": None, "digest": digest}
        return facts if self._snapshot is None else facts | {"snapshot": self._snapshot}

    @contextmanager
    def unchanged(self, names: Sequence[str]) -> Iterator[None]:
        """Raises a DataError on leaving the context if these columns changed. A snapshot needs no check."""
        watched = list(match_names(names, self.columns).values()) if self._snapshot is None else []
        before = watched and self._hash_of_rows(watched)
        try:
            yield
        finally:  # also after a failure, which a table that changed would explain
            if watched and self._hash_of_rows(watched) != before:
                raise DataError(
                    f"{self.location} changed during the run. Run again once it has been written."
                )

    def _hash_of_rows(self, names: Collection[str]) -> str:
        # The hash ignores nulls, so (1, null) and (null, 1) need telling apart.
        cells = [
            f"{name} IS NULL, " + (f"to_json({name})" if "map<" in kind.simpleString() else name)
            for name, kind, own in zip(self._frame.columns, self._types, self.columns, strict=True)
            if own in names
        ]
        totals = self._frame.selectExpr("count(*)", f"sum(CAST(xxhash64({', '.join(cells)}) AS DECIMAL(38)))")
        content = repr((self.columns, [str(total) for total in totals.collect()[0]]))
        return hashlib.sha256(content.encode()).hexdigest()

    def _scan(self, names: Sequence[str], roles: Mapping[str, Role]) -> DataFrame:
        positions = {name: position for position, name in enumerate(self.columns)}
        columns, dates = [], {}
        for index, name in enumerate(names):
            label, kind = slot(index), self._types[positions[name]]
            cells = "CAST(NULL AS STRING)" if kind == T.NullType() else f"__in{positions[name]}"
            columns.append(f"{cells} AS {label}")
            if self._date_format and kind == T.StringType() and may_hold_dates(roles.get(name)):
                dates[label] = from_date_format(label, self._date_format)
        frame = self._frame.selectExpr(*columns, NO_ROW, NO_PROBLEM)
        return frame.withColumns({**dates, SOURCE: F.lit(self.location.removeprefix(CATALOG_PREFIX))})


@dataclass(frozen=True)
class Table:
    """Some columns of a user's table, in a DataFrame under the labels c0..cN, in the order of their `names`.

    The frame also has `source` and `row`, which are a row's file and its number there; `problem`, which is null or why
    the row cannot be read; and a boolean for each condition. Callers may filter and join it, and add and drop columns.
    """

    frame: DataFrame
    names: tuple[str, ...]

    def column(self, name: str) -> Column:
        return F.col(f"c{self.names.index(name)}")

    def collect(self) -> pa.Table:
        """Returns the whole table on the driver, with every value exact. It must be small enough."""
        tables = collect_streams(map_packed(self.frame, to_streams, STREAMS))
        return pa.concat_tables(tables) if tables else to_arrow_schema(self.frame.schema).empty_table()

    def with_frame(self, frame: DataFrame) -> Table:
        return replace(self, frame=frame)


def id_key(table: Table, name: str) -> Column:
    """Returns the key by which ids are matched, in which 7, 7.0 and " 7" are equal, and an empty id is null.

    It is the rule of `data/ids.py`, applied in the JVM so that ids are joined with no trip through Python.
    """
    column, kind = table.column(name), table.frame.schema[table.names.index(name)].dataType
    if isinstance(kind, T.BinaryType):
        return F.hex(column)
    text = F.trim(column.cast("string"))
    if isinstance(kind, T.IntegralType):
        return text
    # The cheap test for FRACTION_MARKS lets plain ids skip the regular expression.
    is_fraction = reduce(or_, map(text.contains, FRACTION_MARKS)) & text.rlike(AS_FRACTION)
    whole = F.when(text.cast("double") % 1 == 0, text.cast("decimal(38,0)").cast("string")).otherwise(text)
    is_filled = ~F.isnan(column) if isinstance(kind, T.FractionalType) else text != ""
    return F.when(is_fraction, whole).when(is_filled, text)
