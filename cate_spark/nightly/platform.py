"""`Platform`, through which the nightly job opens its input tables and gets a runner, with or without Spark.

A night (one run of that job) splits its records into buckets by the hash of their ids. A runner runs a task on each.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from pyspark.errors import PySparkException
from pyspark.sql import SparkSession

from cate_spark.config.operations import TextFormat
from cate_spark.errors import ConfigError
from cate_spark.ledger.runner import LocalRunner, Runner
from cate_spark.readers.file_table import FileTable, InputTable
from cate_spark.spark.catalog import CATALOG_PREFIX, pinned
from cate_spark.spark.runner import CatalogTable, SparkRunner
from cate_spark.spark.shipping import is_connect
from cate_spark.spark.tables import fingerprint
from cate_spark.storage.folder import Folder
from cate_spark.storage.locations import fingerprint_files

MIN_BUCKETS_KEY = "spark.cate_spark.minBuckets"


@dataclass(frozen=True)
class Platform:
    """The Spark session that a night runs on, and the settings that decide how many buckets it has.

    Without a session, every table must be files, and all buckets are worked on in this process.
    """

    spark: SparkSession | None = None
    min_buckets: int = 1
    cores: int = 1  # of the whole cluster

    @classmethod
    def of(cls, spark: SparkSession) -> Platform:
        """Returns the platform of this session. Spark Connect does not tell its number of cores."""
        setting = "1"
        with suppress(PySparkException):  # serverless Spark refuses even to look up an unknown key
            setting = spark.conf.get(MIN_BUCKETS_KEY, None) or setting
        if not (setting.isdecimal() and int(setting)):
            raise ConfigError(f"{MIN_BUCKETS_KEY} is {setting!r}. Set it to a whole number from 1.")
        return cls(spark, int(setting), 1 if is_connect(spark) else spark.sparkContext.defaultParallelism)

    def pinned(self, location: str) -> str:
        """Returns the location, adding `VERSION AS OF <current snapshot>` for an unpinned Delta or Iceberg table."""
        return pinned(self.spark, location) if self.spark else location

    def fingerprint(self, location: str) -> dict[str, Any]:
        """Returns the table's `location`, `files`, `bytes` and `digest`. The digest lets a rerun be recognised."""
        return fingerprint(self.spark, location) if self.spark else fingerprint_files(location)

    def open_table(self, location: str, expected: Sequence[str], text: TextFormat) -> InputTable:
        """Returns the catalog table or the files at this location. The `expected` names identify a file's header."""
        if self.spark and location.startswith(CATALOG_PREFIX):
            return CatalogTable(self.spark, location, text)
        return FileTable(location, expected, text)

    def runner(self, output: Folder, needs_spark: bool) -> Runner:
        """Returns a runner that writes to `output`: on Spark if that is needed, and else in this process."""
        if not (self.spark and needs_spark):
            return LocalRunner()
        if not (output.is_local or output.through_spark or is_connect(self.spark)):
            raise ConfigError(
                f"Spark writes a night's tables, and has no connector for {output}. Add the store's connector to "
                "Spark: see docs/guides/deploy.md."
            )
        return SparkRunner(self.spark)
