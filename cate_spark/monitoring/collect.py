"""The work of `collect`, which joins the records saved by nightly runs with their outcomes into a training history."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from pyspark.sql import Column, SparkSession, Window
from pyspark.sql import functions as F

from cate_spark.config.names import match_names, require_names
from cate_spark.config.spec import EXPLORED, Spec
from cate_spark.errors import ConfigError, DataError
from cate_spark.ledger.runs import RECORDS
from cate_spark.monitoring.inputs import Outcomes, Runs, first_of_each_id
from cate_spark.spark.files import spark_url
from cate_spark.spark.tables import Source
from cate_spark.storage.folder import Folder

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class HistorySummary:
    """The record counts of a history (a table to train on) that `collect` wrote, and notes for the user."""

    records: int
    with_outcome: int
    explored: int  # records that were drawn at random to buy all the paid data
    notes: tuple[str, ...]


def check_request(runs: Runs, spec: Spec, has_outcomes: bool, output: Folder) -> None:
    """Raises if no run saved its records, the outcomes are needed and absent, or `output` cannot take a new history."""
    if not runs.having(RECORDS):
        raise DataError(
            f"No run in {runs.location} kept its records. Set `keep_records: true`, and collect after the next nights."
        )
    if spec.learnt_label and not has_outcomes:
        columns = ", ".join(map(repr, [spec.id_column, *spec.claim_columns]))
        raise ConfigError(f"Give --outcomes: a table of {columns} and {spec.label!r}.")
    if output.has() and (output.names() or not output.is_folder()):
        raise ConfigError(
            f"{output} is in use. A history is never overwritten, as `replan` reads it again: choose a new folder."
        )
    output.require_writable()


def collect(
    spark: SparkSession, runs: Runs, spec: Spec, outcome_table: Source | None, output: Folder
) -> HistorySummary:
    """Writes a Parquet history to `output`, with each id's first saved record and its outcome. Returns its counts."""
    log.info("Reading the records of %d runs", len(runs.having(RECORDS)))
    source = runs.open(spark, RECORDS)
    from_outcomes = list(
        filter(None, [spec.weight, spec.score_column, *spec.claim_columns, *spec.audit_only])
    )
    own = [name for name in source.columns if name not in runs.id_names]
    own += [name for name in from_outcomes if not match_names([name], own)]
    # Users' column names may clash with ours or need quoting, so they are restored only for writing.
    aliases = {name: f"v{index}" for index, name in enumerate(own)}
    kept = {alias: name for name, alias in aliases.items() if name in source.columns}
    records = runs.since_corrections(spark, runs.stack(source, kept))
    if (score := aliases.get(spec.score_column or "")) in kept:
        # The user's own model may score a record only after the run that first saved it, so take its first score.
        nights = Window.partitionBy("key").orderBy("sequence")
        first_score = F.first(score, ignorenulls=True).over(nights.rowsBetween(0, Window.unboundedFollowing))
        records = records.withColumn(score, first_score)
    records = first_of_each_id(records)

    notes = []
    if missing := len(runs.published) - len(runs.having(RECORDS)):
        notes.append(f"{missing:,} of the {len(runs.published):,} runs kept no records.")
    outcomes = None
    if outcome_table:
        require_names(spec.claim_columns, outcome_table.columns, outcome_table.location)
        spellings = match_names(from_outcomes, own)
        optional = {aliases[spellings[name]]: name for name in from_outcomes}
        outcomes = Outcomes.read(outcome_table, spec, optional)
        records = outcomes.joined_to(records)

    def count(alias: str) -> Column:
        return F.count(alias if alias in records.columns else F.lit(None))

    total, matched, with_outcome, explored = records.agg(
        F.count("key"), count("has_outcome_row"), count("label"), F.count_if(aliases[EXPLORED])
    ).collect()[0]
    if not total:
        raise DataError(f"The runs in {runs.location} have kept no record yet, as all still wait for data.")
    notes += outcomes.notes_on_matching(matched) if outcomes else []

    log.info("Writing the history")
    columns = {spec.id_column: "id", **aliases, spec.label or "": "label"}
    columns = {name: alias for name, alias in columns.items() if alias in records.columns}
    records.select(*columns.values()).toDF(*columns).write.mode("append").parquet(spark_url(output.url))
    return HistorySummary(total, with_outcome, explored, tuple(notes))
