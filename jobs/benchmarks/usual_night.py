"""A first night as it is usually written: MLlib for the clusters, LightGBM in a pandas UDF, SQL for the rest.

It checks ids and cells, gathers the histograms for drift and dead feeds, scores once, and writes the same
tables and ledger state. It knows nothing of earlier orders, rules or caps, all of which would only slow it.
"""

from __future__ import annotations

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import date
from functools import reduce
from operator import or_
from typing import Any

import numpy as np
import pandas as pd
from pyspark.accumulators import Accumulator, AddingAccumulatorParam
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from benchmarks.lightgbm_trees import lightgbm_text
from benchmarks.mllib_clusters import cluster_assigner
from cate_spark.arrays import Ints
from cate_spark.config.money import to_decimal
from cate_spark.model.model import Model


class UsualNight:
    def __init__(self, spark: SparkSession, model: Model, day: date) -> None:
        self._spark, self._model, self._day = spark, model, day
        self._trees, self._with_clusters = lightgbm_text(model), cluster_assigner(spark, model)

    def run(self, incoming: str, output: str) -> Ints:
        """Returns the histograms, laid out as `Model.history_bins`."""
        spark, model = self._spark, self._model
        adding: AddingAccumulatorParam[Any] = AddingAccumulatorParam(0)
        histograms = spark.sparkContext.accumulator(np.zeros_like(model.history_bins), adding)
        records = self._with_clusters(self._checked(spark.read.parquet(incoming)))
        held = [
            F.when(reduce(or_, (F.col(name).isNotNull() for name in product.columns)), product.name)
            for product in model.spec.products
        ]
        records.select(
            "id",
            "source_file",
            "cause",
            "cluster",
            self._probability(histograms).alias("probability"),
            F.concat_ws(",", *held).alias("products_used"),
            F.array_compact(self._wanted(held)).alias("wanted"),
        ).write.parquet(f"{output}/staged")

        staged = spark.read.parquet(f"{output}/staged")
        if staged.where(F.col("cause").isNotNull()).count() > 0.01 * staged.count():
            raise SystemExit("Too many rejects")
        tables = self._tables(staged)
        with ThreadPoolExecutor(len(tables)) as pool:
            list(pool.map(lambda name: tables[name].write.parquet(f"{output}/{name}"), tables))
        return histograms.value

    def _checked(self, records: DataFrame) -> DataFrame:
        repeated = records.groupBy("id").count().where("count > 1")
        cause = F.when(F.coalesce(F.trim("id"), F.lit("")) == "", "the id is empty")
        records = records.withColumn("source_file", F.col("_metadata.file_name"))
        if repeated.count():
            records = records.join(F.broadcast(repeated), "id", "left")
            cause = cause.when(F.col("count").isNotNull(), "the id is repeated")
        return records.withColumn("cause", cause)

    def _probability(self, histograms: Accumulator) -> Column:
        trees, columns = self._trees, self._model.encoder.columns

        def predict(batches: Iterator[pd.DataFrame]) -> Iterator[pd.Series]:
            import lightgbm

            booster = lightgbm.Booster(model_str=trees)
            for batch in batches:
                matrix = batch.to_numpy(float)
                matrix[np.isinf(matrix)] = np.nan
                bins = [
                    np.bincount(column.coarse_codes(values[values == values]), minlength=column.coarse_bins)
                    for column, values in zip(columns, matrix.T, strict=True)
                ]
                histograms.add(np.concatenate(bins))
                yield pd.Series(booster.predict(matrix, num_threads=1))

        udf = F.pandas_udf(predict, "double")  # type: ignore[call-overload]
        return udf(F.struct(*(column.name for column in columns)))

    def _wanted(self, held: list[Column]) -> Column:
        products, wanted = self._model.spec.products, F.lit(None)
        for cluster in range(len(self._model.clustering)):
            lines = [
                F.when(
                    held[index].isNull(),
                    F.struct(
                        F.lit(products[index].name).alias("product"),
                        F.lit(to_decimal(int(self._model.prices.price[index])))
                        .cast("decimal(18,6)")
                        .alias("cost"),
                    ),
                )
                for index in self._model.policy.plan_of(cluster).first_basket
            ]
            wanted = F.when(F.col("cluster") == cluster, F.array(*lines)).otherwise(wanted)
        return wanted

    def _tables(self, staged: DataFrame) -> dict[str, DataFrame]:
        day, accepted = F.lit(self._day), staged.where(F.col("cause").isNull())
        plans = accepted.select("id", "cluster", F.posexplode("wanted").alias("place", "line")).select(
            "id",
            "cluster",
            "line.product",
            (F.col("place") + 1).alias("rank"),
            "line.cost",
            F.lit("order").alias("action"),
            F.lit("policy").alias("basis"),
            F.md5(F.concat_ws("\x1f", "id", "line.product", F.lit("1"), day.cast("string"))).alias(
                "order_id"
            ),
            F.lit(1).alias("attempt"),
        )
        tables = {
            "plans": plans,
            "predictions": accepted.select(
                "id",
                "cluster",
                "probability",
                (F.col("probability") > self._model.spec.cutoff).cast("int").alias("prediction"),
                F.when(F.size("wanted") > 0, "provisional").otherwise("final").alias("status"),
                "products_used",
            ),
            "rejects": staged.where(F.col("cause").isNotNull()).select(
                "id", "source_file", F.lit("id").alias("column"), "cause"
            ),
            "ledger": plans.select(
                "id", "product", "order_id", F.lit("issued").alias("event"), F.col("cost").alias("amount")
            ),
        }
        stamps = {"run_id": day.cast("string"), "run_date": day, "model_version": F.lit("usual")}
        state = accepted.where(F.size("wanted") > 0).select("id", "wanted", day.alias("issued"))
        return {name: table.withColumns(stamps) for name, table in tables.items()} | {"state": state}
