"""A night's statistics, in a form that adds up across batches and tasks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints

_MOST_CAUSES = 100
SAMPLED_KEYS = 1000


@dataclass
class RunStats:
    # Records that were accepted, rejected, explored, kept, carried and left open;
    # the responses that match no order; and the ledger's files that were read.
    rows: Counter[str] = field(default_factory=Counter)
    predictions: Counter[Any] = field(default_factory=Counter)  # from `Target.count_predictions`
    statuses: Counter[str] = field(default_factory=Counter)
    decisions: Counter[str] = field(default_factory=Counter)  # of final records, by band
    wrongly_given: Counter[int] = field(
        default_factory=Counter
    )  # by band, among `rows["compared"]` explored records
    clusters: Counter[int] = field(default_factory=Counter)
    rejects: Counter[tuple[str | None, str]] = field(default_factory=Counter)  # by column and cause
    # The same, with each cell's value in its cause. Only an error on the terminal may quote these.
    rejected_values: Counter[tuple[str | None, str]] = field(default_factory=Counter)

    lines: Counter[tuple[str, str]] = field(default_factory=Counter)  # by product and action
    spend: Counter[str] = field(default_factory=Counter)  # by product
    explore: Counter[str] = field(default_factory=Counter)  # its "orders" and their "spend"
    baskets: Counter[tuple[int, int]] = field(default_factory=Counter)  # by priority and bill
    events: Counter[str] = field(default_factory=Counter)
    amounts: Counter[str] = field(default_factory=Counter)  # by event

    vendor_rows: Counter[tuple[str, str]] = field(default_factory=Counter)  # by product and result
    vendor_faults: Counter[str] = field(default_factory=Counter)  # which also quote the cells
    files_with_errors: Counter[int] = field(default_factory=Counter)  # among the files of responses

    hits: Counter[str] = field(default_factory=Counter)  # by product: records whose bought data is in hand
    answered: Counter[str] = field(default_factory=Counter)  # by product: records that hold it
    no_hits: Counter[str] = field(default_factory=Counter)  # and those of them with no data
    holders: Counter[str] = field(default_factory=Counter)  # by column: records that should have a value
    filled: Counter[str] = field(default_factory=Counter)  # and those that do
    other_levels: Counter[str] = field(default_factory=Counter)
    bins: Counter[int] = field(default_factory=Counter)  # as in Model.history_bins
    sizes: Counter[int] = field(default_factory=Counter)  # numbers, by column and size class

    # A sample of the keys that have no orders, with their draws. `rows["first_orders"]` of them all order tonight.
    new_keys: Counter[str] = field(default_factory=Counter)
    respelled: Counter[tuple[str, str]] = field(default_factory=Counter)  # by new key and the ledger's

    def add(self, other: RunStats) -> None:
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)
        self.rejects = Counter(dict(self.rejects.most_common(_MOST_CAUSES)))
        self.rejected_values = Counter(dict(self.rejected_values.most_common(_MOST_CAUSES)))
        self.vendor_faults = Counter(dict(self.vendor_faults.most_common(_MOST_CAUSES)))
        if other.new_keys:
            self.new_keys = Counter(dict(self.new_keys.most_common(SAMPLED_KEYS)))

    @property
    def incoming(self) -> int:
        return self.rows["accepted"] + self.rows["rejected"] - self.rows["carried"]

    def defer(self, products: pa.DictionaryArray, costs: Ints) -> None:
        """Takes back orders of these products."""
        names, codes = products.dictionary.to_pylist(), products.indices.to_numpy()
        for name, count in totals(names, codes).items():
            self.lines[name, "order"] -= count
            self.lines[name, "deferred"] += count
        self.spend.subtract(totals(names, codes, costs))

    def to_lists(self) -> dict[str, list[Any]]:
        """Returns it in a form that JSON can hold."""
        return {name: list(counts.items()) for name, counts in vars(self).items()}

    @classmethod
    def from_lists(cls, lists: Mapping[str, list[Any]]) -> RunStats:
        counters: dict[str, Any] = {
            name: Counter({tuple(key) if isinstance(key, list) else key: count for key, count in items})
            for name, items in lists.items()
        }
        return cls(**counters)


def totals(names: Sequence[Any], codes: Ints, amounts: Ints | None = None) -> Counter[Any]:
    """How often each name's code occurs, or the exact sum of its amounts."""
    counts = np.bincount(codes, minlength=len(names))
    found = np.flatnonzero(counts).tolist()
    if amounts is None:
        return Counter({names[code]: int(counts[code]) for code in found})
    # In two halves, because the sum of large amounts does not fit 64 bits.
    high, low = np.zeros((2, len(names)), np.int64)
    np.add.at(high, codes, amounts >> 32)
    np.add.at(low, codes, amounts & 0xFFFFFFFF)
    return Counter({names[code]: (int(high[code]) << 32) + int(low[code]) for code in found})
