"""The caller's SparkSession if there is one, untouched; otherwise one of our own."""

from __future__ import annotations

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from cate_spark.spark.workers import refusals_in_words


@contextmanager
def spark_session(verbose: bool = False) -> Iterator[SparkSession]:
    active = None
    with suppress(PySparkRuntimeError):
        active = SparkSession.active()
    spark = active or _start(verbose)
    try:
        with refusals_in_words():
            yield spark
    finally:
        if not active:
            spark.stop()


def _start(verbose: bool) -> SparkSession:
    os.environ.setdefault("PYSPARK_PYTHON", sys.executable)
    os.environ.setdefault("SPARK_LOCAL_IP", "127.0.0.1")
    builder = SparkSession.builder.appName("cate_spark").config("spark.ui.enabled", "false")
    builder = builder.config("spark.ui.showConsoleProgress", "false").config("spark.driver.memory", "4g")
    spark = builder.config("spark.sql.shuffle.partitions", "8").getOrCreate()
    spark.sparkContext.setLogLevel("WARN" if verbose else "OFF")
    return spark
