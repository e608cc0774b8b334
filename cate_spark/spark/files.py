"""Spark's own readers, set so that a file is read whole or the job fails, whatever the cluster's settings."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable

from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import types as T

from cate_spark.io.locations import TableFile

_STRICT = {"ignoreCorruptFiles": "false", "ignoreMissingFiles": "false"}
# For files that Spark did not write, and that so have Arrow's calendar. Spark 3.5 would refuse a date before 1582.
_CALENDAR = {"datetimeRebaseMode": "CORRECTED", "int96RebaseMode": "CORRECTED"}


def read_parquet(
    spark: SparkSession, urls: Iterable[str], schema: T.StructType | None = None, base: str = ""
) -> DataFrame:
    """With a schema given, no job is run to infer it. Folders below `base` give columns."""
    reader = _reader(spark).options(**_CALENDAR, **({"basePath": spark_url(base)} if base else {}))
    return (reader if schema is None else reader.schema(schema)).parquet(*map(_pattern, urls))


def read_whole_files(spark: SparkSession, urls: Iterable[str]) -> DataFrame:
    return _reader(spark).format("binaryFile").load(list(map(_pattern, urls))).select("path", "content")


def can_name(file: TableFile) -> bool:
    """Returns whether Spark can be given the file. Hadoop hides some names, and cannot parse a colon."""
    name = file.name.rpartition("/")[2]
    return not (
        name.startswith(("_", ".")) or name.endswith("._COPYING_") or ":" in file.url.split("/", 3)[-1]
    )


def quoted(column: str) -> str:
    return "`" + column.replace("`", "``") + "`"


def spark_url(url: str) -> str:
    """Databricks shows its storage to Python as local folders, which its Spark may not read as such."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return re.sub("^file://(/dbfs(?=/)|(?=/Volumes/))", "dbfs:", url)
    return url


def _reader(spark: SparkSession) -> DataFrameReader:
    return spark.read.options(**_STRICT)


def _pattern(url: str) -> str:
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", spark_url(url))
