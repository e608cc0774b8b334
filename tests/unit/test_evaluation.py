"""Whole evaluations with no JVM."""

import csv
import io
from dataclasses import replace

import numpy as np
import pytest

from cate_spark.config.operations import Gates, Rule
from cate_spark.errors import ConfigError, DataError
from cate_spark.evaluation import run
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.plays import HeldOutRecords
from cate_spark.evaluation.splits import out_of_time, stratified
from cate_spark.model.decide import simulate
from cate_spark.report.pages import evaluation_page
from cate_spark.report.verdict import overspend_warnings
from cate_spark.targets.classes.evaluation import ClassesMeasurer, ClassesSimulator
from cate_spark.training.pipeline import fit_state
from tests import support
from tests.support import plan

CONFIG = {
    "label": "y",
    "observed": ["segment"],
    "costs": {"a": 1, "b": 1, "noise": 0.4},
    "audit_only": ["age", "region"],
    "clusters": 2,
    "classifier": "logistic",
    "budget": {"per_record": 1},
}


def history_of(columns, config=CONFIG, class_weights=None, **overrides):
    return support.history_of(columns, config | overrides, class_weights)


def portfolio(size=2000, signal="by segment"):
    """Each segment's label follows its own product; or everyone's follows `a`; or nothing."""
    rng = np.random.default_rng(0)
    segment = rng.integers(2, size=size)
    a, b, noise = rng.normal(size=(3, size))
    risk = {"by segment": np.where(segment, a, b), "one product": a, "none": np.zeros(size)}[signal]
    return {
        "y": (3 * risk + rng.logistic(size=size) > 0).astype(int),
        "segment": segment,
        "a": a,
        "b": b,
        "noise": noise,
        "age": rng.integers(18, 80, size),
        "region": np.where(segment, "=1+1", "north"),
        "day": np.datetime64("2024-01-01") + np.arange(size) * 100 // size,
    }


def evaluate(history, *methods, sweeps=(), splits=1, **others):
    return run.evaluate(history, Gates(), Experiment(methods, sweeps, splits, **others))


@pytest.mark.parametrize("decision", [None, {"false_negative": 30, "false_positive": 30}])
@pytest.mark.parametrize(
    ("signal", "verdict"),
    [("by segment", "policy"), ("one product", "fixed_basket"), ("none", "buy_nothing")],
)
def test_the_verdict_follows_the_planted_signal(signal, verdict, decision):
    headline = evaluate(history_of(portfolio(signal=signal), decision=decision), "cate").findings.headline
    assert headline.verdict == verdict
    assert headline.everything.spend_saved.value == pytest.approx(2.4 if signal == "none" else 1.4)
    if signal == "one product":
        assert headline.fixed_basket == ("a",)


def test_data_that_helps_but_costs_more_than_it_saves_is_not_worth_buying():
    history = history_of(portfolio(), decision={"false_negative": 1, "false_positive": 1})
    headline = evaluate(history, "cate").findings.headline
    assert headline.everything_over_nothing.loss_saved.low > 0
    assert headline.policy.spend.value == 0
    assert headline.verdict == "buy_nothing"


def test_the_baselines_and_the_papers_methods_at_its_prices_need_not_pay():
    history = history_of(portfolio(), budget={}, decision={"false_negative": 0.01, "false_positive": 0.01})

    def products(**options):
        evaluation = evaluate(
            history, "everything", "random", "kbest", "cate_i", sweeps=("max_products",), **options
        )
        return {(each.method, each.budget): each.scores.products for each in evaluation.results}

    at_own_prices, at_random_prices = products(), products(random_prices=True)
    assert [at_own_prices["random", limit] for limit in (1, 2, None)] == [1, 2, 3]
    assert [at_random_prices["kbest", limit] for limit in (1, 2, None)] == [1, 2, 2]
    assert at_own_prices["everything", None] == 3
    assert at_own_prices["kbest", 2] == at_own_prices["cate_i", 2] == 0
    assert at_random_prices["cate_i", 1] == 1


def test_without_a_sweep_each_method_has_one_row_a_split():
    methods = "observed", "everything", "random", "kbest", "cate", "cate_i", "borderline", "waterfall_2"
    evaluation = evaluate(history_of(portfolio(1200)), *methods, splits=2)
    rows = list(csv.DictReader(io.StringIO(evaluation.to_csv())))
    assert [(row["method"], row["split"]) for row in rows] == [(m, s) for s in "01" for m in methods]
    row = {row["method"]: row for row in rows}
    assert (row["observed"]["spend"], row["everything"]["spend"], row["cate"]["budget"]) == ("0", "2.4", "1")
    assert float(row["cate"]["accuracy"]) > float(row["kbest"]["accuracy"]) + 0.05
    assert 0.4 < float(row["random"]["spend"]) < 1
    assert row["cate"]["decision_loss"] == ""
    assert evaluation.findings.headline.records < 2 * 240


def test_swept_methods_keep_every_budget():
    history = history_of(portfolio(800), budget={}, fees={"visit": 0.3}, products=_with_fee(), costs={})
    sweeps = "average", "per_record", "max_products"
    evaluation = evaluate(history, "random", "kbest", "fixed", sweeps=sweeps)
    swept = [result for result in evaluation.results if result.sweep != "none"]
    assert len(swept) == 3 * (10 + 10 + 3)
    for result in swept:
        used = result.scores.products if result.sweep == "max_products" else result.scores.spend
        assert used <= result.budget + 1e-9
    assert 0.5 < evaluation.findings.summaries[-1].bill_share <= 2.3 / 2.7


def _with_fee():
    return {
        name: {"price": price, "columns": [name], "fee": "visit"} for name, price in CONFIG["costs"].items()
    }


@pytest.mark.parametrize("fill", ["zero", "mean"])
def test_the_papers_fills_predict_as_a_trained_model_does(fill):
    history = history_of(portfolio(400), fill=fill)
    state = fit_state(history, Gates())
    never_fitted = replace(
        state, out_of_fold=lambda: pytest.fail("The classifier for any basket is not needed.")
    )
    records = HeldOutRecords(history, state.sample, state.sample_rows)
    simulator = ClassesSimulator(never_fitted, records, ClassesMeasurer)
    simulated = simulator.result_of(records.play(simulator.plan(history.spec).model))
    bundle = simulate(plan(state, history.spec).model, state.sample.batch)
    assert np.array_equal(simulated.probabilities, bundle.probabilities)


def test_test_records_change_nothing_that_is_fitted():
    columns = portfolio(600)
    history = history_of(columns)
    held_out = stratified(history, 1, 0.2).splits[0].tests(history.cells, history.draws)
    altered = history_of(columns | {"a": np.where(held_out, 1000 - columns["a"], columns["a"])})
    before, after = evaluate(history, "cate"), evaluate(altered, "cate")
    assert before.card.quality == after.card.quality
    assert np.array_equal(before.model.classifier.scorer.weights, after.model.classifier.scorer.weights)
    assert before.results != after.results


def test_a_class_that_was_sampled_densely_is_weighted_back():
    evaluation = evaluate(history_of(portfolio(1000, "none"), class_weights=[9.0, 1.0]), "observed")
    assert evaluation.findings.summaries[0].mean.accuracy == pytest.approx(0.9, abs=0.02)
    assert sum(b.share * b.observed for b in evaluation.findings.calibration) == pytest.approx(0.1, abs=0.02)
    assert "A sample of 1,000" in evaluation.notes[0]


def test_several_classes():
    columns = portfolio(900)
    history = history_of(
        columns | {"y": np.array(["low", "mid", "high"])[np.digitize(columns["a"], [-0.5, 0.5])]}
    )
    evaluation = evaluate(history, "observed", "fixed", "cate")
    observed, fixed, cate = (summary.mean for summary in evaluation.findings.summaries)
    assert observed.auc_roc < 0.6 < 0.9 < min(fixed.f1, cate.auc_pr)
    assert evaluation.findings.headline.verdict == "fixed_basket"
    for method in ("adapt_lin", "waterfall"):
        with pytest.raises(ConfigError, match="two classes"):
            evaluate(history, method)


def test_adapt_lin_spends_up_to_the_budget():
    history = history_of(portfolio(400, "one product"), budget={"average": 1.2})
    scores = evaluate(history, "adapt_lin").findings.summaries[0].mean
    assert 0.5 < scores.spend < 1.3
    assert scores.auc_roc > 0.85


def test_audits_bin_numbers_and_show_who_is_bought_for():
    columns = portfolio()
    columns["y"] = np.where(columns["segment"], columns["y"], portfolio(signal="none")["y"][::-1])
    age, region = evaluate(history_of(columns), "cate").audits
    assert len(age.groups) == 8
    assert age.groups[0].name.startswith("up to ")
    assert sum(group.share for group in age.groups) == pytest.approx(1)
    assert {group.name: round(group.policy.spend, 9) for group in region.groups} == {"=1+1": 1, "north": 0}


def test_stratified_splits_are_exact_and_differ():
    history = history_of(portfolio(1000) | {"y": (np.arange(1000) < 70).astype(int)})
    splits = stratified(history, 3, 0.2).splits
    for split in splits:
        assert np.bincount(history.where(split.tests).labels).tolist() == [186, 14]
        assert np.bincount(history.where(split.trains).labels).tolist() == [744, 56]
    assert len({tuple(history.where(split.tests).draws) for split in splits}) == 3


@pytest.mark.parametrize(
    "written", [lambda days: days, lambda days: days.astype(str), lambda d: d.astype(int)]
)
def test_out_of_time_tests_each_period_on_what_came_before(written):
    columns = portfolio(1000)
    history = history_of(columns | {"day": written(columns["day"])})
    sides = [
        [np.flatnonzero(side(history.cells, history.draws))[[0, -1]].tolist() for side in (s.trains, s.tests)]
        for s in out_of_time(history, "day", 2, 0.2, Gates()).splits
    ]
    assert sides == [[[0, 799], [800, 899]], [[0, 899], [900, 999]]]


def test_splits_that_cannot_be_made_are_refused_with_the_cause():
    history = history_of(portfolio(100) | {"once": ["2024-01-01"] * 100})
    with pytest.raises(DataError, match=r"'region' is empty or not a date"):
        out_of_time(history, "region", 1, 0.2, Gates())
    with pytest.raises(DataError, match="too few distinct dates"):
        out_of_time(history, "once", 1, 0.2, Gates())
    late = (np.arange(100) > 90).astype(int)
    with pytest.raises(DataError, match="no training record"):
        out_of_time(replace(history, labels=late), "day", 1, 0.2, Gates())


@pytest.mark.parametrize("fill", ["missing", "mean"])
def test_rules_bind_the_policy_and_every_rival(fill):
    config = {"decision": {"false_negative": 30, "false_positive": 30}, "budget": {"average": 0.2}}
    history = history_of(portfolio(600, "one product"), fill=fill, **config)
    nobody = np.zeros(600, bool)
    history = replace(history, answers={"eligible0": nobody, "required2": ~nobody})
    applied = {0: Rule(eligible="consent"), 1: Rule(available=False), 2: Rule(required="true")}
    methods = "observed", "fixed", "cate", "everything", *["adapt_lin"] * (fill == "missing")
    evaluation = evaluate(replace(history, rules=applied), *methods)

    assert [summary.mean.spend for summary in evaluation.findings.summaries] == pytest.approx(
        [0.4] * len(methods)
    )
    assert max(summary.mean.auc_roc for summary in evaluation.findings.summaries) < 0.65
    assert evaluation.findings.headline.fixed.rival.spend.value == pytest.approx(0.4)
    assert "spends 0.40 a record, 100% above the budget.average of 0.20" in evaluation_page(evaluation)


def test_everything_is_all_that_the_rules_allow():
    evaluation = evaluate(replace(history_of(portfolio(400)), rules={0: Rule(available=False)}), "everything")
    assert evaluation.findings.summaries[0].mean.spend == pytest.approx(1.4)
    assert evaluation.findings.headline.everything.rival.spend.value == pytest.approx(1.4)


def test_spend_that_drifts_above_the_average_budget_is_pointed_out():
    columns = portfolio(signal="one product")
    columns["segment"] = np.arange(2000) % 4 // 3 | (np.arange(2000) >= 1600)
    columns["y"] = np.where(columns["segment"], columns["y"], columns["y"][::-1])
    history = history_of(columns, budget={"average": 0.3})
    assert "above the budget.average of 0.30" in next(
        overspend_warnings(evaluate(history, "cate", date_column="day"))
    )
    assert not list(overspend_warnings(evaluate(history_of(columns, budget={"average": 0.5}), "cate")))
