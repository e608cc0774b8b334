"""Boosted trees that estimate the full score of the user's scorecard from a basket: a set of products (paid data).

The full score is the scorecard's score, in points, with every product bought. An estimate's spread is the standard
deviation of its error. In the losses, `logits` are a forest's raw outputs, and `prior` is the best constant output.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import Sample
from cate_spark.learners.trees import MaskedRecords, TreeFeatures, TreeSettings, boost, early_stopping
from cate_spark.model.trees.forest import Forest, join_forests
from cate_spark.policy.policy import Basket
from cate_spark.targets.scorecard.estimator import (
    ESTIMATE,
    Regression,
    ScoreBounds,
    ScoreEstimator,
    with_regression,
)

_FOLDS = 3
_FEWEST_RECORDS = 60  # with fewer, a constant is predicted and no tree is grown
_MOST_TREES = 150
_MEAN_TREES = TreeSettings(leaves=12, learning_rate=0.2, leaf_rows=20, l2=10.0)
_SPREAD_TREES = TreeSettings(leaves=6, learning_rate=0.2, leaf_rows=100, l2=50.0)
_LEAST_ERROR = 0.1  # as a share of the mean error; added so that no record is ever thought certain


@dataclass(frozen=True, eq=False)
class ScoreRegressions:
    """A regression for each basket, fitted when it is first asked for, on records that have the full score."""

    sample: Sample
    bounds: ScoreBounds  # the fewest and the most points that each product can add
    seed: int
    inputs: Flags  # [column]: whether the regressions may use the column
    fitted: dict[Basket, Regression] = field(default_factory=dict)
    tables: dict[str, np.ndarray] = field(default_factory=dict)  # out-of-fold predictions, by basket
    _outputs: dict[tuple[Basket, bool], Floats] = field(default_factory=dict)

    credibility = 1.0  # a score is known exactly

    @cached_property
    def scores(self) -> Floats:
        """Each record's full score."""
        return self.bounds.outputs(self.sample.batch, self.sample.batch.held)[:, ESTIMATE]

    def planning_outcomes(self) -> Ints:
        """Returns each record's true class: the index of the decision that its full score gives."""
        return self.sample.labels

    def predict(self, basket: Basket) -> Floats:
        """Returns [record, 4]: the out-of-fold estimate, the spread, and the lowest and highest possible score."""
        return self._predict(basket, live=False)

    def predict_live(self, basket: Basket) -> Floats:
        """Returns the same as `predict`, but by the regression that was fitted on all the records."""
        return self._predict(basket, live=True)

    def estimator(self, baskets: Iterable[Basket]) -> ScoreEstimator:
        """Returns the predictor to store in a model whose records can hold these baskets."""
        wanted = sorted({self._products_the_score_needs(basket) for basket in baskets} - {self._full_basket})
        return ScoreEstimator(self.bounds, tuple(map(self._regression, wanted)))

    def _predict(self, basket: Basket, live: bool) -> Floats:
        """Returns the rows of `predict_live` if `live`, and otherwise those of `predict`. Both are cached."""
        basket = self._products_the_score_needs(basket)
        if (basket, live) not in self._outputs:
            batch, held = self.sample.batch, self._held_flags_for(basket)
            outputs = self.bounds.outputs(batch, batch.held if basket == self._full_basket else held)
            if basket != self._full_basket:
                regression = self._regression(basket)
                predicted = regression.predict(batch, held) if live else self.tables[str(basket)]
                with_regression(outputs, predicted)
            self._outputs[basket, live] = outputs
        return self._outputs[basket, live]

    def _regression(self, basket: Basket) -> Regression:
        """Returns the forests that predict the points from products outside the basket, and that estimate's spread."""
        if basket not in self.fitted:
            batch = self.sample.batch.holding(self._held_flags_for(basket))
            rest = self.scores - self.bounds.outputs(batch, batch.held)[:, ESTIMATE]
            # Trees leave out a column that is empty throughout.
            seen = replace(batch, values=np.where(self.inputs[:, None], batch.values, np.nan), _codes=[])
            fit, weights = _CrossFit(seen, self._folds, self.seed), self.sample.row_weights
            mean, means = fit.run(_SquaredLoss(batch, batch.held, rest[:, None], weights), _MEAN_TREES)
            errors = np.abs(rest - means)
            errors = (errors + _LEAST_ERROR * errors.mean() + 1e-6) * np.sqrt(np.pi / 2) / (1 + _LEAST_ERROR)
            log_spread, log_spreads = fit.run(
                _GammaLoss(batch, batch.held, errors[:, None], weights), _SPREAD_TREES
            )
            self.fitted[basket] = Regression(basket, mean, log_spread)
            self.tables[str(basket)] = np.column_stack([means, log_spreads]).astype(np.float32)
        return self.fitted[basket]

    @cached_property
    def _folds(self) -> Ints:
        """Each record's fold. The sample is in a random order, and the rows of one id share a fold."""
        return np.unique(self.sample.groups, return_inverse=True)[1] % _FOLDS

    @cached_property
    def _full_basket(self) -> Basket:
        return tuple(np.flatnonzero(self.bounds.needed).tolist())

    def _products_the_score_needs(self, basket: Basket) -> Basket:
        return tuple(product for product in self._full_basket if product in basket)

    def _held_flags_for(self, basket: Basket) -> Flags:
        """Returns flags, as [product, record], in which every record has this basket and nothing else."""
        held = np.zeros_like(self.sample.batch.held)
        held[list(basket)] = True
        return held


class _CrossFit:
    """Boosting with cross-validation, which chooses the number of trees."""

    def __init__(self, batch: EncodedBatch, folds: Ints, seed: int) -> None:
        self._features, self._folds = TreeFeatures(batch, flags=False), folds
        self._seeds = np.random.SeedSequence(seed)

    def run(self, records: MaskedRecords, settings: TreeSettings) -> tuple[Forest, Floats]:
        """Returns a forest fitted on all records, sized by early stopping on the folds, and out-of-fold predictions."""

        def boosted(part: MaskedRecords, trees: int = _MOST_TREES) -> Iterator[Forest]:
            rng = np.random.default_rng(self._seeds.spawn(1)[0])
            return boost(self._features, lambda: part, trees, settings, rng)

        if len(self._folds) < _FEWEST_RECORDS or self._folds.max() < _FOLDS - 1:
            return Forest.constant(records.prior), np.full(len(self._folds), records.prior[0])
        insides = [np.flatnonzero(self._folds == fold) for fold in range(_FOLDS)]
        held_out = list(map(records.take, insides))
        forests = early_stopping(
            [boosted(records.take(np.flatnonzero(self._folds != fold))) for fold in range(_FOLDS)], held_out
        )
        predicted = np.empty(len(self._folds))
        for inside, part, forest in zip(insides, held_out, forests, strict=True):
            predicted[inside] = part.logits(forest)[:, 0]
        return join_forests(list(boosted(records, len(forests[0].roots)))), predicted


class _SquaredLoss(MaskedRecords):
    """Records whose `targets` are learnt under squared loss, which gives their mean."""

    @property
    def prior(self) -> Floats:
        return np.average(self.targets, axis=0, weights=self.weights)

    def loss(self, logits: Floats) -> float:
        """Returns the weighted sum of the squared errors."""
        return float(self._times_weights((logits - self.targets) ** 2).sum())

    def derivatives(self, logits: Floats, added: Floats) -> tuple[Floats, Floats]:
        """Returns each record's weighted gradient and Hessian of the loss, at `logits + added`."""
        return self._times_weights(logits + added - self.targets)[:, 0], self._times_weights(
            np.ones_like(logits)
        )[:, 0]


class _GammaLoss(MaskedRecords):
    """Records whose positive `targets` are learnt under the gamma loss, which gives the log of their mean."""

    @property
    def prior(self) -> Floats:
        return np.log(np.average(self.targets, axis=0, weights=self.weights))

    def loss(self, logits: Floats) -> float:
        """Returns the weighted sum of the gamma loss: the negative log likelihood, up to constants."""
        return float(self._times_weights(logits + self.targets * np.exp(-logits)).sum())

    def derivatives(self, logits: Floats, added: Floats) -> tuple[Floats, Floats]:
        """Returns each record's weighted gradient at `logits + added`, and its weight as the expected Hessian."""
        slopes = 1 - self.targets * np.exp(-logits - added)
        return self._times_weights(slopes)[:, 0], self._times_weights(np.ones_like(logits))[:, 0]
