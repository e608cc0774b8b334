"""Every use of a PySpark helper that has no public documentation, so that an upgrade breaks one file at most.

`ml.py` also uses the underscored hooks that pyspark.ml gives to its subclasses.
"""

from __future__ import annotations

from pyspark import SparkContext
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type, to_arrow_schema, to_arrow_type

__all__ = [
    "from_arrow_schema",
    "from_arrow_type",
    "has_context",
    "start_jvm",
    "to_arrow_schema",
    "to_arrow_type",
]


def has_context() -> bool:
    return SparkContext._active_spark_context is not None


def start_jvm() -> None:
    """Starts the JVM, but no SparkContext in it."""
    SparkContext._ensure_initialized()
