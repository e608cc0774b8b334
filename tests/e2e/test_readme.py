"""Every command and code block of the README is run here."""

import re
import shlex
import shutil
from pathlib import Path

import pandas as pd
import pytest

from cate_spark.cli import demo_portfolio, main
from tests import scorecards
from tests.conftest import ROOT
from tests.e2e.test_platforms import checkout, run  # noqa: F401
from tests.policies import policies

README = (ROOT / "README.md").read_text(encoding="utf-8")
BLOCKS = re.findall(r"^```(\w+)\n(.*?)^```", README, re.MULTILINE | re.DOTALL)
DEMO_TABLE, FIRST_COMMANDS, OWN_DATA, CONFIG, PYTHON = (text for _, text in BLOCKS)


def run_commands(lines, capsys, more_config=""):
    for line in lines.splitlines():
        command, _, target = line.partition(" > ")
        launcher, *argv = shlex.split(command)
        assert (launcher, main(argv)) == ("./spark-submit.sh", 0)
        printed = capsys.readouterr().out
        if target:
            Path(target).write_text(printed + more_config, encoding="utf-8")


@pytest.mark.platform
def test_the_two_commands_work_and_the_demo_prints_the_table(checkout, tmp_path):  # noqa: F811
    demo, test = (shlex.split(line)[1:] for line in FIRST_COMMANDS.splitlines())
    printed = run(checkout / "spark-submit.sh", *demo, cwd=tmp_path).stdout
    assert all(line.strip() in printed for line in DEMO_TABLE.splitlines())

    (checkout / ".venv/requirements-dev.lock").write_bytes((ROOT / "conf/requirements-dev.lock").read_bytes())
    (tmp_path / "test_one.py").write_text("def test_one():\n    assert True\n")
    assert "1 passed" in run(checkout / "spark-submit.sh", *test, "test_one.py", cwd=tmp_path).stdout


def test_the_walk_through_on_ones_own_data(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    free, priced = (
        ["employment", "years_of_credit", "loan_amount"],
        ["bureau_score", "card_utilisation", "late_rent_payments"],
    )
    loans = demo_portfolio.credit_portfolio(1200).to_pandas()[["application_id", *free, *priced, "defaulted"]]
    loans["employment"] = loans["employment"].replace(loans["employment"].mode()[0], "None")
    loans.to_csv("loans.csv", index=False)
    loans[["application_id", *free]].head(50).to_csv("tonight.csv", index=False)
    pd.DataFrame({"column": priced, "price": [2, 1.5, 2.75]}).to_csv("prices.csv", index=False)

    run_commands(OWN_DATA, capsys, more_config="classifier: logistic\nclusters: 1\n")
    (night,) = Path("runs").glob("2*")
    assert len(pd.read_parquet(night / "predictions")) == 50
    assert Path("evaluation/report.html").exists()

    Path("small.yaml").write_text(CONFIG, encoding="utf-8")
    shutil.rmtree("model")
    quick = ["--set", "classifier=logistic", "--set", "clusters=1"]
    assert (
        main(["train", "--config", "small.yaml", "--history", "loans.csv", "--model", "model", *quick]) == 0
    )
    assert (
        main(["score", "--incoming", "tonight.csv", "--model", "model", "--output", "again", "--run-id", "a"])
        == 0
    )
    shown = []
    exec(PYTHON, {"print": shown.append})
    for table, name in zip(shown, ("plans", "predictions"), strict=True):
        scored = pd.read_parquet(f"again/a/{name}")[table.columns]
        assert len(table)
        assert sorted(map(tuple, table.values)) == sorted(map(tuple, scored.values))


def test_the_guide_takes_a_scorecard_to_a_first_night(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    scorecards.write_points(tmp_path)
    scorecards.applicants(1500).drop(columns="score").to_csv("applications.csv", index=False)
    scorecards.applicants(50, seed=1)[["id", "age", "home"]].to_csv("tonight.csv", index=False)
    pd.DataFrame({"column": ["debt", "cash", "rent"], "price": [3, 2, 1.5]}).to_csv("prices.csv", index=False)
    guide = (ROOT / "docs/scorecard.md").read_text(encoding="utf-8")
    run_commands(re.search(r"^```sh\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)[1], capsys)
    (night,) = Path("runs").glob("2*")
    assert set(pd.read_parquet(night / "predictions").status) == {"final", "provisional"}


def test_the_guide_takes_an_insurer_to_a_first_night(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    table = policies(2000, base=0.5).drop(columns="truth")
    table.to_csv("policies.csv", index=False)
    table[["id", "use", "colour"]].head(50).to_csv("quotes.csv", index=False)
    pd.DataFrame({"column": ["points", "power"], "price": [9, 2]}).to_csv("prices.csv", index=False)
    guide = (ROOT / "docs/insurance.md").read_text(encoding="utf-8")
    commands = re.search(r"^```sh\n(.*?)^```", guide, re.MULTILINE | re.DOTALL)[1]
    run_commands(commands, capsys, more_config="classifier: glm\nclusters: 1\n")
    (night,) = Path("runs").glob("2*")
    assert (pd.read_parquet(night / "predictions").pure_premium > 0).sum() == 50


def test_every_link_in_the_docs_leads_somewhere():
    for page in [ROOT / "README.md", *(ROOT / "docs").glob("*.md")]:
        for target in re.findall(r"\]\((?!http|#)([^)#]+)", page.read_text(encoding="utf-8")):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
