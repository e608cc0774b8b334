"""Adverse action reasons: the factors in which a record fell furthest short of the applicants who only just passed.

A factor is a column, or a no-hit, which is a bought product (set of priced columns) that returned no data.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.sections import Reasons
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch
from cate_spark.model.model import UNDECIDED, Decisions, Model
from cate_spark.model.target import target_for
from cate_spark.policy.overrides import OverrideList

_NO_REASON = -1
DECIMALS = 7  # so that equal shortfalls tie, and then go in the config's order


def reason_names(spec: Spec, overrides: OverrideList | None) -> tuple[str, ...]:
    """Returns the names of the columns of reasons. Without `reasons`, there is one if an override has a reason."""
    if spec.reasons:
        return spec.reasons.columns
    return Reasons(top=1).columns if overrides and any(overrides.reasons) else ()


def reason_columns(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    """Returns the columns `reason_1`, `reason_2` and so on, which are null where a record has no such reason.

    An override's reason comes first. The model's own follow it only if the model alone gives the same decision.
    """
    spec, overrides = model.spec, decisions.overrides
    if not (names := reason_names(spec, overrides)):
        return {}
    of_factors = factor_texts(model) if spec.reasons else []
    texts = pa.array(
        [*of_factors, *(overrides.reasons if overrides else ())], pa.string()
    ).dictionary_encode()
    text_of = texts.indices.fill_null(_NO_REASON).to_numpy()
    ranked = np.full((len(names), len(decisions.status)), _NO_REASON, np.int16)
    if spec.reasons and len(records := np.flatnonzero(_is_explained(spec, decisions))):
        by_factor = shortfalls(model, decisions, records)
        ranked[:, records] = _ranking(by_factor, text_of[: len(of_factors)], len(names))
    if len(records := np.flatnonzero(decisions.is_overridden)):
        ranked[:, records] = _led_by(
            text_of[len(of_factors) + decisions.override[records]], ranked[:, records]
        )
    columns = (texts.dictionary.take(pa.array(row, mask=row == _NO_REASON)) for row in ranked)
    return dict(zip(names, columns, strict=True))


def _is_explained(spec: Spec, decisions: Decisions) -> Flags:
    """Returns which records are final with a decision of the model's that gets reasons."""
    agrees = (decisions.final_decisions(spec)[0] == decisions.decision) & (decisions.decided_by != UNDECIDED)
    return (decisions.is_by_model | agrees) & np.isin(decisions.decision, spec.explained_decisions)


def _led_by(first: Ints, ranked: Ints) -> Ints:
    """Returns the [rank, record] reasons after each record's `first` one, which is not repeated."""
    longer = np.vstack([first, np.where(ranked == first, _NO_REASON, ranked)])
    return np.take_along_axis(longer, np.argsort(longer == _NO_REASON, axis=0, kind="stable"), axis=0)[:-1]


def shortfalls(model: Model, decisions: Decisions, records: Ints) -> Floats:
    """Returns how much each factor counted against each record, as [record, factor].

    The factors are the columns, and then the no-hit of each product. A factor that a record lacks counts zero.
    """
    batch, shown = decisions.batch.take(records), decisions.shown.take(records, axis=1)
    contributions = np.empty((len(records), len(batch.columns)))
    for as_planned, classifier in enumerate([model.classifier, model.plan_classifier]):
        if classifier and len(own := np.flatnonzero(decisions.as_planned[records] == as_planned)):
            part = batch if len(own) == len(batch) else batch.take(own)
            contributions[own] = classifier.contributions(part, shown.take(own, axis=1))
    of_columns = np.where(batch.visible(shown & ~batch.without_data).T, contributions, 0)
    of_no_hits = _no_hit_contributions(model, batch, shown & batch.without_data, contributions)
    factors = np.nan_to_num(np.hstack([of_columns, of_no_hits]), copy=False)
    return factors if model.spec.higher_is_worse else -factors


def _no_hit_contributions(model: Model, batch: EncodedBatch, no_hits: Flags, contributions: Floats) -> Floats:
    """Returns each no-hit's contribution to the score, over all of the product's columns, as [record, product]."""
    products = np.array([column.product for column in batch.columns])
    target, totals = target_for(model.spec), np.zeros(no_hits.shape)
    for product in np.flatnonzero(no_hits.any(axis=1)).tolist():
        of_columns = contributions[np.ix_(no_hits[product], products == product)]
        totals[product, no_hits[product]] = target.no_hit_contribution(model, product, of_columns)
    return totals.T


def factor_texts(model: Model) -> list[str]:
    """Returns the wording of each factor: its text in the config's `reasons.codes`, or else its name.

    If a product and a column share a name, the text under that name in `reasons.codes` describes the column's values.
    That text would be wrong for a no-hit, so the no-hit is worded as the product's name.
    """
    spec = model.spec
    assert spec.reasons
    codes, inputs = spec.reasons.codes, {*spec.observed, *spec.priced_columns}
    return [
        *(codes.get(column.name, column.name) for column in model.encoder.columns),
        *(each.name if each.name in inputs else codes.get(each.name, each.name) for each in spec.products),
    ]


def _ranking(shortfalls: Floats, reason_of: Ints, top: int) -> Ints:
    """Returns the `top` reason indices as [rank, record], or _NO_REASON. Factors with the same wording are summed."""
    totals = (shortfalls @ np.eye(reason_of.max() + 1)[reason_of]).round(DECIMALS)
    # If no reason has a positive total, the one with the largest single shortfall is named.
    offset = np.flatnonzero(totals.max(axis=1) <= 0)
    largest = shortfalls[offset].argmax(axis=1)
    totals[offset, reason_of[largest]] = shortfalls[offset, largest].round(DECIMALS)

    ranked, records = np.empty((top, len(totals)), np.intp), np.arange(len(totals))
    for rank in range(top):
        reason = totals.argmax(axis=1)
        ranked[rank] = np.where(totals[records, reason] > 0, reason, _NO_REASON)
        totals[records, reason] = 0
    return ranked
