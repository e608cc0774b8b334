"""Bands of the score, narrowest around the cut-off, and how far each borrows from its neighbours."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Codes, Floats

_OFFSETS = 0.6 * np.sinh(np.linspace(-3, 3, 61))  # of the edges from the cut-off, in log odds
BANDS = len(_OFFSETS) + 1

_USUAL_WIDTH, _USUAL_CASES = 2.5, 2000  # so many bands are blended when the rarer class has so many records


def band_edges(threshold_logit: float) -> Floats:
    return threshold_logit + _OFFSETS


def band_of(scores: Floats, threshold_logit: float) -> Codes:
    return np.searchsorted(band_edges(threshold_logit), scores).astype(np.uint8)


def blending(rarer_cases: int, smoothing: float) -> Floats:
    """[band, band]: how much each band's records count towards another's mean.

    Fewer records blend more bands, until a small table's policy is one basket for nearly everyone.
    """
    width = smoothing * _USUAL_WIDTH * (_USUAL_CASES / max(rarer_cases, 1)) ** 0.2
    if not width:
        return np.eye(BANDS)
    distances = np.subtract.outer(np.arange(BANDS), np.arange(BANDS))
    return np.exp(-np.minimum((distances / width) ** 2 / 2, 300 + np.abs(distances)))
