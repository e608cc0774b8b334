"""What every registered selector and classifier must do. A new one is covered without a change here."""

from dataclasses import replace

import numpy as np
import pytest
from sklearn.metrics import roc_auc_score

from cate_spark.learners import CLASSIFIERS
from cate_spark.model.decide import decide, simulate
from cate_spark.model.model import FINAL
from cate_spark.policy.record_state import RecordState
from cate_spark.registry import codec
from cate_spark.selection import SELECTORS
from tests.support import PLANTED, cells_of, plan, planted, state_of

CONFIG = PLANTED | {
    "costs": {"signal0": 1.5, "noise0": 0.2},
    "fees": {"visit": 1},
    "products": {name: {"price": 1, "columns": name, "fee": "visit"} for name in ("signal1", "signal2")},
    "budget": {"per_record": 3.5, "max_products": 2, "average": 2.5},
    "decision": {"false_negative": 60, "false_positive": 40},
    "rounds": 2,
    "clusters": 2,
}
VARIANTS = [
    *({"selector": name} for name in SELECTORS),
    *({"classifier": name, "fill": fill} for name in CLASSIFIERS for fill in ("missing", "zero", "mean")),
    {"classifier": None, "fill": None, "selector": "waterfall"},
]
HISTORY = planted(1000)


def fit(variant):
    state = state_of(HISTORY, CONFIG | variant)
    return plan(state, state.spec).model


@pytest.fixture(
    scope="module",
    params=VARIANTS,
    ids=lambda variant: "-".join(name or "default" for name in variant.values()),
)
def variant(request):
    return request.param


@pytest.fixture(scope="module")
def model(variant):
    return fit(variant)


@pytest.fixture(scope="module")
def batch(model):
    return model.encoder.encode(cells_of(planted(3000, seed=1)))[0]


def test_it_keeps_every_budget_and_finishes(model, batch):
    final = simulate(model, batch)
    bills = model.prices.bill(final.held)
    assert bills.max() <= 3_500_000
    assert bills.mean() <= 2_500_000 * 1.05
    assert final.held.sum(axis=0).max() <= 2
    assert (final.status == FINAL).all()


def test_what_it_buys_is_useful(model, batch):
    labels, final = planted(3000, seed=1).y, simulate(model, batch)
    unbought = decide(model, batch.holding(np.zeros_like(batch.held)))
    assert (
        roc_auc_score(labels, final.probabilities[:, 1])
        > roc_auc_score(labels, unbought.probabilities[:, 1]) + 0.1
    )


def test_it_is_deterministic_and_the_same_after_storage(variant, model, batch):
    stored = codec.encode(model)
    assert codec.encode(fit(variant)) == stored
    np.testing.assert_array_equal(
        simulate(codec.decode(*stored), batch).probabilities, simulate(model, batch).probabilities
    )


def test_it_is_blind_to_what_is_not_held(model, batch):
    rng = np.random.default_rng(0)
    held = rng.random(batch.held.shape) < 0.5
    scrambled = np.where(batch.visible(held), batch.values, rng.normal(size=batch.values.shape))
    seen, blind = (
        decide(model, records, RecordState.fresh(held, model.prices, 2))
        for records in (batch, replace(batch, values=scrambled, _codes=[]))
    )
    np.testing.assert_array_equal(seen.probabilities, blind.probabilities)
    np.testing.assert_equal(vars(seen.lines), vars(blind.lines))


def test_its_probabilities_hold_before_and_after_buying(model, batch):
    rate = HISTORY.y.mean()
    nothing = batch.holding(np.zeros_like(batch.held))
    for decisions in (decide(model, nothing), simulate(model, batch)):
        assert decisions.probabilities[:, 1].mean() == pytest.approx(rate, rel=0.12)
