"""A model's own clusters, assigned by MLlib's KMeans transform."""

from __future__ import annotations

from collections.abc import Callable

from pyspark.ml.clustering import KMeans
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.linalg import Vectors
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.model.clustering import MOST_DEVIATIONS
from cate_spark.model.model import Model


def cluster_assigner(spark: SparkSession, model: Model) -> Callable[[DataFrame], DataFrame]:
    """Adds `cluster`. For observed columns that are numbers, and never empty."""
    design, centres = model.clustering.design, model.clustering.centres
    scaled = {}
    for index, *scaling in zip(
        design.numbers, design.low, design.high, design.mean, design.scale, strict=True
    ):
        low, high, mean, scale = map(float, scaling)
        reach = MOST_DEVIATIONS * scale
        values = F.col(model.encoder.columns[index].name).cast("double")
        clipped = F.least(F.greatest(values, F.lit(max(low, mean - reach))), F.lit(min(high, mean + reach)))
        scaled[f"scaled{index}"] = (clipped - mean) / scale
    assembler = VectorAssembler(inputCols=list(scaled), outputCol="features")

    # MLlib takes no given centres, but k points are their own k centres, in some order.
    points = spark.createDataFrame([(Vectors.dense(centre),) for centre in centres], ["features"])
    kmeans = KMeans(k=len(centres), initMode="random", maxIter=1).fit(points)
    numbers = [int(abs(centres - found).sum(axis=1).argmin()) for found in kmeans.clusterCenters()]

    def assign(frame: DataFrame) -> DataFrame:
        assigned = kmeans.transform(assembler.transform(frame.withColumns(scaled)))
        return assigned.select(
            *frame.columns, F.array(*map(F.lit, numbers))[F.col("prediction")].alias("cluster")
        )

    return assign
