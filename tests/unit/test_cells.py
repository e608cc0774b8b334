import datetime as dt
import random
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from cate_spark.config.names import match_names, require_names
from cate_spark.data.cells import guess_kind, is_filled, level_key, to_days, to_levels, to_numbers
from cate_spark.errors import DataError

NAN = float("nan")


def keys(cells):
    levels = to_levels(cells)
    return [levels.keys[index] if index >= 0 else None for index in levels.indices]


def test_numbers_as_people_write_them():
    written = {"8.90%": 8.9, "$1,200": 1200, "(300)": -300, ".00": 0, " 7 ": 7, "1E-3": 0.001, "TRUE": 1}
    written |= {"false": 0, "12,34,567": 1234567, "1'000.5": 1000.5, "−2": -2, "40-": -40, "9 €": 9}
    values, unreadable = to_numbers(pa.array(list(written)))
    assert values.tolist() == list(written.values())
    assert not unreadable.any()


def test_empty_cells_are_not_unreadable():
    values, unreadable = to_numbers(
        pa.array([None, "", " ", "NA", "n/a", "NULL", "?", ".", "#DIV/0!", "-inf"])
    )
    assert np.isnan(values).all()
    assert not unreadable.any()


@pytest.mark.parametrize(
    "cell",
    ["12x", "1,5", "0,123", "1,2345", "1234,567", "1.2.3", "(-3)", "$5%", "1 2", "0x1F", "1_000", "e5"],
)
def test_malformed_numbers_are_unreadable(cell):
    values, unreadable = to_numbers(pa.array(["1", cell]))
    assert_array_equal(values, [1, NAN])
    assert unreadable.tolist() == [False, True]


def test_any_style_of_a_number_reads_as_python_reads_its_digits():
    rng = random.Random(0)
    positive = ["{}", " {} ", "+{}", "${}", "£ {}", "{}%", "{} €"]
    negative = ["-{}", "({})", "-${}", "$-{}", "(${})", "$({})", "−{}", "{}-", "-{}%"]
    cells, expected = [], []
    for _ in range(5000):
        amount = Decimal(rng.randrange(10 ** rng.randint(1, 15))).scaleb(-rng.randint(0, 6))
        digits = f"{amount:,f}".replace(",", rng.choice(["", ",", " ", "\u00a0", "\u202f", "'"]))
        style = rng.choice(positive + negative)
        cells.append(style.format(digits))
        expected.append(float(amount) * (-1 if style in negative else 1))
    assert to_numbers(pa.array(cells))[0].tolist() == expected
    assert [float(key) for key in keys(pa.array(cells))] == expected


def test_a_cell_reads_the_same_alone_as_among_odd_ones():
    rng = random.Random(1)
    cells = ["".join(rng.choices("0011229.,-+e ()$%x", k=rng.randint(1, 6))) for _ in range(200)]
    values, unreadable = to_numbers(pa.array(cells))
    alone = [to_numbers(pa.array([cell])) for cell in cells]
    assert_array_equal(values, [value[0] for value, _ in alone])
    assert_array_equal(unreadable, [flag[0] for _, flag in alone])
    assert 25 < unreadable.sum() < 175


@pytest.mark.parametrize("kind", [pa.decimal128(12, 4), pa.decimal128(38, 18)])
def test_decimals_equal_their_text(kind):
    amounts = [Decimal(int(n)).scaleb(-4) for n in np.random.default_rng(0).integers(-(10**11), 10**11, 2000)]
    assert to_numbers(pa.array(amounts, kind))[0].tolist() == [float(amount) for amount in amounts]


@pytest.mark.parametrize(
    "cells",
    [
        pa.array([1, None], pa.uint8()),
        pa.array([True, None]),
        pa.array([1, NAN], pa.float32()),
        pa.array([Decimal("1.00"), None]),
        pa.array(["01", " "], pa.large_string()),
        pa.array(["x", "1.0", ""]).slice(1),
        pa.array(["TRUE", None]).dictionary_encode(),
        pa.chunked_array([[1.0], [], [None]], pa.float64()),
    ],
)
def test_every_type_gives_the_same_answers(cells):
    assert_array_equal(to_numbers(cells)[0], [1, NAN])
    assert keys(cells) == ["1", None]
    assert is_filled(cells).tolist() == [True, False]
    assert guess_kind(cells) == "number"


@pytest.mark.parametrize("cells", [pa.nulls(2), pa.nulls(2, pa.string()), pa.chunked_array([], pa.string())])
def test_void_columns_are_empty(cells):
    assert np.isnan(to_numbers(cells)[0]).all()
    assert not to_days(cells)[1].any()
    assert keys(cells) == [None] * len(cells)
    assert guess_kind(cells) == "number"


def test_clean_doubles_are_not_copied():
    values = np.arange(5.0)
    assert np.shares_memory(to_numbers(pa.array(values))[0], values)
    assert_array_equal(to_numbers(pa.array([np.inf, 1]))[0], [NAN, 1])


@pytest.mark.parametrize("cells", [pa.array([[1]]), pa.array([b"a"]), pa.array([{"a": 1}])])
def test_nested_and_binary_columns_are_refused(cells):
    for read in (to_numbers, to_days, to_levels, guess_kind, is_filled):
        with pytest.raises(DataError, match="only numbers, text"):
            read(cells)


def test_days_from_types_and_text():
    day = (dt.date(2024, 1, 31) - dt.date(1970, 1, 1)).days
    dates = ["2024-01-31", "2024/1/31", "31.01.2024", "31 Jan 2024", "31JAN2024", "January 31, 2024"]
    noons = [
        "2024-01-31 12:00",
        "2024-01-31T13:00:00+01:00",
        "2024-01-31T12:00:00.000Z",
        "2024-1-31 12:00 PM",
    ]
    days, unreadable = to_days(pa.array([*dates, *noons, "NA", None, "2024-02-30", "01/02/2024"]))
    assert_array_equal(days, [day] * 6 + [day + 0.5] * 4 + [NAN] * 4)
    assert unreadable.tolist() == [False] * 12 + [True] * 2
    for text in dates + noons:
        assert to_days(pa.array([text]))[0][0] == day + (text in noons) / 2
    assert to_days(pa.array([dt.date(2024, 1, 31)]))[0][0] == day
    assert to_days(pa.array([dt.datetime(2024, 1, 31, 12)], pa.timestamp("ns", "UTC")))[0][0] == day + 0.5


def test_levels_keep_their_spelling_and_share_a_key():
    levels = to_levels(pa.array([" Web ", "WEB", "NA", "12E3", "9007199254740993"]))
    assert levels.keys == ["web", "web", "na", "12e3", "9007199254740993"]
    assert levels.spellings[:2] == ["Web", "WEB"]


@pytest.mark.parametrize(
    "value",
    [7, 7.0, -0.0, 1e16, 1e-7, True, "Zürich ", 2**63 - 1, dt.date(2024, 1, 2), dt.datetime(2024, 1, 2, 3)],
)
def test_a_config_value_has_the_key_of_its_cell(value):
    assert keys(pa.array([value])) == [level_key(value)]


@pytest.mark.parametrize(
    ("cells", "kind"),
    [
        (["1"] * 19 + ["x"] + ["NA"] * 50, "number"),
        (["1", "2", "3", "x"], "category"),
        ([str(n) for n in range(30)] + ["x"] * 20, "number"),
        (["2024-01-31", "?"], "date"),
        (["01/02/2024", "03/04/2024"], "date"),
        (["yes", "no"], "category"),
    ],
)
def test_the_kind_of_text(cells, kind):
    assert guess_kind(pa.array(cells)) == kind


def test_names_match_exactly_first_and_then_loosely():
    present = ["Age", "age", " Debt\nRatio "]
    assert match_names(["age", "debt ratio", "gone"], present) == {
        "age": "age",
        "debt ratio": " Debt\nRatio ",
    }
    with pytest.raises(DataError, match="2 columns could be 'AGE'"):
        match_names(["AGE"], present)


def test_absent_names_come_with_the_nearest():
    with pytest.raises(
        DataError, match=r"(?s)night\.csv has no column 'income'. Did you mean 'incom'.*'zzz'"
    ):
        require_names(["id", "income", "zzz"], ["ID", "incom"], "night.csv")


@pytest.mark.parametrize("kind", [pa.float64(), pa.int32()])
def test_nulls_become_nan_in_any_slice(kind):
    rng = np.random.default_rng(0)
    whole = pa.array(rng.integers(-9, 9, 200), mask=rng.random(200) < 0.5).cast(kind)
    for start, size in rng.integers(0, 100, (50, 2)):
        part = whole.slice(start, size)
        assert np.array_equal(to_numbers(part)[0], np.array(part.to_pylist(), float), equal_nan=True)
