"""A Spec and its Operations as the config that gives them."""

from __future__ import annotations

import dataclasses
from typing import Any

from cate_spark.spec import EVERY_COLUMN, Spec
from cate_spark.spec.money import UNIT
from cate_spark.spec.operations import Operations


def to_mapping(spec: Spec, operations: Operations | None = None) -> dict[str, Any]:
    """The config, in full, that gives this Spec."""

    def money(micros: Any) -> float | None:
        return None if micros is None else micros / UNIT

    mapping = dataclasses.asdict(spec)
    positive = list(mapping.pop("positive"))
    if spec.incumbent:
        del mapping["incumbent"]["points"]
    if spec.reasons:
        mapping["reasons"]["for"] = mapping["reasons"].pop("decisions")
    other_columns_price = mapping.pop("other_columns_price")
    mapping |= {
        "label": {"column": spec.label, "positive": positive} if spec.label else None,
        "fees": {name: money(fee) for name, fee in spec.fees.items()},
        "products": {
            p.name: {
                "price": money(p.price),
                "columns": list(p.columns),
                "fee": p.fee,
                "required_for": list(p.required_for),
            }
            for p in spec.products
        },
        "costs": {} if other_columns_price is None else {EVERY_COLUMN: money(other_columns_price)},
        "selector": {"name": spec.selector.name, **spec.selector.options},
        "classifier": {"name": spec.classifier.name, **spec.classifier.options},
    }
    mapping["budget"] |= {"per_record": money(spec.budget.per_record), "average": money(spec.budget.average)}
    if operations:
        nightly = dataclasses.asdict(operations)
        mapping["budget"]["nightly"] = money(nightly.pop("nightly_cap"))
        mapping |= nightly.pop("text") | nightly
    return mapping
