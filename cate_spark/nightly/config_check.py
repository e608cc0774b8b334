"""Whether tonight's config and the stored model agree well enough to run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import fields, replace
from itertools import pairwise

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
    index = {name_key(product.name): number for number, product in enumerate(stored.orderable)}
    known = [product.name for product in (*stored.orderable, *configured.orderable)]
    for name in rules:
        if name_key(name) not in map(name_key, known):
            raise ConfigError(f"rules.{name}: there is no product of that name.{did_you_mean(name, known)}")
    own = {index[name_key(name)]: rule for name, rule in rules.items() if name_key(name) in index}
    for product, chain in stored.backup_chains.items():
        for earlier, backup in pairwise((product, *chain)):
            if earlier in own or backup in own:
                own[backup] = _inheriting(
                    own.get(backup, Rule()), own.get(earlier, Rule()), stored.orderable[backup].name
                )
    return own


def _inheriting(rule: Rule, earlier: Rule, name: str) -> Rule:
    if rule.required:
        raise ConfigError(f"rules.{name}.required: a backup cannot be required. Require what it backs up.")
    conditions = list(filter(None, [earlier.eligible, rule.eligible]))
    eligible = (
        " AND ".join(f"({each}\n)" for each in conditions) if conditions[1:] else next(iter(conditions), None)
    )
    return replace(rule, eligible=eligible, max_age_days=rule.max_age_days or earlier.max_age_days)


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
    products = {product.name: product for product in stored.orderable}
    for product in configured.orderable:
        before = products.get(product.name, product)
        if product.price != before.price:
            yield _conflict(
                f"The price of {product.name!r}", format_money(product.price), format_money(before.price)
            )
        for key in ("price_by", "no_hit_price"):
            if getattr(product, key) != getattr(before, key):
                yield f"products.{product.name}.{key} is not the same in the config as in the model."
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
