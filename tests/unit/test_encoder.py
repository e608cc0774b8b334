from datetime import date
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from cate_spark.data.column import EMPTY, OTHER, Column
from cate_spark.data.encoder import Encoder
from cate_spark.data.label import UNLABELLED, Classes
from cate_spark.model.decide import decide
from tests.support import cells_of, plan, spec_of, state_of

CONFIG = {"label": "y", "observed": "free", "products": {"bureau": {"price": 1, "columns": ["a", "b"]}}}


def column_of(values, categorical=False, specials=()):
    return Column.fit("x", 0, pa.array(values), categorical, specials)


def encode(config=CONFIG, history=False, **columns):
    encoder = Encoder.fit(spec_of(config), dict.fromkeys(["free", "a", "b"], pa.array([1.0, 2.0])))
    size = len(next(iter(columns.values())))
    return encoder.encode(
        {"free": pa.array([1] * size)} | {k: pa.array(v) for k, v in columns.items()}, history
    )


@pytest.mark.parametrize("tonight", [[7, None, 9], [7.0, float("nan"), 9.5], [" 7", "", "new"]])
def test_a_category_code_is_one_level_however_it_is_typed(tonight):
    column = column_of([7, 7, 8] * 5, categorical=True)
    assert column.fine_codes(column.read(pa.array(tonight))[0]).tolist() == [OTHER + 1, EMPTY, OTHER]


def test_special_codes_have_bins_of_their_own_and_move_no_edge():
    values = np.arange(800.0)
    column = column_of([*values, *[-9] * 5000], specials=(-9.0, 400.5))
    assert np.bincount(column.coarse_codes(values)).tolist() == [0, 0, 0, *[100] * 8]
    assert column.coarse_codes(np.array([np.nan, -9, 400.5, -10])).tolist() == [EMPTY, 1, 2, 3]


def test_a_mostly_zero_column_keeps_its_bins_for_the_rest():
    values = np.append(np.zeros(9300), np.arange(1.0, 701))
    column = column_of(values)
    sizes = np.bincount(column.coarse_codes(values))[1:]
    assert len(sizes) == 8
    assert sizes[1:].max() < 130


@pytest.mark.parametrize(
    ("history", "tonight", "value"),
    [
        ([Decimal("1.5"), Decimal("2")], ["1.50"], 1.5),
        ([True, False], ["TRUE"], 1),
        ([date(1970, 1, 1), date(2000, 1, 1)], ["1970-01-11"], 10),
        ([None, None], [3], 3),
    ],
)
def test_other_types_read_as_users_expect(history, tonight, value):
    assert column_of(history).read(pa.array(tonight))[0].tolist() == [value]


def test_a_record_holds_a_product_by_its_status_or_else_by_any_value():
    values = {"a": [1, None, None, 5], "b": ["", "0", " ", "x"]}
    batch, row_errors = encode(**values)
    assert batch.held.tolist() == [[True, True, False, True]]
    assert row_errors.reasons == {3: ("b", "'x' is not a number")}
    assert encode(history=True, **values)[0].held.all()

    batch, row_errors = encode(**values, bureau_status=["error", "HIT", "no_hit", None])
    assert (batch.held.tolist(), batch.no_hit.tolist()) == (
        [[False, True, True, False]],
        [[False, False, True, False]],
    )
    assert np.isnan(batch.values[1:, [0, 3]]).all()
    assert not row_errors.reasons
    assert encode(bureau_status=["ok"])[1].reasons == {
        0: ("bureau_status", "'ok' is not hit, no_hit or error")
    }


def test_a_column_named_as_data_is_no_status_and_the_star_prices_no_status():
    assert spec_of(CONFIG | {"observed": "bureau_status"}).marker_columns("status") == {}
    table = pd.DataFrame(
        columns=["y", "free", "a", "b", "bureau_status", "c", "c_status", "c_as_of", "loan_status"]
    )
    assert [p.name for p in spec_of(CONFIG | {"costs": {"*": 1}}, table).products] == [
        "bureau",
        "c",
        "loan_status",
    ]


def test_a_null_or_negative_exposure_is_refused():
    config = CONFIG | {"decision": {"false_negative": 1, "false_positive": 1, "exposure": "loan"}}
    assert encode(config, loan=[0, 5, None, -1])[1].refused.tolist() == [False, False, True, True]


@pytest.mark.parametrize(
    ("positive", "values", "expected"),
    [
        ([], ["1", "1.0", "TRUE", "0", "NA", None], [1, 1, 1, 0, UNLABELLED, UNLABELLED]),
        (["Bad"], ["bad ", "GOOD", "fair"], [1, 0, 0]),
        ([1, 2], [3.0, 2.0, 1.0], [0, 1, 1]),
        ([], [10, 9, 2], [2, 1, 0]),
    ],
)
def test_labels(positive, values, expected):
    classes = Classes.fit(
        spec_of(CONFIG | {"label": {"column": "y", "positive": positive}}), pa.array(values)
    )
    assert classes.read(pa.array(values)).tolist() == expected


def test_a_no_hit_has_no_values_whatever_its_cells_say():
    for history in (False, True):
        batch, row_errors = encode(
            history=history, a=[9003, None], b=["no file", None], bureau_status=["no_hit"] * 2
        )
        assert np.isnan(batch.values[1:]).all()
        assert batch.held.all()
        assert not row_errors.reasons


def test_zero_no_hit_and_not_bought_are_three_states():
    rng = np.random.default_rng(0)
    score = rng.choice([0, 1, np.nan], 1500)
    rate = np.select([score == 0, score == 1], [0.1, 0.4], 0.9)
    history = pd.DataFrame({"free": rng.integers(0, 2, 1500), "a": score, "y": (rng.random(1500) < rate) * 1})
    state = state_of(
        history,
        {
            "label": "y",
            "observed": "free",
            "products": {"a": {"price": 1, "columns": "a", "blank": "no_hit"}},
            "classifier": {"trees": 40},
        },
    )
    model = plan(state, state.spec).model
    tonight = pd.DataFrame({"free": 1, "a": [0, None, None], "a_status": ["hit", "no_hit", None]})
    decisions = decide(model, model.encoder.encode(cells_of(tonight))[0])
    np.testing.assert_allclose(decisions.probabilities[:, 1], [0.1, 0.9, rate.mean()], atol=0.07)
    assert decisions.lines.record.tolist() == [2]


def test_coarse_counts_equal_those_of_the_codes():
    rng = np.random.default_rng(0)
    cells = pa.array(rng.integers(-9, 40, 500), mask=rng.random(500) < 0.2)
    for categorical in (False, True):
        column = Column.fit("x", 0, cells, categorical, (-9, 20, 99))
        values = column.read(cells)[0]
        expected = np.bincount(column.coarse_codes(values), minlength=column.coarse_bins)
        assert column.coarse_counts(np.append(values, [np.nan] * 7), 500).tolist() == expected.tolist()
