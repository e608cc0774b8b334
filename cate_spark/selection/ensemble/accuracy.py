"""How ensemble feature selection rates a subset of columns: the mean held-out score of a panel of three classifiers."""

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

from cate_spark.selection.ensemble.base_selectors import normal_scores, standardise

_NEIGHBOURS = 15


@dataclass
class SubsetScorer:
    """A caching scorer of column subsets. A draw is one random choice of training rows and of rows to score."""

    panel: ClassifierPanel
    numbers: np.ndarray  # [row, column], already scaled
    free: np.ndarray  # [row, column]: the columns that cost nothing, which are added to every subset
    labels: np.ndarray
    splits: Sequence[tuple[np.ndarray, np.ndarray]]  # per draw: indices of the training and scored rows
    seed: int
    n_jobs: int | None
    _cache: dict[tuple[int, tuple[int, ...]], float] = field(default_factory=dict)

    def scores(self, candidates: Sequence[Sequence[Sequence[int]]]) -> np.ndarray:
        """Returns each candidate's mean score over the draws. A candidate has one subset of columns for each draw."""
        keys = [[(draw, tuple(sorted(subset))) for draw, subset in enumerate(each)] for each in candidates]
        new = sorted({key for each in keys for key in each if key not in self._cache})
        tasks = (
            delayed(self.panel.score)(self._with_free(subset), self.labels, *self.splits[draw], self.seed)
            for draw, subset in new
        )
        self._cache.update(zip(new, Parallel(self.n_jobs)(tasks), strict=True))
        return np.array([np.mean([self._cache[key] for key in each]) for each in keys]).round(12)

    def _with_free(self, subset: Sequence[int]) -> np.ndarray:
        """Returns the [row, column] values of the free columns, followed by the subset's."""
        return np.hstack([self.free, self.numbers[:, list(subset)]])


@dataclass(frozen=True)
class ClassifierPanel:
    """The classifiers that judge a subset, with their scaling of the columns and their metric."""

    scale: Callable[[np.ndarray], np.ndarray]
    classifiers: Callable[[int, int], list[BaseEstimator]]  # from the number of rows and a seed
    metric: Callable[[np.ndarray, np.ndarray], float]
    folds: int | None  # cross-validation folds within the scored rows; None fits once, on the training rows

    def score(
        self, numbers: np.ndarray, labels: np.ndarray, earlier: np.ndarray, rows: np.ndarray, seed: int
    ) -> float:
        """Returns the classifiers' mean metric on `rows`. `earlier` are the training rows, used if `folds` is None."""
        if self.folds is None:
            splits = [(earlier, rows)]
        else:
            folds = stratified_parts(labels[rows], min(self.folds, len(rows)), np.random.default_rng(seed))
            splits = [(np.delete(rows, fold), rows[fold]) for fold in folds]
        with config_context(assume_finite=True, skip_parameter_validation=True):
            scores = [self._mean_test_metric(numbers, labels, train, test, seed) for train, test in splits]
        return float(np.mean(scores))

    def _mean_test_metric(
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


def accuracy(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Returns the share of the rows whose likeliest class is the true one."""
    return float(np.mean(probabilities.argmax(axis=1) == labels))


def auc(labels: np.ndarray, probabilities: np.ndarray) -> float:
    """Returns the mean one-vs-rest AUC of the classes present. scikit-learn's AUC raises if a class is absent."""
    ranks = rankdata(probabilities, axis=0)
    areas = [
        (ranks[labels == label, label].mean() - (count + 1) / 2) / (len(labels) - count)
        for label, count in zip(*np.unique(labels, return_counts=True), strict=True)
    ]
    return float(np.mean(areas))


def _published_classifiers(rows: int, seed: int) -> list[BaseEstimator]:
    return [
        RandomForestClassifier(100, max_depth=2, random_state=seed),
        BaggingClassifier(n_estimators=100, random_state=seed),
        KNeighborsClassifier(min(_NEIGHBOURS, rows), weights="distance"),
    ]


def light_classifiers(rows: int, seed: int) -> list[BaseEstimator]:
    """Returns the default panel's classifiers. They are deterministic, so a score varies only with the data."""
    return [
        LogisticRegression(C=0.1, tol=1e-3, max_iter=1000),
        GaussianNB(var_smoothing=0.1),
        KNeighborsClassifier(min(max(_NEIGHBOURS, rows // 20), rows), weights="distance", algorithm="brute"),
    ]


PUBLISHED_PANEL = ClassifierPanel(standardise, _published_classifiers, accuracy, folds=10)
# Accuracy cannot tell subsets apart when one class is rare: every subset predicts the majority class.
LIGHT_PANEL = ClassifierPanel(normal_scores, light_classifiers, auc, folds=None)


def stratified_parts(
    labels: np.ndarray, parts: int, rng: np.random.Generator, most: int | None = None
) -> list[np.ndarray]:
    """Returns row indices for `parts` stratified folds, using up to `most` rows per class. A class may be tiny."""
    shuffled = np.concatenate(
        [rng.permutation(np.flatnonzero(labels == label))[:most] for label in np.unique(labels)]
    )
    return [shuffled[part::parts] for part in range(parts)]
