"""The `svm` classifier: an RBF support vector machine, calibrated by Platt's method on held-out margins.

An SVM's support vectors are training records, which no model may store. So each SVM ("machine") is approximated by one
whose vectors are synthetic points, drawn from a normal distribution with the records' mean and covariance.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from cate_spark.arrays import Floats, Ints
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.learners.training_data import FittedScorers, TrainingData, prior_logits, require_positive
from cate_spark.model.scorers import KernelScorer, LinearScorer, Scorer

_CALIBRATION_FOLDS = 3
_MOST_COPIES = 3
_MOST_VECTORS, _VECTORS_PER_POINT = 1000, 4
_RIDGE = 1e-8  # keeps the synthetic points' kernel matrix invertible


@dataclass(frozen=True)
class SvmOptions:
    """The config's options for `classifier: svm`."""

    l2: float = 0.1  # the inverse of scikit-learn's C
    gamma: float | None = None  # by default, 1 / the sum of the features' variances
    balanced: bool = False
    rows: int = 3000  # the most rows to fit on, as the time taken grows faster than their number squared

    def __post_init__(self) -> None:
        require_positive(self, "l2", "gamma")
        if self.rows < 100:
            raise ValueError("rows must be 100 or more")


Options = SvmOptions


def fit(data: TrainingData, options: SvmOptions) -> FittedScorers:
    """Returns an SVM fitted on the whole sample, plus one per cross-validation fold if `data.masked` is set."""
    return data.cross_fit(lambda part: _fit_calibrated(part, options))


def _fit_calibrated(data: TrainingData, options: SvmOptions) -> Scorer:
    """Returns a calibrated SVM, or a constant scorer if all records are alike or some class has only one record."""
    sample = data.sample.at_most(options.rows)
    copies = min(options.rows // len(sample), _MOST_COPIES)
    design, points, records = replace(data, sample=sample).design_points(copies)
    labels, weights = sample.labels[records], sample.fitting_weights[records]
    variance = points.var(axis=0).sum()
    if not variance or np.bincount(sample.labels).min() < 2:
        prior = prior_logits(np.bincount(data.sample.labels, data.sample.fitting_weights))
        return LinearScorer(design, np.zeros((design.width, len(prior))), prior)

    gamma = options.gamma or 1 / variance
    penalty = options.l2 * len(records) / len(sample)
    svc = SVC(C=1 / penalty, gamma=gamma, class_weight="balanced" if options.balanced else None)
    basis = _SyntheticBasis(points, gamma, data.seed)

    def machines(rows: Ints) -> list[_SyntheticSvm]:
        """Returns one machine for two classes, and otherwise one for each class against the rest."""
        targets = [1] if sample.classes == 2 else range(sample.classes)
        fits = (clone(svc).fit(points[rows], labels[rows] == target, weights[rows]) for target in targets)
        return list(map(basis.projection, fits))

    folds = sample.folds[records] % _CALIBRATION_FOLDS
    margins, fold_machines = np.empty((len(points), len(sample.offset))), []
    for fold in np.unique(folds):
        # A class that occurs only in this fold stays in the training rows, or no SVM could be fitted for it.
        unseen = np.isin(labels, labels[folds != fold], invert=True)
        fitted = machines(np.flatnonzero((folds != fold) | unseen))
        margins[folds == fold] = np.column_stack([m.decision_function(points[folds == fold]) for m in fitted])
        fold_machines.append(fitted)

    # The flags say which paid products a row has, so each can shift the intercept. If products are masked (hidden at
    # random), an SVM refitted on all rows strays too far from the calibrated margins, so the folds' SVMs are averaged.
    flags = points[:, design.width - len(design.flagged) :]
    calibration = LogisticRegression(C=100, max_iter=1000).fit(np.hstack([margins, flags]), labels, weights)
    voters = fold_machines if data.masked else [machines(np.arange(len(points)))]
    return to_kernel(voters, calibration, design, shift=sample.offset - data.sample.offset)


def to_kernel(
    voters: list[list[_SyntheticSvm]],
    calibration: LogisticRegression,
    design: DesignMatrix,
    shift: Floats | float = 0.0,
) -> KernelScorer:
    """Returns one `KernelScorer` that equals the calibrated mean of the `voters`, each a list of one SVM per output.

    The inputs of `calibration` are the mean margin for each output, then flags of which paid products a record has.
    """
    outputs = len(calibration.intercept_)
    by_margin, by_flag = calibration.coef_.T[:outputs] / len(voters), calibration.coef_.T[outputs:]
    machines = [(machine, row) for voter in voters for machine, row in zip(voter, by_margin, strict=True)]
    vectors = np.vstack([machine.support_vectors_ for machine, _ in machines])
    support, positions = np.unique(vectors, axis=0, return_inverse=True)
    weights = np.zeros((len(support), outputs))
    np.add.at(weights, positions.ravel(), np.vstack([np.outer(m.dual_coef_, row) for m, row in machines]))
    intercept = sum(machine.intercept_ * row for machine, row in machines) + calibration.intercept_ + shift
    return KernelScorer(design, support, float(voters[0][0].gamma), weights, by_flag, intercept)


@dataclass(frozen=True, eq=False)
class _SyntheticSvm:
    """A machine on synthetic points. Its fields have the names and the shapes of those of a fitted SVC."""

    gamma: float
    support_vectors_: Floats
    dual_coef_: Floats
    intercept_: Floats

    def decision_function(self, points: Floats) -> Floats:
        """Returns each point's signed margin."""
        return rbf_kernel(points, self.support_vectors_, self.gamma) @ self.dual_coef_[0] + self.intercept_


class _SyntheticBasis:
    """Points from the normal distribution that has the mean and the covariance of the training points."""

    def __init__(self, points: Floats, gamma: float, seed: int) -> None:
        mean = points.mean(axis=0)
        _, spreads, axes = np.linalg.svd((points - mean) / np.sqrt(len(points)), full_matrices=False)
        size = min(_MOST_VECTORS, _VECTORS_PER_POINT * len(points))
        # Multiplying by the axes on both sides makes the points independent of the signs that the SVD chose.
        draws = np.random.default_rng(seed).normal(size=(size, len(mean)))
        self._vectors, self._gamma = mean + (draws @ axes.T * spreads) @ axes, gamma
        self._factor = cho_factor(rbf_kernel(self._vectors, gamma=gamma) + _RIDGE * np.eye(size))

    def projection(self, fitted: SVC) -> _SyntheticSvm:
        """Returns the machine on these points whose margin is nearest to that of `fitted`, in the kernel's norm."""
        margins = rbf_kernel(self._vectors, fitted.support_vectors_, self._gamma) @ fitted.dual_coef_.T
        coefficients = cho_solve(self._factor, margins).T
        return _SyntheticSvm(self._gamma, self._vectors, coefficients, fitted.intercept_)
