"""How the objects of an older model format become today's. Stored files are never rewritten.

A migration gets an object's fields, with those that are objects already migrated. A new field that has a default
needs none.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from cate_spark.features.column import EMPTY, FREE
from cate_spark.features.sample import FEWEST_NO_HITS

Fields = dict[str, Any]


def _replan_cache_from_1(fields: Fields) -> Fields:
    tables = fields.pop("validation_tables")
    return fields | {
        "prediction_tables": {key.replace("surprise:", "log_loss:"): tables[key] for key in tables}
    }


def _model_from_1(fields: Fields) -> Fields:
    """A product had at most as many no-hits as its fullest column had empty cells."""
    encoder, bins, start = fields["encoder"], fields["history_bins"], 0
    rates = np.ones(len(encoder.spec.products) + 1)
    for column in encoder.columns:
        own, start = bins[start : start + column.coarse_bins], start + column.coarse_bins
        rate = own[EMPTY] / own.sum() if own[EMPTY] >= FEWEST_NO_HITS else 0
        rates[column.product] = min(rates[column.product], rate)
    return fields | {"no_hit_rates": rates[:FREE]}


def _replan_cache_from_2(fields: Fields) -> Fields:
    """Its encoder may name rare levels, which a new version must not store. With no digest, `replan` trains in full."""
    return fields | {"sample_digest": ""}


def _agreement_from_2(fields: Fields) -> Fields:
    """Every record had the same weight."""
    decisions = np.array(fields["decisions"])
    wrong = decisions.sum(axis=0) - decisions.diagonal()
    return fields | {
        "wrongly_given": tuple((wrong / max(decisions.sum() + fields["incomplete"], 1)).tolist())
    }


def _spec_from_2(fields: Fields) -> Fields:
    """Where the bands' names did not show which end was the best, the end that got no reasons was."""
    bands, reasons = fields.get("bands"), fields.get("reasons")
    if not (bands and reasons) or bands.best_by_name:
        return fields
    ends = [label for label in (bands.labels[0], bands.labels[-1]) if label not in reasons.decisions]
    return fields | {"bands": replace(bands, best=ends[0])} if len(ends) == 1 else fields


# By the stored name of the type, and then by the format that is migrated from.
MIGRATIONS: dict[str, dict[int, Callable[[Fields], Fields]]] = {
    "groundwork": {1: _replan_cache_from_1, 2: _replan_cache_from_2},
    "model": {1: _model_from_1},
    "agreement": {2: _agreement_from_2},
    "spec": {2: _spec_from_2},
}
