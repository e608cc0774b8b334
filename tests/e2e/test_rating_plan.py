"""An insurer's rating plan through every verb, and through pyspark.ml."""

import pandas as pd

import cate_spark
from cate_spark.cli import demo, demo_insurer, main
from tests.targets.rating_plan import config, records
from tests.unit.test_rating_plan import by_hand


def test_the_demo_and_the_verbs_that_follow_it(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(demo, "NEW_ROWS", 1500)
    text = demo_insurer.config
    monkeypatch.setattr(demo_insurer, "config", lambda file: text(file) + "explore: 0.2\n")

    def run(command):
        assert main(command.split()) == 0
        return " ".join(capsys.readouterr().out.split())

    assert "Order every report 14.00 0.00 14.00" in run("demo --insurer --output .")
    final = pd.read_parquet("runs/night-2/predictions").query("decided_by == 'defaults'").iloc[0]
    story = run(f"explain {final.quote_id} --runs runs --model model")
    assert f"at a premium of {final.premium}" in story
    assert "Level Source Relativity" in story

    assert "do not refute the ceiling of 2%" in run("monitor --runs runs --output monitoring")
    (month,) = pd.read_csv("monitoring/results.csv").itertuples()
    assert (month.records, month.compared) == (1500, month.explored)
    assert 0 < month.leakage < month.max_leakage

    run("collect --runs runs --output collected")
    own = "--config config.yaml --history collected --set random_sample=explored"
    assert "failed" not in run(f"check {own}")
    assert "Too little history" in run(f"train {own} --model second")
    assert "is live" in run("replan --history history.parquet --model model --set pricing.conversion=0.1")


def test_pyspark_ml_gives_the_tables_premiums(spark, tmp_path):
    model = cate_spark.CateRegressor(config=config(tmp_path)).fit(spark.createDataFrame(records(1500, 0)))
    quotes = records(40, 1).dropna()
    found = model.transform(spark.createDataFrame(quotes)).toPandas().sort_values("id")
    assert found.premium.tolist() == [by_hand(quote) for quote in quotes.itertuples()]
    assert found.prediction.tolist() == found.premium.astype(float).tolist()
