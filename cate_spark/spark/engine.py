"""The `SparkEngine`: the training steps that run on Spark, which are KMeans and counting the training table's rows.

A group is one KMeans cluster of records, or all records pooled, and its counts are its contingency tables. One Arrow
pass turns the rows into partial counts, and a pandas UDF adds up each group's. No worker ever holds a group's rows.
"""

from __future__ import annotations

import pickle
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import reduce
from itertools import starmap
from operator import add

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.ml.clustering import KMeans, KMeansModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from cate_spark.arrays import Floats
from cate_spark.data.counts import Counts
from cate_spark.data.history import CountRows, Result
from cate_spark.model.columns import nest
from cate_spark.spark.batches import Batches, distribute, named_cells
from cate_spark.spark.tables import Table

GroupResults = dict[int, tuple[Counts, Result]]  # by group: its total counts, and `work(group, counts)`

_POINTS_PER_CENTRE, _FEWEST_POINTS = 500, 10_000
_STARTS = 4
_MANY_CENTRES = 8  # this many centres only divide the space, so one random start is as good as another
_SLICES = 16  # a group's partial counts are merged in this many parts first, so that few meet in one worker
_COUNTS_SCHEMA = "cluster int, counts binary"


@dataclass(frozen=True)
class SparkEngine:
    """The `Engine` that fits KMeans and counts contingency tables on Spark, for one training table."""

    table: Table  # the training table's readable rows
    add_draws: Callable[[Table], Table]  # adds `draw`, the hash by which rows are sampled and split

    def fit_centres(self, points: Floats, count: int, seed: int) -> Floats:
        """Returns the KMeans centres from the best of several starts. There may be fewer than `count`."""
        points = points[: max(_FEWEST_POINTS, _POINTS_PER_CENTRE * count)]
        # KMeans changes with the partitioning even when seeded, so it gets one partition, in a fixed order.
        rows = pa.table({"point": nest(pa.array(points.ravel()), np.full(len(points), points.shape[1]))})
        vectors = array_to_vector(F.col("point")).alias("features")
        frame = distribute(self.table.frame.sparkSession, rows).select(vectors)

        def fit(start: int) -> KMeansModel:
            return KMeans(k=count, seed=seed * _STARTS + start, maxIter=30, tol=1e-2).fit(frame)

        def inertia(centres: Floats) -> float:
            return ((centres**2).sum(axis=1) - 2 * points @ centres.T).min(axis=1).sum()

        starts = range(1 if count >= _MANY_CENTRES else _STARTS)
        with ThreadPoolExecutor(_STARTS) as pool:
            # Over Connect, only the thread that has the session can ask a model for its centres.
            return min((np.array(model.clusterCenters()) for model in pool.map(fit, starts)), key=inertia)

    def count_by_group(
        self, count: CountRows, columns: Collection[str], draws: bool, work: Callable[[int, Counts], Result]
    ) -> GroupResults[Result]:
        """Returns each group's total counts over the whole table, with the result of `work` on those counts."""
        return _run_per_group(self.partial_counts(count, columns, draws), work)

    def run_by_group(
        self, counts: Iterable[tuple[int, Counts]], work: Callable[[int, Counts], Result]
    ) -> GroupResults[Result]:
        """Returns what `count_by_group` does, but from partial counts that the driver has already made."""
        table = pa.Table.from_batches(starmap(_as_row, counts))
        return _run_per_group(distribute(self.table.frame.sparkSession, table), work)

    def partial_counts(self, count: CountRows, columns: Collection[str], draws: bool) -> DataFrame:
        """Returns a frame of (group, serialised counts), from running `count` on these columns of each task's rows."""
        table, names = self.add_draws(self.table) if draws else self.table, self.table.names
        unused = [f"c{index}" for index, name in enumerate(names) if name not in columns]

        def run(batches: Batches) -> Batches:
            rows = ((named_cells(b, names), b["draw"].to_numpy() if draws else np.empty(0)) for b in batches)
            return starmap(_as_row, count(rows))

        return table.with_frame(table.frame.drop(*unused)).map(run, _COUNTS_SCHEMA)


def _as_row(group: int, counts: Counts) -> pa.RecordBatch:
    return pa.record_batch({"cluster": pa.array([group], pa.int32()), "counts": [counts.to_bytes()]})


def _run_per_group(partials: DataFrame, work: Callable[[int, Counts], Result]) -> GroupResults[Result]:
    """Returns each group's summed partial counts, with the result of `work` on them, which a worker computes."""

    def merge(group: pd.DataFrame) -> pd.DataFrame:
        return pd.DataFrame({"cluster": group["cluster"][:1], "counts": [_total(group).to_bytes()]})

    def run(group: pd.DataFrame) -> pd.DataFrame:
        cluster, counts = int(group["cluster"].iloc[0]), _total(group)
        result = pickle.dumps(work(cluster, counts))
        return pd.DataFrame({"cluster": [cluster], "counts": [counts.to_bytes()], "result": [result]})

    sliced = partials.withColumn("slice", F.spark_partition_id() % _SLICES)
    merged = sliced.groupBy("cluster", "slice").applyInPandas(merge, _COUNTS_SCHEMA)
    rows = merged.groupBy("cluster").applyInPandas(run, f"{_COUNTS_SCHEMA}, result binary").collect()
    return {row.cluster: (Counts.from_bytes(row.counts), pickle.loads(row.result)) for row in rows}


def _total(group: pd.DataFrame) -> Counts:
    return reduce(add, map(Counts.from_bytes, group["counts"]))
