"""Adverse action reasons: the factors in which a record fell furthest short of the applicants who only just passed.

A factor is a column, or a no-hit, which is a bought product (set of priced columns) that returned no data.
"""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.encoder import EncodedBatch
from cate_spark.model.model import FINAL, Decisions, Model
from cate_spark.model.target import target_for

_NO_REASON = -1
_DECIMALS = 7  # so that equal shortfalls tie, and then go in the config's order


def reason_columns(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    """Returns the columns `reason_1`, `reason_2` and so on, which are null where a record has no such reason."""
    spec, reasons = model.spec, model.spec.reasons
    assert reasons
    texts = pa.array(_texts(model)).dictionary_encode()
    ranked = np.full((reasons.top, len(decisions.status)), _NO_REASON, np.int16)
    is_explained = (decisions.status == FINAL) & np.isin(decisions.decision, spec.explained_decisions)
    if len(records := np.flatnonzero(is_explained)):
        by_factor = shortfalls(model, decisions, records)
        ranked[:, records] = _ranking(by_factor, texts.indices.to_numpy(), reasons.top)
    columns = (texts.dictionary.take(pa.array(row, mask=row == _NO_REASON)) for row in ranked)
    return dict(zip(reasons.columns, columns, strict=True))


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


def _texts(model: Model) -> list[str]:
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
    totals = (shortfalls @ np.eye(reason_of.max() + 1)[reason_of]).round(_DECIMALS)
    # If no reason has a positive total, the one with the largest single shortfall is named.
    offset = np.flatnonzero(totals.max(axis=1) <= 0)
    largest = shortfalls[offset].argmax(axis=1)
    totals[offset, reason_of[largest]] = shortfalls[offset, largest].round(_DECIMALS)

    ranked, records = np.empty((top, len(totals)), np.intp), np.arange(len(totals))
    for rank in range(top):
        reason = totals.argmax(axis=1)
        ranked[rank] = np.where(totals[records, reason] > 0, reason, _NO_REASON)
        totals[records, reason] = 0
    return ranked
