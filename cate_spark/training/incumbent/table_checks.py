"""Checks that a points table, as it was read, gives the history the scores that its owner means."""

from __future__ import annotations

import logging
from dataclasses import replace

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History
from cate_spark.model.score_estimator import full_scores
from cate_spark.spec.operations import Gates

_SCORE_TOLERANCE = 0.5  # points: a column may hold the table's scores rounded

log = logging.getLogger(__name__)


def check_points_table(history: History, encoder: Encoder, gates: Gates) -> None:
    batch = history.sample(encoder)[0].batch
    if encoder.points_table and batch.supplied_score is not None:
        computed = full_scores(encoder, replace(batch, supplied_score=None))
        _check_table(history, computed, batch.supplied_score, gates)


def _check_table(history: History, computed: Floats, supplied: Floats, gates: Gates) -> None:
    spec, differ = history.spec, np.abs(computed - supplied) > _SCORE_TOLERANCE
    if not differ.any():
        return
    pairs = list(zip(computed[differ].tolist(), supplied[differ].tolist(), strict=True))[:3]
    found = (
        f"The points table does not reproduce {spec.score_column!r} for {differ.sum():,} of {len(differ):,} rows: "
        f"it gives {', '.join(f'{ours:g} for {theirs:g}' for ours, theirs in pairs)}."
    )
    if differ.mean() > gates.max_reject_share:
        raise DataError(f"{found} Check its base points, special_values and the decimals of its bins.")
    log.warning("%s The column's score counts for those.", found)
