"""Copies a Parquet table, and does nothing else: `spark-submit parquet_copy.py SOURCE TARGET`."""

import sys

from pyspark.sql import SparkSession

if __name__ == "__main__":
    source, target = sys.argv[1:]
    spark = SparkSession.builder.getOrCreate()
    spark.read.parquet(source).write.parquet(target)
    spark.stop()
