"""The whole product in one command, on a made-up portfolio whose vendors we play ourselves."""

from __future__ import annotations

import logging
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from datetime import date, timedelta
from functools import partial
from itertools import count
from typing import TYPE_CHECKING, Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from rich import box
from rich.console import RenderableType
from rich.table import Table
from rich.text import Text
from typer import Option

from cate_spark.arrays import Flags, Floats, logit
from cate_spark.cli import demo_portfolio
from cate_spark.cli.console import say
from cate_spark.cli.inspect import CARD, facts
from cate_spark.cli.monitor import read_runs, write_monitoring
from cate_spark.cli.options import Verbose, spark_work
from cate_spark.cli.train import save_with_card
from cate_spark.config.money import UNIT
from cate_spark.config.spec import EXPLORED, Spec
from cate_spark.config_file.config import Config, load_config
from cate_spark.data.encoder import Encoded
from cate_spark.data.prices import Prices
from cate_spark.model.decide import simulate
from cate_spark.model.model import Model
from cate_spark.model.target import objective_for
from cate_spark.registry.store import ModelStore
from cate_spark.storage.folder import Folder

if TYPE_CHECKING:
    from pyspark.sql import SparkSession

    from cate_spark.data.history import History
    from cate_spark.spark.tables import Source

HISTORY_ROWS, NEW_ROWS = 10_000, 20_000

_CONFIG, _HISTORY, _MODEL, _INCOMING, _RUNS = "config.yaml", "history.parquet", "model", "incoming", "runs"
_WATERFALL = "selector: waterfall           # buy more only where it could change the decision\nrounds: 2\n"
_SCORECARD, _POINTS = "scorecard", "points.csv"
_LOOP, _OUTCOMES, _COLLECTED, _MONITORING = "loop", "outcomes.parquet", "history", "monitoring"
_VENDORS = "vendors"
_EXPLORED_SHARE = 0.05
_FIRST_NIGHT = date(2025, 1, 6)
_EVERYTHING, _FIXED, _CATE, _LIVE = "Buy everything", "One fixed basket", "CATE", "Waterfall"

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Result:
    """What one way of buying did for the new applications."""

    bought: Flags  # [product, record]
    probability: Floats


def demo(
    output: Annotated[str, Option("--output", metavar="DIR", help="Where the files go.")] = "cate-demo",
    verbose: Verbose = False,
) -> None:
    """Train on a made-up credit portfolio, play its nights through, and show the saving."""
    Folder(output).require_writable()
    folder = _empty_folder(Folder(output))
    folder.write(_CONFIG, demo_portfolio.CONFIG + _WATERFALL)
    _write(folder, _HISTORY, demo_portfolio.credit_portfolio(HISTORY_ROWS, seed=0))
    applications = demo_portfolio.credit_portfolio(NEW_ROWS, seed=1, first_id=HISTORY_ROWS + 1)
    config = load_config(str(folder / _CONFIG))
    with spark_work(verbose) as spark:
        rivals = _train(spark, config, folder)
        live, nights = _play_nights(spark, config, folder, folder / _MODEL, applications)
        loop = _close_loop(spark, config, folder, applications)
        kept = _keep_scorecard(spark, folder / _SCORECARD, folder / _HISTORY, applications)
    results = {name: _simulate(model, applications) for name, model in rivals.items()} | {_LIVE: live}
    say(*_saving(results, config.spec(), applications), *_buyers(results, config.spec(), applications))
    say(Text("The waterfall's nights", "bold"), facts(nights), *loop, *kept, *_next_steps(folder))


def _empty_folder(output: Folder) -> Folder:
    """The demo deletes and overwrites nothing, so in a folder that is in use it takes a new subfolder."""
    if not output.names():
        return output
    return next(output / name for number in count(2) if not output.has(name := f"demo-{number}"))


def _train(spark: SparkSession, config: Config, folder: Folder) -> dict[str, Model]:
    """Stores CATE, then the waterfall as the live version. Gives back the waterfall's rivals."""
    from cate_spark.evaluation import methods
    from cate_spark.training import pipeline
    from cate_spark.training.trainer import trainer_for

    spec, operations = config.overridden("selector=cate", "rounds=1").spec(), config.operations
    history = replace(_history(spark, folder / _HISTORY, config), spec=spec)
    state = pipeline.fit_state(history, operations.gates)
    cate = pipeline.finish(state, spec)
    log.info("Replanning as a waterfall of two rounds")
    waterfall = pipeline.train(replace(history, spec=config.spec()), operations.gates, cate)
    store = ModelStore(folder / _MODEL)
    save_with_card(store, cate)
    store.promote(save_with_card(store, waterfall).name)

    plan = partial(trainer_for(spec).plan, state)
    return {
        "Buy nothing": plan(methods.nothing(spec)).model,
        _EVERYTHING: plan(methods.everything(spec)).model,
        _FIXED: plan(methods.best_fixed_basket(spec)).model,
        _CATE: cate.model,
    }


def _play_nights(
    spark: SparkSession, config: Config, folder: Folder, model: Folder, applications: pa.Table
) -> tuple[_Result, dict[str, str]]:
    """The applications come once, and a vendor's file the night after its orders. Also gives a line on each night."""
    from cate_spark.nightly.platform import Platform
    from cate_spark.nightly.run import NightRequest, run_night
    from cate_spark.report.night import night_page

    spec, lines, config = config.spec(), {}, config.overridden("orders.carry_open=true")
    ids, products = applications[spec.id_column], pa.array([product.name for product in spec.products])
    held, probability = np.zeros((len(products), len(ids)), bool), np.empty(len(ids))
    new, vendor_files = applications.select([spec.id_column, *spec.free_columns]), list[tuple[str, str]]()
    for number in range(1, spec.rounds + 2):
        name, day = f"night-{number}", _FIRST_NIGHT + timedelta(number - 1)
        log.info("Night %d", number)
        incoming = _write(folder / _INCOMING, f"{name}.parquet", new if number == 1 else new[:0])
        request = NightRequest(
            config, incoming, str(model), str(folder / _RUNS), name, day, vendor_files=vendor_files
        )
        run = run_night(Platform.of(spark), request, night_page)
        orders, predictions = (
            _read(run.folder / "plans").filter(pc.field("action") == "order"),
            _read(run.folder / "predictions"),
        )
        held[_places(orders["product"], products), _places(orders[spec.id_column], ids)] = True
        probability[_places(predictions[spec.id_column], ids)] = predictions["probability"].to_numpy()
        bill, final = float(run.manifest["spend"]["total"]), run.manifest["statuses"]["final"]
        lines[name] = f"{len(orders):>6,} orders for {bill:>10,.2f}; {final:>6,} decisions become final"
        vendor_files = [
            (product, _write(folder / _VENDORS / product, f"{name}.parquet", answers))
            for product, answers in demo_portfolio.vendor_files(applications, spec, orders).items()
        ]
        if not vendor_files:
            break
    return _Result(held, probability), lines


def _close_loop(spark: SparkSession, config: Config, demo: Folder, earlier: pa.Table) -> list[RenderableType]:
    """Explores on more applications, and trains on their purchases alone. Gives what to print of it."""
    from cate_spark.monitoring.collect import collect
    from cate_spark.monitoring.monitor import monitor
    from cate_spark.training import pipeline

    log.info("Now exploring, to learn from our own purchases")
    folder, live = demo / _LOOP, ModelStore(demo / _MODEL).open().model()
    config = config.overridden(f"explore.share={_EXPLORED_SHARE}", "keep_records=true")
    applications = demo_portfolio.credit_portfolio(NEW_ROWS, seed=2, first_id=HISTORY_ROWS + NEW_ROWS + 1)
    exploring, _ = _play_nights(spark, config, folder, demo / _MODEL, applications)
    runs, spec = read_runs(config, str(folder / _RUNS))
    _write(folder, _OUTCOMES, applications.select([spec.id_column, spec.label, *spec.audit_only]))
    outcomes = _open(spark, folder / _OUTCOMES, config)
    write_monitoring(monitor(spark, runs, spec, outcomes), folder / _MONITORING)
    collected = collect(spark, runs, spec, outcomes, folder / _COLLECTED)
    history = _history(spark, folder / _COLLECTED, config.overridden(f"random_sample={EXPLORED}"))
    bundle, store = pipeline.train(history, config.operations.gates), ModelStore(folder / _MODEL)
    store.promote(save_with_card(store, bundle).name)

    prices = live.prices
    extra = (prices.bill(exploring.bought) - prices.bill(_simulate(live, applications).bought)).mean() / UNIT
    table = _table(["Learnt from"], ["Spend", "Decision loss", "Total"])
    for name, model in {"Full history": live, "Its own purchases": bundle.model}.items():
        spend, loss = _costs(_simulate(model, earlier), spec, earlier)
        table.add_row(name, *(f"{amount:.2f}" for amount in (spend, loss, spend + loss)))
    return [
        Text("\nLearning from its own purchases", "bold"),
        f"Of {collected.records:,} more applications, a random {collected.explored:,} bought everything, "
        f"which added {extra:.2f} to the mean spend.",
        "`collect` joined them all with their outcomes, and a new waterfall learnt from that alone.",
        table,
    ]


def _keep_scorecard(
    spark: SparkSession, folder: Folder, history: Folder, applications: pa.Table
) -> list[RenderableType]:
    """Trains a second model, around the lender's own scorecard. Gives what to print of it."""
    from cate_spark.targets.scorecard.estimator import full_scores
    from cate_spark.training import pipeline

    log.info("Now keeping the lender's own scorecard")
    folder.write(_POINTS, demo_portfolio.points_table())
    folder.write(_CONFIG, demo_portfolio.incumbent_config(str(folder / _POINTS)))
    config = load_config(str(folder / _CONFIG))
    bundle = pipeline.train(_history(spark, history, config), config.operations.gates)
    spec, store = bundle.model.spec, ModelStore(folder / _MODEL)
    store.promote(save_with_card(store, bundle).name)

    model, batch = bundle.model, _encoded(bundle.model, applications)
    final = simulate(model, batch)
    assert spec.bands
    differing = (final.decision != spec.bands.of(full_scores(model.encoder, batch))).mean()
    table = _table(["The scorecard decides"], ["Spend", "Decisions that differ"])
    table.add_row(_EVERYTHING, f"{model.prices.bill(batch.held).mean() / UNIT:.2f}", "0.00%")
    table.add_row(
        "Buy what matters",
        f"{model.prices.bill(final.held).mean() / UNIT:.2f}",
        f"{differing:.2%}",
        style="bold",
    )
    return [
        Text("\nKeeping the lender's own scorecard", "bold"),
        "This needs no outcomes. It is certified that at most 1% of the decisions differ.",
        table,
    ]


def _open(spark: SparkSession, table: Folder, config: Config) -> Source:
    from cate_spark.spark.tables import open_table

    return open_table(spark, str(table), config.spec().named_columns, config.operations.text)


def _history(spark: SparkSession, table: Folder, config: Config) -> History:
    from cate_spark.spark.history import read_history

    return read_history(_open(spark, table, config), config.training_spec())


def _encoded(model: Model, applications: pa.Table) -> Encoded:
    cells = {name: applications[name].combine_chunks() for name in applications.column_names}
    return model.encoder.encode(cells, history=True)[0]


def _simulate(model: Model, applications: pa.Table) -> _Result:
    final = simulate(model, _encoded(model, applications))
    return _Result(final.held, final.probabilities[:, 1])


def _costs(result: _Result, spec: Spec, applications: pa.Table) -> tuple[float, float]:
    """The mean spend, and the mean decision loss."""
    labels, exposure = applications[spec.label].to_numpy(), applications[spec.exposure].to_numpy()
    losses = objective_for(spec).losses(logit(result.probability)[:, None], labels) * exposure
    return Prices.of(spec).bill(result.bought).mean() / UNIT, losses.mean()


def _saving(results: dict[str, _Result], spec: Spec, applications: pa.Table) -> Iterator[RenderableType]:
    table, spends, totals = _table(["Policy"], ["Spend", "Decision loss", "Total"]), {}, {}
    for name, result in results.items():
        spends[name], loss = _costs(result, spec, applications)
        totals[name] = spends[name] + loss
        amounts = (f"{amount:.2f}" for amount in (spends[name], loss, totals[name]))
        table.add_row(name, *amounts, style="bold" if name == _LIVE else None)

    yield Text("\nCost per application", "bold")
    yield f"Learnt from {HISTORY_ROWS:,} made-up loans, and measured on {NEW_ROWS:,} others."
    yield "Spend is on data; decision loss is on bad loans made and good ones declined."
    yield table
    for rival, words in {_EVERYTHING: "buying everything", _FIXED: "the best fixed basket"}.items():
        yield (
            f"Against {words}, the waterfall spends {1 - spends[_LIVE] / spends[rival]:.0%} less "
            f"and saves {totals[rival] - totals[_LIVE]:.2f} in all."
        )


def _buyers(results: dict[str, _Result], spec: Spec, applications: pa.Table) -> Iterator[RenderableType]:
    table = _table(["Product"], list(demo_portfolio.SEGMENTS))
    members = [pc.equal(applications["segment"], segment).to_numpy() for segment in demo_portfolio.SEGMENTS]
    for index, product in enumerate(spec.products):
        shares = [[results[name].bought[index, rows].mean() for name in (_CATE, _LIVE)] for rows in members]
        table.add_row(product.name, *(f"{cate:.0%} / {waterfall:4.0%}" for cate, waterfall in shares))
    yield Text("\nWho buys what", "bold")
    yield "The share of each segment, under CATE / the waterfall. Neither was told the segments."
    yield table


def _next_steps(folder: Folder) -> Iterator[RenderableType]:
    def at(name: str) -> str:
        return shlex.quote(str(folder / name))

    yield Text("Open in a browser", "bold")
    yield f"  {ModelStore(folder / _MODEL).open().folder / CARD}"
    yield f"  {ModelStore(folder / _SCORECARD / _MODEL).open().folder / CARD}"
    yield f"  {folder / _RUNS / 'night-1' / 'report.html'}"
    yield f"  {folder / _LOOP / _MONITORING / 'report.html'}"
    yield Text("\nGo on with any of these, after ./spark-submit.sh or cate-spark", "bold")
    inputs = f"--config {at(_CONFIG)} --history {at(_HISTORY)}"
    yield f"  inspect --model {at(_MODEL)}"
    yield f"  replan {inputs} --model {at(_MODEL)} --set budget.average=2"
    yield f"  evaluate {inputs} --output {at('evaluation')}"


def _table(names: list[str], numbers: list[str]) -> Table:
    table = Table(*names, box=box.SIMPLE_HEAD)
    for heading in numbers:
        table.add_column(heading, justify="right")
    return table


def _places(values: pa.ChunkedArray, among: pa.Array | pa.ChunkedArray) -> np.ndarray:
    return pc.index_in(values, among).to_numpy()


def _write(folder: Folder, name: str, table: pa.Table) -> str:
    stream = pa.BufferOutputStream()
    pq.write_table(table, stream)
    folder.write(name, stream.getvalue().to_pybytes())
    return str(folder / name)


def _read(folder: Folder) -> pa.Table:
    parts = (name for name in folder.names() if name.endswith(".parquet"))
    return pa.concat_tables(pq.read_table(pa.BufferReader(folder.read(name))) for name in parts)
