"""`bands` and `required_for` on our own probability, and no-hits that history never had."""

import csv
from dataclasses import replace

import numpy as np
import pytest

import cate_spark
from cate_spark.arrays import logit
from cate_spark.config.money import UNIT
from cate_spark.errors import DataError
from cate_spark.model.decide import simulate
from cate_spark.model.model import INCOMPLETE
from cate_spark.model.target import objective_for
from cate_spark.policy.record_state import UNAVAILABLE, RecordState
from tests.spark.nights import store
from tests.support import PLANTED, SIGNALS, bundle_of, cells_of, planted, spec_of, state_of

BANDS = {"labels": ["approve", "refer", "decline"], "cutoffs": [0.15, 0.6]}
CONFIG = PLANTED | {
    "costs": dict.fromkeys(SIGNALS, 1),
    "products": {"identity": {"price": 0.5, "columns": "noise0", "required_for": "approve"}},
    "classifier": {"trees": 20},
    "decision": {"false_negative": 60, "false_positive": 40},
    "bands": BANDS,
}
NEW, IDENTITY = planted(4000, seed=1), 0


@pytest.fixture(scope="module")
def state():
    return state_of(planted(3000), CONFIG)


def test_the_loss_is_the_mean_over_the_cut_offs():
    objective, outputs = objective_for(spec_of(CONFIG)), logit(np.array([[0.1], [0.3], [0.7]]))
    assert objective.decisions(outputs).tolist() == [0, 1, 2]
    np.testing.assert_allclose(objective.losses(outputs, np.zeros(3)), [0, 15 / 2, (15 + 60) / 2])
    np.testing.assert_allclose(objective.losses(outputs, np.ones(3)), [(85 + 40) / 2, 40 / 2, 0])
    assert objective.bands.of(np.array([0.15, 0.6])).tolist() == [1, 2]


@pytest.mark.parametrize("selector", ["cate", "waterfall", "borderline", "fixed"])
@pytest.mark.parametrize("budget", [{"per_record": 1.5}, {"average": 0.9}, {"max_products": 2}])
def test_every_selector_pays_for_required_products_within_its_budgets(state, selector, budget):
    model = bundle_of(state, spec_of(CONFIG | {"selector": selector, "budget": budget, "rounds": 2})).model
    final = simulate(model, model.encoder.encode(cells_of(NEW), history=True)[0])
    bills = model.prices.bill(final.held) / UNIT
    assert not final.status.any()
    assert final.held[IDENTITY, final.decision == 0].all()
    assert bills.max() <= budget.get("per_record", 2)
    assert bills.mean() <= 1.03 * budget.get("average", 2)
    assert -0.05 < model.policy.spend / UNIT - bills.mean() < 0.1  # it is the higher of two estimates


def test_a_record_that_cannot_get_its_required_product_is_incomplete(state):
    model = bundle_of(state, spec_of(CONFIG | {"bands": BANDS | {"cutoffs": [0.4, 0.6]}})).model
    batch = model.encoder.encode(cells_of(NEW), history=True)[0]
    start = RecordState.fresh(np.zeros_like(batch.held), model.prices, model.spec.rounds)
    start.forbid(IDENTITY, True, UNAVAILABLE)
    final = simulate(model, batch, start)
    assert (final.decision == 0).any()
    assert ((final.status == INCOMPLETE) == (final.decision == 0)).all()


def test_an_average_below_what_is_required_is_refused(state):
    config = CONFIG | {"bands": BANDS | {"cutoffs": [0.9, 0.95]}, "budget": {"average": 0.01}}
    with pytest.raises(DataError, match="required_for cost"):
        bundle_of(state, spec_of(config | {"selector": "waterfall"}))


def test_bands_add_a_column_and_leave_the_prediction_alone(state, tmp_path):
    predictions = cate_spark.load(store(bundle_of(state), tmp_path)).predict(NEW)
    assert (
        predictions.decision == np.take(BANDS["labels"], np.digitize(predictions.probability, [0.15, 0.6]))
    ).all()
    assert (predictions.prediction == (predictions.probability > 0.4)).all()


def test_a_no_hit_that_history_never_had_scores_as_not_bought(state, tmp_path):
    bundle = bundle_of(state)
    model, free = cate_spark.load(store(bundle, tmp_path / "a")), NEW[["id", "income", "age"]]
    for status in "no_hit", "hit":  # a hit with no data is no different
        no_hits = free.assign(**{f"{name}_status": status for name in SIGNALS})
        assert (model.predict(no_hits).probability == model.predict(free).probability).all()
        assert (model.predict(no_hits).products_used == ",".join(SIGNALS)).all()

    history = planted(3000)
    history.loc[(history.y == 1) & (history.index % 4 == 0), "signal0"] = np.nan
    history["signal0_status"] = np.where(history.signal0.isna(), "no_hit", "hit")
    taught = cate_spark.load(store(bundle_of(state_of(history, CONFIG)), tmp_path / "b"))
    risks = (
        taught.predict(frame).probability.mean() for frame in (free.assign(signal0_status="no_hit"), free)
    )
    assert next(risks) > next(risks) + 0.2


def test_a_comma_in_a_products_name_stays_text(state, tmp_path):
    names = ['Smith, "Jones"', "plain", "a,b", "last"]
    products = tuple(replace(p, name=name) for p, name in zip(state.spec.products, names, strict=True))
    model = cate_spark.load(store(bundle_of(state, replace(state.spec, products=products)), tmp_path))
    assert next(csv.reader(model.predict(NEW[:1]).products_used)) == names
