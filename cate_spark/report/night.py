"""The page that sums up one nightly run: its orders for paid data products, its bill and its decisions."""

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
    "corrected": "Answer corrected",
}


class ProductOrders(NamedTuple):
    """One line of the table of orders: a product's bill, and its record counts by order status (`_ACTIONS`)."""

    product: str
    bill: Decimal
    actions: dict[str, int]


def night_page(manifest: dict[str, Any]) -> str:
    """Returns the page as HTML. It needs only the run's manifest, the JSON summary that every run writes."""
    spend = manifest["spend"]
    on_this_date = Decimal(spend["total"]) + Decimal(spend["earlier_on_this_date"])
    return render(
        "night.html",
        night=manifest,
        headline=_page_heading(manifest),
        orders=_orders(manifest),
        cap_used=float(on_this_date / cap) if (cap := Decimal(spend["cap"] or 0)) else None,
        statuses=_STATUSES,
        actions={name: text for name, text in _ACTIONS.items() if manifest["actions"][name]},
        events={name: title for name, title in _EVENTS.items() if name in manifest["events"]},
    )


def _orders(manifest: dict[str, Any]) -> list[ProductOrders]:
    """Returns a line for each product, the largest bill first, with any long tail as one line."""
    bills, by_product = manifest["spend"]["by_product"], manifest["actions_by_product"]
    lines = [ProductOrders(name, Decimal(bills[name]), actions) for name, actions in by_product.items()]
    lines.sort(key=lambda line: -line.bill)
    tail = lines[_MOST_PRODUCTS:]
    if len(tail) < 2:
        return lines
    bill = sum((line.bill for line in tail), Decimal())
    actions = {action: sum(line.actions[action] for line in tail) for action in _ACTIONS}
    return [*lines[:_MOST_PRODUCTS], ProductOrders(count(len(tail), "other product"), bill, actions)]


def _page_heading(manifest: dict[str, Any]) -> str:
    rows = sum(manifest["rows"].get(name, 0) for name in ("incoming", "carried", "recalled"))
    orders = manifest["actions"]["order"]
    if not rows:
        return "No records came in"
    if not orders:
        return f"{count(rows, 'record')}, and nothing ordered"
    return f"{count(rows, 'record')}, {count(orders, 'order')}, and a bill of {price(manifest['spend']['total'])}"
