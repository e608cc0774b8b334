"""Training around an incumbent, and the decisions that follow, against a score computed by hand."""

import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import yaml
from scipy.stats import binomtest

import cate_spark
from cate_spark.config.money import UNIT
from cate_spark.config_file.config import Config
from cate_spark.data.encoder import Encoder
from cate_spark.errors import ConfigError, DataError
from cate_spark.model.decide import simulate
from cate_spark.model.model import FINAL, INCOMPLETE
from cate_spark.policy.record_state import INELIGIBLE, RecordState
from cate_spark.report.pages import model_page
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.targets.scorecard.scoring import BOUNDS, ESTIMATED, INCUMBENT
from tests.conftest import ROOT
from tests.scorecards import (
    PRICES,
    THREE_BANDS,
    TWO_BANDS,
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
from tests.support import cells_of

HISTORY, NEW = applicants(3000), applicants(6000, seed=1)
FULL_BILL = sum(PRICES.values()) * UNIT


@pytest.fixture(scope="module")
def points(tmp_path_factory):
    return write_points(tmp_path_factory.mktemp("scorecard"))


@pytest.fixture(scope="module")
def bundle(points):
    return trained(HISTORY, config_of(points))


def local(bundle, folder):
    return cate_spark.load(store(bundle, folder / "model"))


@pytest.mark.parametrize("library", ["scorecardpy", "optbinning", "optbinning_named"])
@pytest.mark.parametrize("suffix", ["csv", "xlsx"])
def test_scores_equal_those_of_the_library_that_built_the_scorecard(library, suffix):
    stem = ROOT / "tests/data/scorecards" / library
    records = pd.read_parquet(f"{stem}-records.parquet")
    codes = stem.with_name(f"{library}-special_values.json")
    free, *priced = records.columns.drop("score")
    config = {
        "observed": [free],
        "costs": dict.fromkeys(priced, 1),
        "categorical": list(records.columns.drop("score")),  # which the table's bins outrank
        "special_values": json.loads(codes.read_text()) if codes.exists() else {},
        "incumbent": {"scorecard": f"{stem}-points.{suffix}"},
        "bands": TWO_BANDS,
    }
    encoder = Encoder.fit(Config(config).training_spec(), cells_of(records))
    batch, errors = encoder.encode(cells_of(records), history=True)
    assert not errors.reasons
    np.testing.assert_allclose(full_scores(encoder, batch), records.score, rtol=0, atol=1e-8)


@pytest.mark.parametrize("bands", [TWO_BANDS, THREE_BANDS])
def test_a_table_keeps_the_decisions_for_less(points, bundle, bands, tmp_path):
    bundle = trained(HISTORY, config_of(points, bands=bands), bundle)
    predictions, orders = play(local(bundle, tmp_path), NEW)
    right = predictions.decision == np.take(bands["labels"], bands_of(NEW, bands))
    assert (predictions.status == "final").all()
    assert 0 < (~right).mean() < 0.02
    assert float(orders.cost.sum()) / len(NEW) < 0.8 * sum(PRICES.values())
    assert orders.night.max() <= 2
    assert right[predictions.decided_by != "estimate"].all()
    exact = predictions.decided_by == "incumbent"
    assert (exact == (predictions.products_used == "bureau,bank,landlord")).all()
    assert (predictions.incumbent_score[exact] == NEW.score[exact]).all()
    assert predictions[["probability", "prediction"]].isna().all(axis=None)


@pytest.mark.parametrize("rounds", [1, 2, 3])
def test_the_exact_mode_never_disagrees(points, bundle, rounds):
    model = trained(HISTORY, config_of(points, limit=0, rounds=rounds, bands=THREE_BANDS), bundle).model
    shifted = NEW.assign(cash=-NEW.cash * 3, age=NEW.age + 1)
    for frame in NEW, shifted.assign(score=scores_of(shifted)):
        final = simulate(model, encoded(model, frame))
        assert (final.decision == bands_of(frame, THREE_BANDS)).all()
        assert (final.status == FINAL).all()
        assert set(final.decided_by) <= {INCUMBENT, BOUNDS}
    assert rounds == 1 or model.prices.bill(final.held).mean() < 0.95 * FULL_BILL


def test_a_column_of_scores_waits_for_the_engine_and_never_overrules_it(tmp_path):
    model = local(trained(HISTORY, config_of()), tmp_path)
    waiting, orders = play(model, NEW)
    full = waiting.decided_by == "incumbent"
    assert float(orders.cost.sum()) / len(NEW) < 0.8 * sum(PRICES.values())
    assert 0 < full.mean() < 1
    assert (waiting.decision.isna() == full).all()
    assert set(waiting.decided_by) == {"incumbent", "estimate"}

    overridden = NEW.assign(
        score=1040 - NEW.score
    )  # on the other side of the cut-off, whatever the data says
    scored, _ = play(model, overridden, supply_score=True)
    assert (scored.incumbent_score[full] == overridden.score[full]).all()
    assert (scored.decision[full] == np.take(TWO_BANDS["labels"], bands_of(overridden))[full]).all()
    assert (scored.decision[~full] == waiting.decision[~full]).all()


@pytest.mark.parametrize("size", [8, 150])
@pytest.mark.parametrize("with_table", [True, False])
def test_with_too_few_rows_it_buys_more_and_says_why(points, size, with_table):
    bundle = trained(HISTORY[:size], config_of(points if with_table else None, limit=0.01))
    final = simulate(bundle.model, encoded(bundle.model, NEW))
    assert (final.decision == bands_of(NEW)).all()
    assert with_table or final.held.all()
    assert "the test needs 299 or more" in bundle.card.notes[0]


@pytest.mark.parametrize("budget", [{"average": 2}, {"per_record": 5}, {"max_products": 1}])
def test_budgets_that_rule_the_bound_out_give_the_least_that_they_allow(points, bundle, budget):
    with pytest.raises(DataError, match="The least that can be certified") as refusal:
        trained(HISTORY, config_of(points, limit=0.005, budget=budget), bundle)
    least = float(str(refusal.value).rsplit(" ", 1)[1].rstrip("."))
    model = trained(HISTORY, config_of(points, limit=least, budget=budget), bundle).model
    final = simulate(model, encoded(model, NEW))
    bills = model.prices.bill(final.held) / UNIT
    assert bills.mean() <= budget.get("average", np.inf)
    assert bills.max() <= budget.get("per_record", np.inf)
    assert final.held.sum(axis=0).max() <= budget.get("max_products", np.inf)


def test_a_required_product_is_held_by_all_with_that_decision(points, bundle, tmp_path):
    config = config_of(points, rounds=1)
    config["products"]["landlord"]["required_for"] = ["approve"]
    bundle = trained(HISTORY, config, bundle)
    predictions, orders = play(local(bundle, tmp_path), NEW)
    assert predictions.query("decision == 'approve'").products_used.str.contains("landlord").all()
    assert not predictions.query("decision == 'decline'").products_used.str.contains("landlord").all()
    assert set(orders.query("basis == 'required'")["product"]) == {"landlord"}
    assert (predictions.decision != np.take(TWO_BANDS["labels"], bands_of(NEW))).mean() < 0.02
    assert bundle.model.policy.spend / UNIT == pytest.approx(float(orders.cost.sum()) / len(NEW), rel=0.05)


@pytest.mark.parametrize("seed", range(6))
def test_whatever_blocks_a_record_it_is_final_only_as_certified_or_beyond_doubt(bundle, seed):
    model, rng = bundle.model, np.random.default_rng(seed)
    batch = encoded(model, NEW)
    undisturbed = simulate(model, batch)
    start = RecordState.fresh(rng.random(batch.held.shape) < 0.15, model.prices, model.spec.rounds)
    for product in range(3):
        start.forbid(product, rng.random(len(NEW)) < 0.2, INELIGIBLE)
    start = replace(
        start, rounds_left=rng.integers(0, 4, len(NEW)), money_left=rng.integers(2, 9, len(NEW)) * UNIT
    )
    final = simulate(model, batch, start)
    is_final, estimated = final.status == FINAL, final.decided_by == ESTIMATED
    assert {FINAL, INCOMPLETE} == set(final.status)
    assert (final.decision == bands_of(NEW))[is_final & ~estimated].all()
    assert (undisturbed.decided_by[estimated] == ESTIMATED).all()
    assert (final.held >= undisturbed.held)[:, estimated].all()
    assert (final.decision == undisturbed.decision)[estimated].all()
    assert (model.prices.bill(final.held & ~start.held) <= start.money_left).all()


def test_no_hits_score_the_missing_bins_or_leave_the_record_incomplete(bundle, tmp_path):
    model, whole = local(bundle, tmp_path), NEW[:200]
    no_bureau = whole.assign(debt=np.nan, bureau_status="no_hit")
    assert (model.predict(no_bureau).incumbent_score == scores_of(no_bureau)).all()
    # History had no no-hits, so no estimate may rest on one.
    alone = model.predict(no_bureau.drop(columns=["cash", "rent"]))
    unbought = model.predict(whole.drop(columns=["debt", "cash", "rent"]))
    assert (unbought.decided_by[alone.decided_by == "estimate"] == "estimate").all()
    assert alone.decided_by[unbought.decided_by.isna()].isin(["bounds"]).any()

    no_bank = whole.assign(cash=np.nan, bank_status="no_hit").drop(columns="rent")
    predictions = model.predict(no_bank)
    assert (predictions.status == "incomplete").all()
    assert predictions[["decision", "decided_by", "incumbent_score"]].isna().all(axis=None)
    assert model.plan(no_bank).empty


def test_a_value_that_no_bin_covers_rejects_its_row(bundle, tmp_path):
    frame = NEW[:4].assign(home=["OWN ", "castle", None, "None"])
    rejects = local(bundle, tmp_path).rejects(frame)
    assert rejects.id.tolist() == frame.id[1:3].tolist()
    assert rejects.cause.tolist() == [
        "no bin of the points table covers 'castle'",
        "it is empty, and the points table has no missing bin for it",
    ]


def test_the_table_must_reproduce_the_column(points, bundle):
    config = config_of(points)
    config["incumbent"]["score_column"] = "score"
    assert trained(HISTORY[:150], config).card.certificate
    with pytest.raises(DataError, match="does not reproduce 'score' for 150 of 150 rows"):
        trained(HISTORY[:150].assign(score=HISTORY.score[:150] + 5), config)


def test_history_that_lacks_the_full_score_is_refused(points):
    chosen = HISTORY.age > 0
    with pytest.raises(DataError, match="'bureau' was not bought"):
        trained(HISTORY.assign(bureau_status=np.where(chosen, "hit", None)), config_of(points))
    with pytest.raises(DataError, match="'score' is empty"):
        trained(HISTORY.assign(score=HISTORY.score.where(chosen)), config_of())


def test_a_variable_needs_a_source(points):
    with pytest.raises(ConfigError, match="where to get 'home'"):
        trained(HISTORY, config_of(points, observed=["age"]))


def test_the_card_opens_with_the_answer(points, bundle):
    bad = np.random.default_rng(0).random(len(HISTORY)) < 0.2
    history = HISTORY.assign(bad=np.where(HISTORY.score >= 520, bad, None), sex="<b>")
    again = trained(history, config_of(points, label="bad", audit_only=["sex"]), bundle)
    found = again.card.certificate.agreement
    assert found.records == 0.4 * len(HISTORY)
    assert binomtest(found.disagreements, found.records, 0.02, alternative="less").pvalue <= 0.05
    assert found.with_outcome == ((0, 0), found.decisions[1])
    (group,) = found.groups["sex"]
    assert (group.higher, group.lower) == (found.decisions[0][1], found.decisions[1][0])
    page = model_page(again.model, again.card)
    for words in (
        "<h1>Cuts the data bill by",
        "at most 2% get",
        "no other version",
        "changed sides",
        "&lt;b&gt;",
    ):
        assert words in page


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bands": None}, "needs `bands`"),
        ({"selector": "cate"}, "selector cannot be combined"),
        ({"incumbent": {"score_column": "score", "max_disagreement": 0}}, "needs incumbent.scorecard"),
        ({"incumbent": {"confidence": 0.9}}, "needs `scorecard`"),
        ({"incumbent": {"score_column": "age"}}, "age"),
        ({"bands": {"labels": ["a", "b", "c"], "cutoffs": [2, 1]}}, "must rise"),
        ({"bands": {"labels": ["a", "b"], "cutoffs": [1, 2]}}, "2 labels need 1"),
        (
            {"products": {"p": {"price": 1, "columns": "debt", "required_for": "aprove"}}},
            "Did you mean 'approve'",
        ),
        ({"incumbent": None, "label": "y"}, "needs `decision`"),
    ],
)
def test_a_config_that_cannot_work_is_refused(keys, message):
    with pytest.raises(ConfigError, match=message):
        Config(config_of(**keys)).spec()


def test_the_insurers_example_keeps_its_tiers_and_its_required_report():
    rng, size = np.random.default_rng(0), 2000
    quotes = pd.DataFrame(
        {
            "quote_no": range(size),
            "sex": rng.choice(["F", "M"], size),
            "years_licensed": rng.integers(0, 30, size),
            "annual_miles": rng.integers(2000, 20000, size),
            "vehicle_use": rng.choice(["pleasure", "commute", "delivery"], size),
            "insurance_score": rng.normal(720, 80, size).round(),
            "claims_5y": rng.poisson(0.3, size),
            "violations_3y": rng.poisson(0.3, size),
            "title_brand": rng.choice(["clean", "salvage"], size, p=[0.95, 0.05]),
        }
    )
    config = yaml.safe_load((ROOT / "conf/rate-tiers.yaml").read_text())
    config["incumbent"]["scorecard"] = str(ROOT / config["incumbent"]["scorecard"])
    model = trained(quotes, config).model
    final = simulate(model, encoded(model, quotes))
    preferred = final.decision == 2
    assert preferred.any()
    assert final.held[2][preferred].all()
    assert final.held[2][~preferred].mean() < 0.9
