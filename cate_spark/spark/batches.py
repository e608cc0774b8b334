"""Arrow batches into and out of Spark, in ways that hold on Spark 3.5, Spark 4 and Connect alike."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from cate_spark.spark.internals import from_arrow_schema

Batches = Iterator[pa.RecordBatch]


def named_cells(batch: pa.RecordBatch, names: Sequence[str]) -> dict[str, pa.Array]:
    """A Table's columns by the names that the config gives them, but for any that were dropped."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return {name: columns[f"c{index}"] for index, name in enumerate(names) if f"c{index}" in columns}


def distribute(spark: SparkSession, table: pa.Table) -> DataFrame:
    """A bounded table as one partition, in its own order."""

    def emit(one_row: Batches) -> Batches:
        # A worker that leaves its input unread is not reused.
        for _ in one_row:
            yield from table.to_batches(10_000)

    return spark.range(1, numPartitions=1).mapInArrow(emit, from_arrow_schema(table.schema))
