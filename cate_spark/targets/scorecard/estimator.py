"""Estimates the incumbent's full score from part of the data, and bounds it by the points still to buy."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Flags, Floats, distinct_columns
from cate_spark.data.column import FREE
from cate_spark.data.encoder import Encoded, Encoder
from cate_spark.model.trees.forest import Forest
from cate_spark.policy.policy import Basket, by_basket
from cate_spark.targets.scorecard.objective import ESTIMATE, HIGH, LOW, SPREAD

_DECIMALS = 9  # so that points such as 0.1, added in any order, land on a cut-off alike


@dataclass(frozen=True, eq=False)
class ScoreBounds:
    """By product, as in a PointsTable. A column of scores needs every product, and bounds nothing."""

    needed: Flags
    least: Floats
    most: Floats
    no_hit: Floats  # NaN where a variable has no missing bin

    @classmethod
    def of(cls, encoder: Encoder) -> ScoreBounds:
        if table := encoder.points_table:
            return cls(table.needed, table.least, table.most, table.no_hit)
        zeros = np.zeros(len(encoder.spec.products))
        return cls(zeros == 0, zeros - np.inf, zeros + np.inf, zeros)

    def outputs(self, batch: Encoded, held: Flags) -> Floats:
        """With the points in hand as the estimate. A record that holds all that it needs has its full score."""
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
            outputs = (outputs + in_hand).round(_DECIMALS)
        if batch.supplied_score is not None:
            is_supplied = held.all(axis=0) & ~np.isnan(batch.supplied_score)
            outputs[:, is_supplied] = batch.supplied_score[is_supplied]
        outputs[SPREAD] = 1
        return outputs.T


@dataclass(frozen=True, eq=False)
class Regression:
    """For records that hold just this basket: the rest of the score, and the log of its standard deviation."""

    basket: Basket  # in rising order
    mean: Forest
    log_spread: Forest

    def predict(self, batch: Encoded, held: Flags) -> Floats:
        return np.hstack([self.mean.logits(batch, held), self.log_spread.logits(batch, held)])


@dataclass(frozen=True, eq=False)
class ScoreEstimator:
    bounds: ScoreBounds
    regressions: tuple[Regression, ...]  # for every basket short of the full score that the policy can reach
    # The products that history lacked where a rule forbade them. No estimate was tested on such records.
    untested_if_ineligible: tuple[int, ...] = ()

    def logits(self, batch: Encoded, held: Flags) -> Floats:
        """[record, output], as the objective Disagreement names them."""
        regressions = {each.basket: each for each in self.regressions}
        shown, predicted = held & self.bounds.needed[:, None], np.zeros((len(batch), 2))
        for basket, records in by_basket(shown):
            if len(basket) < self.bounds.needed.sum():
                part = batch if len(records) == len(batch) else batch.take(records)
                predicted[records] = regressions[basket].predict(part, shown.take(records, axis=1))
        return with_regression(self.bounds.outputs(batch, held), predicted)

    def summarise(self, batch: Encoded, weights: Floats) -> Floats:
        assert batch.column_points is not None
        return (np.nan_to_num(batch.column_points) * weights).sum(axis=1)

    def contributions(self, batch: Encoded, held: Flags, reference: Floats) -> Floats:
        """By the table's own points. A column that is not in the table has none, and so is NaN."""
        assert batch.column_points is not None
        return batch.column_points.T - reference


def full_scores(encoder: Encoder, batch: Encoded) -> Floats:
    """The incumbent's score of each record, or NaN where the record lacks a product that the score needs."""
    bounds = ScoreBounds.of(encoder)
    is_full = batch.held[bounds.needed].all(axis=0)
    return np.where(is_full, bounds.outputs(batch, batch.held)[:, ESTIMATE], np.nan)


def with_regression(outputs: Floats, predicted: Floats) -> Floats:
    """Adds a regression's two predictions to the outputs of the points in hand."""
    outputs[:, ESTIMATE] = np.clip(outputs[:, ESTIMATE] + predicted[:, 0], outputs[:, LOW], outputs[:, HIGH])
    outputs[:, SPREAD] = np.exp(predicted[:, 1])
    return outputs
