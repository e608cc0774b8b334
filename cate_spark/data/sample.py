"""The training sample: the part of the history that is held in memory, with its weights and its folds.

Rare classes are sampled more heavily, and `class_weights` undo that. A product is a set of priced columns, a basket
is a set of products, and a no-hit is a purchase that returned no data.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, effective_size
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.purchases import Purchases

FOLDS = 5
FEWEST_NO_HITS = 10

_CERTAIN_QUANTILE = 0.98  # of the weights; a few huge ones must not thin out all the rest


@dataclass(frozen=True, eq=False)
class Sample:
    """Labelled records in a random but repeatable order, so that any first n are a sample too."""

    batch: EncodedBatch
    labels: Ints
    class_weights: Floats  # records of history that one sampled record of each class stands for
    ids: Ints  # [record]: a hash of its id or, where the history has no ids, a number of its own
    row_weights: Floats  # [record]: from the config's `weight`, or ones
    purchases: Purchases
    is_drawn: Flags  # [record]: whether its label was drawn from a prediction, after products were filled in

    @classmethod
    def of(cls, batch: EncodedBatch, labels: Ints, class_weights: Floats) -> Sample:
        """Returns a sample of independent records of equal weight, which hold their products for no special reason."""
        ids, is_drawn = np.arange(len(labels)), np.zeros(len(labels), bool)
        purchases = Purchases.complete(batch.held)
        return cls(batch, labels, class_weights, ids, np.ones(len(labels)), purchases, is_drawn)

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def classes(self) -> int:
        return len(self.class_weights)

    @property
    def weights(self) -> Floats:
        """How much of the population each record stands for, with a mean of one."""
        weights = self.class_weights[self.labels] * self.fitting_weights
        return weights / weights.mean()

    @property
    def fitting_weights(self) -> Floats:
        """The weights to fit with, whose mean is one. They leave the classes as sampled: see `offset`."""
        return self.row_weights / self.row_weights.mean()

    @property
    def is_weighted(self) -> bool:
        return bool((self.row_weights != 1).any())

    @property
    def is_adjusted(self) -> bool:
        """Whether plain counts of the history's rows would mislead."""
        return self.is_weighted or self.purchases.is_selective

    @property
    def evidence(self) -> Floats:
        """The fitting weights, scaled to add up to the effective sample size, for tests of significance."""
        weights = self.fitting_weights
        return weights * (effective_size(weights) / len(self))

    def basket_weights(self, baskets: Flags) -> Floats:
        """Returns the weights for an estimate that needs each record to hold its basket of [product, record]."""
        return self.weights * self.purchases.weights(baskets, self.batch.held)

    @property
    def offset(self) -> Floats:
        """What to add to logits learnt on this sample to make them hold for the whole history."""
        logs = np.log(self.class_weights)
        return logs[1:] - logs[0] if self.classes == 2 else logs - logs.mean()

    @property
    def no_hit_rates(self) -> Floats:
        """Each product's share of no-hits among its holders. A handful teach nothing, and count as none."""
        no_hits, holders = self.batch.without_data, self.batch.held @ self.weights
        return no_hits @ self.weights / holders.clip(1) * (no_hits.sum(axis=1) >= FEWEST_NO_HITS)

    @cached_property
    def groups(self) -> Ints:
        """For each record, the position of the first record with the same id. With no ids, it is its own."""
        _, first, id_of = np.unique(self.ids, return_index=True, return_inverse=True)
        return first[id_of]

    @property
    def has_repeated_ids(self) -> bool:
        return bool((self.groups != np.arange(len(self))).any())

    @cached_property
    def folds(self) -> Ints:
        """Each record's stratified fold. The records of one id share a fold, and go by their rarest class."""
        sizes = np.bincount(self.labels)
        rarest_first = np.argsort(sizes[self.labels], kind="stable")
        groups, rarest = np.unique(self.groups[rarest_first], return_index=True)
        folds = np.empty(len(self), np.intp)
        by_class = np.argsort(self.labels[rarest_first[rarest]], kind="stable")
        folds[groups[by_class]] = np.arange(len(groups)) % FOLDS
        folds = folds[self.groups]
        # Every fit must see every class, so a class that has only one id is spread by record.
        for label in np.flatnonzero(sizes > 1):
            if not np.ptp(folds[members := self.labels == label]):
                folds[members] = np.arange(sizes[label]) % FOLDS
        return folds

    @cached_property
    def design_effect(self) -> float:
        """How many records say as much of the label as one independent record: 1, unless ids repeat or weights vary."""
        by_weights = len(self) / effective_size(self.fitting_weights)
        if not self.has_repeated_ids:
            return by_weights
        indicators = np.eye(self.classes)[self.labels].T
        residuals = indicators - indicators.mean(axis=1, keepdims=True)
        by_id = np.array([np.bincount(self.groups, each) for each in residuals])
        return by_weights * max(1.0, float((by_id**2).sum() / (residuals**2).sum()))

    def take(self, records: Ints) -> Sample:
        return Sample(
            self.batch.take(records),
            self.labels[records],
            self.class_weights,
            self.ids[records],
            self.row_weights[records],
            self.purchases.take(records),
            self.is_drawn[records],
        )

    def unweighted(self) -> Sample:
        """Returns records kept in proportion to their weights, for a method that takes no weights."""
        if not self.is_weighted:
            return self
        chances = (self.row_weights / np.quantile(self.row_weights, _CERTAIN_QUANTILE)).clip(max=1)
        kept = np.flatnonzero(np.diff(np.ceil(np.cumsum(chances)), prepend=0))
        return replace(self.take(kept), row_weights=np.ones(len(kept)))

    def one_per_id(self) -> Sample:
        """Returns each id's first record, which is a uniform draw from its sampled records."""
        return self.take(np.unique(self.groups)) if self.has_repeated_ids else self

    def at_most(self, size: int) -> Sample:
        """Returns a sample of no more than this size, stratified in the same way."""
        if len(self) <= size:
            return self
        sizes = np.bincount(self.labels, minlength=self.classes)
        quotas = class_quotas(sizes, size)
        kept = [np.flatnonzero(self.labels == label)[:quota] for label, quota in enumerate(quotas)]
        # Interleaved evenly, so that the first n of them are stratified too.
        turns = np.concatenate([np.linspace(0, 1, len(members), endpoint=False) for members in kept])
        records = np.concatenate(kept)[np.argsort(turns, kind="stable")]
        weights = self.class_weights * np.maximum(sizes, 1) / np.maximum(quotas, 1)
        return replace(self.take(records), class_weights=weights)


def class_quotas(sizes: Ints, bound: int) -> Ints:
    """Returns how many of each class to sample: in proportion, but a rare one may fill a third of an equal share."""
    if sizes.sum() <= bound:
        return sizes
    floor = np.minimum(sizes, bound // (3 * len(sizes)))
    raised = sizes * (bound / sizes.sum()) < floor
    rest = np.floor(sizes * ((bound - floor[raised].sum()) / sizes[~raised].sum()))
    return np.where(raised, floor, rest).astype(np.int64)
