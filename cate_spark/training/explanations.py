"""Three ways to explain a model: the reference group for reason codes, input importance, and the traits of a group.

A declined record's reason codes compare it with the reference group: the applicants who only just passed, of whom a
model keeps only averages. An input's importance is measured by giving each record the value of another (its donor). A
trait describes how a group of records, such as a cluster, differs from all records in one column. A level is one of
the values that a categorical column takes.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.column import Column
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.privacy import FEWEST_IN_REPORT, reportable
from cate_spark.data.sample import Sample
from cate_spark.model.card import Input, Reference, Trait
from cate_spark.model.model import Model
from cate_spark.model.scorers import Explainable
from cate_spark.model.target import target_for

_NEAREST_SHARE, _FEWEST = 0.1, 50  # the reference group's share of those who passed, and its least size
_OTHERS_WEIGHT = 1e-15  # so other applicants count only in a column for which the reference group has no data
_MOST_RECORDS, _MOST_SWAPS = 2000, 40_000  # swaps are records times columns
_COMMON_LEVEL = 0.02  # the least share of the records that makes a level common
_REFERENCE_ROWS = 200_000  # the most records from which the reference group is drawn
_TOO_FEW = "too few records to show"

# Takes a column's index and each record's donor, and returns the changes in the outputs as [record, output].
SwapEffect = Callable[[int, Ints], Floats]


def with_reference(model: Model, sample: Sample) -> tuple[Model, Reference | None]:
    """Returns the model with the reference group's averages, and that group's summary (None if `reasons` is off).

    Without `reasons` the group is the whole sample, from which `explain` measures each variable's effect.
    """
    sample = sample.at_most(_REFERENCE_ROWS)
    batch, classifier, reasons = sample.batch, model.classifier, model.spec.reasons
    if not (reasons or (isinstance(classifier.scorer, Explainable) and len(classifier.offset) == 1)):
        return replace(model, classifier=replace(classifier, reference=None)), None
    weights, summary = batch.visible(batch.held) * sample.weights, None
    if reasons:
        scores = target_for(model.spec).scores(classifier.logits(batch, batch.held))
        chosen = just_passed(model.spec, scores)
        weights *= np.where(chosen, 1, _OTHERS_WEIGHT)
        summary = Reference(int(chosen.sum()), float(scores[chosen].min()), float(scores[chosen].max()))
    weights /= weights.sum(axis=1, keepdims=True).clip(1e-300)
    model = replace(
        model,
        classifier=model.classifier.with_reference(batch, weights),
        plan_classifier=model.plan_classifier and model.plan_classifier.with_reference(batch, weights),
    )
    return model, summary


def just_passed(spec: Spec, scores: Floats) -> Flags:
    """Returns a mask of the scores that passed most narrowly: the nearest tenth of those that passed, and at least 50.

    A score passes if it is better than every decision that gets reason codes. If none passes, the best scores are used.
    A frequency that no bands cut has no pass mark, so every record is in the group.
    """
    if not spec.has_decisions:
        return np.ones(len(scores), bool)
    cutoffs, explained = spec.bands.cutoffs if spec.bands else (spec.cutoff,), spec.explained_decisions
    if spec.higher_is_worse:
        merits, passed = -scores, scores < cutoffs[max(min(explained) - 1, 0)]
    else:
        merits, passed = scores, scores >= cutoffs[min(max(explained), len(cutoffs) - 1)]
    if not passed.any():
        merits, passed = -merits, ~passed
    nearest = np.sort(merits[passed])[: max(_FEWEST, int(np.ceil(_NEAREST_SHARE * passed.sum())))]
    return passed & (merits <= nearest[-1])


def measure_inputs(
    sample: EncodedBatch, effects_on: Callable[[EncodedBatch], SwapEffect]
) -> tuple[Input, ...]:
    """Returns each column's permutation importance and direction of effect, the most important first.

    The first records of the sample each get another record's value of one column. `effects_on` takes those records, and
    returns the function that measures how far such a swap moves their outputs.
    """
    batch = sample.take(slice(min(_MOST_RECORDS, max(200, _MOST_SWAPS // len(sample.columns)))))
    with_data, effects = batch.visible(batch.held & ~batch.without_data), {}
    swap_effect = effects_on(batch)
    for index, column in enumerate(batch.columns):
        donors = np.arange(len(batch))
        holders = np.flatnonzero(with_data[index])
        donors[holders] = np.roll(holders, 1)
        changes = swap_effect(index, donors)[holders]
        if len(holders) and not np.isnan(changes).all():
            effects[column] = batch.values[index, holders], np.nan_to_num(changes)
    sizes = {column: float(np.abs(changes).mean()) for column, (_, changes) in effects.items()}
    total = sum(sizes.values()) or 1.0
    return tuple(
        Input(column.name, sizes[column] / total, *_direction(column, *effects[column]))
        for column in sorted(sizes, key=lambda column: -sizes[column])
    )


def _direction(column: Column, values: Floats, changes: Floats) -> tuple[float | None, str | None]:
    """Returns (a numeric column's trend from -1 to 1, the level that raises the score most). Either may be None."""
    if changes.shape[1] > 1 or not changes.any():
        return None, None
    changes, received = changes[:, 0], np.roll(values, 1)
    if column.is_category:
        pooled = column.with_rare_levels_pooled(received)
        levels, level_of, sizes = np.unique(pooled, return_inverse=True, return_counts=True)
        is_common = sizes >= _COMMON_LEVEL * len(values)
        means = np.where(is_common, np.bincount(level_of, changes) / sizes, -np.inf)
        return None, column.describe(levels[means.argmax()])
    ordered = column.is_quantity(values) & column.is_quantity(received)
    moves = (changes * np.sign(received - values))[ordered]
    return (float(moves.sum() / np.abs(moves).sum()) if moves.any() else None), None


def trait_of(column: Column, inside: Floats, overall: Floats) -> Trait:
    """Returns what is typical of a group's values (`inside`), beside what is typical of all records' (`overall`).

    That is the interquartile range ("620 to 700"), or else the most over-represented level and share ("student (40%)").
    For privacy, a very small group is not described, and no level or value that only a few records have is named.
    """
    if len(inside) < FEWEST_IN_REPORT:
        return Trait(column.name, _TOO_FEW, _TOO_FEW, 0.0)
    inside, overall = column.with_rare_levels_pooled(inside), column.with_rare_levels_pooled(overall)
    own, everyones = inside[column.is_quantity(inside)], overall[column.is_quantity(overall)]
    if len(own) > len(inside) / 2 and len(column.edges) > 1:

        def middle(values: Floats) -> str:
            quartiles = np.quantile(values, [0.25, 0.75], method="nearest").clip(*column.limits)
            return " to ".join(dict.fromkeys(column.describe(reportable(q, everyones)) for q in quartiles))

        # Percentile ranks are compared, so that outliers do not dominate. Their standard deviation is 1 / sqrt(12).
        ordered = np.sort(everyones)
        ranks = (np.searchsorted(ordered, own) + np.searchsorted(ordered, own, "right")) / (2 * len(ordered))
        return Trait(column.name, middle(own), middle(everyones), float(abs(ranks.mean() - 0.5) * 12**0.5))

    levels, counts = np.unique(overall, return_counts=True)
    shares = counts / len(overall)
    own_shares = np.bincount(np.searchsorted(levels, inside), minlength=len(levels)) / len(inside)
    is_outlier = column.is_quantity(levels) & (levels != levels.clip(*column.limits))
    if not (can_be_named := (counts >= FEWEST_IN_REPORT) & ~is_outlier).any():
        return Trait(column.name, _TOO_FEW, _TOO_FEW, 0.0)
    level = np.argmax(np.where(can_be_named, own_shares - shares + 1e-6 * own_shares, -np.inf))
    name = column.describe(levels[level])
    distinction = float(2 * (own_shares[level] - shares[level]))
    typical = f"{name} ({own_shares[level]:.0%})"
    return Trait(column.name, typical, f"{name} ({shares[level]:.0%})", distinction)
