"""The `compare` subcommand, which plays stored versions on one history: a champion, and one or more challengers."""

from __future__ import annotations

from typing import Annotated

from typer import Argument

from cate_spark.cli import options
from cate_spark.cli.console import say
from cate_spark.cli.evaluate import say_summary
from cate_spark.config.mapping import to_mapping
from cate_spark.errors import ConfigError
from cate_spark.registry.store import ModelStore
from cate_spark.storage.folder import Folder


def compare(
    versions: Annotated[
        list[str],
        Argument(metavar="V1 V2 [...]", help="Stored versions. The others are set against the first."),
    ],
    model: options.ModelFolder = None,
    history: options.HistoryTable = None,
    output: options.OutputFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    verbose: options.Verbose = False,
) -> None:
    """Play stored versions on one history, and show what each spends and loses, and who changes sides.

    It trains nothing, and writes results.csv and report.html. Give it records that no version was trained on.
    \f
    The versions must have learnt the same label, or all keep scorecards, or all keep rating plans. Given `decision`, a
    scorecard can also be compared with a model of two classes. One sample of the history is played, without the rows
    that any version cannot score in full.

    Each version has its own prices and rules, with `--config` and `--set` laid over the rules. `decision`, `pricing`,
    `audit_only`, `weight`, `random_sample` and an incumbent's `label` come from the config or the first version that
    has them, and `explore` only from the config. Where the bands differ, mistakes are priced by approval alone.
    Disagreement and leakage are against each version's own table, so a change of rates shows in who changes sides, and
    not in the saving.

    `results.csv` has a row for each `model_version`, with money per record:

    - `records`, `approval_rate`, `bad_rate`, `incomplete`, and `changed`, the share whose result differs from the first
      version's.
    - `spend`, and the losses that all the versions have, of `decision_loss`, `pricing_loss`, `missed_premium`,
      `log_loss`, `deviance`, `disagreement` and `leakage`.
    - `spend_change`, and likewise for each loss, which is the figure less the first version's. `saving` is the spend
      saved, plus the loss saved if that is money.

    The figures of the last two lines have 95% intervals, in columns that end in `_low` and `_high`.
    """
    if len(names := list(dict.fromkeys(versions))) < 2:
        raise ConfigError("Name two different versions or more, the champion first. `inspect` lists them.")
    from cate_spark.evaluation import comparison
    from cate_spark.report.comparison import comparison_page, summary
    from cate_spark.spark.tables import open_table

    settings = options.read_config(config, overrides)
    store = ModelStore(options.required_path(settings, "model", model))
    location = options.required_path(settings, "history", history)
    folder = Folder(options.required_path(settings, "output", output))
    stored = {version: version.model() for version in map(store.open, names)}
    specs = [each.spec for each in stored.values()]
    configured, contenders = settings.spec(specs[0]), []
    for version, own in stored.items():
        others = [
            configured.resolve(own.spec.priced_columns),
            *specs,
        ]  # whose product names the config may use
        operations = settings.operations_for(own.spec, to_mapping(own.spec, own.controls), others)
        contenders.append(comparison.Contender(version.name, own, operations, version.card().history))
    terms = comparison.shared_terms(contenders, configured)
    explore_share = operations.explore.share if operations.explore else 0.0

    folder.require_writable()
    with options.spark_work(verbose) as spark:
        named = [name for spec in (terms, *specs) for name in spec.named_columns]
        source = open_table(spark, location, list(dict.fromkeys(named)), operations.text)
        histories, notes = comparison.read_for_comparison(source, contenders, terms)
        found = comparison.compare(contenders, histories, terms, operations.gates, explore_share, notes)

    folder.write("results.csv", found.to_csv())
    folder.write("report.html", comparison_page(found))
    say_summary(summary(found))
    say(f"Wrote results.csv and report.html in {folder}")
