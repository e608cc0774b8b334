"""The part of a model's description that covers its products (paid data), its input columns and its reason codes.

The fields of these classes are keys of `inspect --json`. Money is in currency units.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cate_spark.config.money import UNIT
from cate_spark.config.sections import Product
from cate_spark.config.spec import Spec
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.report.steps import Names

_CLEAR_TREND = 0.5  # three quarters of a column's effect goes one way


@dataclass(frozen=True)
class ProductDescription:
    name: str
    price: float
    fee: str | None
    columns: Names
    share: float  # of the records, for which it is bought
    required_for: Names
    history_share: float | None  # of the history's records, for which it was bought
    no_hit_rate: float  # in the history
    price_by: dict[str, Any] | None
    no_hit_price: float | None


@dataclass(frozen=True)
class BackupDescription:
    """A product that is ordered in place of another, after a no-hit or a failure."""

    name: str
    price: float
    fee: str | None
    price_by: dict[str, Any] | None
    no_hit_price: float | None
    backs_up: str


@dataclass(frozen=True)
class InputDescription:
    column: str
    product: str | None  # None for a free column, which need not be bought
    importance: float  # a share of the whole
    direction: str | None  # as it rises, the score goes "up", "down", "mostly up", "mostly down" or "mixed"
    highest_level: str | None  # of a categorical column: the category that raises the score most
    monotone: bool
    reason: str | None  # its reason code, if it has one


@dataclass(frozen=True)
class ReasonsDescription:
    top: int  # the most reason codes that a record gets
    decisions: Names  # those that get reason codes
    reference_records: int  # the size of the group that a record is compared with
    reference_scores: tuple[float, float]  # the lowest and the highest


def describe_products(model: Model, card: ModelCard) -> Iterator[ProductDescription]:
    for index, product in enumerate(model.spec.products):
        yield ProductDescription(
            **_price_terms(product),
            columns=product.columns,
            share=card.purchase_shares[index],
            required_for=product.required_bands,
            history_share=card.past_purchases.shares[index] if card.past_purchases else None,
            no_hit_rate=float(model.no_hit_rates[index]),
        )


def describe_backups(spec: Spec) -> Iterator[BackupDescription]:
    for backup in spec.backups:
        yield BackupDescription(**_price_terms(backup), backs_up=str(backup.backs_up))


def describe_inputs(model: Model, card: ModelCard) -> Iterator[InputDescription]:
    spec = model.spec
    owners = {column: product.name for product in spec.products for column in product.columns}
    for each in card.inputs:
        yield InputDescription(
            column=each.column,
            product=owners.get(each.column),
            importance=each.importance,
            direction=None if each.trend is None else _trend_in_words(each.trend),
            highest_level=each.highest_level,
            monotone=each.column in spec.monotone,
            reason=spec.reasons.codes.get(each.column) if spec.reasons else None,
        )


def describe_reasons(model: Model, card: ModelCard, decisions: Names) -> ReasonsDescription | None:
    if not ((reasons := model.spec.reasons) and (found := card.reference)):
        return None
    explained = tuple(decisions[each] for each in model.spec.explained_decisions if decisions)
    scores = found.lowest_score, found.highest_score
    return ReasonsDescription(reasons.top, explained, found.records, scores)


def _price_terms(product: Product) -> dict[str, Any]:
    """Returns the fields that a product and a backup share."""
    by, no_hit = product.price_by, product.no_hit_price
    price_by = by and {"column": by.column, "prices": {key: each / UNIT for key, each in by.prices.items()}}
    return {
        "name": product.name,
        "price": product.price / UNIT,
        "fee": product.fee,
        "price_by": price_by,
        "no_hit_price": None if no_hit is None else no_hit / UNIT,
    }


def _trend_in_words(trend: float) -> str:
    if abs(trend) < _CLEAR_TREND:
        return "mixed"
    return "mostly " * (abs(trend) < 1 - 1e-9) + ("up" if trend > 0 else "down")
