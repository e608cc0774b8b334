"""Fills the nightly cap exactly as a queue would, without sorting the records or collecting them.

The queue is by priority, then the cheaper basket, then a hash of the id. A basket that does not fit is
deferred whole, and the queue goes on. Records of one priority and bill form a cell, and all but a few
cells are wholly in or wholly out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from operator import or_

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cate_spark.arrays import Flags
from cate_spark.nightly.staging import Staged
from cate_spark.spark.batches import Batches
from cate_spark.spark.tables import Table

Cell = tuple[int, int]  # priority, bill
_BUCKET_BITS = 12  # a billion records in one cell leave 250,000 hashes in its boundary bucket


def fill(baskets: Mapping[Cell, int], money: int) -> dict[Cell, int]:
    """How many of each cell's records the money reaches."""
    funded = {}
    for priority, bill in sorted(baskets, key=lambda cell: (-cell[0], cell[1])):
        funded[priority, bill] = min(baskets[priority, bill], money // bill)
        money -= funded[priority, bill] * bill
    return funded


@dataclass(frozen=True)
class Limits:
    """For each cell that is not wholly in, the lowest ticket that is left out."""

    first_out: Mapping[Cell, int]

    def defers(self, staged: pa.RecordBatch) -> Flags:
        deferred = np.zeros(len(staged), bool)
        if self.first_out:
            records = np.flatnonzero(staged["bill"].to_numpy())
            queue = np.column_stack([staged[name].to_numpy()[records] for name in ("priority", "bill")])
            cells, cell_of = np.unique(queue, axis=0, return_inverse=True)
            limits = [self.first_out.get((priority, bill)) for priority, bill in cells.tolist()]
            first_out = pa.array(limits, pa.int64()).take(cell_of.ravel())
            is_out = pc.greater_equal(staged["tie_break_hash"].take(records), first_out).fill_null(False)
            deferred[records] = is_out.to_numpy(zero_copy_only=False)
        return deferred


def with_tie_break_hashes(records: Table) -> Table:
    return records.with_frame(records.frame.withColumn("tie_break_hash", F.xxhash64("key")))


def limits_within(money: int, staged: Staged, baskets: Mapping[Cell, int]) -> Limits:
    short = {cell: count for cell, count in fill(baskets, money).items() if count < baskets[cell]}
    split = {cell: count for cell, count in short.items() if count}
    return Limits(
        dict.fromkeys(short, -(2**63)) | (_first_hashes_out(_queue(staged), split) if split else {})
    )


def _queue(staged: Staged) -> DataFrame:
    def places(_: int, batches: Batches) -> Batches:
        for batch in batches:
            yield batch.select(["priority", "bill", "tie_break_hash"]).filter(pc.greater(batch["bill"], 0))

    return staged.map(places, "priority int, bill long, tie_break_hash long")


def _first_hashes_out(queue: DataFrame, funded: Mapping[Cell, int]) -> dict[Cell, int]:
    """For each split cell, the lowest ticket that is not served: first its bucket, then itself."""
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
