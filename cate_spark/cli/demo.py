"""The demo, which trains a policy on made-up records, runs the nightly job with it, and prints what it saved.

The lender's policy is a waterfall, which buys products (paid data, such as a bureau report) in rounds, and stops when
more would not pay. A night is one run of the `score` job, whose orders the demo itself answers in place of the vendors.
The full tour adds CATE, which buys one basket (set) of products for each cluster of applicants, retraining, and a
scorecard. The insurer's demo keeps a rating plan instead.
"""

from __future__ import annotations

import logging
import shlex
import sys
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from itertools import count
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text

from cate_spark.arrays import Flags, Floats, logit
from cate_spark.cli import demo_export, demo_insurer, demo_portfolio, options
from cate_spark.cli.console import facts, figures_table, say
from cate_spark.cli.inspect import CARD
from cate_spark.cli.monitor import read_runs, write_monitoring
from cate_spark.cli.train import save_with_card
from cate_spark.config.money import UNIT
from cate_spark.config.spec import EXPLORED, Spec
from cate_spark.config_file.config import Config, load_config
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.history import History
from cate_spark.data.prices import Prices
from cate_spark.evaluation import methods
from cate_spark.model.card import ModelBundle
from cate_spark.model.decide import simulate
from cate_spark.model.model import Model
from cate_spark.model.target import objective_for
from cate_spark.monitoring.collect import collect
from cate_spark.monitoring.monitor import monitor
from cate_spark.nightly.platform import Platform
from cate_spark.nightly.request import NightRequest
from cate_spark.nightly.run import run_night
from cate_spark.registry.store import ModelStore
from cate_spark.report.night import night_page
from cate_spark.report.presenter import presenter_for
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source, open_table
from cate_spark.storage.folder import Folder
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.training import pipeline
from cate_spark.training.trainer import trainer_for

HISTORY_ROWS, NEW_ROWS = 10_000, 20_000  # past loans to learn from, and new applications to score

_CONFIG, _HISTORY, _MODEL, _INCOMING, _RUNS = "config.yaml", "history.parquet", "model", "incoming", "runs"
_SCORECARD, _POINTS, _VENDORS = "scorecard", "points.csv", "vendors"
_RATING_PLAN, _PAGE = "relativities.csv", "report.html"
_LOOP, _OUTCOMES, _COLLECTED, _MONITORING = "loop", "outcomes.parquet", "history", "monitoring"

_EXPLORED_SHARE = 0.05  # drawn at random to buy every product, which gives unbiased training data
_FIRST_NIGHT = date(2025, 1, 6)
_EVERYTHING, _FIXED, _CATE, _WATERFALL = "Buy everything", "One fixed basket", "CATE", "Waterfall"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Purchases:
    """What one policy bought for the new applications, and what it then predicted."""

    bought: Flags  # a row for each product, and a column for each application
    prediction: Floats  # the probability of default, or the premium


class _Costs(NamedTuple):
    """The mean costs of one application."""

    spend: float  # on data
    decision_loss: float  # from bad loans that were made and good ones that were declined
    total: float


def run_demo(output: str, verbose: bool, full: bool = False) -> None:
    """Runs the lender's demo, with its files in `output`, and prints its results. `full` adds the longer tour."""
    folder = _empty_folder(Folder(output))
    folder.write(_CONFIG, demo_portfolio.CONFIG + demo_portfolio.WATERFALL)
    _write_parquet(folder, _HISTORY, demo_portfolio.credit_portfolio(HISTORY_ROWS, seed=0))
    applications = demo_portfolio.credit_portfolio(NEW_ROWS, seed=1, first_id=HISTORY_ROWS + 1)
    config = load_config(str(folder / _CONFIG))
    spec, tour, pages = config.spec(), list[RenderableType](), dict[str, Folder]()
    with options.spark_work(verbose) as spark:
        rivals = _train(spark, config, folder, with_cate=full)
        live, nights = _run_nights(spark, config, folder, folder / _MODEL, applications)
        results = {name: _simulate(model, applications) for name, model in rivals.items()}
        if full:
            tour += _buyers_section(results[_CATE].bought, live.bought, spec, applications)
            tour += _explore_and_retrain(spark, config, folder, applications)
            tour += _keep_scorecard(spark, folder / _SCORECARD, folder / _HISTORY, applications)
            pages["The scorecard's card"] = _card(folder / _SCORECARD)
            pages["Monitoring"] = folder / _LOOP / _MONITORING / _PAGE
    results[_WATERFALL] = live
    say(
        f"A lender can buy {len(spec.products)} products on each applicant. From {HISTORY_ROWS:,} made-up loans, "
        "cate_spark learnt a waterfall:",
        f"buy a little, score again, and buy more only where it pays. Then came {NEW_ROWS:,} new applications.",
        facts(nights),
        *_costs_section({name: _costs(result, spec, applications) for name, result in results.items()}),
        *tour,
        *_next_steps(folder, pages),
    )


def run_insurer_demo(output: str, verbose: bool) -> None:
    """Trains a model that keeps a rating plan, runs its nights on new quotes, and prints what it saved and missed."""
    folder = _empty_folder(Folder(output))
    folder.write(_RATING_PLAN, demo_insurer.RATING_PLAN)
    folder.write(_CONFIG, demo_insurer.config(str(folder / _RATING_PLAN)))
    _write_parquet(folder, _HISTORY, demo_insurer.quotes(HISTORY_ROWS, seed=0))
    quotes = demo_insurer.quotes(NEW_ROWS, seed=1, first_id=HISTORY_ROWS + 1)
    config = load_config(str(folder / _CONFIG))
    with options.spark_work(verbose) as spark:
        bundle = pipeline.train(_read_as_history(spark, folder / _HISTORY, config), config.operations.gates)
        model, keeping = _store_as_live(bundle, folder), config.overridden("keep_records=true")
        ordered, nights = _run_nights(spark, keeping, folder, folder / _MODEL, quotes, "premium")

    assert model.spec.pricing
    batch = _encode_for_model(model, quotes)
    full = model.classifier.logits(batch, batch.held)[:, 0]
    ways = {
        "Order every report": _Purchases(batch.held & model.encoder.needed[:, None], full),
        "Order none": _Purchases(~batch.held, model.classifier.logits(batch, ~batch.held)[:, 0]),
        _WATERFALL: ordered,
    }
    table = figures_table(["Cost per quote"], ["Spend", "Premium missed", "Total", "Leakage"])
    for name, way in ways.items():
        spend, error = model.prices.bill(way.bought).mean() / UNIT, np.abs(way.prediction - full).mean()
        missed, style = error * model.spec.pricing.fixed_conversion, "bold" if name == _WATERFALL else None
        amounts = (f"{each:.2f}" for each in (spend, missed, spend + missed))
        table.add_row(name, *amounts, f"{error / full.mean():.2%}", style=style)
    say(
        f"An insurer charges its filed rates exactly. From {HISTORY_ROWS:,} made-up motor quotes, cate_spark learnt",
        f"whose reports find more premium than they cost. Then came {NEW_ROWS:,} new quotes.",
        facts(nights),
        table,
        presenter_for(model, bundle.card).summary()["Certificate"],
        *_next_steps(folder, {}),
    )


def write_export(output: str, insurer: bool) -> None:
    """Writes the files that the lender or the insurer would start from, and lists them."""
    folder = _empty_folder(Folder(output))
    files = demo_export.insurer_files() if insurer else demo_export.lender_files()
    for path, content in files.items():
        parent, name = Folder.containing(str(folder / path))
        parent.write(name, content)
    listed = {name.partition("/")[0] for name in files}
    say(f"Wrote a made-up {'insurer' if insurer else 'lender'}'s files to {folder}")
    say(facts({name: text for name, text in demo_export.CONTENTS.items() if name in listed}))


def _empty_folder(output: Folder) -> Folder:
    """Returns `output` if it is empty, and otherwise a new subfolder, so that the demo overwrites nothing."""
    output.require_writable()
    if not output.names():
        return output
    return next(output / name for number in count(2) if not output.has(name := f"demo-{number}"))


def _train(spark: SparkSession, config: Config, folder: Folder, with_cate: bool) -> dict[str, Model]:
    """Stores a waterfall as the live version, after a CATE model if one is wanted. Returns its rivals, by name."""
    history, gates = _read_as_history(spark, folder / _HISTORY, config), config.operations.gates
    spec, state = history.spec, pipeline.fit_state(history, gates)
    plan = partial(trainer_for(spec).plan, state)
    rivals = {
        "Buy nothing": plan(methods.nothing(spec)).model,
        _EVERYTHING: plan(methods.everything(spec)).model,
        _FIXED: plan(methods.best_fixed_basket(spec)).model,
    }
    if with_cate:
        cate = config.overridden("selector=cate", "rounds=1").spec()
        rivals[_CATE] = _store_as_live(pipeline.train(replace(history, spec=cate), gates), folder)
    _store_as_live(pipeline.finish(state, spec), folder)
    return rivals


def _run_nights(
    spark: SparkSession,
    config: Config,
    folder: Folder,
    model: Folder,
    applications: pa.Table,
    column: str = "probability",
) -> tuple[_Purchases, dict[str, str]]:
    """Runs `score` nightly until nothing is ordered. Returns the purchases, and a line to print for each night.

    The applications come on the first night, and each vendor's file on the night after its orders. `column` is
    the one to keep of `predictions`.
    """
    config, lines = config.overridden("orders.carry_open=true"), {}
    spec = config.spec()
    ids, products = applications[spec.id_column], pa.array([product.name for product in spec.products])
    held, predicted = np.zeros((len(products), len(ids)), bool), np.empty(len(ids))
    new = applications.select([spec.id_column, *spec.free_columns])
    vendor_files: list[tuple[str, str]] = []
    for number in range(1, spec.rounds + 2):
        name, day = f"night-{number}", _FIRST_NIGHT + timedelta(number - 1)
        log.info("Night %d", number)
        incoming = _write_parquet(folder / _INCOMING, f"{name}.parquet", new if number == 1 else new[:0])
        request = NightRequest(
            config, incoming, str(model), str(folder / _RUNS), name, day, vendor_files=vendor_files
        )
        run = run_night(Platform.of(spark), request, night_page)
        orders = _read_parquet_folder(run.folder / "plans").filter(pc.field("action") == "order")
        predictions = _read_parquet_folder(run.folder / "predictions")
        held[_index_of_each(orders["product"], products), _index_of_each(orders[spec.id_column], ids)] = True
        own = predictions[column].cast(pa.float64()).to_numpy()
        predicted[_index_of_each(predictions[spec.id_column], ids)] = own
        bill, final = float(run.manifest["spend"]["total"]), run.manifest["statuses"]["final"]
        lines[name] = f"{len(orders):>6,} orders for {bill:>10,.2f}; {final:>6,} decisions become final"
        vendor_files = [
            (product, _write_parquet(folder / _VENDORS / product, f"{name}.parquet", answers))
            for product, answers in demo_portfolio.vendor_files(applications, spec, orders).items()
        ]
        if not vendor_files:
            break
    return _Purchases(held, predicted), lines


def _explore_and_retrain(
    spark: SparkSession, config: Config, demo: Folder, earlier: pa.Table
) -> list[RenderableType]:
    """Scores new applications, buying all products for a random few, and retrains on them. Returns what to print."""
    log.info("Now exploring, to learn from our own purchases")
    folder, live = demo / _LOOP, ModelStore(demo / _MODEL).open().model()
    config = config.overridden(f"explore.share={_EXPLORED_SHARE}", "keep_records=true")
    applications = demo_portfolio.credit_portfolio(NEW_ROWS, seed=2, first_id=HISTORY_ROWS + NEW_ROWS + 1)
    exploring, _ = _run_nights(spark, config, folder, demo / _MODEL, applications)
    runs, spec = read_runs(config, str(folder / _RUNS))
    _write_parquet(folder, _OUTCOMES, applications.select([spec.id_column, spec.label, *spec.audit_only]))
    outcomes = _open_spark_table(spark, folder / _OUTCOMES, config)
    write_monitoring(monitor(spark, runs, spec, outcomes), folder / _MONITORING)
    collected = collect(spark, runs, spec, outcomes, folder / _COLLECTED)
    history = _read_as_history(spark, folder / _COLLECTED, config.overridden(f"random_sample={EXPLORED}"))
    retrained = _store_as_live(pipeline.train(history, config.operations.gates), folder)

    prices = live.prices
    extra = (prices.bill(exploring.bought) - prices.bill(_simulate(live, applications).bought)).mean() / UNIT
    models = {"Full history": live, "Its own purchases": retrained}
    costs = {name: _costs(_simulate(model, earlier), spec, earlier) for name, model in models.items()}
    return [
        Text("Learning from its own purchases", "bold"),
        f"Of {collected.records:,} more applications, a random {collected.explored:,} bought everything, "
        f"which added {extra:.2f} to the mean spend.",
        "`collect` joined them all with their outcomes, and a new waterfall learnt from that alone.",
        _cost_table("Learnt from", costs),
    ]


def _keep_scorecard(
    spark: SparkSession, folder: Folder, history: Folder, applications: pa.Table
) -> list[RenderableType]:
    """Trains a model that buys only the data that the lender's scorecard needs to decide. Returns what to print."""
    log.info("Now keeping the lender's own scorecard")
    folder.write(_POINTS, demo_portfolio.points_table())
    folder.write(_CONFIG, demo_portfolio.incumbent_config(str(folder / _POINTS)))
    config = load_config(str(folder / _CONFIG))
    bundle = pipeline.train(_read_as_history(spark, history, config), config.operations.gates)
    model = _store_as_live(bundle, folder)

    batch = _encode_for_model(model, applications)
    final = simulate(model, batch)
    assert model.spec.bands
    differing = (final.decision != model.spec.bands.of(full_scores(model.encoder, batch))).mean()
    full_spend, spend = (model.prices.bill(held).mean() / UNIT for held in (batch.held, final.held))
    table = figures_table(["The scorecard decides"], ["Spend", "Decisions that differ"])
    table.add_row(_EVERYTHING, f"{full_spend:.2f}", "0.00%")
    table.add_row("Buy what matters", f"{spend:.2f}", f"{differing:.2%}", style="bold")
    return [
        Text("Keeping the lender's own scorecard", "bold"),
        "This needs no outcomes. It is certified that at most 1% of the decisions differ.",
        table,
    ]


def _store_as_live(bundle: ModelBundle, folder: Folder) -> Model:
    """Saves a new version, makes it the one that `score` uses, and returns its model."""
    store = ModelStore(folder / _MODEL)
    store.promote(save_with_card(store, bundle).name)
    return bundle.model


def _read_as_history(spark: SparkSession, table: Folder, config: Config) -> History:
    return read_history(_open_spark_table(spark, table, config), config.training_spec())


def _open_spark_table(spark: SparkSession, table: Folder, config: Config) -> Source:
    return open_table(spark, str(table), config.spec().named_columns, config.operations.text)


def _encode_for_model(model: Model, applications: pa.Table) -> EncodedBatch:
    cells = {name: applications[name].combine_chunks() for name in applications.column_names}
    return model.encoder.encode(cells, history=True)[0]


def _simulate(model: Model, applications: pa.Table) -> _Purchases:
    """Returns what the model would buy and predict, computed in memory and not by running `score`."""
    final = simulate(model, _encode_for_model(model, applications))
    return _Purchases(final.held, final.probabilities[:, 1])


def _costs(result: _Purchases, spec: Spec, applications: pa.Table) -> _Costs:
    """Returns the mean spend, decision loss and total cost of an application, given its true outcome."""
    labels, exposure = applications[spec.label].to_numpy(), applications[spec.exposure].to_numpy()
    losses = objective_for(spec).losses(logit(result.prediction)[:, None], labels) * exposure
    spend, loss = Prices.of(spec).bill(result.bought).mean() / UNIT, losses.mean()
    return _Costs(spend, loss, spend + loss)


def _cost_table(heading: str, costs: dict[str, _Costs]) -> Table:
    """Returns a table with a row of mean costs for each name. `heading` titles the column of names."""
    table = figures_table([heading], ["Spend", "Decision loss", "Total"])
    for name, amounts in costs.items():
        style = "bold" if name == _WATERFALL else None
        table.add_row(name, *(f"{each:.2f}" for each in amounts), style=style)
    return table


def _costs_section(costs: dict[str, _Costs]) -> Iterator[RenderableType]:
    """Yields a table of each policy's costs, and a sentence on what the waterfall saves."""
    yield _cost_table("Cost per application", costs)
    less = 1 - costs[_WATERFALL].spend / costs[_EVERYTHING].spend
    yield (
        f"The waterfall spends {less:.0%} less on data than buying everything. "
        "The decision loss is the cost of\nthe bad loans that were made, and of the good ones that were declined."
    )


def _buyers_section(
    cate: Flags, waterfall: Flags, spec: Spec, applications: pa.Table
) -> Iterator[RenderableType]:
    """Yields a table of the share of each segment that buys each product, under the two policies."""
    table = figures_table(["Product"], demo_portfolio.SEGMENTS)
    members = [pc.equal(applications["segment"], segment).to_numpy() for segment in demo_portfolio.SEGMENTS]
    for index, product in enumerate(spec.products):
        shares = (
            f"{cate[index, rows].mean():.0%} / {waterfall[index, rows].mean():4.0%}" for rows in members
        )
        table.add_row(product.name, *shares)
    yield Text("\nWho buys what", "bold")
    yield "The share of each segment, under CATE / the waterfall. Neither was told the segments."
    yield table


def _card(folder: Folder) -> Folder:
    return ModelStore(folder / _MODEL).open().folder / CARD


def _next_steps(folder: Folder, more_pages: dict[str, Folder]) -> Iterator[RenderableType]:
    """Yields the lines that end the demo: the pages to open, and the command to run next."""
    pages = {"What it buys for whom": _card(folder), "The first night": folder / _RUNS / "night-1" / _PAGE}
    yield Text("\nOpen in a browser", "bold")
    yield from (f"  {title:<21}  {page}" for title, page in (pages | more_pages).items())
    yield Text("Next, test the saving on held-out records. `demo --help` lists the other tours.", "bold")
    launcher = "./spark-submit.sh" if sys.argv[0].endswith("cate.py") else "cate-spark"
    config, history, output = (shlex.quote(str(folder / name)) for name in (_CONFIG, _HISTORY, "evaluation"))
    yield f"  {launcher} evaluate --config {config} --history {history} --output {output}"


def _index_of_each(values: pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(values, among).to_numpy()


def _write_parquet(folder: Folder, name: str, table: pa.Table) -> str:
    """Writes the table as a Parquet file, and returns its location."""
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream)
    folder.write(name, stream.getvalue().to_pybytes())
    return str(folder / name)


def _read_parquet_folder(folder: Folder) -> pa.Table:
    parts = (name for name in folder.names() if name.endswith(".parquet"))
    return pa.concat_tables(pq.read_table(pa.BufferReader(folder.read(name))) for name in parts)
