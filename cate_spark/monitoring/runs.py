"""The runs that `score` has published under an output folder, and their tables stacked into DataFrames."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from cate_spark.config.spec import GENERATED_ID, RUN_COLUMNS, Spec
from cate_spark.errors import DataError
from cate_spark.ledger.runs import MANIFEST, PublishedRun, in_sequence, read_runs, table_fault
from cate_spark.spark.batches import distribute
from cate_spark.spark.tables import Source, id_key, open_folders
from cate_spark.storage.folder import Folder


@dataclass(frozen=True)
class Runs:
    """The published runs of one output folder, and the spec of each model version that they used."""

    location: str
    published: Sequence[PublishedRun]  # the oldest first
    specs: Mapping[str, Spec]  # by model version, the most recently used last

    @classmethod
    def read(cls, location: str, spec_of: Callable[[Mapping[str, Any]], Spec]) -> Runs:
        """Returns the folder's runs, without dry runs. `spec_of` reads the config that a run's manifest holds."""
        folder = Folder(location)
        runs = in_sequence(read_runs(folder, (n for n in folder.names() if n[0] not in "_.")).values())
        if not runs:
            hint = "It is one run: give the folder above it." if folder.has(MANIFEST) else ""
            raise DataError(
                f"There are no runs in {location}. {hint or 'Give the --output folder of `score`.'}"
            )
        for run in runs:
            if not run.manifest:
                raise _damaged(run, f"{MANIFEST} is gone or damaged")
        configs = {run.manifest["model_version"]: run.manifest["config"] for run in reversed(runs)}
        return cls(location, runs, {version: spec_of(configs[version]) for version in reversed(configs)})

    @property
    def latest_spec(self) -> Spec:
        """The spec of the version that the latest run used."""
        return [*self.specs.values()][-1]

    @cached_property
    def id_names(self) -> list[str]:
        """The names that the id column has had, the latest first, since a later model may rename it."""
        return list(dict.fromkeys(spec.id_column for spec in reversed([*self.specs.values()])))

    def having(self, table: str) -> list[PublishedRun]:
        """Returns the runs that wrote this table."""
        return [run for run in self.published if table in run.manifest["rows"]]

    def open(self, spark: SparkSession, table: str) -> Source:
        """Returns this table of all runs as one source. Raises DataError if a run's files are damaged."""
        for run in self.having(table):
            if fault := table_fault(run.folder, run.manifest, [table]):
                raise _damaged(run, fault)
        return open_folders(spark, self.location, [str(run.folder / table) for run in self.having(table)])

    def stack(self, source: Source, aliases: Mapping[str, str]) -> DataFrame:
        """Returns the rows of all runs, with each named column under its alias. It is null if no run has it.

        Each row also has its `id`, a `key` by which ids are compared, and its run's `sequence`, counted from 0.
        """
        names = list(dict.fromkeys([*self.id_names, *RUN_COLUMNS, *aliases.values()]))
        table = source.read(names, verbatim=self.id_names)
        id_names, run_id = [name for name in self.id_names if name in table.names], table.column("run_id")
        keys = [id_key(table, name) for name in id_names]
        if GENERATED_ID in id_names and not all(spec.id for spec in self.specs.values()):
            place = id_names.index(GENERATED_ID)  # row numbers start again in each run
            keys[place] = F.concat(run_id, F.lit("\x1f"), keys[place])
        frame = table.frame.select(
            (table.column(id_names[0]) if len(keys) == 1 else F.coalesce(*keys)).alias("id"),
            F.coalesce(*keys).alias("key"),
            run_id.alias("run"),
            *(
                (table.column(name) if name in table.names else F.lit(None).cast("string")).alias(alias)
                for alias, name in aliases.items()
            ),
        )
        run_ids = [run.run_id for run in self.published]
        order = pa.table({"run": run_ids, "sequence": range(len(run_ids))})
        return frame.join(F.broadcast(distribute(frame.sparkSession, order)), "run").drop("run")


def first_of_each_id(frame: DataFrame, *before_sequence: Column) -> DataFrame:
    """Returns each id's first row, in the order of `before_sequence` and then of the runs."""
    place = F.row_number().over(Window.partitionBy("key").orderBy(*before_sequence, "sequence"))
    return frame.withColumn("place", place).where("place = 1").drop("place")


def _damaged(run: PublishedRun, fault: str) -> DataError:
    return DataError(
        f"The run {run.folder} is damaged: {fault}. Restore it from a backup, "
        "or copy the other runs to a new folder and give that as --runs."
    )
