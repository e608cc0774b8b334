import json
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pytest

from cate_spark.config.money import UNIT
from cate_spark.config.sections import Budget, Method, Product
from cate_spark.config.spec import Spec
from cate_spark.data.counts import PairCounter
from cate_spark.data.encoder import Encoder
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.selection import select
from cate_spark.selection.ensemble import selector
from cate_spark.selection.interface import SelectorInput

PRICES = {"a": 3, "b": 1, "region": 1, "arrears": 1, "copy_of_age": 1, "empty": 1} | {
    f"noise{n}": 1 for n in range(8)
}
SPEC = Spec(
    label="y",
    observed=("age",),
    products=tuple(Product(name, price * UNIT, (name,)) for name, price in PRICES.items()),
    special_values={"arrears": (-9.0,)},
)
GREEDY = Method("ensemble", {"search": "greedy"})


def inputs_for(logit, rows=900, pooled=False):
    rng = np.random.default_rng(0)
    table = {name: rng.normal(size=rows) for name in ["age", *PRICES]}
    table["region"] = rng.choice(list("NESW"), rows)
    table["arrears"][rng.random(rows) < 0.3] = -9
    table["copy_of_age"] = 12 * table["age"]
    table["empty"][:] = np.nan
    labels = (logit(table) + rng.logistic(size=rows) > 0).astype(np.intp)
    cells = {name: pa.array(values) for name, values in table.items()}
    encoder = Encoder.fit(SPEC, cells)
    batch, _ = encoder.encode(cells, history=True)
    counter = PairCounter([column.coarse_bins for column in encoder.columns], classes=2)
    counter.add(batch.coarse_codes(), np.zeros(rows, np.intp), labels)
    [(_, counts)] = counter.drain()
    return SelectorInput(SPEC, encoder.columns, counts, Sample.of(batch, labels, np.ones(2)), pooled)


def prices(**limits):
    return replace(Prices.of(SPEC), budget=Budget(**limits))


def best_basket(frontier):
    plan = max(frontier.plans, key=lambda plan: plan.gain)
    return {SPEC.products[pick.product].name for pick in plan.picks}


@pytest.fixture(scope="module")
def searched():
    inputs = inputs_for(lambda table: 2 * table["a"] + table["b"] + table["age"])
    return inputs, select(Method("ensemble"), inputs, prices())


def test_buys_the_signal_and_neither_noise_nor_a_copy_of_a_free_column(searched):
    assert best_basket(searched[1]) == {"a", "b"}


def test_levels_and_special_codes_are_signals_too():
    inputs = inputs_for(lambda table: 2 * np.isin(table["region"], ["N", "S"]) - 2 * (table["arrears"] == -9))
    assert best_basket(select(GREEDY, inputs, prices())) == {"region", "arrears"}


def test_a_random_label_buys_nothing():
    assert best_basket(select(GREEDY, inputs_for(lambda table: 0), prices())) == set()


@pytest.mark.parametrize(
    ("limits", "basket"),
    [
        ({"per_record": 0}, set()),
        ({"per_record": 2 * UNIT}, {"b"}),
        ({"max_products": 1}, {"a"}),
        ({}, {"a", "b"}),
    ],
)
def test_stored_findings_replan_within_the_budget_without_a_search(searched, monkeypatch, limits, basket):
    inputs, first = searched
    monkeypatch.delattr(selector, "run_ensemble")
    stored = json.loads(json.dumps(first.findings, sort_keys=True, allow_nan=False))
    frontier = select(GREEDY, replace(inputs, findings=stored), prices(**limits))
    assert best_basket(frontier) == basket
    assert frontier.findings == first.findings


def test_the_runner_up_stands_in_for_a_winner_that_no_one_can_afford(searched):
    inputs, first = searched
    only_a = replace(inputs, findings=first.findings | {"scores": {"a": 2.0, "b": 1.0}, "kept": ["a"]})
    assert best_basket(select(GREEDY, only_a, prices())) == {"a"}
    assert best_basket(select(GREEDY, only_a, prices(per_record=UNIT))) == {"b"}


@pytest.mark.parametrize("rows", [4, 40])
def test_a_small_cluster_leaves_the_choice_to_the_pooled_group_which_always_has_a_plan(rows):
    inputs = inputs_for(lambda table: 9 * table["a"], rows)
    assert select(GREEDY, inputs, prices()).plans == ()
    assert select(GREEDY, replace(inputs, pooled=True), prices()).plans
