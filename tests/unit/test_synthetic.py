from pathlib import Path

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from cate_spark.cli import synthetic
from cate_spark.config import load_config
from cate_spark.features.encoder import Encoder

EXAMPLE = Path(__file__).parents[2] / "conf" / "credit.yaml"
NEEDS = {
    "established": "bureau_score",
    "thin file": "late_rent_payments",
    "self-employed": "income_volatility",
}


@pytest.fixture(scope="module")
def portfolio():
    return synthetic.credit_portfolio(20_000)


def test_the_example_config_is_the_generators(portfolio):
    assert EXAMPLE.read_text() == synthetic.CONFIG
    assert set(load_config(str(EXAMPLE)).spec().named_columns) <= set(portfolio.column_names)


def test_a_seed_gives_one_portfolio_and_ids_never_repeat():
    first, later = synthetic.credit_portfolio(50), synthetic.credit_portfolio(50, seed=1, first_id=51)
    assert first == synthetic.credit_portfolio(50)
    assert first["loan_amount"] != later["loan_amount"]
    assert len({*first["application_id"].to_pylist(), *later["application_id"].to_pylist()}) == 100


@pytest.mark.parametrize("segment", NEEDS)
def test_each_segment_needs_its_own_product_and_no_other(portfolio, segment):
    records = portfolio.to_pandas().query("segment == @segment").dropna()
    for column in [*NEEDS.values(), "social_rank"]:
        lead = abs(roc_auc_score(records["defaulted"], records[column]) - 0.5)
        assert lead > 0.2 if column == NEEDS[segment] else lead < 0.05, column


def test_the_free_columns_tell_the_segments_apart(portfolio):
    frame = portfolio.to_pandas()
    free = np.column_stack([frame["years_of_credit"], frame["employment"] == "self-employed"])
    assert (
        DecisionTreeClassifier(max_depth=2).fit(free, frame["segment"]).score(free, frame["segment"]) > 0.95
    )


def test_an_incoming_table_holds_just_what_was_bought_and_no_hits_count(portfolio):
    spec = load_config(str(EXAMPLE)).spec()
    held = np.random.default_rng(0).random((len(spec.products), len(portfolio))) < 0.5
    incoming = synthetic.as_incoming(portfolio, spec, held)
    cells = {name: incoming[name].combine_chunks() for name in incoming.column_names}
    batch, row_errors = Encoder.fit(spec, cells).encode(cells)
    assert (batch.held == held).all()
    assert batch.no_hit.any()
    assert not row_errors.reasons
    assert spec.label not in cells
