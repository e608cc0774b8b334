"""The `collect` and `monitor` subcommands, which join the nightly runs of `score` with outcomes known later.

An explored record is one picked at random to have every product (paid data) bought. A model version's certificate is
an upper bound on how often its decisions differ from those of the user's own scorecard when given all products.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Annotated

from rich.table import Table
from typer import Option

from cate_spark.cli import options
from cate_spark.cli.console import facts, figures_table, say
from cate_spark.config.spec import Spec
from cate_spark.config_file.config import Config
from cate_spark.errors import ConfigError, DataError
from cate_spark.monitoring.results import Invoice, MonitoringResults
from cate_spark.registry.store import ModelStore
from cate_spark.report.monitoring import answer, measures, monitoring_page, record_counts, warnings
from cate_spark.storage.folder import Folder
from cate_spark.storage.writers import csv_text

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from cate_spark.monitoring.inputs import Runs
    from cate_spark.spark.tables import Source

OutcomesTable = Annotated[
    str | None, Option(metavar="TABLE", help="The id and the label of records whose outcome is known.")
]

_LATEST_MONTHS = 12
_HOW_TO_TRAIN = "Train on it with `random_sample: explored`."
_NONE_EXPLORED = (
    "No record was explored, so it says little of the products that the policy did not buy. Set `explore`."
)


def collect(
    output: Annotated[str, Option(metavar="DIR", help="A new folder, for the history.")],
    runs: options.RunsFolder = None,
    outcomes: OutcomesTable = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
) -> None:
    """Join the records that `score` saved (`keep_records`) with their outcomes, into a table to train on.

    It takes each id's first kept row. A record with no outcome stays, unlabelled. With an incumbent, --outcomes is
    optional.
    \f
    The names of the id and the label come from the latest run, unless the config gives them. An id with two different
    labels is refused, and so are outcomes that match no record. For a count they need its `time_on_risk` and `amount`
    columns too. They may also hold the `weight`, `audit_only` columns and the incumbent's `score_column`, where a
    record's own value wins. Other columns are left out, so that nothing learnt later can leak in.
    """
    from cate_spark.monitoring import collect as collecting

    settings, folder = options.read_config(config, overrides), Folder(output)
    published, spec = read_runs(settings, runs)
    collecting.check_request(published, spec, bool(outcomes), folder)
    with options.spark_work(verbose) as spark:
        outcome_table = _open_outcomes(spark, outcomes, spec, settings)
        found = collecting.collect(spark, published, spec, outcome_table, folder)
    counts = {"Records": found.records, "With an outcome": found.with_outcome, "Explored": found.explored}
    say(f"Wrote a history to {folder}", facts({name: f"{count:,}" for name, count in counts.items()}))
    say(*found.notes, _HOW_TO_TRAIN if found.explored else _NONE_EXPLORED)


def monitor(
    output: Annotated[str, Option(metavar="DIR", help="Where the tables and report.html go.")],
    runs: options.RunsFolder = None,
    outcomes: OutcomesTable = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
) -> None:
    """Report spend, decisions and performance by month, model version and group.

    It writes results.csv, invoices.csv and report.html, and exits 3 if the latest version's certificate has failed.
    \f
    With `paths.model` it also marks that version, so that the nights stop estimating. `--outcomes` is optional, and is
    read as by `collect`. The work is done on the executors, and no record reaches the driver.

    Each id counts once, in the month in which it arrived, with its first final prediction and under that prediction's
    version. `results.csv` has a row for each `month`, `model_version` and `group`, which is `all` or one such as
    `sex=F`. A figure with † also has its 95% interval, as `_low` and `_high`.

    - `records` arrived. Of those, `open` still wait for data, `incomplete` ended with no result, and `explored` were
      kept as explored.
    - `spend`† is per record, exploring included. `share_<decision>`† is of all the records, for each band, or for
      `positive` and `negative`, or for each class.
    - `outcomes` counts the final records that have one. `bad_rate`†, `auc_roc`†, `ks`†, `mean_probability`,
      `calibration_error` and `decision_loss`† speak of those alone, and need two classes. An AUC needs `bands.best`
      where the bands' names do not show the direction.
    - `compared` counts the explored records whose decision by the incumbent is known, and `disagreement`† is the share
      that the policy alone would have decided otherwise. `certificate` is `broken` if that whole interval lies above
      `max_disagreement`, `holds` if none of it does, and is otherwise `unclear`. A rating plan has `leakage` and
      `max_leakage`.
    - A count has `expected_frequency`, the totals `time_on_risk`, `claims` and `expected_claims`, and `frequency`†,
      `actual_over_expected`†, `gini`† and `deviance`.

    Shares have Clopper and Pearson's intervals, means the normal one, and the AUC DeLong's, from 2,000 quantile bins of
    the scores. None is corrected for looking at many months. A month's groups of fewer than 20 records are pooled as
    `other`, which has no row if it is as small.

    `invoices.csv` has a row for each `month` and `product`, with `orders`, `hits`, `no_hits`, `failed`, `pending` and
    `amount`. An order counts once, in the month of its first attempt, and the amount includes shared fees and pending
    orders.
    """
    from cate_spark.ledger.runs import MANIFEST
    from cate_spark.monitoring import monitor as monitoring

    settings, folder = options.read_config(config, overrides), Folder(output)
    published, spec = read_runs(settings, runs)
    if folder.has(MANIFEST):
        raise ConfigError(
            f"{folder} is a run, whose own report would be overwritten. Choose another --output."
        )
    folder.require_writable()
    with options.spark_work(verbose) as spark:
        found = monitoring.monitor(spark, published, spec, _open_outcomes(spark, outcomes, spec, settings))
    write_monitoring(found, folder)
    say(_monthly_table(found), *answer(found), *found.notes)
    say(*(f"Warning: {warning}" for warning in warnings(found)))
    say(f"Wrote results.csv, invoices.csv and report.html in {folder}")
    if found.has_failed(latest := [*found.specs][-1]):
        notice = f"The certificate of version {latest}, which the latest run used, has failed. Train again."
        if settings.paths.model and latest in (store := ModelStore(settings.paths.model)).versions():
            store.mark_certificate_failed(latest, notice)
        raise DataError(notice)


def read_runs(settings: Config, flag: str | None) -> tuple[Runs, Spec]:
    """Returns the runs in `flag` (--runs) or paths.output, and the latest run's settings overridden by the config."""
    from cate_spark.monitoring.inputs import Runs

    runs = Runs.read(options.runs_path(settings, flag), lambda mapping: Config(mapping).spec())
    return runs, settings.spec(runs.latest_spec)


def write_monitoring(found: MonitoringResults, folder: Folder) -> None:
    """Writes results.csv, invoices.csv and report.html in the folder."""
    folder.write("results.csv", csv_text(found.rows()))
    folder.write("invoices.csv", csv_text([each._asdict() for each in found.invoices], Invoice._fields))
    folder.write("report.html", monitoring_page(found))


def _open_outcomes(spark: SparkSession, location: str | None, spec: Spec, settings: Config) -> Source | None:
    from cate_spark.spark.tables import open_table

    return open_table(spark, location, spec.named_columns, settings.operations.text) if location else None


def _monthly_table(found: MonitoringResults) -> Table:
    """Returns a table for the terminal, with the main figures of each recent month and model version."""
    counts, shown = record_counts(found), [each for each in measures(found) if each.in_terminal]
    rows = (
        [
            cell.month,
            cell.model_version,
            *(f"{of(cell):,}" for of in counts.values()),
            *(each.value(cell) for each in shown),
        ]
        for cell in found.monthly[-_LATEST_MONTHS:]
    )
    return figures_table(["Month", "Version"], [*counts, *(each.title for each in shown)], rows)
