"""Cells that workers read for themselves, against those that Spark hands them."""

import datetime as dt
from dataclasses import replace
from decimal import Decimal
from itertools import chain

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from cate_spark.errors import DataError
from cate_spark.spark.batches import unwrap_worker_errors
from cate_spark.spark.tables import Bypass
from tests.spark.test_tables import read, save


def bypassing(table):
    return {table.names[int(label[1:])] for label in table.bypass.among(table.frame.columns).labels}


def assert_same_both_ways(table):
    direct, by_spark = table.collect(), replace(table, bypass=Bypass()).collect()
    assert direct.schema.types == by_spark.schema.types
    assert repr(direct.to_pylist()) == repr(by_spark.to_pylist())
    return direct


def test_every_type_and_mixture_of_types_arrives_alike(spark, tmp_path):
    first = {
        "decimal": pa.array([Decimal("1.10"), None], pa.decimal128(9, 2)),
        "flag": [True, None],
        "level": pa.array(["é", None]).dictionary_encode(),
        "huge": pa.array([2**64 - 1, 0], pa.uint64()),
        "odd": [float("nan"), -0.0],
        "widened": [2**53 + 1, None],
        "single": pa.array([0.1, None], pa.float32()),
        "void": [None, None],
        "mixed": [7.0, 1e20],
        "day": [dt.date(2024, 1, 31), None],
    }
    second = {"WIDENED": [0.5], "single": [0.1], "void": [3], "mixed": ["A"], "late": ["yes"]}
    save(tmp_path / "zip=007" / "one + 1%.parquet", first)
    save(tmp_path / "zip=a%3Ab" / "é [2].parquet", second)
    table = read(spark, tmp_path, [*first, "late", "zip"])
    assert set(table.names) - bypassing(table) == {"mixed", "day"}
    assert len(assert_same_both_ways(table)) == 3


def test_a_pool_is_true_where_any_of_its_columns_is_filled(spark, tmp_path):
    rng = np.random.default_rng(0)

    def mostly_null(*values, kind=None):
        return pa.array(
            [[*values, None][at] for at in rng.integers(0, 2 * len(values), 90).clip(max=len(values))], kind
        )

    def columns(first_id):
        return {
            "id": np.arange(first_id, first_id + 90),
            "a.b": mostly_null(0.0, float("nan"), float("inf")),
            "half": mostly_null(float("nan"), 1.0, kind=pa.float32()),
            "word": mostly_null("x", "", " \u00a0", " Null", "\\N").dictionary_encode(),
            "day": mostly_null(dt.date(2024, 1, 31)),
            "flag": mostly_null(False),
            "mixed": mostly_null("", "A") if first_id else mostly_null(float("nan"), 7.0),
        }

    files = [columns(0), columns(90) | {"late": mostly_null(0)}]
    save(tmp_path / "zip=007" / "a.parquet", files[0], row_group_size=40)
    save(tmp_path / "zip=__HIVE_DEFAULT_PARTITION__" / "b.parquet", files[1])
    pools = [["absent", "a.b", "HALF"], ["word", "day", "mixed"], ["late", "flag"], ["zip"], ["nowhere"]]
    table = read(spark, tmp_path, ["id", *chain(*pools)], pools=pools)
    assert set(table.names) == bypassing(table) == {"id", "a.b", "word", "late", "zip"}

    def filled(value):
        return value is not None and value == value and str(value).strip() not in ("", "Null", "\\N")

    files[0]["zip"] = ["007"] * 90
    rows = [row for file in files for row in pa.table(file).to_pylist()]
    found = assert_same_both_ways(table).sort_by("c0")
    for pool, column in zip(pools, found.columns[1:5], strict=False):
        assert column.to_pylist() == [any(filled(row.get(n.lower())) for n in pool) or None for row in rows]


def test_spark_and_arrow_agree_on_which_characters_are_blank(spark, tmp_path):
    characters = [chr(code) for code in range(0x10000) if not 0xD800 <= code < 0xE000]
    path = save(tmp_path / "t.parquet", {"word": characters})
    found = assert_same_both_ways(read(spark, path, ["word"], pools=[["word"]]))
    assert found["c0"].is_null().to_pylist() == [c.isspace() or c in "?.-–—" for c in characters]


def test_addresses_hold_across_splits_filters_and_joins(spark, tmp_path):
    for start in (0, 3000):
        ids = np.arange(start, start + 3000)
        save(tmp_path / f"{start}.parquet", {"id": ids, "x": ids / 2}, row_group_size=700, data_page_size=256)
    spark.conf.set("spark.sql.files.maxPartitionBytes", 20_000)
    try:
        table = read(spark, tmp_path, ["id", "x"])
        frame = table.frame.withColumn("key", F.col("c0")).where("c0 BETWEEN 900 AND 5000 AND c0 % 7 > 0")
        assert frame.rdd.getNumPartitions() > 2
        joined = frame.join(spark.range(4990, 6010).toDF("key"), "key", "full_outer")
        table = table.with_shuffled(joined, "key")
        found = table.collect()
    finally:
        spark.conf.unset("spark.sql.files.maxPartitionBytes")
    assert bypassing(table) == {"id", "x"}
    kept = {key for key in range(900, 5001) if key % 7}
    expected = [(key, key / 2 if key in kept else None) for key in sorted(kept | set(range(4990, 6010)))]
    assert sorted(zip(found["key"].to_pylist(), found["c1"].to_pylist(), strict=True)) == expected


def test_spark_reads_no_column_that_a_worker_does(spark, tmp_path, capsys):
    table = read(
        spark, save(tmp_path / "t.parquet", {"amount": [1.5], "day": [dt.date.min]}), ["amount", "day"]
    )
    table.map(iter, "unused int").explain("formatted")
    (schema,) = (line for line in capsys.readouterr().out.splitlines() if line.startswith("ReadSchema"))
    assert "day" in schema
    assert "amount" not in schema


def test_columns_beyond_a_workers_memory_go_through_spark(spark, tmp_path, monkeypatch):
    monkeypatch.setattr("cate_spark.spark.tables._READER_BYTES", 150_000)
    table = read(spark, save(tmp_path / "t.parquet", {name: [ord(name)] for name in "abcd"}), list("abcd"))
    assert bypassing(table) == {"a", "b"}
    assert_same_both_ways(table)
    assert not bypassing(table.with_shuffled(table.frame, "c0"))


def test_a_table_with_a_text_file_goes_through_spark(spark, tmp_path):
    save(tmp_path / "a.parquet", {"word": ["a"]})
    (tmp_path / "b.csv").write_text("word,x\nb,1\n")
    assert sorted(read(spark, tmp_path, ["word"]).collect()["c0"].to_pylist()) == ["a", "b"]


def test_a_file_that_changes_meanwhile_is_refused_in_words(spark, tmp_path):
    table = read(spark, save(tmp_path / "t.parquet", {"x": [1, 2]}), ["x"])
    save(tmp_path / "t.parquet", {"x": [3, 4]})
    with pytest.raises(DataError, match=r"t\.parquet changed during the run"), unwrap_worker_errors():
        table.collect()
