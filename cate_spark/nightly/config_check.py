"""Checks that a model can be run under tonight's settings."""

from __future__ import annotations

from cate_spark.errors import ConfigError, DataError
from cate_spark.spec import EXPLORED, KEPT_COLUMNS, RUN_COLUMNS, Spec
from cate_spark.spec.money import UNIT, format_money
from cate_spark.spec.names import name_key
from cate_spark.spec.operations import Operations
from cate_spark.spec.prices import Prices

_MOST_PER_RECORD = 4 * 10**12 * UNIT


def require_exact_bills(spec: Spec) -> None:
    """One record's bill is summed in 64 bits."""
    total = sum(max(product.prices) for product in spec.orderable) + sum(spec.fees.values())
    if total >= _MOST_PER_RECORD:
        raise DataError(
            f"The model's prices and fees add up to {format_money(total)}, and must stay below "
            f"{format_money(_MOST_PER_RECORD)}. State them in a larger unit, and run `replan`."
        )


def check_loop(spec: Spec, operations: Operations) -> None:
    """Whether `explore`, `carry_open` and `keep_records` can be used with this model."""
    prices, everything = Prices.of(spec), range(len(spec.products))
    if operations.explore and operations.explore.share and not prices.allows(everything):
        raise ConfigError(
            f"explore: an explored record buys every product, for {format_money(prices.cost(everything))}, "
            "and the model's per-record limits do not allow that. Raise or remove budget.per_record and "
            "budget.max_products, and run `replan`. Use budget.average to hold the spend down."
        )
    if operations.orders.carry_open:
        check_merging(spec, "orders.carry_open")
    if operations.keep_records and not spec.id:
        raise ConfigError("keep_records needs a model with an `id`, by which outcomes can later be joined.")
    taken = {name_key(spec.id_column)} & {EXPLORED} if operations.explore else set()
    if operations.keep_records:
        kept = {*spec.named_columns} - {spec.random_sample}
        taken = set(map(name_key, kept)) & {*KEPT_COLUMNS, *RUN_COLUMNS}
    if taken:
        raise ConfigError(
            f"The column {min(taken)!r} has the name of one that explore or keep_records adds. Rename it."
        )


def check_merging(spec: Spec, what: str) -> None:
    """Whether a record's cells can come from more than tonight's table."""
    if not spec.id:
        raise ConfigError(
            f"{what} needs a model with an `id`, by which a record is followed from night to night."
        )
    statuses = spec.marker_columns("status")
    if taken := [each.name for number, each in enumerate(spec.orderable) if number not in statuses]:
        raise ConfigError(
            f"{what} needs the name '{taken[0]}_status', which an input has. Rename the product."
        )


def require_ledger(spec: Spec, operations: Operations, is_first_night: bool) -> None:
    """Refuses a second night that could not tell its records from those that were ordered for before."""
    if not (spec.id or is_first_night) and operations.orders.ledger:
        raise ConfigError(
            "This output folder has an earlier run, and the model has no `id`, so whatever that run ordered would be "
            "ordered again. Set `id` in the config and run `replan`. If every night brings only new records, set "
            "`orders.ledger: false`."
        )
