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
    """Fit and store a new model version, and make it the live one unless it is clearly worse.

    A version that is held back is stored, and the command exits 3 with its reasons and the `promote` command. With
    --no-promote it gives the same verdict, and exits 0. A killed run leaves the live version untouched.
    \f
    The two versions' cards hold out-of-fold figures, so neither is judged on rows that it learnt from. Their terms are
    the label, inputs, `decision`, cut-offs, budgets, `rounds`, and an incumbent's points and bounds. The new version is
    held back if it:

    - Has an AUC within two standard errors, or 0.03, of 0.5, where the live one is clearly better or is an incumbent.
    - Has an AUC with every product that is lower by three standard errors and by 0.03, on the same label with no input
      removed.
    - Has another selector whose policy's AUC is lower by as much, on the same terms, and saves under 10% of the bill.
    - Has under a fifth of the live version's sampled rows, and a lower AUC that may be 0.1 lower.
    - Raises the expected bill by over 10% with no gain to match, on the same terms and prices. With under a fifth of
      the rows, any rise counts.
    - Raises the expected bill by more than `gates.max_change`, with no `budget.average`.
    - Was certified on the same records as a version whose certificate has failed.
    - Changes a count's frequency or mean claim threefold, as when years become days. For a count, the Gini takes the
      AUC's place.

    A rise in the bill is ignored if it is within 5% of the price of the products in use, or 0.5% of the full bill, or
    within what another sample of the same size could bring by chance. An incumbent's predictions are not compared, as
    its certificate covers them.

    With `id` set, rows that are equal in every column that is read count once. Other rows of one id are all kept, and
    share a fold and a split. Repeats are looked for in the sample, so copies too rare to show there stay in the counts.
    A history whose ids repeat must have at least ten of them.
    """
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
    """Store a version that chooses its purchases for new prices or budgets, reusing what the live one learnt.

    New prices, budgets, `decision`, `rounds` or a new selector need no new fit. A new classifier or `fill` is refitted.
    If the history or the columns have changed, it says so and trains in full. It holds a version back as `train` does.
    """
    settings = options.read_config(config, overrides)
    store = ModelStore(options.required_path(settings, "model", model))
    _make_version(settings, history, store, store.open().bundle(), not no_promote, verbose)


def promote(
    version: Annotated[str, Argument(help="A stored version.")],
    model: options.ModelFolder = None,
    config: options.ConfigFile = None,
    overrides: options.Overrides = None,
) -> None:
    """Make a stored version the live one. This is also the rollback.

    The ledger carries over in both directions. After a rollback the newer version's config still runs, if its prices
    are the same.
    """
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
