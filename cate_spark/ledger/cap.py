"""The nightly cap on spend: which records' orders for data it pays for, and which it defers to a later night.

A record's basket is the set of its orders tonight, and its bill is their cost. Records queue by priority, then by the
lower bill, then by a hash of the id. A basket that does not fit is deferred whole, and the queue goes on. Its priority
rises as it waits. The queue is never sorted: records of equal priority and bill form a cell, and only in the few partly
funded cells do hashes matter.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.data.ids import key_hashes
from cate_spark.model.model import Decisions
from cate_spark.policy.routing import EXPLORE, REQUIRED

Cell = tuple[int, int]  # priority, bill
# Takes the number of funded records in each partly funded cell, and returns the lowest deferred hash of each.
FirstHashesOut = Callable[[Mapping[Cell, int]], dict[Cell, int]]

_PRIORITY_STEPS = 64  # for each doubling of the expected gain per unit of money
_BASIS_PRIORITY = 1 << 20  # times the code EXPLORE or REQUIRED, so such orders outrank any gain
_MOST_DAYS_WAITED = 4096  # so that no wait outranks a higher basis
_LOWEST_HASH = -(2**63)
_QUEUE_COLUMNS = ["priority", "bill", "tie_break_hash"]


@dataclass(frozen=True)
class Limits:
    """The cap's cut-offs in the queue: for each cell that is not fully funded, the lowest hash that is deferred."""

    first_out: Mapping[Cell, int]

    @classmethod
    def within(cls, money: int, baskets: Mapping[Cell, int], first_hashes_out: FirstHashesOut) -> Limits:
        """Returns the cut-offs at which the money runs out. `baskets` counts the records of each cell."""
        short = {cell: count for cell, count in fill(baskets, money).items() if count < baskets[cell]}
        split = {cell: count for cell, count in short.items() if count}
        return cls(dict.fromkeys(short, _LOWEST_HASH) | (first_hashes_out(split) if split else {}))

    @classmethod
    def of_queue(cls, money: int, queue: pa.RecordBatch) -> Limits:
        """Returns the cut-offs at which the money runs out, for a whole queue that is in memory."""
        return cls.of_quotas(share_out(money, [count_baskets(queue)])[0], queue)

    @classmethod
    def of_quotas(cls, quotas: Mapping[Cell, int], queue: pa.RecordBatch | pa.Table) -> Limits:
        """Returns the cut-offs that fund, in each cell of `quotas`, only that number of the queue's records."""
        first_out = dict.fromkeys(quotas, _LOWEST_HASH)
        priorities, bills, hashes = (np.asarray(queue[name]) for name in _QUEUE_COLUMNS)
        for (priority, bill), count in quotas.items():
            if count:
                own = hashes[(priorities == priority) & (bills == bill)]
                first_out[priority, bill] = int(np.partition(own, count)[count])
        return cls(first_out)

    def defers(self, queue: pa.RecordBatch | pa.Table) -> Flags:
        """Returns whether each record of the queue is deferred."""
        if not self.first_out:
            return np.zeros(len(queue), bool)
        cells, cell_of = _cells(queue)
        is_limited = np.array([cell in self.first_out for cell in cells], bool)
        first_out = np.array([self.first_out.get(cell, 0) for cell in cells], np.int64)
        return is_limited[cell_of] & (np.asarray(queue["tie_break_hash"]) >= first_out[cell_of])


def bills_and_priorities(
    decisions: Decisions, size: int, records: Ints, days_waited: Ints | int = 0
) -> tuple[Ints, Ints]:
    """Returns the bill and the priority of each of `size` records. `decisions` cover those indexed by `records`.

    Each day that a record has waited counts as a doubling of its expected gain.
    """
    lines = decisions.lines
    ordering = records[lines.record[lines.is_order]]
    bill, gain = np.zeros(size, np.int64), np.zeros(size)
    np.add.at(bill, ordering, lines.cost[lines.is_order])
    gain[records] = decisions.gain
    gain_per_money = np.fmax(gain / np.maximum(bill, 1), 1e-30)
    priority = np.round(_PRIORITY_STEPS * np.log2(gain_per_money)).astype(np.int32)
    for basis in (EXPLORE, REQUIRED):  # mandatory orders go first, then those of randomly drawn records
        priority[ordering[lines.basis[lines.is_order] == basis]] = basis * _BASIS_PRIORITY
    return bill, priority + _PRIORITY_STEPS * np.minimum(days_waited, _MOST_DAYS_WAITED, dtype=np.int32)


def queue_of(decisions: Decisions, keys: pa.Array) -> pa.RecordBatch:
    """Returns each record's `priority`, `bill` and `tie_break_hash`."""
    bill, priority = bills_and_priorities(decisions, len(keys), np.arange(len(keys)))
    return pa.record_batch([priority, bill, key_hashes(keys)], _QUEUE_COLUMNS)


def count_baskets(queue: pa.RecordBatch | pa.Table) -> Counter[Cell]:
    """Returns how many records of the queue are in each cell. Those that order nothing are in none."""
    cells, cell_of = _cells(queue)
    counts = np.bincount(cell_of, minlength=len(cells)).tolist()
    return Counter({cell: count for cell, count in zip(cells, counts, strict=True) if cell[1]})


def share_out(money: int, baskets: Sequence[Mapping[Cell, int]]) -> list[dict[Cell, int]]:
    """Returns a {cell: number of records funded} for each bucket of records, leaving out its fully funded cells.

    `baskets` counts each bucket's records by cell. The buckets are rising ranges of the hash that breaks ties, so they
    are funded one after another.
    """
    total: Counter[Cell] = Counter()
    for own in baskets:
        total.update(own)
    left = {cell: count for cell, count in fill(total, money).items() if count < total[cell]}
    quotas = []
    for own in baskets:
        quotas.append({cell: left[cell] for cell, count in own.items() if left.get(cell, count) < count})
        left |= {cell: max(left[cell] - own[cell], 0) for cell in own if cell in left}
    return quotas


def fill(baskets: Mapping[Cell, int], money: int) -> dict[Cell, int]:
    """Returns how many of each cell's records the money pays for. `baskets` counts the records of each cell."""
    funded = {}
    for priority, bill in sorted(baskets, key=lambda cell: (-cell[0], cell[1])):
        funded[priority, bill] = min(baskets[priority, bill], money // bill)
        money -= funded[priority, bill] * bill
    return funded


def _cells(queue: pa.RecordBatch | pa.Table) -> tuple[list[Cell], Ints]:
    """Returns the distinct cells of the queue, and which of them each record is in."""
    priorities, bills = (np.asarray(queue[name]) for name in ("priority", "bill"))
    distinct_bills = pa.array(bills).dictionary_encode()
    packed = priorities.astype(np.int64) << 32 | distinct_bills.indices.to_numpy()
    found = pa.array(packed).dictionary_encode()
    amounts = distinct_bills.dictionary.to_pylist()
    cells = [(cell >> 32, amounts[cell & 0xFFFFFFFF]) for cell in found.dictionary.to_pylist()]
    return cells, found.indices.to_numpy()
