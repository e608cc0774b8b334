"""A faster `mapInArrow` for wide tables.

Spark's Arrow writer works row by row, and pays for every field of every row. Numbers of one type therefore cross
as one array a row, which about halves its time, and become columns again in the worker.

Arrow batches into and out of Spark, in ways that hold on Spark 3.5, Spark 4 and Connect alike.

Refusals that are raised inside Spark's workers.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from cate_spark import errors
from cate_spark.spark.internals import from_arrow_schema

# The message runs to a blank line, or to where the JVM's part of the trace begins.
_REFUSAL = re.compile(
    r"^\s*cate_spark\.errors\.(CateError|ConfigError|DataError): (.*?)(?=\n\s*\n|\n\s+at |\s*\Z)", re.S | re.M
)
_UNREADABLE_FILE = re.compile(
    r"(?:Encountered error while reading file|Could not read footer for file:?) (\S+?)\.?\s"
)


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """On the driver, turns a worker's long trace back into the refusal that caused it."""
    try:
        yield
    except errors.CateError:
        raise
    except Exception as error:
        trace = str(error)
        if refusals := _REFUSAL.findall(trace):
            kind, message = refusals[-1]
            raise getattr(errors, kind)(message) from None
        if unreadable := _UNREADABLE_FILE.search(trace):
            raise errors.DataError(
                f"Spark could not read {unreadable[1]}. It is damaged, or it changed during the run."
            ) from error
        raise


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


_PACKED = (T.IntegralType, T.FloatType, T.DoubleType)


def map_packed(frame: DataFrame, work: Callable[[Batches], Batches], schema: str | T.StructType) -> DataFrame:
    """Returns what `frame.mapInArrow` does. The column names must need no quoting."""
    names, by_type = frame.columns, defaultdict(list)
    for field in frame.schema:
        by_type[field.dataType if isinstance(field.dataType, _PACKED) else field.name].append(field.name)
    packs = list(by_type.values())

    def unpacked(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns: dict[str, pa.Array] = {}
        for pack, cells in zip(packs, batch.columns, strict=True):
            columns.update(zip(pack, _columns(cells, len(pack)) if len(pack) > 1 else [cells], strict=True))
        return pa.RecordBatch.from_arrays([columns[name] for name in names], names)

    def run(batches: Batches) -> Batches:
        return work(map(unpacked, batches))

    def sql(pack: list[str]) -> str:
        return f"array({', '.join(pack)})" if len(pack) > 1 else pack[0]

    return frame.selectExpr(*map(sql, packs)).toDF(*(pack[0] for pack in packs)).mapInArrow(run, schema)


def _columns(rows: pa.ListArray, width: int) -> list[pa.Array]:
    flat, shape = rows.flatten(), (len(rows), width)
    values = np.frombuffer(flat.buffers()[1], f"u{flat.type.bit_width // 8}", flat.offset + len(flat))
    valid = flat.is_valid().to_numpy(zero_copy_only=False).reshape(shape).T.copy()
    buffers = np.packbits(valid, axis=1, bitorder="little"), values[flat.offset :].reshape(shape).T.copy()
    return [
        pa.Array.from_buffers(flat.type, len(rows), [pa.py_buffer(bits), pa.py_buffer(column)])
        for bits, column in zip(*buffers, strict=True)
    ]
