"""Rows become counts in one Arrow pass; a pandas UDF then merges each cluster's and runs its selector."""

from __future__ import annotations

import pickle
from collections.abc import Callable
from dataclasses import dataclass
from functools import reduce
from operator import add
from typing import Generic, TypeVar

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.core.classes import UNLABELLED
from cate_spark.core.clustering import Clustering
from cate_spark.core.counts import Counter, Counts
from cate_spark.core.encoder import Encoder
from cate_spark.spark.batches import Batches, named_cells
from cate_spark.spark.history import History, with_draws

POOLED = -1  # the group of all clusters together
_SLICES = 16  # a group's partial counts are merged in this many parts first, so that few meet in one worker
_PARTIAL = "cluster int, counts binary"

Result = TypeVar("Result")


@dataclass(frozen=True)
class Group(Generic[Result]):
    counts: Counts
    result: Result


def count_rows(history: History, encoder: Encoder, clustering: Clustering) -> DataFrame:
    """Partial counts for each cluster and for POOLED. Rows that the encoder refuses are left out."""
    spec, classes, row_filter = history.spec, history.classes, history.row_filter
    table = with_draws(history.table, spec) if row_filter else history.table
    used = {spec.label, spec.exposure, *(c.name for c in encoder.columns), *encoder.status_columns.values()}
    names = table.names
    unused = [f"c{index}" for index, name in enumerate(names) if name not in used and not row_filter]

    def count(batches: Batches) -> Batches:
        counter = Counter([column.coarse_bins for column in encoder.columns], len(classes))
        for arrow in batches:
            cells = named_cells(arrow, names)
            batch, refusals = encoder.encode(cells, history=True)
            labels = classes.read(cells[spec.label])
            wanted = (labels != UNLABELLED) & ~refusals.refused
            if row_filter:
                wanted &= row_filter(cells, arrow["draw"].to_numpy())
            if not wanted.all():
                batch, labels = batch.take(np.flatnonzero(wanted)), labels[wanted]
            counter.add(batch.coarse_codes(), clustering.assign(batch), labels)
            if counter.is_full:
                yield from _drain(counter)
        yield from _drain(counter)

    return table.with_frame(table.frame.drop(*unused)).map(count, _PARTIAL)


def run_per_cluster(partials: DataFrame, work: Callable[[int, Counts], Result]) -> dict[int, Group[Result]]:
    """Runs `work` on each group's merged counts, on the executors. No worker ever holds a cluster's rows."""

    def merge(group: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"cluster": group["cluster"][:1], "counts": [_total(group).to_bytes()]})

    def run(group: pd.DataFrame) -> pd.DataFrame:
        cluster, counts = int(group["cluster"].iloc[0]), _total(group)
        result = pickle.dumps(work(cluster, counts))
        return pd.DataFrame({"cluster": [cluster], "counts": [counts.to_bytes()], "result": [result]})

    sliced = partials.withColumn("slice", F.spark_partition_id() % _SLICES)
    merged = sliced.groupBy("cluster", "slice").applyInPandas(merge, _PARTIAL)
    rows = merged.groupBy("cluster").applyInPandas(run, f"{_PARTIAL}, result binary").collect()
    return {row.cluster: Group(Counts.from_bytes(row.counts), pickle.loads(row.result)) for row in rows}


def _drain(counter: Counter) -> Batches:
    pooled = None
    for cluster, counts in counter.drain():
        pooled = pooled + counts if pooled else counts
        yield _partial(cluster, counts)
    if pooled:
        yield _partial(POOLED, pooled)


def _partial(cluster: int, counts: Counts) -> pa.RecordBatch:
    return pa.RecordBatch.from_pydict(
        {"cluster": pa.array([cluster], pa.int32()), "counts": [counts.to_bytes()]}
    )


def _total(group: pd.DataFrame) -> Counts:
    return reduce(add, map(Counts.from_bytes, group["counts"]))
