"""Every use of a PySpark helper that has no public documentation, so that an upgrade breaks one file at most.

`ml.py` also uses the underscored hooks that pyspark.ml gives to its subclasses.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from pyspark import SparkContext
from pyspark.sql import SparkSession
from pyspark.sql.pandas.types import from_arrow_schema, from_arrow_type, to_arrow_schema, to_arrow_type
from pyspark.sql.pandas.utils import require_minimum_pandas_version, require_minimum_pyarrow_version

# The conversions between the types of Arrow and of Spark are passed on as they are.
__all__ = ["from_arrow_schema", "from_arrow_type", "to_arrow_schema", "to_arrow_type"]


def has_context() -> bool:
    return SparkContext._active_spark_context is not None


def start_jvm() -> Any:
    """Starts the JVM, with no SparkContext in it, and returns it."""
    SparkContext._ensure_initialized()
    return SparkContext._jvm


def jvm_of(spark: SparkSession) -> Any:
    return spark._jvm


def hadoop_configuration(spark: SparkSession) -> Any:
    """Returns the Hadoop settings that the session's own readers and writers get, with those of `spark.conf.set`."""
    return spark._jsparkSession.sessionState().newHadoopConf()


def java_cause(error: Any) -> str:
    """Returns the first line of the Java exception behind a Python one, as `class: message`."""
    cause = getattr(error, "java_exception", None) or getattr(error, "_origin", None)
    if cause is None:
        return f"{type(error).__name__}: {error}".splitlines()[0]
    while cause.getClass().getName().startswith("java.util.concurrent") and cause.getCause():
        cause = cause.getCause()
    return cause.toString().splitlines()[0]


def library_faults() -> Iterator[str]:
    """Yields PySpark's error message if pandas or pyarrow is missing or too old, so that a job can fail early."""
    for require in (require_minimum_pandas_version, require_minimum_pyarrow_version):
        try:
            require()
        except ImportError as error:
            yield f"For this PySpark, {str(error).rpartition('] ')[2]}"
