"""The verb that shows what a policy is worth."""

from __future__ import annotations

import re
from typing import TYPE_CHECKING, Annotated, Any

from rich import box
from rich.table import Column, Table
from typer import Option

from cate_spark.cli.console import say
from cate_spark.cli.options import (
    ConfigFile,
    HistoryTable,
    OutputFolder,
    Overrides,
    Verbose,
    configure,
    path,
    spark_work,
)
from cate_spark.errors import ConfigError
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import METHODS, default_methods
from cate_spark.evaluation.results import Evaluation
from cate_spark.policy.rules import numbered_rules
from cate_spark.registry.store import ModelStore
from cate_spark.report import case, validation
from cate_spark.report.formats import money, percent, stated_percent
from cate_spark.storage.folder import Folder

if TYPE_CHECKING:
    from cate_spark.targets.scorecard.evaluation import IncumbentEvaluation

Methods = Annotated[
    str | None,
    Option(
        "--methods",
        metavar="A,B",
        help=f"Any of {', '.join(METHODS)}. By default observed, fixed, your selector and everything.",
    ),
]
Splits = Annotated[
    int | None, Option("--splits", metavar="N", help="How many splits: by default 3, or 1 out of time.")
]
Sweeps = Annotated[
    str | None,
    Option(
        "--sweep",
        metavar="A,B",
        help="The budgets to vary: average, per_record or max_products. By default average and max_products. "
        "With an incumbent, max_disagreement.",
    ),
]
NoSweep = Annotated[bool, Option("--no-sweep", help="Test at the configured budgets only.")]
TestShare = Annotated[
    float, Option("--test-share", metavar="SHARE", help="The share of the records that is held out.")
]
DateColumn = Annotated[
    str | None, Option("--out-of-time", metavar="COLUMN", help="Test on the latest records by this date.")
]
RandomPrices = Annotated[
    bool, Option("--random-prices", help="Price each product at random between 0 and 1, as the paper does.")
]
RecordsPerYear = Annotated[
    str | None,
    Option("--records-per-year", metavar="N", help="Also state the case in money a year, at this volume."),
]


def evaluate(
    history: HistoryTable = None,
    output: OutputFolder = None,
    config: ConfigFile = None,
    overrides: Overrides = None,
    methods: Methods = None,
    splits: Splits = None,
    sweep: Sweeps = None,
    no_sweep: NoSweep = False,
    test_share: TestShare = Experiment.test_share,
    out_of_time: DateColumn = None,
    random_prices: RandomPrices = False,
    records_per_year: RecordsPerYear = None,
    verbose: Verbose = False,
) -> None:
    """Compare methods on held-out records, and write results.csv and report.html."""
    settings = configure(config, overrides)
    spec, operations = settings.training_spec(), settings.operations
    if no_sweep and sweep is not None:
        raise ConfigError("Give --sweep or --no-sweep, not both.")
    default_sweeps = ("max_disagreement",) if spec.incumbent else Experiment.sweeps
    experiment = Experiment(
        methods=_names("--methods", methods) or default_methods(spec),
        sweeps=() if no_sweep else _names("--sweep", sweep) or default_sweeps,
        splits=splits if splits is not None else 1 if out_of_time else Experiment.splits,
        test_share=test_share,
        date_column=out_of_time,
        random_prices=random_prices,
        records_per_year=None if records_per_year is None else _volume(records_per_year),
    )
    location, folder = path(settings, "history", history), Folder(path(settings, "output", output))
    folder.require_writable()

    from cate_spark.evaluation import run
    from cate_spark.evaluation.rules import rules_for_history
    from cate_spark.spark.tables import open_table
    from cate_spark.targets.classes.summary import to_csv
    from cate_spark.training.promotion import live_bundle

    if spec.incumbent:
        report.check_experiment(experiment)
    with spark_work(verbose) as spark:
        source = open_table(spark, location, spec.named_columns, operations.text)
        spec = experiment.resolve(spec, source.columns)
        # The rules are those that `train` would store, and so include the live version's.
        live = live_bundle(ModelStore(settings.paths.model)) if settings.paths.model else None
        operations = settings.operations_after(live.model if live else None, spec)
        rules = rules_for_history(source, spec, numbered_rules(operations.rules, spec))
        records = run.read_for_evaluation(source, spec, experiment, rules)
        method = report.evaluate if spec.incumbent else run.evaluate
        evaluation = method(records, operations.gates, experiment, rules)
    folder.write("results.csv", to_csv(evaluation.results))
    say(evaluation.splitting, *evaluation.notes)
    page = _show(evaluation) if isinstance(evaluation, Evaluation) else _show_agreement(evaluation)
    folder.write("report.html", page)
    say(f"Wrote results.csv and report.html in {folder}")


def _show(evaluation: Evaluation) -> str:
    """Prints the answer, and returns the page."""
    from cate_spark.report import verdict
    from cate_spark.targets.classes.report import evaluation_page

    say(
        _table(evaluation),
        _case_table(case.table(evaluation.case, evaluation.headline)),
        f"{verdict.answer(evaluation.headline)}.",
        *verdict.explanation(evaluation.headline),
        *case.sentences(evaluation.case, evaluation.headline),
        *validation.impact(evaluation.audits),
    )
    say(*(f"Warning: {warning}" for warning in verdict.warnings(evaluation)))
    return evaluation_page(evaluation)


def _show_agreement(evaluation: IncumbentEvaluation) -> str:
    from cate_spark.targets.scorecard import report

    table = Table("Method", box=box.SIMPLE_HEAD)
    for heading in ("Bound", "Disagreement", "Spend"):
        table.add_column(heading, justify="right")
    for each in evaluation.options:
        table.add_row(
            each.method, stated_percent(each.max_disagreement), percent(each.disagreement), money(each.spend)
        )
    say(table, _case_table(case.table(evaluation.case)))
    say(*report.evaluation_answer(evaluation), *validation.impact(evaluation.audits))
    return report.evaluation_page(evaluation)


def _volume(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,11}|[1-9]\d{0,2}([,_ ]\d{3}){1,3}", text.strip()):
        raise ConfigError(
            f"--records-per-year must be a whole number above zero, such as 250000 (it is {text!r})."
        )
    return int(re.sub(r"\D", "", text))


def _case_table(rows: list[list[str]]) -> Table:
    table = Table(
        rows[0][0],
        *(Column(heading, justify="right", overflow="fold") for heading in rows[0][1:]),
        box=box.SIMPLE_HEAD,
    )
    for row in rows[1:]:
        table.add_row(*row)
    return table


def _names(flag: str, text: str | None) -> tuple[Any, ...]:
    names = tuple(dict.fromkeys((text or "").lower().replace("-", "_").replace(",", " ").split()))
    if text is not None and not names:
        raise ConfigError(f"{flag} is empty. Give names with commas between them, or leave the flag out.")
    return names


def _table(evaluation: Evaluation) -> Table:
    measure = evaluation.headline.measure
    table = Table("Method", box=box.SIMPLE_HEAD)
    for heading in ("Accuracy", "AUC", measure.replace("_", " ").capitalize(), "Spend", "Products"):
        table.add_column(heading, justify="right")
    if evaluation.curves:
        table.add_column("Bill for 90%", justify="right")
        table.caption = "Bill for 90%: the share of the full bill that keeps 90% of what everything is worth."
    for summary in evaluation.summaries:
        mean, share = summary.mean, summary.bill_share
        cells = [f"{x:,.3f}" for x in (mean.accuracy, mean.auc_roc, getattr(mean, measure), mean.spend)]
        cells.append(f"{mean.products:.1f}")
        if evaluation.curves:
            cells.append("-" if share is None else f"{share:.1%}")
        table.add_row(summary.method, *cells)
    return table
