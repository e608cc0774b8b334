"""The two ways to fit the configured classifier: to score with any subset of paid products, or only with those bought.

A basket is the set of paid products (data) that a record holds, that is, has bought. Where past purchases were
selective, the classifier is recalibrated for each basket, so that merely holding a product does not change a record's
predicted risk. That needs random purchases: some past records whose products were bought by chance.
"""

from __future__ import annotations

from dataclasses import replace
from itertools import product

import numpy as np
from scipy.optimize import minimize

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns, effective_size
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import Sample
from cate_spark.learners import learner_named
from cate_spark.learners.tasks import TaskMap, on_threads
from cate_spark.learners.training_data import FittedScorers, TrainingData
from cate_spark.model.families import Family, Response
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.model.scorers import BasketCalibration, Classifier

_MOST_BASKETS = 128  # the most baskets that get a calibration of their own
_MOST_HOLDERS = 10_000  # the most records used to calibrate one basket
_RIDGE = 20.0  # the penalty that shrinks a calibration towards no change
_LEAST_SLOPE = 0.05  # positive, so that calibration keeps the scores' order and any `monotone` constraints


def fit_for_any_basket(spec: Spec, sample: Sample, tasks: TaskMap = on_threads) -> OutOfFoldPredictions:
    """Returns a classifier that can score any basket, with its cross-validation copies. Prices play no part."""
    fitted = _fit_scorers(
        spec, TrainingData(sample, masked=True, seed=spec.seed, monotone=spec.monotone, map=tasks)
    )
    live, *folds = (Classifier(scorer, sample.offset) for scorer in (fitted.scorer, *fitted.fold_scorers))
    return _recalibrated(OutOfFoldPredictions(sample, sample.folds, live, tuple(folds)))


def fit_for_plans(spec: Spec, sample: Sample, bought: Flags, tasks: TaskMap = on_threads) -> Classifier:
    """Returns a classifier fitted with data imputed wherever `bought[product, record]` is false (Das et al., 2021)."""
    bought = bought & sample.batch.held
    fill = _fill_values(sample.batch.holding(bought), spec.fill)
    filled = Sample.of(sample.batch.filled(bought, fill), sample.labels, sample.class_weights)
    filled = replace(filled, row_weights=sample.row_weights)
    fitted = _fit_scorers(spec, TrainingData(filled, masked=False, seed=spec.seed, map=tasks))
    return Classifier(fitted.scorer, sample.offset, fill)


def _fit_scorers(spec: Spec, data: TrainingData) -> FittedScorers:
    learner = learner_named(spec.classifier.name)
    return learner.fit(data, learner.Options(**spec.classifier.options))


def _fill_values(acquired: EncodedBatch, fill: str) -> Floats:
    """Returns each column's imputed value: zero (NaN for a category) or, if `fill` is "mean", its mean or mode."""
    fills = []
    for column, values in zip(acquired.columns, acquired.values, strict=True):
        if column.is_category:
            levels, counts = np.unique(values[~np.isnan(values)], return_counts=True)
            fills.append(levels[counts.argmax()] if fill == "mean" and len(levels) else np.nan)
        else:
            quantities = values[column.is_quantity(values)]
            fills.append(quantities.mean() if fill == "mean" and len(quantities) else 0.0)
    return np.array(fills)


def _recalibrated(out_of_fold: OutOfFoldPredictions) -> OutOfFoldPredictions:
    """Returns the classifiers recalibrated for each basket, or unchanged if history has no random purchases."""
    sample = out_of_fold.sample
    if not sample.purchases.random.any():
        return out_of_fold
    baskets, held = _baskets_to_correct(sample.batch.held), sample.batch.held
    fits = np.array([_corrections(out_of_fold, basket) for basket in baskets]).swapaxes(0, 1)
    distances = 1.01 - held.mean(axis=1)
    live, *folds = (
        replace(each, calibration=BasketCalibration(baskets, distances, 1 + own[:, :1], own[:, 1:]))
        for each, own in zip((out_of_fold.classifier, *out_of_fold.fold_classifiers), fits, strict=True)
    )
    return OutOfFoldPredictions(sample, out_of_fold.folds, live, tuple(folds))


def _baskets_to_correct(held: Flags) -> Flags:
    """Returns [basket, product] flags: every basket if they are few, or else the common ones and single products."""
    if 2 ** len(held) <= _MOST_BASKETS:
        return np.array(list(product([False, True], repeat=len(held))))
    patterns, pattern_of = distinct_columns(held)
    common = patterns[np.argsort(-np.bincount(pattern_of), kind="stable")[: _MOST_BASKETS // 2]]
    nothing, singles = np.zeros(len(held), bool), np.eye(len(held), dtype=bool)
    return np.unique(np.vstack([nothing, ~nothing, common, singles])[:_MOST_BASKETS], axis=0)


def _corrections(out_of_fold: OutOfFoldPredictions, basket: Flags) -> list[Floats]:
    """Returns a basket's calibrations, each as [change of slope, *intercepts], fitted on the records that hold it.

    The first uses all folds, and each later one leaves out one fold. Records are weighted to represent the population.
    """
    sample, holding = out_of_fold.sample, out_of_fold.holding(np.flatnonzero(basket).tolist())
    weights = sample.basket_weights(holding) * sample.batch.held[basket].all(axis=0)
    holders, weights = _thinned(weights)
    logits = out_of_fold.take(holders).logits(holding[:, holders])
    response = Response.of(sample)
    family, targets, time = response.family, response.targets[holders], response.time[holders]
    parts = (out_of_fold.folds[holders] != fold for fold in range(-1, len(out_of_fold.fold_classifiers)))
    return [_fit_correction(family, logits[part], targets[part], weights[part], time[part]) for part in parts]


def _fit_correction(family: Family, logits: Floats, targets: Floats, weights: Floats, time: Floats) -> Floats:
    """Returns the change of slope, and then the intercepts, that minimise the ridge-penalised loss."""
    if not len(weights):
        return np.zeros(1 + logits.shape[1])
    weights = weights * (effective_size(weights) / weights.sum()) * time

    def loss(change: Floats) -> tuple[float, Floats]:
        outputs = (1 + change[0]) * logits + change[1:]
        errors = family.derivatives(outputs, targets)[0] * weights[:, None]
        value = (weights * family.losses(outputs, targets).sum(axis=1)).sum()
        gradient = np.append((errors * logits).sum(), errors.sum(axis=0))
        return value + _RIDGE / 2 * (change**2).sum(), gradient + _RIDGE * change

    bounds = [(_LEAST_SLOPE - 1, None), *[(None, None)] * logits.shape[1]]
    return minimize(loss, np.zeros(len(bounds)), jac=True, method="L-BFGS-B", bounds=bounds).x


def _thinned(weights: Floats) -> tuple[Ints, Floats]:
    """Returns a bounded subsample's indices and new weights. Heavy records all stay, as sampling them is noisiest."""
    least = weights.sum() / _MOST_HOLDERS if np.count_nonzero(weights) > _MOST_HOLDERS else 1e-300
    kept = np.flatnonzero(np.diff(np.ceil(np.cumsum(np.minimum(weights, least) / least)), prepend=0))
    return kept, np.maximum(weights[kept], least)
