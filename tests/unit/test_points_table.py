import csv
import json
import math
from itertools import product
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from cate_spark.config.operations import TextFormat
from cate_spark.config.scorecard import Bin, Variable
from cate_spark.data.cells import level_key
from cate_spark.errors import ConfigError
from cate_spark.readers import points_table
from cate_spark.readers.points_table import read_points_table

DATA = Path(__file__).parents[1] / "data" / "scorecards"
INF = math.inf
WHOLE_LINE = ("(-inf, 5.00)", "[5.00, inf)")


def points_of(variable, value):
    """The reference scorer. None where no bin covers the value."""
    bins = variable.bins if isinstance(value, str) else variable.number_bins
    if value is None or value != value:
        found = [b for b in bins if b.missing]
    else:
        found = [b for b in bins if level_key(value) in map(level_key, b.values)] or [
            b for b in bins if b.range and b.range[0] <= value < b.range[1]
        ]
    assert len(found) <= 1
    return found[0].points if found else None


@pytest.fixture
def read(tmp_path):
    def read(content, codes=None, **text):
        (tmp_path / "points.csv").write_text(content, encoding="utf-8")
        return read_points_table(str(tmp_path / "points.csv"), TextFormat(**text), codes or {})

    return read


@pytest.fixture
def variable(tmp_path):
    """A variable `x` whose bins score 1, 2, 3 and so on."""

    def variable(*bins, codes=None, **text):
        with open(tmp_path / "x.csv", "w", newline="", encoding="utf-8") as file:
            rows = [("x", label, points) for points, label in enumerate(bins, 1)]
            csv.writer(file).writerows([("variable", "bin", "points"), *rows])
        return read_points_table(str(tmp_path / "x.csv"), TextFormat(**text), codes or {}).variables[0]

    return variable


@pytest.mark.parametrize(
    ("name", "extension"),
    [*product(["scorecardpy", "optbinning", "optbinning_named"], ["csv", "xlsx"]), ("toad", "csv")],
)
def test_scores_equal_the_librarys_own(name, extension):
    codes_file = DATA / f"{name}-special_values.json"
    codes = json.loads(codes_file.read_text()) if codes_file.exists() else {}
    card = read_points_table(str(DATA / f"{name}-points.{extension}"), TextFormat(), codes)
    records = pq.read_table(DATA / f"{name}-records.parquet").to_pylist()
    scores = [card.base_points + sum(points_of(v, row[v.name]) for v in card.variables) for row in records]
    assert scores == pytest.approx([row["score"] for row in records], abs=1e-9)
    assert {v.name for v in card.variables if v.is_category} == {"job", "region"}


@pytest.mark.parametrize("name", ["optbinning", "optbinning_named"])
def test_special_bins_in_use_need_their_codes(name):
    with pytest.raises(ConfigError, match=r"which values of 'enquiries'.*special_values"):
        read_points_table(str(DATA / f"{name}-points.csv"), TextFormat(), {})


@pytest.mark.parametrize(
    ("bins", "expected"),
    [
        (["[-inf,26.0)", "[26.0,inf)%,%missing"], {25.99: 1, 26: 2, None: 2}),
        (["(-Inf, 1]", "(1, 2]", "]2; +∞["], {1: 1, 1.0001: 2, 2: 2, 3: 3, None: None}),
        (["[1, 2]", "[3, 4]", "N/A"], {1.5: 1, 2: 1, 2.5: None, 4: 2, None: 3}),
        (["< 25", "[25, 60]", "> 60"], {24: 1, 25: 2, 60: 2, 61: 3}),
        (["[−1,5; 2,5)", "[2,5; 1e3)"], {-1.5: 1, 2.5: 2, 1000: None}),
        (["[0,1)%,%[5,6)", "[1,5)"], {0: 1, 5: 1, 4: 2}),
        (["-9%,%missing", "-8", "[-inf,inf)"], {-9.0: 1, None: 1, -8: 2, -7: 3}),
        (["-9%,%missing", "-9.0", "[-inf,inf)"], {-9: 2, None: 1}),
        (["['a' 'b c'\n \"d's\" 'e, f']", "['g\\'\"']"], {"B C": 1, "d's": 1, "e, f": 1, "g'\"": 2}),
        (["[np.str_('a'), np.int64(3)]", "[ 1.   2.5  nan]"], {"a": 1, 3: 1, 1: 2, 2.5: 2, None: 2}),
        (["['a', 'b']\nCategories (9, object): ['a', ..., 'z']", "[c d, e]"], {"b": 1, "c d": 2, "z": None}),
        (["<IntegerArray>\n[1, 3]\nLength: 2, dtype: Int64"], {1: 1, 2: None, 3: 1}),
        (["[1, 3]", "[2]"], {1: 1, 2: 2, 3: 1}),
        (["[4, 1]", "[2, 3]", "Special", "Missing"], {4: 1, 2.5: None, None: 4}),
        (["['missing' 'NA']", "['a']", "Missing"], {"missing": 1, "NA": 1, None: 3}),
        (["NA", "none", "missing"], {"NA": 1, "none": 2, None: 3, "missing": 3}),
        (["Missing", "missing", "Special"], {"Missing": 1, None: 2, "Special": 3}),
        (["21 to 25", "more than 69,000", "True", "1,5", "01/02/2024"], {"21 to 25": 1, True: 3, "1,5": 4}),
        (["(0,1]", "more than 1", "none"], {"(0,1]": 1, "none": 3, None: None}),
        (["['a', 'b']", "c", "missing"], {"b": 1, "c": 2, None: 3}),
        (["partial", "Total"], {"total": 2}),
        (["<30", "30-49", ">=50"], {29.9: 1, 30: 2, 49: 2, 49.5: None, 50: 3, "30-49": 2}),
        (["0", "1 to 2", "3+", "N/A"], {0: 1, 2: 2, 3: 3, 7: 3, None: 4, "3+": 3}),
        (["<=30", "30-50", "50 – 70", ">=70"], {30: 1, 31: 2, 50: None, 69: 3, 70: 4}),
        (["-5--1", "0-10%", "11%-20%"], {-5: 1, -1: 1, 10: 2, 20: 3, 21: None}),
        (["(-inf, 30)", "30-49", "[50, inf)"], {30: 2, 49: 2, 50: 3}),
        (["<5", "<10", "10+"], {"<10": 2, 7: None}),
        (["None", "1-2", "3+"], {"none": 1, "1-2": 2, 1: None}),
        (["None", "[0, 12)", "[12, inf)"], {None: 1, 0: 2}),
        (["A,B", "C"], {"A,B": 1, "A": None}),
    ],
)
def test_bins_hold_what_they_say(variable, bins, expected):
    found = variable(*bins, codes={"x": []})
    assert {value: points_of(found, value) for value in expected} == expected


@pytest.mark.parametrize(
    ("bins", "codes", "expected"),
    [
        (["Special"], {" X ": [-9], "*": [-8]}, {-9: 3, -8: 3, -7: 1}),
        (["Special", "-8"], {"*": [-9, -8]}, {-9: 3, -8: 4}),
        (["no file", "too old"], {"x": [-7, -9]}, {-7: 3, -9: 4}),
        ([], {"x": [-9]}, {-9: 1}),
    ],
)
def test_special_bins_take_the_configs_codes(variable, bins, codes, expected):
    found = variable(*WHOLE_LINE, *bins, "Missing", codes=codes)
    assert {value: points_of(found, value) for value in expected} == expected


@pytest.mark.parametrize(
    ("bins", "message"),
    [
        (["[0,10]", "[20,inf)", "[10,20)"], r"'\[0,10\]' and '\[10,20\)' of 'x' overlap"),
        (["[0,1)", "[0,1)"], "overlap"),
        (["a%,%7", "7.0"], "'a%,%7' and '7.0' of 'x' overlap"),
        (["Rent", "rent "], "overlap"),
        (["[0,1)%,%missing", "Missing"], "both hold empty cells"),
        (["-9", "-9.0", "[0,1)"], "both hold '-9'"),
        (["['a' 'b' ... 'y' 'z']"], "hides some"),
        (["<StringArray>\n['a',\n ...\n 'z']\nLength: 200, dtype: str"], "hides some"),
        (["[0.01, 0.01)"], "show_digits"),
        (["[5,1)"], "lower end first"),
        (["[0,1)", "[1,2"], "no whole interval"),
        (["[-inf,1)", "one to two", "[2,inf)"], "'one to two' of 'x' cannot be read"),
        (["['a' 'b]"], "quotes"),
        (["[’a’ ’b’]"], "curly"),
        (["a", ""], "blank"),
        (["[0, 1,000)"], "decimal"),
        (["None", "[1, 3)", "[3, inf)"], "'None' of 'x' cannot be read: it may mean zero or an empty cell"),
        ([*WHOLE_LINE, "a", "b", "Missing"], "one code for each bin"),
    ],
)
def test_bad_bins_are_refused(variable, bins, message):
    with pytest.raises(ConfigError, match=message):
        variable(*bins, codes={"*": [-9]})


def test_the_config_settles_a_comma(variable):
    assert variable("[0, 1,000)", decimal=".").bins == (Bin(1, (0, 1000)),)
    assert variable("[0; 1,000)", decimal=",").bins == (Bin(1, (0, 1)),)
    assert variable("[0; 1.000)", decimal=",").bins == (Bin(1, (0, 1000)),)
    assert variable("[0.0,1.125)", decimal=",").bins == (Bin(1, (0, 1.125)),)
    assert variable("[0, 20.000)", decimal=",").bins == (Bin(1, (0, 20_000)),)
    assert variable("[0, 1.020.000)", decimal=",").bins == (Bin(1, (0, 1_020_000)),)
    assert variable("[0, 20.000)", "[20.000, 20.25)", decimal=",").bins[0] == Bin(1, (0, 20))
    assert variable("0,5-20.000", decimal=",").number_bins[0].range[0] == 0.5
    assert "decimal" in variable("<20.000", "20.000+").range_problem


def test_reading_typed_ranges_leaves_a_stored_table_equal(variable):
    assert variable("<30", "30+") == Variable("x", (Bin(1, values=("<30",)), Bin(2, values=("30+",))))


def test_a_retyped_table(read):
    card = read(
        'Our scorecard\n\nCharacteristic;Attribute;Score\nBase points;;600,5\nAge;;\n;"[18; 25,5)";1\n'
        ";[25.5,inf);-2,25\n\nHome;own;+3\nAGE;missing;0\nTotal;;602,25\n"
    )
    assert card.base_points == 600.5
    assert [(v.name, v.bins) for v in card.variables] == [
        ("Age", (Bin(1, (18, 25.5)), Bin(-2.25, (25.5, INF)), Bin(0, missing=True))),
        ("Home", (Bin(3, values=("own",)),)),
    ]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        ("variable,bin,points\n", "no bins"),
        ("variable,bin,woe\nx,a,1\n", "lacks 'points'. Its headings are 'variable', 'bin', 'woe'"),
        ("variable,bin,points\nx,a,1\nx,b,ten\n", "'x', bin 'b', are 'ten'"),
        ("variable,bin,points\nx,a,1\nx,b,\n", "'x', bin 'b', are ''"),
        ("variable,bin,points\nx,a,1e300\n", "between"),
        ("variable,bin,points\nbasepoints,,1\n,a,1\n", "no variable"),
        ("variable,bin,points\nbasepoints,,1\nintercept,,2\nx,a,1\n", "2 rows of base points"),
        ("variable,bin,points\nx,a,1\ny,[0,1),1\n", "Quote any cell"),
    ],
)
def test_bad_tables_are_refused(read, content, message):
    with pytest.raises(ConfigError, match=message):
        read(content)


def test_the_limits_are_stated(read):
    rows = "".join(f"x,c{number},1\n" for number in range(points_table.MAX_ROWS + 1))
    for body in (rows, f"x,a,1\nx,{'b' * points_table.MAX_CHARACTERS},1\n"):
        with pytest.raises(ConfigError, match="limit of 10,000 rows, or of 1,000,000 characters"):
            read(f"variable,bin,points\n{body}")
