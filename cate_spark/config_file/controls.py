"""How a run inherits its controls: `rules` (on purchases), `overrides`, `budget.nightly` (a cap) and `orders`.

A run's controls come from layers of config keys: the stored model version's, the config file's, and each `--set`. A key
that an upper layer omits keeps its value from below, and only `null` lifts (removes) it. A catalog maps each product
(paid data) to its columns, so that a rule can follow a product that is renamed, split or merged.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from cate_spark.conditions.condition import Condition
from cate_spark.config.mapping import to_mapping
from cate_spark.config.money import to_decimal
from cate_spark.config.names import by_name_key, name_key
from cate_spark.config.operations import Controls, Operations, Orders, Override, Rule
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.ledger.products import Catalog, catalog_of
from cate_spark.policy.overrides import OverrideList

Layer = Mapping[str, Any]

SECTIONS = ("rules", "budget", "orders", "overrides")


def merged(layers: Sequence[Layer]) -> dict[str, Any]:
    """Returns the SECTIONS of these layers in one dict. Later layers override earlier ones, and lists are whole."""
    sections: dict[str, Any] = {}
    for layer in layers:
        sections = _deep_merge(sections, {key: layer[key] for key in SECTIONS if key in layer})
    if isinstance(rules := sections.get("rules"), dict):
        sections["rules"] = {name: rule for name, rule in rules.items() if rule is not None}
    return sections


def inherited_by(
    spec: Spec, earlier: Layer | None, layers: Sequence[Layer], others: Sequence[Spec]
) -> dict[str, Any]:
    """Returns the merged controls for the model that `spec` defines, with the rules keyed by its product names.

    The `layers` override `earlier`, a stored model's full config. They may also use product names from `others`.
    """
    own, before = catalog_of(to_mapping(spec)), catalog_of(earlier) if earlier else {}
    catalogs = [*(catalog_of(to_mapping(other)) for other in others), own, before]
    stored = [_renamed(_without_outages(earlier), [before], own)] if earlier else []
    sections = merged([*stored, *(_renamed(layer, catalogs, own) for layer in layers)])
    rules = sections.get("rules") or {}
    _check_replacements(rules, before, own)
    return sections | {"rules": {name: rule for name, rule in rules.items() if name in own}}


def stated_controls(controls: Controls) -> dict[str, Any]:
    """Returns these controls as config keys. A key at its default value is left out, so that it can be inherited."""

    def changed(values: object, defaults: object) -> dict[str, Any]:
        return {key: value for key, value in vars(values).items() if value != getattr(defaults, key)}

    overrides = [vars(each) for each in controls.overrides]
    return ({"overrides": overrides} if overrides else {}) | {
        "rules": {name: changed(rule, Rule()) for name, rule in controls.rules.items()},
        "budget": {} if controls.nightly_cap is None else {"nightly": to_decimal(controls.nightly_cap)},
        "orders": changed(controls.orders, Orders()),
    }


def require_controls(tonight: Operations, night_before: Operations) -> None:
    """Raises ConfigError if this run has lost the cap, an `eligible` rule or the overrides of the run before."""
    keys = ["budget.nightly"] if tonight.nightly_cap is None and night_before.nightly_cap is not None else []
    for name, rule in night_before.rules.items():
        if rule.eligible and not tonight.rules.get(name, Rule()).eligible:
            keys.append(f"rules.{name}.eligible")
    if night_before.overrides and not tonight.overrides:
        keys.append("overrides")
    if keys:
        them, lifts = (
            "them" if keys[1:] or "overrides" in keys else "it",
            " ".join(f"--set {key}=null" for key in keys),
        )
        raise ConfigError(
            f"The night before had {' and '.join(keys)}, and neither the version nor tonight's config has {them}, so "
            f"nothing was ordered. Put {them} in the config, or lift {them} on purpose with {lifts}."
        )


def audit_warnings(operations: Operations, audit_only: Sequence[str]) -> Iterator[str]:
    """Yields a warning for each condition that reads an audit_only column, which is meant only to be reported on."""
    columns = list(by_name_key(audit_only).values())
    for product, rule in operations.rules.items():
        for key, sql in (("eligible", rule.eligible), ("required", rule.required)):
            for column in Condition(sql, columns).names if sql else ():
                yield (
                    f"rules.{product}.{key} reads {column!r}, which is audit_only. The model never sees that "
                    "column, but through this rule it decides what is bought."
                )
    for override in operations.overrides:
        for column in Condition(override.when, columns).names:
            yield f"The override {override.when!r} decides by {column!r}, which is audit_only."


def check_overrides(spec: Spec, overrides: tuple[Override, ...]) -> None:
    """Raises ConfigError if the overrides cannot run, or the per-record limits leave no room for what they read."""
    listed = OverrideList(spec, overrides)
    listed.check()
    read = np.flatnonzero(listed.required_for.any(axis=1) | listed.always_required).tolist()
    if read and not Prices.of(spec).allows(read):
        raise ConfigError(
            f"overrides: they read {listing(spec.products[product].name for product in read)}, and the per-record "
            "limits leave no room to buy that. Raise budget.per_record or budget.max_products."
        )


def require_value(path: Sequence[str]) -> None:
    """Raises ConfigError if the key at `path`, left blank, is a control. YAML's blank is `null`, which removes it."""
    if path[0] in SECTIONS and (path[0] != "budget" or path[-1] in ("budget", "nightly")):
        raise ConfigError(
            f"{'.'.join(path)}: has no value. Give it one, leave it out to keep the version's, "
            "or write null to lift it."
        )


def _deep_merge(below: Any, above: Any) -> Any:
    if not (isinstance(below, dict) and isinstance(above, dict)):
        return above
    spellings = by_name_key(below)
    changed = {spellings.get(name_key(key), key): value for key, value in above.items()}
    return below | {key: _deep_merge(below.get(key), value) for key, value in changed.items()}


def _without_outages(config: Layer) -> Layer:
    """Returns a full config's controls with each rule's `available` cleared, as a vendor outage is not inherited."""
    rules = {name: {**rule, "available": None} for name, rule in config["rules"].items()}
    others = {"orders": config["orders"], "overrides": config.get("overrides")}
    return {"rules": rules, "budget": {"nightly": config["budget"]["nightly"]}, **others}


def _renamed(layer: Layer, catalogs: Sequence[Catalog], target: Catalog) -> Layer:
    """Returns the layer with each rule moved to the products of `target` that now have its product's columns."""
    if not isinstance(layer.get("rules"), dict):
        return layer
    owners = {column: name for name, product in target.items() for column in product["columns"]}
    spellings = by_name_key(target)
    columns = {
        name_key(name): each["columns"] for catalog in reversed(catalogs) for name, each in catalog.items()
    }
    rules = defaultdict(list)
    for name, rule in layer["rules"].items():
        if name_key(name) not in columns and rule is not None:
            hint = did_you_mean(name, [known for catalog in catalogs for known in catalog])
            raise ConfigError(f"rules.{name}: there is no product of that name.{hint}")
        heirs = {owners[column] for column in columns.get(name_key(name), ()) if column in owners}
        for heir in sorted(heirs) or [spellings.get(name_key(name), name)]:
            rules[heir].append(rule)
    moved = {name: own[0] if len(own) == 1 else _combined(own) for name, own in rules.items()}
    return {**layer, "rules": moved}


def _combined(rules: list[Layer | None]) -> Layer | None:
    """Returns one rule for products that were merged, with the strictest part of each."""
    all_of, any_of = partial(_joined, "AND"), partial(_joined, "OR")
    strictest: Layer = {"eligible": all_of, "required": any_of, "max_age_days": min, "available": min}
    given, combined = [rule for rule in rules if rule is not None], {}
    for key, combine in strictest.items():
        if stated := [rule[key] for rule in given if key in rule]:
            values = list(dict.fromkeys(value for value in stated if value is not None))
            combined[key] = combine(values) if values else None
    return combined if given else None


def _joined(operator: str, conditions: list[str]) -> str:
    """Returns SQL conditions as one. Each bracket closes on a new line, in case its condition ends in a comment."""
    return f" {operator} ".join(f"({each}\n)" for each in conditions) if conditions[1:] else conditions[0]


def _check_replacements(rules: Layer, before: Catalog, own: Catalog) -> None:
    """Raises ConfigError if a product with an `eligible` rule is gone, and a new one may be the same data renamed."""
    known = {column for product in before.values() for column in product["columns"]}
    with_rule = {name for name, rule in rules.items() if rule.get("eligible")}
    new = [name for name, each in own.items() if known.isdisjoint(each["columns"]) and name not in with_rule]
    if new and (gone := sorted(with_rule.intersection(before).difference(own))):
        raise ConfigError(
            f"The product {gone[0]!r} had an `eligible` rule and is gone, while {listing(new)} is new and has none. "
            f"If that is the same data, give it the rule. If it is not, say so with --set rules.{gone[0]}=null."
        )
