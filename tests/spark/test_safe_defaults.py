"""What a user gets from the verbs and the pyspark.ml model without having read a single caveat."""

import json
import shutil
from datetime import date, timedelta

import numpy as np
import pandas as pd
import pytest

import cate_spark
from cate_spark.ledger import ledger
from cate_spark.registry.store import ModelStore
from tests import scorecards
from tests.spark.nights import Nights, save, settings, store
from tests.support import bundle_of, planted, state_of

BASE = {
    "id": "id",
    "label": "y",
    "observed": ["income", "age"],
    "products": {"bureau": {"price": 2, "columns": ["signal0", "signal1", "signal2"]}},
    "classifier": "logistic",
    "clusters": 1,
}
CONTROLS = {"rules": {"bureau": {"eligible": "consent"}}, "budget": {"nightly": 100}}
HISTORY = planted(1500)
TONIGHT = planted(300, seed=1)[["id", "income", "age"]].assign(consent=np.arange(300) % 2 == 0)


@pytest.fixture(scope="module")
def bundle():
    return bundle_of(state_of(HISTORY, BASE))


@pytest.fixture
def train(cate, tmp_path):
    def run(config, *overrides, history=HISTORY, verb="train", flags=(), expect=0):
        (tmp_path / "config.json").write_text(json.dumps(config))
        history = history if isinstance(history, str) else save(history, tmp_path)
        where = "--config", tmp_path / "config.json", "--history", history, "--model", tmp_path / "my model"
        return cate(verb, *where, *settings(overrides), *flags, expect=expect)

    return run


@pytest.fixture
def nights(cate, tmp_path):
    return Nights(cate, tmp_path / "my model", tmp_path)


def ordered(plans):
    return set(plans.query("action == 'order'").id)


def test_every_entry_point_obeys_the_rule_and_the_cap_that_training_was_given(spark, train, nights):
    train(BASE | CONTROLS)
    train(BASE, "seed=1")  # a full config that leaves them out
    run = nights.score(TONIGHT)
    assert len(ordered(run.plans)) == 50
    assert ordered(run.plans) <= set(TONIGHT.id[TONIGHT.consent])
    assert "Ledger   new" in run.printed
    assert run.manifest["new_ledger"]

    model, frame = cate_spark.CateModel.from_folder(nights.model), spark.createDataFrame(TONIGHT)
    columns = ["id", "product", "action", "attempt"]
    expected = run.plans[columns].sort_values("id", ignore_index=True)
    for plans in (
        cate_spark.load(nights.model).plan(TONIGHT),
        model.to_local().plan(TONIGHT),
        model.plan(frame).toPandas(),
    ):
        pd.testing.assert_frame_equal(plans[columns].sort_values("id", ignore_index=True), expected)
    statuses = dict(model.transform(frame).select("id", "status").collect())
    assert statuses == dict(zip(run.predictions.id, run.predictions.status, strict=True))
    with pytest.raises(cate_spark.DataError, match="'consent'"):
        model.plan(frame.drop("consent"))

    partial = nights.score(TONIGHT, "gates.max_drift=0.3", "rules.bureau.max_age_days=30", on=1)
    assert len(ordered(partial.plans)) == 50
    assert ordered(partial.plans) <= set(TONIGHT.id[TONIGHT.consent])
    assert not partial.manifest["new_ledger"]


def test_an_estimator_stores_its_rules_and_a_folder_lends_its_own(spark, tmp_path):
    def fitted(config, history=HISTORY):
        return cate_spark.CateClassifier(config=config).fit(spark.createDataFrame(history))

    fitted(BASE | CONTROLS).to_folder(tmp_path)
    live = fitted(BASE).to_folder(tmp_path)
    assert len(ordered(cate_spark.load(tmp_path).plan(TONIGHT)) & set(TONIGHT.id[TONIGHT.consent])) == 50
    with pytest.raises(cate_spark.DataError, match="held back"):
        fitted(BASE, HISTORY.assign(y=HISTORY.y.to_numpy()[::-1])).to_folder(tmp_path)
    assert ModelStore(tmp_path).live_version() == live


def test_a_night_that_loses_the_cap_or_the_rule_is_refused_even_after_a_rebuild(cate, bundle, nights):
    store(bundle, nights.model)
    first = nights.score(TONIGHT, "budget.nightly=100", "rules.bureau.eligible=consent")
    shutil.rmtree(nights.output / "_ledger")
    cate("rebuild", "--output", nights.output)
    shutil.rmtree(first.folder)
    assert "budget.nightly" in nights.score(TONIGHT, "rules.bureau.eligible=consent", on=1, expect=2).printed
    assert "rules.bureau.eligible" in nights.score(TONIGHT, "budget.nightly=100", on=1, expect=2).printed
    assert "budget.nightly" in cate("check", "--model", nights.model, "--output", nights.output, expect=2)
    assert len(nights.score(TONIGHT, "budget.nightly=null", "rules.bureau=null", on=1).orders) == 250
    assert nights.score(TONIGHT, on=2).orders.empty


def test_a_config_that_would_decide_differently_orders_nothing(bundle, nights):
    store(bundle, nights.model)
    assert "replan" in nights.score(TONIGHT, "budget.per_record=9", expect=2).printed
    assert not list(nights.output.glob("run-*"))


def test_without_an_id_a_second_night_needs_leave(nights):
    store(bundle_of(state_of(HISTORY, BASE | {"id": None})), nights.model)
    nights.score(TONIGHT, run_id="first")
    assert "orders.ledger: false" in nights.score(TONIGHT, on=1, expect=2).printed
    assert len(nights.score(TONIGHT, "orders.ledger=false", on=1).orders) == len(TONIGHT)


def test_a_job_that_is_retried_after_midnight_is_the_same_run(cate, bundle, nights, monkeypatch):
    where = ["--incoming", save(TONIGHT, nights.folder), "--model", store(bundle, nights.model)]
    where += ["--output", nights.output, "--set", "budget.nightly=100"]
    yesterday = date.today() - timedelta(1)
    cate("score", *where, "--run-date", yesterday)
    assert f"The run '{yesterday}' is already committed" in cate("score", *where)
    assert not (nights.output / str(date.today())).exists()

    monkeypatch.setattr(ledger, "_RETRY_SECONDS", 0)  # and so this is the next night, on an unchanged table
    assert "50 ordered" in cate("score", *where)


def test_a_version_on_shuffled_labels_is_stored_and_held_back(cate, bundle, train, nights):
    models = ModelStore(store(bundle, nights.model))
    shuffled = HISTORY.assign(y=HISTORY.y.to_numpy()[::-1])
    printed = train(BASE, history=shuffled, expect=3)
    assert f"promote {models.versions()[-1]} --model '{nights.model}'" in printed
    assert f"compare {bundle.card.version} {models.versions()[-1]} --model '{nights.model}'" in printed
    assert "held back" in train(BASE, history=shuffled, flags=["--no-promote"])
    assert (len(models.versions()), models.live_version()) == (3, bundle.card.version)
    assert "is live" in train(BASE, history=planted(1500, seed=7))


def test_the_certificate_checks_itself_and_stops_the_estimates(cate, train, nights, tmp_path):
    config = scorecards.config_of(scorecards.write_points(tmp_path), 0.02, rules=CONTROLS["rules"])
    history = scorecards.applicants(2000).assign(consent=np.arange(2000) % 25 > 0)
    history["debt"] = history.debt.where(history.consent)
    train(config, history=history)
    assert "used 2 times" in " ".join(train(config, history=history).split())
    exploring, free = ("explore=0.5", "keep_records=true"), ["id", "age", "home", "consent"]

    def two_nights(seed, on, has_changed=False):
        """The records come with nothing, and then with all that was ordered for them."""
        truth = scorecards.applicants(1000, seed).assign(consent=np.arange(1000) % 25 > 0)
        if has_changed:  # the bank's data now goes against all the rest
            truth["cash"] = truth["rent"] = np.where(truth.score < 520, 1.5, -1.5)
        orders, table = nights.score(truth[free], *exploring, on=on).orders, truth[free].copy()
        for product, column in scorecards.COLUMNS.items():
            table[column] = truth[column].where(truth.id.isin(orders.id[orders["product"] == product]))
        return nights.score(table, *exploring, on=on + 1), table

    sound, table = two_nights(seed=1, on=0)
    check = sound.manifest["certificate"]
    assert (
        check["records"] == (sound.predictions.explored & (sound.predictions.decided_by == "incumbent")).sum()
    )
    assert sound.manifest["decided_by"]["estimate"]
    assert nights.score(table, *exploring, on=2).manifest["certificate"] == check  # nobody counts twice
    cate("monitor", "--runs", nights.output, "--output", tmp_path / "monitoring")

    cate("collect", "--runs", nights.output, "--output", tmp_path / "collected")
    train(config, "random_sample=explored", history=str(tmp_path / "collected"), flags=["--no-promote"])

    failed, table = two_nights(seed=2, on=3, has_changed=True)
    assert failed.manifest["certificate"]["failed"]
    assert "has failed on explored records" in failed.printed
    assert "estimate" not in set(failed.predictions.decided_by)
    assert "estimate" not in set(cate_spark.load(nights.model).predict(table).decided_by)
    assert "certificate" in cate(
        "monitor", "--runs", nights.output, "--output", tmp_path / "monitoring", expect=3
    )
    assert (tmp_path / "monitoring" / "report.html").exists()

    # The ledger remembers by itself, and so does one that is rebuilt.
    next(nights.model.glob("*.certificate-failed")).unlink()
    shutil.rmtree(nights.output / "_ledger")
    cate("rebuild", "--output", nights.output)
    assert not nights.score(table, on=5).manifest["decided_by"]["estimate"]
    assert "has since failed" in train(config, history=history, verb="replan", expect=3)


def test_an_error_that_is_read_again_does_not_fail_the_retry(bundle, nights):
    store(bundle, nights.model)
    errors = nights.score(TONIGHT[:5]).orders[["order_id"]].assign(status="error")
    answers = save(errors, nights.folder)
    assert nights.score(TONIGHT[:5], on=1, responses=answers).orders.attempt.tolist() == [2] * 5
    assert set(nights.score(TONIGHT[:5], on=2, responses=answers).plans.action) == {"pending"}
    assert nights.score(TONIGHT[:5], on=3, responses=errors).orders.attempt.tolist() == [3] * 5  # a new file


def test_stale_data_with_no_date_is_bought_once(bundle, nights):
    store(bundle, nights.model)
    rule, holding = "rules.bureau.max_age_days=40", planted(300, seed=1)[:5].drop(columns="y")
    nights.score(TONIGHT[:5], rule)
    nights.score(holding, rule, on=1)
    assert len(nights.score(holding, rule, on=45).orders) == 5
    timed_out = nights.score(holding, rule, on=52)
    assert timed_out.plans.empty
    assert timed_out.ledger.event.tolist() == ["hit"] * 5
