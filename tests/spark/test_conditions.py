import datetime as dt
import logging

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.errors import ConfigError, DataError
from cate_spark.spark.tables import from_frame, open_table
from cate_spark.spark.workers import unwrap_worker_errors
from cate_spark.spec.operations import TextFormat

TYPED = {
    "id": [1, 2, 3, 4],
    "consent": [True, False, None, True],
    "flag": [1, 0, None, 0],
    "amount": [25000.5, 9000.0, float("nan"), -300.0],
    "Credit Limit": [100000, 800, 5, 0],
    "state": ["CA", "NY", None, "CA"],
    "zip": ["02134", "10001", None, "94105"],
    "opened": [dt.date(2024, 1, 31), dt.date(2023, 6, 1), None, dt.date(2024, 3, 1)],
}
TEXT = """id,consent,flag,amount,Credit Limit,state,zip,opened
1,TRUE,1.0,"$25,000.50",100000,CA,02134,31.01.2024
2,no,0,9000,800,NY,10001,2023-06-01
3,,NA,12x,5,,,soon
4, Y,0,(300),0, ca ,94105,2024/03/01
"""
TRUE_FOR = {
    "consent": [1, 4],
    "NOT consent": [2],
    "(flag) OR (consent AND amount < 0)": [1, 4],
    "consent = 1 AND flag <> true": [4],
    "NOT coalesce(consent, false)": [2, 3],
    "amount > 25000": [1],
    "25000 >= AMOUNT -- the amount's limit": [2, 4],
    "amount BETWEEN 0 AND `credit limit`": [1],
    "amount / `Credit Limit` > 1 OR id = 4": [2, 4],
    "1 / (id - 1) > 0.4": [2, 3],
    "state <> 'CA'": [2],
    "state NOT IN ('NY', \"TX\") AND zip LIKE '02%'": [1],
    "state IS NULL AND 'state' = 'state'": [3],
    "substr(zip, 1, 1) = '0'": [1],
    "opened >= '2024-01-31'": [1, 4],
    "opened < DATE '2024-03-01' - INTERVAL 60 DAYS": [2],
    "to_date(opened) >= DATE '2024-01-31'": [1, 4],
    "year(opened) = 2024 AND datediff('2024-02-01', opened) = 1": [1],
    "1 / (id - 1) > 0.4 AND 1 / (id - 1) < 0.9": [3],
    "months_between(date_add(opened, 1), opened) > 0": [1, 2, 4],
    "true": [1, 2, 3, 4],
}


@pytest.fixture(params=["true", "false"])
def ansi_on_or_off(spark, request):
    before = spark.conf.get("spark.sql.ansi.enabled")
    spark.conf.set("spark.sql.ansi.enabled", request.param)
    yield
    spark.conf.set("spark.sql.ansi.enabled", before)


def test_conditions_agree_on_text_and_parquet(spark, tmp_path, ansi_on_or_off):
    (tmp_path / "t.csv").write_text(TEXT)
    pq.write_table(pa.table(TYPED), tmp_path / "t.parquet")
    aliases = {f"rule {number}": sql for number, sql in enumerate(TRUE_FOR)}
    for name in ("t.csv", "t.parquet"):
        table = open_table(spark, str(tmp_path / name), ["id"], TextFormat()).read(["id"], ["id"], aliases)
        assert table.frame.columns == ["c0", "source", "row", "problem", *aliases]
        rows = table.frame.collect()
        assert {
            sql: [int(row.c0) for row in rows if row[alias]] for alias, sql in aliases.items()
        } == TRUE_FOR
        assert None not in {row[alias] for row in rows for alias in aliases}


def test_dotted_names_and_struct_fields(spark):
    frame = spark.sql("SELECT '700' AS `bureau.score`, named_struct('state', 'CA') AS address")
    table = from_frame(frame).read([], conditions={"ok": "bureau.score > 650 AND address.state = 'CA'"})
    assert table.frame.first().ok


@pytest.mark.parametrize(
    ("sql", "error", "words"),
    [
        ("amount >", ConfigError, "not valid Spark SQL"),
        ("amount + 1", ConfigError, "not true or false"),
        ("max(amount) > 1", ConfigError, "not valid Spark SQL"),
        ("amout > 1", DataError, "Did you mean 'amount'"),
        ("source = 'web'", DataError, "needs a column 'source'"),
    ],
)
def test_a_bad_condition_is_quoted(spark, monkeypatch, sql, error, words):
    logged = []
    monkeypatch.setattr(logging.Logger, "handle", lambda _, record: logged.append(record.levelno))
    with pytest.raises(error, match=words) as refusal:
        from_frame(spark.sql("SELECT 1 AS amount")).read(["amount"], conditions={"ok": sql})
    assert repr(sql) in str(refusal.value)
    assert "__" not in str(refusal.value)
    assert logging.ERROR not in logged


def true_for(source, conditions, **options):
    aliases = {f"rule{number}": sql for number, sql in enumerate(conditions)}
    rows = source.read(["id"], conditions=aliases, **options).frame.collect()
    return {sql: [int(row.c0) for row in rows if row[alias]] for alias, sql in aliases.items()}


def test_exact_text_and_a_date_format_hold_in_files_and_tables(spark, tmp_path):
    table = pa.table({"id": [1, 2], "code": ["042", "42"], "due ${day}": ["03/04/2023", "04/03/2023"]})
    pq.write_table(table, tmp_path / "t.parquet")
    spark.createDataFrame(table.to_pandas()).createOrReplaceTempView("codes")
    expected = {
        "code = '042'": [1],
        "code IN (42, 7)": [2],
        "code > 41 AND '${day}' <> ''": [1, 2],
        "`due ${day}` > '2023-04-01'": [1],
        "`due ${day}` BETWEEN '01.03.2023' AND '31 Mar 2023'": [2],
    }
    for location in (str(tmp_path / "t.parquet"), "table:codes"):
        source = open_table(spark, location, ["id"], TextFormat(date_format="DD/MM/YYYY"))
        assert true_for(source, expected, roles={"CODE": "exact"}) == expected
    source = open_table(spark, str(tmp_path / "t.parquet"), ["id"], TextFormat())
    with pytest.raises(DataError, match="date_format"), unwrap_worker_errors():
        true_for(source, ["`due ${day}` > '2023-04-01'"])


@pytest.mark.parametrize("first", ["03/04/2023", "13/04/2023"])
def test_a_rule_may_state_the_format_of_dates_that_the_reader_rewrites(
    spark, tmp_path, ansi_on_or_off, first
):
    (tmp_path / "t.csv").write_text(
        f"id,day,region\n1,{first},North\xa0East\n2,04/03/2023,Land's End\n3,soon,north east\n",
        encoding="utf-8",
    )
    expected = {
        "to_date(day, 'dd/MM/yyyy') > '2023-04-01'": [1],
        "region = 'North East'": [1, 3],
        "region = 'Land’s End'": [2],
    }
    for date_format in (None, "DD/MM/YYYY"):
        source = open_table(spark, str(tmp_path / "t.csv"), ["id"], TextFormat(date_format=date_format))
        assert true_for(source, expected) == expected
