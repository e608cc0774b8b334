"""The input and the result of every classifier's `fit`, and the random masks that teach it to score partial records.

A mask says which paid products a training row shows. The others are hidden, as if they had not been bought.
A record holds the products that really were bought for it, and a mask can show only those.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.column import products_of
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import FOLDS, Sample
from cate_spark.learners.tasks import TaskMap, on_threads
from cate_spark.model.scorers import Scorer

_REDRAWS = 60  # attempts to find a record that holds every product that a mask shows


@dataclass(frozen=True, eq=False)
class TrainingData:
    """The sample that a classifier learns from, and how it must learn."""

    sample: Sample
    masked: bool  # learn to score any partial record, rather than records just as they are
    seed: int
    monotone: Mapping[str, str] = field(default_factory=dict)  # "up" or "down", by column name
    map: TaskMap = on_threads  # runs the independent fits

    @property
    def directions(self) -> Ints:
        """The monotone constraint of each column: 1 if the output may only rise with it, -1 if only fall, or else 0."""
        signs = {"up": 1, "down": -1, "": 0}
        return np.array([signs[self.monotone.get(column.name, "")] for column in self.sample.batch.columns])

    def design_points(self, copies: int) -> DesignPoints:
        """Returns the records as a numeric matrix. If `masked`, it has `copies` randomly masked rows per record."""
        batch, records = self.sample.batch, np.arange(len(self.sample))
        flagged = products_of(batch.columns) if self.masked else ()
        design, shown = DesignMatrix.fit(batch, range(len(batch.columns)), flagged), batch.held
        if self.masked:
            records, shown = masked_copies(batch, np.tile(records, copies), np.random.default_rng(self.seed))
        return DesignPoints(design, design.points(batch.take(records), shown), records)

    def cross_fit(self, fit: Callable[[TrainingData], Scorer]) -> FittedScorers:
        """Returns a scorer fitted on all the records and, if `masked`, one more per fold, with that fold left out."""
        if not self.masked:
            return FittedScorers(fit(self))
        sample, seed, monotone = self.sample, self.seed, self.monotone

        def fit_on(records: Ints | None) -> Scorer:
            return fit(
                TrainingData(sample if records is None else sample.take(records), True, seed, monotone)
            )

        scorer, *fold_scorers = self.map(fit_on, [None, *map(self.outside, range(FOLDS))])
        return FittedScorers(scorer, tuple(fold_scorers))

    def outside(self, fold: int) -> Ints:
        """Returns the indices of the records outside this fold, plus any class's only record, so no class is lost."""
        labels = self.sample.labels
        return np.flatnonzero((self.sample.folds != fold) | (np.bincount(labels)[labels] == 1))


class DesignPoints(NamedTuple):
    """The numeric input of logistic regression or the SVM."""

    design: DesignMatrix
    points: Floats  # [row, feature]
    records: Ints  # [row]: the sampled record that the row was made from


@dataclass(frozen=True, eq=False)
class FittedScorers:
    """The scorer (classifier) fitted on the whole sample, and a scorer per fold, fitted with that fold left out."""

    scorer: Scorer
    fold_scorers: tuple[Scorer, ...] = ()  # only for masked data


def masked_copies(batch: EncodedBatch, records: Ints, rng: np.random.Generator) -> tuple[Ints, Flags]:
    """Returns the record behind each masked copy, and the [product, copy] flags of what each copy shows.

    Each entry of `records` gives one copy. The second half of the copies shows just the products that the first half
    hides, so if both halves list the same records, chance cannot make a product seem to matter. The share of products
    that a copy shows is uniform, except that "none" and "all" come up more often, as they do in production.
    """
    products, pairs = products_of(batch.columns), (len(records) + 1) // 2
    first_half = rng.random((len(products), pairs)) < np.linspace(-0.05, 0.5, pairs)
    shown = np.zeros((len(batch.held), len(records)), bool)
    shown[products] = np.hstack([first_half, ~first_half])[:, : len(records)]
    return (records, shown) if batch.held.all() else _among_holders(batch.held, records, shown, rng)


def _among_holders(held: Flags, records: Ints, shown: Flags, rng: np.random.Generator) -> tuple[Ints, Flags]:
    """Returns a record for each mask, and the masks, changed so that no mask shows a product that its record lacks.

    Each mask is limited to a random record's products, and then goes to a random record that holds all that it shows.
    If it were only limited to its own record's products, a hidden product would reveal a past decision not to buy.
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


def prior_logits(class_totals: np.ndarray) -> Floats:
    """Returns the logits that predict these class frequencies: one for two classes, and otherwise one for each."""
    logs = np.log(class_totals)
    return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()


def require_positive(options: object, *names: str) -> None:
    """Raises ValueError if one of the named options is set, and is not a finite number above zero."""
    for name in names:
        value = getattr(options, name)
        if value is not None and not 0 < value < np.inf:
            raise ValueError(f"{name} must be above zero")
