"""The Spark job of `monitor`, which reports spend, decisions and performance by month, model version and group.

It counts each id in the month in which it arrived, with its first final decision (one that awaits no more data) if
it has one, and joins on its spend and its outcome. The workers reduce all that to figures for the driver.
Groups come from the audited columns, such as sex, which are never inputs. A cell is the figures of one month, version
and group. Bands are the score ranges that give decisions such as approve, and the engine is the user's own scorer.
"""

from __future__ import annotations

import logging
import pickle
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as F

from cate_spark.arrays import Floats
from cate_spark.config.money import UNIT
from cate_spark.config.names import match_names, require_names
from cate_spark.config.spec import EXPLORED, PLANNED_DECISION, Spec
from cate_spark.data.cells import level_key
from cate_spark.data.groups import Grouping
from cate_spark.data.label import Classes, label_spellings
from cate_spark.data.privacy import FEWEST_IN_REPORT
from cate_spark.errors import DataError, listing
from cate_spark.ledger.orders import CORRECTED
from cate_spark.ledger.runs import RECORDS
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.experience import Experience, ExperienceTable
from cate_spark.model.target import target_for
from cate_spark.monitoring.experience import ClaimFigures
from cate_spark.monitoring.figures import KEYS, SCHEMA, SUMS, Aggregator, figures_of, share
from cate_spark.monitoring.inputs import Outcomes, Runs, first_of_each_id
from cate_spark.monitoring.results import (
    BY_BASKET,
    BY_CHANGE,
    EVERY_MONTH,
    EVERYONE,
    Figures,
    Interval,
    Invoice,
    MonitoringResults,
)
from cate_spark.policy.overrides import BY_OVERRIDE
from cate_spark.spark.batches import Batches
from cate_spark.spark.internals import from_arrow_schema
from cate_spark.spark.tables import Source

_SCORE_BINS = 2_000  # scores are counted in this many quantile bins, from which AUC and KS are computed
_ROWS_TO_FIND_GROUPS = 100_000
_MOST_LABEL_VALUES = 1_000  # the most distinct labels that are brought to the driver
_PREDICTIONS = (
    "run_date model_version status probability prediction decision decided_by incumbent_score premium"
)
_OF_COUNTS = "expected_frequency products_used"

log = logging.getLogger(__name__)


def monitor(spark: SparkSession, runs: Runs, spec: Spec, outcome_table: Source | None) -> MonitoringResults:
    """Returns the figures and the vendors' invoices of these runs. Raises DataError if no prediction is final yet."""
    log.info("Reading %d runs", len(runs.published))
    # The user's columns go by aliases of our own: each of these maps an alias to the column's name.
    audited = {f"group{index}": name for index, name in enumerate(spec.audit_only)}
    named = {"exposure": spec.exposure, "engine_score": spec.score_column, "time_on_risk": spec.time_on_risk}
    wanted = audited | {alias: name for alias, name in named.items() if name}
    # A result that was kept from a run which has since been archived may be of a version that no run here has.
    every_prediction = _predictions(spark, runs).where(F.col("model_version").isin(list(runs.specs)))
    predictions = runs.since_corrections(spark, every_prediction)
    finals = predictions.where(F.col("status") == "final")
    records = _with_spend(_one_row_for_each_id(every_prediction, finals), spark, runs)
    records = _with_kept_columns(records, spark, runs, wanted)
    if any(own.has_counts for own in runs.specs.values()):
        records = _with_first_score(records, predictions)
    if outcome_table:
        require_names(filter(None, [spec.time_on_risk]), outcome_table.columns, outcome_table.location)
    outcomes = Outcomes.read(outcome_table, spec, wanted) if outcome_table else None
    records = outcomes.joined_to(records) if outcomes else records

    notes = [
        f"There are no figures by {name!r}, which neither the kept records nor the outcomes hold."
        for alias, name in audited.items()
        if alias not in records.columns
    ]
    audited = {alias: name for alias, name in audited.items() if alias in records.columns}
    classes = None
    if outcomes and "label" in outcomes.aliases and not spec.has_counts:
        if _is_multiclass(runs):
            notes.append("The label has more than two classes, so there is no bad rate, AUC or loss.")
        elif (classes := _classes(outcomes, spec)) and spec.exposure and "exposure" not in records.columns:
            notes.append(f"There is no decision loss: add the exposure {spec.exposure!r} to the outcomes.")
    optional = (*named, EXPLORED, PLANNED_DECISION, "label", "has_outcome_row")
    absent = [alias for alias in optional if alias not in records.columns]
    records = records.withColumns(dict.fromkeys(absent, F.lit(None).cast("string")))

    log.info("Summing the decisions by month, version and group")
    specs = {version: _with_best_band(own, spec) for version, own in runs.specs.items()}
    groupings = _groupings(records.where(F.col("status") != "open"), spec, audited)
    aggregator = Aggregator(specs, _score_edges(finals), groupings, classes)
    cells = _figures(records.drop("key", "sequence"), aggregator)
    views, cells = cells, [cell for cell in cells if cell.column not in (BY_BASKET, BY_CHANGE)]
    if not any(cell.final for cell in cells):
        raise DataError(f"No prediction in {runs.location} is final yet. Run `monitor` after the next night.")
    totals = {c.model_version: c for c in cells if (c.month, c.group) == (EVERY_MONTH, EVERYONE)}
    notes += outcomes.notes_on_matching(sum(cell.matched for cell in totals.values())) if outcomes else []
    notes += _notes_on_withheld(cells, aggregator)
    if rejected := sum(cell.rejected for cell in totals.values()):
        notes.append(
            f"Left out {rejected:,} of the outcomes, whose count is not a whole number from 0, or whose time on risk "
            "is not above zero."
        )
    if classes and (undirected := [version for version in totals if not specs[version].has_direction]):
        notes.append(
            f"There is no AUC for version {listing(undirected)}, whose bands do not show whether a higher score "
            "is better. Name the best band, as in --set bands.best=pass."
        )
    versions = list(specs)
    labels = [grouping.label(group) for grouping in groupings.values() for group in grouping.groups]
    places = {label: place for place, label in enumerate([EVERYONE, *labels])}
    cells.sort(key=lambda cell: (cell.month, versions.index(cell.model_version), places[cell.group]))
    cells = [_completed(cell, totals[cell.model_version], specs[cell.model_version]) for cell in cells]
    cells = _with_leakage(cells, runs)
    return MonitoringResults(
        location=runs.location,
        specs=specs,
        cells=tuple(cells),
        runs=len(runs.published),
        bill=sum(run.spend("ledger_change") for run in runs.published) / UNIT,
        notes=tuple(notes),
        invoices=_invoices(spark, runs),
        stopped=frozenset(
            run.manifest["model_version"]
            for run in runs.published
            if CertificateCheck.stored(run.manifest.get("certificate")).failed
        ),
        experience={
            version: _experience(
                version, total, [*cells, *(v for v in views if v.column in (BY_BASKET, BY_CHANGE))], audited
            )
            for version in specs
            if (total := totals.get(version)) and total.claims
        },
    )


def _with_leakage(cells: Sequence[Figures], runs: Runs) -> list[Figures]:
    """Returns the cells, with the leakage that each month's nights found among a rating plan's explored records."""
    latest: dict[str, Floats] = {}  # each night's check holds its version's running totals
    sums: dict[tuple[str, str, str], Floats] = defaultdict(lambda: np.zeros(3))
    for run in runs.published:
        check, version = (
            CertificateCheck.stored(run.manifest.get("certificate")),
            run.manifest["model_version"],
        )
        if check.sums:
            totals = np.array([check.records, check.sums["misrated"], check.sums["premium"]])
            for month in (run.manifest["run_date"][:7], EVERY_MONTH):
                sums[month, version, EVERYONE] += totals - latest.get(version, 0)
            latest[version] = totals

    def completed(cell: Figures) -> Figures:
        records, misrated, premium = sums[cell.month, cell.model_version, cell.group].tolist()
        if not records:
            return cell
        return replace(cell, compared=int(records), leakage=Interval(misrated / premium, np.nan, np.nan))

    return list(map(completed, cells))


def _experience(
    version: str, total: Figures, cells: Sequence[Figures], audited: Mapping[str, str]
) -> Experience:
    """Returns a version's actual against expected claims over all months. `audited` maps aliases to columns' names."""
    own = [cell for cell in cells if (cell.model_version, cell.month) == (version, EVERY_MONTH)]

    def rows(figures: Iterable[tuple[str, ClaimFigures | None]]) -> ExperienceTable:
        named = (replace(each.overall, name=name) for name, each in figures if each)
        return tuple(row for row in named if row.records >= FEWEST_IN_REPORT)

    def of_column(column: str, prefix: str = "") -> ExperienceTable:
        return rows((cell.group.removeprefix(prefix), cell.claims) for cell in own if cell.column == column)

    [by_change] = [cell.claims for cell in own if cell.column == BY_CHANGE]
    assert total.claims
    assert by_change
    return Experience(
        overall=total.claims.overall,
        lift=total.claims.bands,
        double_lifts={"first": by_change.bands},
        lorenz={"policy": total.claims.lorenz},
        by_basket=tuple(sorted(of_column(BY_BASKET), key=lambda row: -row.time)),
        by_group={name: of_column(alias, f"{name}=") for alias, name in audited.items()},
        by_factor={},
        by_band=tuple(sorted(rows(total.claims_by_decision.items()), key=lambda row: row.expected_frequency)),
    )


def _with_best_band(own: Spec, given: Spec) -> Spec:
    """Returns a version's spec `own`. If it names no best band, that of `given` is used, provided the labels match."""
    if own.bands and given.bands and not own.best_band and own.bands.labels == given.bands.labels:
        return replace(own, bands=replace(own.bands, best=given.bands.best))
    return own


def _notes_on_withheld(cells: Sequence[Figures], aggregator: Aggregator) -> Iterator[str]:
    """Yields a note for each audited column on the records left out, as their group is small or not yet known."""
    monthly = [cell for cell in cells if cell.month != EVERY_MONTH]
    everyone = [cell for cell in monthly if cell.group == EVERYONE]
    finals, still_open = sum(cell.final for cell in everyone), sum(cell.open for cell in everyone)
    for grouping in aggregator.groupings.values():
        labels, name = set(map(grouping.label, grouping.groups)), grouping.column.name
        shown = [cell for cell in monthly if cell.group in labels]
        if withheld := finals - sum(cell.final for cell in shown):
            yield (
                f"The monthly figures by {name!r} leave out {withheld:,} of the {finals:,} "
                f"records, whose groups have fewer than {FEWEST_IN_REPORT} records in that month, even when pooled."
            )
        if unknown := still_open - sum(cell.open for cell in shown):
            yield (
                f"The figures by {name!r} leave out {unknown:,} open records, so they lean to quick decisions. To "
                "count those, give their groups in the outcomes."
            )


def _is_multiclass(runs: Runs) -> bool:
    summaries = (run.manifest["probability"] for run in runs.published)
    return any(summary and summary["predicted_positive"] is None for summary in summaries)


def _predictions(spark: SparkSession, runs: Runs) -> DataFrame:
    """Returns the predictions of all runs, each with its status, month, version, score and decision."""
    names = [*_PREDICTIONS.split(), *_OF_COUNTS.split()]
    frame = runs.stack(runs.open(spark, "predictions"), {name: name for name in names})
    predicted = F.col("prediction").cast("string")
    if not _is_multiclass(runs):
        predicted = F.when(predicted == "1", "positive").when(predicted == "0", "negative")
    scores = ("probability", "incumbent_score", "expected_frequency", "premium")
    score = F.coalesce(*(F.col(name).cast("double") for name in scores))
    return frame.select(
        "status",
        "products_used",
        "key",
        "sequence",
        "model_version",
        "decided_by",
        F.substring(F.col("run_date").cast("string"), 1, 7).alias("month"),
        F.when(~F.col("decided_by").eqNullSafe(BY_OVERRIDE), score).alias("score"),  # or it did not decide
        F.coalesce("decision", predicted).alias("decision"),
    )


def _one_row_for_each_id(predictions: DataFrame, finals: DataFrame) -> DataFrame:
    """Returns each id's first final prediction, with the month in which the id arrived.

    An id that has none gets its latest night's version, no result, and the status `incomplete` or `open`. Quick
    decisions come first, so a month's shares would be wrong without those.
    """
    latest = F.max_by(F.struct("status", "model_version", "sequence"), "sequence")
    arrivals = predictions.groupBy("key").agg(F.min("month").alias("month"), latest.alias("latest"))
    # A prediction that has a decision is preferred to an earlier one that still awaits the engine's score.
    decided = first_of_each_id(finals, F.col("decision").isNull()).drop("month")
    unfinished = F.when(F.col("latest.status") == "incomplete", "incomplete").otherwise("open")
    filled = {name: F.coalesce(name, f"latest.{name}") for name in ("model_version", "sequence")}
    records = arrivals.join(decided, "key", "left")
    return records.withColumns(filled | {"status": F.coalesce("status", unfinished)}).drop("latest")


def _with_first_score(records: DataFrame, predictions: DataFrame) -> DataFrame:
    """Returns the records with `first_score`: the same version's score on the first night that it saw the id."""
    keys = ["key", "model_version"]
    return records.join(
        predictions.groupBy(keys).agg(F.min_by("score", "sequence").alias("first_score")), keys, "left"
    )


def _with_spend(records: DataFrame, spark: SparkSession, runs: Runs) -> DataFrame:
    """Returns the records with `spend`: the cost of each id's orders, up to its decision or else its latest night."""
    events = runs.stack(runs.open(spark, "ledger"), {"amount": "amount"}).where(F.col("amount") != 0)
    by_id = events.groupBy("key").agg(F.collect_list(F.struct("sequence", "amount")).alias("events"))
    so_far = F.filter("events", lambda event: event["sequence"] <= F.col("sequence"))
    spend = F.aggregate(so_far, F.lit(0.0), lambda total, event: total + event["amount"].cast("double"))
    joined = records.join(by_id, "key", "left")
    return joined.withColumn("spend", F.coalesce(spend, F.lit(0.0))).drop("events")


def _with_kept_columns(
    records: DataFrame, spark: SparkSession, runs: Runs, wanted: Mapping[str, str]
) -> DataFrame:
    """Returns the records with the `wanted` columns that the runs saved, or unchanged if no run saved its records."""
    if not runs.having(RECORDS):
        return records
    source = runs.open(spark, RECORDS)
    found = match_names(wanted.values(), source.columns)
    aliases = {alias: name for alias, name in wanted.items() if name in found}
    # Also adds whether a record was explored (drawn at random to buy all data), and its decision without that data.
    kept = runs.stack(source, aliases | {name: name for name in (EXPLORED, PLANNED_DECISION)}).drop("id")
    return records.join(kept, ["key", "sequence"], "left")


def _classes(outcomes: Outcomes, spec: Spec) -> Classes:
    """Returns the mapping of labels to classes. Raises DataError if the config must say which value is bad."""
    distinct = outcomes.frame.select(outcomes.label.cast("string")).distinct()
    values = pa.array([row[0] for row in distinct.limit(_MOST_LABEL_VALUES).collect()], pa.string())
    exact = spec.label in spec.exact_text
    positive = tuple(level_key(value, exact) for value in spec.positive) or ("1",)
    found = label_spellings(values, positive, exact)
    if not spec.positive and not set(found) <= {"0", "1"}:
        raise DataError(
            f"{spec.label!r} in {outcomes.location} holds {listing(found.values())}, and not just 0 and 1. "
            "Name the bad outcome, as in --set label.positive=bad."
        )
    # Recent outcomes may all be of one class.
    return Classes.fit(spec, values) if len(found) > 1 else Classes(("0", "1"), positive, exact=exact)


def _score_edges(finals: DataFrame) -> dict[str, Floats]:
    """Returns the edges of each version's score bins, which are its own quantiles so that they suit its scale."""
    quantiles = F.percentile_approx("score", (np.arange(1, _SCORE_BINS) / _SCORE_BINS).tolist())
    rows = finals.groupBy("model_version").agg(quantiles).collect()
    return {version: np.unique(edges or []) for version, edges in rows}


def _groupings(records: DataFrame, spec: Spec, audited: Mapping[str, str]) -> dict[str, Grouping]:
    """Returns the groups of each audited column. One worker finds them, in a sample drawn by hashing the ids."""

    def fit(batches: Batches) -> Batches:
        if sample := list(batches):
            table = pa.Table.from_batches(sample)
            found = {
                alias: Grouping.fit(spec, name, table[alias].combine_chunks())
                for alias, name in audited.items()
            }
            yield pa.RecordBatch.from_pydict({"found": [pickle.dumps(found)]})

    if not audited:
        return {}
    shuffled = records.select(F.xxhash64("key").alias("draw"), *audited).orderBy("draw")
    rows = shuffled.limit(_ROWS_TO_FIND_GROUPS).coalesce(1).mapInArrow(fit, "found binary").collect()
    return pickle.loads(rows[0].found) if rows else {}


def _figures(records: DataFrame, aggregator: Aggregator) -> list[Figures]:
    """Returns the figures of each version and group, for each month and over all months."""

    def run(column: pd.DataFrame) -> pd.DataFrame:
        has_probabilities = target_for(aggregator.specs[column["model_version"].iloc[0]]).has_probabilities
        figures = [figures_of(cell, has_probabilities) for cell in aggregator.reportable_groups(column)]
        return pd.DataFrame({"figures": [pickle.dumps(figures)]})

    partial = records.mapInArrow(aggregator.partial_sums, from_arrow_schema(SCHEMA))
    partial = partial.withColumn("month", F.explode(F.array("month", F.lit(EVERY_MONTH))))
    summed = partial.groupBy(*KEYS).agg(*(F.sum(name).alias(name) for name in SUMS))
    cells = summed.groupBy("month", "model_version", "column").applyInPandas(run, "figures binary")
    return [figures for row in cells.collect() for figures in pickle.loads(row.figures)]


def _completed(cell: Figures, total: Figures, spec: Spec) -> Figures:
    """Returns the cell with zero shares for absent decisions, and no AUC unless a high score is known good or bad."""
    absent = dict.fromkeys(spec.bands.labels if spec.bands else total.shares, share(0, cell.records))
    return replace(cell, shares=absent | cell.shares, auc_roc=cell.auc_roc if spec.has_direction else None)


def _invoices(spark: SparkSession, runs: Runs) -> tuple[Invoice, ...]:
    """Returns order counts and costs by product and month of first issue. An order that was retried counts once."""
    columns = "order_id", "product", "event", "amount", "run_date"
    events = runs.stack(runs.open(spark, "ledger"), {name: name for name in columns})
    events = events.where(F.col("event") != CORRECTED)  # the vendor bills the first answer
    # Sorts an order's events by run. Within one run, `issued` comes last.
    place = 2 * F.col("sequence") + (F.col("event") == "issued").cast("int")
    orders = events.groupBy("order_id").agg(
        F.substring(F.min("run_date").cast("string"), 1, 7).alias("month"),
        F.min_by("product", place).alias("product"),
        F.max_by("event", place).alias("event"),
        F.sum("amount").alias("amount"),
    )
    outcomes = ["hit"], ["no_hit"], ["error", "expired"], ["issued"]
    counts = (F.count_if(F.col("event").isin(each)) for each in outcomes)
    rows = orders.groupBy("month", "product").agg(F.count("order_id"), *counts, F.sum("amount")).collect()
    return tuple(Invoice(*row) for row in sorted(rows))
