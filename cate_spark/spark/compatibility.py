"""Version checks of Java, Python, Spark and libraries, on driver and executors, so that a job does not fail midway."""

from __future__ import annotations

import json
import platform
import re
import sys
from collections.abc import Callable, Iterator
from importlib import import_module
from importlib.util import find_spec
from typing import Any

import pyspark
from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from cate_spark.errors import ConfigError
from cate_spark.requirements import version_faults
from cate_spark.spark.internals import jvm_of, library_faults
from cate_spark.spark.shipping import is_connect

_LIBRARIES = ("numpy", "pandas", "pyarrow", "sklearn", "fsspec", "webencodings", "xxhash", "sqlglot")
_MOST_TASKS, _CONNECT_TASKS = 200, 4
_NEWEST_JAVA = {"3.5": 17, "4.0": 21, "4.1": 21}  # by Spark version; later Javas break Arrow or Hadoop


def require_compatible(spark: SparkSession) -> None:
    """Raises a ConfigError if the driver's Java, PySpark or libraries do not suit each other or this package."""
    if not is_connect(spark):
        require_java(jvm_of(spark))
    server = pyspark.__version__ if is_connect(spark) else spark.version
    has_distutils = sys.version_info < (3, 12) or bool(find_spec("distutils"))
    faults = [*python_faults(pyspark.__version__, server, has_distutils), *version_faults()]
    faults = faults or [f"{fault} Upgrade it with pip, for the executors too." for fault in library_faults()]
    if faults:
        raise ConfigError("\n".join(faults))


def require_java(jvm: Any) -> None:
    if fault := java_fault(pyspark.__version__, jvm.System.getProperty("java.specification.version")):
        raise ConfigError(fault)


def java_fault(spark: str, java: str) -> str | None:
    """Returns a message if this version of Spark does not run on this version of Java, and otherwise None."""
    newest = _NEWEST_JAVA.get(_major_dot_minor(spark))
    if newest is None or int(java.partition(".")[0]) <= newest:
        return None
    return (
        f"Spark {spark} does not run on Java {java}. Install Java {newest} (`brew install openjdk@{newest}`, "
        f"`apt install openjdk-{newest}-jre-headless` or https://adoptium.net) and set JAVA_HOME, or upgrade Spark."
    )


def python_faults(client: str, server: str, has_distutils: bool) -> Iterator[str]:
    """Yields a message for each reason why PySpark, of version `client`, cannot work with the JVM's Spark, `server`."""
    if _major_dot_minor(client) != (wanted := _major_dot_minor(server)):
        yield (
            f"PySpark is {client}, but the Spark that it started is {server}. Run `pip install 'pyspark=={wanted}.*'`, "
            "or unset SPARK_HOME."
        )
    if client.startswith("3.") and not has_distutils:
        yield f"PySpark {client} imports distutils, which this Python lacks. Run `pip install setuptools`."


def _major_dot_minor(version: str) -> str:
    return ".".join(version.split(".")[:2])


def driver_versions() -> dict[str, str]:
    """Returns the versions of Python, of this package and of its libraries in this process, by name."""
    return json.loads(_make_versions_json_function()())


def executor_versions(spark: SparkSession) -> list[dict[str, str]]:
    """Returns each distinct {name: version} dict among the executors. Raises a ConfigError if one lacks a library."""
    tasks = _CONNECT_TASKS if is_connect(spark) else min(spark.sparkContext.defaultParallelism, _MOST_TASKS)
    report = F.udf(_make_versions_json_function(), "string", useArrow=False).asNondeterministic()
    try:
        rows = spark.range(tasks, numPartitions=tasks).select(report()).collect()
    except Exception as error:
        raise ConfigError(
            f"The executors cannot run cate_spark: {first_cause(error)}\n"
            "Give them the driver's environment, and name its Python in PYSPARK_PYTHON: see docs/guides/deploy.md."
        ) from None
    return [json.loads(answer) for answer in {row[0] for row in rows}]


def first_cause(error: Exception) -> str:
    """Returns the line of a long trace that says what went wrong."""
    causes = re.findall(r"^(?:Caused by)?:? ?(?:[\w.]+\.)?\w+(?:Error|Exception): (.+)", str(error), re.M)
    return (causes[-1] if causes else str(error).strip().partition("\n")[0])[:300]


def _make_versions_json_function() -> Callable[[], str]:
    # A nested function is pickled by value, so an executor can run it even if it cannot import this package.
    def report() -> str:
        modules = {name: import_module(name) for name in ("cate_spark", *_LIBRARIES)}
        versions = {name: getattr(module, "__version__", None) for name, module in modules.items()}
        return json.dumps({"python": platform.python_version()} | {k: v for k, v in versions.items() if v})

    return report
