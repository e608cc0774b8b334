"""Boosted trees that estimate the full score of the user's scorecard from a basket: a set of products (paid data).

The full score is the scorecard's score, in points, with every product bought. An estimate's spread is the standard
deviation of its error. In the losses, `logits` are a forest's raw outputs, and `prior` is the best constant output.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import Sample
from cate_spark.learners.tasks import TaskMap, on_threads
from cate_spark.learners.trees import MaskedRecords, TreeFeatures, TreeSettings, boost
from cate_spark.learners.validation import ValidatedRun, best_forests, clear_winner, round_count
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
_MOST_TREES, _FIRST_STAGE = 150, 10
_MEAN_TREES = (  # the capacities to choose from, the most cautious first
    TreeSettings(leaves=12, learning_rate=0.2, leaf_rows=20, l2=10.0),
    TreeSettings(leaves=4, learning_rate=0.3, leaf_rows=20, l2=10.0),
    TreeSettings(leaves=24, learning_rate=0.25, leaf_rows=5, l2=3.0, random_thresholds=True),
)
_SPREAD_TREES = TreeSettings(leaves=6, learning_rate=0.2, leaf_rows=100, l2=50.0)
_LEAST_ERROR = 0.1  # as a share of the mean error; added so that no record is ever thought certain


@dataclass(frozen=True, eq=False)
class ScoreRegressions:
    """A regression for each basket, fitted when it is first asked for, on records that have the full score."""

    sample: Sample
    bounds: ScoreBounds  # the fewest and the most points that each product can add
    seed: int
    inputs: Flags  # [column]: whether the regressions may use the column
    map: TaskMap = on_threads  # runs the fits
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
            batch, held = self.sample.batch, _held_flags(self.sample, basket)
            outputs = self.bounds.outputs(batch, batch.held if basket == self._full_basket else held)
            if basket != self._full_basket:
                regression = self._regression(basket)
                predicted = regression.predict(batch, held) if live else self.tables[str(basket)]
                with_regression(outputs, predicted)
            self._outputs[basket, live] = outputs
        return self._outputs[basket, live]

    def fit(self, baskets: Iterable[Basket]) -> None:
        """Fits the regressions of these baskets that are not fitted yet, side by side."""
        wanted = {self._products_the_score_needs(basket) for basket in baskets}
        if missing := sorted(wanted - {self._full_basket} - self.fitted.keys()):
            fits = self.map(partial(self._fitter.regression, self._capacity), missing)
            for basket, (regression, predictions) in zip(missing, fits, strict=True):
                self.fitted[basket], self.tables[str(basket)] = regression, predictions

    def _regression(self, basket: Basket) -> Regression:
        self.fit([basket])
        return self.fitted[basket]

    @cached_property
    def _capacity(self) -> TreeSettings:
        """The trees that best estimate the score out of fold, from every other one of the products that it needs."""
        trials = self.map(partial(self._fitter.trial, self._full_basket[1::2]), _MEAN_TREES)
        return _MEAN_TREES[clear_winner(trials)]

    @cached_property
    def _fitter(self) -> _BasketFitter:
        return _BasketFitter(self.sample, self.bounds, self.scores, self.inputs, self.seed)

    @cached_property
    def _full_basket(self) -> Basket:
        return tuple(np.flatnonzero(self.bounds.needed).tolist())

    def _products_the_score_needs(self, basket: Basket) -> Basket:
        return tuple(product for product in self._full_basket if product in basket)


@dataclass(frozen=True, eq=False)
class _BasketFitter:
    """The fitter of any one basket's regression. It holds no results, so it is all that a task must be sent."""

    sample: Sample
    bounds: ScoreBounds
    scores: Floats
    inputs: Flags
    seed: int

    def trial(self, basket: Basket, settings: TreeSettings) -> Floats:
        """Returns the out-of-fold squared errors of such trees, as [1, id]."""
        fit, records = self._problem(basket)
        errors = records.losses(fit.out_of_fold(records, settings)[0][:, None])
        return np.bincount(self.sample.groups, errors)[None].astype(float)

    def regression(self, settings: TreeSettings, basket: Basket) -> tuple[Regression, np.ndarray]:
        """Returns the forests of the points still to come and of their spread, with their out-of-fold predictions."""
        fit, records = self._problem(basket)
        mean, means = fit.run(records, settings)
        errors = np.abs(records.targets[:, 0] - means)
        errors = (errors + _LEAST_ERROR * errors.mean() + 1e-6) * np.sqrt(np.pi / 2) / (1 + _LEAST_ERROR)
        spreads = _GammaLoss(records.batch, records.shown, errors[:, None], records.weights)
        log_spread, log_spreads = fit.run(spreads, _SPREAD_TREES)
        return Regression(basket, mean, log_spread), np.column_stack([means, log_spreads]).astype(np.float32)

    def _problem(self, basket: Basket) -> tuple[_CrossFit, MaskedRecords]:
        """Returns the boosting on this basket's columns, and the records with the points that it leaves unknown."""
        batch = self.sample.batch.holding(_held_flags(self.sample, basket))
        rest = self.scores - self.bounds.outputs(batch, batch.held)[:, ESTIMATE]
        # Trees leave out a column that is empty throughout.
        seen = replace(batch, values=np.where(self.inputs[:, None], batch.values, np.nan), _codes=[])
        # The sample is in a random order, and the rows of one id share a fold.
        folds = np.unique(self.sample.groups, return_inverse=True)[1] % _FOLDS
        records = _SquaredLoss(batch.without_values(), batch.held, rest[:, None], self.sample.row_weights)
        return _CrossFit(seen, folds, self.seed), records


def _held_flags(sample: Sample, basket: Basket) -> Flags:
    """Returns flags, as [product, record], in which every record has this basket and nothing else."""
    held = np.zeros_like(sample.batch.held)
    held[list(basket)] = True
    return held


class _CrossFit:
    """Boosting with cross-validation, which chooses the number of trees."""

    def __init__(self, batch: EncodedBatch, folds: Ints, seed: int) -> None:
        self._features, self._folds = TreeFeatures(batch, flags=False), folds
        self._seeds = np.random.SeedSequence(seed)

    def run(self, records: MaskedRecords, settings: TreeSettings) -> tuple[Forest, Floats]:
        """Returns a forest fitted on all records, sized by early stopping on the folds, and out-of-fold predictions."""
        predicted, trees = self.out_of_fold(records, settings)
        if not trees:
            return Forest.constant(records.prior), predicted
        return join_forests(list(self._boosted(records, settings, trees))), predicted

    def out_of_fold(self, records: MaskedRecords, settings: TreeSettings) -> tuple[Floats, int]:
        """Returns the out-of-fold predictions, and the best number of trees, which is 0 if the records are too few."""
        predicted = np.full(len(self._folds), records.prior[0])
        if len(self._folds) < _FEWEST_RECORDS or self._folds.max() < _FOLDS - 1:
            return predicted, 0
        insides = [self._folds == fold for fold in range(_FOLDS)]
        held_out = [records.take(np.flatnonzero(inside)) for inside in insides]
        runs = (self._boosted(records.take(np.flatnonzero(~inside)), settings) for inside in insides)
        forests = best_forests(
            [ValidatedRun.of(run, [part]) for run, part in zip(runs, held_out, strict=True)]
        )
        for inside, part, forest in zip(insides, held_out, forests, strict=True):
            predicted[inside] = part.logits(forest)[:, 0]
        return predicted, max(map(round_count, forests))

    def _boosted(
        self, part: MaskedRecords, settings: TreeSettings, trees: int = _MOST_TREES
    ) -> Iterator[Forest]:
        settings = replace(settings, first_stage=_FIRST_STAGE)
        return boost(
            self._features, lambda: part, trees, settings, np.random.default_rng(self._seeds.spawn(1)[0])
        )


class _SquaredLoss(MaskedRecords):
    """Records whose `targets` are learnt under squared loss, which gives their mean."""

    @property
    def prior(self) -> Floats:
        return np.average(self.targets, axis=0, weights=self.weights)

    def losses(self, logits: Floats) -> Floats:
        """Returns each record's weighted squared error."""
        return self._times_weights((logits - self.targets) ** 2)[:, 0]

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

    def losses(self, logits: Floats) -> Floats:
        """Returns half of each record's weighted gamma deviance."""
        ratios = self.targets * np.exp(-logits)
        return self._times_weights(ratios - np.log(ratios) - 1)[:, 0]

    def derivatives(self, logits: Floats, added: Floats) -> tuple[Floats, Floats]:
        """Returns each record's weighted gradient at `logits + added`, and its weight as the expected Hessian."""
        slopes = 1 - self.targets * np.exp(-logits - added)
        return self._times_weights(slopes)[:, 0], self._times_weights(np.ones_like(logits))[:, 0]
