"""The estimate of a scorecard's full score from part of its data, and the loss when its decision is then wrong.

The scorecard is the user's own (the incumbent), given as a points table or only as a column of its scores. Cut-offs
divide its score into bands, which are the decisions. A basket is a set of products (paid data), and `held` says which
products each record has, as [product, record]. A record is settled once no purchase could change its band.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns
from cate_spark.config.sections import Bands, Bound
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.data.encoder import EncodedBatch, Encoder
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.model.trees.forest import Forest
from cate_spark.policy.objectives import NO_DECISION, Objective
from cate_spark.policy.policy import Basket, by_basket

# The outputs: an estimate of the full score, its standard deviation, and the least and most that the score can be.
ESTIMATE, SPREAD, LOW, HIGH = range(4)
_OBSERVED_WEIGHT = 0.5  # the weight of the observed error in `smoothed_losses`
_LEAST_SHARE_SETTLED = 0.1
DECIMALS = 9  # scores are rounded, so that the order of adding points such as 0.1 cannot change a band


@dataclass(frozen=True, eq=False)
class ScoreEstimator:
    """The predictor of the incumbent's full score. It has a regression for each basket."""

    bounds: ScoreBounds
    regressions: tuple[Regression, ...]  # one for each incomplete basket that a record may come to have
    # The products that past records lacked when ineligible for them. No estimate was tested on such records.
    untested_if_ineligible: tuple[int, ...] = ()
    # The products without which the others settle too few records to be worth buying.
    indispensable: tuple[int, ...] = ()

    def logits(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns a row for each record: its estimated score, the standard deviation, and the least and most score."""
        regressions = {each.basket: each for each in self.regressions}
        shown, predicted = held & self.bounds.needed[:, None], np.zeros((len(batch), 2))
        for basket, records in by_basket(shown):
            if len(basket) < self.bounds.needed.sum():
                part = batch if len(records) == len(batch) else batch.take(records)
                predicted[records] = regressions[basket].predict(part, shown.take(records, axis=1))
        return with_regression(self.bounds.outputs(batch, held), predicted)

    def summarise(self, batch: EncodedBatch, weights: Floats) -> Floats:
        """Returns each column's mean points under these weights, which is the reference for `contributions`."""
        assert batch.column_points is not None
        return (np.nan_to_num(batch.column_points) * weights).sum(axis=1)

    def contributions(self, batch: EncodedBatch, held: Flags, reference: Floats) -> Floats:
        """Returns points less `reference`, as [record, column]. A column that is not in the points table has NaN."""
        assert batch.column_points is not None
        return batch.column_points.T - reference


@dataclass(frozen=True, eq=False)
class ScoreBounds:
    """The fewest and the most points that each product can add. They are infinite if there is no points table."""

    needed: Flags  # whether the full score needs the product
    least: Floats
    most: Floats
    no_hit: Floats  # the points if it returns no data; NaN where a variable has no missing bin

    @classmethod
    def of(cls, encoder: Encoder) -> ScoreBounds:
        if table := encoder.points_table:
            return cls(table.needed, table.least, table.most, table.no_hit)
        zeros = np.zeros(len(encoder.spec.products))
        return cls(zeros == 0, zeros - np.inf, zeros + np.inf, zeros)

    def outputs(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns a row for each record: its points so far, a dummy spread of 1, and its least and most score."""
        outputs = np.zeros((4, len(batch)))
        patterns, pattern_of = distinct_columns(held)
        for output, ends in ((LOW, self.least), (HIGH, self.most)):
            outputs[output] = np.where(patterns, 0, ends).sum(axis=1)[pattern_of]
        if batch.points is None:
            outputs[:, held.all(axis=0)] = np.nan
        else:
            in_hand = batch.points[FREE].copy()
            for product in np.flatnonzero(self.needed & patterns.any(axis=0)):
                points = np.where(batch.without_data[product], self.no_hit[product], batch.points[product])
                in_hand += np.where(held[product], points, 0)
            outputs = (outputs + in_hand).round(DECIMALS)
        if batch.supplied_score is not None:
            is_supplied = held.all(axis=0) & ~np.isnan(batch.supplied_score)
            outputs[:, is_supplied] = batch.supplied_score[is_supplied]
        outputs[SPREAD] = 1
        return outputs.T


@dataclass(frozen=True, eq=False)
class Regression:
    """Two forests that predict, from one basket's data, the points that the other products would add and the error."""

    basket: Basket  # product numbers, in rising order
    mean: Forest
    log_spread: Forest

    def predict(self, batch: EncodedBatch, held: Flags) -> Floats:
        """Returns a row for each record: the points still to come, and the log of their standard deviation."""
        return np.hstack([self.mean.logits(batch, held), self.log_spread.logits(batch, held)])


def full_scores(encoder: Encoder, batch: EncodedBatch) -> Floats:
    """Returns the incumbent's score of each record, or NaN where the record lacks a product that the score needs."""
    bounds = ScoreBounds.of(encoder)
    is_full = batch.held[bounds.needed].all(axis=0)
    return np.where(is_full, bounds.outputs(batch, batch.held)[:, ESTIMATE], np.nan)


def indispensable_products(spec: Spec, bounds: ScoreBounds, sample: Sample) -> tuple[int, ...]:
    """Returns the products without which all the others settle under a tenth of the records that need any data."""
    assert spec.bands
    batch, bands, required_for = sample.batch, spec.bands, Prices.of(spec).required_for

    def are_settled(held: Flags) -> Flags:
        outputs = bounds.outputs(batch, batch.held & held[:, None])
        lowest, highest = (bands.of(outputs[:, end]) for end in (LOW, HIGH))
        return (lowest == highest) & ~required_for[~held][:, lowest].any(axis=0)

    products = np.arange(len(bounds.needed))
    weights = sample.weights * ~are_settled(products < 0)
    return tuple(
        product
        for product in np.flatnonzero(bounds.needed | required_for.any(axis=1)).tolist()
        if weights @ are_settled(products != product) < _LEAST_SHARE_SETTLED * weights.sum()
    )


def with_regression(outputs: Floats, predicted: Floats) -> Floats:
    """Adds a regression's predictions, in place, to the result of `ScoreBounds.outputs`, and returns that."""
    outputs[:, ESTIMATE] = np.clip(outputs[:, ESTIMATE] + predicted[:, 0], outputs[:, LOW], outputs[:, HIGH])
    outputs[:, SPREAD] = np.exp(predicted[:, 1])
    return outputs


@dataclass
class Disagreement(Objective):
    """The loss of giving a record a band other than the incumbent's. The true classes are the incumbent's bands."""

    bands: Bands
    bounds: tuple[Bound, ...]  # each limits the share of records that wrongly get certain bands
    unit = "disagreement"
    scale = 1.0
    routing_name = "margin"

    @property
    def is_exact(self) -> bool:
        """Whether no disagreement is allowed, so that stopping with an unsettled record counts as a loss."""
        return not self.bounds

    @cached_property
    def band_costs(self) -> Floats:
        """The loss of wrongly giving each band. A tighter limit costs more, and a band with no limit has NaN."""
        costs = np.full(len(self.bands.labels), np.nan)
        for bound in self.bounds:
            costs[list(bound.bands)] = max(each.limit for each in self.bounds) / bound.limit
        return costs

    def needs_more_data(self, outputs: Floats) -> Flags:
        """Returns which records are unsettled, with an estimate in a band that must never be given wrongly."""
        return np.isnan(self.band_costs[self.decisions(outputs)]) & ~self.is_settled(outputs)

    def is_settled(self, outputs: Floats) -> Flags:
        """Returns which records have their lowest and their highest possible score in the same band."""
        return self.bands.of(outputs[:, LOW]) == self.bands.of(outputs[:, HIGH])

    def routing_scores(self, outputs: Floats) -> Floats:
        """Returns the margins: how many standard deviations each estimate is above the nearest cut-off."""
        cutoffs, estimates = np.array(self.bands.cutoffs), outputs[:, ESTIMATE]
        nearest = cutoffs[np.searchsorted(cutoffs[1:] / 2 + cutoffs[:-1] / 2, estimates)]
        return (estimates - nearest) / np.where(self.is_settled(outputs), np.nan, outputs[:, SPREAD])

    def thresholds(self, mean_outcome: float) -> Floats:
        """Returns [0], the margin at which a decision is most in doubt."""
        return np.zeros(1)

    def decisions(self, outputs: Floats) -> Ints:
        """Returns the band of each record's estimated score, or NO_DECISION if it has no estimate."""
        return np.where(np.isnan(outputs[:, ESTIMATE]), NO_DECISION, self.bands.of(outputs[:, ESTIMATE]))

    def losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns each record's cost of a wrong band, or 0. If `is_exact`, it is 1 for every unsettled record."""
        if self.is_exact:
            return (~self.is_settled(outputs)).astype(float)
        band = self.decisions(outputs)
        return (band != outcome) * np.nan_to_num(self.band_costs, nan=1.0)[band]

    def smoothed_losses(self, outputs: Floats, outcome: Ints | Floats) -> Floats:
        """Returns less noisy losses to choose purchases by. Each error is averaged with its Gaussian probability."""
        from scipy.special import ndtr  # only training needs SciPy

        if self.is_exact:
            return self.losses(outputs, outcome)
        edges, band = np.array([-np.inf, *self.bands.cutoffs, np.inf]), self.decisions(outputs)
        estimates, spreads = outputs[:, ESTIMATE], outputs[:, SPREAD]
        tails = ndtr((edges[band] - estimates) / spreads) + ndtr((estimates - edges[band + 1]) / spreads)
        chances = _OBSERVED_WEIGHT * (band != outcome) + (1 - _OBSERVED_WEIGHT) * tails
        return np.where(self.is_settled(outputs), 0, chances * self.band_costs[band])
