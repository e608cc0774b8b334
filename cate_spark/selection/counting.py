"""The pass over all training rows that builds `Counts` (contingency tables of column pairs) per applicant cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.data.counts import Counts, PairCounter
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import CountRows, History, Result, Rows
from cate_spark.data.label import UNLABELLED
from cate_spark.data.sample import Sample
from cate_spark.model.clustering import Clustering

POOLED = -1  # the group of all clusters together


def count_by_cluster(
    history: History, encoder: Encoder, clustering: Clustering, work: Callable[[int, Counts], Result]
) -> dict[int, tuple[Counts, Result]]:
    """Returns {cluster or POOLED: (its counts, the result of `work` on them)}. `work` runs in a Spark executor."""
    columns = set(history.cells) if history.row_filter else used_columns(encoder)
    count = row_counter(history, encoder, clustering)
    return history.engine.count_by_group(count, columns, bool(history.row_filter), work)


def used_columns(encoder: Encoder) -> set[str]:
    """Returns the names of the history's columns that counting must read."""
    names = encoder.spec.label, *encoder.spec.free_columns, *encoder.status_columns.values()
    return {*filter(None, names), *(column.name for column in encoder.columns)}


def row_counter(history: History, encoder: Encoder, clustering: Clustering) -> CountRows:
    """Returns the function with which a Spark task counts its rows by cluster. It skips unlabelled and invalid rows."""
    label, classes, row_filter = history.spec.label, history.classes, history.row_filter
    assert label

    def count(rows: Rows) -> Iterator[tuple[int, Counts]]:
        counter = PairCounter([column.coarse_bins for column in encoder.columns], len(classes))
        for cells, draws in rows:
            batch, row_errors = encoder.encode(cells, history=True)
            labels = classes.read(cells[label])
            wanted = (labels != UNLABELLED) & ~row_errors.refused
            if row_filter:
                wanted &= row_filter(cells, draws)
            if not wanted.all():
                batch, labels = batch.take(np.flatnonzero(wanted)), labels[wanted]
            counter.add(batch.coarse_codes(), clustering.assign(batch), labels)
            if counter.is_full:
                yield from _drain(counter)
        yield from _drain(counter)

    return count


def count_sample(sample: Sample, clustering: Clustering) -> Iterator[tuple[int, Counts]]:
    """Yields each cluster, and then POOLED, with its weighted counts from the sample instead of the whole history."""
    counter = PairCounter([column.coarse_bins for column in sample.batch.columns], sample.classes)
    counter.add(sample.batch.coarse_codes(), clustering.assign(sample.batch), sample.labels, sample.weights)
    return _drain(counter)


def effective_counts(counts: Counts, design_effect: float) -> Counts:
    """Returns the counts divided by the design effect (Rao and Scott), so that tests see the effective sample size."""
    return counts if design_effect == 1 else _EffectiveCounts(counts.bins, counts.upper, design_effect)


@dataclass(frozen=True, eq=False)
class _EffectiveCounts(Counts):
    """Counts that are divided by the design effect as they are read, lest noise look significant."""

    design_effect: float

    def _cells(self, one: Ints, other: Ints) -> Floats:
        """Returns the scaled count of each class for these pairs of bins."""
        return super()._cells(one, other) / self.design_effect


def _drain(counter: PairCounter) -> Iterator[tuple[int, Counts]]:
    """Empties the counter, yielding each cluster with its counts, and then POOLED with their sum."""
    pooled = None
    for cluster, counts in counter.drain():
        pooled = pooled + counts if pooled else counts
        yield cluster, counts
    if pooled:
        yield POOLED, pooled
