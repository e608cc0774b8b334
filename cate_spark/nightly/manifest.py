"""The figures of `manifest.json`, which sums up a nightly run. Money is text with six decimals, to stay exact."""

from __future__ import annotations

from typing import Any

from cate_spark.config.money import to_decimal
from cate_spark.config.operations import Operations
from cate_spark.ledger.answers import RESULTS
from cate_spark.ledger.orders import CORRECTED, EVENTS
from cate_spark.ledger.runs import RECORDS, RULES
from cate_spark.model.model import STATUSES, Model
from cate_spark.model.target import target_for
from cate_spark.nightly.stats import RunStats
from cate_spark.policy.overrides import BY_OVERRIDE, OverrideList

# What can happen tonight to a paid data product that the model wants for a record.
_ACTIONS = ("order", "pending", "deferred", "ineligible", "unavailable", "missing")


def results(stats: RunStats, model: Model, operations: Operations, spent_earlier: int) -> dict[str, Any]:
    """Returns the manifest's totals. `spent_earlier` is this date's earlier spend, in millionths of the currency."""
    accepted, rejected, spend = stats.rows["accepted"], stats.rows["rejected"], stats.spend.total()
    lines, cap = +stats.lines, operations.nightly_cap
    wanted = {product for product, _ in lines}
    products = [product.name for product in model.spec.orderable if product.name in wanted]
    actions = {action: sum(lines[product, action] for product in products) for action in _ACTIONS}
    events = {event: stats.events[event] for event in EVENTS} | {"issued": actions["order"]}
    events |= {CORRECTED: stats.events[CORRECTED]} if stats.events[CORRECTED] else {}
    amounts = {event: stats.amounts[event] for event in events} | {"issued": spend}
    return {
        "rows": {
            "incoming": stats.incoming,
            "predictions": accepted,
            "rejects": rejected,
            "plans": lines.total(),
            "ledger": sum(events.values()),
            **({RECORDS: stats.rows[RECORDS]} if operations.keep_records else {}),
            **({name: stats.rows[name] for name in ("carried", "open")} if "open" in stats.rows else {}),
            **({RULES: stats.rows[RULES]} if RULES in stats.rows else {}),
            **{name: stats.rows[name] for name in ("recalled", "kept", "returned") if stats.rows[name]},
        },
        **({"corrections": _corrections(stats)} if stats.rows["corrected"] else {}),
        **({"vendor_rows": _vendor_row_counts(stats)} if stats.vendor_rows else {}),
        "spend": {
            "total": _money(spend),
            "by_product": {product: _money(stats.spend[product]) for product in products},
            "cap": None if cap is None else _money(cap),
            "earlier_on_this_date": _money(spent_earlier),
            "ledger_change": _money(sum(amounts.values())),
        },
        "actions": actions,
        "actions_by_product": {
            product: {action: lines[product, action] for action in _ACTIONS} for product in products
        },
        "statuses": {status: stats.statuses[status] for status in STATUSES},
        "events": {event: {"count": events[event], "amount": _money(amounts[event])} for event in events},
        "clusters": [stats.clusters[cluster] for cluster in range(len(model.clustering))],
        **_prediction_summary(stats, model, OverrideList(model.spec, operations.overrides)),
        **({"explore": _exploration(stats)} if operations.explore or stats.rows["explored"] else {}),
        "reject_causes": [
            {"column": column, "cause": cause, "rows": count}
            for (column, cause), count in stats.rejects.most_common(10)
        ],
        "unseen_categories": dict(+stats.other_levels),
    }


def _prediction_summary(stats: RunStats, model: Model, overrides: OverrideList) -> dict[str, Any]:
    """Returns the manifest's entries that sum up the predictions, with the count of each decision and override."""
    summary: dict[str, Any] = {"probability": None}
    if overrides.labels:
        summary["decisions"] = {label: stats.decisions[label] for label in overrides.labels}
    target, scored = target_for(model.spec), stats.rows["accepted"] - stats.rows["kept"]
    summary |= target.summarise_predictions(model, stats.predictions, scored)
    if overrides:
        summary["decided_by"] = summary.get("decided_by", {}) | {BY_OVERRIDE: stats.overrides.total()}
        summary["overrides"] = [
            {"when": each.when, "decision": each.decision, "records": stats.overrides[number]}
            for number, each in enumerate(overrides.items)
        ]
    return summary


def _vendor_row_counts(stats: RunStats) -> dict[str, dict[str, int]]:
    products = sorted({product for product, _ in stats.vendor_rows})
    listed = [result for result in RESULTS if result != CORRECTED or stats.events[CORRECTED]]
    return {name: {result: stats.vendor_rows[name, result] for result in listed} for name in products}


def _corrections(stats: RunStats) -> dict[str, int]:
    """Returns how many records had an answer replaced, and how many of them could and could not be scored again."""
    records, left = stats.rows["corrected"], stats.rows["to_send_again"]
    return {"records": records, "scored_again": records - left, "to_send_again": left}


def _exploration(stats: RunStats) -> dict[str, Any]:
    """Returns the count, orders and spend of the records that were chosen at random to buy every product."""
    orders, spend = stats.explore["orders"], stats.explore["spend"]
    return {"records": stats.rows["explored"], "orders": orders, "spend": _money(spend)}


def _money(micros: int) -> str:  # such as "12.500000"
    return f"{to_decimal(micros):f}"
