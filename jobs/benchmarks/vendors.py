"""A night of new applications, carried records and vendor files, beside the same night as one joined table."""

from __future__ import annotations

import shutil
from dataclasses import replace
from functools import partial

from pyspark.sql import functions as F

from benchmarks.bench import Bench, run_date
from benchmarks.timing import Prepared, race, ratio, require

_OPEN_ID, _NEW_ID = 2 * 10**11, 3 * 10**11


def vendors(bench: Bench, rows: int) -> None:
    """A tenth of the records came the night before, and their vendors answer tonight."""
    spark, folder, spec = bench.spark, bench.folder / f"vendors-{rows}", bench.model().spec
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    truth = spark.read.parquet(str(bench.portfolio.write(folder / "truth", rows // 10, _OPEN_ID)))
    truth.select("id", *spec.observed).write.parquet(str(folder / "first"))
    # As many of the new records hold nothing, and stay open in their turn.
    new = bench.portfolio.write(folder / "new", rows - rows // 10, _NEW_ID, 8 / 9)
    sides = {"joined": bench, "carried": replace(bench, keys={"orders": {"carry_open": True}})}
    for name, side in sides.items():
        side.verb(
            "score", "--incoming", folder / "first", "--output", folder / name, "--run-date", run_date(1)
        )

    orders, flags = spark.read.parquet(str(folder / "joined" / str(run_date(1)) / "plans")), []
    ordered = {row[0] for row in orders.select("product").distinct().collect()}
    products = [product for product in spec.products if product.name in ordered]
    for product in products:
        answers = orders.where(F.col("product") == product.name).join(truth, "id")
        answers.select("order_id", *product.columns).write.parquet(str(folder / product.name))
        flags += ["--vendor-file", f"{product.name}={folder / product.name}"]
    bought = truth.join(orders.groupBy("id").agg(F.collect_set("product").alias("bought")), "id", "left")
    shown = {
        c: F.when(F.array_contains("bought", p.name), F.col(c)) for p in spec.products for c in p.columns
    }
    shutil.copytree(new, folder / "all")
    bought.withColumns(shown).drop("bought").write.mode("append").parquet(str(folder / "all"))

    def second_night(name: str, *arguments: object) -> Prepared:
        runs = folder / f"{name}-runs"
        return Prepared(
            partial(bench.restore, folder / name, f"{folder.name}/{runs.name}"),
            partial(sides[name].verb, "score", "--output", runs, "--run-date", run_date(2), *arguments),
        )

    joined, carried, copy = race(
        {
            "one joined table": second_night("joined", "--incoming", folder / "all"),
            "carried records and vendor files": second_night("carried", "--incoming", new, *flags),
            "Parquet copy of the joined table": bench.copy(folder / "all"),
        }
    )
    tables = (
        spark.read.parquet(str(folder / f"{name}-runs" / str(run_date(2)) / "predictions")) for name in sides
    )
    ours, theirs = (table.selectExpr("count(*)", "bit_xor(xxhash64(*))").first() for table in tables)
    require(ours == theirs, "the predictions")
    ratio("carried / joined", carried / joined)
    ratio("joined / copy", joined / copy)
    ratio("copies that vendor files with carrying add", (carried - joined) / copy)
