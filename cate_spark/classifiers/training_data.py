"""What every classifier is given to learn from, and gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.features.column import products_of
from cate_spark.features.design_matrix import DesignMatrix
from cate_spark.features.encoder import Encoded
from cate_spark.features.sample import FOLDS, Sample
from cate_spark.model.scorers import Scorer


@dataclass(frozen=True, eq=False)
class Fitted:
    scorer: Scorer
    fold_scorers: tuple[Scorer, ...] = ()  # of masked data: each blind to one of the sample's folds


@dataclass(frozen=True, eq=False)
class TrainingData:
    sample: Sample
    masked: bool  # learn to score any partial record, rather than records just as they are
    seed: int

    def points(self, copies: int) -> tuple[DesignMatrix, Floats, Ints]:
        """A design matrix for the dense classifiers, its points, and the record behind each."""
        batch, records = self.sample.batch, np.tile(np.arange(len(self.sample)), copies if self.masked else 1)
        design = DesignMatrix.fit(
            batch, range(len(batch.columns)), products_of(batch.columns) if self.masked else ()
        )
        batch = batch.take(records)
        shown = random_masks(batch, np.random.default_rng(self.seed)) if self.masked else batch.held
        return design, design.points(batch, shown), records

    def cross_fit(self, fit: Callable[[TrainingData], Scorer]) -> Fitted:
        """One scorer on all records and, for masked data, one without each fold."""
        if not self.masked:
            return Fitted(fit(self))
        parts = (self.sample.take(self.outside(fold)) for fold in range(FOLDS))
        return Fitted(fit(self), tuple(fit(replace(self, sample=part)) for part in parts))

    def outside(self, fold: int) -> Ints:
        """The records of the other folds. A class's only record stays in, so that every fit sees every class."""
        labels = self.sample.labels
        return np.flatnonzero((self.sample.folds != fold) | (np.bincount(labels)[labels] == 1))


def random_masks(batch: Encoded, rng: np.random.Generator) -> Flags:
    """[product, record]: what each record shows. The second half shows just the products that the first hides.

    If the halves are the same records, chance cannot make a product seem to matter. All densities are equally
    common, but for "nothing yet" and "everything", which are the commonest states at night too.
    """
    products, pairs = products_of(batch.columns), (len(batch) + 1) // 2
    first_half = rng.random((len(products), pairs)) < np.linspace(-0.05, 0.5, pairs)
    shown = np.zeros_like(batch.held)
    shown[products] = np.hstack([first_half, ~first_half])[:, : len(batch)]
    return shown & batch.held


def require_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not 0 < value < np.inf:
            raise ValueError(f"{name} must be above zero")
