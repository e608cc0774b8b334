"""What every classifier is given to learn from, and gives back."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.features.column import FREE
from cate_spark.features.design_matrix import DesignMatrix
from cate_spark.features.sample import FOLDS, Sample
from cate_spark.model.scorers import Scorer


@dataclass(frozen=True, eq=False)
class Fitted:
    scorer: Scorer
    fold_scorers: tuple[Scorer, ...] = ()  # of a masked lesson: each blind to one of the sample's folds


@dataclass(frozen=True, eq=False)
class TrainingData:
    sample: Sample
    masked: bool  # learn to score any partial record, rather than records just as they are
    seed: int

    @property
    def products(self) -> list[int]:
        return sorted({column.product for column in self.sample.batch.columns} - {FREE})

    def copies(self, count: int, salt: int = 0) -> tuple[Ints, Flags]:
        """Records, and the [product, copy] that each shows. Masks come in every density, equally often."""
        held = self.sample.batch.held
        if not self.masked:
            return np.arange(len(self.sample)), held
        rng = np.random.default_rng([self.seed, salt])
        records = np.tile(np.arange(len(self.sample)), count)
        shown = np.zeros((len(held), len(records)), bool)
        # The ends are widened, as "nothing yet" and "everything" are the two commonest states of all.
        density = rng.uniform(-0.05, 1.05, len(records))
        for product in self.products:
            shown[product] = (rng.random(len(records)) < density) & held[product, records]
        return records, shown

    def points(self, copies: int) -> tuple[DesignMatrix, Floats, Ints]:
        """A design for the dense classifiers, its points, and the record behind each."""
        batch = self.sample.batch
        design = DesignMatrix.fit(batch, range(len(batch.columns)), self.products if self.masked else ())
        records, shown = self.copies(copies)
        return design, design.points(batch.take(records), shown), records

    def cross_fit(self, fit: Callable[[TrainingData], Scorer]) -> Fitted:
        """One scorer on all records and, for a masked lesson, one without each fold."""
        if not self.masked:
            return Fitted(fit(self))
        parts = (self.sample.take(self.outside(fold)) for fold in range(FOLDS))
        return Fitted(fit(self), tuple(fit(replace(self, sample=part)) for part in parts))

    def outside(self, fold: int) -> Ints:
        """The records of the other folds. A class's only record stays in, so that every fit sees every class."""
        labels = self.sample.labels
        return np.flatnonzero((self.sample.folds != fold) | (np.bincount(labels)[labels] == 1))


def require_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not 0 < value < np.inf:
            raise ValueError(f"{name} must be above zero")
