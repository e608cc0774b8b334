"""The config's overrides (conditions that decide a record whatever its score) as they apply to past records."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.history import History
from cate_spark.data.prices import charges
from cate_spark.model.card import OverrideFigures
from cate_spark.model.decide import simulate
from cate_spark.model.model import Model
from cate_spark.policy.overrides import MetOverrides, OverrideList
from cate_spark.training.certifying import start_under_rules


def met_overrides(spec: Spec, history: History, batch: EncodedBatch, rows: Ints) -> MetOverrides | None:
    """Returns which of these sampled rows, which `batch` encodes, meet each of the history's overrides."""
    overrides = OverrideList(spec, history.overrides, list(history.cells))
    cells = {name: history.cells[name].take(rows) for name in overrides.names if name in history.cells}
    return overrides.evaluate(cells, batch)


def override_figures(history: History, model: Model) -> OverrideFigures | None:
    """Returns the share of the history that each override decides, and the bill with them. None if it has none."""
    if not history.overrides:
        return None
    sample, rows = history.sample(model.encoder)
    start = start_under_rules(model.spec, history, sample.batch, rows)
    final = simulate(
        model, sample.batch, start.with_overrides(met_overrides(model.spec, history, sample.batch, rows))
    )
    weights, is_overridden = sample.weights / sample.weights.sum(), final.is_overridden
    shares = np.bincount(final.override[is_overridden], weights[is_overridden], len(history.overrides))
    by_condition = dict.fromkeys((each.when for each in history.overrides), 0.0)
    for override, share in zip(history.overrides, shares.tolist(), strict=True):
        by_condition[override.when] += share
    return OverrideFigures(by_condition, float(charges(model.prices, sample.batch, final.held) @ weights))
