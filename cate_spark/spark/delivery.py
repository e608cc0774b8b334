"""Gets a table's files to the workers that parse them: each opens its own, or is handed it by Spark."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import reduce
from typing import Any

import fsspec
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from cate_spark.errors import DataError
from cate_spark.io.filesystems import path_of
from cate_spark.io.locations import TableFile
from cate_spark.io.readers.parts import Part
from cate_spark.spark.batches import Batches
from cate_spark.spark.files import read_whole_files

TASK_BYTES = 64 << 20
MOST_HANDED_BYTES = 256 << 20  # the JVM and the worker each hold a few copies
_BYTES_TO_OPEN_A_FILE = 1 << 20

Read = Callable[[Part], Batches]


def map_parts(spark: SparkSession, parts: Sequence[Part], read: Read, schema: T.StructType) -> DataFrame:
    handed = [part for part in parts if _is_handed(part.file)]
    opened = [part for part in parts if not _is_handed(part.file)]
    frames = [way(spark, own, read, schema) for way, own in ((_handed, handed), (_opened, opened)) if own]
    return reduce(lambda above, below: above.union(below), frames)


def _is_handed(file: TableFile) -> bool:
    if not file.through_spark:
        return False
    is_hidden = file.name.rpartition("/")[2].startswith(("_", "."))
    if file.size <= MOST_HANDED_BYTES and not is_hidden:
        return True
    try:
        fsspec.get_filesystem_class(file.url.partition(":")[0])
    except (ImportError, ValueError):
        raise DataError(
            f"Spark passes over {file.name}, as its name starts with _ or a dot. Rename it."
            if is_hidden
            else f"{file.name} is {file.size >> 20:,} MiB. On this store, the limit for a file that Spark cannot parse "
            f"itself is {MOST_HANDED_BYTES >> 20} MiB. Split it, compress it, or give it as a table:."
        ) from None
    return False


def _handed(spark: SparkSession, parts: Sequence[Any], read: Read, schema: T.StructType) -> DataFrame:
    by_path = {path_of(part.file.url): part for part in parts}

    def run(files: Batches) -> Batches:
        for batch in files:
            for url, content in zip(batch["path"].to_pylist(), batch["content"], strict=True):
                part = by_path[path_of(url)]
                yield from read(replace(part, file=replace(part.file, content=content.as_py())))

    return read_whole_files(spark, (part.file.url for part in parts)).mapInArrow(run, schema)


def _opened(spark: SparkSession, parts: Sequence[Part], read: Read, schema: T.StructType) -> DataFrame:
    tasks = _tasks(parts)

    def run(numbers: Batches) -> Batches:
        for part in (part for batch in numbers for task in batch[0].to_pylist() for part in tasks[task]):
            yield from read(part)

    return spark.range(0, len(tasks), 1, max(len(tasks), 1)).mapInArrow(run, schema)


def _tasks(parts: Sequence[Part]) -> list[list[Part]]:
    """Large files are shared between tasks, and small files share a task."""
    tasks: list[list[Part]] = []
    room = 0
    for part in parts:
        for stretch in part.split(TASK_BYTES):
            if room < part.file.size:
                tasks.append([])
                room = TASK_BYTES
            tasks[-1].append(stretch)
            room -= part.file.size + _BYTES_TO_OPEN_A_FILE
    return tasks
