"""Why a record got an adverse decision: the columns on which it fell furthest short of those who only just passed."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Floats, Ints
from cate_spark.model import Model
from cate_spark.model.decide import FINAL, Decisions

_NO_REASON = -1
_DECIMALS = 7  # so that equal shortfalls tie, and then go in the config's order


def reason_columns(model: Model, decisions: Decisions) -> dict[str, pa.Array]:
    spec, reasons = model.spec, model.spec.reasons
    assert reasons
    texts = pa.array([reasons.codes.get(c.name, c.name) for c in model.encoder.columns]).dictionary_encode()
    ranked = np.full((reasons.top, len(decisions.status)), _NO_REASON, np.int16)
    records = np.flatnonzero(
        (decisions.status == FINAL) & np.isin(decisions.decision, spec.explained_decisions)
    )
    if len(records):
        ranked[:, records] = _heaviest(
            shortfalls(model, decisions, records), texts.indices.to_numpy(), reasons.top
        )
    columns = (texts.dictionary.take(pa.array(row, mask=row == _NO_REASON)) for row in ranked)
    return dict(zip(reasons.columns, columns, strict=True))


def shortfalls(model: Model, decisions: Decisions, records: Ints) -> Floats:
    """[record, column]: how much each counted against the record; minus infinity where it may not be named."""
    batch, shown = decisions.batch.take(records), decisions.shown.take(records, axis=1)
    contributions = np.empty((len(records), len(batch.columns)))
    for as_planned, classifier in enumerate([model.classifier, model.plan_classifier]):
        if classifier and len(own := np.flatnonzero(decisions.as_planned[records] == as_planned)):
            part = batch if len(own) == len(batch) else batch.take(own)
            contributions[own] = classifier.contributions(part, shown.take(own, axis=1))
    has_data = batch.visible(shown & ~batch.without_data).T & ~np.isnan(contributions)
    against = contributions if model.spec.higher_is_worse else -contributions
    return np.where(has_data, against.round(_DECIMALS), -np.inf)


def _heaviest(shortfalls: Floats, reason_of: Ints, top: int) -> Ints:
    """[rank, record]. Columns that share a code give it once. The first reason is given even if it is no shortfall."""
    ranked, records = np.full((top, len(shortfalls)), _NO_REASON), np.arange(len(shortfalls))
    for rank in range(top):
        column = shortfalls.argmax(axis=1)
        counts = shortfalls[records, column] > (0 if rank else -np.inf)
        ranked[rank, counts] = reason_of[column[counts]]
        shortfalls[reason_of[column, None] == reason_of] = -np.inf
    return ranked
