"""The training `Sample`, which is the part of the history held in memory, and the `Purchases` that its records made.

A record holds a product (a set of priced columns) if it bought it. A basket is a set of products, and a no-hit is a
purchase that returned no data. Rare classes are sampled more heavily, and `class_weights` undo that. In a selective
history, not every record bought every product. A product's holders can then be weighted to stand for all records, but
only if it was bought at random. An explored record is one that was chosen at random to buy everything.
"""

from __future__ import annotations

import csv
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Codes, Flags, Floats, Ints, distinct_columns, effective_size
from cate_spark.config.spec import EXPLORE_SHARE, PLANNED_PRODUCTS, Spec
from cate_spark.data.cells import to_levels, to_numbers
from cate_spark.data.claims import SLICES_PER_CLAIM, Claims
from cate_spark.data.encoder import Cells, EncodedBatch, RowErrors

FOLDS = 5
FEWEST_NO_HITS = 10  # a product with fewer is treated as if it had none
FEWEST_HOLDERS = 20  # nothing can be learnt about a product with fewer
FULL_COVERAGE = 0.98  # a product held by this share counts as bought for all; gaps are vendor errors
WORDS_FOR_NO = {"0", "no", "n", "f", "na", "n/a", "nan", "null"}
FALSE_ALARMS = 0.001  # the chance that a random choice of records passes for a deliberate one

# `unweighted` keeps every record whose weight is above this quantile, so a few huge weights cannot thin out the rest.
_CERTAIN_QUANTILE = 0.98
_YES_WORDS = {"1", "yes", "y", "t"}


@dataclass(frozen=True, eq=False)
class Sample:
    """A weighted sample of labelled records, in a random but repeatable order, so any first n are a sample too."""

    batch: EncodedBatch
    labels: Ints
    class_weights: Floats  # records of history that one sampled record of each class stands for
    ids: Ints  # [record]: a hash of its id or, where the history has no ids, a number of its own
    row_weights: Floats  # [record]: from the config's `weight`, or ones
    purchases: Purchases
    is_drawn: Flags  # [record]: whether its label is a random draw from a prediction on imputed products
    claims: Claims | None = None  # if the label is a count; its `labels` then serve only to stratify

    @classmethod
    def of(cls, batch: EncodedBatch, labels: Ints, class_weights: Floats) -> Sample:
        """Returns a sample of independent records of equal weight, whose history is not selective."""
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
        """The weights to fit with, whose mean is one. They leave rare classes oversampled; `offset` corrects that."""
        return self.row_weights / self.row_weights.mean()

    @property
    def is_weighted(self) -> bool:
        return bool((self.row_weights != 1).any())

    @property
    def is_adjusted(self) -> bool:
        """Whether the rows have weights or the history is selective, so that plain counts would mislead."""
        return self.is_weighted or self.purchases.is_selective

    @property
    def evidence(self) -> Floats:
        """The fitting weights, scaled to add up to the effective sample size, for tests of significance."""
        weights = self.fitting_weights
        return weights * (effective_size(weights) / len(self))

    @cached_property
    def claim_weights(self) -> Floats:
        """`weights`, scaled so that a claim weighs one on average. A fit to counts on these needs no `offset`."""
        assert self.claims
        weights, counts = self.weights, self.claims.counts
        return weights * (counts.sum() / (weights @ counts)) if counts.any() else weights

    @property
    def outcomes(self) -> Ints | Floats:
        """What each record's prediction is judged against: its class, or its own frequency of claims."""
        return self.claims.frequencies if self.claims else self.labels

    @property
    def outcome_weights(self) -> Floats:
        """How much each outcome counts in a loss, on top of `weights`: a frequency by its time, and a class once."""
        return self.claims.relative_time if self.claims else np.ones(len(self))

    @property
    def rarer_cases(self) -> int:
        """The effective number of claims, or of records outside the commonest class. It is what limits the evidence."""
        if self.claims:
            return round(self.claims.counts.sum() / self.design_effect)
        return round(self.evidence.sum() - np.bincount(self.labels, self.evidence).max())

    @property
    def tallies(self) -> list[tuple[Ints, Floats]]:
        """The classes and weights that the records add to a table. Counts add time to class 0, and claims to 1."""
        if not self.claims:
            return [(self.labels, self.evidence)]
        weights, zeros = self.claim_weights / self.design_effect, np.zeros_like(self.labels)
        slices = self.claims.time * self.claims.totals.frequency * SLICES_PER_CLAIM
        return [(zeros, weights * slices), (zeros + 1, weights * self.claims.counts)]

    def basket_weights(self, baskets: Flags) -> Floats:
        """Returns `weights` times the inverse-probability weight of holding each basket, given as [product, record]."""
        return self.weights * self.purchases.weights(baskets, self.batch.held)

    @property
    def offset(self) -> Floats:
        """What to add to logits learnt on this sample to make them hold for the whole history."""
        logs = np.zeros(2) if self.claims else np.log(self.class_weights)
        return logs[1:] - logs[0] if self.classes == 2 else logs - logs.mean()

    @property
    def no_hit_rates(self) -> Floats:
        """Each product's share of no-hits among its holders. It is zero with fewer than FEWEST_NO_HITS of them."""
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
        """Each record's fold. The records of one id share a fold, and are stratified by their rarest class."""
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
        """The number of records that are worth one independent record: 1, unless ids repeat or weights vary.

        For counts it also covers overdispersion: claims that come in bunches say less than as many separate ones.
        """
        if claims := self.claims:
            errors = self.claim_weights * (claims.counts - claims.time * claims.totals.frequency)
            return max(
                1.0, float((np.bincount(self.groups, errors) ** 2).sum() / max(claims.counts.sum(), 1))
            )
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
            self.claims and self.claims.take(records),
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


@dataclass(frozen=True, eq=False)
class Purchases:
    """A history's purchase pattern: which products some records lack, and which of those were bought at random."""

    partial: Flags  # [product]: those that a notable share of the records lacks
    random: Flags  # [product]: those of them that were bought at random, for a known share of the records
    planned: Flags  # [product, record]: what each record holds, leaving out what was bought only by chance
    explored: Floats | None  # [record]: how many records it stands for if it was explored, and otherwise zero

    @classmethod
    def complete(cls, held: Flags) -> Purchases:
        """Returns the purchases of a history in which practically every record holds everything."""
        return cls(np.zeros(len(held), bool), np.zeros(len(held), bool), held, None)

    @property
    def is_selective(self) -> bool:
        """Whether a notable share of the records lacks some product."""
        return bool(self.partial.any())

    def take(self, records: Ints) -> Purchases:
        explored = None if self.explored is None else self.explored[records]
        return replace(self, planned=self.planned[:, records], explored=explored)

    def weights(self, baskets: Flags, held: Flags) -> Floats:
        """Returns, per record, 1 / P(it holds its basket's randomly bought products), or 0 if it lacks any of them."""
        needed = baskets & self.random[:, None]
        holds = (held | ~needed).all(axis=0).astype(float)
        if self.explored is not None:
            return holds * np.where((needed & ~self.planned).any(axis=0), self.explored, 1.0)
        patterns, pattern_of = distinct_columns(needed)
        coverage = np.array([held[pattern].all(axis=0).mean() for pattern in patterns])
        return holds / coverage.clip(1e-9)[pattern_of]


def class_quotas(sizes: Ints, bound: int) -> Ints:
    """Returns each class's proportional share of `bound` records, but at least `bound / (3 * classes)` if it can."""
    if sizes.sum() <= bound:
        return sizes
    floor = np.minimum(sizes, bound // (3 * len(sizes)))
    raised = sizes * (bound / sizes.sum()) < floor
    rest = np.floor(sizes * ((bound - floor[raised].sum()) / sizes[~raised].sum()))
    return np.where(raised, floor, rest).astype(np.int64)


def find_purchases(
    spec: Spec, cells: Cells, batch: EncodedBatch, labels: Ints, weights: Floats, explored: Flags | None
) -> Purchases:
    """Returns which products some records lack, and which of those were bought at random, with their weights."""
    held = batch.held
    partial = held @ weights < FULL_COVERAGE * weights.sum()
    if not partial.any():
        return Purchases.complete(held)
    if explored is None or not explored.any():
        random = partial & (held.sum(axis=1) >= FEWEST_HOLDERS)
        codes, shown = batch.coarse_codes(), batch.visible(held)
        for product in np.flatnonzero(random):
            random[product] = related_column(held[product], codes, shown, labels) is None
        return Purchases(partial, random, held & ~random[:, None], None)

    stands_for = explored.astype(float)
    if EXPLORE_SHARE in cells:
        shares = to_numbers(cells[EXPLORE_SHARE])[0]
        stands_for /= np.where(shares > 0, shares, explored.mean())
    random = partial & (held[:, explored].sum(axis=1) >= FEWEST_HOLDERS)
    planned = _planned(spec, cells[PLANNED_PRODUCTS]) if PLANNED_PRODUCTS in cells else np.zeros_like(held)
    stands_for *= weights.sum() / (stands_for @ weights)
    return Purchases(partial, random, held & (planned | ~random[:, None]), stands_for)


def related_column(members: Flags, codes: Codes, shown: Flags, labels: Ints | None = None) -> int | None:
    """Returns the column that best tells the `members` from the other records, or None if chance explains them.

    `codes` and `shown` are [column, record]. The label counts as one more column, after the last.
    """
    columns = [(row[rows], members[rows]) for row, rows in zip(codes, shown, strict=True)]
    columns += [] if labels is None else [(labels, members)]
    tests = [pearson_test(np.bincount(bins, is_member), np.bincount(bins)) for bins, is_member in columns]
    statistics, p_values = np.array(tests).T
    significant = p_values < FALSE_ALARMS / len(tests)
    return int((statistics * significant).argmax()) if significant.any() else None


def pearson_test(members: np.ndarray, sizes: np.ndarray) -> tuple[Floats, Floats]:
    """Returns the chi-squared statistic and p-value of the test that `members` are the same share of every bin.

    The bins are the first axis of both counts. Those that are too small for the test are left out.
    """
    from scipy.special import chdtrc  # loading a model imports this module, and must not need SciPy

    share = members.sum(axis=0) / sizes.sum(axis=0).clip(1)
    variances = sizes * share * (1 - share)
    is_large = variances >= 3
    statistic = (is_large * (members - sizes * share) ** 2 / variances.clip(3)).sum(axis=0)
    return statistic, chdtrc(is_large.sum(axis=0).clip(1), statistic)


def read_flags(name: str, cells: pa.Array, row_errors: RowErrors) -> Flags:
    """Returns a column of yes and no as booleans, and refuses any other word. An empty cell means no."""
    found = to_levels(cells)
    is_unknown = found.map(lambda key: key not in _YES_WORDS | WORDS_FOR_NO, False)
    row_errors.add(is_unknown, name, "{} is neither true nor false", cells)
    return found.map(lambda key: key in _YES_WORDS, False)


def _planned(spec: Spec, cells: pa.Array) -> Flags:
    """Returns [product, record] flags from cells that each list product names, such as `bureau,income`."""
    found = to_levels(cells, exact=True)
    baskets = [*({name.strip() for name in row} for row in csv.reader(found.spellings)), set()]
    in_basket = np.array([[product.name in basket for basket in baskets] for product in spec.products])
    return in_basket[:, found.indices]
