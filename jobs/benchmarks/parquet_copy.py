"""Copies a Parquet table, and does nothing else: `spark-submit parquet_copy.py SOURCE TARGET`."""

import sys

from pyspark.sql import SparkSession

if __name__ == "__main__":
    source, target = sys.argv[1:]
    spark = (
        SparkSession.builder.config("spark.ui.enabled", "false")
        .config("spark.driver.host", "127.0.0.1")
        .getOrCreate()
    )
    spark.read.parquet(source).write.parquet(target)
    spark.stop()
