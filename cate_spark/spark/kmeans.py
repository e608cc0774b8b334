"""Cluster centres from MLlib."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
from pyspark.ml.clustering import KMeans, KMeansModel
from pyspark.ml.functions import array_to_vector
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from cate_spark.arrays import Floats
from cate_spark.model.results import nest
from cate_spark.spark.batches import distribute

_POINTS_PER_CENTRE, _FEWEST_POINTS = 500, 10_000
_STARTS = 4
_MANY_CENTRES = 8  # from here on they only divide the space, and one start is as good as another


def fit_centres(spark: SparkSession, points: Floats, count: int, seed: int) -> Floats:
    """The best of several starts. There may be fewer centres than asked for."""
    points = points[: max(_FEWEST_POINTS, _POINTS_PER_CENTRE * count)]
    # KMeans changes with the partitioning even when seeded, so it gets one partition, in a fixed order.
    rows = pa.table({"point": nest(pa.array(points.ravel()), np.full(len(points), points.shape[1]))})
    frame = distribute(spark, rows).select(array_to_vector(F.col("point")).alias("features"))

    def fit(start: int) -> KMeansModel:
        return KMeans(k=count, seed=seed * _STARTS + start, maxIter=30, tol=1e-2).fit(frame)

    def scatter(centres: Floats) -> float:
        return ((centres**2).sum(axis=1) - 2 * points @ centres.T).min(axis=1).sum()

    starts = range(1 if count >= _MANY_CENTRES else _STARTS)
    with ThreadPoolExecutor(_STARTS) as pool:
        # Over Connect, only the thread that has the session can ask a model for its centres.
        return min((np.array(model.clusterCenters()) for model in pool.map(fit, starts)), key=scatter)
