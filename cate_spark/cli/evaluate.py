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
    """Compare ways of buying data on held-out records, and write results.csv and report.html.

    It trains on part of the history and tests on the rest, and stores no model.
    \f
    A method is your config with a few keys overridden, so it runs the code that goes live. The methods of one split
    share its classifier, and each test record starts with nothing.

    - `observed` buys nothing but what a rule requires, and `everything` all that the rules allow.
    - `random` buys one random basket for everyone, in the mean of ten draws. `fixed` buys the one basket with the least
      out-of-fold loss, and `kbest` is CATE with one cluster.
    - `cate`, `ensemble`, `borderline` and `waterfall` are those selectors. `cate_i` is `cate` with `fill: mean`.
      `waterfall_1`, `waterfall_2` and `waterfall_3` set the `rounds`.
    - `adapt_lin` buys a sparse linear model's products, and everything where a linear gate says so. It keeps the
      per-record limits only on average, and cannot be stored.

    `borderline`, `waterfall` and `adapt_lin` need two classes, and with more `fixed` picks as `kbest` does. A count
    takes all but `cate_i`, `ensemble`, `borderline` and `adapt_lin`. An incumbent takes the waterfalls and
    `everything`, and each split certifies anew.

    The rules bind every method alike, and with `paths.model` so do those that `train` would inherit. A rule whose
    columns the history lacks is left out with a note, as is `max_age_days`. One that reads a priced column sees the
    history's value, which a new record may lack. Plans are made without regard to the rules, so a forbidden basket
    gives way to its fallbacks. The business case counts exploring, and the methods, the sweeps and `results.csv` leave
    it out.

    A split holds out the same share of every class, by a hash of the id and `seed`, and there may be 100. With
    `--out-of-time`, the latest `--test-share` of the records is cut into `--splits` periods, and each is tested after
    training on all that came before. That column holds dates, or numbers that sort as time does. Of a history larger
    than `sample_rows`, the sample is split.

    A sweep varies one limit and keeps the others:

    - `average` and `per_record` run from 5% to 100% of the full bill, and `max_products` from 1 to 64.
    - `max_disagreement` and `max_leakage` run from 0.25% to 5%, and a points table also gets 0. Each decision is then
      bounded alone, in rows such as `max_disagreement.approve`.

    The summary's "Bill for 90%" is the share of the full bill at which a method keeps 90% of what buying everything is
    worth, read off the first cost sweep.

    `results.csv` has a row for each `method`, `split`, `sweep` and `budget`, with money per record. `sweep` is `none`
    at the configured budgets, and `budget` is then the first that is set of `average`, `per_record` and `max_products`.

    - For classes it has `accuracy`, `recall`, `precision` and `f1` of `prediction`; `auc_roc`, `auc_pr` (the average
      precision), `log_loss` in nats and `calibration_error` over tenths of the records; and `spend`, `products` and
      `decision_loss`. With several classes, each figure is the mean of each class against the rest.
    - For a count it has `deviance`, `gini`, `actual_over_expected`, `spend`, `products` and `pricing_loss`.
    - For a scorecard it has `max_disagreement` in place of `budget`, and `spend`, `products`, `disagreement`,
      `incomplete`, and where changes have a price `cost_of_changes` and `net_saving`.
    - For a rating plan it has `max_leakage` in place of `budget`, and `spend`, `leakage`, `missed_premium`,
      `net_saving` and `incomplete`.

    The verdict sets the policy against buying nothing, buying everything, and the best fixed basket within the same
    budgets. With `decision`, it beats a rival if the whole 95% interval of the spend and loss saved is above zero. It
    has no lead if that saving is at most 1% of the rival's spend and loss, and at most 5% of the full bill. Without
    `decision`, it beats a rival if its log loss is lower, or its spend is lower and its log loss at most 1% higher. The
    intervals are percentiles of 1,000 paired bootstrap resamples of the test ids.
    """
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
