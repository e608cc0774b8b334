import datetime as dt
import gzip
import os
from decimal import Decimal

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.config.operations import TextFormat
from cate_spark.errors import ConfigError, DataError
from cate_spark.monitoring.inputs import Outcomes
from cate_spark.nightly.publishing import check_targets
from cate_spark.spark import files
from cate_spark.spark.batches import unwrap_worker_errors
from cate_spark.spark.tables import fingerprint, from_frame, open_table
from tests.support import PLANTED, spec_of


def save(path, columns, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table(columns), path, **options)
    return path


def read(spark, location, names, **options):
    return open_table(spark, str(location), names, TextFormat()).read(names, **options)


def rows(table):
    return sorted((tuple(row) for row in table.frame.drop("row").collect()), key=str)


def reads_in_python(table, capsys):
    table.frame.explain()
    return "MapInArrow" in capsys.readouterr().out


def test_odd_names_and_paths_go_through_sparks_own_reader(spark, tmp_path, capsys):
    folder = tmp_path / "a b [1] {x,y} 100% é"
    names = ["bureau.score", "Debt Ratio", "a:b", "back`tick", "source", "c0"]
    for number, file in enumerate(["one + 1.parquet", "t*o.parquet"]):
        unused = {"stamp": pa.array([1], pa.timestamp("ns"))}
        save(folder / file, {**{f" {name.upper()}": [number + i] for i, name in enumerate(names)}, **unused})
    table = read(spark, folder, ["absent", *names])
    assert table.names == tuple(names)
    assert table.frame.columns == ["c0", "c1", "c2", "c3", "c4", "c5", "source", "row", "problem"]
    assert rows(table) == [(*range(6), "one + 1.parquet", None), (*range(1, 7), "t*o.parquet", None)]
    assert table.frame.select(table.column("a:b")).columns == ["c2"]
    assert not reads_in_python(table, capsys)


def test_parquet_parts_are_aligned_by_name_and_widened(spark, tmp_path):
    save(
        tmp_path / "a.parquet", {"id": [9007199254740993], "x": [1], "code": [7.0], "void": [None], "n": [1]}
    )
    save(tmp_path / "b.parquet", {"void": [None], "code": ["A"], "X": [1.5], "id": [12345678901.0]})
    save(tmp_path / "c.parquet", {"id": [3], "x": [None], "n": pa.array([2], pa.int8())})
    table = read(spark, tmp_path, ["id", "x", "code", "void", "n"], verbatim=["id"])
    assert [kind for _, kind in table.frame.dtypes[:5]] == ["string", "double", "string", "string", "bigint"]
    assert rows(table) == [
        ("12345678901", 1.5, "A", None, None, "b.parquet", None),
        ("3", None, None, None, 2, "c.parquet", None),
        ("9007199254740993", 1.0, "7", None, 1, "a.parquet", None),
    ]


def test_column_types_read_alike_by_spark_and_by_arrow(spark, tmp_path, capsys):
    moment = dt.datetime(2024, 1, 31, 12, 30)
    cells = {
        "decimal": (Decimal("1.10"), pa.decimal128(9, 2)),
        "flag": (True, pa.bool_()),
        "day": (moment.date(), pa.date32()),
        "milli": (moment, pa.timestamp("ms")),
        "level": ("a", pa.dictionary(pa.int8(), pa.string())),
        "large": ("b", pa.large_string()),
        "byte": (255, pa.uint8()),
        "word": (2**32 - 1, pa.uint32()),
        "huge": (2**64 - 1, pa.uint64()),
        "void": (None, pa.null()),
        "nano": (moment, pa.timestamp("ns")),
    }
    path = save(
        tmp_path / "t.parquet", {name: pa.array([cell], kind) for name, (cell, kind) in cells.items()}
    )
    values = [cell for cell, _ in cells.values()]
    by_spark, by_arrow = read(spark, path, list(cells)[:-1]), read(spark, path, list(cells))
    assert rows(by_spark) == [(*values[:-1], "t.parquet", None)]
    assert rows(by_arrow) == [(*values, "t.parquet", None)]
    assert not reads_in_python(by_spark, capsys)


def test_timestamps_that_spark_wrote_need_no_python(spark, tmp_path, capsys):
    moment = dt.datetime(2024, 1, 31, 12, 30)
    path = save(
        tmp_path / "t.parquet", {"at": [moment]}, use_deprecated_int96_timestamps=True, store_schema=False
    )
    table = read(spark, path, ["at"])
    assert table.frame.selectExpr("unix_seconds(c0)").first()[0] == 1706704200
    assert not reads_in_python(table, capsys)


def test_partition_folders_give_columns(spark, tmp_path):
    save(tmp_path / "zip=007" / "at=a%3Ab" / "0.parquet", {"x": [1]})
    save(tmp_path / "zip=__HIVE_DEFAULT_PARTITION__" / "at=c" / "0.parquet", {"x": [2]})
    save(tmp_path / "zip=9" / "late" / "at=d" / "0.parquet", {"x": [3]})
    (tmp_path / "_SUCCESS").write_text("done")
    assert rows(read(spark, tmp_path, ["x", "zip", "at"])) == [
        (1, "007", "a:b", "zip=007/at=a%3Ab/0.parquet", None),
        (2, None, "c", "zip=__HIVE_DEFAULT_PARTITION__/at=c/0.parquet", None),
        (3, "9", "d", "zip=9/late/at=d/0.parquet", None),
    ]


def test_files_that_hadoop_cannot_name_and_relative_paths(spark, tmp_path, monkeypatch):
    save(tmp_path / "night" / "03:00.parquet", {"x": [1]})
    save(tmp_path / "night" / "plain.parquet", {"x": [2]})
    monkeypatch.chdir(tmp_path)
    assert rows(read(spark, "night/*.parquet", ["x"])) == [
        (1, "03:00.parquet", None),
        (2, "plain.parquet", None),
    ]


def test_text_files_are_aligned_by_name(spark, tmp_path):
    (tmp_path / "a.csv").write_text("id,x,y\n007,1.5,a\n7,,b\n8,1,c,d\nTotal,1.5,\n")
    (tmp_path / "b.csv.gz").write_bytes(gzip.compress("Export\n X ;ID\n1.234,5;1,0\n".encode("utf-16")))
    assert rows(read(spark, tmp_path, ["id", "x", "y"], verbatim=["id"])) == [
        ("007", "1.5", "a", "a.csv", None),
        ("1,0", "1,234.5", None, "b.csv.gz", None),
        ("7", None, "b", "a.csv", None),
        ("8", None, None, "a.csv", "the header has 3 cells, but the row starting '8,1,c,d' has 4"),
        ("Total", "1.5", None, "a.csv", "it is a totals line"),
    ]


def test_one_large_text_file_is_shared_between_tasks(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "TASK_BYTES", 10_000)
    monkeypatch.setattr(files, "HANDED_BYTES", 10_000)
    (tmp_path / "t.csv").write_text("id,x\n" + "".join(f"{n},{n}.5\n" for n in range(3000)))
    frame = read(spark, tmp_path, ["id", "x"]).frame.selectExpr("*", "spark_partition_id() AS task")
    found = frame.collect()
    assert [(row.c0, row.c1) for row in found] == [(str(n), f"{n}.5") for n in range(3000)]
    assert len({row.task for row in found}) > 2


def test_tables_with_no_rows_are_empty(spark, tmp_path):
    (tmp_path / "t.csv").write_text("id,x\n")
    save(tmp_path / "t.parquet", {"id": pa.array([], pa.int64())})
    table = read(spark, tmp_path, ["id", "x"])
    assert table.names == ("id", "x")
    assert rows(table) == []


def test_rows_are_kept_when_no_column_is(spark, tmp_path):
    (tmp_path / "t.csv").write_text("id,x\n1,2\n")
    save(tmp_path / "t.parquet", {"id": [1]})
    assert rows(read(spark, tmp_path, ["absent"])) == [("t.csv", None), ("t.parquet", None)]


def test_a_refusal_deep_in_a_file_comes_back_in_words(spark, tmp_path):
    (tmp_path / "t.csv").write_bytes(b"id,town\n" + b"1,Bern\n" * 50_000 + "2,Zürich\n".encode("cp1252"))
    table = read(spark, tmp_path, ["id", "town"])
    with pytest.raises(DataError) as refusal, unwrap_worker_errors():
        table.frame.groupBy("c1").count().collect()
    assert str(refusal.value).startswith("t.csv is not utf-8 text")
    assert str(refusal.value).endswith("`encoding: windows-1252`.")


def test_damage_inside_a_parquet_file_comes_back_in_words(spark, tmp_path):
    path = save(tmp_path / "t.parquet", {"x": list(range(1000))})
    path.write_bytes(b"PAR1" + b"\xff" * 100 + path.read_bytes()[104:])
    with pytest.raises(DataError, match=r"t\.parquet.*damaged"), unwrap_worker_errors():
        rows(read(spark, path, ["x"]))


def test_other_failures_pass_through():
    with pytest.raises(KeyError), unwrap_worker_errors():
        raise KeyError("x")


def test_catalog_tables_and_frames(spark):
    spark.sql("SELECT 7L AS ID, 1.5D AS `a.b`, NULL AS void").createOrReplaceTempView("accounts")
    assert rows(read(spark, "table:accounts", ["a.b", "id", "void"])) == [(1.5, 7, None, "accounts", None)]
    with pytest.raises(DataError, match="table:acounts"):
        read(spark, "table:acounts", ["id"])
    with pytest.raises(DataError, match="2 columns could be 'x'"):
        from_frame(spark.sql("SELECT 1 AS x, 2 AS x")).read(["x"])


def test_a_frames_fingerprint_follows_its_content(spark):
    def digest(values):
        return from_frame(spark.sql(f"SELECT *, map('k', 1) FROM VALUES {values}")).fingerprint()["digest"]

    assert digest("(1, NULL), (2, 3)") == digest("(2, 3), (1, NULL)") != digest("(NULL, 1), (2, 3)")


def test_a_files_fingerprint_ignores_its_time(spark, tmp_path):
    path = save(tmp_path / "t.parquet", {"x": [1, 2]})
    before = fingerprint(spark, str(path))
    os.utime(path, (0, 0))
    assert fingerprint(spark, str(path)) == before
    assert (before["location"], before["files"], before["bytes"]) == (str(path), 1, path.stat().st_size)


@pytest.mark.parametrize("ending", ["Total,1,30", "Total,1", "Source: the loan book,,"])
def test_outcomes_may_end_in_a_totals_line_or_a_note(spark, tmp_path, ending):
    (tmp_path / "t.csv").write_text(f"id,y,amount\na,1,10\nb,0,20\n{ending}\n")
    source = open_table(spark, str(tmp_path / "t.csv"), ["id", "y"], TextFormat())
    outcomes = Outcomes.read(source, spec_of(PLANTED), {})
    assert sorted(map(tuple, outcomes.frame.collect())) == [("a", "1"), ("b", "0")]


@pytest.mark.parametrize(
    "name",
    ["`night-plans`", "default.`night plans`", "night-plans", "nowhere.plans", "a.b.c.d", "a_view", "Scores"],
)
def test_a_name_that_cannot_be_published_to_is_refused_beforehand(spark, name):
    spark.sql("SELECT '' AS run_id, current_date() AS run_date").createOrReplaceTempView("a_view")
    with pytest.raises(ConfigError, match=r"publish\.plans"):
        check_targets(spark, {"predictions": "`scores`", "plans": name})
    assert not spark.catalog.tableExists("scores")
