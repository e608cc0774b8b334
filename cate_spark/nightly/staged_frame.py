"""A staged table as a DataFrame on the executors' disks, with a whole Arrow batch in each row."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from dataclasses import dataclass

import pyarrow as pa
from pyspark import StorageLevel
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.io.files import Folder
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.writing import Destination, Writing
from cate_spark.orders.commits import Digests
from cate_spark.orders.ledger import TableFiles
from cate_spark.orders.runs import part_names
from cate_spark.spark.batches import Batches, from_bytes, to_bytes
from cate_spark.spark.internals import from_arrow_schema, to_arrow_schema
from cate_spark.spark.tables import Table

_ROWS = "name string, content binary"
_STAGED, _STATS = "staged", "stats"  # the names of rows, beside those of the run's tables


@dataclass(frozen=True)
class StagedFrame:
    frame: DataFrame
    cleanup: ExitStack

    @classmethod
    def of(
        cls, records: Table, work: Callable[[Batches, RunStats], Batches], cleanup: ExitStack
    ) -> tuple[StagedFrame, RunStats]:
        def run(batches: Batches) -> Batches:
            stats = RunStats()
            return _rows(((_STAGED, batch) for batch in work(batches, stats)), stats)

        total = RunStats()
        return cls(_keep(records.map(run, _ROWS), total, cleanup), cleanup), total

    def map(self, work: Callable[[Batches], Batches], schema: str) -> DataFrame:
        return _named(self.frame, _STAGED).mapInArrow(lambda rows: work(from_bytes(rows, "content")), schema)

    def write(self, writing: Writing, destination: Destination, total: RunStats) -> list[TableFiles]:
        def run(batches: Batches) -> Batches:
            stats = RunStats()
            return _rows(writing.tables(batches, stats), stats)

        tables, empty = _keep(self.map(run, _ROWS), total, self.cleanup), writing.empty_tables()
        names = {row.name for row in tables.select("name").distinct().collect()} - {_STATS}
        return [
            {n: _write(_named(tables, n), empty[n].schema, destination.folders[n]) for n in sorted(names)}
        ]


def _rows(named: Iterable[tuple[str, pa.RecordBatch | pa.Table]], stats: RunStats) -> Batches:
    for name, rows in named:
        yield pa.RecordBatch.from_pydict({"name": [name], "content": [to_bytes(rows, "lz4")]})
    yield pa.RecordBatch.from_pydict({"name": [_STATS], "content": [stats.to_json().encode()]})


def _keep(frame: DataFrame, total: RunStats, cleanup: ExitStack) -> DataFrame:
    """Computes it, and adds its tasks' statistics to `total`. What a lost executor held is computed again."""
    cleanup.callback(frame.persist(StorageLevel.DISK_ONLY).unpersist)
    for row in _named(frame, _STATS).collect():
        total.add(RunStats.from_json(bytes(row.content).decode()))
    return frame


def _named(frame: DataFrame, name: str) -> DataFrame:
    return frame.where(F.col("name") == name).select("content")


def _write(contents: DataFrame, schema: pa.Schema, folder: Folder) -> Digests:
    labels = [f"c{index}" for index in range(len(schema))]
    kinds = (kind.value_type if pa.types.is_dictionary(kind) else kind for kind in schema.types)
    in_spark = from_arrow_schema(pa.schema(zip(labels, kinds, strict=True)), prefer_timestamp_ntz=True)
    in_arrow = to_arrow_schema(in_spark)

    def rows(batches: Batches) -> Batches:
        for batch in from_bytes(batches, "content"):
            yield from pa.table(batch.columns, labels).cast(in_arrow).to_batches()

    contents.mapInArrow(rows, in_spark).toDF(*schema.names).write.parquet(folder.url)
    sizes = folder.sizes()
    return {name: sizes[name] for name in part_names(folder)}
