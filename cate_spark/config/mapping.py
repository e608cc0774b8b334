"""Turns a Spec (training settings) and Operations (run settings) back into a config dict, for a run's manifest."""

from __future__ import annotations

from dataclasses import is_dataclass, replace
from typing import Any, get_args

from cate_spark.config.keys import keys_of, split_annotation
from cate_spark.config.money import UNIT
from cate_spark.config.operations import Controls, Operations
from cate_spark.config.sections import Method, Product
from cate_spark.config.spec import EVERY_COLUMN, Spec


def to_mapping(spec: Spec, operations: Controls | None = None) -> dict[str, Any]:
    """Returns the config, with every default written out, that gives this Spec and these Controls or Operations."""
    text = operations.text if isinstance(operations, Operations) else None
    mapping = _with_keys({}, replace(spec, products=()))
    mapping["label"] = mapping["label"] if spec.label else None
    mapping["products"] = {product.name: _product(product) for product in spec.orderable}
    if spec.reasons:
        mapping["reasons"]["for"] = mapping["reasons"].pop("for")  # manifests list this key last
    price = spec.other_columns_price
    mapping["costs"] = {} if price is None else {EVERY_COLUMN: price / UNIT}
    for section in filter(None, [text, operations]):
        _with_keys(mapping, section)
    return mapping


def _product(product: Product) -> dict[str, Any]:
    """Returns a product's config keys, without the optional vendor terms that are unset."""
    keys = _with_keys({}, product)
    terms = {name: keys.pop(name) for name in ("no_hit_price", "backs_up", "blank", "price_by")}
    return keys | {name: value for name, value in terms.items() if value is not None}


def _with_keys(mapping: dict[str, Any], section: Any) -> dict[str, Any]:
    """Adds the keys of a dataclass instance to the mapping, in place, and returns the mapping."""
    for key in keys_of(section.__class__):
        parent = mapping.setdefault(key.section, {}) if key.section else mapping
        parent[key.name] = _as_written(getattr(section, key.field), key.annotation)
    return mapping


def _as_written(value: Any, annotation: Any) -> Any:
    """Returns a field's value as a config writes it: plain dicts and lists, with money in currency, not millionths."""
    kind, markers = split_annotation(annotation)
    if isinstance(value, Method):
        return {"name": value.name, **value.options}
    if is_dataclass(value):
        return _with_keys({}, value)
    if isinstance(value, dict):
        return {name: _as_written(inner, get_args(kind)[-1]) for name, inner in value.items()}
    if isinstance(value, tuple | list):
        return [_as_written(inner, get_args(kind)[0]) for inner in value]
    return value / UNIT if "money" in markers and value is not None else value
