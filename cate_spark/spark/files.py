"""Gets files to the workers that parse them. Spark reads each whole, with its own credentials, and hands it over.

Spark's own readers, set so that a file is read whole or the job fails, whatever the cluster's settings.
"""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import fsspec
import pyarrow as pa
from pyspark.sql import DataFrame, DataFrameReader, SparkSession
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.readers.parquet import ParquetPart
from cate_spark.readers.parts import Part
from cate_spark.spark.batches import Batches
from cate_spark.storage.filesystems import path_of
from cate_spark.storage.locations import TableFile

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


TASK_BYTES = 64 << 20
HANDED_BYTES = (
    176 << 20
)  # of a worker's memory, beyond which a file is read in stretches, if there is a way to
MOST_HANDED_BYTES = 256 << 20  # the JVM and the worker each hold a few copies
_BYTES_TO_OPEN_A_FILE = 1 << 20

# It gets one task's parts. Each has a number, and the numbers rise through the table.
PartsWork = Callable[[Iterator[tuple[int, Part]]], Batches]


def map_files(
    spark: SparkSession,
    files: Sequence[TableFile],
    work: Callable[[Iterator[TableFile]], Batches],
    schema: str | T.StructType,
) -> DataFrame:
    """Returns what `work` makes of each task's files, which it gets with their content."""
    by_path = {path_of(spark_url(file.url)): file for file in files}

    def with_content(batches: Batches) -> Iterator[TableFile]:
        for batch in batches:
            for url, content in zip(batch["path"].to_pylist(), batch["content"], strict=True):
                yield replace(by_path[path_of(url)], content=content.as_buffer())
            del batch, content
            pa.default_memory_pool().release_unused()  # or the next file would come on top of this one's memory

    frame = read_whole_files(spark, (file.url for file in files))
    return frame.mapInArrow(lambda batches: work(with_content(batches)), schema)


def map_parts(
    spark: SparkSession, parts: Sequence[Part], work: PartsWork, schema: str | T.StructType
) -> DataFrame:
    """Returns what `work` makes of each task's parts. A file that cannot be handed over is opened by the workers."""
    stretches = [each for part in parts for each in ([part] if _is_handed(part) else part.split(TASK_BYTES))]
    handed: dict[str, tuple[int, Any]] = {
        part.file.url: (number, part) for number, part in enumerate(stretches) if _is_handed(part)
    }
    tasks = _tasks([(number, part) for number, part in enumerate(stretches) if part.file.url not in handed])

    def of_files(files: Iterator[TableFile]) -> Batches:
        return work((handed[file.url][0], replace(handed[file.url][1], file=file)) for file in files)

    def of_tasks(numbers: Batches) -> Batches:
        return work(each for batch in numbers for task in batch[0].to_pylist() for each in tasks[task])

    frames = (
        [map_files(spark, [part.file for _, part in handed.values()], of_files, schema)] if handed else []
    )
    if tasks or not handed:
        frames.append(spark.range(0, len(tasks), 1, max(len(tasks), 1)).mapInArrow(of_tasks, schema))
    return reduce(lambda above, below: above.union(below), frames)


def _is_handed(part: Part) -> bool:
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


def _tasks(stretches: Sequence[tuple[int, Part]]) -> list[list[tuple[int, Part]]]:
    """Gives each stretch of a large file a task of its own, and lets small files share one."""
    tasks: list[list[tuple[int, Part]]] = []
    room = 0
    for number, part in stretches:
        if room < part.file.size:
            tasks.append([])
            room = TASK_BYTES
        tasks[-1].append((number, part))
        room -= part.file.size + _BYTES_TO_OPEN_A_FILE
    return tasks
