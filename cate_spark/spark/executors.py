"""What the executors' Python has, found out with no need for any of it."""

from __future__ import annotations

import json
import platform
import re
from collections.abc import Callable
from importlib import import_module

from pyspark.sql import SparkSession
from pyspark.sql import functions as F

from cate_spark.errors import ConfigError
from cate_spark.spark.shipping import is_connect

_MODULES = (
    "cate_spark",
    "numpy",
    "pandas",
    "pyarrow",
    "sklearn",
    "fsspec",
    "webencodings",
    "xxhash",
    "sqlglot",
)
_MOST_TASKS, _CONNECT_TASKS = 200, 4


def driver_versions() -> dict[str, str]:
    return json.loads(_reporter()())


def executor_versions(spark: SparkSession) -> list[dict[str, str]]:
    """Each different answer of the executors that took a task."""
    tasks = _CONNECT_TASKS if is_connect(spark) else min(spark.sparkContext.defaultParallelism, _MOST_TASKS)
    report = F.udf(_reporter(), "string", useArrow=False).asNondeterministic()
    try:
        rows = spark.range(tasks, numPartitions=tasks).select(report()).collect()
    except Exception as error:
        raise ConfigError(
            f"The executors cannot run cate_spark: {first_cause(error)}\n"
            "Give them the driver's environment, and name its Python in PYSPARK_PYTHON: see docs/platforms.md."
        ) from None
    return [json.loads(answer) for answer in {row[0] for row in rows}]


def first_cause(error: Exception) -> str:
    """The line of a long trace that says what went wrong."""
    causes = re.findall(r"^(?:Caused by)?:? ?(?:[\w.]+\.)?\w+(?:Error|Exception): (.+)", str(error), re.M)
    return (causes[-1] if causes else str(error).strip().partition("\n")[0])[:300]


def _reporter() -> Callable[[], str]:
    # A nested function is pickled whole, and so runs where this package cannot be imported.
    def report() -> str:
        modules = {name: import_module(name) for name in _MODULES}
        versions = {name: getattr(module, "__version__", None) for name, module in modules.items()}
        return json.dumps({"python": platform.python_version()} | {k: v for k, v in versions.items() if v})

    return report
