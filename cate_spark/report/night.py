"""A night at a glance, from its manifest alone."""

from __future__ import annotations

from decimal import Decimal
from typing import Any, NamedTuple

from cate_spark.report.formats import count, price
from cate_spark.report.pages import render

_MOST_PRODUCTS = 15
_STATUSES = {
    "final": "nothing more to buy",
    "provisional": "waiting for data",
    "incomplete": "wanted data is missing, or cannot be had",
}
_ACTIONS = {
    "order": "new in this run",
    "pending": "ordered earlier, and not yet answered",
    "deferred": "put off by the nightly cap",
    "ineligible": "not allowed for the record",
    "unavailable": "the vendor is out, or the retries are used up",
    "missing": "bought, but its data has not come",
}
_EVENTS = {
    "issued": "Orders issued",
    "hit": "Answered with data",
    "no_hit": "Answered with no data",
    "error": "Failed at the vendor",
    "expired": "Expired unanswered",
}


class ProductOrders(NamedTuple):
    product: str
    bill: Decimal
    actions: dict[str, int]


def night_page(manifest: dict[str, Any]) -> str:
    spend = manifest["spend"]
    on_this_date = Decimal(spend["total"]) + Decimal(spend["earlier_on_this_date"])
    return render(
        "night.html",
        night=manifest,
        headline=_headline(manifest),
        orders=_orders(manifest),
        cap_used=float(on_this_date / cap) if (cap := Decimal(spend["cap"] or 0)) else None,
        statuses=_STATUSES,
        actions={name: text for name, text in _ACTIONS.items() if manifest["actions"][name]},
        events=_EVENTS,
    )


def _orders(manifest: dict[str, Any]) -> list[ProductOrders]:
    """By product, the largest bill first, with any long tail as one line."""
    bills = manifest["spend"]["by_product"]
    lines = [
        ProductOrders(name, Decimal(bills[name]), each)
        for name, each in manifest["actions_by_product"].items()
    ]
    lines.sort(key=lambda line: -line.bill)
    tail = lines[_MOST_PRODUCTS:]
    if len(tail) < 2:
        return lines
    actions = {action: sum(line.actions[action] for line in tail) for action in _ACTIONS}
    others = ProductOrders(
        count(len(tail), "other product"), sum((line.bill for line in tail), Decimal()), actions
    )
    return [*lines[:_MOST_PRODUCTS], others]


def _headline(manifest: dict[str, Any]) -> str:
    rows, orders = (
        manifest["rows"]["incoming"] + manifest["rows"].get("carried", 0),
        manifest["actions"]["order"],
    )
    if not rows:
        return "No records came in"
    if not orders:
        return f"{count(rows, 'record')}, and nothing ordered"
    return f"{count(rows, 'record')}, {count(orders, 'order')}, and a bill of {price(manifest['spend']['total'])}"
