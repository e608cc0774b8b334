"""One credit policy through every verb, and through the pyspark.ml model."""

import json

import pandas as pd

import cate_spark
from cate_spark import CateModel
from cate_spark.registry.store import ModelStore
from tests import scorecards
from tests.spark.nights import Nights
from tests.spark.test_record_life import answers
from tests.unit.test_overrides import FREE, MINOR, NO_FILE, WITHDRAWN, applicants


def test_every_entry_point_obeys_them(cate, spark, tmp_path):
    config = scorecards.config_of(
        scorecards.write_points(tmp_path), 0, rounds=1, reasons=2, keep_records=True
    )
    config["products"]["bureau"]["blank"] = "no_hit"
    del config["products"]["bank"]
    config["products"]["bureau"]["columns"] = ["debt", "cash"]
    points = pd.read_csv(tmp_path / "points.csv", keep_default_na=False)
    points.loc[len(points)] = "cash", "missing", 0
    points.to_csv(tmp_path / "points.csv", index=False)
    (file := tmp_path / "config.yaml").write_text(json.dumps(config | {"orders": {"carry_open": True}}))

    def people(size, seed):
        frame = applicants(size, seed).drop(columns="score")
        return frame.assign(cash=frame.cash.where(frame.debt.notna()))

    people(800, 0).rename(columns=str.upper).to_csv(history := tmp_path / "history.csv", index=False)
    model, policy = tmp_path / "model", ("--set", f"overrides={json.dumps([MINOR, NO_FILE, WITHDRAWN])}")
    shared = "--config", file, "--history", history
    cate("train", *shared, "--model", model)
    cate("replan", *shared, "--model", model, *policy)
    assert "refer where bureau_status = 'no_hit'" in " ".join(cate("inspect", "--model", model).split())
    printed = cate("evaluate", *shared, "--output", tmp_path / "case", "--splits", 1, "--no-sweep", *policy)
    assert "The override 'withdrawn' gives 'withdrawn'" in printed
    versions = ModelStore(model).versions()
    assert "not approved" in cate(
        "compare", *versions, *shared, "--model", model, "--output", tmp_path / "compared"
    )

    new, nights, keys = people(120, 1), Nights(cate, model, tmp_path), ("keep_records=true",)
    new[FREE[:3]].to_csv(lacking := tmp_path / "lacking.csv", index=False)
    assert "'withdrawn'" in cate("check", "--model", model, "--incoming", lacking, expect=3)
    first = nights.score(new[FREE], *keys)
    second = nights.score(new[FREE][:0], *keys, on=1, flags=answers(first, new, tmp_path, "answers"))
    finals = pd.concat([first.predictions, second.predictions]).query("status == 'final'").set_index("id")
    whole = new.assign(bureau_status=new.debt.isna().map({True: "no_hit", False: "hit"}))
    expected = cate_spark.load(model).predict(whole).set_index("id")
    has_file = new.set_index("id").debt.notna()
    assert set(expected.decision) == {"approve", "decline", "refer", "withdrawn"}
    # With its data in hand from the start, a record with no file meets that override before `withdrawn`.
    ids = expected.index[has_file | new.set_index("id").withdrawn.isna()]
    assert finals.decision[ids].to_dict() == expected.decision[ids].to_dict()
    scored = CateModel.from_folder(model).transform(
        spark.createDataFrame(whole.assign(withdrawn=whole.withdrawn.notna()))
    )
    columns = ["decision", "decided_by", "reason_1"]
    assert scored.toPandas().set_index("id")[columns].fillna("").equals(expected[columns].fillna(""))

    referred = finals.index[finals.decision == "refer"][0]
    story = " ".join(cate("explain", referred, "--runs", nights.output, "--model", model).split())
    assert all(
        words in story for words in ("Final: refer, by an override", "bureau_status = 'no_hit' was true")
    )
    assert "where <code>withdrawn</code>" in (first.folder / "report.html").read_text()
    approved = new[new.id.isin(finals.index[finals.decision == "approve"])][FREE].assign(withdrawn=True)
    assert set(nights.score(approved, on=2).predictions.decision) == {"withdrawn"}
    cate("monitor", "--runs", nights.output, "--output", tmp_path / "monitor")
    assert "withdrawn" in (tmp_path / "monitor/report.html").read_text()
