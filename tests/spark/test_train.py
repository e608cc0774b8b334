import json

import numpy as np
import pandas as pd
import pytest

import cate_spark
from cate_spark.config_file.config import Config
from cate_spark.data.encoder import Encoder
from cate_spark.errors import DataError
from cate_spark.registry.store import ModelStore
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import from_frame
from tests.spark.nights import save, settings
from tests.support import PLANTED, SIGNALS, baskets_of, counts_of, planted, state_of


@pytest.fixture
def train(cate, tmp_path):
    def run(history, *overrides, config=PLANTED, verb="train", flags=(), expect=0):
        (tmp_path / "config.yaml").write_text(json.dumps(config))
        path = save(history, tmp_path) if isinstance(history, pd.DataFrame) else history
        argv = ["--config", tmp_path / "config.yaml", "--history", path, "--model", tmp_path / "model"]
        printed = cate(verb, *argv, *settings(overrides), *flags, expect=expect)
        return printed if expect else ModelStore(tmp_path / "model").open().bundle()

    return run


def spy(monkeypatch, owner, name):
    calls, original = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *args, **kw: calls.append(args) or original(*args, **kw))
    return calls


def test_each_cluster_finds_its_own_signal_by_mllib_and_a_grouped_pandas_udf(
    train, spark, monkeypatch, tmp_path
):
    from pyspark.ml.clustering import KMeans

    from cate_spark.training import planning

    fits = spy(monkeypatch, KMeans, "_fit")
    grouped = spy(monkeypatch, type(spark.range(1).groupBy("id")), "applyInPandas")
    on_the_driver = spy(monkeypatch, planning, "select")
    history = planted(6000)
    bundle = train(history, "clusters=auto", "sample_rows=3000")

    assert baskets_of(bundle.model) == [{name} for name in SIGNALS]
    assert {estimator.getK() for estimator, _ in fits} == {3}
    assert grouped
    assert not on_the_driver
    assert (sum(bundle.card.rows.by_class), bundle.card.rows.sampled) == (6000, pytest.approx(3000, abs=2))
    assert [
        sum(cluster.by_class) for cluster in bundle.card.clusters
    ] == history.segment.value_counts().tolist()

    # The same rows shuffled into seven files, one of them with integers for floats, give the same model.
    parts = tmp_path / "parts"
    parts.mkdir()
    for number, part in enumerate(np.array_split(np.random.default_rng(1).permutation(6000), 7)):
        save(history.iloc[part].astype({"age": int} if number else {}), parts)
    probability = cate_spark.load(tmp_path / "model").predict(history).probability
    again = train(parts, "clusters=auto", "sample_rows=3000")
    np.testing.assert_array_equal(again.model.clustering.centres, bundle.model.clustering.centres)
    assert again.model.policy == bundle.model.policy
    np.testing.assert_allclose(
        cate_spark.load(tmp_path / "model").predict(history).probability, probability, atol=1e-6
    )


def test_counts_cover_every_labelled_row_and_the_rest_are_counted(train):
    history = planted(1000).astype({"y": "Int64", "age": str})
    history.loc[:49, "y"] = pd.NA
    history.loc[50:52, "age"] = "12x"
    bundle = train(history, "clusters=1")
    assert (bundle.card.rows.unlabelled, bundle.card.rows.rejected) == (50, 3)
    expected = state_of(history[53:], PLANTED | {"clusters": 1}).sample
    np.testing.assert_array_equal(
        bundle.replan_cache.counts[0].class_sizes, counts_of(expected)[0].class_sizes
    )

    history.loc[50:70, "age"] = "12x"
    assert "age: '12x' is not a number" in train(history, expect=3)


def test_replan_reuses_the_training_state_while_it_holds(train, monkeypatch, cate, tmp_path):
    from cate_spark.training import clusters

    history = planted(1500)
    first = train(history, "clusters=1")
    fitted, counted = (
        spy(monkeypatch, clusters, "fit_for_any_basket"),
        spy(monkeypatch, clusters, "count_by_cluster"),
    )
    second = train(history, "clusters=1", "budget.per_record=1", verb="replan")
    assert (baskets_of(first.model), baskets_of(second.model)) == ([set(SIGNALS)], [{"signal0"}])
    assert not fitted
    assert not counted

    live = train(history[1:], "clusters=1", verb="replan", flags=["--no-promote"])
    assert (len(fitted), len(counted), live.card.version) == (1, 1, second.card.version)
    cate("promote", first.card.version, "--model", tmp_path / "model")
    assert cate_spark.load(tmp_path / "model").version == first.card.version
    assert first.card.version in cate("promote", "v1", "--model", tmp_path / "model", expect=2)


def test_the_ensemble_selects_inside_each_clusters_udf(train, monkeypatch):
    from cate_spark.training import planning

    on_the_driver = spy(monkeypatch, planning, "select")
    bundle = train(planted(2400), "selector={name: ensemble, search: greedy}", "budget.per_record=1")
    assert baskets_of(bundle.model) == [{name} for name in SIGNALS]
    assert all(bundle.card.findings)
    assert not on_the_driver


def test_twenty_rows_at_two_points_give_two_clusters(train):
    history = planted(20).assign(income=[1, 2] * 10, age=30, y=[0, 1, 0, 0] * 5)
    bundle = train(history, "clusters=5", "classifier=boosting")
    assert len(bundle.model.clustering) == 2
    assert "gave 2 clusters, not the 5" in bundle.card.notes[0]
    assert baskets_of(bundle.model) == [set(), set()]


def test_a_wide_table_is_screened_before_pairs_are_counted(train):
    history = planted(1500).drop(columns="segment")
    noise = pd.DataFrame(np.random.default_rng(0).normal(size=(1500, 40))).add_prefix("wide")
    bundle = train(history.join(noise), "clusters=1", "max_columns=5", config=PLANTED | {"costs": {"*": 1}})
    assert (len(bundle.model.spec.products), len(bundle.model.encoder.columns)) == (46, 7)
    assert baskets_of(bundle.model) == [set(SIGNALS)]


@pytest.mark.parametrize(
    ("labels", "overrides", "words"),
    [
        ([1], [], "needs two classes or more. It holds '1'"),
        (["good", "bad"], ["label.positive=default"], "'default' is never in 'y'. It holds 'bad', 'good'"),
        (["good", "bad"], [], "Set label.positive"),
    ],
)
def test_a_label_that_cannot_be_learnt_lists_its_values(train, labels, overrides, words):
    assert words in train(planted(40).assign(y=np.resize(labels, 40)), *overrides, expect=3)


def test_equal_rows_with_no_id_are_sampled_fairly_and_a_rare_class_densely(spark):
    rows = spark.range(30_000).selectExpr(
        "id % 2 AS free", "id % 3 AS paid", "CAST(id % 100 < 2 AS INT) AS y"
    )
    spec = Config({"label": "y", "observed": "free", "costs": {"paid": 1}, "sample_rows": 1200}).spec()
    history = read_history(from_frame(rows), spec)
    sample, _ = history.sample(Encoder.fit(spec, history.cells))
    assert np.bincount(sample.labels).tolist() == [1000, 200]
    assert np.average(sample.labels, weights=sample.weights) == pytest.approx(0.02)
    np.testing.assert_allclose(sample.batch.values.mean(axis=1), [0.5, 1], atol=0.08)


def test_exact_copies_count_once(train):
    once = planted(1200)
    single = train(once, "clusters=1", "sample_rows=800")
    copied = train(pd.concat([once, once, once[:100]]), "clusters=1", "sample_rows=800")
    assert copied.card.rows == single.card.rows
    assert copied.card.quality == single.card.quality
    assert np.array_equal(copied.replan_cache.counts[0].upper, single.replan_cache.counts[0].upper)
    assert copied.card.notes[0].startswith("1,300 rows were exact copies")


def test_only_ids_that_repeat_cost_a_shuffle_and_rows_that_differ_stay(spark, monkeypatch):
    def read(id_sql, y_sql="id % 3 = 0", rows=4000):
        frame = spark.range(rows).selectExpr(
            f"{id_sql} AS key", "1 AS free", "2 AS paid", f"INT({y_sql}) AS y"
        )
        config = {"id": "key", "label": "y", "observed": "free", "costs": {"paid": 1}, "sample_rows": 1000}
        return read_history(from_frame(frame), Config(config).spec())

    shuffles = spy(monkeypatch, type(spark.range(1)), "dropDuplicates")
    assert read("id").copies == len(shuffles) == 0
    assert read("least(id, 3000)", "id < 1000").copies == 999
    both_labels = read("id DIV 2", "id % 2")
    assert (both_labels.copies, len(set(both_labels.draws)), len(both_labels.draws)) == (0, 500, 1000)
    with pytest.raises(DataError, match="'key' has too few distinct values"):
        read("id % 5", rows=100)
