"""Times the verbs on generated portfolios, and watches the Python workers' memory. Run it on an idle machine.

python jobs/benchmark.py scale --rows 5000000 [--largest-segment 0.9]
python jobs/benchmark.py waterfall --rows 200000
python jobs/benchmark.py nights --rows 200000
"""

from __future__ import annotations

import argparse
import contextlib
import io
import json
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date, timedelta
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import SparkSession

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

import cate_spark
from cate_spark.cli import main as cate
from cate_spark.core.arrays import sigmoid
from cate_spark.spark.session import spark_session

FREE_COLUMNS, PRICED_COLUMNS, SEGMENTS = 6, 54, 4
_ROWS_PER_FILE = 250_000


@dataclass(frozen=True)
class Portfolio:
    """Sixty columns of amounts and counts. Each segment's outcome follows three products of its own."""

    products: int = 18
    largest_segment: float = 0.4

    def config(self) -> dict[str, object]:
        columns = [f"paid{index}" for index in range(PRICED_COLUMNS)]
        return {
            "id": "id",
            "label": "defaulted",
            "observed": [f"free{index}" for index in range(FREE_COLUMNS)],
            "products": {
                f"product{index}": {
                    "price": 0.5 + index % 5 * 0.45,
                    "columns": columns[index :: self.products],
                }
                for index in range(self.products)
            },
            "budget": {"per_record": 6},
            "decision": {"false_negative": 300, "false_positive": 60},
        }

    def records(self, rows: int, first_id: int, holding: float = 1.0) -> pa.Table:
        """`holding` of the records hold every product, and the others none."""
        rng = np.random.default_rng(first_id)
        others = (1 - self.largest_segment) / (SEGMENTS - 1)
        segment = rng.choice(SEGMENTS, rows, p=[self.largest_segment, *[others] * (SEGMENTS - 1)])
        free = 0.15 * rng.standard_normal((FREE_COLUMNS, rows)) + (
            segment == np.arange(FREE_COLUMNS)[:, None] % SEGMENTS
        )
        paid = rng.standard_normal((PRICED_COLUMNS, rows))
        own = [paid[3 * segment + index, np.arange(rows)] for index in range(3)]
        risk = -2.6 + 0.3 * segment + 1.2 * own[0] + 0.8 * own[1] + 0.5 * own[2]
        empty = rng.random(rows) >= holding

        def realistic(values: np.ndarray, index: int) -> np.ndarray:
            return np.exp(7 + values).round(2) if index % 3 else np.exp(2 + values / 2).astype(np.int32)

        numbers = pc.utf8_lpad(pa.array(np.arange(first_id, first_id + rows)).cast(pa.string()), 12, "0")
        return pa.table(
            {
                "id": pc.binary_join_element_wise("ACC", numbers, "-"),
                **{f"free{index}": realistic(values, index) for index, values in enumerate(free)},
                **{f"paid{i}": pa.array(realistic(values, i), mask=empty) for i, values in enumerate(paid)},
                "defaulted": rng.random(rows) < sigmoid(risk),
            }
        )

    def write(self, folder: Path, rows: int, first_id: int = 0, holding: float = 1.0) -> Path:
        folder.mkdir()
        for start in range(0, rows, _ROWS_PER_FILE):
            table = self.records(min(_ROWS_PER_FILE, rows - start), first_id + start, holding)
            pq.write_table(table, folder / f"{start:012d}.parquet")
        return folder


class Bench:
    def __init__(
        self, spark: SparkSession, folder: Path, portfolio: Portfolio, sample_rows: int | None
    ) -> None:
        self.spark, self.folder, self.portfolio = spark, folder, portfolio
        self.model = folder / "model"
        (folder / "config.yaml").write_text(json.dumps(portfolio.config() | {"sample_rows": sample_rows}))

    def verb(self, label: str, *argv: object) -> float:
        with measured(label) as seconds, contextlib.redirect_stdout(io.StringIO()):
            if code := cate([*argv, "--config", self.folder / "config.yaml", "--model", self.model]):
                raise SystemExit(code)
        return seconds[0]

    def night(self, number: int, incoming: Path) -> float:
        day = date(2025, 1, 1) + timedelta(number)
        where = "--incoming", incoming, "--output", self.folder / "runs", "--run-date", day
        return self.verb(f"score, night {number}", "score", *where)


def scale(bench: Bench, rows: int) -> None:
    history = bench.portfolio.write(bench.folder / "history", rows)
    train = bench.verb("train", "train", "--history", history)
    replan = bench.verb("replan", "replan", "--history", history, "--set", "budget.average=3")
    print(f"replan / train: {replan / train:.2f}")
    print("cluster shares:", _cluster_shares(bench))

    incoming = bench.portfolio.write(bench.folder / "incoming", rows, first_id=rows, holding=0.5)
    night = bench.night(1, incoming)
    with measured("Parquet copy of the input") as copy:
        bench.spark.read.parquet(str(incoming)).write.parquet(str(bench.folder / "copy"))
    print(f"score / copy: {night / copy[0]:.2f}")


def waterfall(bench: Bench, rows: int) -> None:
    history, average = bench.portfolio.write(bench.folder / "history", rows), 1.5
    unseen = bench.portfolio.records(200_000, first_id=rows)
    for verb, selector in (("train", "waterfall"), ("replan", "cate")):
        settings = [f"selector={selector}", "rounds=2", f"budget.average={average}"]
        bench.verb(f"{verb}, {selector}", verb, "--history", history, *(f"--set={s}" for s in settings))
        print(f"spend on unseen records / average budget: {_spend(bench, unseen) / average:.3f}")


def nights(bench: Bench, rows: int) -> None:
    """The same accounts every night. Nobody answers, so their orders go on expiring and being retried."""
    bench.verb("train", "train", "--history", bench.portfolio.write(bench.folder / "history", 5000))
    incoming = bench.portfolio.write(bench.folder / "incoming", rows, holding=0.5)
    seconds = [bench.night(number, incoming) for number in range(1, 31)]
    print(f"night 30 / night 3: {seconds[29] / seconds[2]:.2f}")


def _cluster_shares(bench: Bench) -> list[float]:
    clusters = cate_spark.load(bench.model).predict(bench.portfolio.records(20_000, 1).to_pandas()).cluster
    return clusters.value_counts(normalize=True).round(2).tolist()


def _spend(bench: Bench, table: pa.Table) -> float:
    """Per record, when every order is answered."""
    model, truth = cate_spark.load(bench.model), table.to_pandas()
    products = [f"product{index}" for index in range(bench.portfolio.products)]
    truth[[f"{product}_status" for product in products]] = None
    total = 0.0
    while len(plans := model.plan(truth)):
        total += float(plans.cost.sum())
        for product, orders in plans.groupby("product"):
            truth.loc[truth.id.isin(orders.id), f"{product}_status"] = "hit"
    return total / len(truth)


@contextlib.contextmanager
def measured(label: str) -> Iterator[list[float]]:
    """Prints the wall time, and the largest resident memory of the driver and of any Python worker."""
    driver, done = psutil.Process(), threading.Event()
    peaks = {"driver": 0, "worker": 0}

    def watch() -> None:
        while not done.wait(0.25):
            peaks["driver"] = max(peaks["driver"], driver.memory_info().rss)
            for child in driver.children(recursive=True):
                with contextlib.suppress(psutil.Error):
                    if child.name().startswith("python"):
                        peaks["worker"] = max(peaks["worker"], child.memory_info().rss)

    watcher, seconds = threading.Thread(target=watch), [time.perf_counter()]
    watcher.start()
    try:
        yield seconds
    finally:
        seconds[0] = time.perf_counter() - seconds[0]
        done.set()
        watcher.join()
    memory = ", ".join(f"{name} {peak / 1e6:,.0f} MB" for name, peak in peaks.items())
    print(f"{label:<28}{seconds[0]:7.1f} s   {memory}", flush=True)


def main() -> None:
    cases = {case.__name__: case for case in (scale, waterfall, nights)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("case", choices=cases)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--largest-segment", type=float, default=0.4)
    parser.add_argument("--sample-rows", type=int, help="the config's sample_rows")
    arguments = parser.parse_args()
    portfolio = Portfolio(40 if arguments.case == "waterfall" else 18, arguments.largest_segment)
    with tempfile.TemporaryDirectory() as folder, spark_session() as spark:
        bench = Bench(spark, Path(folder), portfolio, arguments.sample_rows)
        cases[arguments.case](bench, arguments.rows)


if __name__ == "__main__":
    main()
