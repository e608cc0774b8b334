"""Fills the nightly cap exactly as a queue would, without sorting the records or collecting them.

The queue is by priority, then the cheaper basket, then a hash of the id. A basket that does not fit is
deferred whole, and the queue goes on. Records of one priority and bill form a cell, and all but a few
cells are wholly in or wholly out.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from cate_spark.arrays import Flags

Cell = tuple[int, int]  # priority, bill


def fill(baskets: Mapping[Cell, int], money: int) -> dict[Cell, int]:
    """How many of each cell's records the money reaches."""
    funded = {}
    for priority, bill in sorted(baskets, key=lambda cell: (-cell[0], cell[1])):
        funded[priority, bill] = min(baskets[priority, bill], money // bill)
        money -= funded[priority, bill] * bill
    return funded


@dataclass(frozen=True)
class Limits:
    """For each cell that is not wholly in, the lowest hash that is left out."""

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
