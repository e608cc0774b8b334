"""The SparkSession of a job: the caller's if there is one, with its settings untouched, or else a new one."""

from __future__ import annotations

import os
import re
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cache, partial
from pathlib import Path

import pyspark
from pyspark.errors import PySparkRuntimeError
from pyspark.sql import SparkSession

from cate_spark.errors import CateError
from cate_spark.spark.batches import unwrap_worker_errors
from cate_spark.spark.compatibility import require_compatible, require_java
from cate_spark.spark.hadoop import hadoop_filesystem
from cate_spark.spark.internals import has_context, start_jvm
from cate_spark.spark.shipping import ship_package
from cate_spark.storage.filesystems import using_spark_filesystems

_DRIVER_MEMORY = "4g"
_QUIET_LOG = Path(__file__).with_name("log4j2.properties")
# Harmless warnings that the JVM prints directly, where no log setting can silence them.
_NOISE = re.compile(rb"incubator|netlib|sun\.misc\.Unsafe|default log level|sc\.setLogLevel")


class NoJavaError(CateError):
    """The JVM did not start."""


@contextmanager
def spark_session(verbose: bool = False) -> Iterator[SparkSession]:
    """Yields a session, with this package shipped to its workers. A session that it started is stopped on exit."""
    active = active_session()
    spark = active or _start(verbose)
    try:
        require_compatible(spark)
        ship_package(spark)
        # Inside this block, storage URLs can be opened through the session's Hadoop filesystems.
        with unwrap_worker_errors(), using_spark_filesystems(cache(partial(hadoop_filesystem, spark))):
            yield spark
    finally:
        if not active:
            spark.stop()


def active_session() -> SparkSession | None:
    with suppress(PySparkRuntimeError):
        return SparkSession.active()
    if "SPARK_REMOTE" not in os.environ and has_context():
        return SparkSession.builder.getOrCreate()
    return None


def _start(verbose: bool) -> SparkSession:
    if "SPARK_REMOTE" in os.environ:
        spark = SparkSession.builder.getOrCreate()
    else:
        _launch_jvm(verbose)
        spark = SparkSession.builder.config(conf=_with_defaults(pyspark.SparkConf())).getOrCreate()
    # Spark 3.5 cannot limit an Arrow batch by bytes, so it keeps its default limit of 10,000 rows.
    if not spark.version.startswith("3."):
        for key, value in {"maxRecordsPerBatch": 65_536, "maxBytesPerBatch": 16 << 20}.items():
            if spark.conf.get(f"spark.sql.execution.arrow.{key}", None) is None:
                spark.conf.set(f"spark.sql.execution.arrow.{key}", value)
    return spark


def _launch_jvm(verbose: bool) -> None:
    """Starts the JVM ahead of the session, so that a SparkConf shows what spark-submit and spark-defaults.conf set."""
    os.environ.setdefault("SPARK_DRIVER_MEMORY", _DRIVER_MEMORY)  # spark.driver.memory overrides it
    try:
        with nullcontext() if verbose or "PYSPARK_GATEWAY_PORT" in os.environ else _quiet_jvm():
            jvm = start_jvm()
    except PySparkRuntimeError:
        raise NoJavaError(
            "Spark did not start. It needs Java 17 or newer, on the PATH or at JAVA_HOME: "
            "`apt install default-jre-headless`, `brew install openjdk@17`, or https://adoptium.net."
        ) from None
    require_java(jvm)


def _with_defaults(conf: pyspark.SparkConf) -> pyspark.SparkConf:
    # Workers are told which Python to run through this variable alone.
    os.environ.setdefault("PYSPARK_PYTHON", conf.get("spark.pyspark.python", sys.executable))
    if conf.get("spark.app.name") in ("pyspark-shell", "cate.py"):
        conf.setAppName("cate_spark")
    # Without spark-submit, Spark assumes an interactive shell, and its progress bar overwrites ours.
    if "PYSPARK_GATEWAY_PORT" not in os.environ:
        conf.set("spark.ui.showConsoleProgress", "false")
    conf.setIfMissing("spark.sql.codegen.cache.maxEntries", "1000")
    conf.setIfMissing("spark.python.sql.dataFrameDebugging.enabled", "false")
    # Without these, Spark 3.5's S3 connector asks S3 for the rest of a file each time that it reads a column.
    conf.setIfMissing("spark.hadoop.fs.s3a.experimental.input.fadvise", "random")
    conf.setIfMissing("spark.hadoop.fs.s3a.readahead.range", "256K")
    for kind in ("datetime", "int96"):  # or Spark 3.5 refuses a date such as 0001-01-01
        conf.setIfMissing(f"spark.sql.parquet.{kind}RebaseModeInWrite", "CORRECTED")
    if re.fullmatch(r"local(\[.*\])?", conf.get("spark.master", "local")):
        conf.setIfMissing("spark.ui.enabled", "false")
        conf.setIfMissing("spark.sql.shuffle.partitions", str(max(8, 2 * (os.cpu_count() or 1))))
        if "SPARK_LOCAL_IP" not in os.environ:
            conf.setIfMissing("spark.driver.host", "127.0.0.1")
    return conf


@contextmanager
def _quiet_jvm() -> Iterator[None]:
    """Makes a JVM that is started in this context log only problems, and filters what it writes to standard error."""
    has_log_settings, stderr = "LOG4J_CONFIGURATION_FILE" in os.environ, os.dup(2)
    reading, writing = os.pipe()
    threading.Thread(target=_relay_without_noise, args=(reading, os.dup(2)), daemon=True).start()
    os.environ.setdefault("LOG4J_CONFIGURATION_FILE", _QUIET_LOG.as_uri())
    os.dup2(writing, 2)
    try:
        yield
    finally:
        os.dup2(stderr, 2)
        os.close(stderr)
        os.close(writing)
        if not has_log_settings:
            del os.environ["LOG4J_CONFIGURATION_FILE"]


def _relay_without_noise(source: int, target: int) -> None:
    with open(source, "rb") as lines, open(target, "wb", buffering=0) as stderr:
        stderr.writelines(line for line in lines if not _NOISE.search(line))
