import datetime as dt
import logging
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from pyspark.sql import functions as F

from cate_spark.config.operations import TextFormat
from cate_spark.errors import ConfigError, DataError
from cate_spark.spark.batches import unwrap_worker_errors
from cate_spark.spark.tables import from_frame, open_table
from tests.conditions import EXACT, TEXT, TRUE_FOR, TYPED, random_condition, random_tables, without_spark


@pytest.fixture
def configure(spark):
    """Changes settings under spark.sql for one test."""
    before = {}

    def change(name, value):
        before.setdefault(name, spark.conf.get(f"spark.sql.{name}"))
        spark.conf.set(f"spark.sql.{name}", value)

    yield change
    for name, value in before.items():
        spark.conf.set(f"spark.sql.{name}", value)


@pytest.fixture(params=["true", "false"])
def ansi_on_or_off(configure, request):
    configure("ansi.enabled", request.param)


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
        ("sound_ex(amount) = 'a'", ConfigError, "sound_ex"),
        ("soundex(amount)", ConfigError, "not true or false"),
        ("amount.cents > 1", ConfigError, "not valid Spark SQL"),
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


def as_frame(spark, table, path):
    pq.write_table(table, path)
    return spark.read.parquet(str(path))


def with_spark(frame, conditions):
    aliases = {f"rule{number}": sql for number, sql in enumerate(conditions)}
    table = from_frame(frame).read([], conditions=aliases, roles=dict.fromkeys(EXACT, "exact"))
    return np.array(table.frame.select(*aliases).collect()).T


@pytest.mark.parametrize(("is_text", "ansi"), [(False, "true"), (True, "false")])
@pytest.mark.parametrize("seed", [0, *(pytest.param(n, marks=pytest.mark.platform) for n in range(1, 5))])
def test_random_conditions_mean_the_same_with_and_without_spark(
    spark, configure, tmp_path, seed, is_text, ansi
):
    configure("ansi.enabled", ansi if seed % 2 == 0 else str(ansi == "false"))
    configure("session.timeZone", "America/New_York")
    rng = random.Random(2 * seed + is_text)
    table = random_tables(rng, 100)[is_text]
    conditions = [random_condition(rng) for _ in range(120)]
    frame = as_frame(spark, table, tmp_path / "t.parquet")
    if not is_text:  # Spark reads Arrow's durations from Parquet as whole numbers
        frame = frame.withColumn("tenure", F.expr("tenure * INTERVAL '0.000001' SECOND"))
    answers = with_spark(frame, conditions)
    pairs = zip(conditions, answers, strict=True)
    assert [sql for sql, answer in pairs if (answer != without_spark(sql, table)).any()] == []
    assert (answers.any(axis=1) & ~answers.all(axis=1)).mean() > 0.5


AS_SPARK_READS_THEM = r"""
    income * 0.35 >= rent
    income * 0.1 + income * 0.2 = income * 0.3
    rent / income > 0.3 OR debts - 1 * 2 - 1 < 0
    NOT rent / debts > 100 AND debts IS NOT NULL
    income div 7 % 3 = 1 OR -debts % 2 = -1
    round(rent / 8, 2) IN (0.13, 43.75, NULL) OR floor(-rent) = -1
    (debts NOT IN (0, NULL)) IS NULL
    debts + income % 3 * 2 = 4
    debts = income IS NULL OR debts > 1 IS TRUE
    NOT debts > 1 IN (true)
    name NOT LIKE ANY ('a%', '%b')
    NOT name LIKE ANY ('a%', '%b')
    debts NOT BETWEEN 1 AND 2 AND rent <=> 350 OR debts <=> NULL
    CASE debts WHEN 0 THEN 1 WHEN 1 THEN 0 END = 1
    greatest(debts, 1) + coalesce(nullif(debts, 0), 5) > 4
    CAST(rent / 3 AS INT) = 116 OR CAST(rent AS DECIMAL(3, 1)) > 0.5
    name NOT LIKE '%\_%' AND name NOT LIKE 'a!%' ESCAPE '!'
    name LIKE ALL ('a%', '%b') OR name = 'o\'hara' OR name RLIKE r'^\w\\.$'
    substr(name, -2) || 'x' = 'rax' OR substring(name FROM 2 FOR 1) = '\u005f'
    trim(LEADING FROM concat(' ', name)) = name AND right(name, 0) = ''
    name > 'a_' AND substr(name, 0, 2) <> 'an'
    born + INTERVAL 18 YEARS <= applied
    applied - INTERVAL 1 YEAR 6 MONTHS > born
    applied - INTERVAL 18 YEARS + INTERVAL 1 DAY > born
    applied - INTERVAL '1' DAY + 1 = applied
    applied - born > INTERVAL 6574 DAYS
    born + 6575 > applied
    months_between(applied, born) >= 216
    add_months(born, 216) = last_day(applied)
    datediff(applied, born) / 365.25 >= 18 AND dayofweek(applied) <> 5
    year(current_date) > year(born) AND current_timestamp() > applied
    id = 1234567890123456789 OR id % 10 = 7
    id <> other_id
""".strip().splitlines()
ONLY_IN_SPARK = r"""
    soundex(name) = 'A500' OR 1 / debts > 0.6
    initcap(name) = 'Ann' AND rent > debts
    exists(tags, tag -> tag = name OR length(TAG) > debts + 3)
    array_contains(tags, '${x}') OR tags[0] = 'o\'hara'
    tags = array('ann') OR size(concat(tags, tags)) = 4
    abs(xxhash64(id)) % 2 = 1
    date_trunc('year', applied) - INTERVAL 17 YEARS > born
    date_format(born, 'MMM') = 'Feb' -- a comment's end
    timestampdiff(YEAR, born, applied) >= 18
    born + INTERVAL '18-1' YEAR TO MONTH > applied
    log2(rent / debts) > 8 OR income = 3
    name RLIKE r'^\p{Lower}+$'
    CAST(year(born) AS STRING) LIKE '%6'
    to_date('28 Feb 2006', 'dd MMM yyyy') = born
    pmod(-debts, 3) = 1 AND lpad(name, 5, '0') = '00ann'
    debts IN (SELECT id FROM range(2))
""".strip().splitlines()


@pytest.fixture(scope="module")
def applicants():
    rng = random.Random(0)
    values = {
        "income": [1000, 3, 700, 1100, 0],
        "rent": [Decimal("350.00"), Decimal("1.00"), Decimal("245.00"), Decimal("385.00")],
        "debts": [0, 1, 2, 5],
        "name": ["ann", "o'hara", "a_b", "a%", "a\\b"],
        "born": [dt.date(2006, 2, 28), dt.date(2006, 3, 1), dt.date(2004, 2, 29), dt.date(2022, 9, 1)],
        "applied": [dt.date(2024, 2, 28), dt.date(2024, 2, 29), dt.date(2022, 2, 28), dt.date(2024, 3, 1)],
        "id": [1234567890123456789, 1234567890123456788, 1234567890123456787],
        "other_id": [1234567890123456789, 5],
        "tags": [["ann"], ["${x}", "b"], ["o'hara"]],
    }
    return pa.table({name: rng.choices([*each, None], k=300) for name, each in values.items()})


def test_clean_typed_columns_give_the_answers_of_spark_itself(spark, configure, tmp_path, applicants):
    frame, conditions = (
        as_frame(spark, applicants, tmp_path / "t.parquet"),
        AS_SPARK_READS_THEM + ONLY_IN_SPARK,
    )
    configure("ansi.enabled", "true")
    answers = dict(zip(conditions, with_spark(frame, conditions), strict=True))
    configure("ansi.enabled", "false")
    configure("variable.substitute", "false")
    expected = np.array(frame.selectExpr(*(f"({sql}\n) <=> true" for sql in conditions)).collect()).T
    for sql, own in zip(conditions, expected, strict=True):
        assert 0 < own.sum() < len(own), sql
        assert (answers[sql] == own).all(), sql
        if sql in AS_SPARK_READS_THEM:
            assert (without_spark(sql, applicants) == own).all(), sql
        else:
            with pytest.raises(ConfigError, match="still works in `score`"):
                without_spark(sql, applicants)


def test_beside_a_function_that_only_spark_has_columns_are_read_as_everywhere(
    spark, tmp_path, ansi_on_or_off
):
    (tmp_path / "t.csv").write_text(TEXT)
    expected = {
        "soundex(state) IS NOT NULL AND state = 'ca' AND consent": [1, 4],
        "log2(amount) > 14 OR weekofyear(opened) = 22": [1, 2],
        "log2(1024) * 100 < amount": [1, 2],
        "size(split(if(amount > `Credit Limit`, 'a b', 'a'), ' ')) = 2": [2],
        "initcap('o''hara') = concat('O', \"'\", 'hara') AND flag": [1],
        "make_date(2024, 1, 30) < opened": [1, 4],
    }
    assert true_for(open_table(spark, str(tmp_path / "t.csv"), ["id"], TextFormat()), expected) == expected
