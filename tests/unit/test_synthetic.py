from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest
from sklearn.metrics import roc_auc_score
from sklearn.tree import DecisionTreeClassifier

from cate_spark.cli import demo_portfolio
from cate_spark.config_file.config import load_config

EXAMPLE = Path(__file__).parents[2] / "conf" / "credit.yaml"
NEEDS = {
    "established": "bureau_score",
    "thin file": "late_rent_payments",
    "self-employed": "income_volatility",
}


@pytest.fixture(scope="module")
def portfolio():
    return demo_portfolio.credit_portfolio(20_000)


def test_the_example_config_is_the_generators(portfolio):
    assert EXAMPLE.read_text() == demo_portfolio.CONFIG
    assert set(load_config(str(EXAMPLE)).spec().named_columns) <= set(portfolio.column_names)


def test_a_seed_gives_one_portfolio_and_ids_never_repeat():
    first, later = (
        demo_portfolio.credit_portfolio(50),
        demo_portfolio.credit_portfolio(50, seed=1, first_id=51),
    )
    assert first == demo_portfolio.credit_portfolio(50)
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


def test_a_vendor_answers_just_its_own_orders(portfolio):
    spec, ids = load_config(str(EXAMPLE)).spec(), portfolio["application_id"].take([5, 2, 5])
    orders = pa.table(
        {"application_id": ids, "product": ["identity", "identity", "bureau"], "order_id": list("xyz")}
    )
    files = demo_portfolio.vendor_files(portfolio, spec, orders)
    assert set(files) == {"bureau", "identity"}
    assert files["identity"].to_pydict() == {
        "order_id": ["x", "y"],
        "identity_risk": portfolio["identity_risk"].take([5, 2]).to_pylist(),
    }
