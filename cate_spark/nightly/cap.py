"""Fills the nightly cap exactly as a queue would, without sorting the records or collecting them.

The queue is by priority, then the cheaper basket, then a hash of the id. A basket that does not fit is
deferred whole, and the queue goes on. Records of one priority and bill form a cell, and all but a few
cells are wholly in or wholly out.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping
from functools import reduce
from operator import or_

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from cate_spark.spark.batches import distribute

Cell = tuple[int, int]  # priority, bill
_BUCKET_BITS = 12  # a billion records in one cell leave 250,000 hashes in its boundary bucket


def fill(baskets: Mapping[Cell, int], money: int) -> dict[Cell, int]:
    """How many of each cell's records the money reaches."""
    funded = {}
    for priority, bill in sorted(baskets, key=lambda cell: (-cell[0], cell[1])):
        funded[priority, bill] = min(baskets[priority, bill], money // bill)
        money -= funded[priority, bill] * bill
    return funded


def with_deferrals(staged: DataFrame, baskets: Mapping[Cell, int], money: int) -> DataFrame:
    """Adds `deferred`. The cap must bind: at least one basket is left out."""
    funded = fill(baskets, money)
    short = {cell: count for cell, count in funded.items() if count < baskets[cell]}
    first_out = _first_tickets_out(staged, {cell: count for cell, count in short.items() if count})
    limits = pa.table(
        {
            "priority": pa.array([priority for priority, _ in short], pa.int32()),
            "bill": [bill for _, bill in short],
            "first_out": [first_out.get(cell, -(2**63)) for cell in short],
        }
    )
    joined = staged.join(F.broadcast(distribute(staged.sparkSession, limits)), ["priority", "bill"], "left")
    return joined.withColumn("deferred", F.coalesce(_ticket() >= F.col("first_out"), F.lit(False)))


def _first_tickets_out(staged: DataFrame, funded: Mapping[Cell, int]) -> dict[Cell, int]:
    """For each split cell, the lowest ticket that is not served: first its bucket, then itself."""
    if not funded:
        return {}
    bucket = F.shiftright(_ticket(), 64 - _BUCKET_BITS)
    sizes = staged.where(reduce(or_, map(_in_cell, funded))).groupBy("priority", "bill", bucket).count()
    left, boundary = dict(funded), {}
    for priority, bill, number, size in sorted(sizes.collect()):
        cell = priority, bill
        if cell not in boundary and size > left[cell]:
            boundary[cell] = number
        elif cell not in boundary:
            left[cell] -= size

    on_boundary = reduce(or_, (_in_cell(cell) & (bucket == number) for cell, number in boundary.items()))
    tickets = defaultdict(list)
    for priority, bill, ticket in staged.where(on_boundary).select("priority", "bill", _ticket()).collect():
        tickets[priority, bill].append(ticket)
    return {cell: sorted(tickets[cell])[left[cell]] for cell in funded}


def _ticket() -> Column:
    return F.xxhash64("key")


def _in_cell(cell: Cell) -> Column:
    return (F.col("priority") == cell[0]) & (F.col("bill") == cell[1])
