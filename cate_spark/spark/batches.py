"""Helpers for Python code on the workers of Spark 3.5, 4 or Connect: Arrow batches in and out, and errors back."""

from __future__ import annotations

import re
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import reduce

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import types as T

from cate_spark import errors
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.storage.blobs import to_stream

Batches = Iterator[pa.RecordBatch]

STREAMS = "stream binary"

# The message runs to a blank line, or to where the JVM's part of the trace begins.
_OUR_ERROR = re.compile(
    r"^\s*cate_spark\.errors\.(CateError|ConfigError|DataError): (.*?)(?=\n\s*\n|\n\s+at |\s*\Z)", re.S | re.M
)
_UNREADABLE_FILE = re.compile(
    r"(?:Encountered error while reading file|Could not read footer for file:?) (\S+?)\.?\s"
)
_PACKED_TYPES = (T.IntegralType, T.FloatType, T.DoubleType)


def named_cells(batch: pa.RecordBatch, names: Sequence[str]) -> dict[str, pa.Array]:
    """Returns the batch's columns c0, c1 and so on under these `names`, leaving out any that the batch lacks."""
    columns = dict(zip(batch.schema.names, batch.columns, strict=True))
    return {name: columns[f"c{index}"] for index, name in enumerate(names) if f"c{index}" in columns}


def distribute(spark: SparkSession, table: pa.Table) -> DataFrame:
    """Returns a small Arrow table as a DataFrame of one partition, with its rows in order."""

    def emit(one_row: Batches) -> Batches:
        # A worker that leaves its input unread is not reused.
        for _ in one_row:
            yield from table.to_batches(10_000)

    return spark.range(1, numPartitions=1).mapInArrow(emit, from_arrow_schema(table.schema))


def to_streams(batches: Batches) -> Batches:
    """Yields each batch as one binary value, for a frame of the schema STREAMS. Spark then changes no cell."""
    for batch in batches:
        yield pa.RecordBatch.from_pydict({"stream": [to_stream(batch).to_pybytes()]})


def collect_streams(frame: DataFrame) -> list[pa.Table]:
    """Returns the batches that `to_streams` put in the frame, on the driver."""
    return [pa.ipc.open_stream(pa.py_buffer(row.stream)).read_all() for row in frame.collect()]


def union(frames: Sequence[DataFrame]) -> DataFrame:
    return reduce(lambda above, below: above.union(below), frames)


def after_all_input(output: Batches) -> Batches:
    """Yields a task's output only once all of it is computed, and keeps it in a temporary file until then.

    A worker that writes to the JVM while its own input is backed up can hang, since Linux may drop the TCP
    acknowledgements that reach a full socket. A worker that has read all of its input cannot.
    """
    with tempfile.TemporaryFile() as spill:
        sizes = []
        for batch in output:
            schema = batch.schema
            sizes.append(spill.write(batch.serialize()))
        spill.seek(0)
        for size in sizes:
            yield pa.ipc.read_record_batch(spill.read(size), schema)


def map_packed(frame: DataFrame, work: Callable[[Batches], Batches], schema: str | T.StructType) -> DataFrame:
    """Returns the result of `frame.mapInArrow`, but faster for a wide table. The column names must need no quoting.

    Spark's Arrow writer has a cost for every field of every row. So the numbers of one type are sent as one array per
    row, which about halves the writer's time, and become columns again in the worker.
    """
    names, by_type = frame.columns, defaultdict(list)
    for field in frame.schema:
        by_type[field.dataType if isinstance(field.dataType, _PACKED_TYPES) else field.name].append(
            field.name
        )
    packs = list(by_type.values())

    def unpacked(batch: pa.RecordBatch) -> pa.RecordBatch:
        columns: dict[str, pa.Array] = {}
        for pack, cells in zip(packs, batch.columns, strict=True):
            columns.update(zip(pack, _unpack(cells, len(pack)) if len(pack) > 1 else [cells], strict=True))
        return pa.RecordBatch.from_arrays([columns[name] for name in names], names)

    sql = [f"array({', '.join(pack)})" if len(pack) > 1 else pack[0] for pack in packs]
    packed = frame.selectExpr(*sql).toDF(*(pack[0] for pack in packs))
    return packed.mapInArrow(lambda batches: work(map(unpacked, batches)), schema)


def _unpack(rows: pa.ListArray, width: int) -> list[pa.Array]:
    """Returns a column for each position in these arrays, which all have `width` numbers."""
    flat, shape = rows.flatten(), (len(rows), width)
    values = np.frombuffer(flat.buffers()[1], f"u{flat.type.bit_width // 8}", flat.offset + len(flat))
    valid = flat.is_valid().to_numpy(zero_copy_only=False).reshape(shape).T.copy()
    buffers = np.packbits(valid, axis=1, bitorder="little"), values[flat.offset :].reshape(shape).T.copy()
    return [
        pa.Array.from_buffers(flat.type, len(rows), [pa.py_buffer(bits), pa.py_buffer(column)])
        for bits, column in zip(*buffers, strict=True)
    ]


@contextmanager
def unwrap_worker_errors() -> Iterator[None]:
    """A context for the driver that re-raises a worker's long trace as the CateError that caused it, if one did."""
    try:
        yield
    except errors.CateError:
        raise
    except Exception as error:
        trace = str(error)
        if ours := _OUR_ERROR.findall(trace):
            kind, message = ours[-1]
            raise getattr(errors, kind)(message) from None
        if unreadable := _UNREADABLE_FILE.search(trace):
            raise errors.DataError(
                f"Spark could not read {unreadable[1]}. It is damaged, or it changed during the run."
            ) from error
        raise
