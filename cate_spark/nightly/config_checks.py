"""The checks, made before a nightly run scores anything, of whether its model can run under its config."""

from __future__ import annotations

from cate_spark.config.money import UNIT, format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import Operations
from cate_spark.config.spec import EXPLORED, KEPT_COLUMNS, RUN_COLUMNS, Spec
from cate_spark.data.prices import Prices
from cate_spark.errors import ConfigError, DataError

_MOST_PER_RECORD = 4 * 10**12 * UNIT


def require_exact_bills(spec: Spec) -> None:
    """Raises DataError if one record's bill could overflow the 64 bits in which it is summed."""
    total = sum(max(product.prices) for product in spec.orderable) + sum(spec.fees.values())
    if total >= _MOST_PER_RECORD:
        raise DataError(
            f"The model's prices and fees add up to {format_money(total)}, and must stay below "
            f"{format_money(_MOST_PER_RECORD)}. State them in a larger unit, and run `replan`."
        )


def check_operations(spec: Spec, operations: Operations) -> None:
    """Raises ConfigError if `explore`, `carry_open` or `keep_records` is set and cannot be used with this model."""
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
    """Raises ConfigError if the model cannot merge a record's data from several sources, as feature `what` needs."""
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
    """Raises ConfigError if a model with no id column has run before, as it would order for the same records again."""
    if not (spec.id or is_first_night) and operations.orders.ledger:
        raise ConfigError(
            "This output folder has an earlier run, and the model has no `id`, so whatever that run ordered would be "
            "ordered again. Set `id` in the config and run `replan`. If every night brings only new records, set "
            "`orders.ledger: false`."
        )
