"""Copies a finished nightly run's output tables, exactly once, to the Spark catalog tables named under `publish`.

A table's rows cannot show whether that was done, since a dispatcher may delete those that it has sent. So the run's
folder keeps a mark for each copy.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.errors import ConfigError, DataError
from cate_spark.ledger.commits import digest_of
from cate_spark.ledger.runs import Manifest, read_manifest
from cate_spark.spark.catalog import error_summary
from cate_spark.spark.files import quoted, read_parquet
from cate_spark.storage.folder import Folder
from cate_spark.storage.leases import do_once

Targets = Mapping[str, str]  # the catalog table to copy to, by the name of the run's table

_MARKS_FOLDER = "_published"

log = logging.getLogger(__name__)


def check_targets(spark: SparkSession, targets: Targets) -> None:
    """Raises ConfigError for a target table that cannot be used. Call it before the run commits to buying any data."""
    tables_by_name: dict[str, str] = {}
    for table, name in targets.items():
        if (other := tables_by_name.setdefault(_table_key(name), table)) != table:
            raise ConfigError(
                f"publish.{table}: {name} is publish.{other} too. Give each a table of its own."
            )
        with _as_config_error(table, name):
            if not spark.catalog.tableExists(name):
                _try_to_create(spark, name)
            elif spark.catalog.getTable(name).tableType in ("VIEW", "TEMPORARY"):
                raise ConfigError(f"publish.{table}: {name} is a view. Name a new table, which is then made.")
            elif not {"run_id", "run_date"} <= {column.lower() for column in spark.table(name).columns}:
                raise ConfigError(
                    f"publish.{table}: {name} lacks the column run_id or run_date, so it holds something else. "
                    "Name a new table, which is then made."
                )


def copy_to_catalog(spark: SparkSession, folder: Folder, manifest: Manifest, targets: Targets) -> None:
    """Appends the run's rows to each target table, unless that has been done before."""
    for table, name in targets.items():
        # Runs before format 3 left no marks. Their rows may have been sent and deleted, so they are not added again.
        is_unmarked = "buckets" not in manifest and manifest["config"].get("publish", {}).get(table) == name
        if table in manifest["rows"] and not is_unmarked:
            task = f"{table}-{digest_of(_table_key(name))[:12]}"
            with _as_config_error(table, name, " The run is committed: mend this, and run it again."):
                do_once(folder / _MARKS_FOLDER, task, partial(_copy, spark, folder / table, manifest, name))


def finish_copy(spark: SparkSession, folder: Folder, targets: Targets) -> None:
    """Completes an earlier run's copy in case it was interrupted, but only to `targets` that the run also named."""
    if manifest := read_manifest(folder):
        meant = manifest["config"].get("publish", {})
        copy_to_catalog(spark, folder, manifest, dict(targets.items() & meant.items()))


def _copy(spark: SparkSession, source: Folder, manifest: Manifest, name: str) -> None:
    """Appends those of the run's rows that the table `name` lacks, creating it or adding columns as needed."""
    rows, run_id = read_parquet(spark, [source.url]), manifest["run_id"]
    if not spark.catalog.tableExists(name):
        _create_empty_table(rows, name)
    spark.catalog.refreshTable(name)
    of_run = (F.col("run_id") == run_id) & (F.col("run_date") == manifest["run_date"])
    if (copied := spark.table(name).where(of_run).count()) and copied > (count := rows.count()):
        raise DataError(
            f"{name} has {copied:,} rows of the run {run_id!r}, which wrote {count:,}. Delete them, and run it again. "
            "Give each --output tables of its own."
        )
    log.info("Publishing to %s", name)
    known = {column.lower() for column in spark.table(name).columns}
    added = (field for field in rows.schema if field.name.lower() not in known)
    if new := [f"{quoted(field.name)} {field.dataType.simpleString()}" for field in added]:
        spark.sql(f"ALTER TABLE {name} ADD COLUMNS ({', '.join(new)})")
    target, own = spark.table(name), {column.lower() for column in rows.columns}
    rows = rows.select(*(F.col(quoted(c)) if c.lower() in own else F.lit(None) for c in target.columns))
    if copied:  # an earlier try died, and a table without transactions may hold only some of its rows
        rows = rows.exceptAll(target.where(of_run))
    rows.write.insertInto(name)


def _table_key(name: str) -> str:
    return name.strip().replace("`", "").lower()


def _try_to_create(spark: SparkSession, name: str) -> None:
    """Tests a name by creating and dropping an empty table, as a catalog checks its naming rules only on creation."""
    _create_empty_table(spark.sql("SELECT '' AS run_id, current_date() AS run_date"), name)
    spark.sql(f"DROP TABLE {name}")


def _create_empty_table(rows: DataFrame, name: str) -> None:
    rows.limit(0).write.partitionBy("run_date").saveAsTable(name)


@contextmanager
def _as_config_error(table: str, name: str, advice: str = "") -> Iterator[None]:
    try:
        yield
    except PySparkException as error:
        raise ConfigError(
            f"publish.{table}: cannot write to {name}: {error_summary(error)}{advice}"
        ) from None
