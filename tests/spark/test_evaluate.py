import html
import json

import numpy as np
import pandas as pd
import pytest

from cate_spark.cli import main
from cate_spark.config.operations import Gates, TextFormat
from cate_spark.config_file.config import load_config
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.run import evaluate, read_for_evaluation
from cate_spark.spark.tables import open_table
from tests import scorecards
from tests.spark.nights import store
from tests.unit.test_business_case import with_outcomes

SETTINGS = ["label=y", "observed=x", 'costs={"*": 1}', "audit_only=age", "clusters=1", "classifier=logistic"]


def write_history(folder, size, signal):
    rng = np.random.default_rng(0)
    frame = pd.DataFrame(rng.normal(size=(size, 3)), columns=["x", "a", "<b>"])
    frame["y"] = (signal * frame["a"] + rng.logistic(size=size) > 4 * bool(signal)).astype(int)
    frame["age"] = rng.integers(18, 80, size)
    frame["Opened"] = (np.datetime64("2024-01-01") + np.arange(size) * 10 // size).astype(str)
    frame.to_csv(folder / "history.csv", index=False)
    return frame


def test_a_random_label_is_reported_as_not_worth_buying_for(spark, tmp_path, capsys):
    write_history(tmp_path, 1000, signal=0)
    flags = ["--history", tmp_path / "history.csv", "--output", tmp_path, "--out-of-time", "opened"]
    flags += ["--sweep", "per_record", "--random-prices", *(f"--set={setting}" for setting in SETTINGS)]
    assert main(["evaluate", *flags]) == 0

    printed = capsys.readouterr().out
    assert "2024-01-09 or later" in printed
    assert "worth buying" in printed
    assert "worth buying" in (tmp_path / "report.html").read_text()
    results = pd.read_csv(tmp_path / "results.csv").set_index("method")
    assert results.loc["everything", "products"] == 2  # the date is not for sale
    assert 0 < results.loc["everything", "spend"] < 2
    assert (results.loc["cate", "spend"] == 0).all()
    assert sorted(path.name for path in tmp_path.iterdir()) == ["history.csv", "report.html", "results.csv"]


def test_a_table_beyond_the_sample_is_counted_on_its_training_side_only(spark, tmp_path):
    frame = write_history(tmp_path, 10_000, signal=2)
    spec = load_config(None, [*SETTINGS, "sample_rows=1500"]).spec()
    experiment = Experiment(("cate",), sweeps=(), splits=1)
    source = open_table(spark, str(tmp_path / "history.csv"), spec.named_columns, TextFormat())
    evaluation = evaluate(read_for_evaluation(source, spec, experiment), Gates(), experiment)

    assert evaluation.findings.headline.records == 300
    assert 7500 < sum(evaluation.card.rows.by_class) < 8500
    assert evaluation.findings.headline.fixed_basket == ("a",)
    rate = sum(each.share * each.observed for each in evaluation.findings.calibration)
    assert abs(rate - frame["y"].mean()) < 0.002 < 1 / 6 - rate


def test_rules_that_the_history_answers_are_applied_and_the_others_are_named(cate, tmp_path):
    frame = write_history(tmp_path, 1000, signal=4).assign(id=range(1000))
    pd.concat([frame, frame]).to_csv(tmp_path / "history.csv", index=False)
    config = {
        **{"id": "id", "label": "y", "observed": "x", "costs": {"a": 1, "<b>": 2}, "audit_only": "age"},
        **{"clusters": 1, "classifier": "logistic", "budget": {"average": 1}},
        "decision": {"false_negative": 30, "false_positive": 10},
        "rules": {"<b>": {"required": "AGE >= 49", "eligible": "consent"}, "a": {"available": False}},
    }
    (tmp_path / "config.yaml").write_text(json.dumps(config))
    flags = [
        "--config",
        tmp_path / "config.yaml",
        "--history",
        tmp_path / "history.csv",
        "--output",
        tmp_path,
    ]
    printed = cate("evaluate", *flags, "--no-sweep", "--splits", 1, "--set", "budget.average=0.5")

    spend = pd.read_csv(tmp_path / "results.csv").set_index("method")["spend"]
    assert spend["observed"] == spend["fixed"] == spend["cate"] == pytest.approx(1, abs=0.2)
    assert spend["everything"] == 2
    page = html.unescape((tmp_path / "report.html").read_text())
    for words in (
        "alike: rules.a.available, rules.<b>.required.",
        "rules.<b>.eligible was not applied",
        "needs a column 'consent'",
        "'age' is audit_only, but bears on what is bought",
        "above the budget.average of 0.50",
        "1,000 rows were exact copies",
    ):
        assert words in printed
        assert words in page
    assert "UNRESOLVED_COLUMN" not in printed
    assert "never sees" not in page
    assert "This column is read by rules.<b>.required" in page
    assert "not valid Spark SQL" in cate("evaluate", *flags, "--set", "rules.a.eligible=age >", expect=2)


def test_the_case_is_given_in_money_a_year(cate, tmp_path):
    write_history(tmp_path, 1000, signal=4)
    keys = [
        *SETTINGS,
        "decision={false_negative: 300, false_positive: 100}",
        "budget.nightly=10",
        "explore=0.1",
    ]
    flags = "--history", tmp_path / "history.csv", "--output", tmp_path, "--no-sweep", "--splits", 1
    printed = cate("evaluate", *flags, "--records-per-year", 50_000, *(f"--set={key}" for key in keys))
    spend = pd.read_csv(tmp_path / "results.csv").set_index("method")["spend"]
    for text in (printed, html.unescape((tmp_path / "report.html").read_text())):
        words = " ".join(text.split())
        bill = 0.9 * spend["cate"] + 0.1 * spend["everything"]
        assert f"costs {bill * 50_000:,.0f}, against {spend['everything'] * 50_000:,.0f}" in words
        assert f"50,000 records a year need {bill * 50_000 / 365:.2f} a night" in words
        assert "Approval" in words


def test_versions_with_other_columns_names_and_rules_are_compared_on_one_table(cate, tmp_path):
    past = with_outcomes(scorecards.applicants(1500)).assign(consent="Y")
    kept = scorecards.config_of(scorecards.write_points(tmp_path), 0, rounds=1)
    learnt = {"id": "id", "label": "y", "observed": ["AGE"], "clusters": 1, "classifier": "logistic"}
    learnt |= {
        "products": {"file": {"price": 2, "columns": ["debt"]}},
        "rules": {"file": {"eligible": "age > 0"}},
    }
    bundles = [
        scorecards.trained(past, kept | {"rules": {"bank": {"eligible": "consent = 'Y'"}}}),
        scorecards.trained(past.rename(columns={"age": "AGE"}), learnt),
    ]
    for bundle in bundles:
        model = store(bundle, tmp_path / "model")
    recent = with_outcomes(scorecards.applicants(600, 1))
    recent.to_csv(tmp_path / "recent.csv", index=False)
    names = [bundle.card.version for bundle in bundles]
    flags = "--model", model, "--history", tmp_path / "recent.csv", "--output", tmp_path / "out"
    keys = (
        "decision={false_negative: 60, false_positive: 40}",
        "audit_only=[sex]",
        "rules.landlord.required=true",
    )
    printed = " ".join(cate("compare", *names, *flags, *(f"--set={key}" for key in keys)).split())

    results = pd.read_csv(tmp_path / "out" / "results.csv").set_index("model_version")
    assert results.index.tolist() == names
    assert results.spend[names[1]] == pytest.approx(2 * (recent.age > 0).mean(), abs=1e-6)
    loss = np.where(recent.score >= 520, 60 * recent.y, 40 * (1 - recent.y)).mean()
    assert results.decision_loss[names[0]] == pytest.approx(loss, abs=1e-6)
    for words in (f"{names[0]}: rules.bank.eligible was not applied", "has other prices", "sex=F"):
        assert words in printed
        assert words in (tmp_path / "out" / "report.html").read_text()
    assert "two different versions" in cate("compare", names[0], names[0], *flags, expect=2)
    assert "has no version" in cate("compare", names[0], "yesterday", *flags, expect=2)
