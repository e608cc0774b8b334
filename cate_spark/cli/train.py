"""The subcommands `train`, `replan` and `promote`, which store model versions and set the one that `score` uses."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from cate_spark.cli import options
from cate_spark.cli.console import facts, say
from cate_spark.cli.inspect import CARD
from cate_spark.config_file.config import Config
from cate_spark.errors import DataError
from cate_spark.model.card import ModelBundle
from cate_spark.registry.store import ModelStore, Version
from cate_spark.report.pages import model_page
from cate_spark.report.presenter import presenter_for

NoPromote = Annotated[
    bool, Option("--no-promote", help="Store the version, and leave the live one as it is.")
]


def train(
    history: options.HistoryTable = None,
    model: options.ModelFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    no_promote: NoPromote = False,
    verbose: options.Verbose = False,
) -> None:
    """Fit and store a new model version, and make it the live one unless it is clearly worse."""
    settings = options.read_config(config, overrides)
    store = ModelStore(options.required_path(settings, "model", model))
    _make_version(settings, history, store, None, not no_promote, verbose)


def replan(
    history: options.HistoryTable = None,
    model: options.ModelFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
    no_promote: NoPromote = False,
    verbose: options.Verbose = False,
) -> None:
    """Store a version that chooses its purchases for new prices or budgets, reusing what the live one learnt."""
    settings = options.read_config(config, overrides)
    store = ModelStore(options.required_path(settings, "model", model))
    _make_version(settings, history, store, store.open().bundle(), not no_promote, verbose)


def promote(
    version: Annotated[str, Argument(help="A stored version.")],
    model: options.ModelFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Make a stored version the live one. This is also the rollback."""
    store = ModelStore(options.required_path(options.read_config(config, overrides), "model", model))
    before = store.live_version()
    store.promote(version)
    say(f"Version {version} is live" + (f", in place of {before}." if before not in (None, version) else "."))


def save_with_card(store: ModelStore, bundle: ModelBundle) -> Version:
    """Stores the model as a new version, with its model card (an HTML report), and returns that version."""
    return store.save(bundle, {CARD: model_page(bundle.model, bundle.card)})


def _make_version(
    settings: Config,
    history_flag: str | None,
    store: ModelStore,
    stored: ModelBundle | None,
    goes_live: bool,
    verbose: bool,
) -> None:
    """Trains and stores a version. Given `stored`, it reuses that model's fit and only chooses what to buy anew."""
    from cate_spark.evaluation.rules import read_under_rules
    from cate_spark.spark.tables import open_table
    from cate_spark.training import pipeline, promotion

    location = options.required_path(settings, "history", history_flag)
    spec, text = settings.training_spec(stored.model.spec if stored else None), settings.operations.text
    store.folder.require_writable()
    with options.spark_work(verbose) as spark:
        live = stored or promotion.live_bundle(store)
        source = open_table(spark, location, spec.named_columns, text)
        spec = spec.resolve(source.columns)
        operations = settings.operations_after(live.model if live else None, spec)
        history, gates = read_under_rules(source, spec, operations.controls), operations.gates
        bundle = pipeline.train(history, gates, stored)
        bundle = promotion.with_uses_counted(promotion.with_controls(bundle, operations.controls), store)
        objections = promotion.objections(bundle, store, live, gates, history)
    explore_share = operations.explore.share if operations.explore else None
    bundle = replace(bundle, card=replace(bundle.card, explore_share=explore_share))
    store_and_announce(store, bundle, goes_live, objections)


def store_and_announce(
    store: ModelStore, bundle: ModelBundle, live: bool, objections: Sequence[str] = ()
) -> None:
    """Stores and summarises the version. If `live`, promotes it, or raises DataError if there are `objections`."""
    from cate_spark.training.promotion import held_back

    version = save_with_card(store, bundle)
    if is_live := live and not objections:
        store.promote(version.name)
    say(
        f"Version {version.name} is {'live' if is_live else 'stored, and not live'}.",
        facts(presenter_for(bundle.model, bundle.card).summary()),
        f"The model's card: {version.folder / CARD}",
    )
    if objections and live:
        raise DataError(held_back(version.name, store, objections))
    if objections:
        say(held_back(version.name, store, objections))
