"""The verb that shows what a policy is worth."""

from __future__ import annotations

import re
from typing import Annotated, Any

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
from cate_spark.evaluation.methods import METHODS
from cate_spark.policy.rules import numbered_rules
from cate_spark.registry.store import ModelStore
from cate_spark.report.presenter import TextTable, presenter_for
from cate_spark.storage.folder import Folder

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
    from cate_spark.evaluation import run
    from cate_spark.evaluation.evaluator import evaluator_for
    from cate_spark.evaluation.rules import rules_for_history
    from cate_spark.report.pages import evaluation_page
    from cate_spark.spark.tables import open_table
    from cate_spark.training.promotion import live_bundle

    evaluator = evaluator_for(spec)
    experiment = Experiment(
        methods=_names("--methods", methods) or evaluator.default_methods(spec),
        sweeps=() if no_sweep else _names("--sweep", sweep) or evaluator.default_sweeps,
        splits=splits if splits is not None else 1 if out_of_time else Experiment.splits,
        test_share=test_share,
        date_column=out_of_time,
        random_prices=random_prices,
        records_per_year=None if records_per_year is None else _volume(records_per_year),
    )
    location, folder = path(settings, "history", history), Folder(path(settings, "output", output))
    folder.require_writable()
    evaluator.check_experiment(experiment)
    with spark_work(verbose) as spark:
        source = open_table(spark, location, spec.named_columns, operations.text)
        spec = experiment.resolve(spec, source.columns)
        # The rules are those that `train` would store, and so include the live version's.
        live = live_bundle(ModelStore(settings.paths.model)) if settings.paths.model else None
        operations = settings.operations_after(live.model if live else None, spec)
        rules = rules_for_history(source, spec, numbered_rules(operations.rules, spec))
        records = run.read_for_evaluation(source, spec, experiment, rules)
        evaluation = run.evaluate(records, operations.gates, experiment, rules)

    folder.write("results.csv", evaluation.to_csv())
    summary = presenter_for(evaluation.model, evaluation.card).evaluation_summary(evaluation)
    say(evaluation.splitting, *evaluation.notes)
    say(*(_drawn(part) if isinstance(part, TextTable) else part for part in summary))
    folder.write("report.html", evaluation_page(evaluation))
    say(f"Wrote results.csv and report.html in {folder}")


def _volume(text: str) -> int:
    if not re.fullmatch(r"[1-9]\d{0,11}|[1-9]\d{0,2}([,_ ]\d{3}){1,3}", text.strip()):
        raise ConfigError(
            f"--records-per-year must be a whole number above zero, such as 250000 (it is {text!r})."
        )
    return int(re.sub(r"\D", "", text))


def _drawn(table: TextTable) -> Table:
    (first, *headings), *rows = table.rows
    columns = (Column(heading, justify="right", overflow="fold") for heading in headings)
    drawn = Table(first, *columns, box=box.SIMPLE_HEAD, caption=table.caption)
    for row in rows:
        drawn.add_row(*row)
    return drawn


def _names(flag: str, text: str | None) -> tuple[Any, ...]:
    names = tuple(dict.fromkeys((text or "").lower().replace("-", "_").replace(",", " ").split()))
    if text is not None and not names:
        raise ConfigError(f"{flag} is empty. Give names with commas between them, or leave the flag out.")
    return names
