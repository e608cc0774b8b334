"""How a config differs from the version that it is to run with."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from cate_spark.features.cells import level_key
from cate_spark.spec import Product, Spec
from cate_spark.spec.money import format_money
from cate_spark.spec.names import name_key
from cate_spark.spec.scorecard import Scorecard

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
        "label": spec.target and (name_key(spec.target), set(map(level_key, spec.positive))),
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
