"""Arrow batches into and out of Spark, in ways that hold on Spark 3.5, Spark 4 and Connect alike."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T
from pyspark.sql.pandas.types import from_arrow_schema, to_arrow_schema

Batches = Iterator[pa.RecordBatch]


def named_cells(batch: pa.RecordBatch, names: Sequence[str]) -> dict[str, pa.Array]:
    """A Table's columns by the names that the config gives them."""
    return {name: batch.column(f"c{index}") for index, name in enumerate(names)}


def collect(frame: DataFrame) -> pa.Table:
    """A bounded frame on the driver, with every value exact."""

    def serialise(batches: Batches) -> Batches:
        for batch in batches:
            stream = pa.BufferOutputStream()
            with pa.ipc.new_stream(stream, batch.schema) as writer:
                writer.write_batch(batch)
            yield pa.RecordBatch.from_pydict({"stream": [stream.getvalue().to_pybytes()]})

    rows = frame.mapInArrow(serialise, "stream binary").collect()
    tables = [pa.ipc.open_stream(bytes(row.stream)).read_all() for row in rows]
    return pa.concat_tables(tables) if tables else to_arrow_schema(frame.schema).empty_table()


def distribute(spark: SparkSession, table: pa.Table) -> DataFrame:
    """A bounded table as one partition, in its own order."""

    def emit(one_row: Batches) -> Batches:
        # A worker that leaves its input unread is not reused.
        for _ in one_row:
            yield from table.to_batches(10_000)

    return spark.range(1, numPartitions=1).mapInArrow(emit, from_arrow_schema(table.schema))


def read_parquet(spark: SparkSession, url: str, schema: T.StructType) -> DataFrame:
    """A table of our own. With its schema given, no job is run to infer it."""
    return spark.read.schema(schema).parquet(re.sub(r"[\\*?\[\]{}]", r"\\\g<0>", url))
