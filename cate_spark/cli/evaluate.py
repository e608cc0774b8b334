"""The `evaluate` subcommand, which compares ways of buying data by their spend and accuracy on held-out records."""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import replace
from typing import Annotated, Any

from rich.table import Table
from typer import Option

from cate_spark.cli import options
from cate_spark.cli.console import figures_table, say
from cate_spark.errors import ConfigError
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import METHODS
from cate_spark.registry.store import ModelStore
from cate_spark.report.formats import TextTable
from cate_spark.report.presenter import presenter_for
from cate_spark.storage.folder import Folder

_METHODS_HELP = (
    f"The ways of buying data to compare: any of {', '.join(METHODS)}. The default is the config's `selector` and "
    "three baselines: observed (buy nothing), fixed (buy the same products for everyone) and everything. If the "
    "config keeps your own model (`incumbent`), the default is waterfall,everything."
)
_SWEEP_HELP = (
    "The budgets to test at a range of values: average, per_record or max_products. The default is average and "
    "max_products. If the config keeps your own model (`incumbent`), the only choice is max_disagreement, the share "
    "of that model's decisions that may change; or, for a rating plan, max_leakage."
)


def evaluate(
    history: options.HistoryTable = None,
    output: options.OutputFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    methods: Annotated[str | None, Option(metavar="A,B", help=_METHODS_HELP)] = None,
    splits: Annotated[
        int | None, Option(metavar="N", help="How many test splits: by default 3, or 1 with --out-of-time.")
    ] = None,
    sweep: Annotated[str | None, Option(metavar="A,B", help=_SWEEP_HELP)] = None,
    no_sweep: Annotated[bool, Option("--no-sweep", help="Test at the configured budgets only.")] = False,
    test_share: Annotated[
        float, Option(metavar="SHARE", help="The share of the records that is held out.")
    ] = Experiment.test_share,
    out_of_time: Annotated[
        str | None, Option(metavar="COLUMN", help="Hold out the latest records, by this date column.")
    ] = None,
    random_prices: Annotated[
        bool,
        Option("--random-prices", help="Replace each product's price with a random one from 0 to 1."),
    ] = False,
    records_per_year: Annotated[
        str | None, Option(metavar="N", help="Also report the costs and savings a year, at this volume.")
    ] = None,
    verbose: options.Verbose = False,
) -> None:
    """Compare ways of buying data on held-out records, and write results.csv and report.html."""
    settings = options.read_config(config, overrides)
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
    default_splits = 1 if out_of_time else Experiment.splits
    experiment = Experiment(
        methods=_parse_names("--methods", methods) or evaluator.default_methods(spec),
        sweeps=() if no_sweep else _parse_names("--sweep", sweep) or evaluator.default_sweeps,
        splits=default_splits if splits is None else splits,
        test_share=test_share,
        date_column=out_of_time,
        random_prices=random_prices,
        records_per_year=None if records_per_year is None else _parse_volume(records_per_year),
    )
    location = options.required_path(settings, "history", history)
    folder = Folder(options.required_path(settings, "output", output))
    folder.require_writable()
    evaluator.check_experiment(experiment)
    with options.spark_work(verbose) as spark:
        source = open_table(spark, location, spec.named_columns, operations.text)
        spec = experiment.resolve(spec, source.columns)
        # Rules say which records may buy each product. As in `train`, the live model's rules also apply.
        live = live_bundle(ModelStore(settings.paths.model)) if settings.paths.model else None
        operations = settings.operations_after(live.model if live else None, spec)
        explore_share = operations.explore.share if operations.explore else 0.0
        experiment = replace(experiment, explore_share=explore_share, nightly_cap=operations.nightly_cap)
        rules = rules_for_history(source, spec, operations)
        records = run.read_for_evaluation(source, spec, experiment, rules)
        evaluation = run.evaluate(records, operations.gates, experiment, rules)

    folder.write("results.csv", evaluation.to_csv())
    summary = presenter_for(evaluation.model, evaluation.card).evaluation_summary(evaluation)
    say(evaluation.splitting, *evaluation.notes)
    say_summary(summary)
    folder.write("report.html", evaluation_page(evaluation))
    say(f"Wrote results.csv and report.html in {folder}")


def say_summary(parts: Iterable[str | TextTable]) -> None:
    """Prints a report's paragraphs and tables."""
    say(*(_as_terminal_table(part) if isinstance(part, TextTable) else part for part in parts))


def _parse_volume(text: str) -> int:
    """Returns the whole number in --records-per-year, which may have separators between its thousands."""
    if not re.fullmatch(r"[1-9]\d{0,11}|[1-9]\d{0,2}([,_ ]\d{3}){1,3}", text.strip()):
        raise ConfigError(
            f"--records-per-year must be a whole number above zero, such as 250000 (it is {text!r})."
        )
    return int(re.sub(r"\D", "", text))


def _as_terminal_table(table: TextTable) -> Table:
    headings, *rows = table.rows
    drawn = figures_table(headings[:1], headings[1:], rows)
    drawn.caption = table.caption
    return drawn


def _parse_names(flag: str, text: str | None) -> tuple[Any, ...]:
    """Returns the distinct names in a flag's comma-separated value, or () if the flag was left out."""
    names = tuple(dict.fromkeys((text or "").lower().replace("-", "_").replace(",", " ").split()))
    if text is not None and not names:
        raise ConfigError(f"{flag} is empty. Give names with commas between them, or leave the flag out.")
    return names
