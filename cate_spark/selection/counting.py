"""The pass over all training rows that builds `Counts` (contingency tables of column pairs) per applicant cluster."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Codes, Floats, Ints
from cate_spark.data.claims import read_claims
from cate_spark.data.column import Column
from cate_spark.data.counts import Counts, PairCounter
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import CountRows, History, Result, Rows
from cate_spark.data.label import UNLABELLED
from cate_spark.data.sample import Sample
from cate_spark.model.clustering import Clustering

POOLED = -1  # the group of all clusters together

_TICKS = 2**16  # in the mean time on risk; whole ticks add up to the same total in any order


def count_by_cluster(
    history: History,
    encoder: Encoder,
    clustering: Clustering,
    work: Callable[[int, Counts], Result],
    mean_time: float = 1,
) -> dict[int, tuple[Counts, Result]]:
    """Returns {cluster or POOLED: (its counts, the result of `work` on them)}. `work` runs in a Spark executor.

    If the label is a count, `mean_time` is about the mean time on risk, and sets how finely time is added up.
    """
    columns = set(history.cells) if history.row_filter else used_columns(encoder)
    count = row_counter(history, encoder, clustering, mean_time)
    return history.engine.count_by_group(count, columns, bool(history.row_filter), work)


def used_columns(encoder: Encoder) -> set[str]:
    """Returns the names of the history's columns that counting must read."""
    spec = encoder.spec
    names = spec.label, *spec.claim_columns, *spec.free_columns, *encoder.status_columns.values()
    return {*filter(None, names), *(column.name for column in encoder.columns)}


def row_counter(
    history: History, encoder: Encoder, clustering: Clustering, mean_time: float = 1
) -> CountRows:
    """Returns the function with which a Spark task counts its rows by cluster. It skips unlabelled and invalid rows."""
    spec, classes, row_filter = history.spec, history.classes, history.row_filter

    def count(rows: Rows) -> Iterator[tuple[int, Counts]]:
        assert spec.label
        counter = _GroupCounter(encoder.columns, len(classes))
        for cells, draws in rows:
            batch, row_errors = encoder.encode(cells, history=True)
            claims = read_claims(spec, cells, row_errors) if spec.has_counts else None
            labels = classes.read(cells[spec.label])
            wanted = (labels != UNLABELLED) & ~row_errors.refused
            if row_filter:
                wanted &= row_filter(cells, draws)
            if not wanted.all():
                batch, labels = batch.take(np.flatnonzero(wanted)), labels[wanted]
            codes, clusters = batch.coarse_codes(), clustering.assign(batch)
            counter.records.add(codes, clusters, labels)
            if claims:
                ticks = np.ceil(claims.time[wanted] * (_TICKS / mean_time))
                counter.add_claims(codes, clusters, ticks, claims.counts[wanted])
            if counter.records.is_full:
                yield from counter.drain()
        yield from counter.drain()

    return count


def count_sample(sample: Sample, clustering: Clustering) -> Iterator[tuple[int, Counts]]:
    """Yields each cluster, and then POOLED, with its weighted counts from the sample instead of the whole history."""
    counter = _GroupCounter(sample.batch.columns, sample.classes)
    codes, clusters = sample.batch.coarse_codes(), clustering.assign(sample.batch)
    counter.records.add(codes, clusters, sample.labels, sample.weights)
    if claims := sample.claims:
        counter.add_claims(codes, clusters, claims.time * sample.weights, claims.counts * sample.weights)
    return counter.drain()


def effective_counts(counts: Counts, design_effect: float) -> Counts:
    """Returns the counts for a selector, divided by the design effect (Rao and Scott) to give the effective size."""
    if design_effect == 1 and counts.claims is None:
        return counts
    tables = counts if counts.claims is None else counts.of_claims()
    return _EffectiveCounts(tables.bins, tables.upper, design_effect, tables is not counts and counts.records)


@dataclass(frozen=True, eq=False)
class _EffectiveCounts(Counts):
    """Counts that are divided by the design effect as they are read, lest noise look significant."""

    design_effect: float
    records_behind: float  # for a table of claims, whose cells do not count records; otherwise zero

    @property
    def records(self) -> float:
        return self.records_behind / self.design_effect or super().records

    def _cells(self, one: Ints, other: Ints) -> Floats:
        """Returns the scaled count of each class for these pairs of bins."""
        return super()._cells(one, other) / self.design_effect


class _GroupCounter:
    """A counter of each cluster's records by class and, if the label is a count, of their time on risk and claims."""

    def __init__(self, columns: Sequence[Column], classes: int) -> None:
        bins = [column.coarse_bins for column in columns]
        self.records, self._claims = PairCounter(bins, classes), PairCounter(bins, 2)

    def add_claims(self, codes: Codes, clusters: Ints, time: Floats, counts: Floats) -> None:
        """Buffers these records' time on risk and claims. `codes` has bin numbers as [column, record]."""
        claimed = np.flatnonzero(counts)
        self._claims.add(codes, clusters, np.zeros_like(clusters), time)
        self._claims.add(codes[:, claimed], clusters[claimed], np.ones_like(claimed), counts[claimed])

    def drain(self) -> Iterator[tuple[int, Counts]]:
        """Empties the counter, yielding each cluster with its counts, and then POOLED with their sum."""
        pooled, of_claims = None, self._claims.drain()
        for cluster, counts in self.records.drain():
            if claims := next(of_claims, None):
                counts = replace(counts, claims=claims[1].upper)
            pooled = pooled + counts if pooled else counts
            yield cluster, counts
        if pooled:
            yield POOLED, pooled
