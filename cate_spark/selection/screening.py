"""Two choices made on the training sample: how many clusters of applicants to form, and which paid columns to keep."""

from __future__ import annotations

import numpy as np
from scipy.special import xlogy
from sklearn.cluster import KMeans

from cate_spark.arrays import Codes, Flags, Floats, Ints
from cate_spark.data.column import FREE
from cate_spark.data.sample import FOLDS, Sample
from cate_spark.model.clustering import Clustering

_CLUSTER_COUNTS = (1, 2, 3, 4, 5, 6, 8, 12, 16)  # the numbers of clusters that are tried
_SCREENING_ROWS, _CENTRE_ROWS = 30_000, 5_000  # the most records used in all, and to fit k-means
_LEAST_EVIDENCE = 5.0  # in nats: the clusters must make the held-out labels 150 times as likely
_LEADING_COLUMNS = 3  # a cluster is scored by this many of its most predictive paid columns
# Pseudo-counts that shrink the class shares in a bin towards its cluster, and those in a cluster towards all records.
_PRIOR_RECORDS = 20


def choose_cluster_count(sample: Sample, space: Clustering, seed: int) -> int:
    """Returns k for k-means: the best for finding useful paid columns or the best for predicting risk, if larger."""
    sample = sample.at_most(_SCREENING_ROWS)
    points = space.points(sample.batch)
    codes = sample.batch.coarse_codes()[_priced_column_mask(sample)]
    distinct = len(np.unique(points[:_CENTRE_ROWS], axis=0)) if points.shape[1] else 1
    counts = [count for count in _CLUSTER_COUNTS if count <= distinct]
    of_columns, of_risk = np.empty((2, len(counts), FOLDS))
    for row, count in enumerate(counts):
        clusters = np.zeros(len(sample), np.intp)
        if count > 1:
            clusters = KMeans(count, n_init=2, random_state=seed).fit(points[:_CENTRE_ROWS]).predict(points)
        groups = sample.folds * count + clusters
        by_fold = _tables(codes, groups, FOLDS * count, sample)
        by_fold = by_fold.reshape(len(codes), FOLDS, count, -1, sample.classes).swapaxes(0, 1)
        of_columns[row] = [_held_out_information(by_fold.sum(axis=0) - fold, fold) for fold in by_fold]
        sizes = _tally(groups, FOLDS * count, sample.classes, sample.tallies).reshape(FOLDS, count, -1)
        of_risk[row] = [_held_out_risk(sizes.sum(axis=0) - fold, fold) for fold in sizes]
    means = of_columns.mean(axis=1)
    error = of_columns[means.argmax()].std(ddof=1) / np.sqrt(FOLDS)
    gains = of_risk.sum(axis=1)
    for_columns = np.argmax(means >= means.max() - error)  # the fewest within a standard error of the best
    for_risk = gains.argmax() if gains.max() > _LEAST_EVIDENCE else 0
    return counts[max(for_columns, for_risk)]


def shortlist(sample: Sample, clusters: Ints, most: int) -> Ints:
    """Returns the indices of all free columns and the `most` paid ones of top chi-squared, overall or in a cluster."""
    priced = _priced_column_mask(sample)
    tables = _tables(sample.batch.coarse_codes()[priced], clusters, clusters.max() + 1, sample)
    overall, by_cluster = _z_scores(tables.sum(axis=1, keepdims=True)), _z_scores(tables)
    best = np.argsort(-np.hstack([overall, by_cluster]).max(axis=1), kind="stable")[:most]
    return np.sort(np.append(np.flatnonzero(~priced), np.flatnonzero(priced)[best]))


def _priced_column_mask(sample: Sample) -> np.ndarray:
    return np.array([column.product != FREE for column in sample.batch.columns])


def _tables(codes: Codes, groups: Ints, group_count: int, sample: Sample) -> Ints:
    """Returns weighted counts by [paid column, group, bin, class], of the records for which the column was bought."""
    shape = group_count, int(codes.max()) + 1, sample.classes
    tallies, visible = sample.tallies, sample.batch.visible(sample.batch.held)[_priced_column_mask(sample)]
    tables = [
        _tally(groups * shape[1] + row, shape[0] * shape[1], shape[2], tallies, shown)
        for row, shown in zip(codes, visible, strict=True)
    ]
    return np.reshape(tables, (len(codes), *shape))


def _tally(
    cells: Ints, size: int, classes: int, tallies: list[tuple[Ints, Floats]], shown: Flags | bool = True
) -> Floats:
    """Returns the flat [cell, class] table of `Sample.tallies`, for the `shown` records."""
    return np.sum(
        [np.bincount(cells * classes + own, weights * shown, size * classes) for own, weights in tallies], 0
    )


def _z_scores(tables: Ints) -> Floats:
    """Returns Pearson's chi-squared of each [column, group] with the label, in standard deviations above chance."""
    by_bin, by_class = tables.sum(axis=3, keepdims=True), tables.sum(axis=2, keepdims=True)
    expected = by_bin * by_class / np.maximum(by_bin.sum(axis=2, keepdims=True), 1)
    statistic = ((tables - expected) ** 2 / np.maximum(expected, 1)).sum(axis=(2, 3))
    freedom = (((by_bin > 0).sum(axis=(2, 3)) - 1) * ((by_class > 0).sum(axis=(2, 3)) - 1)).clip(1)
    return (statistic - freedom) / np.sqrt(2 * freedom)


def _held_out_information(train: Ints, test: Ints) -> float:
    """Returns the nats per held-out record that each cluster's best columns add to predicting the label."""
    by_class = train.sum(axis=2, keepdims=True) + 0.5
    prior = by_class / by_class.sum(axis=3, keepdims=True)
    posterior = (train + _PRIOR_RECORDS * prior) / (train.sum(axis=3, keepdims=True) + _PRIOR_RECORDS)
    gains = xlogy(test, posterior / prior).sum(axis=(2, 3))
    scores = _z_scores(train)
    leading = np.argsort(-scores, axis=0, kind="stable")[:_LEADING_COLUMNS]
    clear = np.take_along_axis(scores, leading, axis=0) > 3 + np.sqrt(2 * np.log(len(scores)))
    return float((np.take_along_axis(gains, leading, axis=0) * clear).sum() / max(test[0].sum(), 1))


def _held_out_risk(train: np.ndarray, test: np.ndarray) -> float:
    """Returns the held-out log-likelihood gained by knowing the cluster, in nats, from two [cluster, class] tables."""
    prior = (train.sum(axis=0) + 0.5) / (train.sum(axis=0) + 0.5).sum()
    posterior = (train + _PRIOR_RECORDS * prior) / (train.sum(axis=1, keepdims=True) + _PRIOR_RECORDS)
    return float(xlogy(test, posterior / prior).sum())
