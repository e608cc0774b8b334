"""The `boosting` classifier: gradient-boosted trees that can score a record from any subset of the paid data products.

First the trees' capacity is chosen, by trials on held-out folds. Then the model is distilled twice. Each fold's teacher
sees every column, and its predictions are soft labels with less noise. Each fold's model learns those from masked
records, whose products are hidden at random. The student, which is the production model, also learns from the fold
models' mean prediction. A target is the mean to learn: a probability, or a frequency of claims.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from enum import IntEnum
from functools import cache, partial
from itertools import product

import numpy as np
from numpy.random import Generator
from scipy.optimize import minimize
from sklearn.linear_model import LogisticRegression, PoissonRegressor

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.data.column import NOT_BOUGHT, products_of
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.normal_scores import NormalScores
from cate_spark.data.sample import FOLDS
from cate_spark.learners.capacity import Capacity, capacities
from cate_spark.learners.tasks import quiet_and_repeatable
from cate_spark.learners.training_data import FittedScorers, TrainingData, masked_copies, require_positive
from cate_spark.learners.trees import MaskedRecords, TreeFeatures, boost
from cate_spark.learners.validation import ValidatedRun, best_forests, clear_winner, round_count
from cate_spark.model.families import Response
from cate_spark.model.trees.forest import MAX_LEAVES, Forest, join_forests

SUPPORTS = ("monotone", "reasons", "counts")

_TEACHER_WEIGHT = 0.5  # the soft label's share of a softened label; the rest is the real label
_COUNT_TEACHER_WEIGHT = 0.8  # the same for a count, whose real label is noisier
_FOLDS_WEIGHT = 0.6  # the fold models' share of the student's target; the rest is the softened label
_TRIAL_CASES = 400  # capacities are tried on enough folds to hold out this many records of the rarer class
_MOST_TRIAL_FOLDS = 3
_CLAIMS_RIDGE = 20.0  # the linear teacher's penalty for a count
_OVERRUN = 0.33  # a fold model trains on until this share of its rounds has gained little
_STUDENT_ROUNDS = 1.25  # the student's boosting rounds for each round of a fold model
_MOST_RECORDS = 100_000  # for one stage of a teacher; from a larger sample, each stage draws its own
_LINEAR_ROWS = 20_000  # enough for the linear teacher
_MOST_WEIGHT = 1.5  # the highest weight of either teacher (trees or linear) in their blend

log = logging.getLogger(__name__)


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


class _Stream(IntEnum):
    """The streams of random numbers in a fit. Each fold has its own of each, so the order of the work is free."""

    HELD_OUT, TRIAL, TEACHER, FOLD, STUDENT = range(5)


def fit(data: TrainingData, options: BoostingOptions) -> FittedScorers:
    """Returns the student's forest and each fold model's or, if `data.masked` is false, one ordinary forest."""
    candidates = capacities(data.sample, options.leaves, options.learning_rate, options.trees)
    trainer, folds = _BoostingTrainer(data, {each.bins for each in candidates}), range(FOLDS)
    capacity = _best_capacity(data, trainer, candidates)
    teachers = best_forests(data.map(partial(trainer.teacher, capacity), folds))
    if not data.masked:
        return FittedScorers(trainer.ordinary_model(capacity, teachers))

    # A fold's model must learn from its own teacher. The others have seen that fold's labels, and passing those on
    # would overstate out of fold what data is worth: by a tenth for classes, and by a third for real claims.
    means = trainer.soft_labels(teachers, data.map(trainer.linear_teacher, folds))
    runs = data.map(lambda task: trainer.fold_model(capacity, *task), list(enumerate(means)))
    # Averaging cancels much of what each fold model overfits, so the student learns from their whole runs.
    student = trainer.student(capacity, means.mean(axis=0), [join_forests(run.stages) for run in runs])
    return FittedScorers(student, tuple(best_forests(runs)))


def _best_capacity(data: TrainingData, trainer: _BoostingTrainer, candidates: Sequence[Capacity]) -> Capacity:
    """Returns the capacity whose trial has the least held-out loss. The most cautious stands unless clearly beaten."""
    folds = range(min(_MOST_TRIAL_FOLDS, 1 + _TRIAL_CASES * FOLDS // max(data.sample.rarer_cases, 1)))
    trials = iter(data.map(lambda task: trainer.trial(*task), list(product(candidates, folds))))
    losses = [np.hstack([next(trials) for _ in folds]) for _ in candidates]
    best = candidates[clear_winner(losses)]
    log.info("Held-out records favour %s trees", best.name)
    return best


class _BoostingTrainer:
    """The trainer of every model in a fit. It holds only binned records, so it is cheap to send to an executor."""

    def __init__(self, data: TrainingData, bin_counts: set[int]) -> None:
        sample = data.sample
        response, batch = Response.of(sample), sample.batch.without_values()
        self._whole = MaskedRecords(batch, batch.held, response.targets, response.weights, response.family)
        self._features = {
            bins: TreeFeatures(batch, data.masked, data.directions, bins) for bins in bin_counts
        }
        self._folds, self._outsides = sample.folds, [data.outside(fold) for fold in range(FOLDS)]
        self._normal_scores = NormalScores(sample.batch)
        self._ids, self._seed, self._is_masked = sample.groups, data.seed, data.masked
        self._has_counts = bool(sample.claims)
        self._teacher_weight = _COUNT_TEACHER_WEIGHT if sample.claims else _TEACHER_WEIGHT

    def trial(self, capacity: Capacity, fold: int) -> Floats:
        """Returns a fold's held-out losses as [held-out set, id], by a model of this capacity on the real labels."""
        if self._is_masked:
            stages = self._masked_run(capacity, self._whole, fold, self._rng(_Stream.TRIAL, fold))
        else:
            stages = self._unmasked_run(capacity, self._outsides[fold], self._rng(_Stream.TRIAL, fold))
        rows, held_out = zip(*self._held_out(fold, self._is_masked), strict=True)
        (forest,), ids = best_forests([ValidatedRun.of(stages, held_out)]), np.unique(self._ids[rows[0]])
        losses = (records.losses(records.logits(forest)) for records in held_out)
        by_id = (np.bincount(self._ids[r], own, len(self._ids)) for r, own in zip(rows, losses, strict=True))
        return np.array([sums[ids] for sums in by_id])

    def teacher(self, capacity: Capacity, fold: int) -> ValidatedRun:
        """Returns a fold's run with no product hidden."""
        stages = self._unmasked_run(capacity, self._outsides[fold], self._rng(_Stream.TEACHER, fold))
        return ValidatedRun.of(stages, [records for _, records in self._held_out(fold, masked=False)])

    def ordinary_model(self, capacity: Capacity, teachers: Sequence[Forest]) -> Forest:
        """Returns a forest on all the records with no product hidden, as long as the longest teacher."""
        capacity, records = (
            replace(capacity, rounds=max(map(round_count, teachers))),
            np.arange(len(self._folds)),
        )
        return join_forests(list(self._unmasked_run(capacity, records, self._rng(_Stream.STUDENT))))

    def linear_teacher(self, fold: int) -> Floats:
        """Returns every record's outputs by a ridge regression on the columns' ranks, fitted outside this fold."""
        batch, scores = self._whole.batch, self._normal_scores
        known = self._whole.take(self._outsides[fold][: _MOST_RECORDS if self._has_counts else _LINEAR_ROWS])
        predict = (_fit_poisson if self._has_counts else _fit_logistic)(scores.of(known.batch), known)
        if not predict:
            return np.zeros((len(batch), len(self._whole.prior)))
        parts = (batch.take(slice(at, at + _LINEAR_ROWS)) for at in range(0, len(batch), _LINEAR_ROWS))
        return np.concatenate([predict(scores.of(part)).reshape(len(part), -1) for part in parts])

    def soft_labels(self, teachers: Sequence[Forest], linear: Sequence[Floats]) -> Floats:
        """Returns [fold, record, target] means by each fold's trees, blended with its linear model for trends."""
        members = np.array([list(map(self._whole.logits, teachers)), linear])
        with quiet_and_repeatable():
            blend = _fit_blend(self._whole, list(members[:, self._folds, np.arange(len(self._folds))]))
        return np.array([self._whole.family.means(blend(own)) for own in members.swapaxes(0, 1)])

    def fold_model(self, capacity: Capacity, fold: int, means: Floats) -> ValidatedRun:
        """Returns a fold's run on masked records, whose labels are softened by these means."""
        softened = self._whole.towards(means, self._teacher_weight)
        stages = self._masked_run(capacity, softened, fold, self._rng(_Stream.FOLD, fold))
        return ValidatedRun.of(
            stages, [records for _, records in self._held_out(fold, masked=True)], _OVERRUN
        )

    def student(self, capacity: Capacity, means: Floats, fold_models: Sequence[Forest]) -> Forest:
        """Returns the forest on all the records, which learns their softened labels and the fold models' predictions.

        The real records alone say little of how the fold models behave between them. So half of the copies are
        synthetic neighbours of real records, and their targets come from the fold models alone.
        """
        softened, rng = self._whole.towards(means, self._teacher_weight), self._rng(_Stream.STUDENT)
        records = np.arange(len(self._folds))

        def draw() -> MaskedRecords:
            drawn = _masked_pairs(softened, records, rng, capacity.complete_weight)[1]
            is_synthetic = np.tile(rng.random(len(drawn.batch) // 2) < 0.5, 2) & (capacity.jitter > 0)
            drawn = replace(drawn, batch=_jittered(drawn.batch, is_synthetic, capacity.jitter, rng))
            predictions = [drawn.family.means(drawn.logits(forest)) for forest in fold_models]
            return drawn.towards(
                np.mean(predictions, axis=0), np.where(is_synthetic, 1, _FOLDS_WEIGHT)[:, None]
            )

        rounds = min(
            capacity.rounds, round(_STUDENT_ROUNDS * np.mean(list(map(round_count, fold_models)))) + 10
        )
        settings = capacity.masked.for_copies(2 * _pair_count(len(records)) / len(records))
        return join_forests(list(boost(self._features[capacity.bins], draw, rounds, settings, rng)))

    def _unmasked_run(self, capacity: Capacity, records: Ints, rng: Generator) -> Iterator[Forest]:
        def draw() -> MaskedRecords:
            return self._whole.take(rng.choice(records, _MOST_RECORDS, replace=False))

        each_stage = draw if len(records) > _MOST_RECORDS else cache(partial(self._whole.take, records))
        return boost(self._features[capacity.bins], each_stage, capacity.rounds, capacity.unmasked, rng)

    def _masked_run(
        self, capacity: Capacity, whole: MaskedRecords, fold: int, rng: Generator
    ) -> Iterator[Forest]:
        """Returns a run that sees the records outside this fold, under new masks in every stage."""
        records = self._outsides[fold]

        def draw() -> MaskedRecords:
            return _masked_pairs(whole, records, rng, capacity.complete_weight)[1]

        settings = capacity.masked.for_copies(2 * _pair_count(len(records)) / len(records))
        return boost(self._features[capacity.bins], draw, capacity.rounds, settings, rng)

    def _held_out(self, fold: int, masked: bool) -> Iterator[tuple[Ints, MaskedRecords]]:
        """Yields a fold's records as they are and, if `masked`, their partial copies. Each set comes with its rows."""
        inside = np.flatnonzero(self._folds == fold)
        yield inside, self._whole.take(inside)
        if masked:
            yield _masked_pairs(self._whole, inside, self._rng(_Stream.HELD_OUT, fold), complete_weight=0)

    def _rng(self, step: _Stream, fold: int = 0) -> Generator:
        return np.random.default_rng([self._seed, step, fold])


def _fit_logistic(points: Floats, known: MaskedRecords) -> Callable[[Floats], Floats] | None:
    """Returns the logits of a logistic regression as a function of points, or None if it cannot be fitted."""
    if not (points.shape[1] and known.targets.any(axis=0).all()):
        return None
    model = LogisticRegression(C=0.3, max_iter=50)
    return model.fit(points, known.targets.argmax(axis=1), known.weights).decision_function


def _fit_poisson(points: Floats, known: MaskedRecords) -> Callable[[Floats], Floats] | None:
    """Returns the log of a Poisson regression's relative frequency as a function of points, or None likewise."""
    targets = known.targets[:, 0]
    if not (points.shape[1] and (claims := known.weights @ targets)):
        return None
    model = PoissonRegressor(alpha=_CLAIMS_RIDGE / claims, max_iter=50)
    model.fit(points, targets * (known.weights.sum() / claims), known.weights)
    return lambda new: new @ model.coef_ + model.intercept_


def _fit_blend(whole: MaskedRecords, members: Sequence[Floats]) -> Callable[[Sequence[Floats]], Floats]:
    """Returns the weighted sum of the members' logits that fits the labels best, as a function of such logits."""
    centres = [member.mean(axis=0) for member in members]

    def blended(parameters: Floats, logits: Sequence[Floats] = members) -> Floats:
        terms = (w * (z - centre) for w, z, centre in zip(parameters, logits, centres, strict=False))
        return sum(terms, parameters[len(centres) :])

    best = minimize(
        lambda parameters: whole.losses(blended(parameters)).mean(),
        [*[0.5] * len(members), *whole.prior],
        bounds=[(0, _MOST_WEIGHT)] * len(members) + [(None, None)] * len(whole.prior),
    )
    return partial(blended, best.x)


def _masked_pairs(
    whole: MaskedRecords, records: Ints, rng: Generator, complete_weight: float = 1.0
) -> tuple[Ints, MaskedRecords]:
    """Returns the copied rows, and the copies. Of a pair, one shows just the products that the other hides."""
    copies = np.tile(np.resize(rng.permutation(records), _pair_count(len(records))), 2)
    copies, shown = masked_copies(whole.batch, copies, rng)
    is_complete = shown[products_of(whole.batch.columns)].all(axis=0)
    drawn = whole.take(copies)
    weights = drawn.weights * np.where(is_complete, complete_weight, 1)
    return copies, replace(drawn, shown=shown, weights=weights)


def _jittered(batch: EncodedBatch, is_moved: Flags, spread: float, rng: Generator) -> EncodedBatch:
    """Returns the batch with these records' numbers moved to nearby bins. Levels, blanks and special values stay."""
    codes = batch.codes.copy()
    for column, own in zip(batch.columns, codes, strict=True):
        if not column.is_category:
            lowest = 1 + len(column.specials)
            moved = np.flatnonzero(is_moved & (own >= lowest) & (own != NOT_BOUGHT))
            steps = rng.normal(0, spread * column.fine_bins, len(moved)).round()
            own[moved] = (own[moved] + steps).clip(lowest, lowest + len(column.edges))
    return replace(batch, _codes=[codes])


def _pair_count(records: int) -> int:
    """Returns how many masked pairs one stage uses. A tiny table gains little from many, and a large one is sampled."""
    per_record = int(np.clip(records // 1500, 1, 3))
    return min(per_record * records, int(np.clip(2 * records // 3, 16_000, 40_000)))
