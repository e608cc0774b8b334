"""The business case of every target, against the product's own nights and plain arithmetic."""

import pickle
from dataclasses import replace
from datetime import date
from importlib import import_module
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import expit

from cate_spark.config.operations import Explore, Gates
from cate_spark.config_file.config import Config
from cate_spark.evaluation.bootstrap import resampled_means
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.run import evaluate
from cate_spark.evaluation.splits import stratified
from cate_spark.model.target import TARGETS
from cate_spark.report import business_case
from cate_spark.report.pages import evaluation_page
from cate_spark.report.presenter import presenter_for
from tests import scorecards
from tests.nights import night_in_process
from tests.support import PLANTED, SIGNALS, history_of, planted
from tests.unit.test_report import Page

EXPLORED, TESTED = 0.15, 0.4
COSTS = {"false_negative": 60, "false_positive": 40}


def with_outcomes(frame):
    """Adds `y`, which is 1 for a bad loan. The bad rate is 40% at the scorecard's cut-off."""
    chances = expit((520 - frame.score) / 25 - 0.4)
    return frame.assign(y=(np.random.default_rng(5).random(len(frame)) < chances).astype(int))


def example_with_consent(name, folder, size=2500):
    """Returns a target's records and config, where a tenth refuse the dearest product."""
    example = import_module(f"tests.targets.{name}")
    frame, config = example.records(size, 0), example.config(folder) | {"budget": {}}
    if name == "scorecard":
        frame, config = with_outcomes(frame), config | {"label": "y", "decision": COSTS}
        config["products"]["bureau"]["required_for"] = ["approve"]
    dearest = max(Config(config).spec().products, key=lambda product: product.price).name
    frame["consent"] = np.random.default_rng(1).choice(["Y", "N"], size, p=[0.9, 0.1])
    return frame, config | {"rules": {dearest: {"eligible": "consent = 'Y'"}}}


def nights(model, card, operations, people, folder):
    """Answers every order by the next night. Returns each record's last prediction and its bill, by id."""
    spec, people = model.spec, people.set_index("id", drop=False)
    bills, held = pd.Series(0.0, people.index), {each.name: set() for each in spec.products}
    for night in range(9):
        table = people[list(dict.fromkeys(["id", "consent", *spec.free_columns]))].copy()
        for product in spec.products:
            columns, has_come = list(product.columns), people.id.isin(held[product.name])
            table[columns] = people[columns].where(has_come, axis=0)
            status = np.where(people[columns].isna().all(axis=1), "no_hit", "hit")
            table[f"{product.name}_status"] = pd.Series(status, people.index, "string").where(has_come)
        incoming = pa.Table.from_pandas(table, preserve_index=False)
        night_in_process(folder, model, card, str(night), date(2025, 1, 1 + night), incoming, (), operations)
        orders = pd.read_parquet(folder / str(night) / "plans").query("action == 'order'")
        if orders.empty:
            break
        bills = bills.add(orders.cost.astype(float).groupby(orders.id).sum(), fill_value=0)
        for product, own in orders.groupby("product", observed=True):
            held[product] |= set(own.id)
    found = pd.read_parquet(folder / str(night) / "predictions").set_index("id")
    return found.loc[people.index].assign(bill=bills)


@pytest.fixture(scope="module", params=TARGETS)
def case(request, tmp_path_factory):
    """An evaluation with consent and exploring, and nights on its test records with none, some and all explored."""
    folder = tmp_path_factory.mktemp("case")
    frame, config = example_with_consent(request.param, folder)
    history = history_of(frame, config)
    experiment = Experiment(("everything",), (), 1, TESTED, records_per_year=100_000, explore_share=EXPLORED)
    evaluation = evaluate(history, Gates(), experiment)
    people = frame[stratified(history, 1, TESTED).splits[0].tests(history.cells, history.draws)]
    operations = Config(config).operations_for(history.spec)

    def exploring(share, estimates=True):
        model = replace(evaluation.model, certificate_failed=not estimates)
        own = replace(operations, explore=Explore(share))
        return nights(model, evaluation.card, own, people, folder / f"runs-{share}-{estimates}")

    return SimpleNamespace(
        name=request.param,
        evaluation=evaluation,
        config=config,
        people=people.set_index("id"),
        never=exploring(0),
        some=exploring(EXPLORED),
        always=exploring(1),
        full=exploring(1, estimates=False),
    )


def is_approved(predictions):
    if "decision" in predictions and predictions.decision.notna().any():
        return predictions.decision == "approve"
    return predictions.prediction == 0


def losses(case, predictions):
    """Returns what each record's mistake costs. For an insurer, that is counted from the result with every report."""
    people, full = case.people, case.full
    if case.name == "rating_plan":
        return 0.3 * (predictions.premium.astype(float) - full.premium.astype(float)).abs()
    if case.name == "counts":
        spec, totals = case.evaluation.model.spec, case.evaluation.model.claims
        ours, theirs = (each.expected_frequency for each in (predictions, full))
        deviance = 2 * (
            people[spec.time_on_risk] * (ours - theirs) - people[spec.label] * np.log(ours / theirs)
        )
        return 0.05 * 4 / 2 * totals.mean_amount * totals.term / totals.mean_time * deviance
    approved = is_approved(predictions)
    return 60 * (approved & (people.y == 1)) + 40 * (~approved & (people.y == 0))


def test_the_case_equals_an_independent_calculation_from_the_played_records(case):
    found, spec = case.evaluation.case, case.evaluation.model.spec
    policy, everything = found.ways["policy"], found.ways["everything"]

    def expected(figure):
        return (1 - EXPLORED) * figure(case.never).mean() + EXPLORED * figure(case.always).mean()

    prices = {each.name: each.price / 1e6 for each in spec.products if each.name != "flag"}  # it is not rated
    full_bill = (
        sum(prices.values()) - prices[next(iter(case.config["rules"]))] * (case.people.consent == "N").mean()
    )
    spend, loss = expected(lambda each: each.bill), expected(lambda each: losses(case, each))
    full_loss = losses(case, case.full).mean()
    assert (policy.spend, everything.spend) == pytest.approx((spend, full_bill))
    assert policy.exploring_spend == pytest.approx(spend - case.never.bill.mean())
    assert policy.means[found.measure].value == pytest.approx(loss, abs=1e-6)
    assert policy.incomplete == pytest.approx(expected(lambda each: each.status != "final"))
    saving = found.against_everything.saving
    assert saving.value == pytest.approx(full_bill - spend + full_loss - loss, abs=1e-6)
    assert saving.low < saving.value < saving.high

    changes = found.against_everything.decision_changes or found.against_everything.price_changes
    assert sum(each.cost.value for each in changes) == pytest.approx(loss - full_loss, abs=1e-6)
    if spec.has_decisions:
        assert policy.approval_rate == pytest.approx(expected(is_approved))
        approval, decline = ("approve", "decline") if spec.bands else ("prediction 0", "prediction 1")
        extra = case.people.y[
            is_approved(case.never) & ~is_approved(case.full) & (case.full.status == "final")
        ]
        [row] = [each for each in changes if each.name == f"{decline} → {approval}"]
        assert (row.records, row.bad_rate) == pytest.approx((len(extra), extra.mean()))
        cost = (1 - EXPLORED) * (60 * extra - 40 * (1 - extra)).sum() / len(case.people)
        assert row.cost.value == pytest.approx(cost, abs=1e-6)


def test_the_bill_of_the_nights_is_within_the_cases_interval(case):
    spend = case.evaluation.case.ways["policy"].means["spend"]
    assert 0.1 < case.some.explored.mean() < 0.2
    assert case.never.bill.mean() < spend.low < case.some.bill.mean() < spend.high


def test_the_page_and_the_terminal_give_the_case_and_its_changes(case):
    evaluation = pickle.loads(pickle.dumps(case.evaluation))
    printed = list(presenter_for(evaluation.model, evaluation.card).evaluation_summary(evaluation))
    saving = abs(evaluation.case.against_everything.saving.value) * 100_000
    for text in (Page(evaluation_page(evaluation)).text, str(printed)):
        assert f"{saving:,.0f} a year" in text
        assert "for exploring, in which a random 15% buy everything" in text
        assert "Adds to the" in text


def test_a_volume_that_the_cap_cannot_serve_is_said(case):
    needed = case.evaluation.case.ways["policy"].spend * 100_000 / 365
    short, ample = (replace(case.evaluation.case, nightly_cap=round(needed * share)) for share in (0.8, 1.1))
    [warning] = business_case.cap_warnings(short)
    assert warning in Page(evaluation_page(replace(case.evaluation, case=short))).text
    assert f"Warning: {warning}" in business_case.summary(short)
    assert not list(business_case.cap_warnings(ample))


def test_a_chance_event_widens_an_interval_as_drawing_it_would():
    size, share = 2000, 0.1
    values = np.full((size, 2), 1 + 5 * share)
    means = resampled_means(values, np.ones(size), np.arange(size), 0, np.full((size, 2), 5 * 0.3))
    drawn = 1 + 5 * np.random.default_rng(0).binomial(size, share, 5000) / size
    assert means[1:, 0].std() == pytest.approx(drawn.std(), rel=0.1)
    np.testing.assert_allclose(means[:, 0], means[:, 1], atol=1e-12)


@pytest.fixture(scope="module")
def lender(tmp_path_factory):
    points = scorecards.write_points(tmp_path_factory.mktemp("lender"))
    config = scorecards.config_of(points, 0.05, label="y", decision=COSTS, rounds=2)
    return with_outcomes(scorecards.applicants(3000)), config


def test_extra_approvals_are_priced_though_declined_applicants_have_no_outcome(lender):
    frame, config = lender
    booked = frame.assign(y=frame.y.where(frame.score >= 520), amount=2.0)
    halved = {"false_negative": 30, "false_positive": 20, "exposure": "amount"}
    history, experiment = (
        history_of(booked, config | {"decision": halved}),
        Experiment(("everything",), (), 1, 0.5),
    )
    evaluation = evaluate(history, Gates(), experiment)
    found = evaluation.case.against_everything
    [extra] = [each for each in found.decision_changes if each.name == "decline → approve"]
    assert extra.with_outcome == 0 < extra.records
    bad_rate = (extra.cost.value / extra.share + 40) / 100
    assert 0.4 < bad_rate < 0.65  # they lie a little under the cut-off
    assert extra.cost.low < extra.cost.value - 0.02
    assert found.worst_saving == pytest.approx(found.saving.value + extra.cost.value - 60 * extra.share)
    text = Page(evaluation_page(evaluation)).text
    assert "have no outcome. Their decisions are priced at" in text
    assert "turned out badly" in text


def test_the_sweep_shows_what_each_directions_bound_costs(lender):
    evaluation = evaluate(history_of(*lender), Gates(), Experiment(("waterfall",), ("max_disagreement",), 1))
    rows = {(row.sweep, row.max_disagreement): row for row in evaluation.results}
    exact = rows["max_disagreement", 0]
    assert exact.cost_of_changes == 0
    for decision in ("approve", "decline"):
        row = rows[f"max_disagreement.{decision}", 0.02]
        assert rows["max_disagreement", 0.05].spend < row.spend < exact.spend
        assert row.net_saving == pytest.approx(6.5 - row.spend - row.cost_of_changes)
    assert rows["none", 0.05].net_saving == pytest.approx(evaluation.case.against_everything.saving.value)
    assert "May wrongly get" in Page(evaluation_page(evaluation)).text


def test_a_history_that_bought_at_random_gives_the_case_of_a_complete_one():
    frame = planted(6000).assign(picked=np.random.default_rng(2).random(6000) < 0.4)
    products = {name: {"price": 1, "columns": [name], "blank": "not_bought"} for name in SIGNALS}
    config = PLANTED | {
        "costs": {},
        "products": products,
        "decision": COSTS,
        "clusters": 1,
        "budget": {"average": 1},
    }
    partial = frame.assign(**{name: frame[name].where(frame.picked) for name in SIGNALS})
    complete, sampled = (
        evaluate(history, Gates(), Experiment(("everything",), (), 1, 0.5, explore_share=0.1)).case
        for history in (history_of(frame, config), history_of(partial, config | {"random_sample": "picked"}))
    )
    found = sampled.against_everything
    assert sampled.ways["policy"].spend == pytest.approx(complete.ways["policy"].spend, abs=0.1)
    assert found.saving.low < complete.against_everything.saving.value < found.saving.high
    costs = sum(each.cost.value for each in found.decision_changes)
    assert costs == pytest.approx(found.differences["decision_loss"].value, abs=0.5)


def test_changes_that_cannot_be_priced_are_counted_and_the_remedy_is_named(lender):
    frame, config = lender
    evaluation = evaluate(
        history_of(frame, config | {"decision": None}), Gates(), Experiment(("everything",), (), 1)
    )
    assert {each.cost for each in evaluation.case.against_everything.decision_changes} == {None}
    assert "not priced, so the saving counts the data alone. Give `decision`" in " ".join(evaluation.notes)
