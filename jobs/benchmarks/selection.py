"""From rows to picks: by counts, beside raw rows in scikit-learn and beside mrmr-selection."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
from pyspark.sql import DataFrame
from sklearn.metrics import mutual_info_score

from benchmarks.bench import Bench
from benchmarks.mllib_clusters import cluster_assigner
from benchmarks.timing import race, ratio, require, timed
from cate_spark.config_file.config import Config
from cate_spark.data.column import FREE
from cate_spark.data.counts import Counts
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.model.clustering import Clustering
from cate_spark.selection import select
from cate_spark.selection.counting import POOLED, count_by_cluster, row_counter, used_columns
from cate_spark.selection.interface import SelectorInput
from cate_spark.spark.batches import Batches
from cate_spark.spark.history import SparkEngine, read_history
from cate_spark.spark.tables import open_table

_PICKS = 10
_AS_THE_RIVALS_PICK = (
    "products={}",
    "costs={'*': 1}",
    f"budget={{max_products: {_PICKS}}}",
    "selector={name: cate, significance: false}",
)


@dataclass(frozen=True)
class _Problem:
    """Each column is a product at one price, and no test of significance stops the pick."""

    rows: DataFrame
    history: History
    encoder: Encoder
    sample: Sample

    @classmethod
    def of(cls, bench: Bench, rows: int) -> _Problem:
        config, location = Config(bench.portfolio.config(), _AS_THE_RIVALS_PICK), str(bench.history(rows))
        spec = config.spec()
        source = open_table(bench.spark, location, spec.named_columns, config.operations.text)
        history = read_history(source, spec)
        encoder = Encoder.fit(history.spec, history.cells)
        return cls(bench.spark.read.parquet(location), history, encoder, history.sample(encoder)[0])

    def picks(self, clustering: Clustering) -> dict[int, list[str]]:
        spec, columns = self.history.spec, self.encoder.columns
        nobody = self.sample.take(np.arange(0))

        def pick(group: int, counts: Counts) -> list[str]:
            inputs = SelectorInput(spec, columns, counts, nobody, pooled=group == POOLED)
            best = select(spec.selector, inputs, Prices.of(spec)).best
            return [spec.products[pick.product].name for pick in best.picks]

        groups = count_by_cluster(self.history, self.encoder, clustering, pick)
        return {number: picks for number, (_, picks) in groups.items()}


def counts(bench: Bench, rows: int) -> None:
    """The counts pass, beside moving the same columns into Python through Arrow."""
    problem, clustering = _Problem.of(bench, rows), bench.model().clustering
    columns = problem.rows.drop("id")

    def count_only_the_rows(batches: Batches) -> Batches:
        for batch in batches:
            yield batch.from_pydict({"rows": [len(batch)]})

    def count() -> None:
        engine, counter = problem.history.engine, row_counter(problem.history, problem.encoder, clustering)
        assert isinstance(engine, SparkEngine)
        partials = engine.partial_counts(counter, used_columns(problem.encoder), False).where(
            f"cluster = {POOLED}"
        )
        counted = sum(Counts.from_bytes(row.counts).class_sizes.sum() for row in partials.collect())
        require(counted == rows, "the number of rows")

    def move() -> None:
        batches = columns.mapInArrow(count_only_the_rows, "rows long").collect()
        require(sum(batch.rows for batch in batches) == rows, "the number of rows")

    ours, moved = race({"counts": count, "Arrow alone": move})
    ratio("counts / Arrow alone", ours / moved)


def selection(bench: Bench, rows: int) -> None:
    """Ten picks in each cluster, beside applyInPandas on raw rows with scikit-learn."""
    problem, model = _Problem.of(bench, rows), bench.model()
    # The rival's clusters are assigned before its clock starts.
    clustered = str(bench.emptied("clustered"))
    cluster_assigner(bench.spark, model)(problem.rows.drop("id")).write.parquet(clustered)
    groups = bench.spark.read.parquet(clustered).groupBy("cluster")
    ours: dict[int, list[str]] = {}
    theirs: dict[int, list[str]] = {}

    def by_counts() -> None:
        ours.update(problem.picks(model.clustering))

    def by_raw_rows() -> None:
        picked = groups.applyInPandas(_raw_row_picker(problem.encoder), "cluster int, picks array<string>")
        theirs.update(picked.collect())

    (quick,), slow = race({"counts and picks": by_counts}), timed("raw rows, scikit-learn", by_raw_rows)
    require(theirs == {cluster: ours[cluster] for cluster in range(len(model.clustering))}, "the picks")
    ratio("raw rows / counts", slow / quick)


def mrmr(bench: Bench, rows: int) -> None:
    """Ten picks in one cluster, beside mrmr-selection on Spark. Its criterion is another, by correlations."""
    from mrmr.spark import mrmr_classif

    problem = _Problem.of(bench, rows)
    single = Clustering.single(problem.sample.batch)
    priced = list(problem.history.spec.priced_columns)
    picks: list[str] = []

    def by_counts() -> None:
        picks.extend(problem.picks(single)[POOLED])

    def by_correlations() -> None:
        picks.extend(mrmr_classif(problem.rows, _PICKS, "defaulted", priced, show_progress=False))

    (quick,), slow = race({"counts and picks": by_counts}), timed("mrmr-selection", by_correlations)
    require(set(picks) <= bench.portfolio.signals, "which columns carry signal")
    ratio("mrmr-selection / counts", slow / quick)


def _raw_row_picker(encoder: Encoder) -> Callable[[pd.DataFrame], pd.DataFrame]:
    edges = {column.name: column.coarse_edges for column in encoder.columns}
    observed = [column.name for column in encoder.columns if column.product == FREE]

    def pick(rows: pd.DataFrame) -> pd.DataFrame:
        label = rows["defaulted"].to_numpy()
        codes = {name: np.searchsorted(own, rows[name]).astype(np.uint8) for name, own in edges.items()}
        classes = [{name: own[side] for name, own in codes.items()} for side in (label, ~label)]
        relevance = {name: mutual_info_score(codes[name], label) for name in edges if name not in observed}

        @cache
        def interaction(one: str, other: str) -> float:
            within = sum(len(own[one]) * mutual_info_score(own[one], own[other]) for own in classes)
            return within / len(label) - mutual_info_score(codes[one], codes[other])

        picks: list[str] = []
        while len(picks) < _PICKS:
            scores = {
                name: relevance[name] + np.mean([interaction(name, known) for known in [*observed, *picks]])
                for name in relevance
                if name not in picks
            }
            picks.append(max(scores, key=scores.__getitem__))
        return pd.DataFrame({"cluster": rows["cluster"][:1], "picks": [picks]})

    return pick
