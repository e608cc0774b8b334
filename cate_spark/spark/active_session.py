"""The file systems of the caller's SparkSession, for code that must also run where there is no PySpark."""

from __future__ import annotations

import sys
from contextlib import AbstractContextManager
from functools import cache

import fsspec

from cate_spark.storage.filesystems import using_spark_filesystems


def through_active_session() -> AbstractContextManager[None]:
    """Returns a context in which URLs are opened through the active Spark session, if any. It starts none."""
    return using_spark_filesystems(cache(_active_session_filesystem))


def _active_session_filesystem(scheme: str, authority: str) -> fsspec.AbstractFileSystem | None:
    if "pyspark" not in sys.modules:
        return None
    from cate_spark.spark.hadoop import hadoop_filesystem
    from cate_spark.spark.session import active_session

    spark = active_session()
    return hadoop_filesystem(spark, scheme, authority) if spark else None
