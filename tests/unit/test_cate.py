from dataclasses import replace
from itertools import product

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import mutual_info_score

from cate_spark.config.operations import Gates
from cate_spark.config.sections import Budget
from cate_spark.model.decide import simulate
from cate_spark.policy.policy import Plan
from cate_spark.selection.interface import Frontier, allocate
from cate_spark.selection.screening import choose_cluster_count
from cate_spark.training import pipeline
from tests.support import PLANTED, SIGNALS, baskets_of, cells_of, history_of, plan, planted, spec_of, state_of


def baskets(frame, config):
    state = state_of(frame, config)
    return baskets_of(plan(state, state.spec).model)


def tangled(seed, size=400):
    """Small whole numbers, each its own bin, with shared causes."""
    rng = np.random.default_rng(seed)
    causes = rng.normal(size=(size, 3))
    columns = causes @ rng.normal(size=(3, 9)) + rng.normal(size=(size, 9))
    frame = pd.DataFrame(np.digitize(columns, [-1, 0, 1]), columns=list("opabcdefg"))
    return frame.assign(y=(causes.sum(axis=1) + rng.normal(size=size) > 0).astype(int))


def literal_greedy(frame, config):
    """The method as it is written down, on raw rows."""
    options, products, memo = config["selector"], config["products"], {}

    def information(x, z, rows=slice(None)):
        return mutual_info_score(frame[x][rows], frame[z][rows]) / np.log(2)

    def score(x, known):
        for r in known:
            if (x, r) not in memo:
                given_label = sum((frame.y == c).mean() * information(x, r, frame.y == c) for c in (0, 1))
                memo[x, r] = information(x, r) - given_label
        overlap = sum(memo[x, r] for r in known)
        return information(x, "y") - (overlap / len(known) if options["redundancy"] == "mean" else overlap)

    def gain(name, known):
        waiting, taken, total = list(products[name]["columns"]), [], 0
        while (
            waiting and score(best := max(waiting, key=lambda x: score(x, known + taken)), known + taken) > 0
        ):
            total += score(best, known + taken)
            taken.append(best)
            waiting.remove(best)
        return total, taken

    def bill(basket):
        return sum(products[name]["price"] for name in basket) + 2 * any(
            "fee" in products[name] for name in basket
        )

    def offers(basket, known):
        affordable = [
            n for n in products if n not in basket and bill([*basket, n]) <= config["budget"]["per_record"]
        ]
        return {name: offer for name in affordable if (offer := gain(name, known))[0] > 0}

    basket, known, total, weight = [], ["o", "p"], 0, options.get("price_weight")
    while available := offers(basket, known):
        price = {name: bill([*basket, name]) - bill(basket) for name in available}
        merit = {
            n: g / price[n] if weight is None else g - weight * price[n] for n, (g, _) in available.items()
        }
        best = max(merit, key=merit.get)
        basket, known, total = [*basket, best], known + available[best][1], total + available[best][0]
    singles = {name: offer[0] for name, offer in offers([], ["o", "p"]).items()}
    if weight is None and singles and max(singles.values()) > total + 1e-12:
        return [max(singles, key=singles.get)], max(singles.values())
    return basket, total


@pytest.mark.parametrize("seed", range(12))
def test_greedy_picks_equal_a_literal_reference(seed):
    rng = np.random.default_rng(seed)
    products = {
        name: {"price": int(rng.integers(1, 6)), "columns": list(name)}
        for name in ("ab", "c", "de", "f", "g")
    }
    products["c"]["fee"] = products["f"]["fee"] = "visit"
    selector = {"redundancy": ["mean", "sum"][seed % 2], "significance": False}
    config = {"label": "y", "observed": ["o", "p"], "products": products, "fees": {"visit": 2}, "clusters": 1}
    config |= {"budget": {"per_record": int(rng.integers(4, 16))}, "classifier": "logistic"}
    config["selector"] = selector | ({"price_weight": 0.02} if seed % 3 == 0 else {})
    frame = tangled(seed)
    state = state_of(frame, config)
    (chosen,) = plan(state, state.spec).model.policy.plans
    names, gain = literal_greedy(frame, config)
    assert [state.spec.products[pick.product].name for pick in chosen.picks] == names
    assert chosen.gain == pytest.approx(gain)


def test_nothing_worthless_is_bought():
    frame, rng = planted(2000), np.random.default_rng(0)
    frame = frame.assign(
        constant=5, void=np.nan, levels=rng.integers(0, 900, 2000).astype(str), copy=frame.signal0
    )
    config = PLANTED | {"costs": {"*": 1, "copy": 2}, "categorical": ["levels"], "audit_only": ["segment"]}
    assert baskets(frame, config) == [{name} for name in SIGNALS]
    assert baskets(frame.assign(y=rng.permutation(frame.y)), config) == [set()] * 3


def test_a_column_that_tells_only_beside_another_is_found():
    frame = planted(3000)
    frame["y"] = ((frame.noise0 > 0) ^ (frame.income > 40e3)).astype(int)
    assert baskets(frame, PLANTED | {"clusters": 1}) == [{"noise0"}]


def test_a_one_class_cluster_takes_the_pooled_plan():
    frame = planted(3000)
    state = state_of(frame.assign(y=frame.y * (frame.segment != 2)), PLANTED)
    model = plan(state, state.spec).model
    assert baskets_of(model)[2] == {"signal0", "signal1"}
    assert [plan.pooled for plan in model.policy.plans] == [False, False, True]


@pytest.mark.parametrize("budget", [{"per_record": 0.3}, {"average": 0.3}])
def test_money_is_exact_and_its_unit_does_not_matter(budget):
    frame, costs = planted(3000), {"signal0": 0.1, "signal1": 0.2, "signal2": 0.4}
    for scale in (1, 100):
        scaled = [{key: round(value * scale, 6) for key, value in money.items()} for money in (costs, budget)]
        config = PLANTED | {"clusters": 1, "costs": scaled[0], "budget": scaled[1]}
        assert baskets(frame, config) == [{"signal0", "signal1"}]


def test_review_sees_through_a_product_of_similar_columns():
    rng = np.random.default_rng(0)
    strong, weak = rng.normal(size=(2, 4000))
    echoes = {f"echo{i}": weak + rng.normal(0, 0.6, 4000) for i in range(6)}
    frame = pd.DataFrame(echoes).assign(free=rng.normal(size=4000), strong=strong)
    frame["y"] = (1.3 * strong + weak + rng.logistic(size=4000) > 0).astype(int)
    config = {
        "label": "y",
        "observed": "free",
        "clusters": 1,
        "classifier": "logistic",
        "budget": {"per_record": 1},
    }
    config |= {"products": {"echoes": {"price": 1, "columns": list(echoes)}}, "costs": {"strong": 1}}
    assert baskets(frame, config | {"selector": {"review": False}}) == [{"echoes"}]
    assert baskets(frame, config) == [{"strong"}]


def test_max_products_auto_stops_where_more_is_no_better():
    state = state_of(planted(3000), PLANTED | {"selector": {"significance": False}})
    assert all(len(basket) > 3 for basket in baskets_of(plan(state, state.spec).model))
    frugal = plan(state, replace(state.spec, budget=Budget(max_products="auto")))
    assert baskets_of(frugal.model) == [{name} for name in SIGNALS]


def test_clusters_are_chosen_only_where_they_change_what_is_worth_buying():
    frame = planted(4000)
    for labels, expected in ((frame.y, 3), ((frame.signal0 + frame.noise0 > 0).astype(int), 1)):
        state = state_of(frame.assign(y=labels), PLANTED | {"clusters": 1})
        assert choose_cluster_count(state.sample, state.clustering, seed=0) == expected


def test_a_waterfall_looks_for_no_clusters_and_a_replan_gives_what_training_would(caplog):
    frame, config = planted(3000), PLANTED | {"clusters": "auto"}
    by_cluster, waterfall = (history_of(frame, config | {"selector": name}) for name in ("cate", "waterfall"))
    trained = [pipeline.train(history, Gates()) for history in (by_cluster, waterfall)]
    assert [len(each.model.clustering) > 1 for each in trained] == [True, False]
    for history, stored, expected in ((by_cluster, *trained[::-1]), (waterfall, *trained)):
        replanned = pipeline.train(history, Gates(), stored)
        assert (replanned.model.policy, replanned.card.clusters) == (
            expected.model.policy,
            expected.card.clusters,
        )
    assert caplog.text.count("full training") == 1


def test_one_sentinel_takes_no_cluster():
    frame = planted(600)
    frame.loc[0, "income"] = 999_999_999
    frame.loc[1:3, "age"] = [np.nan, np.inf, -np.inf]
    state = state_of(frame, PLANTED)
    batch, _ = state.encoder.encode(cells_of(frame))
    assert (state.clustering.assign(batch) == frame.segment)[4:].all()


@pytest.mark.parametrize("seed", range(20))
def test_an_average_budget_is_allocated_as_well_as_by_brute_force(seed):
    rng = np.random.default_rng(seed)
    sizes, average = rng.integers(1, 9, 4).tolist(), int(rng.integers(0, 12))
    options = [
        [Plan.fixed((), 0), *(Plan.fixed((p,), int(rng.integers(1, 20)), rng.random()) for p in range(4))]
        for _ in sizes
    ]
    policy = allocate([Frontier(tuple(plans)) for plans in options], sizes, Budget(average=average), "bits")
    affordable = [c for c in product(*options) if np.dot(sizes, [p.spend for p in c]) <= average * sum(sizes)]
    assert policy.spend <= average + 1e-9
    assert policy.gain == pytest.approx(
        max(np.average([p.gain for p in c], weights=sizes) for c in affordable)
    )


def test_an_average_budget_serves_some_clusters_and_not_others():
    state = state_of(planted(3000), PLANTED)
    poor = plan(state, spec_of(PLANTED | {"budget": {"average": 0.5}})).model
    assert baskets_of(poor) == [{"signal0"}, set(), set()]


def graded(size, seed=0):
    """One product helps everyone alike, but only a middling income leaves the decision in doubt."""
    rng = np.random.default_rng(seed)
    income, bureau = rng.normal(size=(2, size))
    risk = 1 / (1 + np.exp(-2.5 * income - 1.5 * bureau))
    return pd.DataFrame({"income": income, "bureau": bureau, "y": (rng.random(size) < risk).astype(int)})


GRADED = {"label": "y", "observed": ["income"], "costs": {"bureau": 1}, "classifier": "logistic"}


@pytest.mark.parametrize(("false_negative", "income_in_doubt"), [(100, 0.0), (1200, -1.0)])
def test_an_average_budget_goes_to_the_clusters_near_the_cut_off(false_negative, income_in_doubt):
    decision = {"false_negative": false_negative, "false_positive": 100}
    state = state_of(graded(6000), GRADED | {"decision": decision, "budget": {"average": 0.35}})
    assert len(state.clustering) >= 6
    new = graded(4000, seed=1)
    batch, _ = state.encoder.encode(cells_of(new), history=True)
    bought = simulate(plan(state, state.spec).model, batch).held[0]
    assert 0.25 < bought.mean() < 0.38
    assert new.income[bought].median() == pytest.approx(income_in_doubt, abs=0.35)
