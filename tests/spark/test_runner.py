"""Nights as Spark jobs, against the same nights in the driver's own process."""

import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

import cate_spark
from cate_spark.data.ids import content_hash, key_hashes
from cate_spark.nightly.platform import MIN_BUCKETS_KEY
from cate_spark.spark import files, runner
from cate_spark.spark.batches import after_all_input
from cate_spark.spark.runner import one_bucket_a_partition
from tests.spark.nights import Nights, store
from tests.spark.test_storage import contents
from tests.support import PLANTED, SIGNALS, bundle_of, planted, spec_of, state_of

FREE = ["id", "income", "age"]
CONFIG = PLANTED | {"audit_only": ["born", "limit"]}


@pytest.fixture(scope="module")
def state():
    return state_of(planted(2000).assign(born=0, limit=0), CONFIG)


@pytest.fixture
def nights(cate, state, tmp_path):
    return Nights(cate, store(bundle_of(state), tmp_path / "model"), tmp_path)


def test_our_hashes_are_sparks(spark):
    keys = ["", "7", "é" * 40, "ACC-000000000012"]
    found = (
        spark.createDataFrame([(key,) for key in keys], "key string").selectExpr("xxhash64(key)").collect()
    )
    assert (
        [row[0] for row in found]
        == key_hashes(pa.array(keys)).tolist()
        == [content_hash(k.encode()) for k in keys]
    )


def test_each_bucket_gets_a_partition_of_its_own(spark):
    placed = one_bucket_a_partition(spark.range(9).selectExpr("int(id) AS bucket"), 9)
    assert sorted(map(tuple, placed.selectExpr("bucket", "spark_partition_id()").collect())) == [
        (n, n) for n in range(9)
    ]


def test_files_give_the_same_night_handed_over_read_by_rows_or_opened(
    nights, spark, tmp_path, monkeypatch, on_executors
):
    records = planted(600, seed=1).assign(born=dt.date(1990, 1, 31), limit=Decimal("1.10"))
    records.loc[::2, SIGNALS] = None
    records.loc[[5, 450], "id"], records.loc[9, "id"] = "twice", None
    (folder := tmp_path / "tonight [1]").mkdir()
    records[:200].to_parquet(folder / "a é.parquet", row_group_size=70)
    records[200:400].drop(columns=["signal2", "limit"]).astype({"age": int}).to_parquet(folder / "b.parquet")
    records[400:].to_csv(folder / "c.csv", index=False)

    def night(location):
        run = nights.score(
            str(location), "keep_records=true", "explore=0.1", run_id="trial", flags=["--dry-run"]
        )
        assert run.manifest["rows"]["rejects"] == 3
        return [contents(run.folder / name) for name in ("plans", "predictions", "rejects", "records")]

    handed = night(folder)
    monkeypatch.setattr(runner, "_ALWAYS_HANDED_BYTES", 0)
    monkeypatch.setattr(runner, "_MOST_DECODING_BYTES", 0)
    monkeypatch.setattr(files, "HANDED_BYTES", 0)
    monkeypatch.setattr(files, "TASK_BYTES", 8000)
    assert night(folder) == handed
    spark.conf.unset(MIN_BUCKETS_KEY)
    assert night(folder) == handed


def test_rows_with_no_id_are_numbered_in_the_order_of_their_files(cate, state, spark, tmp_path, on_executors):
    model = store(bundle_of(state, spec_of(CONFIG | {"id": None})), tmp_path / "model")
    records, nights = planted(300, seed=1), Nights(cate, model, tmp_path)
    (folder := tmp_path / "tonight").mkdir()
    records[:100].to_parquet(folder / "a.parquet")
    records[100:].to_csv(folder / "b.csv", index=False)
    spark.createDataFrame(records).createOrReplaceTempView("unnumbered")
    expected = cate_spark.load(model).predict(records).probability.tolist()
    for incoming in (folder, "table:unnumbered"):
        found = nights.score(incoming, flags=["--dry-run"]).predictions.sort_values("record_id")
        assert (found.record_id.tolist(), found.probability.tolist()) == (
            list(range(300)),
            pytest.approx(expected),
        )


def test_a_condition_that_only_spark_has_sees_carried_cells_and_lists(nights):
    records = planted(40, seed=1)[FREE].assign(
        name=["Robert", "Alice"] * 20, tags=[["x"], ["x"], [], None] * 10
    )
    rules = [
        f"rules.{name}.eligible=soundex(name) = 'R163' AND exists(tags, t -> t = 'x')" for name in SIGNALS
    ]
    rules += [f"rules.{name}.required=age > 0" for name in SIGNALS[:1]]
    expected = set(records.id[::4])
    assert set(nights.score(records, *rules, flags=["--dry-run"]).orders.id) == expected
    first = nights.score(records, *rules, "orders.carry_open=true", "budget.nightly=0")
    assert first.orders.empty
    assert set(nights.score(records[:2], *rules, "budget.nightly=null", on=1).orders.id) == expected


def test_a_number_of_buckets_that_is_none_is_refused(nights, spark, on_executors):
    spark.conf.set(MIN_BUCKETS_KEY, "many")
    assert "whole number" in nights.score(planted(3)[FREE], expect=2).printed


def test_a_task_that_spark_feeds_row_by_row_writes_nothing_until_it_has_read_all():
    """Or else the two could wait for each other's sockets for ever."""
    batches, read = [pa.record_batch({"x": [number] * number}) for number in range(1, 5)], []
    output = after_all_input(read.append(batch) or batch for batch in batches)
    assert (next(output), len(read)) == (batches[0], 4)
    assert list(output) == batches[1:]
