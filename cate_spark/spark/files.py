"""The functions that get a table's files to Spark's workers. A part is a file, or a piece (stretch) of a large one.

Spark parses a Parquet file itself, or else it hands a file over: it reads the whole file, with its own credentials, and
gives the bytes to a Python worker to parse. A file that is too large for that is opened by the workers, each of which
reads one part. Whatever the cluster's settings, a damaged or missing file fails the job.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import fsspec
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.readers.parquet import ParquetPart
from cate_spark.readers.parts import Part
from cate_spark.spark.batches import Batches, union
from cate_spark.storage.filesystems import path_of
from cate_spark.storage.locations import TableFile

_STRICT = {"ignoreCorruptFiles": "false", "ignoreMissingFiles": "false"}
# Files not written by Spark use Arrow's Gregorian calendar. Without this, Spark 3.5 refuses their dates before 1582.
_CALENDAR = {"datetimeRebaseMode": "CORRECTED", "int96RebaseMode": "CORRECTED"}
TASK_BYTES = 64 << 20
HANDED_BYTES = 176 << 20  # a file that needs more of a worker's memory is read in parts, if it can be
MOST_HANDED_BYTES = 256 << 20  # if workers cannot open the file; the JVM and a worker each hold a few copies
_BYTES_TO_OPEN_A_FILE = 1 << 20

NumberedPart = tuple[int, Part]  # a part, with its position among the table's parts
PartsWork = Callable[[Iterator[NumberedPart]], Batches]  # what a task does with its parts


def read_parquet(
    spark: SparkSession, urls: Iterable[str], schema: T.StructType | None = None, base: str = ""
) -> DataFrame:
    """Returns the files as a DataFrame. A `schema` saves a job, and partition folders below `base` become columns."""
    reader = spark.read.options(**_STRICT, **_CALENDAR, **({"basePath": spark_url(base)} if base else {}))
    return (reader if schema is None else reader.schema(schema)).parquet(*map(_escape_glob, urls))


def read_whole_files(spark: SparkSession, urls: Iterable[str]) -> DataFrame:
    """Returns a DataFrame with the `path` and the `content` of each file."""
    reader = spark.read.options(**_STRICT).format("binaryFile")
    return reader.load(list(map(_escape_glob, urls))).select("path", "content")


def map_files(
    spark: SparkSession,
    files: Sequence[TableFile],
    work: Callable[[Iterator[TableFile]], Batches],
    schema: str | T.StructType,
) -> DataFrame:
    """Returns a DataFrame of the batches that `work` yields. Each task gives it files with `content` loaded."""
    by_path = {path_of(spark_url(file.url)): file for file in files}

    def with_content(batches: Batches) -> Iterator[TableFile]:
        for batch in batches:
            for url, content in zip(batch["path"].to_pylist(), batch["content"], strict=True):
                yield replace(by_path[path_of(url)], content=content.as_buffer())
            del batch, content
            pa.default_memory_pool().release_unused()  # free this file's memory before the next is read

    frame = read_whole_files(spark, (file.url for file in files))
    return frame.mapInArrow(lambda batches: work(with_content(batches)), schema)


def map_parts(
    spark: SparkSession, parts: Sequence[Part], work: PartsWork, schema: str | T.StructType
) -> DataFrame:
    """Returns a DataFrame of the batches that `work` yields for each task's parts, whether handed over or not."""
    stretches = [each for part in parts for each in ([part] if _is_handed(part) else part.split(TASK_BYTES))]
    handed: dict[str, tuple[int, Any]] = {
        part.file.url: (number, part) for number, part in enumerate(stretches) if _is_handed(part)
    }
    tasks = _tasks([(number, part) for number, part in enumerate(stretches) if part.file.url not in handed])

    def of_files(files: Iterator[TableFile]) -> Batches:
        return work((handed[file.url][0], replace(handed[file.url][1], file=file)) for file in files)

    def of_tasks(numbers: Batches) -> Batches:
        return work(each for batch in numbers for task in batch[0].to_pylist() for each in tasks[task])

    handed_files = [part.file for _, part in handed.values()]
    frames = [map_files(spark, handed_files, of_files, schema)] if handed else []
    if tasks or not handed:
        frames.append(spark.range(0, len(tasks), 1, max(len(tasks), 1)).mapInArrow(of_tasks, schema))
    return union(frames)


def _is_handed(part: Part) -> bool:
    """Returns whether Spark hands the part's file over. Raises DataError if neither Spark nor a worker can read it."""
    file = part.file
    if not (file.through_spark or file.url.startswith("file:") or isinstance(part, ParquetPart)):
        return False  # such as a web address
    if can_name(file) and file.size <= (MOST_HANDED_BYTES if file.through_spark else HANDED_BYTES):
        return True
    try:
        fsspec.get_filesystem_class(file.url.partition(":")[0])
    except (ImportError, ValueError):
        raise DataError(
            f"{file.name} is {file.size >> 20:,} MiB. On this store, the limit for a file that Spark cannot parse "
            f"itself is {MOST_HANDED_BYTES >> 20} MiB. Split it, compress it, or give it as a table:."
            if can_name(file)
            else f"Spark cannot read {file.name}, as its name starts with _ or a dot, or has a colon. Rename it."
        ) from None
    return False


def _tasks(stretches: Sequence[NumberedPart]) -> list[list[NumberedPart]]:
    """Returns the parts for each task. A stretch of a large file has a task of its own, and small files share one."""
    tasks: list[list[NumberedPart]] = []
    room = 0
    for number, part in stretches:
        if room < part.file.size:
            tasks.append([])
            room = TASK_BYTES
        tasks[-1].append((number, part))
        room -= part.file.size + _BYTES_TO_OPEN_A_FILE
    return tasks


def can_name(file: TableFile) -> bool:
    """Returns whether Spark can open the file by its name. Hadoop hides some names, and cannot parse a colon."""
    name = file.name.rpartition("/")[2]
    is_hidden = name.startswith(("_", ".")) or name.endswith("._COPYING_")
    return not is_hidden and ":" not in file.url.split("/", 3)[-1]


def quoted(column: str) -> str:
    return "`" + column.replace("`", "``") + "`"


def spark_url(url: str) -> str:
    """Returns the URL as Spark needs it. On Databricks, some of Python's local folders are `dbfs:` to Spark."""
    if "DATABRICKS_RUNTIME_VERSION" in os.environ:
        return re.sub("^file://(/dbfs(?=/)|(?=/Volumes/))", "dbfs:", url)
    return url


def _escape_glob(url: str) -> str:
    """Returns the URL for Spark's readers, which would otherwise take its * or [ for a pattern."""
    return re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", spark_url(url))
