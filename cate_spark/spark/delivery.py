"""Gets files to the workers that parse them. Spark reads each whole, with its own credentials, and hands it over."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import fsspec
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.io.filesystems import path_of
from cate_spark.io.locations import TableFile
from cate_spark.io.readers.parquet import ParquetPart
from cate_spark.io.readers.parts import Part
from cate_spark.spark.batches import Batches
from cate_spark.spark.files import can_name, read_whole_files, spark_url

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
