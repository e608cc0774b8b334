"""Bands of the score, narrowest around the cut-off, and how far each borrows from its neighbours."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats, Ints

_OFFSETS = 0.6 * np.sinh(np.linspace(-3, 3, 61))  # of the edges from a threshold, in log odds

_USUAL_WIDTH, _USUAL_CASES = 2.5, 2000  # so many bands are blended when the rarer class has so many records


def band_edges(thresholds: Floats) -> Floats:
    """Each threshold has the edges that are nearer to it than to any other."""
    edges = thresholds[:, None] + _OFFSETS
    nearest = np.abs(edges[:, :, None] - thresholds).argmin(axis=2)
    return edges[nearest == np.arange(len(thresholds))[:, None]]


def band_of(scores: Floats, edges: Floats) -> Ints:
    """Settled records, whose scores are NaN, have a band of their own after all the others."""
    return (np.searchsorted(edges, scores) + np.isnan(scores)).astype(np.min_scalar_type(len(edges) + 1))


def blending(bands: int, rarer_cases: int, smoothing: float) -> Floats:
    """[band, band]: how much each band's records count towards another's mean.

    Fewer records blend more bands, until a small table's policy is one basket for nearly everyone.
    """
    width = smoothing * _USUAL_WIDTH * (_USUAL_CASES / max(rarer_cases, 1)) ** 0.2
    weights = np.eye(bands + 1)  # the settled borrow nothing, and lend nothing
    if width:
        distances = np.subtract.outer(np.arange(bands), np.arange(bands))
        weights[:-1, :-1] = np.exp(-np.minimum((distances / width) ** 2 / 2, 300 + np.abs(distances)))
    return weights
