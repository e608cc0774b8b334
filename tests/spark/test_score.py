import json
from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import cate_spark
from tests.spark.nights import Nights, save, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, state_of

FREE = ["id", "income", "age", "region"]
OPEN_GATE = "gates.max_reject_share=1"


def with_region(frame):
    return frame.assign(region=np.resize([7, 8], len(frame)))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    config = PLANTED | {"observed": FREE[1:], "categorical": ["region"], "clusters": 6}
    return store(bundle_of(state_of(with_region(planted(6000)), config)), tmp_path_factory.mktemp("model"))


@pytest.fixture
def nights(cate, model, tmp_path):
    return Nights(cate, model, tmp_path)


@pytest.fixture
def order_table():
    return with_region(planted(300, seed=1))


def by_id(table):
    return table.sort_values([c for c in ("id", "rank") if c in table]).reset_index(drop=True)


def test_a_night_equals_load_in_any_partitioning_and_for_a_record_alone(nights, model, order_table, spark):
    incoming = order_table[[*FREE, *SIGNALS]].copy()
    incoming.loc[incoming.index % 2 == 0, SIGNALS] = np.nan
    parts = nights.folder / "parts"
    parts.mkdir()
    for part in np.array_split(np.random.default_rng(0).permutation(len(incoming)), 7):
        save(incoming.iloc[part], parts)
    run = nights.score(parts)

    local = cate_spark.load(model)
    for table, expected in ((run.plans, local.plan(incoming)), (run.predictions, local.predict(incoming))):
        assert set(table) - set(expected) == {"run_id", "run_date"}
        columns = [name for name in expected if name != "order_id"]
        pd.testing.assert_frame_equal(by_id(table)[columns], by_id(expected)[columns], atol=1e-12)
    alone = local.predict(incoming.iloc[[5]]).iloc[0]
    assert alone.probability == pytest.approx(
        run.predictions.set_index("id").probability[alone.id], abs=1e-12
    )

    schema = pq.read_table(run.folder / "plans").schema
    assert (schema.field("cost").type, schema.field("run_date").type) == (pa.decimal128(18, 6), pa.date32())
    assert Decimal(run.manifest["spend"]["total"]) == run.orders.cost.sum() == run.ledger.amount.sum() == 150
    assert run.orders.order_id.is_unique
    assert run.manifest["statuses"] == {"final": 150, "incomplete": 0, "provisional": 150}
    assert "<html" in (run.folder / "report.html").read_text()


@pytest.mark.parametrize("saved_as", ["parquet", "csv"])
def test_columns_that_missed_the_shortlist_still_show_who_holds_a_product(cate, tmp_path, saved_as):
    extras = {signal: [f"{signal} extra{n}" for n in range(2)] for signal in SIGNALS}
    products = {f"p{n}": {"price": 1, "columns": [name, *extras[name]]} for n, name in enumerate(SIGNALS)}
    unused = [name for names in extras.values() for name in names]
    history = planted(3000).assign(**dict.fromkeys(unused, 1.0))
    state = state_of(history, PLANTED | {"costs": {}, "products": products, "max_columns": 3})
    assert state.encoder.unused == set(unused)
    model = store(bundle_of(state), tmp_path / "model")

    rng = np.random.default_rng(0)
    incoming = history[:300].copy()
    for name in SIGNALS + unused:
        incoming[name] = incoming[name].mask(rng.random(300) < 0.8)
    incoming["p2_status"] = rng.choice(["hit", None], 300)
    path = tmp_path / f"incoming.{saved_as}"
    getattr(incoming, f"to_{saved_as}")(path, index=False)
    run = Nights(cate, model, tmp_path).score(path)

    local = cate_spark.load(model)
    expected = by_id(local.predict(incoming))
    pd.testing.assert_frame_equal(by_id(run.predictions)[list(expected)], expected, atol=1e-12)
    assert len(run.plans) == len(local.plan(incoming)) < len(local.plan(incoming.drop(columns=unused)))


@pytest.mark.parametrize("too_many_to_broadcast", [False, True])
def test_big_integer_ids_come_back_exactly_and_bad_ones_are_rejected(
    nights, order_table, monkeypatch, too_many_to_broadcast
):
    if too_many_to_broadcast:
        monkeypatch.setattr("cate_spark.spark.frames._BROADCAST_IDS", 1)
    ids = pa.array([9007199254740993, 9007199254740992, None, 5, 5])
    run = nights.score(
        pa.Table.from_pandas(order_table[FREE[1:]].head(5)).append_column("id", ids), OPEN_GATE
    )
    for table in ("plans", "predictions", "ledger"):
        assert sorted(pq.read_table(run.folder / table)["id"].to_pylist()) == [
            9007199254740992,
            9007199254740993,
        ]
    rejects = pq.read_table(run.folder / "rejects").to_pylist()
    assert sorted((row["cause"], row["id"], row["column"]) for row in rejects) == [
        ("the id is empty", None, "id"),
        *[("the id is repeated", 5, "id")] * 2,
    ]
    assert run.manifest["rows"] | {"incoming": 5, "predictions": 2, "rejects": 3} == run.manifest["rows"]


@pytest.mark.parametrize("ansi", ["true", "false"])
def test_csv_keeps_ids_reads_codes_and_rejects_what_is_no_number(nights, model, spark, ansi):
    incoming = nights.folder / "tonight.csv"
    rows = ["007,20000,30,7", "7,20000,30,7.0", "a,20000,30,", "b,20000,30,99", "c,12x,30,7"]
    incoming.write_text("\n".join(["id,income,age,region", *rows]))
    before = spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", ansi)
    try:
        run = nights.score(incoming, OPEN_GATE)
    finally:
        spark.conf.set("spark.sql.ansi.enabled", before)
    probability = run.predictions.set_index("id").probability
    typed = cate_spark.load(model).predict(pd.DataFrame({"id": [1], "income": 20000, "age": 30, "region": 7}))
    assert probability["007"] == probability["7"] == pytest.approx(typed.probability[0], abs=1e-12)
    assert np.isfinite(probability[["a", "b"]]).all()
    assert run.manifest["unseen_categories"] == {"region": 1}
    assert run.rejects[["id", "source_file", "column", "cause"]].to_numpy().tolist() == [
        ["c", "tonight.csv", "income", "'12x' is not a number"]
    ]


def test_too_many_rejects_publish_nothing(nights, order_table):
    run = nights.score(order_table[FREE].assign(age=["12x"] * 6 + ["30"] * 294), expect=3)
    assert "age: '12x' is not a number (6)" in run.printed
    assert "gates.max_reject_share" in run.printed
    assert not [path for path in nights.output.rglob("*") if path.is_file()]
    handful = order_table[FREE].assign(age=["12x"] * 5 + ["30"] * 295)
    nights.score(handful, "gates.max_reject_share=0", expect=3)
    assert "5 of 300 rows were rejected" in nights.score(handful).printed


def test_an_absent_observed_column_is_named_with_its_nearest_match(nights, order_table):
    printed = nights.score(order_table[FREE].rename(columns={"income": "incomes"}), expect=3).printed
    assert "no column 'income'. Did you mean 'incomes'?" in printed


def test_an_empty_night_has_empty_tables_with_their_schema(nights, order_table):
    run = nights.score(
        pa.Table.from_pandas(order_table[FREE]).slice(0, 0), run_id="manual__2025-03-01T00:00:00+00:00"
    )
    run.folder = nights.output / "manual__2025-03-01T00%3A00%3A00%2B00%3A00"
    for table, column in {
        "plans": "cost",
        "predictions": "status",
        "rejects": "cause",
        "ledger": "amount",
    }.items():
        assert getattr(run, table).empty
        assert {"id", column, "run_id", "run_date", "model_version"} <= set(getattr(run, table))
    assert set(run.manifest["rows"].values()) == {0}
    assert run.manifest["warnings"] == ["The incoming table is empty."]


def test_a_dead_feed_trips_the_gate_and_drift_only_warns(nights, order_table):
    dead = order_table[FREE].assign(age=None)
    assert "Dead feed: 'age'" in nights.score(dead, expect=3).printed
    assert not list(nights.output.rglob("*.parquet"))
    manifest = nights.score(dead, "gates.dead_feeds=warn").manifest
    assert 1 < manifest["drift"]["age"] < np.inf
    assert manifest["drift"]["income"] < 0.1
    assert any("Drift" in warning and "'age'" in warning for warning in manifest["warnings"])


def test_a_committed_run_is_never_overwritten(nights, order_table):
    incoming = save(order_table[FREE], nights.folder)
    nights.score(incoming, on=1, run_id="night")

    def files():
        return {path: path.stat().st_mtime_ns for path in nights.output.rglob("*")}

    before = files()
    assert "already committed" in nights.score(incoming, "budget.per_record=0", run_id="night").printed
    pq.write_table(pa.Table.from_pandas(order_table[FREE].head(10)), incoming)
    assert "new --run-id" in nights.score(incoming, on=1, run_id="night", expect=3).printed
    assert "has reached 2025-03-02" in nights.score(incoming, on=0, expect=3).printed
    assert files() == before

    trial = nights.score(order_table[FREE], on=0, flags=["--dry-run"])
    assert set(trial.plans.action) == {"pending"}
    assert {path for path in files() if "_trial" not in path.parts} == set(before)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("products.signal0.price=2", "The price of 'signal0' is 2.00 in the config, but 1.00 in the model"),
        ("budget.per_record=0.5", "Run `replan`"),
        ("rules.signal.available=false", "Did you mean 'signal"),
    ],
)
def test_a_config_at_odds_with_the_model_is_refused(nights, order_table, override, words):
    assert words in nights.score(order_table[FREE], override, expect=2).printed


def test_a_catalog_table_is_scored_and_known_again_by_its_content(nights, order_table, spark):
    spark.createDataFrame(order_table[FREE].head(20)).createOrReplaceTempView("tonight")
    run = nights.score("table:tonight", "seed=5", run_id="night")
    assert len(run.predictions) == 20
    assert "differs from the model in seed" in run.printed
    assert "already committed" in nights.score("table:tonight", run_id="night").printed


def test_awkward_names_and_types_and_three_classes_with_no_id(cate, tmp_path):
    frame = planted(900)
    table = pa.table(
        {
            "features": [Decimal(int(income)) for income in frame.income],
            "a:b": frame.age > 45,
            "cluster": [date(2020, 1, 1 + int(age) % 28) for age in frame.age],
            "void": pa.nulls(len(frame)),
            "bureau.score": frame.signal0,
            "Debt Ratio": frame.noise0,
            "prediction": np.array(["low", "mid", "high"])[
                np.digitize(frame.signal0 + frame.noise1 / 4, [-0.5, 0.5])
            ],
        }
    )
    config = tmp_path / "config.yaml"
    observed = ["features", "a:b", "cluster", "void"]
    config.write_text(
        json.dumps({"label": "prediction", "observed": observed, "costs": {"*": 1}, "clusters": 1})
    )
    history = save(table, tmp_path)
    cate(
        "train",
        "--config",
        config,
        "--history",
        history,
        "--model",
        tmp_path / "m",
        "--set",
        "classifier.trees=20",
    )

    nights = Nights(cate, tmp_path / "m", tmp_path)
    first = nights.score(table.select(observed), flags=["--config", config])
    assert set(first.plans["product"]) == {"bureau.score"}
    final = nights.score(history, "orders.ledger=false").predictions.sort_values("record_id")
    assert final.record_id.tolist() == list(range(900))
    assert (final.prediction.to_numpy() == table["prediction"].to_numpy(zero_copy_only=False)).mean() > 0.75
    probabilities = np.stack(final.probabilities)
    np.testing.assert_allclose(probabilities.sum(axis=1), 1)
    np.testing.assert_array_equal(probabilities.max(axis=1), final.probability)
