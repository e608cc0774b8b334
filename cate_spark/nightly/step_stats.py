"""What the gates and the manifest count of one batch of records."""

from __future__ import annotations

from collections import Counter

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.data.column import FREE, OTHER
from cate_spark.data.encoder import Encoded
from cate_spark.ledger.answers import RESULTS, UNKNOWN
from cate_spark.ledger.orders import ERROR, EVENTS, HIT, NONE
from cate_spark.ledger.processor import Settlement
from cate_spark.model.model import FINAL, STATUSES, Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.nightly.scale import count_sizes
from cate_spark.nightly.stats import SAMPLED_KEYS, RunStats, totals
from cate_spark.nightly.step import StepResult
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import ACTIONS


def step_stats(model: Model, result: StepResult, samples_new_keys: bool) -> RunStats:
    stats, row_errors = RunStats(), result.row_errors
    stats.rows.update(
        accepted=len(result.scored),
        rejected=len(row_errors.reasons),
        carried=int(result.is_present.sum()) - (len(result.facts) - result.facts.source_files.null_count),
        explored=int(result.state.explored.sum()),
        compared=result.compared,
    )
    stats.rejects, stats.rejected_values = row_errors.counted(), Counter(row_errors.reasons.values())
    stats.wrongly_given.update(result.wrongly_given.tolist())
    _count_decisions(stats, model, result.decisions)
    _count_orders(stats, model, result)
    _count_cells(stats, model, result.decisions.batch)
    _count_answers(stats, model, result)
    if samples_new_keys:
        _sample_new_keys(stats, result)
    return stats


def _count_decisions(stats: RunStats, model: Model, decisions: Decisions) -> None:
    is_final = decisions.status == FINAL
    stats.statuses = totals(STATUSES, decisions.status)
    stats.clusters = totals(range(len(model.clustering)), decisions.cluster)
    if bands := model.spec.bands:
        stats.decisions = totals(
            bands.labels, decisions.decision[is_final & (decisions.decision != NO_DECISION)]
        )
    stats.predictions = target_for(model.spec).count_predictions(model, decisions)


def _count_orders(stats: RunStats, model: Model, result: StepResult) -> None:
    names, lines, settlement = (
        [p.name for p in model.spec.orderable],
        result.decisions.lines,
        result.settlement,
    )
    stats.spend = totals(names, lines.product[lines.is_order], lines.cost[lines.is_order])
    stats.events = totals(EVENTS, settlement.events.state)
    stats.amounts = totals(EVENTS, settlement.events.state, settlement.amounts)
    stats.hits = totals(names, _hits_in_hand(settlement))
    cases = totals(range(len(names) * len(ACTIONS)), lines.product * len(ACTIONS) + lines.standing)
    for case, count in cases.items():
        stats.lines[names[case // len(ACTIONS)], ACTIONS[case % len(ACTIONS)]] += count


def _count_cells(stats: RunStats, model: Model, batch: Encoded) -> None:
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


def _count_answers(stats: RunStats, model: Model, result: StepResult) -> None:
    answers, results = result.facts.answers, result.match.results
    product, event, file = (answers[name].to_numpy() for name in ("product", "event", "file"))
    is_response = product == NONE
    stats.rows["unmatched_responses"] = int((is_response & (results == UNKNOWN)).sum())
    stats.files_with_errors.update(np.unique(file[is_response & (event == ERROR)]).tolist())
    cases = [(each.name, outcome) for each in model.spec.orderable for outcome in RESULTS]
    stats.vendor_rows = totals(cases, (product * len(RESULTS) + results)[~is_response])
    stats.vendor_faults.update(answers["fault"].drop_null().to_pylist())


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
    drawn = (
        np.argpartition(draws, -SAMPLED_KEYS)[-SAMPLED_KEYS:] if len(draws) > SAMPLED_KEYS else slice(None)
    )
    keys = facts.keys.take(records[drawn]).to_pylist()
    stats.new_keys = Counter(dict(zip(keys, draws[drawn].tolist(), strict=True)))


def _hits_in_hand(settlement: Settlement) -> Ints:
    """Returns the product of each order that was a hit and whose data its record holds."""
    orders, held = settlement.order_table, settlement.held
    if not (orders.state == HIT).any():
        return orders.product[:0]
    latest = orders.latest(held.shape)[held]
    latest = latest[latest != NONE]
    return orders.product[latest[orders.state[latest] == HIT]]
