"""What the certificate promises, measured on populations whose true scores are known."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.stats import binom, binomtest

import cate_spark
from cate_spark.config.money import UNIT
from cate_spark.config.sections import Bound
from cate_spark.config_file.config import Config
from cate_spark.errors import ConfigError, DataError
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.decide import simulate, starting_state
from cate_spark.model.model import FINAL
from cate_spark.policy.record_state import HELD, INELIGIBLE
from cate_spark.registry.store import ModelStore
from cate_spark.report.pages import model_page
from cate_spark.targets.scorecard.certify import fewest_records, upper_bound
from cate_spark.targets.scorecard.scoring import ESTIMATED
from cate_spark.training import promotion
from tests.scorecards import (
    COLUMNS,
    CUTS,
    PRICES,
    THREE_BANDS,
    TWO_BANDS,
    WEIGHTS,
    applicants,
    bands_of,
    config_of,
    encoded,
    play,
    scores_of,
    trained,
    write_points,
)
from tests.spark.nights import store

HISTORY, NEW = applicants(3000), applicants(6000, seed=1)
FULL_BILL = sum(PRICES.values())
CONSENT = {"rules": {"bureau": {"eligible": "consent"}}}


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    return write_points(tmp_path_factory.mktemp("scorecard"))


@pytest.fixture(scope="module")
def bundle(points):
    return trained(HISTORY, config_of(points))


def with_refusals(frame, share, seed=0):
    """Those who refuse consent have far more debt than their free columns suggest."""
    refuses = np.random.default_rng(seed).random(len(frame)) < share
    frame = frame.assign(consent=~refuses, debt=frame.debt + 3 * refuses)
    return frame.assign(score=scores_of(frame))


def without_their_bureau(frame):
    return frame.assign(debt=frame.debt.where(frame.consent), score=frame.score.where(frame.consent))


def with_few_declines(frame, share, seed=0):
    kept = np.where(bands_of(frame) == 0, share, 1)
    return frame.assign(weight=1 / kept)[np.random.default_rng(seed).random(len(frame)) < kept].reset_index()


def played(model, population):
    batch = encoded(model, population)
    start = starting_state(model.spec, batch)
    if "consent" in population:
        start.forbid(0, ~population.consent.to_numpy(), INELIGIBLE)
    return simulate(model, batch, start)


CASES = {
    "two_bands": ({}, 0.05),
    "three_bands": ({"bands": THREE_BANDS}, 0.05),
    "weights": ({"weight": "weight"}, 0.05),
    "each_decision": ({"bands": THREE_BANDS}, {"decline": 0.02, "refer": 0.05, "approve": 0}),
    "consent": (CONSENT, 0.05),
}


@pytest.mark.parametrize("case", CASES)
@pytest.mark.parametrize("histories", [4, pytest.param(200, marks=pytest.mark.platform)])
def test_the_bound_holds_in_95_of_100_histories(points, case, histories):
    """Each policy's true disagreement is measured on a large population."""
    keys, limit = CASES[case]
    bands, population = keys.get("bands", TWO_BANDS), applicants(30_000, seed=10**6)
    population = with_refusals(population, 0.1) if case == "consent" else population
    broken, spends = 0, []
    for seed in range(histories):
        history = applicants({"weights": 3000, "each_decision": 800}.get(case, 400), seed)
        history = with_few_declines(history, 0.2, seed) if case == "weights" else history
        history = without_their_bureau(with_refusals(history, 0.1, seed)) if case == "consent" else history
        model = trained(history, config_of(points, limit, rounds=2, seed=seed, **keys)).model
        final = played(model, population)
        wrong = (final.status == FINAL) & (final.decision != bands_of(population, bands))
        if isinstance(limit, dict):
            shares = [(wrong & (final.decision == band)).mean() for band in range(3)]
            broken += any(share > limit[label] for share, label in zip(shares, bands["labels"], strict=True))
        else:
            broken += wrong.mean() > limit
        spends.append(model.prices.bill(final.held).mean() / UNIT / FULL_BILL)
    print(f"{case}: broken in {broken} of {histories}; mean spend {np.mean(spends):.3f}")
    assert broken <= binom.ppf(0.99, histories, 0.05)
    assert np.mean(spends) < 0.9


def test_with_equal_weights_the_upper_bound_is_the_exact_binomial_tests():
    for wrong, records in [(0, 299), (3, 800), (40, 5000)]:
        reference = binomtest(wrong, records, alternative="less").proportion_ci(0.95).high
        assert upper_bound(np.arange(records) < wrong, np.full(records, 7.0), 0.95) == pytest.approx(
            reference
        )
    assert upper_bound(np.zeros(299, bool), np.ones(299), 0.95) < 0.01
    assert upper_bound(np.zeros(298, bool), np.ones(298), 0.95) > 0.01
    assert fewest_records(0.01, 0.95) == 299


@pytest.mark.parametrize("rates", [(0.0, 0.03), (0.02, 0.0), (0.01, 0.01), (0.002, 0.1)])
@pytest.mark.parametrize("heavy", [0.02, 0.2])
def test_the_weighted_bound_covers_the_true_share_wherever_the_errors_lie(rates, heavy):
    rng = np.random.default_rng(0)
    truth = np.average(rates, weights=[1 - heavy, 10 * heavy])
    is_heavy = rng.random((600, 1000)) < heavy
    is_wrong = rng.random(is_heavy.shape) < np.where(is_heavy, *rates[::-1])
    bounds = [upper_bound(w, np.where(h, 10.0, 1.0), 0.95) for w, h in zip(is_wrong, is_heavy, strict=True)]
    assert np.sum(np.array(bounds) < truth) <= binom.ppf(0.99, len(bounds), 0.05)


def test_declines_that_were_sampled_one_in_ten_count_by_their_weight(points):
    bundle = trained(with_few_declines(applicants(20_000), 0.1), config_of(points, 0.01, weight="weight"))
    final = played(bundle.model, population := applicants(30_000, seed=1))
    assert 0 < (final.decision != bands_of(population)).mean() <= 0.01
    spend = bundle.model.prices.bill(final.held).mean()
    assert bundle.card.certificate.agreement.spend == pytest.approx(spend, rel=0.06)


@pytest.mark.parametrize("rounds", [1, 2, 3])
@pytest.mark.parametrize("with_table", [True, False])
def test_a_band_with_no_bound_is_never_an_estimate_and_everyone_is_decided_in_time(
    points, rounds, with_table, tmp_path
):
    bundle = trained(HISTORY, config_of(points if with_table else None, {"Decline": 0.02}, rounds=rounds))
    predictions, orders = play(cate_spark.load(store(bundle, tmp_path)), NEW, supply_score=not with_table)
    wrong = predictions.decision != np.take(TWO_BANDS["labels"], bands_of(NEW))
    assert (predictions.status == "final").all()
    assert orders.night.max() < rounds
    assert set(predictions.query("decided_by == 'estimate'").decision) == {"decline"}
    assert 0 < wrong.mean() <= 0.02
    assert bundle.model.policy.spend / UNIT == pytest.approx(float(orders.cost.sum()) / len(NEW), rel=0.05)
    assert "at most 2% wrongly get decline" in model_page(bundle.model, bundle.card)


def test_bounds_that_the_budget_rules_out_are_refused_with_a_way_on(points, bundle):
    keys = {"budget": {"per_record": 5}}
    with pytest.raises(DataError, match="No estimate may give 'approve'"):
        trained(HISTORY, config_of(points, {"decline": 0.02}, **keys), bundle)
    with pytest.raises(DataError, match=r"max_disagreement to \{decline: ") as refusal:
        trained(HISTORY, config_of(points, {"decline": 0.004, "approve": 0.004}, **keys), bundle)
    config = Config(
        config_of(points, **keys),
        (f"incumbent.max_disagreement={str(refusal.value).split(' to ')[-1][:-1]}",),
    )
    assert trained(
        HISTORY, config_of(points, config.spec().incumbent.max_disagreement, **keys), bundle
    ).card.certificate


@pytest.mark.parametrize(
    ("limit", "message"),
    [({"aprove": 0.01}, "Did you mean 'approve'"), ({"approve": 2}, "0.5"), ("lots", "max_disagreement")],
)
def test_a_bound_that_makes_no_sense_is_refused(limit, message):
    with pytest.raises(ConfigError, match=message):
        Config(config_of(limit=limit)).spec()


def test_one_decisions_bound_can_be_set_by_itself():
    config = Config(config_of(limit={"approve": 0.01}), ("incumbent.max_disagreement.decline=0.02",))
    assert config.spec().bounds == (Bound((0,), 0.02), Bound((1,), 0.01))


def with_a_telling_free_column(frame):
    """`postcode` has no points, and all but gives the bureau's data away."""
    return frame.assign(postcode=frame.debt + np.random.default_rng(0).normal(0, 0.1, len(frame)))


@pytest.mark.parametrize("limit", [0.02, {"approve": 0.01, "decline": 0.02}])
def test_every_reason_is_a_true_shortfall_and_no_decline_rests_on_a_column_without_points(
    points, limit, tmp_path
):
    free = ["age", "home", "postcode"]
    history, new = with_a_telling_free_column(HISTORY), with_a_telling_free_column(NEW)
    model = cate_spark.load(
        store(trained(history, config_of(points, limit, observed=free, reasons=2)), tmp_path)
    )
    predictions, orders = play(model, new, free=["id", *free])
    declined = predictions.query("decision == 'decline'")
    assert (predictions.status == "final").all()
    assert orders.night.max() < 3
    assert (declined.decided_by == "estimate").any() == isinstance(limit, dict)
    assert declined.reason_1.notna().all()
    for name, weight in WEIGHTS.items():
        in_best_bin = np.digitize(new[name], CUTS) == (len(CUTS) if weight > 0 else 0)
        assert not (predictions.reason_1 == name)[in_best_bin].any()
    elsewhere, _ = play(model, new.assign(postcode=-new.postcode), free=["id", *free])
    by_estimate = declined.query("decided_by == 'estimate'").index
    assert (elsewhere.decision[by_estimate] == "decline").all()


@pytest.mark.parametrize("with_table", [True, False])
@pytest.mark.parametrize("with_status", [True, False])
def test_a_history_that_lacks_the_bureau_of_those_who_refused_trains(
    points, with_table, with_status, tmp_path
):
    history, new = without_their_bureau(with_refusals(HISTORY, 0.04)), with_refusals(NEW, 0.04)
    if with_status:
        history["bureau_status"] = np.where(history.consent, "hit", None)
    bundle = trained(history, config_of(points if with_table else None, **CONSENT))
    model = cate_spark.load(store(bundle, tmp_path))
    predictions, orders = play(model, new, supply_score=not with_table, free=["id", "age", "home", "consent"])
    assert set(orders.query("product == 'bureau'").id).isdisjoint(new.id[~new.consent])
    assert (predictions.status[new.consent] == "final").all()
    assert "estimate" not in set(predictions.decided_by[~new.consent])
    assert 0 < bundle.card.certificate.agreement.incomplete <= (~history.consent).sum()


def test_those_who_refuse_are_estimated_where_history_could_test_that(points):
    model = trained(HISTORY.assign(consent=HISTORY.age < 1.5), config_of(points, 0.05, **CONSENT)).model
    final = played(model, new := NEW.assign(consent=NEW.age < 1.5))
    assert (final.decided_by == ESTIMATED)[~new.consent].any()


def test_the_count_of_uses_goes_on_for_the_same_rows_in_any_order_and_under_any_seed(
    points, bundle, tmp_path
):
    models, uses = ModelStore(tmp_path), []
    again = trained(HISTORY[::-1].reset_index(drop=True), config_of(points, 0, seed=1))
    for new in (bundle, again, trained(applicants(300, seed=5), config_of(points, 0))):
        models.save(counted := promotion.with_uses_counted(new, models))
        uses.append(counted.card.certificate.uses)
    assert uses == [1, 2, 1]


@pytest.mark.parametrize("keys", [{"reasons": 2}, {"audit_only": "sex"}, {"label": "bad"}])
def test_the_best_band_must_be_known_wherever_direction_matters(points, keys):
    bands = {"labels": ["pass", "fail"], "cutoffs": [520]}
    with pytest.raises(ConfigError, match=r"bands\.best"):
        Config(config_of(points, bands=bands, **keys)).training_spec()
    assert (
        Config(config_of(points, bands=bands | {"best": "Pass"}, **keys)).training_spec().worst_decision == 1
    )
    assert Config(config_of(points, bands=bands)).training_spec()
    assert Config(config_of(points, **keys)).training_spec().worst_decision == 0


@pytest.mark.parametrize(
    ("bands", "message"),
    [
        (TWO_BANDS | {"best": "decline"}, "names of the bands"),
        (THREE_BANDS | {"best": "refer"}, "first label or"),
    ],
)
def test_a_best_band_that_cannot_be_is_refused(bands, message):
    with pytest.raises(ConfigError, match=message):
        Config(config_of(bands=bands)).spec()


def test_a_risk_score_gives_its_reasons_to_those_who_fail(points, tmp_path):
    bands = {"labels": ["pass", "fail"], "cutoffs": [520], "best": "pass"}
    bad = np.random.default_rng(0).random(len(HISTORY)) < 1 / (1 + np.exp((520 - HISTORY.score) / 20))
    bundle = trained(HISTORY.assign(bad=bad), config_of(points, bands=bands, reasons=2, label="bad"))
    predictions = cate_spark.load(store(bundle, tmp_path)).predict(NEW)
    assert (predictions.reason_1.notna() == (NEW.score >= 520)).all()
    assert bundle.card.quality["everything"].auc > 0.7


def nights_until_failure(rng, bounds, rates, explored, nights, check=None):
    """The check, and the number of explored records after which it failed, or None."""
    check = start = check or CertificateCheck()
    for _ in range(nights):
        records = int(rng.poisson(explored))
        wrong = rng.multinomial(records, [*rates, 1 - sum(rates)])[:-1]
        if (check := check.after_night(bounds, records, dict(enumerate(wrong.tolist())))).failed:
            return check, check.records - start.records
    return check, None


@pytest.mark.parametrize(
    ("bounds", "rates"),
    [([Bound((0, 1), 0.01)], [0.005, 0.005]), ([Bound((0,), 0.01), Bound((1,), 0.002)], [0.01, 0.002])],
)
def test_a_model_right_at_its_bound_raises_a_false_alarm_in_under_5_of_100_years(bounds, rates):
    rng = np.random.default_rng(0)
    alarms = sum(nights_until_failure(rng, bounds, rates, 50, 365)[0].failed for _ in range(200))
    print(f"false alarms in {alarms} of 200 years")
    assert alarms <= 10


@pytest.mark.parametrize("sound_nights", [0, 365])
def test_five_times_the_bound_stops_the_estimates_within_1000_explored_records(sound_nights):
    rng, bounds = np.random.default_rng(0), [Bound((0, 1), 0.01)]
    before, _ = nights_until_failure(rng, bounds, [0.003, 0.003], 50, sound_nights)
    waits = [nights_until_failure(rng, bounds, [0.025, 0.025], 50, 100, before)[1] for _ in range(200)]
    print(f"stopped after a median of {np.median(waits)} records, and at most {max(waits)}")
    assert max(waits) <= 1000


def test_a_version_whose_certificate_has_failed_decides_only_beyond_doubt(bundle, tmp_path):
    models = ModelStore(store(bundle, tmp_path))
    models.mark_certificate_failed(bundle.card.version, "It failed.")
    predictions, _ = play(cate_spark.load(tmp_path), NEW)
    assert (predictions.decision == np.take(TWO_BANDS["labels"], bands_of(NEW))).all()
    assert set(predictions.decided_by) <= {"incumbent", "bounds"}
    assert models.versions() == [bundle.card.version]
    assert "no longer holds" in model_page(models.open().model(), bundle.card)
    [objection] = promotion.objections(bundle, models, None, Config({}).operations.gates)
    assert "has since failed" in objection


def test_a_record_that_has_used_its_rounds_is_still_decided_after_the_certificate_fails(bundle):
    batch = encoded(bundle.model, NEW)
    held = simulate(bundle.model, batch).held
    start = starting_state(bundle.model.spec, batch)
    start = replace(start.after_ordering(held, HELD), rounds_left=np.zeros(len(NEW), int))
    final = simulate(replace(bundle.model, certificate_failed=True), batch, start)
    assert (final.status == FINAL).all()
    assert (final.decision == bands_of(NEW)).all()


def test_a_record_that_still_waits_for_data_has_no_decision(bundle, tmp_path):
    predictions = cate_spark.load(store(bundle, tmp_path)).predict(NEW.drop(columns=list(COLUMNS.values())))
    assert set(predictions.status) == {"final", "provisional"}
    assert (predictions.decision.isna() == (predictions.status == "provisional")).all()


def test_the_history_is_not_charged_for_a_product_that_its_rule_forbade(points):
    history = without_their_bureau(with_refusals(HISTORY, 0.1))
    past = trained(history, config_of(points, **CONSENT)).card.past_purchases
    assert past.spend / UNIT == pytest.approx(FULL_BILL - PRICES["bureau"] * (~history.consent).mean())
