"""An incumbent through every verb, and through pyspark.ml."""

import json

import numpy as np
import pandas as pd
import pytest
import yaml
from pyspark.ml import PipelineModel

import cate_spark
from cate_spark.cli import main
from cate_spark.model.decide import simulate
from cate_spark.targets.scorecard.scoring import ESTIMATED
from tests.scorecards import (
    COLUMNS,
    PRICES,
    TWO_BANDS,
    applicants,
    bands_of,
    config_of,
    encoded,
    scores_of,
    trained,
    write_points,
)
from tests.spark.nights import Nights, store

HISTORY, NEW = applicants(2500), applicants(600, seed=1)


def test_from_a_points_table_and_a_price_list_to_an_evaluation(cate, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    points = write_points(tmp_path)
    HISTORY.to_csv("history.csv", index=False)
    prices = {"product": list(PRICES), "price": list(PRICES.values()), "columns": list(COLUMNS.values())}
    pd.DataFrame(prices).to_csv("prices.csv", index=False)

    def draft(*argv):
        assert main(["init", *map(str, argv), "--prices", "prices.csv"]) == 0
        return yaml.safe_load(capsys.readouterr().out)

    assert set(draft(points)["observed"]) == {"age", "home"}
    assert draft("history.csv", "--score-column", "score")["bands"]["cutoffs"] == [HISTORY.score.median()]
    assert "--label" in cate("init", "history.csv", expect=2)
    config = draft("history.csv", "--scorecard", points, "--cutoff", 520)
    assert (config["id"], config["audit_only"], config["bands"]) == ("id", ["sex"], TWO_BANDS)
    (tmp_path / "config.json").write_text(json.dumps(config))

    inputs = "--config", "config.json", "--history", "history.csv"
    assert "2,500 rows" in cate("check", *inputs)
    assert "Of all records, at most 1% get" in cate("train", *inputs, "--model", "model")
    assert "Chance of" in cate("inspect", "--model", "model")
    printed = cate("evaluate", *inputs, "--output", "out", "--splits", 1, "--test-share", 0.4)
    assert "Cuts the data bill" in printed
    swept = pd.read_csv("out/results.csv").query("sweep == 'max_disagreement'").set_index("max_disagreement")
    assert swept.disagreement[0] == 0
    assert swept.spend[0.05] < swept.spend[0.01] <= swept.spend[0] < sum(PRICES.values())
    assert "Disagreement by sex" in (tmp_path / "out/report.html").read_text()
    assert "cannot keep" in cate("evaluate", *inputs, "--output", "out", "--methods", "cate", expect=2)

    (tmp_path / "points.csv").unlink()  # the model has its own copy
    replan = "replan", "--history", "history.csv", "--model", "model", "--set"
    assert "The least that can be certified" in cate(*replan, "budget.average=1", expect=3)
    cate(*replan, "incumbent.max_disagreement=0.03")
    described = json.loads(cate("inspect", "--model", "model", "--json"))["incumbent"]
    assert (described["max_disagreement"], described["certificate_uses"]) == (0.03, 2)


def test_no_record_is_final_off_the_certified_path(cate, tmp_path):
    """The bank is out for two nights, some orders fail until their retries run out, and some are no-hits."""
    bundle, rng = trained(HISTORY, config_of(write_points(tmp_path))), np.random.default_rng(0)
    nights = Nights(cate, store(bundle, tmp_path / "model"), tmp_path)
    fates = {name: rng.choice(["hit", "no_hit", "error"], len(NEW), p=[0.8, 0.1, 0.1]) for name in PRICES}
    truth = NEW.assign(**{c: NEW[c].where(fates[name] != "no_hit") for name, c in COLUMNS.items()})
    truth = truth.assign(score=scores_of(truth))
    certified = simulate(bundle.model, encoded(bundle.model, NEW))
    path = {name: certified.held[number] for number, name in enumerate(PRICES)}

    table = NEW[["id", "age", "home"]].assign(debt=np.nan, cash=np.nan, rent=np.nan)
    responses, seen, warnings = None, set(), ""
    for night in range(7):
        outage = ["rules.bank.available=false"] * (night in (1, 2))
        run = nights.score(table, "orders.retries=1", *outage, on=night, responses=responses)
        predictions = run.predictions.set_index("id").loc[NEW.id].reset_index()
        final, estimated = predictions.status == "final", predictions.decided_by == "estimate"
        right = predictions.decision == np.take(TWO_BANDS["labels"], bands_of(truth))
        unscorable = truth.score.isna()  # once bought: the table has no bin for that no-hit
        assert (right | unscorable)[final & ~estimated].all()
        assert not unscorable[predictions.decided_by == "incumbent"].any()
        assert (certified.decided_by[estimated] == ESTIMATED).all()
        assert (predictions.decision == np.take(TWO_BANDS["labels"], certified.decision))[estimated].all()
        for name, column in COLUMNS.items():
            assert table[column][estimated & path[name]].notna().all()
        assert (predictions.decided_by.notna() == final).all()
        assert predictions.decision[predictions.status == "incomplete"].isna().all()
        assert run.manifest["decisions"] == {
            d: (predictions.decision[final] == d).sum() for d in TWO_BANDS["labels"]
        }
        seen |= {*predictions.decided_by.dropna(), *predictions.status}
        warnings += " ".join(run.manifest["warnings"])

        orders = run.orders.assign(row=lambda orders: pd.Index(NEW.id).get_indexer(orders.id))
        responses = orders.assign(status=[fates[o.product][o.row] for o in orders.itertuples()])
        for name, hits in responses.query("status == 'hit'").groupby("product"):
            table.loc[hits.row, COLUMNS[name]] = NEW[COLUMNS[name]][hits.row]
        responses = responses[["order_id", "status"]] if len(responses) else None
    assert seen == {"incumbent", "bounds", "estimate", "final", "provisional", "incomplete"}
    assert "provisional" not in set(predictions.status)
    assert "'bureau' has no-hits tonight" in warnings
    assert "Drift" not in warnings
    assert "Final decisions" in (run.folder / "report.html").read_text()


def test_pyspark_ml_takes_a_column_of_scores(spark, tmp_path):
    keys = config_of()
    estimator = cate_spark.CateClassifier(
        bands=keys.pop("bands"), incumbent=keys.pop("incumbent"), config=keys
    )
    PipelineModel([estimator.fit(spark.createDataFrame(HISTORY))]).save(str(tmp_path / "saved"))
    (model,) = PipelineModel.load(str(tmp_path / "saved")).stages
    frame = NEW.assign(cash=NEW.cash.where(NEW.index % 2 == 0))
    scored = model.transform(spark.createDataFrame(frame)).toPandas().set_index("id").loc[NEW.id]
    local = model.to_local().predict(frame)
    assert scored.decision.tolist() == local.decision.tolist()
    assert scored.incumbent_score.tolist() == pytest.approx(local.incumbent_score.tolist())
    assert scored.incumbent_score[::2].tolist() == NEW.score[::2].tolist()
    assert scored[["probability", "prediction"]].isna().all(axis=None)
