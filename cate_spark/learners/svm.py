"""An RBF support vector machine, calibrated by Platt's method on held-out margins.

Its support vectors are training records, which no model may store. So each machine is replaced by the nearest one
whose vectors are synthetic points, drawn from only the mean and the covariance of the records.
"""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from sklearn.linear_model import LogisticRegression
from sklearn.metrics.pairwise import rbf_kernel
from sklearn.svm import SVC

from cate_spark.arrays import Floats, Ints
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.learners.logistic import prior_logits
from cate_spark.learners.training_data import Fitted, TrainingData, require_positive
from cate_spark.model.scorers import Kernel, Linear, Scorer

_CALIBRATION_FOLDS = 3
_MOST_COPIES = 3
_MOST_VECTORS, _VECTORS_PER_POINT = 1000, 4
_RIDGE = 1e-8  # which keeps the synthetic points' kernel matrix invertible


@dataclass(frozen=True)
class SvmOptions:
    l2: float = 0.1  # the inverse of scikit-learn's C
    gamma: float | None = None  # by default, one over the points' total variance
    balanced: bool = False
    rows: int = 3000  # the time to fit grows faster than its square

    def __post_init__(self) -> None:
        require_positive(self, "l2", "gamma")
        if self.rows < 100:
            raise ValueError("rows must be 100 or more")


Options = SvmOptions


@dataclass(frozen=True, eq=False)
class Machine:
    """A machine on synthetic points. Its fields have the names and the shapes of those of a fitted SVC."""

    gamma: float
    support_vectors_: Floats
    dual_coef_: Floats
    intercept_: Floats

    def decision_function(self, points: Floats) -> Floats:
        return rbf_kernel(points, self.support_vectors_, self.gamma) @ self.dual_coef_[0] + self.intercept_


class SyntheticBasis:
    """Points from the normal distribution that has the mean and the covariance of the training points."""

    def __init__(self, points: Floats, gamma: float, seed: int) -> None:
        mean = points.mean(axis=0)
        _, spreads, axes = np.linalg.svd((points - mean) / np.sqrt(len(points)), full_matrices=False)
        size = min(_MOST_VECTORS, _VECTORS_PER_POINT * len(points))
        # Multiplying by the axes on both sides makes the points independent of the signs that the SVD chose.
        draws = np.random.default_rng(seed).normal(size=(size, len(mean)))
        self._vectors, self._gamma = mean + (draws @ axes.T * spreads) @ axes, gamma
        self._factor = cho_factor(rbf_kernel(self._vectors, gamma=gamma) + _RIDGE * np.eye(size))

    def projection(self, fitted: SVC) -> Machine:
        """Returns the machine on these points whose margin is nearest to that of `fitted`, in the kernel's norm."""
        margins = rbf_kernel(self._vectors, fitted.support_vectors_, self._gamma) @ fitted.dual_coef_.T
        return Machine(self._gamma, self._vectors, cho_solve(self._factor, margins).T, fitted.intercept_)


def fit(data: TrainingData, options: SvmOptions) -> Fitted:
    return data.cross_fit(lambda part: _fit_one(part, options))


def _fit_one(data: TrainingData, options: SvmOptions) -> Scorer:
    sample = data.sample.at_most(options.rows)
    design, points, records = replace(data, sample=sample).points(
        min(options.rows // len(sample), _MOST_COPIES)
    )
    labels, weights = sample.labels[records], sample.fitting_weights[records]
    variance = points.var(axis=0).sum()
    if not variance or np.bincount(sample.labels).min() < 2:
        prior = prior_logits(data.sample.labels, data.sample.fitting_weights)
        return Linear(design, np.zeros((design.width, len(prior))), prior)

    gamma = options.gamma or 1 / variance
    penalty = options.l2 * len(records) / len(sample)
    machine = SVC(C=1 / penalty, gamma=gamma, class_weight="balanced" if options.balanced else None)

    basis = SyntheticBasis(points, gamma, data.seed)

    def machines(rows: Ints) -> list[Machine]:
        """One machine for two classes; otherwise one for each class against the rest."""
        targets = [1] if sample.classes == 2 else range(sample.classes)
        return [
            basis.projection(
                SVC(**machine.get_params()).fit(points[rows], labels[rows] == target, weights[rows])
            )
            for target in targets
        ]

    folds = sample.folds[records] % _CALIBRATION_FOLDS
    margins, fold_machines = np.empty((len(points), len(sample.offset))), []
    for fold in np.unique(folds):
        # A class that lies wholly in this fold has to stay in, or there is no machine for it.
        unseen = np.isin(labels, labels[folds != fold], invert=True)
        fitted = machines(np.flatnonzero((folds != fold) | unseen))
        margins[folds == fold] = np.column_stack([m.decision_function(points[folds == fold]) for m in fitted])
        fold_machines.append(fitted)

    # The held flags give each basket its own level. With masks, a machine refitted on all rows strays too
    # far from the margins that were calibrated, so the folds' own machines vote instead.
    flags = points[:, design.width - len(design.flagged) :]
    calibration = LogisticRegression(C=100, max_iter=1000).fit(np.hstack([margins, flags]), labels, weights)
    voters = fold_machines if data.masked else [machines(np.arange(len(points)))]
    return to_kernel(voters, calibration, design, shift=sample.offset - data.sample.offset)


def to_kernel(
    voters: list[list[Machine]],
    calibration: LogisticRegression,
    design: DesignMatrix,
    shift: Floats | float = 0.0,
) -> Kernel:
    """`calibration` reads the voters' mean margin for each output, and then the design's held flags."""
    outputs = len(calibration.intercept_)
    by_margin, by_flag = calibration.coef_.T[:outputs] / len(voters), calibration.coef_.T[outputs:]
    machines = [(machine, row) for voter in voters for machine, row in zip(voter, by_margin, strict=True)]
    vectors = np.vstack([machine.support_vectors_ for machine, _ in machines])
    support, place = np.unique(vectors, axis=0, return_inverse=True)
    weights = np.zeros((len(support), outputs))
    np.add.at(weights, place.ravel(), np.vstack([np.outer(m.dual_coef_, row) for m, row in machines]))
    intercept = sum(machine.intercept_ * row for machine, row in machines) + calibration.intercept_ + shift
    return Kernel(design, support, float(voters[0][0].gamma), weights, by_flag, intercept)
