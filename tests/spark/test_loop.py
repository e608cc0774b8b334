"""Exploring, keeping records, `collect` and `monitor`, through the command line."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy.stats import binomtest, ks_2samp
from sklearn.metrics import roc_auc_score

from tests import scorecards
from tests.spark.nights import Nights, save, store
from tests.support import NOISE, PLANTED, SIGNALS, bundle_of, planted, state_of

PRICED = SIGNALS + NOISE
CONFIG = PLANTED | {
    "decision": {"false_negative": 0.0006, "false_positive": 0.0004, "exposure": "income"},
    "audit_only": ["=sex"],
}
LOOP = "explore.share=0.2", "keep_records=true"


def people(size, seed):
    return planted(size, seed).assign(**{"=sex": np.resize(["F", "<b>M", "<b>M"], size)})


def play(nights, frame, columns, *overrides, on=0):
    """Every order is answered by the next night. Returns the runs."""
    held, runs = pd.DataFrame(False, frame.id, list(columns)), []
    while not runs or len(runs[-1].orders):
        incoming = frame.drop(columns=["y", "score"], errors="ignore")
        for product, column in columns.items():
            incoming[column] = frame[column].where(held[product].to_numpy())
        runs.append(nights.score(incoming, *overrides, on=on + len(runs)))
        for product, orders in runs[-1].orders.groupby("product"):
            held.loc[orders.id, product] = True
    return runs


@pytest.fixture(scope="module")
def played(spark, tmp_path_factory):
    """Two cohorts, in March and in April."""
    from cate_spark.cli import main

    def cate(*argv, expect):
        assert main(argv) == expect

    folder = tmp_path_factory.mktemp("loop")
    nights = Nights(cate, store(bundle_of(state_of(people(3000, 0), CONFIG)), folder / "model"), folder)
    cohorts, columns = [people(2500, 1), people(1500, 2)], dict(zip(PRICED, PRICED, strict=True))
    runs = [*play(nights, cohorts[0], columns, *LOOP), *play(nights, cohorts[1], columns, *LOOP, on=35)]
    return nights, pd.concat(cohorts, ignore_index=True), runs


def test_a_random_share_buys_everything_and_is_kept_with_what_the_policy_would_have_bought(played):
    _, everyone, (first, second, *_) = played
    explored = set(first.predictions.query("explored").id)
    assert binomtest(len(explored), 2500, 0.2).pvalue > 0.001
    assert explored == set(second.predictions.query("explored").id)
    bought = first.orders.groupby("id")["product"].count()
    assert set(bought[bought == len(PRICED)].index) == explored
    assert float(first.manifest["explore"]["spend"]) == first.orders.query("basis == 'explore'").cost.sum()
    assert "Exploring" in (first.folder / "report.html").read_text()

    kept = second.records.merge(everyone[["id", "segment"]])
    assert (len(kept), set(kept.explore_share)) == (2500, {0.2})
    assert (kept.planned_products == "signal" + kept.segment.astype(str)).all()
    assert (kept.noise0_status.eq("hit").fillna(False) == kept.explored).all()


def test_a_collected_history_trains_with_no_join(cate, played, tmp_path):
    nights, everyone, _ = played
    known = everyone.iloc[:3500][["id", "y", "segment"]]
    pd.concat([known, known.iloc[:5]]).to_csv(tmp_path / "outcomes.csv", index=False)
    argv = "--runs", nights.output, "--outcomes", tmp_path / "outcomes.csv", "--output", tmp_path / "history"
    assert "random_sample: explored" in cate("collect", *argv)
    history = pd.read_parquet(tmp_path / "history").set_index("id").loc[everyone.id]
    assert "segment" not in history
    assert pd.to_numeric(history.y).fillna(-1).tolist() == [*known.y, *[-1] * 500]
    assert (history.signal0.fillna(everyone.set_index("id").signal0) == everyone.signal0.to_numpy()).all()
    assert "never overwritten" in cate("collect", *argv, expect=2)

    config = tmp_path / "config.json"
    config.write_text(json.dumps(CONFIG | {"random_sample": "explored", "explore": 0.2, "classifier": None}))
    inputs = "--config", config, "--history", tmp_path / "history"
    printed = cate("train", *inputs, "--model", tmp_path / "model")
    assert "A random sample of" in printed
    card = json.loads(cate("inspect", "--model", tmp_path / "model", "--json"))
    assert {each["name"] for each in card["products"] if each["share"]} == set(SIGNALS)
    assert card["exploring"]["spend"] == pytest.approx(0.2 * (6 - card["quality"]["policy"]["spend"]))
    assert "A random sample of" in " ".join(cate("check", *inputs).split())
    assert "full training" not in cate("replan", *inputs, "--model", tmp_path / "model")
    cate("evaluate", *inputs, "--output", tmp_path / "evaluation", "--splits", 1, "--no-sweep")
    spends = pd.read_csv(tmp_path / "evaluation" / "results.csv").set_index("method").spend
    assert (spends["everything"], spends["cate"]) == pytest.approx((6, 1), abs=0.15)


def test_the_monitors_figures_equal_an_independent_calculation(cate, played, tmp_path):
    nights, everyone, runs = played
    outcomes = everyone[["id", "y"]].sample(frac=0.8, random_state=0)
    printed = cate(
        "monitor", "--runs", nights.output, "--outcomes", save(outcomes, tmp_path), "--output", tmp_path
    )
    assert "Only 80.0% have an outcome" in printed
    assert "=<b>M" not in (tmp_path / "report.html").read_text()

    finals = pd.concat(run.predictions for run in runs).query("status == 'final'").drop_duplicates("id")
    bills = pd.concat(run.ledger for run in runs).groupby("id").amount.sum().astype(float)
    finals = finals.merge(everyone[["id", "income", "=sex"]]).merge(outcomes, how="left")
    finals = finals.assign(month=finals.run_date.astype(str).str[:7], spend=finals.id.map(bills).fillna(0))
    results = pd.read_csv(tmp_path / "results.csv").set_index(["month", "group"])
    groups = pd.concat([finals.assign(group="all"), finals.assign(group="'=sex=" + finals["=sex"])])
    assert len(results) == 6
    for key, own in groups.groupby(["month", "group"]):
        row, known = results.loc[key], own.dropna(subset="y")
        assert (row.records, row.outcomes, row.explored) == (len(own), len(known), own.explored.sum())
        loss = known.income * np.where(known.y, 0.0006, 0.0004) * (known.prediction != known.y)
        exact = own.spend.mean(), own.prediction.mean(), known.y.mean(), known.probability.mean(), loss.mean()
        names = ["spend", "share_positive", "bad_rate", "mean_probability", "decision_loss"]
        assert row[names].tolist() == pytest.approx(exact, abs=1e-6)
        assert row.decision_loss_high - row.decision_loss == pytest.approx(1.96 * loss.sem(), rel=1e-3)
        interval = binomtest(int(known.y.sum()), len(known)).proportion_ci()
        assert (row.bad_rate_low, row.bad_rate_high) == pytest.approx(interval, abs=1e-6)
        assert row.auc_roc == pytest.approx(roc_auc_score(known.y, known.probability), abs=0.0005)
        ks = ks_2samp(*(part for _, part in known.groupby("y").probability)).statistic
        assert row.ks == pytest.approx(ks, abs=0.005)


def test_records_count_in_their_month_of_arrival_with_the_open_and_the_incomplete(cate, tmp_path):
    config = scorecards.config_of(scorecards.write_points(tmp_path), audit_only=["sex"])
    nights = Nights(
        cate, store(scorecards.trained(scorecards.applicants(2000), config), tmp_path / "m"), tmp_path
    )
    march, april = (scorecards.applicants(400, seed) for seed in (1, 2))
    keys = "rules.bureau.eligible=home <> 'None'", "keep_records=true"
    runs = play(nights, march, scorecards.COLUMNS, *keys, on=30)  # from the last night of March
    runs.append(nights.score(april[["id", "age", "home", "sex"]], *keys, on=40))
    printed = cate("monitor", "--runs", nights.output, "--output", tmp_path / "out")

    results = pd.read_csv(tmp_path / "out" / "results.csv").set_index(["month", "group"])
    for month, own in (("2025-03", runs[:-1]), ("2025-04", runs[-1:])):
        row, last = results.loc[month, "all"], own[-1].predictions
        statuses = [(last.status == name).sum() for name in ("provisional", "incomplete")]
        assert [row.records, row.open, row.incomplete] == [400, *statuses]
        assert row.share_approve == pytest.approx((last.decision == "approve").mean())
        assert row.spend == pytest.approx(float(sum(run.orders.cost.sum() for run in own)) / 400)
    assert results.incomplete["2025-03", "all"] > 0 < (still_open := results.open["2025-04", "all"])
    assert "sex=empty" not in results.index.get_level_values("group")
    assert f"leave out {still_open} open records" in " ".join(printed.split())


@pytest.mark.parametrize(
    ("verb", "outcomes", "code", "cause"),
    [
        ("collect", None, 2, "Give --outcomes"),
        (
            "collect",
            {"id": ["r1-0", "r1-0"], "y": [0, 1]},
            3,
            "more than one 'y' for 1 of its ids, such as 'r1-0'",
        ),
        ("collect", {"id": ["x", "z"], "y": [0, 1]}, 3, "None of the 2 ids"),
        ("monitor", {"id": ["r1-0"], "bad": [0]}, 3, "'y'"),
        ("monitor", {"id": ["r1-0", "r1-1"], "y": ["good", "bad"]}, 3, "label.positive"),
    ],
)
def test_bad_outcomes_are_refused_with_the_cause(cate, played, tmp_path, verb, outcomes, code, cause):
    given = ["--outcomes", save(pd.DataFrame(outcomes), tmp_path)] if outcomes else []
    assert cause in cate(verb, "--runs", played[0].output, *given, "--output", tmp_path / "out", expect=code)
    assert not (tmp_path / "out").exists()


def test_the_wrong_folder_or_a_damaged_run_is_refused(cate, played, tmp_path):
    nights, _, (first, *_) = played
    assert "folder above it" in cate("monitor", "--runs", first.folder, "--output", tmp_path, expect=3)
    assert "is a run" in cate("monitor", "--runs", nights.output, "--output", first.folder, expect=2)
    shutil.copytree(first.folder, tmp_path / "runs" / "copy", ignore=shutil.ignore_patterns("ledger"))
    assert "ledger/ is gone" in cate("monitor", "--runs", tmp_path / "runs", "--output", tmp_path, expect=3)


def test_release_1s_runs_are_monitored_without_outcomes(cate, tmp_path):
    runs = Path(__file__).parents[1] / "golden" / "format-1" / "runs"
    assert "No outcome is known" in cate("monitor", "--runs", runs, "--output", tmp_path)
    [row] = pd.read_csv(tmp_path / "results.csv").itertuples()
    statuses = pd.read_parquet(runs / "first" / "predictions").status
    assert (row.month, row.group, row.records) == ("2025-03", "all", len(statuses))
    assert row.open == (statuses == "provisional").sum()
    assert "keep_records" in cate("collect", "--runs", runs, "--output", tmp_path / "history", expect=3)


@pytest.mark.parametrize("given", ["table", "column"])
def test_a_shifted_population_breaks_the_certificate(cate, tmp_path, given):
    config = scorecards.config_of(
        scorecards.write_points(tmp_path) if given == "table" else None, 0.05, rounds=1
    )
    nights = Nights(
        cate, store(scorecards.trained(scorecards.applicants(4000), config), tmp_path / "m"), tmp_path
    )
    stable, shifted = scorecards.applicants(2000, 1), scorecards.applicants(2000, 2)
    shifted = shifted.assign(debt=shifted.debt + 1.5, cash=shifted.cash - 1.5, rent=shifted.rent - 2)
    shifted["score"] = scorecards.scores_of(shifted)
    for frame, on in ((stable, 0), (shifted, 35)):
        play(nights, frame, scorecards.COLUMNS, "explore.share=0.5", "keep_records=true", on=on)

    everyone = pd.concat([stable, shifted])
    everyone["bad"] = (everyone.score + np.random.default_rng(0).normal(0, 20, 4000) < 500).astype(int)
    outcomes = save(everyone[["id", "score", "bad", "sex"]], tmp_path)
    argv = "--runs", nights.output, "--outcomes", outcomes, "--set", "label=bad", "--set", "audit_only=[sex]"
    assert "no longer holds. In 2025-04" in cate(
        "monitor", *argv, "--set", f"paths.model={nights.model}", "--output", tmp_path, expect=3
    )
    results = pd.read_csv(tmp_path / "results.csv")
    assert results.group.value_counts().to_dict() == {"all": 2, "sex=F": 2, "sex=M": 2}
    march, april = results.query("group == 'all'").itertuples()
    assert (march.certificate != "broken", april.certificate, march.auc_roc > 0.75) == (True, "broken", True)

    cate("collect", *(argv if given == "column" else argv[:2]), "--output", tmp_path / "history")
    (tmp_path / "config.json").write_text(json.dumps(config | {"random_sample": "explored"}))
    cate(
        "train",
        "--config",
        tmp_path / "config.json",
        "--history",
        tmp_path / "history",
        "--model",
        tmp_path / "m",
    )
    assert (
        json.loads(cate("inspect", "--model", tmp_path / "m", "--json"))["rows"]["counted"]
        == march.explored + april.explored
    )


def test_exploring_obeys_rules_and_limits_comes_first_under_a_cap_and_outlasts_a_new_share(
    cate, played, tmp_path
):
    nights, incoming = Nights(cate, played[0].model, tmp_path), people(300, 3).drop(columns=[*PRICED, "y"])
    rule = "rules.noise0.eligible=age > 45"
    first = nights.score(incoming, *LOOP, rule, "budget.nightly=400")
    explored = incoming.merge(first.predictions.query("explored")[["id"]]).set_index("id")
    assert first.orders.groupby("id").size()[explored.index].tolist() == (5 + (explored.age > 45)).tolist()
    assert first.manifest["actions"]["deferred"] > 0
    second = nights.score(incoming, "explore.share=0", "budget.nightly=null", rule, on=1)
    assert set(second.predictions.query("explored").id) == set(explored.index)

    limited = store(
        bundle_of(state_of(people(600, 0), CONFIG | {"budget": {"per_record": 3}})), tmp_path / "m"
    )
    assert (
        "budget.per_record"
        in Nights(cate, limited, tmp_path / "other").score(save(incoming, tmp_path), *LOOP, expect=2).printed
    )


def test_runs_with_no_id_and_several_classes_are_monitored(cate, tmp_path):
    config = PLANTED | {"id": None, "label": "segment", "clusters": 1}
    nights = Nights(cate, store(bundle_of(state_of(planted(600), config)), tmp_path / "model"), tmp_path)
    for night in range(2):
        nights.score(planted(100, night + 1), "orders.ledger=false", on=night)
    cate("monitor", "--runs", nights.output, "--output", tmp_path)
    [row] = pd.read_csv(tmp_path / "results.csv").itertuples()
    assert (row.records, row.share_0 + row.share_1 + row.share_2) == pytest.approx((200, 1))
    argv = "--runs", nights.output, "--outcomes", save(planted(5), tmp_path), "--output", tmp_path / "other"
    assert "no `id`" in cate("monitor", *argv, expect=2)
