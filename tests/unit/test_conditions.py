"""Conditions without Spark. tests/spark/test_conditions.py compares them with Spark."""

import csv
import datetime as dt
import pickle
import random

import numpy as np
import pyarrow as pa
import pytest

from cate_spark.conditions.condition import Condition
from cate_spark.errors import ConfigError, DataError
from tests.conditions import TEXT, TRUE_FOR, TYPED, random_condition, random_tables, without_spark


def answers(sql, **columns):
    return without_spark(sql, pa.table(columns)).tolist()


@pytest.mark.parametrize(
    "table", [pa.table(TYPED), pa.Table.from_pylist(list(csv.DictReader(TEXT.splitlines())))]
)
def test_known_answers_on_typed_columns_and_on_text(table):
    assert {sql: list(np.flatnonzero(without_spark(sql, table)) + 1) for sql in TRUE_FOR} == TRUE_FOR
    assert {len(without_spark(sql, table[:0])) for sql in TRUE_FOR} == {0}


def test_a_record_has_one_answer_typed_or_as_text_and_alone_or_among_others():
    rng = random.Random(0)
    typed, text = random_tables(rng, 50)
    # A record whose only date has an unknown format is refused, so those are not tried alone.
    rows = [row for row, cell in enumerate(typed["mixed"].to_pylist()) if "/" not in (cell or "")]
    for sql in (random_condition(rng) for _ in range(300)):
        expected = without_spark(sql, typed)
        assert (without_spark(sql, text) == expected).all(), sql
        for row in rng.sample(rows, 2):
            assert without_spark(sql, text[row : row + 1]).tolist() == [expected[row]], sql


@pytest.mark.parametrize(
    ("first", "second", "true"),
    [
        ("9", "10", "<"),
        ("$1,000", "1e3", "="),
        ("31.01.2024", "2024-02-01", "<"),
        ("B", "A", ">"),
        (" ca", "CA", "= >"),
        ("12x", "5", ""),
        ("1234567890123456789", "1234567890123456788", ""),
    ],
)
def test_two_text_cells_are_compared_as_what_both_are(first, second, true):
    assert [sign for sign in "<=>" if answers(f"a {sign} b", a=[first], b=[second])[0]] == true.split()
    assert answers("a <> b", a=[first, "NA"], b=[second, "5"]) == ["=" not in true, False]


def test_the_names_that_a_condition_reads():
    sql = "AGE > 1 AND `a``b` = bureau.score AND home.state = 'x' AND exists(tags, x -> x > limit) -- note"
    condition = Condition(sql, ["age", "a`b", "bureau.score", "home", "x", "note"])
    assert condition.names == ["age", "a`b", "bureau.score", "home"]
    assert condition.missing == ["tags", "limit"]
    with pytest.raises(
        DataError, match=r"needs a column 'amout', which the table lacks\. Did you mean 'amount'"
    ):
        answers("amout > 1", amount=[1])


@pytest.mark.parametrize(
    "name",
    ["limit", "date", "year", "group", "order", "end", "values", "table", "left", "2nd_car", "größe", "user"],
)
def test_a_column_may_have_the_name_of_a_keyword(name):
    assert answers(f"{name} > 1 AND CAST({name} AS INT) < abs({name}) + 1", **{name: [1, 2]}) == [False, True]


@pytest.mark.parametrize(
    "sql", ["", "a >", "a b", "a = 'x", "(a > 1", "a > 1; a < 2", "a = ${x}", "SELECT a"]
)
def test_invalid_syntax_is_refused_at_once(sql):
    with pytest.raises(ConfigError, match="not valid Spark SQL"):
        Condition(sql, [])


@pytest.mark.parametrize(
    ("sql", "words"),
    [
        ("soundex(a) = 'x'", "the function soundex.*still works in `score`"),
        ("exists(a, x -> x > 1)", "the function exists"),
        (r"a RLIKE r'\bx'", "RLIKE with the pattern"),
        ("a RLIKE '[a-z&&[^x]]'", "RLIKE with the pattern"),
        ("to_date(a, 'MMM yy') > current_date", "the date format 'MMM yy'"),
        ("a + 1", "not true or false"),
        ("a > '01/02/2024'", "not a date with one meaning"),
        ("a > '2024-02-30'", "not a date with one meaning"),
    ],
)
def test_what_cannot_be_evaluated_is_refused_even_for_no_records(sql, words):
    with pytest.raises(ConfigError, match=words):
        answers(sql, a=pa.array([], pa.string()))


def test_a_code_may_look_like_a_date():
    assert answers("code = '01/02/2024'", code=["01/02/2024", "1/2/2024"]) == [True, False]
    assert answers("a >= '2024-03'", a=["2024-03", "2024-02"]) == [True, False]


def test_dates_in_an_unknown_format_are_refused_and_an_odd_cell_is_null():
    with pytest.raises(DataError, match="date_format"):
        answers("a > '2024-01-01'", a=["03/04/2024", None])
    assert answers("a > '2024-01-01'", a=["03/04/2024", "2024-04-03"]) == [False, True]
    assert answers("a = b", a=["x", "y", "1/2/24"], b=["x", "z", "z"]) == [True, False, False]


def test_the_types_that_pandas_and_parquet_give():
    today = dt.datetime.combine(dt.date.today(), dt.time(12))
    assert answers("a = 'ca'", a=pa.array(["CA", None]).dictionary_encode()) == [True, False]
    assert answers("a > current_date - 1", a=pa.array([today, None], pa.timestamp("ns"))) == [True, False]
    assert answers("a IS NULL AND coalesce(a > 1, a = 'x', year(a) > 1, a, true)", a=pa.nulls(1)) == [True]
    assert answers("CAST(a AS LONG) = 60", a=pa.array([60, 61], pa.timestamp("s", "UTC"))) == [True, False]
    assert answers("a.State = 'ca'", a=[{"state": "CA"}, None]) == [True, False]
    assert answers("a LIKE '12345678.5' OR a LIKE '7'", a=[7.0, 7.5]) == [True, False]
    with pytest.raises(DataError, match="no such field"):
        answers("a.town = 'x'", a=[{"state": "CA"}])


def test_a_condition_can_be_sent_to_a_worker():
    condition = pickle.loads(pickle.dumps(Condition("a > 1", ["a"])))
    assert condition.evaluate({"a": pa.array([1, 2])}, 2, ()).tolist() == [False, True]
