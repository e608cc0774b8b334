"""Whether tonight's config and the stored model agree well enough to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace

from cate_spark.errors import ConfigError, DataError, did_you_mean
from cate_spark.spark.conditions import Condition
from cate_spark.spec import EXPLORED, KEPT_COLUMNS, RUN_COLUMNS, Spec
from cate_spark.spec.money import UNIT, format_money
from cate_spark.spec.names import name_key
from cate_spark.spec.operations import Operations, Rule
from cate_spark.spec.prices import Prices

_MOST_PER_RECORD = 4 * 10**12 * UNIT


def differences(configured: Spec, stored: Spec) -> list[str]:
    """Refuses other prices and tighter limits. Anything else is a warning, so that a rollback can run."""
    configured = configured.resolve(stored.priced_columns)
    if conflicts := [*_other_prices(configured, stored), *_tighter_limits(configured, stored)]:
        raise ConfigError("\n".join([*conflicts[:10], "Run `replan` with this config, then score again."]))
    configured = replace(configured, products=tuple(sorted(configured.products, key=repr)))
    stored = replace(stored, products=tuple(sorted(stored.products, key=repr)))
    keys = [f.name for f in fields(Spec) if getattr(configured, f.name) != getattr(stored, f.name)]
    return (
        [f"The config differs from the model in {', '.join(keys)}. The model's own values apply."]
        if keys
        else []
    )


def rules_by_product(rules: dict[str, Rule], configured: Spec, stored: Spec) -> dict[int, Rule]:
    """A rule for a product that only the config has is idle, as after a rollback. Any other is a mistake."""
    index = {name_key(product.name): number for number, product in enumerate(stored.products)}
    known = [product.name for product in (*stored.products, *configured.products)]
    for name in rules:
        if name_key(name) not in map(name_key, known):
            raise ConfigError(f"rules.{name}: there is no product of that name.{did_you_mean(name, known)}")
    return {index[name_key(name)]: rule for name, rule in rules.items() if name_key(name) in index}


def require_exact_bills(spec: Spec) -> None:
    """One record's bill is summed in 64 bits."""
    total = sum(product.price for product in spec.products) + sum(spec.fees.values())
    if total >= _MOST_PER_RECORD:
        raise DataError(
            f"The model's prices and fees add up to {format_money(total)}, and must stay below "
            f"{format_money(_MOST_PER_RECORD)}. State them in a larger unit, and run `replan`."
        )


def check_loop(spec: Spec, operations: Operations) -> None:
    """Whether `explore` and `keep_records` can be used with this model."""
    prices, everything = Prices.of(spec), range(len(spec.products))
    if operations.explore and operations.explore.share and not prices.allows(everything):
        raise ConfigError(
            f"explore: an explored record buys every product, for {format_money(prices.cost(everything))}, "
            "and the model's per-record limits do not allow that. Raise or remove budget.per_record and "
            "budget.max_products, and run `replan`. Use budget.average to hold the spend down."
        )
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


def audit_columns_in_rules(rules: Mapping[str, Rule], audit_only: Sequence[str]) -> Iterator[str]:
    """A warning for each, as such a column is meant to have no say in what is bought."""
    for product, rule in rules.items():
        for key, sql in (("eligible", rule.eligible), ("required", rule.required)):
            for column in Condition(sql, audit_only).names if sql else ():
                yield (
                    f"rules.{product}.{key} reads {column!r}, which is audit_only. The model never sees that "
                    "column, but through this rule it decides what is bought."
                )


def _other_prices(configured: Spec, stored: Spec) -> Iterator[str]:
    products = {product.name: product for product in stored.products}
    for product in configured.products:
        before = products.get(product.name, product)
        if product.price != before.price:
            yield _conflict(
                f"The price of {product.name!r}", format_money(product.price), format_money(before.price)
            )
        if product.fee != before.fee:
            yield _conflict(f"The fee of {product.name!r}", product.fee, before.fee)
    for name, fee in configured.fees.items():
        if fee != stored.fees.get(name, fee):
            yield _conflict(f"fees.{name}", format_money(fee), format_money(stored.fees[name]))


def _tighter_limits(configured: Spec, stored: Spec) -> Iterator[str]:
    for key, show in (("per_record", format_money), ("average", format_money), ("max_products", str)):
        now, before = getattr(configured.budget, key), getattr(stored.budget, key)
        if isinstance(now, int) and not (isinstance(before, int) and before <= now):
            yield _conflict(f"budget.{key}", show(now), show(before) if isinstance(before, int) else before)


def _conflict(what: str, configured: object, stored: object) -> str:
    return f"{what} is {configured or 'not set'} in the config, but {stored or 'not set'} in the model."
