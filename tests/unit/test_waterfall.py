"""The waterfall and the borderline rule, mostly on a classifier that knows the truth and needs no fitting."""

from dataclasses import dataclass, replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

from cate_spark.arrays import sigmoid
from cate_spark.config.money import UNIT
from cate_spark.data.prices import Prices
from cate_spark.errors import ConfigError
from cate_spark.model.decide import decide, simulate
from cate_spark.model.model import FINAL, Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.model.scorers import Classifier
from cate_spark.policy.record_state import UNAVAILABLE, RecordState
from cate_spark.selection import select, selector_named
from cate_spark.selection.candidates import BasketScorer, candidate_baskets
from cate_spark.selection.interface import SelectorInput, allocate
from cate_spark.selection.waterfall.planner import WaterfallOptions
from tests.support import PLANTED, cells_of, plan, planted, spec_of, state_of

SELECTORS = ["waterfall", "borderline"]
SLOPES = (1.4, 1.0, 0.8, 0.6, 0.0)  # of the products; the last is noise
DECISION = {"false_negative": 150, "false_positive": 50}


def portfolio(size, slopes=SLOPES, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(size, 1 + len(slopes)))
    frame = pd.DataFrame(values, columns=["free", *(f"p{index}" for index in range(len(slopes)))])
    labels = rng.random(size) < sigmoid(values @ [0.8, *slopes] - 1.5)
    return frame.assign(y=labels.astype(int), amount=rng.lognormal(0, 1.2, size))


@dataclass(frozen=True)
class Oracle:
    slopes: tuple

    def logits(self, batch, held):
        slopes, visible = np.array([0.8, *self.slopes]), batch.visible(held)
        known = slopes @ np.where(visible, batch.values, 0) - 1.5
        return (known / np.sqrt(1 + 0.35 * slopes**2 @ ~visible))[:, None]


def config(slopes=SLOPES, prices=(3, 1, 1.5, 0.5, 0.1), fee=0.5, **settings):
    products = {f"p{index}": {"price": prices[index], "columns": f"p{index}"} for index in range(len(slopes))}
    for name in ("p1", "p2"):
        products[name]["fee"] = "visit"
    common = {"label": "y", "observed": ["free"], "products": products, "fees": {"visit": fee}, "clusters": 1}
    merged = common | {"selector": "waterfall", "rounds": 2, "decision": DECISION} | settings
    return {key: value for key, value in merged.items() if value is not None}


@cache
def studied(slopes, size, exposure):
    decision = DECISION | ({"exposure": exposure} if exposure else {})
    state = state_of(portfolio(size, slopes), config(slopes, [1] * len(slopes), decision=decision))
    oracle = Classifier(Oracle(slopes), np.zeros(1))
    return state, OutOfFoldPredictions(state.sample, state.sample.folds, oracle, (oracle,) * 5)


def fit(slopes=SLOPES, size=6000, **settings):
    spec = spec_of(config(slopes, **settings))
    state, out_of_fold = studied(slopes, size, spec.exposure)
    inputs = SelectorInput(spec, state.encoder.columns, state.counts[0], state.sample, True, out_of_fold)
    frontier = select(spec.selector, inputs, Prices.of(spec))
    policy = allocate([frontier], [1], spec.budget, frontier.unit)
    encoder = replace(state.encoder, spec=spec)
    return Model(
        encoder,
        state.history.classes,
        state.clustering,
        policy,
        out_of_fold.classifier,
        None,
        np.zeros(0),
        state.sample.no_hit_rates,
    )


def unseen(model, size=3000):
    return model.encoder.encode(cells_of(portfolio(size, model.classifier.scorer.slopes, seed=1)))[0]


def outcome(model, size=20_000):
    """The mean decision loss and bill of new records, in money."""
    batch = unseen(model, size)
    final = simulate(model, batch)
    risk = sigmoid(model.classifier.logits(batch, batch.held)[:, 0])
    loss = np.where(final.decision, 50 * (1 - risk), 150 * risk) * batch.exposure
    return loss.mean(), model.prices.bill(final.held).mean() / UNIT


def random_settings(seed):
    rng = np.random.default_rng(seed)
    limits = {
        "per_record": rng.uniform(1, 6),
        "max_products": rng.integers(1, 4),
        "average": rng.uniform(0.3, 3),
    }
    return {
        "selector": SELECTORS[seed % 4 == 3],
        "rounds": 1 + seed % 3,
        "prices": rng.choice([0, 0.5, 1, 2, 3], len(SLOPES)).tolist(),
        "budget": {name: round(limit, 2) for name, limit in pd.Series(limits).items() if rng.random() < 0.6}
        | ({"max_products": int(limits["max_products"])} if seed % 2 else {"max_products": 5}),
        "decision": [DECISION, DECISION | {"exposure": "amount"}, None][rng.integers(3)],
    }


@pytest.mark.parametrize("seed", range(12))
def test_nights_keep_every_limit_order_nothing_twice_and_see_only_what_is_held(seed):
    model = fit(**random_settings(seed))
    batch, budget, rng = unseen(model), model.spec.budget, np.random.default_rng(seed)
    held = np.zeros_like(batch.held)
    for _ in range(model.spec.rounds + 1):
        # The state grants every limit afresh each night, so it is the policy alone that keeps them.
        scrambled = replace(
            batch, values=np.where(batch.visible(held), batch.values, rng.normal()), _codes=[]
        )
        night, blind = (
            decide(model, b, RecordState.fresh(held, model.prices, 3)) for b in (batch, scrambled)
        )
        np.testing.assert_equal(vars(night.lines), vars(blind.lines))
        np.testing.assert_array_equal(night.probabilities, blind.probabilities)
        assert not held[night.lines.product, night.lines.record].any()
        held[night.lines.product, night.lines.record] = True
    paid = model.prices.bill(held)

    assert (night.status == FINAL).all()
    assert paid.max() <= (budget.per_record or np.inf)
    assert held.sum(axis=0).max() <= budget.max_products
    assert model.policy.spend <= (budget.average or np.inf)
    assert paid.mean() == pytest.approx(model.policy.spend, rel=0.08)
    assert not held[-1].any()


@pytest.mark.parametrize("selector", SELECTORS)
def test_an_average_is_used_and_holds_on_new_records(selector):
    _, bill = outcome(fit(selector=selector, budget={"average": 2}), size=200_000)
    assert 0.9 * 2 < bill <= 1.02 * 2


def test_reacting_to_what_was_bought_beats_the_hand_rule_and_one_round():
    methods = [{"rounds": 3}, {"rounds": 2}, {"selector": "borderline"}, {"rounds": 1}]
    three, two, borderline, one = (sum(outcome(fit(size=20_000, **method))) for method in methods)
    assert three < two < borderline < one


def test_the_expected_gain_and_the_shares_are_those_of_new_records():
    model = fit(size=20_000, budget={"average": 2.5})
    idle = fit(size=20_000, budget={"average": 0})
    assert outcome(idle)[1] == 0
    assert model.policy.gain == pytest.approx(outcome(idle)[0] - outcome(model)[0], rel=0.1)

    nodes = model.policy.plans[0].nodes
    arriving = np.eye(len(nodes))[0]
    for branch in (branch for node in nodes for branch in node.branches if branch.choices):
        if branch.choices[0].then is not None:
            arriving[branch.choices[0].then] += branch.share
    np.testing.assert_allclose([sum(branch.share for branch in node.branches) for node in nodes], arriving)


def test_without_a_budget_it_buys_what_pays_for_itself():
    assert fit(prices=[30, 30, 30, 30, 30]).policy.spend == 0
    policy = fit().policy
    assert policy.unit == "money"
    assert policy.gain > policy.spend / UNIT > 0


def test_the_gain_that_a_cap_ranks_by_is_highest_near_the_cutoff():
    model = fit(rounds=1, prices=[0.5] * 5, size=20_000)
    batch = unseen(model)
    night = decide(model, batch.holding(np.zeros_like(batch.held)))
    distance = np.abs(night.probabilities[:, 1] - model.spec.cutoff)
    assert night.gain[distance < 0.03].mean() > 1.4 * night.gain[distance > 0.2].mean()


@pytest.mark.parametrize("selector", SELECTORS)
@pytest.mark.parametrize("average", [None, 2])
def test_dollars_to_cents_changes_nothing(selector, average):
    def bought(rate):
        model = fit(
            selector=selector,
            prices=[rate * price for price in (3, 1, 1.5, 0.5, 0.1)],
            fee=rate * 0.5,
            decision={name: rate * cost for name, cost in DECISION.items()},
            budget=average and {"average": rate * average},
        )
        return simulate(model, unseen(model)).held

    assert bought(1).any()
    np.testing.assert_array_equal(bought(1), bought(100))


def test_larger_exposures_get_more_data():
    settings = {"decision": DECISION | {"exposure": "amount"}, "budget": {"average": 1.5}}
    model = fit(**settings)
    batch = unseen(model)
    bills = model.prices.bill(simulate(model, batch).held)
    assert bills[batch.exposure > 4].mean() > 3 * bills[batch.exposure < 0.5].mean()
    assert (
        outcome(model)[0] < outcome(fit(selector={"name": "waterfall", "exposure_tiers": 1}, **settings))[0]
    )


def test_an_outage_falls_back_on_other_products():
    model = fit()
    batch = unseen(model)
    empty = batch.holding(np.zeros_like(batch.held))
    usual = decide(model, empty).lines
    favourite = np.bincount(usual.product).argmax()
    state = RecordState.fresh(empty.held, model.prices, 2)
    state.standing[favourite] = UNAVAILABLE
    lines = decide(model, empty, state).lines
    assert favourite not in lines.product[lines.is_order]
    assert np.isin(usual.record[usual.product == favourite], lines.record[lines.is_order]).mean() > 0.8


def test_many_products_get_a_menu_that_is_nearly_as_good_as_all_baskets():
    slopes = (1.3, 1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.5, *[0.0] * 12)
    settings = {"size": 3000, "slopes": slopes, "prices": [3, 0.5, 2, 1, 0.5, 1.5, 0.3, 1, *[0.1] * 12]}
    short, full = (fit(selector={"name": "waterfall", "baskets": size}, **settings) for size in (40, 256))
    assert sum(outcome(short, 5000)) < 1.02 * sum(outcome(full, 5000))
    assert short.policy.flat.products.max() < 8


def test_records_that_look_alike_still_get_the_best_basket_that_the_average_allows():
    frame = portfolio(3000, (2.5, 0.5, 0.0)).assign(free=1.0)
    settings = config((0,) * 3, (3, 2, 1), fee=0, rounds=1, budget={"average": 2.5}, classifier="logistic")
    state = state_of(frame, settings | {"decision": {"false_negative": 100, "false_positive": 50}})
    held = simulate(plan(state, state.spec).model, state.sample.batch).held
    assert held.all(axis=1).tolist() == held.any(axis=1).tolist() == [False, True, False]


def test_a_budget_below_the_first_line_that_pruning_keeps_is_still_used():
    loss, bill = outcome(fit(size=4000, budget={"average": 0.1}), size=100_000)
    idle_loss, _ = outcome(fit(size=4000, budget={"average": 0}), size=100_000)
    assert 0.05 < bill <= 0.1
    assert loss + bill < idle_loss


def test_a_rare_class_that_was_sampled_densely_keeps_its_products_on_the_menu():
    state, _ = studied(SLOPES, 6000, None)
    sample = replace(state.sample, class_weights=np.array([500.0, 1.0]))
    oracle = Classifier(Oracle(SLOPES), sample.offset)
    candidates = candidate_baskets(
        BasketScorer(OutOfFoldPredictions(sample, sample.folds, oracle, (oracle,) * 5)),
        Prices.of(state.spec),
        128,
    )
    assert candidates[-1] == (0, 1, 2, 3)


@pytest.mark.parametrize(("seed", "classifier"), [(0, "boosting"), (1, "logistic"), (2, "logistic")])
def test_a_random_label_buys_nothing_even_with_money_on_offer(seed, classifier):
    frame = planted(1000, seed).assign(y=np.random.default_rng(seed + 9).integers(0, 2, 1000))
    settings = {"budget": {"average": 3}, "rounds": 2, "clusters": 1, "classifier": classifier}
    state = state_of(frame, PLANTED | settings)
    for selector in SELECTORS:
        assert plan(state, spec_of(PLANTED | settings | {"selector": selector})).model.policy.spend == 0


@pytest.mark.parametrize("selector", SELECTORS)
def test_several_classes_are_pointed_to_cate(selector):
    with pytest.raises(ConfigError, match="Use selector: cate"):
        selector_named(selector).check(spec_of(config(selector=selector)), 3)


@pytest.mark.parametrize("option", [{"baskets": 2}, {"smoothing": -1}, {"exposure_tiers": 0}])
def test_options_out_of_range_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        WaterfallOptions(**option)


def test_the_hand_rule_takes_over_where_held_out_records_favour_it_and_the_card_says_so():
    settings = config(prices=(3, 3, 3, 3, 3), classifier="logistic")
    state = state_of(portfolio(6000), settings)

    def planned(**options):
        return plan(state, spec_of(settings | {"selector": {"name": "waterfall", **options}}))

    def cost(model):
        final = simulate(model, model.encoder.encode(cells_of(new))[0])
        return np.where(final.decision, 50 * (1 - new.y), 150 * new.y) + model.prices.bill(final.held) / UNIT

    # This much smoothing blurs every band into one, so that the full waterfall cannot tell who is near the cut-off.
    new, blurred, rescued = (
        portfolio(30_000, seed=1),
        planned(smoothing=100, router="score"),
        planned(smoothing=100),
    )
    assert not planned().notes
    assert not blurred.notes
    assert "simpler policy" in rescued.notes[0]
    saved = cost(blurred.model) - cost(rescued.model)
    assert saved.mean() > 3 * saved.std() / np.sqrt(len(saved))
    assert any(
        len(branch.choices) > 1 for node in rescued.model.policy.plans[0].nodes for branch in node.branches
    )


@pytest.mark.parametrize("average", [0.5, 1.0, 1.5])
def test_an_average_is_used_where_products_tell_nothing_apart(average):
    """Spend at a shadow price jumps from nothing to both products, unless the plan is between the two."""
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(
        {"free": rng.normal(size=3000), "a": rng.integers(0, 2, 3000), "b": rng.integers(0, 2, 3000)}
    )
    frame["y"] = (rng.random(3000) < sigmoid(0.5 * frame.free + 5 * (frame.a ^ frame.b) - 3)).astype(int)
    settings = {
        "label": "y",
        "observed": "free",
        "costs": {"a": 1, "b": 1},
        "clusters": 1,
        "selector": "waterfall",
    }
    settings |= {"classifier": {"name": "boosting", "trees": 30}, "budget": {"average": average}}
    state = state_of(frame, settings | {"decision": {"false_negative": 100, "false_positive": 100}})
    assert 0.6 * average < plan(state, state.spec).model.policy.spend / UNIT <= average
