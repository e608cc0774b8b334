"""The manual is true: its examples run and print what it shows, its reference is the code's, and its links lead on."""

import re
import shlex
from itertools import dropwhile
from pathlib import Path

import pandas as pd
import pytest
from markdown_it import MarkdownIt

from cate_spark.learners import CLASSIFIERS
from cate_spark.selection import SELECTORS
from tests.conftest import ROOT
from tests.e2e.test_platforms import checkout, run  # noqa: F401
from tests.interface import config_facts
from tests.manual import examples, reference
from tests.manual.method_options import OPTIONS
from tests.policies import policies

PAGES = sorted([*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")])
UPDATE = "Run `python -m tests.manual`."


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", (ROOT / page).read_text("utf-8"), re.M | re.S)


def follow(walk, folder, monkeypatch):
    monkeypatch.chdir(folder)
    for page in examples.WALKS[walk]:
        for commands, shown in examples.examples(page):
            printed = examples.run(commands)
            assert shown is None or examples.shape(printed) == examples.shape(shown), f"{page}: {UPDATE}"


def check_second_night(id_column, result):
    first, second = (pd.read_parquet(f"runs/2025-03-0{day}/predictions") for day in (3, 4))
    waiting = second[second[id_column].isin(first.query("status == 'provisional'")[id_column])]
    final = waiting.query("status == 'final'")
    assert len(final) > 50
    assert final[result].notna().all()
    assert waiting.products_used.ne("").all()


def test_the_tutorial_reaches_a_second_night(spark, tmp_path, monkeypatch):
    follow("lender", tmp_path, monkeypatch)
    check_second_night("application_id", "decision")

    Path("tonight.csv").write_bytes(Path("monday.csv").read_bytes())
    shown = []
    exec(blocks("docs/reference/python.md", "python")[0], {"print": shown.append})
    for table, name in zip(shown, ("plans", "predictions"), strict=True):
        scored = pd.read_parquet(f"runs/2025-03-03/{name}").dropna(subset="application_id")  # one was erased
        columns = ["application_id", "product" if name == "plans" else "probability"]
        assert len(scored.merge(table, on=columns)) == len(scored) > 0


def test_an_insurer_reaches_a_second_night(spark, tmp_path, monkeypatch):
    follow("insurer", tmp_path, monkeypatch)
    check_second_night("quote_id", "premium")
    examples.run(
        "cate-spark evaluate --config draft.yaml --history history.csv --output e --splits 1 --no-sweep"
    )
    assert pd.read_csv("e/results.csv").leakage.between(0, 0.02).all()


def test_a_scorecard_reaches_a_second_night_by_the_tutorials_last_steps(spark, tmp_path, monkeypatch):
    follow("scorecard", tmp_path, monkeypatch)
    steps = (commands for commands, _ in examples.examples("docs/tutorial.md"))
    for commands in dropwhile(lambda each: "answer_orders.py" not in each, steps):
        examples.run(commands)
    check_second_night("application_id", "decision")


def test_the_demo_prints_the_readmes_one_screen(spark, tmp_path, monkeypatch):
    follow("demo", tmp_path, monkeypatch)
    [(_, shown)] = examples.examples("README.md")
    assert len(shown.splitlines()) <= 24


def test_a_claim_frequency_reaches_a_first_night(spark, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    table = policies(2000, base=0.5).drop(columns="truth")
    table.to_csv("policies.csv", index=False)
    table[["id", "use", "colour"]].head(50).to_csv("quotes.csv", index=False)
    pd.DataFrame({"column": ["points", "power"], "price": [9, 2]}).to_csv("prices.csv", index=False)
    draft, rest = blocks("docs/guides/own-model.md", "sh")[-1].split("\n", 1)
    examples.run(f"{draft}\nprintf 'classifier: glm\\nclusters: 1\\n' >> motor.yaml\n{rest}")
    (night,) = Path("runs").glob("2*")
    assert (pd.read_parquet(night / "predictions").pure_premium > 0).sum() == 50


@pytest.mark.platform
def test_the_two_commands_work_through_the_launcher(checkout, tmp_path):  # noqa: F811
    demo, test = (shlex.split(line)[1:] for line in blocks("README.md", "console")[0].splitlines())
    [(_, shown)] = examples.examples("README.md")
    printed = run(checkout / "spark-submit.sh", *demo, cwd=tmp_path).stdout
    assert examples.shape(printed) == examples.shape(shown.replace("cate-spark ", "./spark-submit.sh "))

    (checkout / ".venv/requirements-dev.lock").write_bytes((ROOT / "conf/requirements-dev.lock").read_bytes())
    (tmp_path / "test_one.py").write_text("def test_one():\n    assert True\n")
    assert "1 passed" in run(checkout / "spark-submit.sh", *test, "test_one.py", cwd=tmp_path).stdout


def test_the_shape_of_output_ignores_its_numbers_but_not_its_words():
    shown = examples.shape("Version 20250214-091723-02a2\n  Bill  1,943.70 ───")
    assert examples.shape("Version 20261231-230529-d084\n  Bill -8.5 ─") == shown
    assert examples.shape("Version 20261231-230529-d084\n  Cost -8.5 ─") != shown


def test_the_generated_reference_is_up_to_date():
    assert [
        path for path, text in reference.pages().items() if (ROOT / path).read_text("utf-8") != text
    ] == [], UPDATE


def test_the_reference_describes_every_key_and_option():
    entries = [entry for own in reference.config_entries().values() for entry in own]
    for name, module in (SELECTORS | CLASSIFIERS).items():
        entries += [
            each._replace(key=f"{name}.{each.key}") for each in reference.option_entries(name, module)
        ]
    assert [entry.key for entry in entries if not entry.description] == []

    described = {re.sub(r"\.[A-Z]+|\[\]", "", entry.key): entry.description for entry in entries}
    assert set(OPTIONS) <= set(described)
    accepted = {fact.split()[2] for fact in config_facts() if fact.startswith("config key ")}
    # These have no field of their own: a section, an alias, a recorded name, and the keys that `publish` lists.
    others = {"label", "exposure", "reasons.decisions"}
    others |= {f"publish.{name}" for name in re.findall(r"`(\w+)`", described["publish"])}
    assert accepted - set(described) - others == set()


def anchors(page):
    tokens = MarkdownIt().parse(page.read_text("utf-8"))
    headings = (tokens[at + 1].content for at, token in enumerate(tokens) if token.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    for token in MarkdownIt().enable("table").parse(page.read_text("utf-8")):
        yield from filter(
            None, (each.attrGet("href") or each.attrGet("src") for each in token.children or ())
        )


def test_every_link_and_anchor_leads_somewhere_and_every_page_is_linked():
    reached, broken = set(), []
    for page in PAGES:
        for link in (link for link in links(page) if not link.startswith("https://")):
            path, _, anchor = link.partition("#")
            reached.add(target := (page.parent / path).resolve() if path else page)
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name} links to {link}")
    assert broken == []
    assert {path for path in (ROOT / "docs").rglob("*") if path.is_file()} - reached == set()


def test_every_page_that_the_code_names_exists():
    sources = [
        *(ROOT / "cate_spark").rglob("*.py"),
        *(ROOT / "jobs").rglob("*.py"),
        *(ROOT / "conf").iterdir(),
    ]
    named = {
        (path.name, page)
        for path in sources
        for page in re.findall(r"docs/\S+?\.md", path.read_text("utf-8"))
    }
    assert named
    assert {(source, page) for source, page in named if not (ROOT / page).exists()} == set()
