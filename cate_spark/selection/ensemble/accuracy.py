"""How good a subset is: the mean score of three classifiers on rows that they were not fitted to."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
from scipy.stats import rankdata
from sklearn import config_context
from sklearn.base import BaseEstimator
from sklearn.dummy import DummyClassifier
from sklearn.ensemble import BaggingClassifier, RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.naive_bayes import GaussianNB
from sklearn.neighbors import KNeighborsClassifier
from sklearn.utils.parallel import Parallel, delayed

from cate_spark.selection.ensemble.table import normal_scores, standardise, stratified_parts

_NEIGHBOURS = 15


def accuracy(labels: np.ndarray, probabilities: np.ndarray) -> float:
    return float(np.mean(probabilities.argmax(axis=1) == labels))


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Each class that occurs against the rest, averaged. scikit-learn's refuses when a class is absent."""
    ranks = rankdata(probabilities, axis=0)
    areas = [
        (ranks[labels == label, label].mean() - (count + 1) / 2) / (len(labels) - count)
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True)
    ]
    return float(np.mean(areas))


def published_classifiers(rows: int, seed: int) -> list[BaseEstimator]:
    return [
        RandomForestClassifier(100, max_depth=2, random_state=seed),
        BaggingClassifier(n_estimators=100, random_state=seed),
        KNeighborsClassifier(min(_NEIGHBOURS, rows), weights="distance"),
    ]


def light_classifiers(rows: int, seed: int) -> list[BaseEstimator]:
    """None is random, so two subsets differ by their columns alone."""
    return [
        LogisticRegression(C=0.1, tol=1e-3, max_iter=1000),
        GaussianNB(var_smoothing=0.1),
        KNeighborsClassifier(min(max(_NEIGHBOURS, rows // 20), rows), weights="distance", algorithm="brute"),
    ]


@dataclass(frozen=True)
class Panel:
    scale: Callable[[np.ndarray], np.ndarray]
    classifiers: Callable[[int, int], list[BaseEstimator]]
    metric: Callable[[np.ndarray, np.ndarray], float]
    folds: int | None  # within the sample that is scored; None fits once, on the samples before it

    def score(
        self, numbers: np.ndarray, labels: np.ndarray, earlier: np.ndarray, rows: np.ndarray, seed: int
    ) -> float:
        if self.folds is None:
            splits = [(earlier, rows)]
        else:
            folds = stratified_parts(labels[rows], min(self.folds, len(rows)), np.random.default_rng(seed))
            splits = [(np.delete(rows, fold), rows[fold]) for fold in folds]
        with config_context(assume_finite=True, skip_parameter_validation=True):
            return float(
                np.mean([self._scores(numbers, labels, train, test, seed) for train, test in splits])
            )

    def _scores(
        self, numbers: np.ndarray, labels: np.ndarray, train: np.ndarray, test: np.ndarray, seed: int
    ) -> float:
        known = numbers[train]
        informed = np.ptp(known, axis=0).any()
        scores = []
        for classifier in self.classifiers(len(train), seed) if informed else [DummyClassifier()]:
            classifier.fit(known, labels[train])
            probabilities = np.zeros((len(test), labels.max() + 1))
            probabilities[:, classifier.classes_] = classifier.predict_proba(numbers[test])
            scores.append(self.metric(labels[test], probabilities))
        return float(np.mean(scores))


PUBLISHED_PANEL = Panel(standardise, published_classifiers, accuracy, folds=10)
# Accuracy cannot tell subsets apart when one class is rare: every one of them predicts the other.
LIGHT_PANEL = Panel(normal_scores, light_classifiers, auc, folds=None)


@dataclass
class SubsetScorer:
    """Scores subsets on one sample of each draw. Many genomes keep the same columns: each is scored once."""

    panel: Panel
    numbers: np.ndarray
    free: np.ndarray  # columns that join every subset
    labels: np.ndarray
    splits: Sequence[tuple[np.ndarray, np.ndarray]]  # for each draw, the earlier samples and the scored one
    seed: int
    n_jobs: int | None
    _cache: dict[tuple[int, tuple[int, ...]], float] = field(default_factory=dict)

    def scores(self, candidates: Sequence[Sequence[Sequence[int]]]) -> np.ndarray:
        """A candidate has a subset for each draw, and its score is their mean."""
        keys = [[(draw, tuple(sorted(subset))) for draw, subset in enumerate(each)] for each in candidates]
        new = sorted({key for each in keys for key in each if key not in self._cache})
        tasks = (
            delayed(self.panel.score)(self._with_free(subset), self.labels, *self.splits[draw], self.seed)
            for draw, subset in new
        )
        self._cache.update(zip(new, Parallel(self.n_jobs)(tasks), strict=True))
        return np.array([np.mean([self._cache[key] for key in each]) for each in keys]).round(12)

    def _with_free(self, subset: Sequence[int]) -> np.ndarray:
        return np.hstack([self.free, self.numbers[:, list(subset)]])
