"""The whole of `score`, beside a copy of its input, the usual way to write it, and itself."""

from __future__ import annotations

import json
import statistics
from dataclasses import replace
from decimal import Decimal
from functools import partial
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import cate_spark
from benchmarks.bench import Bench, run_date
from benchmarks.timing import Prepared, Work, on_one_core, race, ratio, require, timed, untimed
from benchmarks.usual_night import UsualNight

_WARM_UP_ROWS = 500_000  # more than one bucket, so that Spark's part of a night is warmed up too
_LEDGERS = {1: "empty ledger", 2: "every order pending"}  # by night


def score(bench: Bench, rows: int) -> None:
    """Two nights beside a Parquet copy, and the first beside MLlib with LightGBM, on a path and on a URL."""
    incoming, warm_up = bench.incoming(rows), bench.incoming(min(rows, _WARM_UP_ROWS))
    usual = UsualNight(bench.spark, bench.model(), run_date(1))
    # Only Spark can open this URL, though it leads to the same disk.
    bench.spark.conf.set("fs.viewfs.mounttable.benchmark.link./disk", "file:///")
    stores = {"path": bench, "URL": replace(bench, root="viewfs://benchmark/disk", output_name="runs-url")}

    def turns(table: Path) -> dict[str, Work | Prepared]:
        sides: dict[str, Work | Prepared] = {}
        for store, side in stores.items():
            sides[f"score, {_LEDGERS[1]}, {store}"] = side.first_night(table)
            sides[f"score, {_LEDGERS[2]}, {store}"] = partial(side.night, table, 2)
            sides[f"Parquet copy, {store}"] = side.copy(table)
        return sides

    untimed(*turns(warm_up).values())
    sides = turns(incoming)
    seconds = dict(zip(sides, race(sides), strict=True))
    # The rival comes last, or its import of LightGBM would count towards the memory of our workers.
    usual.run(str(warm_up), str(bench.emptied("usual")))
    for store, side in stores.items():
        rival = partial(usual.run, side.location(incoming), side.location(bench.emptied("usual")))
        seconds[f"rival, {store}"] = timed(f"MLlib and LightGBM, {store}", rival)
        _require_same_tables(bench.spark, side.run_folder(1), bench.folder / "usual")
    for store in stores:
        first, pending = (seconds[f"score, {ledger}, {store}"] for ledger in _LEDGERS.values())
        ratio(f"score / copy, {_LEDGERS[1]}, {store}", first / seconds[f"Parquet copy, {store}"])
        ratio(f"score / copy, {_LEDGERS[2]}, {store}", pending / seconds[f"Parquet copy, {store}"])
        ratio(f"MLlib and LightGBM / score, {store}", seconds[f"rival, {store}"] / first)


def cap(bench: Bench, rows: int) -> None:
    """A first night under a cap of half its bill, beside the same night with no cap and a Parquet copy."""
    bench.model()
    incoming, warm_up = bench.incoming(rows), bench.incoming(min(rows, _WARM_UP_ROWS))

    def turns(table: Path) -> dict[str, Prepared]:
        half = _bill(bench.night(table)) / 2
        return {
            "score, no cap": bench.first_night(table),
            "score, capped at half the bill": bench.first_night(table, f"--set=budget.nightly={half:.2f}"),
            "Parquet copy": bench.copy(table),
        }

    untimed(*turns(warm_up).values())
    sides = turns(incoming)
    whole_bill = _bill(bench.run_folder(1))
    uncapped, capped, copy = race(sides)
    print(f"  the capped night spent {_bill(bench.run_folder(1)):,.2f} of {whole_bill:,.2f}")
    ratio("score / copy, no cap", uncapped / copy)
    ratio("score / copy, capped", capped / copy)
    ratio("copies that the cap adds", (capped - uncapped) / copy)


def incumbent(bench: Bench, rows: int) -> None:
    """Nights with a points table of every column, beside those of a waterfall with boosted trees."""
    sides = {
        "boosted trees": replace(
            bench, model_name="waterfall", keys={"selector": "waterfall", "rounds": 3, "budget": None}
        ),
        "an incumbent": replace(
            bench, model_name="incumbent", keys=bench.portfolio.incumbent(bench.folder / "points.csv")
        ),
    }
    for name, side in sides.items():
        side.model()
        manifest = json.loads((side.night(bench.incoming(_WARM_UP_ROWS)) / "manifest.json").read_text())
        print(f"  {name}: {manifest['actions']['order'] / _WARM_UP_ROWS:.2f} orders a record")
    nights = {"with nothing to order": bench.history(rows), "each with its own orders": bench.incoming(rows)}
    for kind, incoming in nights.items():
        trees, points = race({name: side.first_night(incoming) for name, side in sides.items()})
        ratio(f"an incumbent / boosted trees, {kind}", points / trees)


def claims(bench: Bench, rows: int) -> None:
    """Nights that predict a claim frequency, beside nights that predict a class, under one average budget."""
    shared: dict[str, object] = {"decision": None, "budget": {"average": 2}, "rounds": 2}
    labels = {"classes": "defaulted", "counts": {"column": "defaulted", "kind": "count"}}
    for selector in ("cate", "waterfall"):
        sides = {
            kind: replace(
                bench, model_name=f"{kind}-{selector}", keys=shared | {"label": label, "selector": selector}
            )
            for kind, label in labels.items()
        }
        for side in sides.values():
            side.model()
            side.night(bench.incoming(min(rows, _WARM_UP_ROWS)))
        incoming = bench.incoming(rows)
        classes, counts = race(
            {f"{kind}, {selector}": side.first_night(incoming) for kind, side in sides.items()}
        )
        ratio(f"counts / classes, {selector}", counts / classes)


def reasons(bench: Bench, rows: int) -> None:
    """A night that gives reasons to a fifth of its records, beside the same night with none."""
    incoming, new = bench.history(rows), bench.portfolio.records(20_000, first_id=rows).to_pandas()
    bench.model()
    cutoff = cate_spark.load(bench.folder / "model").predict(new).probability.quantile(0.8)
    keys: dict[str, object] = {"bands": {"labels": ["approve", "decline"], "cutoffs": [float(cutoff)]}}
    sides = {
        "no reasons": replace(bench, model_name="bands", keys=keys),
        "four reasons": replace(bench, model_name="reasons", keys=keys | {"reasons": 4}),
    }
    for side in sides.values():
        side.model()
        run = side.night(bench.history(_WARM_UP_ROWS))
    unexplained = pq.read_table(run / "predictions")["reason_1"].null_count
    print(f"  {1 - unexplained / _WARM_UP_ROWS:.0%} of the records get reasons")
    without, with_reasons = race({name: side.first_night(incoming) for name, side in sides.items()})
    ratio("four reasons / none", with_reasons / without)


def growth(bench: Bench, rows: int) -> None:
    """Two nights of a tenth of the rows, then two of them all. Only one ledger is on disk at a time."""
    bench.model()
    for night in _LEDGERS:
        bench.night(bench.incoming(min(rows, _WARM_UP_ROWS)), night)
    seconds = {}
    for size, (night, ledger) in product((rows // 10, rows), _LEDGERS.items()):
        incoming, jobs = bench.incoming(size), bench.jobs_so_far()
        work = bench.first_night(incoming) if night == 1 else partial(bench.night, incoming, night)
        seconds[size, night] = timed(f"{size:,} rows, {ledger}", work)
        run = bench.run_folder(night)
        predictions = pq.ParquetDataset(run / "predictions")
        require(sum(file.count_rows() for file in predictions.fragments) == size, "the number of rows")
        written = sum(file.stat().st_size for file in run.rglob("*.parquet"))
        print(f"    {bench.jobs_so_far() - jobs} Spark jobs, {written / 1e9:.2f} GB of tables")
    bench.emptied(bench.output_name)
    for night, ledger in _LEDGERS.items():
        ratio(f"ten times the rows / a tenth, {ledger}", seconds[rows, night] / seconds[rows // 10, night])


def cores(bench: Bench, rows: int) -> None:
    """A night and a Parquet copy, on all cores and with the same processes held to one. It needs Linux."""
    bench.model()
    bench.night(bench.incoming(_WARM_UP_ROWS))
    untimed(bench.copy(bench.incoming(_WARM_UP_ROWS)))
    incoming = bench.incoming(rows)
    for name, side in {"score": bench.first_night(incoming), "Parquet copy": bench.copy(incoming)}.items():
        held = replace(side, work=on_one_core()(side.work))
        on_one, on_all = race({f"{name}, one core": held, f"{name}, all cores": side})
        ratio(f"{name}, one core / all", on_one / on_all)


def nights(bench: Bench, rows: int) -> None:
    """The same accounts for thirty nights. Nobody answers, so their orders go on expiring and being retried."""
    bench.model()
    incoming = bench.incoming(rows)
    seconds = [timed(f"score, night {n}", partial(bench.night, incoming, n)) for n in range(1, 31)]
    ratio("night 30 / night 3", seconds[29] / seconds[2])
    # This account has rows in every run, at the end of its files, which is the most that `explain` can have to read.
    id_ = bench.spark.read.parquet(str(bench.run_folder(1) / "plans")).tail(1)[0].id
    explain = ["explain", id_, "--runs", bench.folder / bench.output_name]
    in_session = race({"explain": partial(bench.verb, *explain)})[0]
    ratio("explain / the median night", in_session / statistics.median(seconds))


def _bill(run: Path) -> Decimal:
    return Decimal(json.loads((run / "manifest.json").read_text())["spend"]["total"])


def _require_same_tables(spark: SparkSession, *runs: Path) -> None:
    """Exactly, by a sum of row hashes; and probabilities to 1e-9."""
    for name in ("plans", "predictions", "rejects", "ledger"):
        tables = [spark.read.parquet(str(run / name)).drop("model_version", "probability") for run in runs]
        ours, theirs = (table.selectExpr("count(*)", "bit_xor(xxhash64(*))").first() for table in tables)
        require(ours == theirs, name)
    left, right = (spark.read.parquet(str(run / "predictions")) for run in runs)
    apart = left.join(right, "id").where(~(left.probability - right.probability).between(-1e-9, 1e-9))
    require(apart.isEmpty(), "the probabilities")
