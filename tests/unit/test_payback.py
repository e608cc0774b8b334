"""With `decision` and no `budget.average`, every registered selector buys only what pays for itself."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from cate_spark.config.money import UNIT
from cate_spark.model.decide import simulate
from cate_spark.selection import SELECTORS
from tests.support import PLANTED, SIGNALS, baskets_of, cells_of, plan, planted, spec_of, state_of

# A wrong decision costs 30. Knowing `strong` saves about 7 a record, `weak` under 1, and `dear` about 3.
PRODUCTS = {
    name: {"price": price, "columns": name} for name, price in {"strong": 1, "weak": 6, "dear": 40}.items()
}
CONFIG = {
    "label": "y",
    "observed": ["age", "size", "state"],
    "products": PRODUCTS,
    "decision": {"false_negative": 30, "false_positive": 30},
    "classifier": "logistic",
    "clusters": 2,
    "rounds": 2,
}
VARIANTS = {name: {"selector": name} for name in SELECTORS} | {
    "no review": {"selector": {"name": "cate", "review": False}},
    "no significance": {"selector": {"name": "cate", "significance": False}},
    "price_weight": {"selector": {"name": "cate", "price_weight": 0.001}},
    "zero": {"fill": "zero"},
    "mean": {"fill": "mean"},
}


def applicants(size, seed):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(rng.normal(size=(size, 4)).round(3), columns=["age", *PRODUCTS])
    risk = 3 * frame["strong"] + 0.7 * frame["weak"] + 1.5 * frame["dear"] + rng.logistic(size=size)
    return frame.assign(
        y=(risk > 0).astype(int), size=rng.uniform(500, 1500, size), state=rng.choice(["NY", "TX"], size)
    )


HISTORY, FRESH = applicants(2500, 0), applicants(4000, 1)
EXPOSURE = {"false_negative": 0.03, "false_positive": 0.03, "exposure": "size"}


@cache
def fitted_state():
    return state_of(HISTORY, CONFIG)


@pytest.fixture(scope="module", params=VARIANTS.values(), ids=VARIANTS)
def variant(request):
    return request.param


def model_of(variant, state=None, **keys):
    return plan(state or fitted_state(), spec_of(CONFIG | variant | keys)).model


def played(model):
    return simulate(model, model.encoder.encode(cells_of(FRESH))[0])


def named(model):
    """The products in any choice of the policy, fallbacks included."""
    return {model.spec.products[product].name for product in model.policy.flat.products}


def changed(**products):
    return {name: product | products.get(name, {}) for name, product in PRODUCTS.items()}


def test_it_buys_what_pays_and_nothing_else_even_in_an_outage(variant):
    model = model_of(variant)
    assert named(model) == {"strong"}
    final = played(model)
    spend = model.prices.bill(final.held).mean() / UNIT
    assert spend == pytest.approx(model.policy.spend / UNIT, abs=0.05)
    assert spend + 30 * (final.decision != FRESH["y"]).mean() < 10  # buying nothing loses 15


def test_it_buys_nothing_if_a_shared_fee_eats_every_saving(variant):
    products = {name: product | {"price": 0.1, "fee": "visit"} for name, product in PRODUCTS.items()}
    assert not named(model_of(variant, products=products, fees={"visit": 14}))


def test_a_product_that_cannot_repay_a_fee_alone_is_bought_once_it_is_paid(variant):
    products = changed(strong={"fee": "visit"}, dear={"price": 0.1, "fee": "visit"})
    assert named(model_of(variant, products=products, fees={"visit": 5})) == {"strong", "dear"}


def test_exposure_sets_what_a_product_may_cost(variant):
    state = state_of(HISTORY, CONFIG | {"decision": EXPOSURE})
    assert named(model_of(variant, state, decision=EXPOSURE)) == {"strong"}
    tiny = EXPOSURE | {"false_negative": 0.0003, "false_positive": 0.0003}
    assert not named(model_of(variant, state, decision=tiny))


def test_what_a_band_requires_is_bought_and_the_rest_must_pay(variant):
    bands = {"labels": ["approve", "refer", "decline"], "cutoffs": [0.4, 0.6]}
    model = model_of(variant, bands=bands, products=changed(weak={"required_for": ["approve"]}))
    final = played(model)
    assert "strong" in named(model)
    assert "dear" not in named(model)
    assert final.held[1, final.decision == 0].all()
    assert final.held[1].mean() < 0.7


def test_a_product_is_not_bought_where_its_price_is_too_high(variant):
    products = changed(strong={"price_by": {"column": "state", "prices": {"NY": 30}}})
    state = state_of(HISTORY, CONFIG | {"products": products})
    bought = played(model_of(variant, state, products=products)).held[0]
    assert not bought[FRESH["state"] == "NY"].any()
    # The other two make one rule for all, at the mean price.
    assert bought[FRESH["state"] == "TX"].all() or variant.get("selector") in ("fixed", "borderline")


@pytest.mark.parametrize("keys", [{"decision": None}, {"budget": {"average": 50}}])
def test_without_a_price_on_losses_or_with_an_average_it_need_only_help(variant, keys):
    assert "dear" in named(model_of(variant, **keys))


def test_a_random_basket_is_a_baseline_and_need_not_pay():
    assert named(model_of({"selector": {"name": "fixed", "basket": "random"}})) == set(PRODUCTS)


def test_each_cluster_keeps_the_product_that_pays_there():
    state = state_of(planted(3000), PLANTED | {"decision": CONFIG["decision"]})
    assert baskets_of(plan(state, state.spec).model) == [{name} for name in SIGNALS]
    cheap_errors = replace(
        state.spec, decision=replace(state.spec.decision, false_negative=1, false_positive=1)
    )
    assert baskets_of(plan(state, cheap_errors).model) == [set()] * 3


@pytest.mark.parametrize("size", [3000, 4000])
def test_a_cheap_product_that_the_classifier_wrongly_trusts_in_a_cluster_is_not_bought_there(size):
    costs = dict(zip(SIGNALS, [1.85, 0.7, 3.1], strict=True))
    decision = {"false_negative": 30, "false_positive": 20}
    state = state_of(planted(size), PLANTED | {"costs": costs, "decision": decision})
    assert ["signal1" in basket for basket in baskets_of(plan(state, state.spec).model)] == [
        False,
        True,
        False,
    ]
