"""What each vendor should invoice, by the month in which an order was first issued."""

from __future__ import annotations

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from cate_spark.monitoring.results import Invoice
from cate_spark.monitoring.runs import Runs


def invoices(spark: SparkSession, runs: Runs) -> tuple[Invoice, ...]:
    """An order counts once, however many attempts it took."""
    columns = "order_id", "product", "event", "amount", "run_date"
    events = runs.stack(runs.open(spark, "ledger"), {name: name for name in columns})
    # Of one run's events, an order's issue is the last.
    place = 2 * F.col("sequence") + (F.col("event") == "issued").cast("int")
    orders = events.groupBy("order_id").agg(
        F.substring(F.min("run_date").cast("string"), 1, 7).alias("month"),
        F.min_by("product", place).alias("product"),
        F.max_by("event", place).alias("event"),
        F.sum("amount").alias("amount"),
    )
    outcomes = ["hit"], ["no_hit"], ["error", "expired"], ["issued"]
    counts = (F.count_if(F.col("event").isin(each)) for each in outcomes)
    rows = orders.groupBy("month", "product").agg(F.count("order_id"), *counts, F.sum("amount")).collect()
    return tuple(Invoice(*row) for row in sorted(rows))
