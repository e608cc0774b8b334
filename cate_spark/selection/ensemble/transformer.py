"""`GreedyEnsembleSelector`: Gangavarapu and Patil's (2019) feature selection, for scikit-learn and without Spark."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike
from sklearn.base import BaseEstimator
from sklearn.feature_selection import SelectorMixin
from sklearn.utils import Tags, check_random_state
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_is_fitted, validate_data

from cate_spark.errors import DataError, listing
from cate_spark.selection.ensemble.base_selectors import varies
from cate_spark.selection.ensemble.method import can_be_sampled, run_ensemble, settings_for


class GreedyEnsembleSelector(SelectorMixin, BaseEstimator):
    """A feature selector that keeps the columns that win a weighted vote of five filters, tuned on held-out rows.

    Columns are numbers and may hold NaN. The label has two or more classes.

    Parameters
    ----------
    preset : {"default", "published"}
        "published" takes the authors' classifiers and search sizes, and is far slower.
    search : {"genetic", "greedy"}
        How to tune the vote: ψ weakens poor filters, τ strengthens good ones' objections, and θ is the threshold.
    subset_size : int, optional
        The most columns that each filter chooses. The default is twice the square root of the number of columns.
    n_jobs : int, optional
        How many subsets of columns are scored in parallel. The result does not depend on it.
    random_state : int, RandomState or None
        Seeds the samples and the search.

    Attributes
    ----------
    support_ : ndarray of bool
        The columns kept.
    scores_ : ndarray
        Each column's overall score in the vote; minus infinity for a constant column.
    findings_ : dict
        Each filter's subset and accuracy, ψ, τ and θ with their effects, and the search's progress.
    """

    def __init__(
        self,
        *,
        preset: str = "default",
        search: str = "genetic",
        subset_size: int | None = None,
        n_jobs: int | None = None,
        random_state: int | np.random.RandomState | None = 0,
    ) -> None:
        self.preset = preset
        self.search = search
        self.subset_size = subset_size
        self.n_jobs = n_jobs
        self.random_state = random_state

    def fit(self, X: ArrayLike, y: ArrayLike) -> GreedyEnsembleSelector:
        """Chooses the columns to keep, and returns this selector.

        Parameters
        ----------
        X : array-like of shape (n_samples, n_features)
            The candidate columns.
        y : array-like of shape (n_samples,)
            The label.
        """
        settings = settings_for(self.preset, self.search, self.subset_size)
        values, y = validate_data(self, X, y, dtype=np.float64, ensure_all_finite="allow-nan")
        labels = _class_numbers(y)
        varying = np.flatnonzero(varies(values))
        if not varying.size:
            raise DataError("Every column is constant, so there is nothing to select.")

        seed = int(check_random_state(self.random_state).randint(2**31 - 1))
        columns = np.arange(self.n_features_in_)
        names = getattr(self, "feature_names_in_", [f"x{column}" for column in columns])
        names = [names[column] for column in varying]
        outcome = run_ensemble(values[:, varying], names, labels, settings, seed, n_jobs=self.n_jobs)

        self.support_ = np.isin(columns, varying[list(outcome.kept)])
        self.scores_ = np.full(len(columns), -np.inf)
        self.scores_[varying] = outcome.scores
        self.findings_ = outcome.findings
        return self

    def _get_support_mask(self) -> np.ndarray:
        check_is_fitted(self)
        return self.support_

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = True
        tags.target_tags.required = True
        tags.transformer_tags.preserves_dtype = ["float64", "float32"]
        return tags


def _class_numbers(y: ArrayLike) -> np.ndarray:
    """Returns the labels as numbers from 0. Raises DataError unless at least two classes have 3 or more rows each."""
    check_classification_targets(y)
    classes, labels, counts = np.unique(y, return_inverse=True, return_counts=True)
    if not can_be_sampled(labels):
        raise DataError(
            "The ensemble draws three samples, so it needs two classes with at least 3 rows each. "
            f"The label has {len(classes)} class(es), {listing(classes.tolist())}, "
            f"with {listing(counts.tolist())} row(s)."
        )
    return labels
