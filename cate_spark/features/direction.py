"""Which end of a score is the bad one, as the outcomes show it."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Floats

_LEAST_AUC, _STANDARD_ERRORS = 0.55, 3.0


@dataclass(frozen=True)
class Direction:
    higher_is_worse: bool
    auc: float  # of the score, when it is read in that direction


def score_direction(scores: Floats, is_bad: Flags) -> Direction | None:
    """The direction that the outcomes show, by the Mann-Whitney test, or None if they show none clearly."""
    bad, good = scores[is_bad], np.sort(scores[~is_bad])
    if not (pairs := len(bad) * len(good)):
        return None
    auc = float((np.searchsorted(good, bad) + np.searchsorted(good, bad, "right")).sum() / (2 * pairs))
    error = np.sqrt((len(scores) + 1) / (12 * pairs))
    if abs(auc - 0.5) < max(_LEAST_AUC - 0.5, _STANDARD_ERRORS * error):
        return None
    return Direction(auc > 0.5, max(auc, 1 - auc))
