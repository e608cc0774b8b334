"""The whole of `score`, beside a copy of its input, the usual way to write it, and itself."""

from __future__ import annotations

import json
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
from pyspark.sql import SparkSession

import cate_spark
from benchmarks.bench import Bench, run_date
from benchmarks.timing import Work, on_one_core, race, ratio, require, timed
from benchmarks.usual_night import UsualNight

_WARM_UP_ROWS = 250_000
_LEDGERS = {1: "empty ledger", 2: "every order pending"}  # by night


def score(bench: Bench, rows: int) -> None:
    """Two nights beside a Parquet copy of the input, and the first beside MLlib with LightGBM."""
    incoming, usual = bench.incoming(rows), UsualNight(bench.spark, bench.model(), run_date(1))
    bench.night(bench.incoming(_WARM_UP_ROWS))
    usual.run(bench.incoming(_WARM_UP_ROWS), bench.emptied("usual"))
    first, second, copy, rival = race(
        {
            "score, empty ledger": lambda: bench.night(incoming),
            "score, every order pending": lambda: bench.night(incoming, 2),
            "Parquet copy": lambda: _copy(bench.spark, incoming, bench.emptied("copy")),
            "MLlib and LightGBM": lambda: usual.run(incoming, bench.emptied("usual")),
        }
    )
    _require_same_tables(bench.spark, bench.folder / "runs" / str(run_date(1)), bench.folder / "usual")
    ratio("MLlib and LightGBM / score", rival / first)
    ratio("score / copy, empty ledger", first / copy)
    ratio("score / copy, every order pending", second / copy)


def storage(bench: Bench, rows: int) -> None:
    """A night on a plain path, beside the same on a URL of that disk, which only Spark can open."""
    bench.model()
    bench.spark.conf.set("fs.viewfs.mounttable.benchmark.link./disk", "file:///")
    sides = {"a plain path": bench, "a URL": replace(bench, root="viewfs://benchmark/disk")}
    for side in sides.values():
        side.night(bench.incoming(_WARM_UP_ROWS))
    plain, url = race({name: partial(side.night, bench.incoming(rows)) for name, side in sides.items()})
    ratio("a URL / a plain path", url / plain)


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
        trees, points = race({name: partial(side.night, incoming) for name, side in sides.items()})
        ratio(f"an incumbent / boosted trees, {kind}", points / trees)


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
    without, with_reasons = race({name: partial(side.night, incoming) for name, side in sides.items()})
    ratio("four reasons / none", with_reasons / without)


def growth(bench: Bench, rows: int) -> None:
    """Two nights of a tenth of the rows, then two of them all."""
    bench.model()
    for night in _LEDGERS:
        bench.night(bench.incoming(_WARM_UP_ROWS), night)
    seconds = {}
    for size, (night, ledger) in product((rows // 10, rows), _LEDGERS.items()):
        incoming, jobs = bench.incoming(size), bench.jobs_so_far()
        seconds[size, night] = timed(f"{size:,} rows, {ledger}", partial(bench.night, incoming, night))
        run = bench.folder / "runs" / str(run_date(night))
        predictions = pq.ParquetDataset(run / "predictions")
        require(sum(file.count_rows() for file in predictions.fragments) == size, "the number of rows")
        written = sum(file.stat().st_size for file in run.rglob("*.parquet"))
        print(f"    {bench.jobs_so_far() - jobs} Spark jobs, {written / 1e9:.2f} GB of tables")
    for night, ledger in _LEDGERS.items():
        ratio(f"ten times the rows / a tenth, {ledger}", seconds[rows, night] / seconds[rows // 10, night])


def cores(bench: Bench, rows: int) -> None:
    """A night and a Parquet copy, on all cores and with the same processes held to one. It needs Linux."""
    bench.model()
    bench.night(bench.incoming(_WARM_UP_ROWS))
    _copy(bench.spark, bench.incoming(_WARM_UP_ROWS), bench.emptied("copy"))
    incoming = bench.incoming(rows)
    jobs: dict[str, Work] = {
        "score": partial(bench.night, incoming),
        "Parquet copy": lambda: _copy(bench.spark, incoming, bench.emptied("copy")),
    }
    for name, work in jobs.items():
        on_one, on_all = race({f"{name}, one core": on_one_core()(work), f"{name}, all cores": work})
        ratio(f"{name}, one core / all", on_one / on_all)


def nights(bench: Bench, rows: int) -> None:
    """The same accounts for thirty nights. Nobody answers, so their orders go on expiring and being retried."""
    bench.model()
    incoming = bench.incoming(rows)
    seconds = [timed(f"score, night {n}", partial(bench.night, incoming, n)) for n in range(1, 31)]
    ratio("night 30 / night 3", seconds[29] / seconds[2])


def _copy(spark: SparkSession, source: Path, target: Path) -> None:
    spark.read.parquet(str(source)).write.parquet(str(target))


def _require_same_tables(spark: SparkSession, *runs: Path) -> None:
    """Exactly, by a sum of row hashes; and probabilities to 1e-9."""
    for name in ("plans", "predictions", "rejects", "ledger"):
        tables = [spark.read.parquet(str(run / name)).drop("model_version", "probability") for run in runs]
        ours, theirs = (table.selectExpr("count(*)", "bit_xor(xxhash64(*))").first() for table in tables)
        require(ours == theirs, name)
    left, right = (spark.read.parquet(str(run / "predictions")) for run in runs)
    apart = left.join(right, "id").where(~(left.probability - right.probability).between(-1e-9, 1e-9))
    require(apart.isEmpty(), "the probabilities")
