"""The `boosting` classifier: gradient-boosted trees that can score a record from any subset of the paid data products.

It is distilled twice. Teacher models see every column, and their out-of-fold probabilities are soft labels with less
noise. One model per fold learns those from masked records, whose products are hidden at random. The student, which is
the production model, also learns from the fold models' mean prediction. A target is the mean to learn: a
probability, or a frequency of claims. For a count, each fold model has the soft labels of its own fold's teacher.
"""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, PoissonRegressor
from threadpoolctl import threadpool_limits

from cate_spark.arrays import Floats, Ints
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.normal_scores import NormalScores
from cate_spark.data.sample import FOLDS
from cate_spark.learners.training_data import FittedScorers, TrainingData, masked_copies, require_positive
from cate_spark.learners.trees import MaskedRecords, TreeFeatures, TreeSettings, boost, early_stopping
from cate_spark.model.families import Response
from cate_spark.model.trees.forest import MAX_LEAVES, Forest, join_forests

SUPPORTS = ("monotone", "reasons", "counts")

_TEACHER_WEIGHT = 0.5  # the soft label's share of a softened label; the rest is the real label
_COUNT_TEACHER_WEIGHT = 0.8  # the same for a count, whose real label is noisier
_FOLDS_WEIGHT = 0.6  # the fold models' share of the student's target; the rest is the softened label
_LEAF_RECORDS, _L2 = 20, 10.0  # the fewest records in a leaf and the L2 penalty, for a large table
# Claims are rare and noisy, so their trees are small, their leaves large, and a category's levels are shrunk.
_COUNT_LEAVES, _COUNT_LEAF_RECORDS, _COUNT_L2, _LEVEL_CLAIMS = 8, 200, 20.0, 20.0
_STUDENT_ROUNDS = 1.25  # the student's boosting rounds for each round of a fold model
_MOST_RECORDS = 100_000  # for one stage of a teacher; from a larger sample, each stage draws its own
_LINEAR_ROWS = 20_000  # enough for the linear teacher
_MOST_WEIGHT = 1.5  # the highest weight of either teacher (trees or linear) in their blend


@dataclass(frozen=True)
class BoostingOptions:
    """The config's options for `classifier: boosting`."""

    trees: int = 300
    leaves: int = 31
    learning_rate: float = 0.2

    def __post_init__(self) -> None:
        require_positive(self, "trees", "learning_rate")
        if not 2 <= self.leaves <= MAX_LEAVES:
            raise ValueError(f"leaves must be from 2 to {MAX_LEAVES}")


Options = BoostingOptions


def fit(data: TrainingData, options: BoostingOptions) -> FittedScorers:
    """Returns the student's forest and each fold model's or, if `data.masked` is false, one ordinary forest."""
    sample = data.sample
    response, batch = Response.of(sample), sample.batch.without_values()
    whole = MaskedRecords(batch, batch.held, response.targets, response.weights, response.family)
    insides = [np.flatnonzero(sample.folds == fold) for fold in range(FOLDS)]
    outsides = [data.outside(fold) for fold in range(FOLDS)]
    trainer = _BoostingTrainer(data, options)

    teacher_runs = [trainer.unmasked(whole, outside) for outside in outsides]
    teachers = early_stopping(teacher_runs, [whole.take(inside) for inside in insides])
    if not data.masked:
        stages = trainer.unmasked(whole, np.arange(len(sample)), _round_count(teachers[0]))
        return FittedScorers(join_forests(list(stages)))

    if sample.claims:
        frequencies = _teachers_frequencies(data, whole, teachers)
        by_fold = [whole.towards(own, _COUNT_TEACHER_WEIGHT) for own in frequencies]
        softened = whole.towards(np.mean(frequencies, axis=0), _COUNT_TEACHER_WEIGHT)
    else:
        softened = whole.towards(soft_labels(data, whole, teachers), _TEACHER_WEIGHT)
        by_fold = [softened] * FOLDS
    held_out = [_masked_pairs(whole, inside, trainer.new_rng()) for inside in insides]
    folds = early_stopping(list(map(trainer.masked, by_fold, outsides)), held_out)
    return FittedScorers(join_forests(list(trainer.student(softened, folds))), tuple(folds))


class _BoostingTrainer:
    """The trainer of teachers, fold models and the student. A run yields trees a stage (a few rounds) at a time."""

    def __init__(self, data: TrainingData, options: BoostingOptions) -> None:
        self._features = TreeFeatures(data.sample.batch, data.masked, data.directions)
        self._rate = options.learning_rate
        # A small table gets fewer and smaller trees, and less restraint on what little each leaf holds.
        size = len(data.sample)
        self._rounds = min(options.trees, 30 + size // 16)
        self._leaves = min(options.leaves, max(6, size // 160))
        self._leaf_records = int(np.clip(size // 20, 2, _LEAF_RECORDS))
        self._l2 = float(np.clip(size / 400, 1, _L2))
        self._teacher_l2, self._level_prior, self._largest_step = 1.0, 0.0, 0.0
        if data.sample.claims:
            self._leaves = min(self._leaves, _COUNT_LEAVES)
            self._leaf_records = int(np.clip(size // 50, 2, _COUNT_LEAF_RECORDS))
            self._l2 = self._teacher_l2 = float(np.clip(data.sample.rarer_cases / 50, 1, _COUNT_L2))
            # Under the log link, a Newton step towards a far higher mean overshoots.
            self._level_prior, self._largest_step = _LEVEL_CLAIMS, 1.0
        self._seeds = np.random.SeedSequence(data.seed)

    def unmasked(self, whole: MaskedRecords, records: Ints, rounds: int | None = None) -> Iterator[Forest]:
        """Returns a teacher's training run on these records, with no product hidden."""
        leaves, rate = min(15, self._leaves), 0.6 * self._rate
        settings = TreeSettings(
            leaves,
            rate,
            self._leaf_records,
            self._teacher_l2,
            split_features=0.5,
            level_prior=self._level_prior,
            largest_step=self._largest_step,
        )
        rng = self.new_rng()

        def draw() -> MaskedRecords:
            return whole.take(rng.choice(records, _MOST_RECORDS, replace=False))

        same_records = cache(partial(whole.take, records))
        each_stage = draw if len(records) > _MOST_RECORDS else same_records
        return boost(self._features, each_stage, rounds or self._rounds, settings, rng)

    def masked(self, whole: MaskedRecords, records: Ints) -> Iterator[Forest]:
        """Returns a fold model's run, which sees these records under new masks in every stage."""
        settings, rng = self._masked_tree_settings(len(records)), self.new_rng()
        return boost(self._features, lambda: _masked_pairs(whole, records, rng), self._rounds, settings, rng)

    def student(self, whole: MaskedRecords, folds: list[Forest]) -> Iterator[Forest]:
        """Returns the student's run on all records, with targets moved towards the fold models' mean prediction."""
        rng = self.new_rng()

        def draw() -> MaskedRecords:
            drawn = _masked_pairs(whole, np.arange(len(whole.batch)), rng)
            predictions = [drawn.family.means(drawn.logits(forest)) for forest in folds]
            return drawn.towards(np.mean(predictions, axis=0), _FOLDS_WEIGHT)

        rounds = min(self._rounds, round(_STUDENT_ROUNDS * _round_count(folds[0])) + 10)
        settings = self._masked_tree_settings(len(whole.batch))
        return boost(self._features, draw, rounds, settings, rng)

    def new_rng(self) -> np.random.Generator:
        return np.random.default_rng(self._seeds.spawn(1)[0])

    def _masked_tree_settings(self, records: int) -> TreeSettings:
        copies = 2 * _pair_count(records) / records
        leaf_rows, l2 = round(self._leaf_records * copies), self._l2 * copies
        return TreeSettings(
            self._leaves,
            self._rate,
            leaf_rows,
            l2,
            few_products=True,
            level_prior=self._level_prior * copies,
            largest_step=self._largest_step,
        )


def soft_labels(data: TrainingData, whole: MaskedRecords, forests: list[Forest]) -> Floats:
    """Returns [record, class] probabilities: each fold's trees, blended with a linear model for smooth trends."""
    by_trees = np.empty((len(whole.batch), len(whole.prior)))
    for fold, forest in enumerate(forests):
        inside = np.flatnonzero(data.sample.folds == fold)
        by_trees[inside] = whole.take(inside).logits(forest)
    with quiet_and_repeatable():
        members = [by_trees, _linear_logits(data, len(whole.prior))]
        return whole.family.means(_fit_blend(whole, members)(members))


def _teachers_frequencies(data: TrainingData, whole: MaskedRecords, forests: list[Forest]) -> list[Floats]:
    """Returns every record's frequency by each fold's teacher, which blends its trees with a linear model.

    A fold's model must learn from its own teacher. The others have seen that fold's claims, and passing those on would
    overstate out of fold what data is worth: by a third on real policies, and severalfold where it is worth little.
    """
    scores, folds, records = NormalScores(data.sample.batch), data.sample.folds, np.arange(len(whole.batch))
    with quiet_and_repeatable():
        known = (whole.take(data.outside(fold)[:_MOST_RECORDS]) for fold in range(FOLDS))
        by_trees = np.array([whole.logits(forest) for forest in forests])
        linear = np.array([_poisson_outputs(scores, own, whole.batch)[:, None] for own in known])
        blend = _fit_blend(whole, [by_trees[folds, records], linear[folds, records]])
    return [whole.family.means(blend(members)) for members in zip(by_trees, linear, strict=True)]


def _linear_logits(data: TrainingData, outputs: int) -> Floats:
    """Returns the out-of-fold [record, output] logits of a logistic regression on rank-scaled columns."""
    sample = data.sample
    scores, batch = NormalScores(sample.batch), sample.batch.without_values()
    logits = np.zeros((len(sample), outputs))
    for fold in range(min(FOLDS, len(sample))):
        inside, outside = np.flatnonzero(sample.folds == fold), data.outside(fold)[:_LINEAR_ROWS]
        if len(np.unique(sample.labels[outside])) == sample.classes:
            model = LogisticRegression(C=0.3, max_iter=50).fit(
                scores.of(batch.take(outside)), sample.labels[outside], sample.fitting_weights[outside]
            )
            logits[inside] = model.decision_function(scores.of(batch.take(inside))).reshape(-1, outputs)
    return logits


def _poisson_outputs(scores: NormalScores, known: MaskedRecords, batch: EncodedBatch) -> Floats:
    """Returns the log of the batch's relative frequencies, by a ridge regression on the `known` records."""
    targets, points = known.targets[:, 0], scores.of(known.batch)
    if not (points.shape[1] and (claims := known.weights @ targets)):
        return np.zeros(len(batch))
    model = PoissonRegressor(alpha=_COUNT_L2 / claims, max_iter=50)
    model.fit(points, targets * (known.weights.sum() / claims), known.weights)
    parts = (batch.take(slice(start, start + _LINEAR_ROWS)) for start in range(0, len(batch), _LINEAR_ROWS))
    return np.concatenate([scores.of(part) @ model.coef_ for part in parts]) + model.intercept_


def _fit_blend(whole: MaskedRecords, members: Sequence[Floats]) -> Callable[[Sequence[Floats]], Floats]:
    """Returns the weighted sum of the members' logits that fits the labels best, as a function of such logits."""
    centres = [member.mean(axis=0) for member in members]

    def blended(parameters: Floats, logits: Sequence[Floats] = members) -> Floats:
        terms = (w * (z - centre) for w, z, centre in zip(parameters, logits, centres, strict=False))
        return sum(terms, parameters[len(centres) :])

    best = minimize(
        lambda parameters: whole.loss(blended(parameters)) / len(whole.batch),
        [*[0.5] * len(members), *whole.prior],
        bounds=[(0, _MOST_WEIGHT)] * len(members) + [(None, None)] * len(whole.prior),
    )
    return partial(blended, best.x)


@contextmanager
def quiet_and_repeatable() -> Iterator[None]:
    """Limits numerical libraries to one thread, and silences scikit-learn's convergence warnings.

    Both settings are global, so whoever fits on several threads must hold this context around them all.
    """
    # Sums that are split among threads round differently.
    with threadpool_limits(1), warnings.catch_warnings():
        warnings.simplefilter("ignore", ConvergenceWarning)
        yield


def _masked_pairs(whole: MaskedRecords, records: Ints, rng: np.random.Generator) -> MaskedRecords:
    """Returns copies of these records in pairs. One copy shows exactly the products that the other copy hides."""
    copies = np.tile(np.resize(rng.permutation(records), _pair_count(len(records))), 2)
    copies, shown = masked_copies(whole.batch, copies, rng)
    return replace(whole.take(copies), shown=shown)


def _pair_count(records: int) -> int:
    """Returns how many masked pairs one stage uses. A tiny table gains little from many, and a large one is sampled."""
    per_record = int(np.clip(records // 1500, 1, 3))
    return min(per_record * records, int(np.clip(2 * records // 3, 16_000, 40_000)))


def _round_count(forest: Forest) -> int:
    return len(forest.roots) // len(forest.baseline)  # each boosting round adds one tree per output
