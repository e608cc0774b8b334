"""Prices by a column, no-hit prices and backups, in planning and without a ledger."""

import numpy as np
import pandas as pd
import pytest

import cate_spark
from cate_spark.cli import main
from cate_spark.config.money import UNIT
from cate_spark.config.sections import PriceBy
from cate_spark.config_file.config import Config, load_config, to_mapping
from cate_spark.data.prices import charges
from cate_spark.errors import ConfigError
from cate_spark.model.decide import simulate
from tests.spark.nights import store
from tests.support import PLANTED, bundle_of, cells_of, planted, spec_of, state_of

BY_STATE = {"column": "state", "prices": {"CA": 25, "NY": 25}}
EVERYTHING = {"name": "fixed", "basket": "random"}


def config(a=None, others=None, **keys):
    products = {"a": {"price": 5, "columns": "signal0"} | (a or {}), "b": {"price": 5, "columns": "signal1"}}
    decision = {"false_negative": 200, "false_positive": 200}
    return PLANTED | {"costs": {}, "products": products | (others or {}), "decision": decision} | keys


def applicants(size, seed=0):
    return planted(size, seed).assign(state=np.resize(["CA", "TX", "ny ", None], size))


@pytest.fixture(scope="module")
def state():
    return state_of(applicants(6000), config({"price_by": BY_STATE}))


def played(bundle, new):
    batch = bundle.model.encoder.encode(cells_of(new), history=True)[0]
    final = simulate(bundle.model, batch)
    bills = final.held[0] * np.where(new.state.isin(["CA", "ny "]), 25, 5) + final.held[1] * 5
    return final.held[0], bills, 200 * (final.decision != new.y)


def test_a_policy_that_knows_the_prices_beats_one_trained_on_their_mean(state):
    new, keys = applicants(60_000, 1), {"selector": {"name": "waterfall", "router": "score"}, "rounds": 2}
    aware = played(bundle_of(state, spec_of(config({"price_by": BY_STATE}, **keys))), new)
    blind = played(bundle_of(state_of(applicants(6000), config({"price": 15}, **keys))), new)
    saved = (blind[1] + blind[2]) - (aware[1] + aware[2])
    assert saved.mean() > 4 * saved.std() / len(saved) ** 0.5


@pytest.mark.parametrize("selector", ["cate", "waterfall"])
def test_a_product_is_bought_less_where_it_is_dear_and_the_average_holds(state, selector, tmp_path, capsys):
    bundle = bundle_of(
        state, spec_of(config({"price_by": BY_STATE}, selector=selector, budget={"average": 3.5}))
    )
    bought, bills, _ = played(bundle, new := applicants(8000, 1))
    assert bought[new.state == "CA"].mean() + 0.1 < bought[new.state == "TX"].mean()
    assert bills.mean() < 3.6
    assert bundle.card.quality["policy"].spend / UNIT == pytest.approx(bills.mean(), rel=0.07)
    assert main(["inspect", "--model", str(store(bundle, tmp_path))]) == 0
    assert "Price of a" in capsys.readouterr().out


@pytest.mark.parametrize("selector", ["cate", "waterfall", "fixed", "borderline"])
def test_the_limit_holds_at_each_records_own_price(state, selector):
    bundle = bundle_of(
        state, spec_of(config({"price_by": BY_STATE}, selector=selector, budget={"per_record": 12}))
    )
    bought, bills, _ = played(bundle, applicants(2000, 1))
    assert bills.max() <= 12
    assert bought.any() or selector in ("fixed", "borderline")


@pytest.mark.parametrize(
    ("limit", "statuses", "orders", "used"),
    [
        (None, {}, {"a": 5, "b": 5}, ""),
        (None, {"a": "hit"}, {"b": 5}, "a"),
        (None, {"a": "no_hit"}, {"a2": 7, "b": 5}, "a"),
        (None, {"a": "no_hit", "a2": "no_hit"}, {"a3": 11, "b": 5}, "a,a2"),
        (None, {"a": "no_hit", "a2": "hit"}, {"b": 5}, "a,a2"),
        (None, {"a2": "hit"}, {"b": 5}, "a2"),
        (10, {"a": "no_hit", "a2": "no_hit"}, {"b": 5}, "a,a2"),
    ],
)
def test_a_backup_is_ordered_only_after_a_no_hit(limit, statuses, orders, used, tmp_path):
    backups = {"a3": {"price": 11, "backs_up": "A2"}, "a2": {"price": 7, "backs_up": "a"}}
    keys = config(others=backups, selector=EVERYTHING, clusters=1, budget={"per_record": limit})
    model = cate_spark.load(store(bundle_of(state_of(planted(300), keys)), tmp_path))
    record = planted(1)[["id", "income", "age"]].assign(
        **{f"{name}_status": s for name, s in statuses.items()}
    )
    if "hit" in statuses.values():
        record["signal0"] = 2.0
        plain = record[["id", "income", "age", "signal0"]]
        assert model.predict(record).probability[0] == model.predict(plain).probability[0]
    assert model.plan(record).set_index("product").cost.to_dict() == orders
    assert model.predict(record).products_used[0] == used


def test_history_is_charged_for_its_no_hits_and_their_backups():
    keys = config({"no_hit_price": 1}, {"a2": {"price": 7, "backs_up": "a", "no_hit_price": 2}})
    history = planted(300).assign(
        a_status=np.resize(["hit", "no_hit", "no_hit", "no_hit"], 300),
        a2_status=np.resize([None, "hit", "no_hit", None], 300),
    )
    model = bundle_of(state_of(history, keys)).model
    batch = model.encoder.encode(cells_of(history[:4]), history=True)[0]
    assert list(batch.no_hit[0]) == [False, False, True, True]
    assert list(charges(model.prices, batch, batch.held) / UNIT) == [10, 13, 8, 13]


@pytest.mark.parametrize(
    ("a", "others", "message"),
    [
        ({"no_hit_price": 6}, {}, "must be at most the price"),
        ({"price_by": {"column": "signal1", "prices": {}}}, {}, "a price_by column"),
        ({"price_by": {"column": "state", "prices": {"CA": 1, "ca": 2}}}, {}, "are one value"),
        ({}, {"c": {"price": 1, "backs_up": "aa"}}, "Did you mean 'a'"),
        ({}, {"c": {"price": 1, "backs_up": "c"}}, "must lead to a product that has columns"),
        ({}, {"c": {"price": 1, "backs_up": "a", "columns": "noise0"}}, "Leave it out"),
        ({}, {name: {"price": 1, "backs_up": "a"} for name in "cd"}, "To come third, back up 'c'"),
    ],
)
def test_terms_that_cannot_hold_are_refused(a, others, message):
    with pytest.raises(ConfigError, match=message):
        spec_of(config(a, others))


def test_the_terms_survive_a_stored_config_and_can_be_overridden():
    spec = spec_of(config({"price_by": BY_STATE, "no_hit_price": 0}, {"c": {"price": 1, "backs_up": "a"}}))
    assert Config(to_mapping(spec)).spec() == spec
    changed = Config({}, ("products.a.price_by.prices.ca=4", "products.a.price_by.prices.NY=null")).spec(spec)
    assert changed.products[0].price_by == PriceBy("state", {"CA": 4 * UNIT})


def test_init_reads_prices_by_state_and_for_no_hits(tmp_path, capsys):
    applicants(500).to_csv(tmp_path / "history.csv", index=False)
    rows = [
        ("a", "signal0", "Other", 3.2, 0.75),
        ("a", "", "CA, NY", 4.1, None),
        ("b", "signal1", "", 1, None),
    ]
    pd.DataFrame(rows, columns=["Product", "Columns", "State", "Price", "No-hit price"]).to_csv(
        tmp_path / "prices.csv", index=False
    )
    argv = [tmp_path / "history.csv", "--label", "y", "--prices", tmp_path / "prices.csv"]
    assert main(["init", *map(str, argv)]) == 0
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out)
    a, b = load_config(str(tmp_path / "config.yaml")).spec().products
    assert (a.price, a.no_hit_price, a.price_by) == (
        3_200_000,
        750_000,
        PriceBy("state", dict.fromkeys(["CA", "NY"], 4_100_000)),
    )
    assert (b.price_by, b.no_hit_price) == (None, None)
