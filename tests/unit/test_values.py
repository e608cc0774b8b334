"""Values that are easy to misread: words for "missing", exact codes, float32, dates and labels."""

from datetime import date

import numpy as np
import pyarrow as pa
import pytest

from cate_spark.data.cells import level_key, to_numbers
from cate_spark.data.column import EMPTY, FREE, OTHER, Column
from cate_spark.data.encoder import Encoder
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.errors import DataError
from tests.support import spec_of

CONFIG = {"label": "y", "observed": "free", "products": {"bureau": {"price": 1, "columns": ["a", "b"]}}}


def arrays(**columns):
    size = len(next(iter(columns.values())))
    return {name: pa.array(cells) for name, cells in {"free": [1] * size, "a": [1] * size, **columns}.items()}


def classes_of(values, positive=(), **config):
    spec = spec_of(CONFIG | {"label": {"column": "y", "positive": list(positive)}} | config)
    return Classes.fit(spec, pa.array(values))


@pytest.mark.parametrize("history", [["x", "y"], ["x", "NA", "NULL", "\\N"]])
@pytest.mark.parametrize("shortlisted", [True, False])
def test_words_for_missing_do_not_hold_a_product(history, shortlisted):
    encoder = Encoder.fit(spec_of(CONFIG), arrays(b=history))
    encoder = Encoder(encoder.spec, encoder.columns[: 2 + shortlisted])
    words = ["NA", "NULL", "\\N", " n/a ", "None", ""]
    batch, errors = encoder.encode(arrays(a=[*words, "NA", "3"], b=[*words, "x", "NA"]))
    assert batch.held.tolist() == [[False] * 6 + [True] * 2]
    assert np.isnan(batch.values[1:, :6]).all()
    batch, errors = encoder.encode(arrays(a=words[:3], b=words[:3], bureau_status=words[:3]))
    assert not (batch.held.any())
    assert not (errors.reasons)


@pytest.mark.parametrize(("level", "config"), [("None", {}), ("-", {}), ("NA", {"exact_text": ["b"]})])
def test_a_level_that_is_an_answer_holds_its_product(level, config):
    encoder = Encoder.fit(spec_of(CONFIG | config), arrays(b=[level, "+"] * 5))
    assert encoder.encode(arrays(a=["", ""], b=[level, "NULL"]))[0].held.tolist() == [[True, False]]


@pytest.mark.parametrize(
    ("values", "positive", "expected"),
    [
        (["None", "Minor", "Serious", "NA"], [], [1, 0, 2, UNLABELLED]),
        (["None", "Minor", "Serious"], ["Serious"], [0, 0, 1]),
        (["none", "Minor", "Serious"], ["Minor", "Serious"], [0, 1, 1]),
        (["N/A", "paid"], ["n/a"], [1, 0]),
        (["None", "0", "1"], [], [UNLABELLED, 0, 1]),
        (["None", "no", "yes"], ["yes"], [UNLABELLED, 0, 1]),
    ],
)
def test_none_is_a_class_among_words(values, positive, expected):
    assert classes_of(values, positive).read(pa.array(values)).tolist() == expected


@pytest.mark.parametrize(
    ("mean", "most"), [(0.1, 99), (0.4, 2), (0.4, 3), (1, 3), (1, 99), (2, 5), (2, 99), (4, 99)]
)
@pytest.mark.parametrize("spread", [0, 0.4])
def test_a_label_of_counts_is_refused_until_the_config_says_what_it_is(mean, most, spread):
    for seed in range(10):
        rng = np.random.default_rng(seed)
        claims = rng.poisson(mean * rng.lognormal(0, spread, 2000)).clip(0, most)
        with pytest.raises(DataError, match=r"`label\.positive: \[1, 2.*`label\.kind: classes`"):
            classes_of(claims)
    claims = claims.clip(0, 9)
    assert classes_of(claims, range(1, 10)).read(pa.array(claims)).tolist() == (claims > 0).tolist()
    assert classes_of(claims, label={"column": "y", "kind": "classes"}).values.to_pylist() == sorted(
        {*claims}
    )


def test_counts_are_judged_by_their_rows_in_every_spelling():
    spec, values = spec_of(CONFIG), pa.array(["0", "0.0", "1", "2", "NA", None])
    with pytest.raises(DataError, match="looks like a count"):
        Classes.fit(spec, values, [400, 400, 150, 20, 900, 900])
    assert len(Classes.fit(spec, values, [200, 200, 300, 300, 5, 5])) == 3
    with pytest.raises(DataError, match=r"label\.positive: \[1, 2, 3\+\].*label\.kind"):
        classes_of(["0", "1", "2", "3+"])


@pytest.mark.parametrize(
    "shares",
    [[25, 50, 25], [45, 33, 22], [15, 70, 15], [3, 5, 92], [25] * 4, [10, 20, 40, 20, 10], [10] * 10],
)
def test_codes_of_classes_are_not_taken_for_counts(shares, caplog):
    for seed in range(10):
        codes = np.random.default_rng(seed).choice(len(shares), 1000, p=np.array(shares) / 100)
        assert len(classes_of(codes)) == len(shares)
    assert len(classes_of([1] * 80 + [2] * 15 + [3] * 5)) == 3
    assert not caplog.text


def test_minus_is_a_class_beside_plus(caplog):
    signs = pa.array(["+", "-", None])
    assert classes_of(signs, ["+"]).read(signs).tolist() == [1, 0, UNLABELLED]
    assert classes_of(signs, ["-"]).read(signs).tolist() == [0, 1, UNLABELLED]
    assert len(classes_of(["++", "+", "0", "-", "--"])) == 5
    assert not caplog.text
    for labels, positive in (["+", "-", "?"], "+"), (["+", "-", "None"], "+"), (["bad", "good", "-"], "bad"):
        assert classes_of(labels, [positive]).read(pa.array(labels)).tolist() == [1, 0, UNLABELLED]


def test_exact_text_keeps_codes_apart():
    codes = ["250.1", "250.10", "042", "42", "v1", "V1"]
    for config, levels in ({}, 3), ({"exact_text": ["b"], "categorical": ["b"]}, 6):
        encoder = Encoder.fit(spec_of(CONFIG | {"categorical": ["b"]} | config), arrays(b=codes * 5))
        assert len(set(encoder.encode(arrays(b=codes))[0].values[2])) == levels
    assert encoder.encode(arrays(b=["0042"]))[0].values[2] == OTHER
    assert classes_of(["01", "1", "2"], exact_text=["y"]).values.to_pylist() == ["01", "1", "2"]


def test_a_level_is_the_same_with_either_decimal_mark():
    assert [level_key(text) for text in ("7,0", "1,5", "0,125", "1,200")] == ["7", "1.5", "0.125", "1200"]


def test_a_float32_is_the_number_that_was_written():
    rng = np.random.default_rng(0)
    digits, powers = rng.integers(-(10**6), 10**6, 5000), rng.integers(0, 8, 5000)
    written = [0.0, *(float(f"{n}e-{p}") for n, p in zip(digits, powers, strict=True))]
    assert to_numbers(pa.array(written, pa.float32()))[0].tolist() == written


@pytest.mark.parametrize("special", [-999.99, 99999.999, 999999999.0])
def test_a_special_value_is_one_in_any_type(special):
    singles = pa.array([special, 1, 2] * 5, pa.float32())
    column = Column.fit("x", FREE, singles, False, (special,))
    assert column.edges.tolist() == [1.5]
    widened = [singles.cast(pa.float64())] if special % 1 else []
    for cells in (singles, pa.array([special]), pa.array([str(special)]), *widened):
        assert column.fine_codes(column.read(cells)[0])[0] == EMPTY + 1


@pytest.mark.parametrize(
    "cell",
    ["02MAR2023:00:00:00", "02/Mar/2023", "Thu, 02 Mar 2023 00:00:00 GMT", "2023-03-02 01:00:00 +0100"],
)
def test_dates_as_other_programs_write_them(cell):
    column = Column.fit("x", FREE, pa.array([cell]), False, ())
    assert (column.kind, column.read(pa.array([cell]))[0]) == (
        "date",
        (date(2023, 3, 2) - date(1970, 1, 1)).days,
    )


@pytest.mark.parametrize(
    "cell",
    ["02MAR23", "Dec-2011", "31.01.24", "2023-03", "02-MAR-23 12.00.00 AM", "2 März 2023", "20230302T1010"],
)
def test_dates_are_not_learnt_as_a_category_unless_the_config_says_so(cell):
    encoder = Encoder.fit(
        spec_of(CONFIG | {"categorical": ["b"]}), arrays(a=["market 12"] * 30, b=[cell] * 30)
    )
    assert encoder.categories == ("a", "b")
    with pytest.raises(DataError, match="`date_format`"):
        Encoder.fit(spec_of(CONFIG), arrays(b=[cell] * 30))


def test_a_date_in_doubt_names_the_key():
    encoder = Encoder.fit(spec_of(CONFIG), arrays(b=["2023-01-31"]))
    assert "date_format" in encoder.encode(arrays(b=["03/04/2023"]))[1].reasons[0][1]


def test_a_label_that_is_dropped_names_the_key_that_keeps_it(caplog):
    assert classes_of(["NA", "EU", "APAC"], exact_text=["y"]).names == ("APAC", "EU", "NA")
    assert not caplog.text
    assert len(classes_of(["None", "1", "2", "3"])) == 3
    assert "label is 'None' are left out" in caplog.text
    assert "`exact_text`" in caplog.text


def test_typographic_spaces_and_apostrophes_are_plain_ones():
    assert level_key("Owner’s agent") == level_key("owner's agent")
    column = Column("region", FREE, "category", levels=("North East", "South", "North\xa0East"))
    assert column.read(pa.array(["North\xa0East", "north east"]))[0].tolist() == [OTHER + 1] * 2
