"""Out-of-fold predictions from any basket (a set of paid data products, by index), used to choose what to buy."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass, field, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, sigmoid
from cate_spark.data.sample import Sample
from cate_spark.model.scorers import Classifier

_LABEL_WEIGHT = 0.5  # the label's share in `planning_outcomes`; the prediction has the rest


@dataclass(frozen=True, eq=False)
class OutOfFoldPredictions:
    """A sample with a classifier for each of its folds, and a cache of their predictions by basket."""

    sample: Sample
    folds: Ints  # each record's fold number
    classifier: Classifier  # fitted to the whole sample, and used in production
    fold_classifiers: tuple[Classifier, ...]  # each fitted without its own fold of the sample
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # the cache, which is stored with the model
    filled_in_outcomes: Floats | None = None  # overrides `planning_outcomes` for counts or imputed data
    credibility: float = 1.0  # the share of a measured gain that is believed, where a purchase must pay

    def logits(self, held: Flags) -> Floats:
        """Returns logits, a row per record, from the products that `held[product, record]` marks and the record has."""
        logits = np.empty((len(self.sample), len(self.classifier.offset)))
        for fold, classifier in enumerate(self.fold_classifiers):
            records = np.flatnonzero(self.folds == fold)
            batch = self.sample.batch.binned().take(records)
            logits[records] = classifier.logits(batch, held[:, records] & batch.held)
        return logits

    def take(self, records: Ints) -> OutOfFoldPredictions:
        outcomes = None if self.filled_in_outcomes is None else self.filled_in_outcomes[records]
        sample, folds = self.sample.take(records), self.folds[records]
        return replace(self, sample=sample, folds=folds, tables={}, filled_in_outcomes=outcomes)

    def planning_outcomes(self) -> Ints | Floats:
        """Returns the outcome against which each record's loss is measured when baskets are compared.

        With two classes, the label is averaged with the prediction from all products: the same mean, far less noise.
        """
        if self.filled_in_outcomes is not None:
            return self.filled_in_outcomes
        if self.sample.classes > 2:
            return self.sample.labels
        informed = sigmoid(self.predict(range(len(self.sample.batch.held)))[:, 0])
        return _LABEL_WEIGHT * self.sample.labels + (1 - _LABEL_WEIGHT) * informed

    def predict(self, basket: Collection[int]) -> Floats:
        """Returns out-of-fold logits from the free columns and this basket's products. They are cached as float16."""
        return self.cached("", basket, lambda: self.logits(self.holding(basket)).astype(np.float16))

    def predict_live(self, basket: Collection[int]) -> Floats:
        """Returns in-sample logits for this basket, from the production classifier, which has seen every fold."""
        batch = self.sample.batch

        def compute() -> np.ndarray:
            return self.classifier.logits(batch, self.holding(basket) & batch.held).astype(np.float32)

        return self.cached("live:", basket, compute)

    def cached(self, kind: str, basket: Collection[int], compute: Callable[[], np.ndarray]) -> Floats:
        """Returns the result of `compute`, which is called only the first time for this `kind` and basket."""
        key = kind + ",".join(map(str, sorted(basket)))
        if key not in self.tables:
            self.tables[key] = compute()
        return self.tables[key].astype(float)

    def holding(self, basket: Collection[int]) -> Flags:
        """Returns a boolean [product, record] array in which the rows of the basket's products are True."""
        held = np.zeros_like(self.sample.batch.held)
        held[list(basket)] = True
        return held
