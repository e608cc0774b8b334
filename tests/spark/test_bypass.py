"""Cells that workers read for themselves, against those that Spark hands them."""

import datetime as dt
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from cate_spark.errors import DataError
from cate_spark.spark.bypass import Bypass
from cate_spark.spark.workers import refusals_in_words
from tests.spark.test_tables import read, save


def bypassing(table):
    return {table.names[int(label[1:])] for label in table.bypass.among(table.frame.columns).columns}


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
    monkeypatch.setattr("cate_spark.spark.bypass._READER_BYTES", 150_000)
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
    with pytest.raises(DataError, match=r"t\.parquet changed during the run"), refusals_in_words():
        table.collect()
