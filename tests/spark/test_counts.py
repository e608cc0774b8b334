"""An insurer's whole loop on Spark: train, price quotes, monitor their claims, collect, and train again."""

import numpy as np
import pandas as pd
import pytest
import yaml
from pyspark.ml.evaluation import RegressionEvaluator

from cate_spark import CateClassifier, CateModel, CateRegressor, ConfigError
from cate_spark.registry.store import ModelStore
from tests.policies import MOTOR, policies
from tests.spark.nights import Nights, save
from tests.unit.test_report import Page

CONFIG = MOTOR | {
    "classifier": "glm",
    "selector": "waterfall",
    "pricing": {"price_elasticity": 4, "conversion": 0.03},
    "bands": {"labels": ["standard", "loaded"], "cutoffs": [0.7]},
    "audit_only": ["sex"],
    "sample_rows": 2000,
    "keep_records": True,
    "explore": 0.2,
}
OUTCOMES = ["claims", "years", "incurred"]


def test_the_loop(cate, tmp_path):
    (config := tmp_path / "motor.yaml").write_text(yaml.safe_dump(CONFIG))
    history, model = policies(5000, base=0.5), tmp_path / "model"
    history.loc[:2, "years"] = 0
    cate("train", "--config", config, "--history", save(history, tmp_path), "--model", model)
    bundle = ModelStore(model).open().bundle()
    assert (bundle.card.rows.rejected, sum(bundle.card.rows.by_class)) == (3, 4997)

    truth, nights = policies(2000, seed=1, base=0.5), Nights(cate, model, tmp_path)
    quotes = truth[["id", "age", "use", "sex"]].copy()
    first = nights.score(quotes, flags=["--config", config])
    for name, product in MOTOR["products"].items():
        [column], buyers = product["columns"], first.orders.id[first.orders["product"] == name]
        quotes[column] = truth[column].where(truth.id.isin(buyers))
    second = nights.score(quotes, on=1, flags=["--config", config])
    assert second.manifest["expected_frequency"]["mean"] == pytest.approx(
        second.predictions.expected_frequency.mean()
    )

    outcomes = truth[["id", *OUTCOMES]].assign(years=truth.years.mask(truth.index == 0, -1))
    flags = "--runs", nights.output, "--outcomes", save(outcomes, tmp_path)
    assert "Left out 1 of the outcomes" in cate("monitor", *flags, "--output", tmp_path / "monitor")
    row = pd.read_csv(tmp_path / "monitor/results.csv").query("group == 'all'").iloc[0]
    priced = second.predictions.merge(truth[1:], on="id")
    assert row.actual_over_expected == pytest.approx(
        priced.claims.sum() / (priced.expected_frequency @ priced.years)
    )
    assert row.gini_low > 0
    assert np.isnan(row.bad_rate)
    text = Page((tmp_path / "monitor/report.html").read_text()).text
    assert all(
        heading in text for heading in ("Lift", "Double lift", "The Lorenz curve", "By band", "By sex")
    )
    without_time = "--runs", nights.output, "--outcomes", save(truth[["id", "claims"]], tmp_path)
    assert "has no column 'years'" in cate("monitor", *without_time, "--output", tmp_path / "no", expect=3)
    assert "No outcome is known" in cate("monitor", *flags[:2], "--output", tmp_path / "early")

    cate("collect", *flags, "--output", tmp_path / "collected")
    retrain = "--history", tmp_path / "collected", "--set", "random_sample=explored", "--no-promote"
    assert "Gini" in cate("train", "--config", config, "--model", model, *retrain)


def test_the_regressor(spark, tmp_path):
    table = policies(1500, base=0.5)
    frame = spark.createDataFrame(table)
    keys = {
        "observed_cols": ["age", "use"],
        "products": MOTOR["products"],
        "classifier": "glm",
        "clusters": 1,
    }
    regressor = CateRegressor(label_col="claims", time_on_risk_col="years", amount_col="incurred", **keys)
    regressor.fit(frame).save(str(tmp_path / "saved"))
    model = CateModel.load(str(tmp_path / "saved"))
    scored = model.transform(frame.drop(*OUTCOMES))
    found = scored.toPandas()
    assert "probability" not in found
    assert found.prediction @ table.years == pytest.approx(table.claims.sum())
    np.testing.assert_allclose(found.pure_premium, model.to_local().predict(table).pure_premium)
    assert RegressionEvaluator(labelCol="truth", metricName="r2").evaluate(scored) > 0.8
    with pytest.raises(ConfigError, match="needs CateRegressor"):
        CateClassifier(config=MOTOR).fit(frame)
