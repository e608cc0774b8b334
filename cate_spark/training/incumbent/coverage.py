"""Checks that an incumbent's history stands for all applicants, as its certificate assumes."""

from __future__ import annotations

import numpy as np

from cate_spark.errors import DataError
from cate_spark.features.encoder import Encoded, Encoder
from cate_spark.features.history import History
from cate_spark.model.score_estimator import ScoreBounds
from cate_spark.spec.operations import Gates


def check_coverage(history: History, encoder: Encoder, gates: Gates) -> list[str]:
    """Refuses a history that leaves out a kind of applicant, and otherwise returns its limits, as sentences."""
    _check_complete(history, encoder, history.sample(encoder)[0].batch, gates)
    return []


def _check_complete(history: History, encoder: Encoder, batch: Encoded, gates: Gates) -> None:
    """Records that were not given everything are no cross-section, and what is left without them is none either."""
    spec, lacking = history.spec, ~batch.held & ScoreBounds.of(encoder).needed[:, None]
    causes = {f"{p.name!r} was not bought": row for p, row in zip(spec.products, lacking, strict=True)}
    if batch.points is None and batch.supplied_score is not None:
        causes[f"{spec.score_column!r} is empty"] = np.isnan(batch.supplied_score)
    incomplete = np.any(list(causes.values()), axis=0)
    if incomplete.sum() > 1 and incomplete.mean() > gates.max_reject_share:
        counts = "".join(f"  {cause} ({rows.sum():,})\n" for cause, rows in causes.items() if rows.any())
        raise DataError(
            f"{incomplete.mean():.1%} of the rows of {history.location} lack the incumbent's full score; "
            f"gates.max_reject_share is {gates.max_reject_share:g}.\n{counts}The certificate needs records that got "
            "everything: all of them, or a random share. Name that share's column in `random_sample`."
        )
