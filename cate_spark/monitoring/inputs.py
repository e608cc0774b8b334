"""The inputs of `collect` and `monitor`: the nightly runs of `score`, and outcomes such as which loans defaulted.

A spec is a model version's settings. An alias is a fixed internal name for a user's column, used to avoid name clashes.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from cate_spark.config.names import match_names, require_names
from cate_spark.config.spec import GENERATED_ID, RUN_COLUMNS, Spec
from cate_spark.errors import ConfigError, DataError
from cate_spark.ledger.orders import CORRECTED
from cate_spark.ledger.runs import PublishedRun, complete_runs, table_fault
from cate_spark.readers.layout import FOOTNOTE, TOTALS
from cate_spark.readers.parts import text_roles
from cate_spark.spark.batches import distribute
from cate_spark.spark.tables import Source, id_key, open_folders

_PREFIX = "outcome_"  # keeps the outcomes' columns apart from the records' own, in a join


@dataclass(frozen=True)
class Runs:
    """The completed runs in one output folder, and the spec of each model version that they used."""

    location: str
    published: Sequence[PublishedRun]  # the oldest first
    specs: Mapping[str, Spec]  # by model version, the most recently used last

    @classmethod
    def read(cls, location: str, spec_of: Callable[[Mapping[str, Any]], Spec]) -> Runs:
        """Returns the folder's runs, except dry runs, or raises DataError. `spec_of` parses a run's stored config."""
        runs = complete_runs(location)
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
                raise run.damage_error(fault)
        return open_folders(spark, self.location, [str(run.folder / table) for run in self.having(table)])

    def stack(self, source: Source, aliases: Mapping[str, str]) -> DataFrame:
        """Returns all runs' rows, with the columns in `aliases` ({alias: column name}). One that no run has is null.

        Each row also has its `id`, a normalised `key` for comparing ids, and `sequence`: its run's number, from 0.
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

    def since_corrections(self, spark: SparkSession, rows: DataFrame) -> DataFrame:
        """Returns the rows from `stack` without those that were written before their record's latest correction."""
        if not any("corrections" in run.manifest for run in self.published):
            return rows
        events = self.stack(self.open(spark, "ledger"), {"event": "event"}).where(F.col("event") == CORRECTED)
        latest = events.groupBy("key").agg(F.max("sequence").alias("corrected"))
        return (
            rows.join(latest, "key", "left")
            .where("corrected IS NULL OR sequence >= corrected")
            .drop("corrected")
        )


def first_of_each_id(frame: DataFrame, *before_sequence: Column) -> DataFrame:
    """Returns each id's first row, ordering by the `before_sequence` columns and then by run, the oldest first."""
    place = F.row_number().over(Window.partitionBy("key").orderBy(*before_sequence, "sequence"))
    return frame.withColumn("place", place).where("place = 1").drop("place")


@dataclass(frozen=True)
class Outcomes:
    """A table of outcomes, reduced to one row for each id."""

    location: str
    frame: DataFrame  # the id's `key`, and the column `outcome_<alias>` for each of `aliases`
    aliases: tuple[str, ...]
    ids: int  # the number of distinct ids

    @classmethod
    def read(cls, source: Source, spec: Spec, optional: Mapping[str, str]) -> Outcomes:
        """Returns the outcomes. Raises DataError if a row cannot be read, or an id has two different labels.

        The label takes the alias `label`. `optional` maps aliases to the names of more columns, read if present.
        """
        if not spec.id:
            raise ConfigError(
                "The runs have no `id`, so no outcome can be matched to a record. Set `id`, and retrain."
            )
        has_score = bool(spec.score_column and match_names([spec.score_column], source.columns))
        if not (spec.label or has_score):
            raise ConfigError(f"Name the outcome's column in {source.location}, as in --set label=defaulted.")
        needed = [spec.id, spec.label] if spec.label and not has_score else [spec.id]
        require_names(needed, source.columns, source.location)
        wanted = {**optional, **({"label": spec.label} if spec.label else {})}
        names = list(dict.fromkeys([spec.id, *wanted.values()]))
        table = source.read(names, [spec.id], roles=text_roles(spec.categories, spec.exact_text))
        columns = {alias: table.column(name) for alias, name in wanted.items() if name in table.names}
        filled = {alias: F.when(F.trim(c.cast("string")) != "", c) for alias, c in columns.items()}
        label = _comparable(filled.get("label", F.lit(None)), spec.label in spec.exact_text)
        rows = table.frame.where(F.col("problem").isNull() | ~F.col("problem").isin(TOTALS, FOOTNOTE))
        by_id = rows.groupBy(id_key(table, spec.id).alias("key")).agg(
            *(F.max(column).alias(_PREFIX + alias) for alias, column in filled.items()),
            (F.min(label) != F.max(label)).alias("conflicts"),
            F.min("problem").alias("problem"),
        )
        conflict = F.when(F.col("conflicts"), F.col("key"))
        ids, problem, conflicts, example = by_id.agg(
            F.count("key"), F.min("problem"), F.count(conflict), F.min(conflict)
        ).collect()[0]
        if problem:
            raise DataError(f"{source.location}: {problem}. Correct that row of the outcomes.")
        if conflicts:
            raise DataError(
                f"{source.location} gives more than one {spec.label!r} for {conflicts:,} of its ids, such as "
                f"{example!r}. Keep one row for each id: the outcome at the end of its performance window."
            )
        return cls(source.location, by_id.drop("conflicts", "problem"), tuple(columns), ids)

    @property
    def label(self) -> Column:
        return F.col(_PREFIX + "label")

    def joined_to(self, records: DataFrame) -> DataFrame:
        """Left-joins the outcomes to the records, adding `has_outcome_row`. Outcomes only fill in a record's nulls."""
        joined = records.join(self.frame.withColumn("has_outcome_row", F.lit(True)), "key", "left")
        types, merged = dict(joined.dtypes), {}
        for alias in self.aliases:
            sides = [name for name in (alias, _PREFIX + alias) if name in types]
            is_alike = len({types[name] for name in sides}) == 1
            columns = (F.col(name) if is_alike else F.col(name).cast("string") for name in sides)
            merged[alias] = F.coalesce(*columns)
        return joined.withColumns(merged).drop(*(_PREFIX + alias for alias in self.aliases))

    def notes_on_matching(self, matched: int) -> list[str]:
        """Returns a note on how many ids match no record, or []. Raises DataError if the count `matched` is 0."""
        if self.ids and not matched:
            raise DataError(
                f"None of the {self.ids:,} ids in {self.location} is in the runs. "
                "Spell them as the incoming tables did, leading zeros included."
            )
        if unmatched := self.ids - matched:
            return [f"No record matches {unmatched:,} of the {self.ids:,} ids in {self.location}."]
        return []


def _comparable(label: Column, exact: bool) -> Column:
    """Returns the label as trimmed text. Unless `exact`, it is normalised so that 1.0 equals 1 and Bad equals bad."""
    text = F.trim(label.cast("string"))
    return text if exact else F.regexp_replace(F.lower(text), r"\.0+$", "")
