"""Catalog tables, whose locations read `table:db.name`, and the pinning of each to one snapshot for a run."""

from __future__ import annotations

import re
from contextlib import suppress

from pyspark.errors import AnalysisException, IllegalArgumentException, ParseException, PySparkException
from pyspark.sql import DataFrame, SparkSession

from cate_spark.errors import DataError

CATALOG_PREFIX = "table:"
_NAME_AND_VERSION = re.compile(r"(.*?)(?:\s+VERSION\s+AS\s+OF\s+(\d+))?", re.I | re.S)


def name_and_snapshot(location: str) -> tuple[str, int | None]:
    """Returns the table's name, and the number after `VERSION AS OF`, which is None if the location has none."""
    found = _NAME_AND_VERSION.fullmatch(location.removeprefix(CATALOG_PREFIX).strip())
    assert found
    return found[1], int(found[2]) if found[2] else None


def pinned(spark: SparkSession, location: str) -> str:
    """Returns the location, adding `VERSION AS OF <current snapshot>` if it is an unpinned Delta or Iceberg table."""
    name, snapshot = name_and_snapshot(location)
    if not location.startswith(CATALOG_PREFIX) or snapshot is not None:
        return location
    read_table(spark, location)  # raises if it cannot be opened
    # A view has no snapshots, and a name that gives a branch or a version takes no second one.
    with suppress(PySparkException, DataError):
        if (snapshot := _current_snapshot_id(spark, name)) is not None:
            read_table(spark, at_snapshot := f"{location.rstrip()} VERSION AS OF {snapshot}")
            return at_snapshot
    return location


def read_table(spark: SparkSession, location: str) -> DataFrame:
    """Returns the catalog table at this location. Raises a DataError if it cannot be opened."""
    name, snapshot = name_and_snapshot(location)
    try:
        frame = spark.table(name)
        # Spark Connect looks the name up only here. That proves it is a table's name, and safe to put in SQL.
        _ = frame.columns
        return frame if snapshot is None else spark.sql(f"SELECT * FROM {name} VERSION AS OF {snapshot}")
    except (AnalysisException, ParseException, IllegalArgumentException) as error:
        raise DataError(f"Cannot open {location}: {error_summary(error)}") from None


def error_summary(error: Exception) -> str:
    """Returns the first line of the error's message."""
    return str(error).strip().splitlines()[0]


def _current_snapshot_id(spark: SparkSession, name: str) -> int | None:
    facts = {row[0]: row[1] for row in spark.sql(f"DESCRIBE TABLE EXTENDED {name}").collect()}
    match facts.get("Provider", "").lower():
        case "delta":
            return spark.sql(f"DESCRIBE HISTORY {name} LIMIT 1").collect()[0]["version"]
        case "iceberg":
            properties = {row[0]: row[1] for row in spark.sql(f"SHOW TBLPROPERTIES {name}").collect()}
            current = properties.get("current-snapshot-id", "none")
            return int(current) if current.isdigit() else None
    return None
