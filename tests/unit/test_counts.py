"""A model of claim counts, against the truth that generated its policies and against other libraries."""

import json
from dataclasses import replace

import lightgbm
import numpy as np
import pandas as pd
import pytest
from scipy.special import xlogy
from sklearn.linear_model import PoissonRegressor
from sklearn.metrics import mean_poisson_deviance, roc_auc_score

import cate_spark
from cate_spark.cli import main
from cate_spark.config.operations import Gates
from cate_spark.config_file.config import Config, differences
from cate_spark.errors import ConfigError, DataError
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import best_fixed_basket
from cate_spark.evaluation.run import evaluate
from cate_spark.model.decide import decide, simulate
from cate_spark.model.experience import ClaimRecords
from cate_spark.model.families import MULTINOMIAL, POISSON
from cate_spark.report.pages import evaluation_page, model_page
from cate_spark.selection.cate import MutualInformation
from cate_spark.selection.counting import POOLED, effective_counts
from cate_spark.training.pipeline import train
from cate_spark.training.promotion import reasons_to_hold_back
from tests.policies import MOTOR, policies
from tests.spark.nights import store
from tests.support import bundle_of, cells_of, history_of, plan, spec_of, state_of
from tests.unit.test_report import Page

HISTORY, FRESH = policies(16_000), policies(60_000, seed=1)
SMALL = policies(3000, seed=2, base=0.5)
GLM = MOTOR | {"classifier": "glm"}
PRICED = {"pricing": {"price_elasticity": 4, "conversion": 0.1}}
WATERFALL = {"selector": "waterfall", "rounds": 2}


@pytest.fixture(scope="module")
def state():
    return state_of(HISTORY, MOTOR | {"audit_only": ["sex"]})


@pytest.fixture(scope="module")
def fresh(state):
    return state.encoder.encode(cells_of(FRESH), history=True)[0]


def model_for(state, keys, config=MOTOR):
    return plan(state, spec_of(config | keys)).model


def frequencies(model, table):
    return np.exp(decide(model, model.encoder.encode(cells_of(table), history=True)[0]).outputs[:, 0])


def deviance(table, predicted):
    return mean_poisson_deviance(table.claims / table.years, predicted, sample_weight=table.years)


@pytest.mark.parametrize(("family", "outputs"), [(POISSON, 1), (MULTINOMIAL, 1), (MULTINOMIAL, 3)])
def test_a_familys_derivatives_are_those_of_its_loss(family, outputs):
    rng = np.random.default_rng(0)
    at = rng.normal(size=(50, outputs))
    targets = family.means(rng.normal(size=at.shape))
    step = np.eye(outputs)[0] * 1e-4
    low, middle, high = (family.losses(at + each, targets).sum(axis=1) for each in (-step, 0, step))
    gradient, hessian = family.derivatives(at, targets)
    np.testing.assert_allclose(gradient[:, 0], (high - low) / 2e-4, atol=1e-6)
    np.testing.assert_allclose(hessian[:, 0], (high - 2 * middle + low) / 1e-8, atol=1e-4)


def test_boosting_is_level_with_lightgbms_poisson_model(state):
    def inputs(table):
        return table[["age", "use", "points", "power", "colour"]].astype(
            {"use": "category", "colour": "category"}
        )

    settings = {
        "objective": "poisson",
        "num_leaves": 6,
        "min_data_in_leaf": 200,
        "verbose": -1,
        "num_threads": 1,
    }
    data = lightgbm.Dataset(inputs(HISTORY), HISTORY.claims / HISTORY.years, weight=HISTORY.years)
    rival = lightgbm.train(settings, data, 200)
    best = min(deviance(FRESH, rival.predict(inputs(FRESH), num_iteration=n)) for n in (50, 100, 200))
    worth = deviance(FRESH, np.full(len(FRESH), 0.14)) - best
    assert deviance(FRESH, frequencies(model_for(state, {}), FRESH)) < best + 0.02 * worth


def test_the_glm_is_scikit_learns_on_the_same_design():
    def design(table):
        levels = pd.get_dummies(table[["use", "colour"]], drop_first=True, dtype=float)
        return np.column_stack([table[["age", "points", "power"]], levels])

    history = SMALL.assign(power=SMALL.power.clip(-2, 2))
    model = bundle_of(state_of(history, MOTOR | {"classifier": {"name": "glm", "l2": 1e-5}})).model
    reference = PoissonRegressor(alpha=0, solver="newton-cholesky", tol=1e-10)
    reference.fit(design(history), history.claims / history.years, history.years)
    np.testing.assert_allclose(frequencies(model, history), reference.predict(design(history)), rtol=1e-4)


@pytest.mark.parametrize("keys", [PRICED, PRICED | WATERFALL, WATERFALL | {"budget": {"average": 2.5}}])
def test_claims_are_as_expected_for_every_basket_though_the_risky_cancel_early(state, fresh, keys):
    final = simulate(model_for(state, keys), fresh)
    table = FRESH.assign(expected=np.exp(final.outputs[:, 0]) * FRESH.years, due=FRESH.truth * FRESH.years)
    totals = table.groupby(list(final.held))[["expected", "due"]].sum()
    claims_in_history = totals.due * len(HISTORY) / len(FRESH)
    assert len(totals) > 1
    assert (np.abs(totals.due / totals.expected - 1) < 3 / np.sqrt(claims_in_history)).all()


@pytest.mark.parametrize("keys", [PRICED, PRICED | WATERFALL], ids=["cate", "waterfall"])
def test_it_buys_a_report_for_those_whose_report_varies(state, fresh, keys):
    record, _, noise = simulate(model_for(state, keys), fresh).held
    assert record[FRESH.use == "courier"].mean() > 0.9
    assert record[FRESH.use != "courier"].mean() < 0.25
    assert not noise.any()


@pytest.mark.parametrize("seed", range(2))
def test_shuffled_claims_buy_nothing(seed):
    outcomes = ["claims", "years", "incurred"]
    shuffled = SMALL.assign(**SMALL[outcomes].sample(frac=1, random_state=seed).reset_index(drop=True))
    state = state_of(shuffled, MOTOR)
    for keys in ({}, WATERFALL, {"selector": "fixed"}):
        assert model_for(state, keys | {"pricing": {"price_elasticity": 4}}).policy.spend == 0


def test_a_doubtful_gain_is_not_paid_for_unless_an_average_budget_asks_for_it():
    table, rng = policies(6000), np.random.default_rng(0)
    table["claims"] = rng.poisson(0.3 * table.years * np.exp(0.13 * table.power))
    state = state_of(table.assign(incurred=20_000 * table.claims), GLM)
    for keys in ({}, WATERFALL, {"selector": "fixed"}):
        keys = keys | {"pricing": {"price_elasticity": 4}}
        assert model_for(state, keys, GLM).policy.spend == 0
        assert model_for(state, keys | {"budget": {"average": 3}}, GLM).policy.spend > 0


def test_out_of_fold_predictions_do_not_follow_the_luck_of_their_own_claims():
    rng, table = np.random.default_rng(0), policies(8000)
    table["colour"] = rng.integers(100, size=len(table))
    table["truth"] = 0.5 * np.exp(np.random.default_rng(9).normal(0, 0.25, 100))[table.colour]
    table["claims"] = rng.poisson(table.truth * table.years)
    state = state_of(table, MOTOR | {"categorical": ["colour"]})
    own = table.iloc[state.sample_rows]
    errors = state.out_of_fold().predict((0, 1, 2))[:, 0] - np.log(own.truth)
    products = (own.claims - own.truth * own.years) * errors
    assert products.mean() < 2 * products.sem()


def test_a_column_that_only_tells_the_time_on_risk_is_not_bought():
    rng = np.random.default_rng(0)
    years = rng.choice([0.1, 1], 6000)
    table = policies(6000).assign(
        years=years, colour=years.astype(str) + "y", claims=rng.poisson(0.5 * years)
    )
    config = GLM | {"label": {"column": "claims", "kind": "count", "time_on_risk": "years"}}
    assert bundle_of(state_of(table, config)).model.policy.spend == 0


def test_a_columns_information_is_its_gain_in_poisson_likelihood(state):
    information = MutualInformation(effective_counts(state.counts[POOLED], 1)).relevance
    by_points = HISTORY.groupby("points")[["claims", "years"]].sum()
    overall = HISTORY.claims.sum() / HISTORY.years.sum()
    gain = (
        xlogy(by_points.claims, by_points.claims / by_points.years / overall).sum() / len(HISTORY) / np.log(2)
    )
    names = [column.name for column in state.encoder.columns]
    assert information[names.index("points")] == pytest.approx(gain, rel=0.08)


def test_days_give_the_frequencies_and_the_purchases_of_years():
    years, days = (
        bundle_of(state_of(SMALL.assign(years=SMALL.years * unit), GLM | PRICED | WATERFALL))
        for unit in (1, 365)
    )
    np.testing.assert_allclose(
        frequencies(days.model, SMALL) * 365, frequencies(years.model, SMALL), rtol=1e-3
    )
    assert days.model.policy.spend == pytest.approx(years.model.policy.spend, rel=0.1)
    assert "'years' is in the same unit" in reasons_to_hold_back(days, years, Gates())[0]


@pytest.mark.parametrize("classifier", ["glm", "boosting"])
@pytest.mark.parametrize("by", ["weight", "sampling"])
def test_thinning_the_records_without_claims_leaves_the_frequency_unbiased(classifier, by):
    thinned = HISTORY[(HISTORY.claims > 0) | (HISTORY.index % 5 == 0)].reset_index(drop=True)
    thinned["w"], config = np.where(thinned.claims > 0, 1, 5), MOTOR | {"classifier": classifier}
    if by == "weight":
        history = history_of(thinned, config | {"weight": "w"})
    else:
        history = history_of(thinned, config, class_weights=[5, 1])
    bundle = train(history, Gates())
    assert frequencies(bundle.model, HISTORY) @ HISTORY.years == pytest.approx(HISTORY.claims.sum(), rel=0.04)
    assert bundle.card.experience.overall.ratio == pytest.approx(1, abs=0.03)


def test_a_count_that_is_never_zero_is_learnt():
    fleets = policies(2000, base=40).query("claims > 0")
    bundle = bundle_of(state_of(fleets, MOTOR))
    assert np.corrcoef(frequencies(bundle.model, fleets), fleets.truth)[0, 1] > 0.95


def test_exploring_shows_what_a_report_is_worth_for_those_who_never_had_it():
    table = policies(12_000, seed=3, base=0.6)
    table["explored"] = np.random.default_rng(0).random(len(table)) < 0.2
    table["record_status"] = np.where(table.explored | (table.age < 25), "hit", None)
    table["points"] = table.points.where(table.record_status.notna())
    bundle = bundle_of(state_of(table, MOTOR | PRICED | WATERFALL | {"random_sample": "explored"}))
    new = policies(20_000, seed=4, base=0.6)
    final = simulate(bundle.model, bundle.model.encoder.encode(cells_of(new), history=True)[0])
    assert final.held[0, (new.use == "courier") & (new.age > 30)].mean() > 0.9
    assert np.exp(final.outputs[:, 0]) @ new.years == pytest.approx(new.truth @ new.years, rel=0.06)


def test_quotes_that_seldom_convert_get_less():
    table = SMALL.assign(chance=np.where(SMALL.index % 2, 0.5, 0.001))
    model = bundle_of(
        state_of(table, GLM | WATERFALL | {"pricing": {"price_elasticity": 4, "conversion": "chance"}})
    ).model
    bills = model.prices.bill(simulate(model, model.encoder.encode(cells_of(table))[0]).held)
    assert bills[1::2].mean() > 2e6 > 4 * bills[::2].mean()
    errors = model.encoder.encode(cells_of(table[:1].assign(chance=15)))[1]
    assert errors.reasons[0] == ("chance", "the conversion 15 is not a share from 0 to 1")


@pytest.mark.parametrize("classifier", ["glm", "boosting"])
def test_load_gives_frequencies_premiums_bands_and_reasons(classifier, tmp_path):
    keys = {
        "label": MOTOR["label"] | {"amount_cap": 2500},
        "classifier": classifier,
        "bands": {"labels": ["preferred", "standard", "loaded"], "cutoffs": [0.3, 0.9]},
        "reasons": 2,
        "monotone": {"power": "up", "age": "down"},
    }
    loaded = cate_spark.load(store(bundle_of(state_of(SMALL, MOTOR | keys)), tmp_path))
    quotes = SMALL.drop(columns=["claims", "years", "incurred"])
    found = loaded.predict(quotes)
    mean_claim = np.minimum(SMALL.incurred, 2500 * SMALL.claims).sum() / SMALL.claims.sum()
    np.testing.assert_allclose(found.pure_premium, found.expected_frequency * mean_claim)
    assert found[["probability", "prediction"]].isna().all(axis=None)
    bands = pd.cut(
        found.expected_frequency, [0, 0.3, 0.9, np.inf], labels=keys["bands"]["labels"], right=False
    )
    assert (found.decision == bands.astype(str)).all()
    assert found.reason_1[found.decision != "loaded"].isna().all()
    assert (found.reason_1[(found.decision == "loaded") & (SMALL.points == 6)] == "points").mean() > 0.8
    assert (
        loaded.predict(quotes.assign(power=quotes.power + 1)).expected_frequency >= found.expected_frequency
    ).all()


def test_without_bands_every_record_can_have_reasons(tmp_path):
    bundle = bundle_of(state_of(SMALL, GLM | {"reasons": 1}))
    found = cate_spark.load(store(bundle, tmp_path)).predict(SMALL)
    assert found.reason_1[SMALL.points == 6].notna().all()
    assert "decision" not in found
    assert "Every final record gets up to 1 reason" in Page(model_page(bundle.model, bundle.card)).text


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("claims", "-1", "the count is negative"),
        ("claims", "0.5", "the count is not a whole number"),
        ("claims", "two", "the count is not a number"),
        ("years", "0", "the time on risk is not a number above zero"),
        ("years", "-0.2", "the time on risk is not a number above zero"),
        ("years", None, "the time on risk is not a number above zero"),
    ],
)
def test_an_impossible_outcome_is_a_rejected_row_with_its_cause(column, value, cause):
    def spoilt(rows):
        return SMALL.assign(**{column: SMALL[column].astype(str).mask(SMALL.index < rows, value)})

    card = bundle_of(state_of(spoilt(3), GLM)).card
    assert (card.rows.rejected, sum(card.rows.by_class)) == (3, len(SMALL) - 3)
    assert any(f"{column}: {cause}" in note for note in card.notes)
    with pytest.raises(DataError, match=f"{column}: {cause.partition(' is ')[0]}"):
        state_of(spoilt(300), GLM)


@pytest.mark.parametrize(
    ("table", "message"),
    [(SMALL.assign(claims=0), "not all the same"), (SMALL.assign(incurred=0), "a claim has no cost")],
)
def test_a_history_with_nothing_to_learn_is_refused(table, message):
    with pytest.raises(DataError, match=message):
        state_of(table, GLM)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"decision": {"false_negative": 3, "false_positive": 1}}, "give `pricing`"),
        ({"selector": "ensemble"}, "selector: ensemble needs a label of classes"),
        ({"selector": "borderline"}, "selector: borderline needs a label of classes"),
        ({"classifier": "svm"}, "choose boosting or glm"),
        ({"fill": "zero"}, "leave `fill` out"),
        ({"incumbent": {"score_column": "score"}}, "incumbent: keeps your own"),
        ({"label": MOTOR["label"] | {"positive": 1}}, "label.positive: is for classes"),
        ({"label": {"column": "claims", "kind": "count"}} | PRICED, "needs `label.amount`"),
        ({"label": {"column": "claims", "time_on_risk": "years"}}, "Add `kind: count`"),
        ({"pricing": {"conversion": 0.1}}, "price_elasticity: is needed for a count"),
        ({"label": "claims"} | PRICED, "pricing: is for a count"),
        ({"observed": ["age", "years"]}, "both the time on risk and observed"),
        ({"exposure": "years"}, "name it in `label.time_on_risk`"),
        ({"pricing": {"price_elasticity": 4, "conversion": "15%"}}, "such as 0.15"),
        ({"pricing": {"price_elasticity": 4, "conversion": 15}}, "such as 0.15"),
        ({"pricing": {"price_elasticity": 4, "conversion": "points"}}, "and the conversion"),
        ({"id": "pure_premium"}, "name of an output column"),
    ],
)
def test_what_makes_no_sense_for_counts_is_refused_with_the_reason(keys, message):
    with pytest.raises(ConfigError, match=message):
        Config(MOTOR | keys).spec()


def test_a_wildcard_price_never_sells_the_time_or_the_amount():
    spec = spec_of({key: MOTOR[key] for key in ("id", "label", "observed")} | {"costs": {"*": 1}}, SMALL)
    assert set(spec.priced_columns) == {"sex", "points", "power", "colour", "truth"}


def test_a_night_refuses_other_pricing():
    assert differences(spec_of(MOTOR | PRICED), spec_of(MOTOR)).decisions == ["pricing"]


def test_a_version_from_shuffled_claims_is_held_back():
    outcomes = SMALL[["claims", "years", "incurred"]].sample(frac=1, random_state=0).reset_index(drop=True)
    live, new = (bundle_of(state_of(table, GLM)) for table in (SMALL, SMALL.assign(**outcomes)))
    assert "no better than chance" in reasons_to_hold_back(new, live, Gates())[0]


def test_a_version_is_not_held_back_because_few_of_its_records_hold_everything():
    live = bundle_of(state_of(SMALL, GLM))
    vague = replace(live.card.quality["everything"], gini=0.15, gini_error=0.12)
    new = replace(live, card=replace(live.card, quality=live.card.quality | {"everything": vague}))
    assert not reasons_to_hold_back(new, live, Gates())


def test_a_policy_that_buys_nothing_saves_exactly_nothing(state):
    card = bundle_of(state, spec_of(MOTOR | {"pricing": {"price_elasticity": 2, "conversion": 1e-5}})).card
    assert card.quality["policy"] == card.quality["nothing"]
    assert len(card.experience.double_lifts["nothing"]) == 1


def test_the_gini_and_the_lift_agree_with_their_definitions():
    ones = np.ones(len(SMALL))
    time, claims, truth = (SMALL[name].to_numpy(float) for name in ("years", "claims", "truth"))
    records = ClaimRecords(np.arange(len(SMALL)), ones, time, claims, truth, ones)
    # The chance that a claim outranks a moment on risk.
    area = roc_auc_score(np.r_[ones, 0 * ones], np.r_[truth, truth], sample_weight=np.r_[claims, time])
    assert records.gini()[0] == pytest.approx(2 * area - 1)
    x, y = np.array(records.lorenz()).T
    assert 1 - ((y[1:] + y[:-1]) * np.diff(x)).sum() == pytest.approx(2 * area - 1, abs=0.005)
    assert [row.time for row in records.lift()] == pytest.approx([time.sum() / 10] * 10, rel=0.02)
    assert records.deviances.sum() / time.sum() == pytest.approx(deviance(SMALL, truth))


def test_the_interval_of_actual_over_expected_covers_the_truth():
    rng, ones, misses = np.random.default_rng(0), np.ones(300), 0
    for _ in range(500):
        claims = rng.poisson(0.1 * rng.gamma(1, size=300)).astype(float)
        misses += ClaimRecords(np.arange(300), ones, ones, claims, 0.1 * ones, ones).row().is_off
    assert 0.01 < misses / 500 < 0.07


def test_the_card_and_inspect_show_what_actuaries_read(state, tmp_path, capsys):
    bundle = bundle_of(state, spec_of(MOTOR | PRICED | WATERFALL | {"audit_only": ["sex"]}))
    text = Page(model_page(bundle.model, bundle.card)).text
    for phrase in (
        "Lift",
        "Double lift",
        "The Lorenz curve",
        "By what was bought",
        "By sex",
        "no forecast",
        "use is",
    ):
        assert phrase in text
    assert not any(word in text for word in ("AUC", "probabilit", "approv"))
    assert main(["inspect", "--json", "--model", str(store(bundle, tmp_path))]) == 0
    described = json.loads(capsys.readouterr().out)
    assert described["claims"]["frequency"] == pytest.approx(HISTORY.claims.sum() / HISTORY.years.sum())
    assert described["plans"][0]["steps"][0]["by"] == "segment"


@pytest.mark.parametrize("keys", [{}, PRICED | {"bands": {"labels": ["low", "high"], "cutoffs": [0.6]}}])
def test_evaluate_measures_real_claims(keys):
    history = history_of(SMALL, GLM | keys | {"audit_only": ["sex"]})
    experiment = Experiment(
        ("observed", "random", "cate", "everything"), ("max_products",), 2, records_per_year=1000
    )
    evaluation = evaluate(history, Gates(), experiment)
    nothing, *_, everything = (each.mean for each in evaluation.findings.summaries)
    assert everything.deviance < nothing.deviance
    if keys:
        in_money = 0.1 * 4 / 2 * (SMALL.incurred.sum() / SMALL.claims.sum()) / SMALL.years.mean()
        assert nothing.pricing_loss == pytest.approx(
            in_money * (nothing.deviance - everything.deviance), rel=0.05
        )
    text = Page(evaluation_page(evaluation)).text
    assert "The Lorenz curve" in text
    assert ("Decisions by audited group" in text) == bool(keys)
    with pytest.raises(ConfigError, match="adapt_lin needs a label of classes"):
        evaluate(history, Gates(), replace(experiment, methods=("adapt_lin",)))


def test_the_rival_fixed_basket_buys_only_what_pays_under_an_average_budget_too(state):
    keys = {"pricing": {"price_elasticity": 2, "conversion": 1e-5}, "budget": {"average": 12}}
    assert plan(state, best_fixed_basket(spec_of(MOTOR | keys))).model.policy.spend == 0


def test_the_fewest_products_are_those_that_matter(state):
    model = model_for(state, {"budget": {"max_products": "auto"}})
    assert 0 in model.policy.flat.products
    assert 2 not in model.policy.flat.products
