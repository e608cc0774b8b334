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
    """Play stored versions on one history, and show what each spends and loses, and who changes sides."""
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
