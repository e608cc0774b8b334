"""Finds, on the cluster, the record at which the nightly cap's money runs out."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import partial, reduce
from operator import or_

import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cate_spark.orders.cap import Cell, Limits
from cate_spark.spark.batches import Batches

QUEUE = "priority int, bill long, tie_break_hash long"

_BUCKET_BITS = 12  # a billion records in one cell leave 250,000 hashes in its boundary bucket


def limits_within(money: int, queue: DataFrame) -> Limits:
    """The limits for a frame of the QUEUE's columns."""
    baskets = {
        (priority, bill): n for priority, bill, n in queue.groupBy("priority", "bill").count().collect()
    }
    return Limits.within(money, baskets, partial(_first_hashes_out, queue))


def queued(batches: Batches) -> Batches:
    """The QUEUE's columns, of the records that order anything."""
    for batch in batches:
        yield batch.select(["priority", "bill", "tie_break_hash"]).filter(pc.greater(batch["bill"], 0))


def _first_hashes_out(queue: DataFrame, funded: Mapping[Cell, int]) -> dict[Cell, int]:
    """For each split cell, the lowest hash that is not served: first its bucket, then itself."""
    bucket = F.shiftright("tie_break_hash", 64 - _BUCKET_BITS)
    sizes = queue.where(reduce(or_, map(_in_cell, funded))).groupBy("priority", "bill", bucket).count()
    left, boundary = dict(funded), {}
    for priority, bill, number, size in sorted(sizes.collect()):
        cell = priority, bill
        if cell not in boundary and size > left[cell]:
            boundary[cell] = number
        elif cell not in boundary:
            left[cell] -= size

    on_boundary = reduce(or_, (_in_cell(cell) & (bucket == number) for cell, number in boundary.items()))
    hashes = defaultdict(list)
    for priority, bill, tie_break_hash in queue.where(on_boundary).collect():
        hashes[priority, bill].append(tie_break_hash)
    return {cell: sorted(hashes[cell])[left[cell]] for cell in funded}


def _in_cell(cell: Cell) -> Column:
    return (F.col("priority") == cell[0]) & (F.col("bill") == cell[1])
