"""The runs under an output folder, with each of their tables stacked as one DataFrame."""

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
    location: str
    published: Sequence[PublishedRun]  # the oldest first
    specs: Mapping[str, Spec]  # by model version, the most recently used last

    @classmethod
    def read(cls, location: str, spec_of: Callable[[Mapping[str, Any]], Spec]) -> Runs:
        """Dry runs are left out. `spec_of` reads the config that a manifest holds."""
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
        return [*self.specs.values()][-1]

    @cached_property
    def id_names(self) -> list[str]:
        """A later model may call the id by another name."""
        return list(dict.fromkeys(spec.id_column for spec in reversed([*self.specs.values()])))

    def having(self, table: str) -> list[PublishedRun]:
        return [run for run in self.published if table in run.manifest["rows"]]

    def open(self, spark: SparkSession, table: str) -> Source:
        """That table of every run that wrote it."""
        for run in self.having(table):
            if fault := table_fault(run.folder, run.manifest, [table]):
                raise _damaged(run, fault)
        return open_folders(spark, self.location, [str(run.folder / table) for run in self.having(table)])

    def stack(self, source: Source, labels: Mapping[str, str]) -> DataFrame:
        """`id`, its `key`, the run's `sequence`, and each named column under its label: null if no run has it."""
        names = list(dict.fromkeys([*self.id_names, *RUN_COLUMNS, *labels.values()]))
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
                (table.column(name) if name in table.names else F.lit(None).cast("string")).alias(label)
                for label, name in labels.items()
            ),
        )
        order = pa.table(
            {"run": [run.run_id for run in self.published], "sequence": range(len(self.published))}
        )
        return frame.join(F.broadcast(distribute(frame.sparkSession, order)), "run").drop("run")


def first_of_each_id(frame: DataFrame, *before_sequence: Column) -> DataFrame:
    place = F.row_number().over(Window.partitionBy("key").orderBy(*before_sequence, "sequence"))
    return frame.withColumn("place", place).where("place = 1").drop("place")


def _damaged(run: PublishedRun, fault: str) -> DataError:
    return DataError(
        f"The run {run.folder} is damaged: {fault}. Restore it from a backup, "
        "or copy the other runs to a new folder and give that as --runs."
    )
