"""Fills the nightly cap exactly as a queue would, without sorting the records or collecting them.

The queue is by priority, then the cheaper basket, then a hash of the id. A basket that does not fit is
deferred whole, and the queue goes on. Records of one priority and bill form a cell, and all but a few
cells are wholly in or wholly out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from cate_spark.arrays import Flags, Ints
from cate_spark.model.decide import Decisions
from cate_spark.policy.plan_lines import EXPLORE, REQUIRED

Cell = tuple[int, int]  # priority, bill
# From the number of records that each split cell can serve, to the lowest hash that it cannot.
FirstHashesOut = Callable[[Mapping[Cell, int]], dict[Cell, int]]


_PRIORITY_STEPS = 64  # per doubling of the gain per money
_BASIS_PRIORITY = 1 << 20  # times the basis; above any gain
_SPARK_SEED = 42  # of its `xxhash64`
_LOWEST_HASH = -(2**63)


def bills_and_priorities(decisions: Decisions, size: int, records: Ints) -> tuple[Ints, Ints]:
    """What each record orders tonight, and its place in the queue. `decisions` are of these `records`."""
    lines = decisions.lines
    ordering = records[lines.record[lines.is_order]]
    bill, gain = np.zeros(size, np.int64), np.zeros(size)
    np.add.at(bill, ordering, lines.cost[lines.is_order])
    gain[records] = decisions.gain
    priority = np.round(_PRIORITY_STEPS * np.log2(np.maximum(gain / np.maximum(bill, 1), 1e-30))).astype(
        np.int32
    )
    for basis in (EXPLORE, REQUIRED):
        priority[ordering[lines.basis[lines.is_order] == basis]] = basis * _BASIS_PRIORITY
    return bill, priority


def queue_of(decisions: Decisions, keys: pa.Array) -> pa.RecordBatch:
    """Each record's `priority`, `bill` and `tie_break_hash`. The hash is the one that Spark gives the same key."""
    bill, priority = bills_and_priorities(decisions, len(keys), np.arange(len(keys)))
    hashes = [xxhash.xxh64_intdigest(key, _SPARK_SEED) for key in keys.cast(pa.binary()).to_pylist()]
    columns = {
        "priority": priority,
        "bill": bill,
        "tie_break_hash": np.array(hashes, np.uint64).view(np.int64),
    }
    return pa.RecordBatch.from_pydict(columns)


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

    @classmethod
    def within(cls, money: int, baskets: Mapping[Cell, int], first_hashes_out: FirstHashesOut) -> Limits:
        """The limits at which the money runs out. `baskets` counts the records of each cell."""
        short = {cell: count for cell, count in fill(baskets, money).items() if count < baskets[cell]}
        split = {cell: count for cell, count in short.items() if count}
        return cls(dict.fromkeys(short, _LOWEST_HASH) | (first_hashes_out(split) if split else {}))

    @classmethod
    def of_queue(cls, money: int, queue: pa.RecordBatch) -> Limits:
        """The limits for a queue that is in memory."""
        hashes = defaultdict(list)
        for priority, bill, tie_break_hash in zip(*queue.to_pydict().values(), strict=True):
            if bill:
                hashes[priority, bill].append(tie_break_hash)
        sizes = {cell: len(own) for cell, own in hashes.items()}
        return cls.within(
            money, sizes, lambda funded: {cell: sorted(hashes[cell])[n] for cell, n in funded.items()}
        )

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
