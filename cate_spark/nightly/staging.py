"""The staged table: what scoring gave, kept as Arrow until the gates are passed and the cap is filled.

Where the workers can open the output folder, they keep it in files there and write the Parquet themselves, so no row
passes through the JVM. Where only Spark can, it is kept on the executors' disks, and Spark writes the Parquet.
"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from typing import Protocol

from pyspark.sql import DataFrame

from cate_spark.io.files import Folder
from cate_spark.nightly.staged_files import StagedFiles
from cate_spark.nightly.staged_frame import StagedFrame
from cate_spark.nightly.stats import RunStats
from cate_spark.nightly.writing import Destination, Writing
from cate_spark.orders.ledger import TableFiles
from cate_spark.spark.batches import Batches
from cate_spark.spark.tables import Table


class Staged(Protocol):
    def map(self, work: Callable[[Batches], Batches], schema: str) -> DataFrame: ...

    def write(self, writing: Writing, destination: Destination, total: RunStats) -> list[TableFiles]:
        """The tables that have rows. Adds the tasks' statistics to `total`."""


def stage(
    records: Table, work: Callable[[Batches, RunStats], Batches], folder: Folder, cleanup: ExitStack
) -> tuple[Staged, RunStats]:
    """Stages what `work` makes of each partition, and sums its statistics."""
    if folder.through_spark:
        return StagedFrame.of(records, work, cleanup)
    return StagedFiles.of(records, work, folder)
