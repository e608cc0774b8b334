"""The comparison of a config's Spec with that of the stored model version that it is to run with."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from cate_spark.config.keys import DECIDES, WARNS, values_marked
from cate_spark.config.money import format_money
from cate_spark.config.names import name_key, name_keys
from cate_spark.config.scorecard import Scorecard
from cate_spark.config.spec import Product, Spec
from cate_spark.data.cells import level_key
from cate_spark.errors import ConfigError

# A message lists these keys first. Any other follows them.
_FIRST_KEYS = """id label observed categorical exact_text special_values products budget.per_record budget.max_products
    budget.average rounds decision bands incumbent incumbent.max_disagreement incumbent.confidence reasons"""


@dataclass(frozen=True)
class Differences:
    """The ways in which a config differs from a version."""

    prices: list[str]  # a sentence for each
    decisions: list[str]  # the config keys that would make a model decide or order in another way
    training: list[str]  # the config keys that bear only on training and reports

    def require_agreement(self, version: str, is_chosen: bool) -> None:
        """Raises ConfigError if prices differ, or if decisions do and the user did not choose this version."""
        faults = self.prices[:10]
        if self.decisions and not is_chosen:
            faults.append(
                f"The config differs from version {version} in {', '.join(self.decisions)}, so the version would not "
                "decide or order as the config says."
            )
        if faults:
            advice = "Run `replan` or `train` with this config, or change the config back."
            raise ConfigError("\n".join([*faults, advice]))


def differences(configured: Spec, stored: Spec) -> Differences:
    """Returns how the specs differ. What the config leaves unsaid of the points table and best band does not count."""
    configured = configured.resolve(stored.priced_columns)
    ours, theirs = _decision_terms(configured), _decision_terms(stored, is_stored=True)
    our_training, their_training = (values_marked(WARNS, Spec, spec) for spec in (configured, stored))
    return Differences(
        prices=list(_price_conflicts(configured, stored)),
        decisions=[key for key, value in ours.items() if value != theirs.get(key)],
        training=[key for key, value in our_training.items() if value != their_training[key]],
    )


def _decision_terms(spec: Spec, is_stored: bool = False) -> dict[str, object]:
    """Returns all that bears on decisions and orders, other than prices, by config key.

    Those are the keys marked DECIDES, and some that are compared in a way of their own.
    """
    incumbent, reasons = spec.incumbent, spec.reasons
    terms: dict[str, object] = {
        **dict.fromkeys(_FIRST_KEYS.split()),
        **{key: _comparable(value) for key, value in values_marked(DECIDES, Spec, spec).items()},
        "label": spec.learnt_label and (name_key(spec.learnt_label), set(map(level_key, spec.positive))),
        "special_values": {name_key(name): set(own) for name, own in spec.special_values.items() if own},
        "products": {
            each.name: (_source(each), set(each.required_for), values_marked(DECIDES, Product, each))
            for each in spec.orderable
        },
        "decision": None if incumbent else spec.decision,
        "bands": spec.bands and replace(spec.bands, best=None),
        "incumbent": incumbent and (bool(incumbent.scorecard), _comparable(incumbent.score_column)),
        "reasons": reasons and (reasons.top, set(spec.explained_decisions), reasons.codes),
    }
    if spec.scorecard:
        terms["the points table"] = _contents(spec.scorecard)
    if spec.bands and (spec.best_band or is_stored):
        terms["bands.best"] = spec.higher_is_worse
    return terms


def _comparable(value: Any) -> object:
    """Returns a name without its letter case, a list of names without its order too, and anything else as it is."""
    if isinstance(value, tuple) and all(isinstance(each, str) for each in value):
        return name_keys(value)
    return name_key(value) if isinstance(value, str) else value


def _source(product: Product) -> tuple[frozenset[str], str | None]:
    """Returns what a product delivers, by which it is known under any name."""
    return name_keys(product.columns), product.backs_up


def _contents(table: Scorecard) -> object:
    return table.base_points, {name_key(variable.name): set(variable.bins) for variable in table.variables}


def _price_conflicts(configured: Spec, stored: Spec) -> Iterator[str]:
    """Yields a sentence for each price or fee that differs."""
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
