"""One application at a time through `decide`, beside one row through LightGBM."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import product
from typing import Any

import numpy as np

import cate_spark
from benchmarks.bench import Bench
from benchmarks.timing import ratio, require
from cate_spark.model.trees.forest import Forest

_TREES, _TURN = 200, 250
_RIVAL = "LightGBM, one row"


def decide(bench: Bench, rows: int) -> None:
    """Each call of `decide` in whole applications, with a rule and reasons, beside `Booster.predict` on one row."""
    import lightgbm

    records = (
        bench.portfolio.records(rows, first_id=rows).to_pandas().assign(consent=np.arange(rows) % 20 > 0)
    )
    models = {name: cate_spark.load(side.folder / side.model_name) for name, side in _sides(bench, records)}
    spec = bench.model().spec
    values = records[[*spec.observed, *spec.priced_columns]].to_numpy(float)
    settings = {"objective": "binary", "num_leaves": 31, "num_threads": 1, "verbose": -1}
    booster = lightgbm.train(settings, lightgbm.Dataset(values, records["defaulted"]), _TREES)
    require(booster.num_trees() == _TREES, "the number of trees")

    times: dict[str, list[float]] = defaultdict(list)

    def timed(label: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        start = time.perf_counter()
        result = call(*arguments, **options)
        times[label].append(time.perf_counter() - start)
        return result

    columns_of = {each.name: each.columns for each in spec.products}
    truths = records.to_dict("records")

    def apply(label: str, truth: dict[str, Any]) -> None:
        record = {name: truth[name] for name in ("id", "consent", *spec.observed)}
        while orders := timed(label, models[label].decide, record).orders:
            for order in orders:
                record |= {name: truth[name] for name in columns_of[order.product]}
                record[f"{order.product}_status"] = "hit"

    for _ in range(2):  # the first pass builds the tables that a service keeps
        times.clear()
        # The sides take long turns, as LightGBM is half as quick when another side has just used the processor's cache.
        for turn in (slice(start, start + _TURN) for start in range(0, rows, _TURN)):
            for row in values[turn]:
                timed(_RIVAL, booster.predict, row[None], num_threads=1)
            for label, truth in product(models, truths[turn]):
                apply(label, truth)
    for label, seconds in times.items():
        median, mean, slow = (
            np.median(seconds) * 1e6,
            np.mean(seconds) * 1e6,
            np.quantile(seconds, 0.99) * 1e6,
        )
        print(
            f"  {label:<22}{len(seconds):7,} calls: median {median:.0f} µs, mean {mean:.0f}, 99th percentile {slow:.0f}"
        )
    for label in models:
        ratio(f"{label} / LightGBM, by their means", float(np.mean(times[label]) / np.mean(times[_RIVAL])))


def _sides(bench: Bench, records: Any) -> Iterator[tuple[str, Bench]]:
    """Yields a trained waterfall with boosted trees, which declines a fifth of the records, and a points table."""
    name = bench.model().spec.products[-1].name
    cutoff = float(
        cate_spark.load(bench.folder / bench.model_name).predict(records).probability.quantile(0.8)
    )
    shared: dict[str, object] = {"rules": {name: {"eligible": "consent"}}, "reasons": 4}
    learnt = {
        "bands": {"labels": ["approve", "decline"], "cutoffs": [cutoff]},
        "selector": "waterfall",
        "rounds": 3,
        "budget": None,
        # So slow a rate makes the model use all its trees.
        "classifier": {"name": "boosting", "trees": _TREES, "learning_rate": 0.02},
    }
    trees = replace(bench, model_name="online-trees", keys=shared | learnt)
    forest = trees.model().classifier.scorer
    assert isinstance(forest, Forest)
    yield f"decide, {len(forest.roots)} trees", trees
    points = shared | bench.portfolio.incumbent(bench.folder / "points.csv")
    table = replace(bench, model_name="online-points", keys=points)
    table.model()
    yield "decide, a points table", table
