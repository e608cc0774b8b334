"""A staged table as an Arrow file for each task.

A task returns only its file's name and its statistics. Spark keeps one result for each task, so the files of failed
or repeated attempts are never read.
"""

from __future__ import annotations

import json
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from cate_spark.errors import ConfigError
from cate_spark.io.files import Folder
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.writing import Destination, Writing
from cate_spark.orders.ledger import TableFiles
from cate_spark.spark.batches import Batches
from cate_spark.spark.tables import Table


@dataclass(frozen=True)
class StagedFiles:
    spark: SparkSession
    folder: Folder
    files: tuple[str, ...]

    @classmethod
    def of(
        cls, records: Table, work: Callable[[Batches, RunStats], Batches], folder: Folder
    ) -> tuple[StagedFiles, RunStats]:
        def run(batches: Batches) -> Batches:
            stats = RunStats()
            if file := _write(folder, work(batches, stats)):
                yield pa.RecordBatch.from_pydict({"file": [file], "stats": [stats.to_json()]})

        receipts, total = records.map(run, "file string, stats string").collect(), RunStats()
        files = tuple(receipt.file for receipt in receipts)
        if not set(files) <= set(folder.names()):
            raise ConfigError(
                f"The driver cannot see what executors write to {folder}. Choose shared storage."
            )
        for receipt in receipts:
            total.add(RunStats.from_json(receipt.stats))
        return cls(records.frame.sparkSession, folder, files), total

    def map(self, work: Callable[[Batches], Batches], schema: str) -> DataFrame:
        return self._each_file(lambda _, batches: work(batches), schema)

    def write(self, writing: Writing, destination: Destination, total: RunStats) -> list[TableFiles]:
        def write(number: int, batches: Batches) -> Batches:
            stats = RunStats()
            files = destination.write(number, writing.tables(batches, stats))
            yield pa.RecordBatch.from_pydict({"files": [json.dumps(files)], "stats": [stats.to_json()]})

        receipts = self._each_file(write, "files string, stats string").collect()
        for receipt in receipts:
            total.add(RunStats.from_json(receipt.stats))
        return [json.loads(receipt.files) for receipt in receipts]

    def _each_file(self, work: Callable[[int, Batches], Batches], schema: str) -> DataFrame:
        folder, files = self.folder, self.files

        def run(numbers: Batches) -> Batches:
            for batch in numbers:
                for number in batch["id"].to_pylist():
                    yield from work(number, _read(folder, files[number]))
            # Spark reuses the worker, and its next task needs this memory for NumPy.
            pa.default_memory_pool().release_unused()

        return self.spark.range(len(files), numPartitions=max(1, len(files))).mapInArrow(run, schema)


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
