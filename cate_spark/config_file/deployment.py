"""Joins a stored version and a config into what a run uses, and refuses a pair that disagrees.

How a config differs from the version that it is to run with.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from cate_spark.conditions.condition import Condition
from cate_spark.config.mapping import to_mapping
from cate_spark.config.money import format_money
from cate_spark.config.names import name_key
from cate_spark.config.operations import Operations
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.spec import Product, Spec
from cate_spark.config_file.controls import Layer, dropped_controls
from cate_spark.data.cells import level_key
from cate_spark.errors import CateError, ConfigError
from cate_spark.registry.store import Deployment, ModelStore
from cate_spark.storage.locations import list_files

# These keys say how a model is learnt and reported on. A finished model decides the same whatever they say.
_TRAINING_KEYS = (
    "selector",
    "classifier",
    "fill",
    "clusters",
    "seed",
    "sample_rows",
    "max_columns",
    "weight",
    "random_sample",
    "audit_only",
)


@dataclass(frozen=True)
class Differences:
    prices: list[str]  # a sentence for each
    decisions: list[str]  # the config keys that would make a model decide or order in another way
    training: list[str]  # the other config keys


def differences(configured: Spec, stored: Spec) -> Differences:
    """What the config leaves unsaid of the points table and the best band is no difference."""
    configured = configured.resolve(stored.priced_columns)
    ours, theirs = _terms(configured), _terms(stored, is_stored=True)
    return Differences(
        prices=list(_other_prices(configured, stored)),
        decisions=[key for key, value in ours.items() if value != theirs.get(key)],
        training=[key for key in _TRAINING_KEYS if getattr(configured, key) != getattr(stored, key)],
    )


def _terms(spec: Spec, is_stored: bool = False) -> dict[str, object]:
    """All that bears on decisions and orders, apart from prices, in a form that ignores order and letter case."""
    incumbent, reasons = spec.incumbent, spec.reasons
    terms: dict[str, object] = {
        "id": _names([spec.id]),
        "label": spec.learnt_label and (name_key(spec.learnt_label), set(map(level_key, spec.positive))),
        "observed": _names(spec.observed),
        "categorical": _names(spec.categorical),
        "exact_text": _names(spec.exact_text),
        "special_values": {
            name_key(name): set(codes) for name, codes in spec.special_values.items() if codes
        },
        "products": {each.name: (_source(each), each.fee, set(each.required_for)) for each in spec.orderable},
        **{f"budget.{key}": limit for key, limit in vars(spec.budget).items()},
        "rounds": spec.rounds,
        "decision": None if incumbent else spec.decision,
        "bands": spec.bands and replace(spec.bands, best=None),
        "incumbent": incumbent and (bool(incumbent.scorecard), _names([incumbent.score_column])),
        "incumbent.max_disagreement": incumbent and incumbent.max_disagreement,
        "incumbent.confidence": incumbent and incumbent.confidence,
        "reasons": reasons and (reasons.top, set(spec.explained_decisions), reasons.codes),
        "monotone": spec.monotone,
    }
    if spec.scorecard:
        terms["the points table"] = _contents(spec.scorecard)
    if spec.bands and (spec.best_band or is_stored):
        terms["bands.best"] = spec.higher_is_worse
    return terms


def _names(names: Iterable[str | None]) -> frozenset[str]:
    return frozenset(map(name_key, filter(None, names)))


def _source(product: Product) -> tuple[frozenset[str], str | None]:
    """What a product delivers, by which it is known under any name."""
    return _names(product.columns), product.backs_up


def _contents(table: Scorecard) -> object:
    return table.base_points, {name_key(variable.name): set(variable.bins) for variable in table.variables}


def _other_prices(configured: Spec, stored: Spec) -> Iterator[str]:
    by_name = {product.name: product for product in stored.orderable}
    by_source = {_source(product): product for product in stored.orderable}
    for product in configured.orderable:
        if not (before := by_source.get(_source(product)) or by_name.get(product.name)):
            continue
        if product.price != before.price:
            yield _conflict(f"The price of {product.name!r}", product.price, before.price)
        for key in ("price_by", "no_hit_price"):
            if getattr(product, key) != getattr(before, key):
                yield f"products.{product.name}.{key} is not the same in the config as in the model."
        fee, fee_before = configured.fees.get(product.fee or "", 0), stored.fees.get(before.fee or "", 0)
        if fee != fee_before:
            yield _conflict(f"The fee of {product.name!r}", fee, fee_before)


def _conflict(what: str, configured: int, stored: int) -> str:
    return f"{what} is {format_money(configured)} in the config, but {format_money(stored)} in the model."


if TYPE_CHECKING:
    from cate_spark.config_file.config import Config


def deploy(config: Config, store: ModelStore, name: str | None, night_before: Layer | None) -> Deployment:
    version = store.open(name)
    model = version.model()
    spec, configured = model.spec, _configured(config, model.spec)
    replaced = list(_rolled_back_from(store))
    found = differences(configured, spec)
    _require_agreement(found, version.name, bool(name) or any(_matches(config, each) for each in replaced))

    others = [configured.resolve(spec.priced_columns), spec, *replaced]
    operations = config.operations_for(spec, to_mapping(spec, model.controls), others)
    if night_before:
        _require_controls(operations, config.operations_for(spec, night_before, others))
    warnings = list(_audit_columns_in_rules(operations, [*spec.audit_only, *configured.audit_only]))
    if keys := [*found.decisions, *found.training]:
        warnings.insert(
            0, f"The config differs from the model in {', '.join(keys)}. The model's own values apply."
        )
    return Deployment(version, model, operations, tuple(warnings))


def _configured(config: Config, stored: Spec) -> Spec:
    """The config's spec, with its points table if that file is here. A run needs only the model's copy."""
    spec = config.spec(stored)
    if not (spec.incumbent and spec.incumbent.scorecard) or (
        config.is_partial and spec.incumbent == stored.incumbent
    ):
        return spec
    try:
        list_files(spec.incumbent.scorecard)
    except CateError:
        return spec
    return config.spec_with_points(stored)


def _rolled_back_from(store: ModelStore) -> Iterator[Spec]:
    for name in store.rolled_back():
        with suppress(CateError):  # it has been deleted, or is damaged
            yield store.open(name).model().spec


def _matches(config: Config, stored: Spec) -> bool:
    try:
        return not differences(_configured(config, stored), stored).decisions
    except ConfigError:
        return False


def _require_agreement(found: Differences, version: str, is_chosen: bool) -> None:
    faults = found.prices[:10]
    if found.decisions and not is_chosen:
        faults.append(
            f"The config differs from version {version} in {', '.join(found.decisions)}, so the version would not "
            "decide or order as the config says."
        )
    if faults:
        raise ConfigError(
            "\n".join([*faults, "Run `replan` or `train` with this config, or change the config back."])
        )


def _require_controls(tonight: Operations, carried_on: Operations) -> None:
    if keys := list(dropped_controls(tonight, carried_on)):
        them, lifts = "them" if keys[1:] else "it", " ".join(f"--set {key}=null" for key in keys)
        raise ConfigError(
            f"The night before had {' and '.join(keys)}, and neither the version nor tonight's config has {them}, so "
            f"nothing was ordered. Put {them} in the config, or lift {them} on purpose with {lifts}."
        )


def _audit_columns_in_rules(operations: Operations, audit_only: Sequence[str]) -> Iterator[str]:
    """A warning for each, as such a column is meant to have no say in what is bought."""
    columns = list({name_key(name): name for name in audit_only}.values())
    for product, rule in operations.rules.items():
        for key, sql in (("eligible", rule.eligible), ("required", rule.required)):
            for column in Condition(sql, columns).names if sql else ():
                yield (
                    f"rules.{product}.{key} reads {column!r}, which is audit_only. The model never sees that "
                    "column, but through this rule it decides what is bought."
                )
