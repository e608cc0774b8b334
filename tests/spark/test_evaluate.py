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
    keys = [*SETTINGS, "decision={false_negative: 300, false_positive: 100}"]
    flags = "--history", tmp_path / "history.csv", "--output", tmp_path, "--no-sweep", "--splits", 1
    printed = cate("evaluate", *flags, "--records-per-year", 50_000, *(f"--set={key}" for key in keys))
    spend = pd.read_csv(tmp_path / "results.csv").set_index("method")["spend"]
    for text in (printed, html.unescape((tmp_path / "report.html").read_text())):
        words = " ".join(text.split())
        assert f"costs {spend['cate'] * 50_000:,.0f}, against {spend['everything'] * 50_000:,.0f}" in words
        assert "Approval" in words
