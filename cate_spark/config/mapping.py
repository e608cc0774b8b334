"""A Spec and its Operations as the config that gives them."""

from __future__ import annotations

import dataclasses
from typing import Any

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Controls
from cate_spark.config.spec import EVERY_COLUMN, Product, Spec


def to_mapping(spec: Spec, operations: Controls | None = None) -> dict[str, Any]:
    """The config, in full, that gives this Spec, and these Controls or Operations."""

    def money(micros: Any) -> float | None:
        return None if micros is None else micros / UNIT

    def product(p: Product) -> dict[str, Any]:
        keys = {"price": money(p.price), "columns": list(p.columns), "fee": p.fee}
        terms: dict[str, Any] = {
            "no_hit_price": money(p.no_hit_price),
            "backs_up": p.backs_up,
            "blank": p.blank,
            "price_by": None,
        }
        if by := p.price_by:
            terms["price_by"] = {"column": by.column, "prices": {v: money(x) for v, x in by.prices.items()}}
        return (
            keys | {"required_for": list(p.required_for)} | {k: v for k, v in terms.items() if v is not None}
        )

    mapping = dataclasses.asdict(spec)
    del mapping["backups"]
    label = {
        "column": spec.label,
        "positive": list(mapping.pop("positive")),
        "kind": mapping.pop("label_kind"),
    }
    if spec.incumbent:
        del mapping["incumbent"]["points"]
    if spec.reasons:
        mapping["reasons"]["for"] = mapping["reasons"].pop("decisions")
    other_columns_price = mapping.pop("other_columns_price")
    mapping |= {
        "label": label if spec.label else None,
        "fees": {name: money(fee) for name, fee in spec.fees.items()},
        "products": {each.name: product(each) for each in spec.orderable},
        "costs": {} if other_columns_price is None else {EVERY_COLUMN: money(other_columns_price)},
        "selector": {"name": spec.selector.name, **spec.selector.options},
        "classifier": {"name": spec.classifier.name, **spec.classifier.options},
    }
    mapping["budget"] |= {"per_record": money(spec.budget.per_record), "average": money(spec.budget.average)}
    if operations:
        nightly = dataclasses.asdict(operations)
        mapping["budget"]["nightly"] = money(nightly.pop("nightly_cap"))
        mapping |= nightly.pop("text", {}) | nightly
    return mapping
