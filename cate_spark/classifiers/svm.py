"""An RBF support vector machine, calibrated by Platt's method on held-out margins."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np
from sklearn.linear_model import LogisticRegression
from sklearn.svm import SVC

from cate_spark.classifiers.lesson import Fitted, Lesson, require_positive
from cate_spark.classifiers.logistic import prior_logits
from cate_spark.core.arrays import Floats, Ints
from cate_spark.core.design import Design
from cate_spark.core.scorers import Kernel, Linear, Scorer

_CALIBRATION_FOLDS = 3
_MOST_COPIES = 3


@dataclass(frozen=True)
class Options:
    l2: float = 0.1  # the inverse of scikit-learn's C
    gamma: float | None = None  # by default, one over the points' total variance
    balanced: bool = False
    rows: int = 3000  # the time to fit grows faster than its square

    def __post_init__(self) -> None:
        require_positive(self, "l2", "gamma")
        if self.rows < 100:
            raise ValueError("rows must be 100 or more")


def fit(lesson: Lesson, options: Options) -> Fitted:
    return lesson.cross_fit(lambda part: _fit_one(part, options))


def _fit_one(lesson: Lesson, options: Options) -> Scorer:
    sample = lesson.sample.at_most(options.rows)
    design, points, records = replace(lesson, sample=sample).points(
        min(options.rows // len(sample), _MOST_COPIES)
    )
    labels = sample.labels[records]
    variance = points.var(axis=0).sum()
    if not variance or np.bincount(sample.labels).min() < 2:
        prior = prior_logits(lesson.sample.labels)
        return Linear(design, np.zeros((design.width, len(prior))), prior)

    gamma = options.gamma or 1 / variance
    penalty = options.l2 * len(records) / len(sample)
    machine = SVC(C=1 / penalty, gamma=gamma, class_weight="balanced" if options.balanced else None)

    def machines(rows: Ints) -> list[SVC]:
        """One machine for two classes; otherwise one for each class against the rest."""
        targets = [1] if sample.classes == 2 else range(sample.classes)
        return [SVC(**machine.get_params()).fit(points[rows], labels[rows] == target) for target in targets]

    folds = sample.folds[records] % _CALIBRATION_FOLDS
    margins = np.empty((len(points), len(sample.offset)))
    for fold in np.unique(folds):
        # A class that lies wholly in this fold has to stay in, or there is no machine for it.
        unseen = np.isin(labels, labels[folds != fold], invert=True)
        fitted = machines(np.flatnonzero((folds != fold) | unseen))
        margins[folds == fold] = np.column_stack([m.decision_function(points[folds == fold]) for m in fitted])
    calibration = LogisticRegression(C=100, max_iter=1000).fit(margins, labels)
    shift = sample.offset - lesson.sample.offset
    return to_kernel(machines(np.arange(len(points))), calibration, design, points, shift)


def to_kernel(
    machines: list[SVC],
    calibration: LogisticRegression,
    design: Design,
    points: Floats,
    shift: Floats | float = 0.0,
) -> Kernel:
    duals = np.zeros((len(points), len(machines)))
    for index, machine in enumerate(machines):
        duals[machine.support_, index] = machine.dual_coef_[0]
    support = duals.any(axis=1)
    biases = np.array([machine.intercept_[0] for machine in machines])
    return Kernel(
        design,
        points[support],
        float(machines[0].gamma),
        weights=duals[support] @ calibration.coef_.T,
        intercept=biases @ calibration.coef_.T + calibration.intercept_ + shift,
    )
