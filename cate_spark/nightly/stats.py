"""The statistics of a nightly scoring run, counted batch by batch for the run's checks and its manifest.

Every field is a Counter, so that the statistics add up across batches and tasks. A hit is an order for which the vendor
had data, and a no-hit is one for which it had none. A band is a range of the score that has its own decision.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Ints
from cate_spark.data.column import FREE, OTHER
from cate_spark.data.encoder import EncodedBatch
from cate_spark.ledger.answers import RESULTS, TONIGHT, UNKNOWN
from cate_spark.ledger.orders import CORRECTED, ERROR, EVENTS, HIT, ISSUED, NONE
from cate_spark.ledger.processor import Settlement
from cate_spark.model.model import FINAL, STATUSES, Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.nightly.scale import count_sizes
from cate_spark.nightly.step import RecordStep, StepResult
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import ACTIONS, MISSING

_MOST_CAUSES = 100
_SAMPLED_KEYS = 1000


@dataclass
class RunStats:
    """The counts and sums of some or all of a night's records. Money is in millionths."""

    # Counts of records by what became of them, as `step_stats` names them, and of the rows of the optional tables.
    # Also of responses that match no order, and of the ledger's files that were read.
    rows: Counter[str] = field(default_factory=Counter)
    predictions: Counter[Any] = field(default_factory=Counter)  # from `Target.count_predictions`
    statuses: Counter[str] = field(default_factory=Counter)  # records: final, incomplete or provisional
    decisions: Counter[str] = field(default_factory=Counter)  # of final records, by band
    overrides: Counter[int] = field(default_factory=Counter)  # final records, by the override that decided
    comparison: Counter[Any] = field(default_factory=Counter)  # from `Target.compare_explored`
    clusters: Counter[int] = field(default_factory=Counter)
    rejects: Counter[tuple[str | None, str]] = field(default_factory=Counter)  # by column and cause
    # As `rejects`, but each cause quotes the invalid value. Only an error on the terminal may show these.
    rejected_values: Counter[tuple[str | None, str]] = field(default_factory=Counter)

    lines: Counter[tuple[str, str]] = field(default_factory=Counter)  # wanted products, by name and action
    spend: Counter[str] = field(default_factory=Counter)  # by product
    explore: Counter[str] = field(default_factory=Counter)  # "orders" and "spend" due to exploring
    baskets: Counter[tuple[int, int]] = field(default_factory=Counter)  # records, by priority and cost
    events: Counter[str] = field(default_factory=Counter)  # changes in the state of earlier orders
    amounts: Counter[str] = field(default_factory=Counter)  # money, by kind of event

    vendor_rows: Counter[tuple[str, str]] = field(default_factory=Counter)  # by product and result
    vendor_faults: Counter[str] = field(default_factory=Counter)  # by error text, which quotes the value
    # Of each new vendor's file alone, by its number, the name of one of these fields, and a key of that field.
    vendor_files: Counter[tuple[int, str, Any]] = field(default_factory=Counter)
    files_with_errors: Counter[int] = field(default_factory=Counter)  # among the files of responses

    hits: Counter[str] = field(default_factory=Counter)  # by product: records whose bought data is in hand
    missing: Counter[str] = field(
        default_factory=Counter
    )  # and those whose data is absent for no known reason
    unknown: Counter[str] = field(
        default_factory=Counter
    )  # by column: records that came before it was needed
    blanks: Counter[tuple[int, int, str]] = field(default_factory=Counter)  # from `BlankNoHits.count`
    abandoned: Counter[str] = field(
        default_factory=Counter
    )  # open orders of products that the model has lost
    wanted: Counter[tuple[str, int, int]] = field(default_factory=Counter)  # each `WantedRecord` to recall
    answered: Counter[str] = field(default_factory=Counter)  # by product: records with a hit or no-hit
    no_hits: Counter[str] = field(default_factory=Counter)  # and those of them with no data
    holders: Counter[str] = field(default_factory=Counter)  # by column: records that should have a value
    filled: Counter[str] = field(default_factory=Counter)  # and those that do
    other_levels: Counter[str] = field(default_factory=Counter)  # by column: values of no known category
    bins: Counter[int] = field(default_factory=Counter)  # records by bin of each column, for drift checks
    sizes: Counter[int] = field(default_factory=Counter)  # numeric values, by column and magnitude

    # Sampled ids with no earlier order, each with a random rank. `rows["first_orders"]` counts all such ids that order.
    new_keys: Counter[str] = field(default_factory=Counter)
    unmatched_keys: Counter[str] = field(
        default_factory=Counter
    )  # sampled ids of vendors' rows with no order

    def add(self, other: RunStats) -> None:
        """Adds the other's counts to these, keeping only the commonest causes and a sample of the new keys."""
        for name, counts in vars(other).items():
            getattr(self, name).update(counts)
        self.rejects = Counter(dict(self.rejects.most_common(_MOST_CAUSES)))
        self.rejected_values = Counter(dict(self.rejected_values.most_common(_MOST_CAUSES)))
        self.vendor_faults = Counter(dict(self.vendor_faults.most_common(_MOST_CAUSES)))
        if other.new_keys:
            self.new_keys = Counter(dict(self.new_keys.most_common(_SAMPLED_KEYS)))
        if other.unmatched_keys:
            self.unmatched_keys = Counter(dict(sorted(self.unmatched_keys.items())[:_SAMPLED_KEYS]))

    @property
    def incoming(self) -> int:
        """The number of rows in the incoming table."""
        return self.rows["accepted"] + self.rows["rejected"] - self.rows["carried"] - self.rows["recalled"]

    def defer(self, products: pa.DictionaryArray, costs: Ints) -> None:
        """Counts orders of these products as deferred by the cap, and takes back their costs."""
        names, codes = products.dictionary.to_pylist(), products.indices.to_numpy()
        for name, count in _totals(names, codes).items():
            self.lines[name, "order"] -= count
            self.lines[name, "deferred"] += count
        self.spend.subtract(_totals(names, codes, costs))

    def to_lists(self) -> dict[str, list[Any]]:
        """Returns the statistics in a form that JSON can hold."""
        return {name: list(counts.items()) for name, counts in vars(self).items()}

    @classmethod
    def from_lists(cls, lists: Mapping[str, list[Any]]) -> RunStats:
        counters: dict[str, Any] = {
            name: Counter({tuple(key) if isinstance(key, list) else key: count for key, count in items})
            for name, items in lists.items()
        }
        return cls(**counters)


def step_stats(step: RecordStep, result: StepResult, samples_new_keys: bool) -> RunStats:
    """Returns the statistics of one scored batch. New ids are sampled to spot known ids in a new spelling."""
    stats, row_errors, facts, model = RunStats(), result.row_errors, result.facts, step.model
    is_undecidable = ~facts.is_present | result.closed.needs_cells | result.unknown.lacks_inputs
    records = {
        "kept": result.closed.is_kept,  # they got an earlier result again
        "carried": facts.was_carried & ~facts.is_incoming & ~facts.is_recalled,
        "recalled": facts.is_recalled & ~facts.is_incoming,
        "returned": result.absences.is_back_without_data,
        "changed_without_data": result.closed.needs_cells
        & ~result.by_record(result.decisions.status == FINAL),
        "corrected": result.is_corrected,
        "uncorrected": result.merged.was_uncorrected,
        "to_send_again": result.is_corrected & is_undecidable,
        "explored": result.state.explored,  # they were drawn at random to buy all data
    }
    stats.rows.update({name: int(np.count_nonzero(flags)) for name, flags in records.items()})
    stats.rows.update(
        accepted=len(result.scored) + stats.rows["kept"],
        rejected=len(row_errors.reasons),
        compared=result.compared,
    )
    stats.unknown, stats.blanks = result.unknown.counts, result.blank_counts
    stats.rejects, stats.rejected_values = row_errors.counted(), Counter(row_errors.reasons.values())
    stats.comparison.update(result.comparison)
    _fill_decision_counts(stats, model, result.decisions)
    _add_kept_results(stats, result)
    _fill_order_counts(stats, model, result)
    _fill_abandoned_orders(stats, step, result)
    if step.operations.keep_records:
        _fill_wanted_records(stats, result)
    batch, lacks_inputs = result.decisions.batch, result.unknown.lacks_inputs[result.scored]
    _fill_cell_counts(
        stats, model, batch.take(np.flatnonzero(~lacks_inputs)) if lacks_inputs.any() else batch
    )
    _fill_answer_counts(stats, model, result)
    if samples_new_keys:
        _sample_new_keys(stats, result)
    return stats


def _totals(names: Sequence[Any], codes: Ints, amounts: Ints | None = None) -> Counter[Any]:
    """Returns, by name, how often its index occurs in `codes`, or the exact sum of its `amounts`."""
    counts = np.bincount(codes, minlength=len(names))
    found = np.flatnonzero(counts).tolist()
    if amounts is None:
        return Counter({names[code]: int(counts[code]) for code in found})
    # In two halves, because the sum of large amounts does not fit 64 bits.
    high, low = np.zeros((2, len(names)), np.int64)
    np.add.at(high, codes, amounts >> 32)
    np.add.at(low, codes, amounts & 0xFFFFFFFF)
    return Counter({names[code]: (int(high[code]) << 32) + int(low[code]) for code in found})


def _fill_decision_counts(stats: RunStats, model: Model, decisions: Decisions) -> None:
    stats.statuses = _totals(STATUSES, decisions.status)
    stats.clusters = _totals(range(len(model.clustering)), decisions.cluster)
    decision, labels = decisions.final_decisions(model.spec)
    stats.decisions = _totals(labels, decision[decision != NO_DECISION])
    if decisions.overrides:
        stats.overrides = _totals(
            range(len(decisions.overrides)), decisions.override[decisions.is_overridden]
        )
    stats.predictions = target_for(model.spec).count_predictions(model, decisions)


def _add_kept_results(stats: RunStats, result: StepResult) -> None:
    if kept := stats.rows["kept"]:
        stats.statuses[STATUSES[FINAL]] += kept
        stats.decisions.update(
            result.closed.kept_results.get("decision", pa.nulls(0)).drop_null().to_pylist()
        )


def _fill_abandoned_orders(stats: RunStats, step: RecordStep, result: StepResult) -> None:
    """Counts the orders of vanished products that are pending, or whose data a carried record holds."""
    orders, names = result.facts.orders, result.facts.order_names.products
    if step.changes.vanished:
        is_open = (orders.state == ISSUED) | ((orders.state == HIT) & result.facts.was_carried[orders.record])
        counts = _totals(names, orders.product[is_open])
        stats.abandoned.update({name: counts[name] for name in counts.keys() & step.changes.vanished})


def _fill_wanted_records(stats: RunStats, result: StepResult) -> None:
    """Lists the closed records that can be scored again only with the cells that an earlier run kept."""
    facts, orders = result.facts, result.facts.orders
    is_wanted = (result.closed.needs_cells | (result.is_corrected & ~facts.is_incoming)) & ~facts.was_carried
    if len(records := np.flatnonzero(is_wanted)):
        since, period = np.zeros((2, len(facts)), np.int32)
        np.maximum.at(since, orders.record, np.maximum(orders.issued, orders.corrected_on))
        np.maximum.at(period, orders.record, orders.period)
        keys = facts.keys.take(records).to_pylist()
        stats.wanted.update(zip(keys, since[records].tolist(), period[records].tolist(), strict=True))


def _fill_order_counts(stats: RunStats, model: Model, result: StepResult) -> None:
    names = [product.name for product in model.spec.orderable]
    lines, settlement = result.decisions.lines, result.settlement
    stats.spend = _totals(names, lines.product[lines.is_order], lines.cost[lines.is_order])
    stats.events = _totals(EVENTS, settlement.events.state)
    stats.amounts = _totals(EVENTS, settlement.events.state, settlement.amounts)
    stats.events[CORRECTED] = len(result.match.corrected)
    stats.hits = _totals(names, _hits_in_hand(settlement))
    missing = np.flatnonzero(lines.standing == MISSING)
    products, records = lines.product[missing], result.scored[lines.record[missing]]
    is_explained = result.closed.needs_cells[records] | result.unknown.lacks_columns[products, records]
    is_explained |= (result.facts.is_recalled | result.merged.was_uncorrected)[records]
    stats.missing = _totals(names, products[~is_explained])
    cases = _totals(range(len(names) * len(ACTIONS)), lines.product * len(ACTIONS) + lines.standing)
    for case, count in cases.items():
        stats.lines[names[case // len(ACTIONS)], ACTIONS[case % len(ACTIONS)]] += count


def _fill_cell_counts(stats: RunStats, model: Model, batch: EncodedBatch) -> None:
    for product, held, is_empty in zip(model.spec.products, batch.held, batch.without_data, strict=True):
        stats.answered[product.name] = int(np.count_nonzero(held))
        stats.no_hits[product.name] = int(np.count_nonzero(is_empty))
    holders = [np.count_nonzero(row) for row in batch.held & ~batch.no_hit]
    for column, values in zip(batch.columns, batch.values, strict=True):
        stats.holders[column.name] = len(batch) if column.product == FREE else int(holders[column.product])
        stats.filled[column.name] = int(np.count_nonzero(values == values))
        if column.is_category:
            stats.other_levels[column.name] = int(np.count_nonzero(values == OTHER))
    stats.bins = Counter(dict(enumerate(batch.histogram().tolist())))
    stats.sizes = count_sizes(batch.columns, batch.values, [stats.filled[c.name] for c in batch.columns])


def _fill_answer_counts(stats: RunStats, model: Model, result: StepResult) -> None:
    answers, results = result.facts.answers, result.match.results
    product, event, file = (answers[name].to_numpy() for name in ("product", "event", "file"))
    is_response = product == NONE
    stats.rows["unmatched_responses"] = int((is_response & (results == UNKNOWN)).sum())
    stats.files_with_errors.update(np.unique(file[is_response & (event == ERROR)]).tolist())
    cases = [(each.name, outcome) for each in model.spec.orderable for outcome in RESULTS]
    stats.vendor_rows = _totals(cases, (product * len(RESULTS) + results)[~is_response])
    stats.vendor_faults.update(answers["fault"].drop_null().to_pylist())
    is_unmatched = ~is_response & (results == UNKNOWN) & (answers["content_read"].to_numpy() == TONIGHT)
    keys = answers["key"].filter(is_unmatched).drop_null().unique()
    stats.rows["unmatched_keys"], stats.unmatched_keys = (
        len(keys),
        Counter(keys.sort()[:_SAMPLED_KEYS].to_pylist()),
    )


def _sample_new_keys(stats: RunStats, result: StepResult) -> None:
    """Samples the records that have no earlier order. Those that order tonight come first, as they could pay twice."""
    facts = result.facts
    is_new, orders = ~result.row_errors.refused, np.zeros(len(facts), bool)
    is_new[facts.orders.record] = False
    orders[result.line_orders.record[result.decisions.lines.is_order]] = True
    stats.rows["first_orders"] = int((is_new & orders).sum())
    # The hash's highest bits say which bucket it is in, so the draw is made of the lowest.
    records = np.flatnonzero(is_new)
    draws = (facts.hashes[records] & 0xFFFFFFFFFF) + (orders[records].astype(np.int64) << 40)
    if len(draws) > _SAMPLED_KEYS:
        highest = np.argpartition(draws, -_SAMPLED_KEYS)[-_SAMPLED_KEYS:]
        records, draws = records[highest], draws[highest]
    stats.new_keys = Counter(dict(zip(facts.keys.take(records).to_pylist(), draws.tolist(), strict=True)))


def _hits_in_hand(settlement: Settlement) -> Ints:
    """Returns the product index of each order that was a hit and whose data is still available to its record."""
    orders, held = settlement.order_table, settlement.held
    if not (orders.state == HIT).any():
        return orders.product[:0]
    latest = orders.latest(held.shape)[held]
    latest = latest[latest != NONE]
    return orders.product[latest[orders.state[latest] == HIT]]
