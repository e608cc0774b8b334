"""A faster `mapInArrow` for wide tables.

Spark's Arrow writer works row by row, and pays for every field of every row. Numbers of one type therefore cross
as one array a row, which about halves its time, and become columns again in the worker.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import types as T

from cate_spark.spark.batches import Batches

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
