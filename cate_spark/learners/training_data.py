"""What every classifier is given to learn from, and gives back."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.column import products_of
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import Encoded
from cate_spark.data.sample import FOLDS, Sample
from cate_spark.model.scorers import Scorer

_REDRAWS = 60  # in the search for a record that holds a mask


@dataclass(frozen=True, eq=False)
class Fitted:
    scorer: Scorer
    fold_scorers: tuple[Scorer, ...] = ()  # of masked data: each blind to one of the sample's folds


@dataclass(frozen=True, eq=False)
class TrainingData:
    sample: Sample
    masked: bool  # learn to score any partial record, rather than records just as they are
    seed: int
    monotone: Mapping[str, str] = field(default_factory=dict)  # as in the config

    @property
    def directions(self) -> Ints:
        """[column]: 1 where the output may only rise with the column's quantity, -1 only fall, and otherwise 0."""
        signs = {"up": 1, "down": -1, "": 0}
        return np.array([signs[self.monotone.get(column.name, "")] for column in self.sample.batch.columns])

    def points(self, copies: int) -> tuple[DesignMatrix, Floats, Ints]:
        """A design matrix for the dense classifiers, its points, and the record behind each."""
        batch, records = self.sample.batch, np.tile(np.arange(len(self.sample)), copies if self.masked else 1)
        design = DesignMatrix.fit(
            batch, range(len(batch.columns)), products_of(batch.columns) if self.masked else ()
        )
        shown = batch.held
        if self.masked:
            records, shown = masked_copies(batch, records, np.random.default_rng(self.seed))
        return design, design.points(batch.take(records), shown), records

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


def masked_copies(batch: Encoded, records: Ints, rng: np.random.Generator) -> tuple[Ints, Flags]:
    """The record behind each copy, and [product, copy] what it shows.

    The second half shows just the products that the first hides. If the halves are the same records, chance
    cannot make a product seem to matter. All densities are equally common, but for "nothing yet" and
    "everything", which are the commonest states at night too.
    """
    products, pairs = products_of(batch.columns), (len(records) + 1) // 2
    first_half = rng.random((len(products), pairs)) < np.linspace(-0.05, 0.5, pairs)
    shown = np.zeros((len(batch.held), len(records)), bool)
    shown[products] = np.hstack([first_half, ~first_half])[:, : len(records)]
    return (records, shown) if batch.held.all() else _among_holders(batch.held, records, shown, rng)


def _among_holders(held: Flags, records: Ints, shown: Flags, rng: np.random.Generator) -> tuple[Ints, Flags]:
    """Cuts each mask to what some record holds, and gives it to a random one of all the records that hold it.

    Were a mask only cut to its own record's products, a hidden product would tell that history had passed that
    record over.
    """
    examples = rng.choice(records, len(records))
    shown = shown & held[:, examples]
    masks, lacking = np.packbits(shown, axis=0), np.packbits(~held, axis=0)
    drawn, unmatched = records.copy(), np.arange(len(records))
    for _ in range(_REDRAWS):
        unmatched = unmatched[(masks[:, unmatched] & lacking[:, drawn[unmatched]]).any(axis=0)]
        drawn[unmatched] = rng.choice(records, len(unmatched))
    drawn[unmatched] = examples[unmatched]
    return drawn, shown


def require_positive(options: object, *names: str) -> None:
    for name in names:
        value = getattr(options, name)
        if value is not None and not 0 < value < np.inf:
            raise ValueError(f"{name} must be above zero")
