"""How much each input matters, and in which direction, measured by giving each record another's value of it."""

from __future__ import annotations

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.features.column import Column
from cate_spark.features.encoder import Encoded
from cate_spark.model import Model
from cate_spark.model.card import Input

_MOST_RECORDS, _MOST_SWAPS = 2000, 40_000  # swaps are records times columns
_COMMON_LEVEL = 0.02  # of the records


def inputs_of(model: Model, sample: Encoded) -> tuple[Input, ...]:
    """The sample is in a random order. An incumbent without a points table shows no inputs."""
    if model.spec.incumbent and not model.spec.scorecard:
        return ()
    batch = sample.take(slice(min(_MOST_RECORDS, max(200, _MOST_SWAPS // len(sample.columns)))))
    with_data, effects = batch.visible(batch.held & ~batch.without_data), {}
    scores = None if model.spec.incumbent else model.classifier.logits(batch, batch.held)
    for index, column in enumerate(batch.columns):
        donors = np.arange(len(batch))
        holders = np.flatnonzero(with_data[index])
        donors[holders] = np.roll(holders, 1)
        changes = _changes(model, batch, scores, index, donors)[holders]
        if len(holders) and not np.isnan(changes).all():
            effects[column] = batch.values[index, holders], np.nan_to_num(changes)
    sizes = {column: float(np.abs(changes).mean()) for column, (_, changes) in effects.items()}
    total = sum(sizes.values()) or 1.0
    return tuple(
        Input(column.name, sizes[column] / total, *_direction(column, *effects[column]))
        for column in sorted(sizes, key=lambda column: -sizes[column])
    )


def _changes(model: Model, batch: Encoded, scores: Floats | None, index: int, donors: Ints) -> Floats:
    """[record, output]"""
    if batch.column_points is not None:
        return (batch.column_points[index, donors] - batch.column_points[index])[:, None]
    assert scores is not None
    return model.classifier.logits(batch.with_column_of(index, donors), batch.held) - scores


def _direction(column: Column, values: Floats, changes: Floats) -> tuple[float | None, str | None]:
    if changes.shape[1] > 1 or not changes.any():
        return None, None
    changes, received = changes[:, 0], np.roll(values, 1)
    if column.is_category:
        levels, level_of, sizes = np.unique(
            column.with_rare_levels_pooled(received), return_inverse=True, return_counts=True
        )
        means = np.where(
            sizes >= _COMMON_LEVEL * len(values), np.bincount(level_of, changes) / sizes, -np.inf
        )
        return None, column.describe(levels[means.argmax()])
    ordered = column.is_quantity(values) & column.is_quantity(received)
    moves = (changes * np.sign(received - values))[ordered]
    return (float(moves.sum() / np.abs(moves).sum()) if moves.any() else None), None
