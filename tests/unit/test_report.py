"""The pages and `inspect`, on small models that are trained with no JVM."""

import json
import math
import subprocess
import sys
from dataclasses import replace
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest

from cate_spark.cli import main
from cate_spark.cli.train import save_with_card, store_and_announce
from cate_spark.config.operations import Gates, Operations
from cate_spark.config_file.config import to_mapping
from cate_spark.evaluation import run
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.results import Estimate
from cate_spark.model.decide import simulate
from cate_spark.nightly.manifest import results
from cate_spark.nightly.stats import RunStats
from cate_spark.policy.policy import Branch, Choice, Node, Plan, Policy
from cate_spark.registry.store import ModelStore
from cate_spark.report import formats
from cate_spark.report.charts import Series, line_chart
from cate_spark.report.description import describe
from cate_spark.report.flow import flow_of
from cate_spark.report.night import night_page
from cate_spark.report.pages import evaluation_page, model_page
from cate_spark.report.verdict import answer, explanation
from cate_spark.training.pipeline import finish, fit_state
from tests.unit.test_evaluation import history_of

NAMES = ["<script>", "=1+1", "[red]", "$a$"]
CONFIG = {
    "label": "y",
    "observed": ["$a$", "amount"],
    "fees": {"<b>visit": 0.25},
    "products": {
        "<script>": {"price": 1, "columns": ["=1+1", "spare"], "fee": "<b>visit"},
        "[red]": {"price": 0.5, "columns": ["b"], "fee": "<b>visit"},
        "noise": {"price": 0.4, "columns": ["noise"]},
    },
    "audit_only": ["region"],
    "clusters": 2,
    "classifier": "logistic",
}
DECISION = {"false_negative": 30, "false_positive": 20}
EXPOSED = {"false_negative": 0.3, "false_positive": 0.2, "exposure": "amount"}


def portfolio(signal="by segment", size=1200):
    rng = np.random.default_rng(0)
    segment = rng.integers(2, size=size)
    a, b, spare, noise = rng.normal(size=(4, size))
    risk = {"by segment": np.where(segment, a, b), "both": a + b, "one": a, "none": 0 * a}[signal]
    risk = 3 * risk + rng.logistic(size=size)
    return {
        "y": (risk > 0).astype(int),
        "grade": np.array(["<i>low", "mid", "high"])[np.digitize(risk, [-1, 1])],
        "$a$": np.where(segment, "[/bold]", "</table>"),
        "amount": np.where(segment, 20, 200),
        "=1+1": a,
        "b": b,
        "spare": spare,
        "noise": noise,
        "region": np.where(segment, "<img src=x>", "north"),
    }


def train(signal="by segment", **overrides):
    state = fit_state(history_of(portfolio(signal), CONFIG, **overrides), Gates())
    return finish(state, state.spec), state.sample.batch


@pytest.fixture(scope="module")
def cate():
    return train()[0]


@pytest.fixture(scope="module")
def waterfall():
    return train("both", selector="waterfall", rounds=2, decision=EXPOSED)


class Page(HTMLParser):
    """What a reader sees. Making one asserts that the page is inert, offline and well nested."""

    VOID = frozenset({"meta"})
    FORBIDDEN = frozenset({"script", "img", "link", "iframe", "object"})

    def __init__(self, html):
        super().__init__()
        self.open, self.pieces, self.headline, self.own_words = [], [], "", set()
        self.feed(html)
        self.text = " ".join(" ".join(self.pieces).split())
        assert not self.open
        assert not {"None", "nan", "inf"} & self.own_words
        assert not any(word in html for word in ("url(", "@import", "http://", "https://"))

    def handle_starttag(self, tag, attrs):
        assert tag not in self.FORBIDDEN
        assert all(value.startswith("#") for name, value in attrs if name in ("href", "src"))
        self.open += [tag] * (tag not in self.VOID)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, data):
        if "style" not in self.open:
            self.pieces.append(data)
            self.own_words.update(() if "code" in self.open else data.split())  # a level may be "None"
        if "h1" in self.open:
            self.headline += data


def card_page(bundle):
    return Page(model_page(bundle.model, bundle.card))


def with_nodes(bundle, *nodes, **spec):
    model = replace(bundle.model, policy=Policy((Plan(nodes, 0.0, 0.0),), (1.0,), "money"))
    return replace(model, encoder=replace(model.encoder, spec=replace(model.spec, **spec)))


def test_each_cluster_is_described_with_its_own_product_and_the_reason(cate):
    model = describe(cate.model, cate.card)
    reasons = {}
    for cluster, each in zip(model.clusters, model.plans, strict=True):
        typical = {trait.column: trait.typical for trait in cluster.traits}
        reasons[typical["$a$"]] = [(pick.product, list(pick.columns)) for pick in each.picks]
    assert reasons == {"[/bold] (100%)": [("<script>", ["=1+1"])], "</table> (100%)": [("[red]", ["b"])]}
    assert sorted(each.steps[0].rules[0].cost for each in model.plans) == [0.75, 1.25]


def test_the_card_keeps_names_as_text(cate):
    page = card_page(cate)
    assert page.headline.endswith("against 2.15 to buy everything")
    assert "Products in use 2 of 3 on offer" in page.text
    assert all(name in page.text for name in [*NAMES, "<b>visit", "</table>"])


def test_the_card_says_what_was_fitted_on_a_sample(cate):
    assert "No sampling was needed" in card_page(cate).text
    card = replace(cate.card, rows=replace(cate.card.rows, sampled=500))
    assert "stratified sample of 500" in card_page(replace(cate, card=card)).text


def test_a_model_that_buys_nothing_says_so():
    assert card_page(train("none", clusters=1)[0]).headline.startswith("Buys nothing")


def test_several_classes_are_shown_by_name():
    text = card_page(train("one", label="grade", clusters=1)[0]).text
    assert "<i>low" in text
    assert "One plan for every record" in text
    assert "cut-off" not in text


def test_a_policy_that_costs_more_than_it_saves_says_so():
    bundle, _ = train(decision={"false_negative": 1, "false_positive": 1}, budget={"average": 10})
    assert "This policy does not pay for itself" in card_page(bundle).text


def test_following_the_printed_rules_by_hand_buys_what_the_scorer_buys(waterfall):
    bundle, batch = waterfall
    model, steps = bundle.model, describe(bundle.model, bundle.card).plans[0].steps
    assert {step.by for step in steps} >= {"exposure", "probability"}
    names = [product.name for product in model.spec.products]

    def probabilities(holding):
        held = np.repeat([[name in holding] for name in names], len(batch), axis=1)
        return 1 / (1 + np.exp(-model.classifier.logits(batch, held)[:, 0]))

    measures = [batch.exposure if s.by == "exposure" else probabilities(s.holding) for s in steps]
    bought = simulate(model, batch).held
    bills = model.prices.bill(bought) / 1e6
    for record in range(len(batch)):
        number, basket, bill = 1, set(), 0
        while number:
            assert set(steps[number - 1].holding) == basket
            value = measures[number - 1][record]
            (rule,) = (r for r in steps[number - 1].rules if (r.above or -1) < value <= (r.up_to or math.inf))
            number, basket, bill = rule.then, basket | set(rule.buy), bill + rule.cost
        assert basket == {name for name, held in zip(names, bought[:, record], strict=True) if held}
        assert bill == pytest.approx(bills[record])


def test_the_branches_and_the_drawing_add_up_to_the_plan(waterfall):
    bundle, _ = waterfall
    described = describe(bundle.model, bundle.card).plans[0]
    rules = [rule for step in described.steps for rule in step.rules]
    assert sum(rule.share for rule in rules if rule.then is None) == pytest.approx(1)
    assert sum(rule.share * rule.cost for rule in rules) == pytest.approx(described.spend)
    drawing = flow_of(described.steps)
    assert sum(block.spend for block in drawing.blocks) == pytest.approx(described.spend)
    first, second = ([b for b in drawing.blocks if b.x == x] for x in drawing.rounds.values())
    assert sum(block.share for block in first) == pytest.approx(1)
    assert sum(b.share for b in second) == pytest.approx(sum(b.share for b in first if b.buys))
    text = card_page(bundle).text
    assert "amount up to 20; nothing bought yet" in text
    assert "the cut-off is 40.0%" in text
    assert "expected to save, per 1,000 of amount" in text


def test_neighbouring_bands_with_one_choice_become_one_rule(cate):
    branches = (
        Branch((), 0.4),
        Branch((Choice((0, 1), 2.0),), 0.1),
        Branch((Choice((1, 0), 6.0), Choice((1,), 1.0)), 0.3),
        Branch((), 0.2),
    )
    model = with_nodes(cate, Node(branches, "score", (math.log(1 / 9), 0.0, math.log(3))))
    low, middle, high = describe(model, cate.card).plans[0].steps[0].rules
    assert (low.above, low.buy, high.up_to, high.buy) == (None, (), None, ())
    assert (middle.above, middle.up_to, middle.share, middle.gain) == pytest.approx((0.1, 0.75, 0.4, 5.0))
    assert (middle.buy, middle.cost, middle.fallbacks) == (("[red]", "<script>"), 1.75, (("[red]",),))


def test_money_that_an_average_budget_spends_at_a_loss_is_pointed_out():
    bundle, _ = train(decision=DECISION)
    branches = Branch((Choice((0,), 5.0),), 0.6), Branch((Choice((0,), 1.0),), 0.4)
    budget = replace(bundle.model.spec.budget, average=2_000_000)
    model = with_nodes(bundle, Node(branches, "score", (0.0,)), budget=budget)
    (note,) = describe(model, bundle.card).notes
    assert note.startswith("The last money does not pay for itself: 0.50 a record")


def test_the_ensemble_shows_its_selectors_parameters_and_search(cate, tmp_path, capsys):
    trials = [{"value": 1.0, "fitness": 0.7, "size": 2.0}, {"value": 5.0, "fitness": 0.6, "size": 1.0}]
    found = {
        "metric": "auc",
        "base_selectors": {"mrmr": {"columns": ["=1+1", "spare"], "ranked": True, "accuracy": 0.654}},
        "all_columns_accuracy": 0.612,
        "psi": 1.5,
        "tau": 2.0,
        "theta": 0.25,
        "fitness": 0.7,
        "effects": dict.fromkeys(("psi", "tau", "theta"), trials),
        "generations": [{"best": 0.7, "mean": 0.6}],
        "kept": ["=1+1"],
    }
    bundle = replace(cate, card=replace(cate.card, findings=({}, found, {})))
    text = card_page(bundle).text
    for words in ("Cluster 1 · fitness 0.700 at ψ = 1.5, τ = 2, θ = 0.25", "mRMR 0.654 2 =1+1, spare"):
        assert words in text
    assert text.count("columns kept: 1 to 2") == 3
    assert "Generation" in text
    store_and_announce(ModelStore(tmp_path), bundle, live=True)
    assert main(["inspect", "--model", tmp_path]) == 0
    assert "The ensemble in cluster 1: fitness 0.700" in capsys.readouterr().out


@pytest.fixture
def store(tmp_path, cate, waterfall):
    store = ModelStore(tmp_path / "my models")
    save_with_card(store, waterfall[0])
    store.promote(save_with_card(store, cate).name)
    return store


def test_a_release_stores_the_card_and_sums_it_up(cate, tmp_path, capsys):
    store_and_announce(ModelStore(tmp_path), cate, live=False)
    out, card = capsys.readouterr().out, tmp_path / cate.card.version / "report.html"
    for words in ("not live", "1,200 counted, 1,200 sampled", "<script> (", "2.15 for everything", str(card)):
        assert words in out
    assert Page(card.read_text(encoding="utf-8")).headline.startswith("Spends")


def test_inspect_explains_the_live_version_or_a_named_one(store, cate, waterfall, capsys):
    assert main(["inspect", "--model", store.folder]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in [*NAMES, "[/bold]", "Cluster 1", f"{cate.card.version} (live)"])
    assert main(["inspect", "--model", store.folder, "--model-version", waterfall[0].card.version]) == 0
    out = capsys.readouterr().out
    assert all(words in out for words in ["(not live)", "Step 2", "Probability", "[red]"])


def test_inspect_refuses_what_is_not_there(store, tmp_path, capsys):
    assert main(["inspect", "--model", tmp_path / "elsewhere"]) == 2
    assert main(["inspect", "--model", store.folder, "--model-version", "yesterday"]) == 2
    assert "has no version 'yesterday'" in capsys.readouterr().err


def test_inspect_prints_documented_json_without_spark_or_scikit_learn(store, cate):
    script = (
        "import sys; from cate_spark.cli import main; code = main(sys.argv[1:]);"
        "sys.exit(code or bool({'pyspark', 'sklearn'} & set(sys.modules)))"
    )
    root = Path(__file__).parents[2]
    command = [sys.executable, "-c", script, "inspect", "--json", "--model", str(store.folder)]
    found = json.loads(subprocess.run(command, cwd=root, check=True, capture_output=True).stdout)
    assert (found["version"], found["live"], len(found["versions"])) == (cate.card.version,) * 2 + (2,)
    assert found["products"][0]["columns"] == ["=1+1", "spare"]
    manual = (root / "docs/reference/commands.md").read_text(encoding="utf-8")
    first = found["plans"][0]
    step = first["steps"][0]
    for part in (found, found["products"][0], found["clusters"][0], first, step, step["rules"][0]):
        assert [key for key in part if f"`{key}`" not in manual] == []


def evaluate(monkeypatch, signal, sweeps=(), **overrides):
    history = history_of(portfolio(signal), CONFIG, **overrides)
    return run.evaluate(history, Gates(), Experiment(("observed", "everything", "cate"), sweeps, 1))


def test_the_evaluation_opens_with_money_and_its_interval(monkeypatch):
    evaluation = evaluate(monkeypatch, "by segment", ("per_record",), decision=DECISION)
    headline, sure = evaluation.findings.headline, Estimate(1.25, 0.5, 2.0)
    ahead = replace(
        headline, verdict="policy", unclear=None, everything=replace(headline.everything, saving=sure)
    )
    page = Page(evaluation_page(replace(evaluation, findings=replace(evaluation.findings, headline=ahead))))
    assert page.headline == "The policy saves 1.25 a record against buying everything"
    for words in ("(95% interval 0.50 to 2.00)", "As the budget per record rises", "<img src=x>", *NAMES):
        assert words in page.text

    behind = replace(
        ahead,
        everything=replace(headline.everything, saving=Estimate(-1.0, -2.5, 0.5)),
        fixed=replace(headline.fixed, saving=sure),
    )
    assert answer(behind) == "The policy saves 1.25 a record against the best fixed basket"
    assert (
        "no clear difference in cost: the estimated saving is -1.00 a record (95% interval -2.50"
        in explanation(behind)[0]
    )


@pytest.mark.parametrize(
    ("signal", "label", "headline"),
    [
        ("none", "y", "Inconclusive: nothing was found worth buying, but the test is too small to be sure"),
        ("one", "grade", "One fixed basket does as well as the policy"),
    ],
)
def test_the_evaluation_says_plainly_when_the_policy_is_not_needed(monkeypatch, signal, label, headline):
    assert Page(evaluation_page(evaluate(monkeypatch, signal, label=label))).headline == headline


def night(bundle, stats, cap=None, **others):
    manifest = {
        "run_id": "manual__<i>",
        "run_date": "2026-03-02",
        "dry_run": False,
        "model_version": bundle.card.version,
        "warnings": [],
        **results(stats, bundle.model, Operations(nightly_cap=cap), 0),
        "drift": {},
        "inputs": {"incoming": {"location": "tonight.csv"}, "responses": []},
        "config": to_mapping(bundle.model.spec, Operations()),
        "libraries": {},
    }
    return Page(night_page(manifest | others))


def test_the_night_shows_its_exact_bill_and_what_needs_attention(cate):
    stats = RunStats()
    stats.rows.update(accepted=2000, rejected=3)
    stats.predictions.update(probability=500, positive=400)
    stats.predictions[5] = stats.statuses["provisional"] = stats.clusters[0] = 2000
    stats.lines.update({("<script>", "order"): 1200, ("[red]", "deferred"): 800})
    stats.spend["<script>"] = 1_500_000_001
    stats.events["expired"], stats.amounts["expired"] = 2, -1_500_000
    stats.rejects["=1+1", "'<b>' is not a number"] = 3
    page = night(cate, stats, 2_000_000_000, warnings=["Mind <u>this"], drift={"$a$": 0.31}, dry_run=True)
    assert page.headline == "2,003 records, 1,200 orders, and a bill of 1,500.000001"
    for words in (
        "75.0% of 2,000.00",
        "put off 800",
        "2 -1.50",
        "Mind <u>this",
        "$a$ 0.310",
        "dry run",
        *NAMES,
    ):
        assert words in page.text


def test_a_long_tail_of_products_is_one_line_of_the_night(cate):
    bills = {f"p{index}": f"{index}.100000" for index in range(100)}
    quiet = results(RunStats(), cate.model, Operations(), 0)
    one_order = quiet["actions"] | {"order": 1}
    spend = quiet["spend"] | {"by_product": bills}
    page = night(
        cate, RunStats(), spend=spend, actions=one_order, actions_by_product=dict.fromkeys(bills, one_order)
    )
    assert "p85 1 85.10 85 other products 85 3,578.50" in page.text


@pytest.mark.parametrize("cap", [None, 0])
def test_an_empty_night(cate, cap):
    assert night(cate, RunStats(), cap).headline == "No records came in"


@pytest.mark.parametrize(
    ("share", "text"),
    [
        (0, "0%"),
        (1e-6, "<0.01%"),
        (0.004, "0.40%"),
        (0.25, "25.0%"),
        (0.99999, ">99.99%"),
        (1 - 1e-15, "100%"),
    ],
)
def test_a_share_is_never_rounded_to_none_or_all(share, text):
    assert formats.percent(share) == text


def test_charts_hold_their_points_between_distinct_ticks():
    rng = np.random.default_rng(0)
    for _ in range(300):
        centre, spread = rng.choice([0, -1, 1]) * 10.0 ** rng.integers(-3, 6), 10.0 ** rng.integers(-5, 6)
        points = (centre + spread * rng.normal(size=(rng.integers(1, 4), 2))).tolist()
        chart = line_chart([Series("a", [*points, (1, math.nan)], "c0")], "x", "y")
        assert len(chart.series[0].points) == len(points)
        for x, y in chart.series[0].points:
            assert chart.x.start <= x <= chart.x.end
            assert chart.y.end <= y <= chart.y.start
        for axis in (chart.x, chart.y):
            assert 2 <= len(set(axis.ticks.values())) == len(axis.ticks) <= 10
