from decimal import Decimal

import numpy as np
import pandas as pd
import pytest

from cate_spark.ledger.ledger import Ledger
from cate_spark.nightly.receipts import StoredBuckets
from cate_spark.storage.folder import Folder
from tests.spark.nights import Nights, day, save, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, state_of

FREE = ["id", "income", "age"]
PRICES = {"signal0": 1.85, "signal1": 0.7, "signal2": 3.1}
CONFIG = PLANTED | {"costs": PRICES, "decision": {"false_negative": 90, "false_positive": 60}}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return store(bundle_of(state_of(planted(4000), CONFIG)), tmp_path_factory.mktemp("model"))


@pytest.fixture
def nights(cate, model, tmp_path, way):
    return Nights(cate, model, tmp_path, way)


@pytest.fixture
def order_table():
    return planted(200, seed=1)


def delivered(order_table, orders):
    bought = {name: order_table.id.isin(orders.id[orders["product"] == name]) for name in SIGNALS}
    return order_table[FREE].assign(**{name: order_table[name].where(bought[name]) for name in SIGNALS})


def tables(run):
    frames = (getattr(run, name) for name in ("plans", "predictions", "ledger"))
    return [frame.sort_values(list(frame)[:3]).to_dict("list") for frame in frames]


def test_vanished_data_trips_the_gate_and_is_never_bought_again(nights, order_table):
    first = nights.score(order_table[FREE])
    second = nights.score(delivered(order_table, first.orders), on=1)
    assert second.plans.empty
    assert set(second.ledger.event) == {"hit"}

    refused = nights.score(order_table[FREE], on=20, expect=3)
    assert "gates.max_missing_share" in refused.printed
    opened = nights.score(order_table[FREE], "gates.max_missing_share=1", on=20)
    assert set(opened.plans.action) == {"missing"}
    assert set(opened.plans.order_id) == set(first.orders.order_id)
    assert set(opened.predictions.status) == {"incomplete"}
    assert opened.ledger.empty


def test_a_cap_is_filled_in_order_of_gain_per_money_and_shared_by_a_date(nights, model):
    import cate_spark

    order_table, cap = planted(3000, seed=2), Decimal("1500.05")
    run = nights.score(order_table[FREE], f"budget.nightly={cap}")
    deferred = run.plans.query("action == 'deferred'")
    assert 0 <= cap - run.orders.cost.sum() < deferred.cost.min()
    assert Decimal(run.manifest["spend"]["total"]) == run.orders.cost.sum() == run.ledger.amount.sum()
    assert run.manifest["actions"]["deferred"] == len(deferred)
    assert deferred.order_id.isna().all()
    assert set(run.predictions.status) == {"provisional"}

    def loss(orders):
        flagged = cate_spark.load(model).predict(delivered(order_table, orders)).prediction
        return np.where(flagged, 20 * (1 - order_table.y), 30 * order_table.y).mean()

    shuffled = run.plans.sample(frac=1, random_state=0)
    assert loss(run.orders) < loss(shuffled[shuffled.cost.cumsum() <= cap])

    again = nights.score(order_table[FREE], f"budget.nightly={cap + 10}")
    assert 0 < again.orders.cost.sum() <= cap + 10 - run.orders.cost.sum()
    assert set(again.orders.id) <= set(deferred.id)


def test_rules_decide_who_may_and_must_be_bought_for(nights, order_table):
    incoming = order_table[FREE].assign(
        consent=np.resize([True, False, None], 200), amount=np.arange(200) * 100
    )
    incoming["signal1"] = order_table.signal1
    incoming["signal1_as_of"] = pd.to_datetime(np.resize([day(-91), day(-90)], 200))
    run = nights.score(
        incoming,
        "rules.signal0.eligible=consent",
        "rules.signal1.max_age_days=90",
        'rules.signal2={required: "amount >= 19000", available: false}',
    )
    plans = run.plans.merge(incoming.assign(segment=order_table.segment), on="id")
    actions = plans.groupby(["product", plans.consent.eq(True)]).action.agg(set)
    assert (actions["signal0", True], actions["signal0", False]) == ({"order"}, {"ineligible"})
    stale = incoming.id[(incoming.index % 2 == 0) & (order_table.segment == 1)]
    assert set(run.orders.query("product == 'signal1'").id) == set(stale)
    required = set(plans.query("basis == 'required' and action == 'unavailable'").id)
    assert required == set(order_table.id[190:])
    waiting = set(run.orders.id)
    assert set(run.predictions.query("status == 'incomplete'").id) == required - waiting


def test_responses_that_make_no_sense_are_refused_or_counted(nights, order_table):
    order = nights.score(order_table[FREE].head(3)).orders.order_id.iloc[0]
    odd = pd.DataFrame({"order_id": [order], "status": ["done"]})
    assert (
        "'done' is not hit, no_hit or error"
        in nights.score(order_table[FREE], responses=odd, expect=3).printed
    )

    responses = nights.folder / "responses.csv"
    responses.write_text(f"Order_ID;Status\n{order.upper()}; NO_HIT\nunknown;hit\n")
    run = nights.score(order_table[FREE].tail(1), responses=responses, on=1)
    assert "1 responses match no order" in run.printed
    assert run.ledger.query("event == 'no_hit'")[["order_id", "amount"]].to_numpy().tolist() == [[order, 0]]


def test_of_two_runs_at_once_one_is_refused(nights, order_table, monkeypatch):
    complete = StoredBuckets.move_to

    def let_a_rival_in(*arguments):
        monkeypatch.setattr(StoredBuckets, "move_to", complete)
        nights.score(order_table[FREE], run_id="rival")
        return complete(*arguments)

    monkeypatch.setattr(StoredBuckets, "move_to", let_a_rival_in)
    assert "Another run committed" in nights.score(order_table[FREE], run_id="slow", expect=3).printed
    assert sorted(path.name for path in nights.output.iterdir()) == ["_ledger", "rival"]


class Crash(BaseException):
    pass


def test_after_a_crash_at_any_stage_the_rerun_equals_a_clean_run(
    cate, model, order_table, tmp_path, monkeypatch, way
):
    incoming = save(order_table[FREE], tmp_path)
    clean = Nights(cate, model, tmp_path / "clean").score(incoming, run_id="night")
    nights = Nights(cate, model, tmp_path / "crashing", way)

    def crash(*_, **__):
        raise Crash

    for owner, stage in [(StoredBuckets, "move_to"), (Folder, "create"), (Folder, "move_to")]:
        with monkeypatch.context() as patch:
            patch.setattr(owner, stage, crash)
            patch.setattr(Ledger, "abandon", crash)
            with pytest.raises(Crash):
                nights.score(incoming, run_id="night")
        assert not (nights.output / "night" / "manifest.json").exists()
    assert tables(nights.score(incoming, run_id="night")) == tables(clean)
