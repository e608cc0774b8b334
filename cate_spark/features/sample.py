"""The bounded sample of history on which everything but the counts is fitted."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.features.encoder import Encoded

FOLDS = 5


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled records in a random but repeatable order, so that any first n are a sample too."""

    batch: Encoded
    labels: Ints
    class_weights: Floats  # records of history that one sampled record of each class stands for

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        return len(self.class_weights)

    @property
    def weights(self) -> Floats:
        """[record], with a mean of one. They differ only where a rare class was sampled more densely."""
        weights = self.class_weights[self.labels]
        return weights / weights.mean()

    @property
    def offset(self) -> Floats:
        """What to add to logits learnt on this sample to make them hold for the whole history."""
        logs = np.log(self.class_weights)
        return logs[1:] - logs[0] if self.classes == 2 else logs - logs.mean()

    @property
    def folds(self) -> Ints:
        """[record]: stratified folds."""
        folds = np.empty(len(self), np.intp)
        folds[np.argsort(self.labels, kind="stable")] = np.arange(len(self)) % FOLDS
        return folds

    def take(self, records: Ints) -> Sample:
        return Sample(self.batch.take(records), self.labels[records], self.class_weights)

    def at_most(self, size: int) -> Sample:
        """A smaller sample, stratified in the same way."""
        if len(self) <= size:
            return self
        sizes = np.bincount(self.labels, minlength=self.classes)
        quotas = class_quotas(sizes, size)
        kept = [np.flatnonzero(self.labels == label)[:quota] for label, quota in enumerate(quotas)]
        # Dealt evenly, so that the first n of them are stratified too.
        turns = np.concatenate([np.linspace(0, 1, len(members), endpoint=False) for members in kept])
        records = np.concatenate(kept)[np.argsort(turns, kind="stable")]
        weights = self.class_weights * np.maximum(sizes, 1) / np.maximum(quotas, 1)
        return Sample(self.batch.take(records), self.labels[records], weights)


def class_quotas(sizes: Ints, bound: int) -> Ints:
    """In proportion, but for rare classes: each may fill a third of an equal share."""
    if sizes.sum() <= bound:
        return sizes
    floor = np.minimum(sizes, bound // (3 * len(sizes)))
    raised = sizes * (bound / sizes.sum()) < floor
    rest = np.floor(sizes * ((bound - floor[raised].sum()) / sizes[~raised].sum()))
    return np.where(raised, floor, rest).astype(np.int64)
