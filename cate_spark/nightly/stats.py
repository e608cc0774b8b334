"""A night's statistics, in a form that adds up across batches and tasks."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Ints
from cate_spark.features.column import FREE, OTHER
from cate_spark.features.encoder import Encoded
from cate_spark.model import Model
from cate_spark.model.certified_path import DECIDED_BY
from cate_spark.model.decide import FINAL, STATUSES, Decisions
from cate_spark.nightly.scale import count_sizes
from cate_spark.orders.processor import Settlement
from cate_spark.orders.table import EVENTS, HIT
from cate_spark.orders.vendor_answers import RESULTS
from cate_spark.policy.objectives import predicted_classes
from cate_spark.policy.objectives.disagreement import NO_DECISION
from cate_spark.policy.record_state import ACTIONS
from cate_spark.spec import Spec

PROBABILITY_BINS = 20
_MOST_CAUSES = 100
_SAMPLED_KEYS = 1000


@dataclass
class RunStats:
    # Records that were accepted, rejected, flagged, explored, kept, carried and left open; and the expected positives.
    rows: Counter[str] = field(default_factory=Counter)
    probability: Counter[int] = field(default_factory=Counter)  # records by twentieth
    statuses: Counter[str] = field(default_factory=Counter)
    decisions: Counter[str] = field(default_factory=Counter)  # of final records, by band
    decided_by: Counter[str] = field(default_factory=Counter)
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
            self.new_keys = Counter(dict(self.new_keys.most_common(_SAMPLED_KEYS)))

    def sample_new_keys(self, keys: pa.Array, hashes: Ints, is_new: Flags, orders: Flags) -> None:
        """Those that order tonight come first, as they are the ones that could pay twice."""
        draws = (hashes.view(np.uint64) >> np.uint64(2)).astype(np.int64) + (orders.astype(np.int64) << 62)
        lowest = min(self.new_keys.values()) if len(self.new_keys) == _SAMPLED_KEYS else -1
        records = np.flatnonzero(is_new & (draws > lowest))
        records = records[np.argsort(draws[records])[-_SAMPLED_KEYS:]]
        drawn = zip(keys.take(records).to_pylist(), draws[records].tolist(), strict=True)
        self.add(RunStats(Counter(first_orders=int((is_new & orders).sum())), new_keys=Counter(dict(drawn))))

    def add_vendor_rows(self, spec: Spec, answers: pa.StructArray) -> None:
        cases = answers.field("product").to_numpy() * len(RESULTS) + answers.field("result").to_numpy()
        for case, count in zip(*np.unique(cases, return_counts=True), strict=True):
            self.vendor_rows[spec.orderable[case // len(RESULTS)].name, RESULTS[case % len(RESULTS)]] += int(
                count
            )
        self.vendor_faults.update(answers.field("fault").drop_null().to_pylist())

    @property
    def incoming(self) -> int:
        return self.rows["accepted"] + self.rows["rejected"] - self.rows["carried"]

    def defer(self, orders: pa.Table) -> None:
        """Takes back orders, each with a product and a cost."""
        products = orders["product"].combine_chunks().dictionary_encode()
        names, codes = products.dictionary.to_pylist(), products.indices.to_numpy()
        for name, count in _totals(names, codes).items():
            self.lines[name, "order"] -= count
            self.lines[name, "deferred"] += count
        self.spend.subtract(_totals(names, codes, orders["cost"].to_numpy()))

    def to_json(self) -> str:
        return json.dumps({name: list(counts.items()) for name, counts in vars(self).items()})

    @classmethod
    def from_json(cls, text: str) -> RunStats:
        counters: dict[str, Any] = {
            name: Counter({tuple(key) if isinstance(key, list) else key: count for key, count in items})
            for name, items in json.loads(text).items()
        }
        return cls(**counters)


def batch_stats(
    model: Model, batch: Encoded, decisions: Decisions, settled: Settlement, bill: Ints, priority: Ints
) -> RunStats:
    names = [product.name for product in model.spec.orderable]
    lines, is_order = decisions.lines, decisions.lines.is_order
    ordering = pa.table({"priority": priority, "bill": bill}).filter(bill > 0)
    baskets = ordering.group_by(["priority", "bill"], use_threads=False).aggregate([([], "count_all")])
    stats = RunStats(
        rows=Counter(accepted=len(batch)),
        statuses=_totals(STATUSES, decisions.status),
        clusters=_totals(range(len(model.clustering)), decisions.cluster),
        spend=_totals(names, lines.product[is_order], lines.cost[is_order]),
        baskets=Counter({(row["priority"], row["bill"]): row["count_all"] for row in baskets.to_pylist()}),
        events=_totals(EVENTS, settled.events.state),
        amounts=_totals(EVENTS, settled.events.state, settled.amounts),
        hits=_totals(names, _hits_in_hand(settled)),
        bins=Counter(dict(enumerate(batch.histogram().tolist()))),
    )
    stats.add(_decision_stats(model, decisions))
    stats.answered.update(dict(zip(names, batch.held.sum(axis=1).tolist(), strict=False)))
    stats.no_hits.update(dict(zip(names, batch.without_data.sum(axis=1).tolist(), strict=False)))
    cases = _totals(range(len(names) * len(ACTIONS)), lines.product * len(ACTIONS) + lines.standing)
    for case, count in cases.items():
        stats.lines[names[case // len(ACTIONS)], ACTIONS[case % len(ACTIONS)]] += count
    holders = (batch.held & ~batch.no_hit).sum(axis=1)
    for column, values in zip(batch.columns, batch.values, strict=True):
        stats.holders[column.name] = len(batch) if column.product == FREE else int(holders[column.product])
        stats.filled[column.name] = int(np.count_nonzero(values == values))
        if column.is_category:
            stats.other_levels[column.name] = int(np.count_nonzero(values == OTHER))
    stats.sizes = count_sizes(batch.columns, batch.values, [stats.filled[c.name] for c in batch.columns])
    return stats


def _decision_stats(model: Model, decisions: Decisions) -> RunStats:
    stats, is_final = RunStats(), decisions.status == FINAL
    if bands := model.spec.bands:
        stats.decisions = _totals(
            bands.labels, decisions.decision[is_final & (decisions.decision != NO_DECISION)]
        )
    if decisions.decided_by is not None:
        stats.decided_by = _totals(DECIDED_BY, decisions.decided_by[is_final])
        return stats
    binary = len(model.classes) == 2
    probability = decisions.probabilities[:, 1] if binary else decisions.probabilities.max(axis=1)
    twentieths = np.minimum(probability * PROBABILITY_BINS, PROBABILITY_BINS - 1).astype(np.intp)
    flagged = int(predicted_classes(model.spec, decisions.outputs).sum()) if binary else 0
    stats.rows = Counter(expected=probability.sum(), flagged=flagged)
    stats.probability = _totals(range(PROBABILITY_BINS), twentieths)
    return stats


def _hits_in_hand(settled: Settlement) -> Ints:
    order_table = settled.order_table
    latest = order_table.latest(settled.held.shape)[settled.held]
    latest = latest[latest >= 0]
    return order_table.product[latest[order_table.state[latest] == HIT]]


def _totals(names: Sequence[Any], codes: Ints, amounts: Ints | None = None) -> Counter[Any]:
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
