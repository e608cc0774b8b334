"""A test of whether those who chose a product's holders knew something that the history does not record."""

from __future__ import annotations

import numpy as np
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

from cate_spark.arrays import Flags, Floats
from cate_spark.features.ranks import NormalScores
from cate_spark.features.sample import Sample

LEAST_EXPLAINED = 0.01  # of the variance of the label that the recorded columns leave

_STANDARD_ERRORS = 4.5
_ROWS = 15_000


def unrecorded_knowledge(sample: Sample, holders: Flags) -> float | None:
    """The share of the label's remaining variance that holding explains, if that is clear and above the limit.

    Label and holding are each predicted, out of fold, from the free columns and from the products that more records
    hold, which could have been bought first. Their errors are then correlated (double machine learning).
    """
    earlier = sample.batch.held.sum(axis=1) > holders.sum()
    rows = np.unique(sample.groups)[:_ROWS]
    batch = sample.batch.take(rows).holding(earlier[:, None])
    points = np.hstack([NormalScores(batch).of(batch), batch.held.T])
    label = sample.labels[rows] == np.bincount(sample.labels).argmax()
    targets = np.column_stack([label, holders[rows]]).astype(float)
    of_label, of_holding = _errors(points[:, np.ptp(points, axis=0) > 0], targets, sample.folds[rows] % 3).T
    products = of_label * of_holding
    explained = products.sum() ** 2 / max((of_label**2).sum() * (of_holding**2).sum(), 1e-12)
    is_clear = abs(products.sum()) > _STANDARD_ERRORS * np.sqrt((products**2).sum())
    return float(explained) if is_clear and explained > LEAST_EXPLAINED else None


def _errors(points: Floats, targets: Floats, folds: np.ndarray) -> Floats:
    """By trees that also see a linear prediction of each target, since old rules often cut a linear score."""
    errors = targets - targets.mean(axis=0)
    for fold in np.unique(folds) if points.size else ():
        inside = folds == fold
        linear = Ridge(10.0).fit(points[~inside], targets[~inside]).predict(points)
        both = np.hstack([points, linear])
        for index, target in enumerate(targets.T):
            trees = HistGradientBoostingRegressor(
                max_iter=60, max_leaf_nodes=12, max_bins=64, early_stopping=False, random_state=0
            )
            errors[inside, index] = target[inside] - trees.fit(both[~inside], target[~inside]).predict(
                both[inside]
            )
    return errors
