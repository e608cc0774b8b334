"""A newcomer's first commands: the demo, then their own export through init, train and score."""

import json
import re
import shlex
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import cate_spark
from cate_spark.cli import demo, demo_portfolio, main
from cate_spark.config_file.config import load_config
from cate_spark.data.encoder import Encoder
from cate_spark.data.label import Classes
from cate_spark.readers.tables import read_head
from cate_spark.storage.folder import Folder

QUICK = ("--set", "classifier=logistic", "--set", "clusters=1")


def test_the_demo_prints_what_its_files_bear_out(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "HISTORY_ROWS", 4000)
    monkeypatch.setattr(demo, "NEW_ROWS", 3000)
    folder = tmp_path / "my demo"
    assert main(["demo", "--full", "--output", folder]) == 0
    printed = capsys.readouterr().out
    rows = re.findall(r"^ +([A-Za-z ]+?) +([\d.]+) +([\d.]+) +([\d.]+) *$", printed, re.MULTILINE)
    spend, loss, total = ({row[0]: float(row[place]) for row in rows} for place in (1, 2, 3))
    assert (spend["Buy nothing"], spend["Buy everything"]) == (0, 15.30)
    assert total["Waterfall"] < total["One fixed basket"] < total["Buy nothing"]
    assert total["CATE"] < total["Buy everything"]
    assert total["Full history"] == total["Waterfall"]
    assert total["Its own purchases"] < total["Buy everything"]
    assert pd.read_csv(folder / "loop" / "monitoring" / "results.csv").records[0] == 3000

    nights = sorted((folder / "runs").glob("night-*"))
    orders = pd.concat(pd.read_parquet(night / "plans") for night in nights).query("action == 'order'")
    assert not orders.duplicated(["application_id", "product"]).any()
    assert "social_score" not in set(orders["product"])
    assert float(orders["cost"].sum()) / 3000 == pytest.approx(spend["Waterfall"], abs=0.005)

    truth = demo_portfolio.credit_portfolio(3000, seed=1, first_id=4001).to_pandas()
    predictions = pd.concat(pd.read_parquet(night / "predictions") for night in nights)
    final = predictions.query("status == 'final'").merge(truth, on="application_id")
    assert sorted(final["application_id"]) == sorted(truth["application_id"])
    wrong = (final["prediction"] != final["defaulted"]) * np.where(final["defaulted"], 0.60, 0.12)
    assert (wrong * final["loan_amount"]).mean() == pytest.approx(loss["Waterfall"], abs=0.005)

    assert cate_spark.load(folder / "model").plan(truth).empty
    pages = re.findall(r"  (/.*report\.html)$", printed, re.MULTILINE)
    assert [Path(page).is_file() for page in pages] == [True] * 4
    next_command = shlex.split(printed.splitlines()[-1])[1:]
    assert main([*next_command, "--splits", "1", "--no-sweep", *QUICK]) == 0


def test_the_demo_keeps_clear_of_a_folder_in_use(tmp_path):
    assert str(demo._empty_folder(Folder(tmp_path))) == str(tmp_path)
    (tmp_path / "config.yaml").write_text("mine")
    assert str(demo._empty_folder(Folder(tmp_path))) == str(tmp_path / "demo-2")
    (tmp_path / "demo-2").mkdir()
    assert str(demo._empty_folder(Folder(tmp_path))) == str(tmp_path / "demo-3")
    assert main(["demo", "--output", tmp_path / "config.yaml"]) == 2
    assert main(["demo", "--export", "--output", tmp_path]) == 0
    assert (tmp_path / "demo-3" / "vendors" / "bureau.csv").is_file()
    assert (tmp_path / "config.yaml").read_text() == "mine"


def test_an_export_goes_through_init_train_and_score_unedited(spark, tmp_path, capsys):
    export, config, model = tmp_path / "export.csv", tmp_path / "config.yaml", tmp_path / "model"
    frame = (
        demo_portfolio.credit_portfolio(1000).to_pandas().rename(columns={"loan_amount": "Prêt: montant #1"})
    )
    frame["defaulted"] += 1
    export.write_text("Loans, 2024\n\n" + frame.to_csv(sep=";", decimal=","), encoding="cp1252")

    assert main(["init", export, "--label", "Defaulted", "--set", "encoding=windows-1252"]) == 0
    config.write_text(capsys.readouterr().out, encoding="utf-8")
    shared = ("--config", config, "--model", model, *QUICK)
    assert main(["train", "--history", export, *shared]) == 0
    assert main(["score", "--incoming", export, "--output", tmp_path, "--run-id", "first", *shared]) == 0
    manifest = json.loads((tmp_path / "first" / "manifest.json").read_text(encoding="utf-8"))
    assert manifest["rows"]["predictions"] == 1000
    assert manifest["probability"]["mean"] == pytest.approx((frame["defaulted"] == 2).mean(), abs=0.03)


def test_a_catalog_table_gets_the_same_draft_as_its_file(spark, tmp_path, capsys):
    demo_portfolio.credit_portfolio(500).to_pandas().to_parquet(tmp_path / "loans.parquet")
    spark.read.parquet(str(tmp_path / "loans.parquet")).createOrReplaceTempView("loans_to_draft")
    drafts = []
    for location in (tmp_path / "loans.parquet", "table:loans_to_draft"):
        assert main(["init", location, "--label", "defaulted"]) == 0
        drafts.append([line for line in capsys.readouterr().out.splitlines() if not line.startswith("#")])
    assert drafts[0] == drafts[1]
    assert "id: application_id" in drafts[0]


@pytest.mark.parametrize(
    ("file", "label", "positive_share"),
    [
        ("german.csv", "class", 0.300),
        ("heloc_dataset_v1.xlsx", "RiskPerformance", 0.522),
        ("home_credit_tab_separated.csv", "TARGET", 0.077),
        ("taiwan_two_header_rows.csv", "default payment next month", 0.221),
        ("thomas_Loan_Data.csv", "BAD", 0.264),
    ],
)
def test_a_public_files_draft_reads_all_of_its_rows(
    public_data, tmp_path, capsys, file, label, positive_share
):
    location = str(public_data / "as_saved" / file)
    assert main(["init", location, "--label", label]) == 0
    (tmp_path / "config.yaml").write_text(capsys.readouterr().out, encoding="utf-8")
    config = load_config(str(tmp_path / "config.yaml"))
    spec = config.spec()
    table = read_head(location, config.operations.text, 50_000, spec.named_columns)
    cells = {name: table[name].combine_chunks() for name in spec.named_columns}
    assert not Encoder.fit(spec, cells).encode(cells)[1].reasons
    labels = Classes.fit(spec, cells[label].unique()).read(cells[label])
    assert labels.mean() == pytest.approx(positive_share, abs=0.001)
