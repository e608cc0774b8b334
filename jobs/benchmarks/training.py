"""The whole of `train` and `replan`: on long tables, wide ones, and many products."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import pyarrow as pa

import cate_spark
from benchmarks.bench import Bench
from benchmarks.timing import ratio, timed

_AVERAGE_BUDGET = 1.5


def train(bench: Bench, rows: int) -> None:
    """Training, and replanning for an average budget."""
    history = "--history", bench.history(rows)
    training = timed("train", partial(bench.verb, "train", *history))
    replanning = timed("replan", partial(bench.verb, "replan", *history, "--set=budget.average=3"))
    ratio("replan / train", replanning / training)
    model = bench.model()
    picked = {column for plan in model.policy.plans for pick in plan.picks for column, _ in pick.columns}
    names = {model.encoder.columns[column].name for column in picked}
    print(f"picked {len(names)} columns, of which {len(names & bench.portfolio.signals)} carry signal")
    print("cluster shares:", *(f"{share:.2f}" for share in model.policy.shares))


def sample(bench: Bench, rows: int) -> None:
    """Training on a sample of a tenth of the rows, and on one of them all."""
    own, seconds = replace(bench, model_name="sampled"), []
    for size in (rows // 10, rows):
        work = partial(own.verb, "train", "--history", bench.history(size), f"--set=sample_rows={size}")
        seconds.append(timed(f"train on a sample of {size:,}", work))
    ratio("ten times the sample / a tenth", seconds[1] / seconds[0])


def waterfall(bench: Bench, rows: int) -> None:
    """Training a waterfall, and what it and CATE spend on unseen records under an average budget."""
    history, unseen = bench.history(rows), bench.portfolio.records(200_000, first_id=rows)
    for verb, selector in (("train", "waterfall"), ("replan", "cate")):
        settings = [f"selector={selector}", "rounds=2", f"budget.average={_AVERAGE_BUDGET}"]
        work = partial(bench.verb, verb, "--history", history, *(f"--set={s}" for s in settings))
        timed(f"{verb}, {selector}", work)
        ratio("spend on unseen records / average budget", _spend(bench, unseen) / _AVERAGE_BUDGET)


def _spend(bench: Bench, table: pa.Table) -> float:
    """Per record, when every order is answered."""
    model, truth = cate_spark.load(bench.folder / "model"), table.to_pandas()
    truth[[f"{product.name}_status" for product in bench.model().spec.products]] = None
    total = 0.0
    while len(plans := model.plan(truth)):
        total += float(plans.cost.sum())
        for product, orders in plans.groupby("product"):
            truth.loc[truth.id.isin(orders.id), f"{product}_status"] = "hit"
    return total / len(truth)
