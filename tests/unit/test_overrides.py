"""Credit policy beside the score, against decisions that are worked out by plain arithmetic."""

import datetime
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cate_spark
from cate_spark.config.mapping import to_mapping
from cate_spark.config.operations import Gates, Operations, Override
from cate_spark.config_file.config import Config, load_config
from cate_spark.errors import ConfigError, DataError
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.run import evaluate
from cate_spark.evaluation.splits import stratified
from cate_spark.model.target import TARGETS
from cate_spark.registry.store import ModelStore
from cate_spark.report.pages import evaluation_page, model_page
from tests import scorecards
from tests.nights import night_in_process
from tests.spark.nights import store
from tests.support import history_of
from tests.targets import rating_plan
from tests.unit.test_business_case import example_with_consent, nights
from tests.unit.test_report import Page

MINOR = {"when": "age < -1.5", "decision": "Decline", "reason": "R20 Under age"}
NO_FILE = {"when": "bureau_status = 'no_hit'", "decision": "refer"}
HIGH_RENT = {"when": "rent > 1.5", "decision": "decline"}
WITHDRAWN = {"when": "withdrawn", "decision": "withdrawn"}
FREE = ["id", "age", "home", "withdrawn"]


def applicants(size, seed):
    people = scorecards.applicants(size, seed)
    people = people.assign(debt=people.debt.mask(people.index % 6 == 0), withdrawn=pd.NA)
    people["withdrawn"] = people.withdrawn.astype("boolean").mask(people.index % 11 == 0, True)
    return people.assign(score=scorecards.scores_of(people))


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    points = scorecards.write_points(tmp_path_factory.mktemp("points"))
    config = scorecards.config_of(points, 0, bands=scorecards.THREE_BANDS, reasons=3)
    config["products"]["bureau"]["blank"] = "no_hit"
    return config


@pytest.fixture(scope="module")
def bundle(config):
    return scorecards.trained(applicants(1500, 0), config)


@pytest.fixture(scope="module")
def folder(bundle, tmp_path_factory):
    return store(bundle, tmp_path_factory.mktemp("model"))


def play(model, people):
    """Returns the final predictions by id, and every order. A person with no file gets a no-hit from the bureau."""
    table, orders = people[FREE].assign(debt=np.nan, cash=np.nan, rent=np.nan, bureau_status=None), []
    while len(plans := model.plan(table).query("action == 'order'")):
        orders.append(plans)
        for product, own in plans.groupby("product"):
            rows, column = table.id.isin(own.id), scorecards.COLUMNS[product]
            table.loc[rows, column] = people[column]
            if product == "bureau":
                table.loc[rows, "bureau_status"] = np.where(people.debt[rows].isna(), "no_hit", "hit")
    return model.predict(table), pd.concat(orders)


@pytest.mark.parametrize("is_trained_with_them", [False, True])
def test_nobody_escapes_one_and_a_free_one_buys_nothing(config, folder, tmp_path, is_trained_with_them):
    keys, people = {"overrides": [HIGH_RENT, NO_FILE, MINOR, WITHDRAWN]}, applicants(600, 1)
    if is_trained_with_them:
        model = cate_spark.load(store(scorecards.trained(applicants(1500, 0), config | keys), tmp_path))
    else:
        model = cate_spark.load(folder, config=keys)
    results, orders = play(model, people)
    band = np.array(scorecards.THREE_BANDS["labels"])[scorecards.bands_of(people, scorecards.THREE_BANDS)]
    is_minor, has_withdrawn = people.age < -1.5, people.withdrawn.fillna(False).astype(bool)
    cases = [is_minor, has_withdrawn, people.rent > 1.5, people.debt.isna()]
    expected = np.select(cases, ["decline", "withdrawn", "decline", "refer"], band)
    # A record that the scorecard declines need not buy a product whose override could only help it.
    unchecked = (band == "decline") & ~results.products_used.str.contains("bureau") & (expected == "refer")
    assert list(results.decision) == list(np.where(unchecked, "decline", expected))
    assert not orders.id.isin(people.id[is_minor | has_withdrawn]).any()
    assert set(results.decided_by[is_minor | has_withdrawn]) == {"override"}
    assert "override" not in set(results.decided_by[~np.any(cases, axis=0)])
    assert set(results.reason_1[is_minor]) == {"R20 Under age"}
    assert results.reason_1[has_withdrawn & ~is_minor].isna().all()
    assert set(results.reason_1[(band == "approve") & (results.decision == "decline") & ~is_minor]) == {
        "rent > 1.5"
    }
    assert len(orders) < 3 * (~is_minor & ~has_withdrawn).sum()


def test_the_models_reasons_follow_only_where_it_declines_too(folder):
    people = applicants(300, 2)
    plain = cate_spark.load(folder).predict(people)
    results = cate_spark.load(folder, config={"overrides": [MINOR | {"when": "cash < 0"}]}).predict(people)
    is_met = people.cash < 0
    assert set(results.reason_1[is_met]) == {"R20 Under age"}
    assert plain.reason_1[is_met].notna().any()
    for own, earlier in [("reason_2", "reason_1"), ("reason_3", "reason_2")]:
        assert list(results[own][is_met].fillna("")) == list(plain[earlier][is_met].fillna(""))
    pd.testing.assert_frame_equal(results[~is_met], plain[~is_met])


def test_a_condition_is_not_tried_before_its_product_has_come(folder):
    model = cate_spark.load(folder, config={"overrides": [{"when": "debt IS NULL", "decision": "manual"}]})
    record = {"age": 2, "home": "own"}
    assert ("bureau", "required") in [(each.product, each.basis) for each in model.decide(record).orders]
    assert model.decide(record | {"bureau_status": "no_hit"}).decision == "manual"
    assert model.decide(record | {"cash": 1, "rent": 1}, unavailable=["bureau"]).status == "incomplete"


def test_a_code_beside_a_no_hit_is_no_value(bundle, folder, tmp_path):
    overrides = [{"when": "debt > 5", "decision": "bankrupt"}, {"when": "debt IS NULL", "decision": "manual"}]
    people = applicants(3, 3)[FREE].assign(debt=[9003, 9003, None], cash=1, rent=1)
    people["bureau_status"], expected = ["hit", "no_hit", "no_hit"], ["bankrupt", "manual", "manual"]
    model = cate_spark.load(folder, config={"overrides": overrides})
    assert list(model.predict(people).decision) == expected
    assert [model.decide(record).decision for record in people.to_dict("records")] == expected
    operations = Operations(overrides=tuple(Override(**each) for each in overrides))
    table = pa.Table.from_pandas(people)
    night_in_process(
        tmp_path, bundle.model, bundle.card, "a", datetime.date.today(), table, operations=operations
    )
    assert list(pd.read_parquet(tmp_path / "a/predictions").sort_values("id").decision) == expected


def test_a_policy_is_planned_around_what_its_overrides_require(config):
    spec = history_of(applicants(100, 0), config | {"overrides": [NO_FILE, HIGH_RENT, MINOR]}).spec
    assert [each.required_bands for each in spec.products] == [("approve",), (), ("refer", "approve")]
    assert to_mapping(spec) == to_mapping(history_of(applicants(100, 0), config).spec)


def test_a_quote_that_an_override_declines_has_no_premium(tmp_path):
    override = {"when": "prior_claims >= 2", "decision": "decline", "reason": "Too many claims"}
    config, quotes = rating_plan.config(tmp_path) | {"overrides": [override]}, rating_plan.records(1500, 0)
    model = cate_spark.load(store(scorecards.trained(quotes, config), tmp_path / "model"))
    results, is_met = model.predict(quotes.assign(mvr_status="hit")), quotes.prior_claims >= 2
    assert is_met.any()
    assert (
        list(results.premium.isna())
        == list(results.decision.notna())
        == list(results.reason_1.notna())
        == list(is_met)
    )
    first = model.plan(quotes.drop(columns=["has_violations", "violations", "prior_claims", "title_brand"]))
    assert set(first.query("product == 'clue' and basis == 'required'").id) == set(quotes.id)


def test_a_night_counts_them_and_knows_a_no_hit_from_a_response(bundle, tmp_path):
    people, keys = applicants(200, 3), {"overrides": [NO_FILE | {"decision": "manual"}, WITHDRAWN]}
    operations, today = Config(keys).operations_for(bundle.model.spec), datetime.date(2025, 3, 1)

    def night(name, table, responses=()):
        table = pa.Table.from_pandas(table)
        return night_in_process(
            tmp_path, bundle.model, bundle.card, name, today, table, responses, operations
        )

    night("first", people[FREE])
    orders = pd.read_parquet(tmp_path / "first/plans").query("product == 'bureau'").merge(people, on="id")
    no_hits = [(each, "no_hit", 1) for each in orders.order_id[orders.debt.isna()]]
    manifest = night(
        "second",
        people.drop(columns="score").assign(debt=people.debt.where(people.withdrawn.isna())),
        no_hits,
    )
    withdrawn = people.withdrawn.sum()
    assert [each["records"] for each in manifest["overrides"]] == [len(no_hits), withdrawn]
    assert (manifest["decisions"]["manual"], manifest["decided_by"]["override"]) == (
        len(no_hits),
        len(no_hits) + withdrawn,
    )
    assert sum(manifest["decisions"].values()) == sum(manifest["decided_by"].values()) == len(people)
    with pytest.raises(DataError, match="needs a column 'withdrawn'"):
        night("third", people[FREE[:3]])


@pytest.mark.parametrize("name", TARGETS)
def test_the_business_case_and_the_card_count_them_as_the_nights_do(name, tmp_path):
    frame, config = example_with_consent(name, tmp_path, 1500)
    column = Config(config).spec().products[-1].columns[0]
    common = frame[column].mode()[0]
    when = f"{column} = '{common}'" if isinstance(common, str) else f"{column} > 1"
    config |= {
        "overrides": [{"when": when, "decision": "decline"}, {"when": "consent = 'N'", "decision": "closed"}]
    }
    history = history_of(frame, config)
    evaluation = evaluate(history, Gates(), Experiment(("everything",), (), 1, 0.4))
    people = frame[stratified(history, 1, 0.4).splits[0].tests(history.cells, history.draws)]
    operations = Config(config).operations_for(history.spec)
    played = nights(evaluation.model, evaluation.card, operations, people, tmp_path / "runs")
    assert evaluation.case.ways["policy"].spend == pytest.approx(played.bill.mean())
    assert played.bill[people.set_index("id").consent == "N"].sum() == 0
    for label in ("decline", "closed"):
        share = ((played.decided_by == "override") & (played.decision == label)).mean()
        assert share > 0
        assert f"gives {label!r} to {share:.1%} of the test records" in Page(evaluation_page(evaluation)).text
    bundle = scorecards.trained(frame, config)
    assert (
        f"consent = 'N' closed – {(frame.consent == 'N').mean():.1%}"
        in Page(model_page(bundle.model, bundle.card)).text
    )


def test_they_are_stored_inherited_and_lifted_only_on_purpose(bundle, tmp_path):
    controls = replace(bundle.model.controls, overrides=(Override(**NO_FILE),))
    models = ModelStore(store(replace(bundle, model=replace(bundle.model, controls=controls)), tmp_path))
    (blank := tmp_path / "blank.yaml").write_text("overrides:\n#  - {when: x, decision: y}\n")
    for settings in (Config({}), load_config(str(blank))):
        assert settings.deploy(models).operations.overrides == controls.overrides
    assert Config({"overrides": [MINOR]}).deploy(models).operations.overrides == (Override(**MINOR),)
    night_before = to_mapping(bundle.model.spec, controls)
    assert (
        not Config({"overrides": [MINOR]}, ("overrides=null",))
        .deploy(models, None, night_before)
        .operations.overrides
    )
    with pytest.raises(ConfigError, match="--set overrides=null"):
        Config({}).deploy(ModelStore(store(bundle, tmp_path / "older")), None, night_before)


@pytest.mark.parametrize(
    ("keys", "words"),
    [
        ({"overrides": [{"when": "age < 1"}]}, "lacks the key overrides.0.decision"),
        ({"overrides": [MINOR | {"reasons": "x"}]}, "overrides.0.reasons"),
        ({"overrides": ["age < 18"]}, "must hold keys and values"),
        ({"overrides": [MINOR | {"when": "age <"}]}, "age <"),
        ({"overrides": [MINOR | {"when": "soundex(home) = 'A'"}]}, "cannot run without Spark"),
        ({"overrides": [NO_FILE], "budget": {"per_record": 2.5}}, "leave no room"),
        ({"overrides": [MINOR | {"decision": "declne"}]}, "Did you mean 'decline'"),
        (
            {
                "overrides": [NO_FILE],
                "bands": {"labels": ["a", "refer", "c"], "cutoffs": [1, 2]},
                "reasons": None,
            },
            "bands.best: is needed with the override",
        ),
    ],
)
def test_bad_overrides_are_refused_with_the_cause(config, keys, words):
    with pytest.raises(ConfigError, match=words):
        history_of(applicants(50, 0), config | keys)
