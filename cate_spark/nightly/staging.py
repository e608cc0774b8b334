"""The staged table: an Arrow file for each task, which never passes through the JVM.

A task returns only its file's name and its statistics. Spark keeps one result for each task, so the files of failed
or repeated attempts are never read.
"""

from __future__ import annotations

import uuid
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from cate_spark.errors import ConfigError
from cate_spark.io.files import Folder
from cate_spark.nightly.stats import RunStats
from cate_spark.spark.batches import Batches
from cate_spark.spark.tables import Table


@dataclass(frozen=True)
class Staged:
    spark: SparkSession
    url: str
    files: tuple[str, ...]

    def map(self, work: Callable[[int, Batches], Batches], schema: str) -> DataFrame:
        """A task for each file. `work` gets the file's number and its batches."""
        url, files = self.url, self.files

        def run(numbers: Batches) -> Batches:
            for batch in numbers:
                for number in batch["id"].to_pylist():
                    yield from work(number, _read(Folder(url), files[number]))
            # Spark reuses the worker, and its next task needs this memory for NumPy.
            pa.default_memory_pool().release_unused()

        return self.spark.range(len(files), numPartitions=max(1, len(files))).mapInArrow(run, schema)


def stage(
    records: Table, work: Callable[[Batches, RunStats], Batches], folder: Folder
) -> tuple[Staged, RunStats]:
    """Stages what `work` makes of each partition, and sums its statistics."""
    url = folder.url

    def run(batches: Batches) -> Batches:
        stats = RunStats()
        if file := _write(Folder(url), work(batches, stats)):
            yield pa.RecordBatch.from_pydict({"file": [file], "stats": [stats.to_json()]})

    receipts = records.map(run, "file string, stats string").collect()
    files = tuple(receipt.file for receipt in receipts)
    if not set(files) <= set(folder.names()):
        raise ConfigError(f"The driver cannot see what executors write to {folder}. Choose shared storage.")
    total = RunStats()
    for receipt in receipts:
        total.add(RunStats.from_json(receipt.stats))
    return Staged(records.frame.sparkSession, url, files), total


def _write(folder: Folder, batches: Batches) -> str | None:
    if (first := next(batches, None)) is None:
        return None
    name = f"{uuid.uuid4().hex}.arrows"
    options = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
    with (
        folder.open(name, "wb") as stream,
        pa.ipc.new_stream(stream, first.schema, options=options) as writer,
    ):
        for batch in chain([first], batches):
            writer.write_batch(batch)
    return name


def _read(folder: Folder, name: str) -> Batches:
    with folder.open(name, "rb") as stream:
        yield from pa.ipc.open_stream(stream, options=pa.ipc.IpcReadOptions(use_threads=False))
