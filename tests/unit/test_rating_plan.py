"""A rating plan sets every premium exactly, and its leakage stays under the certified ceiling."""

import csv
import io
from dataclasses import replace
from datetime import date
from decimal import ROUND_HALF_UP, Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cate_spark
from cate_spark.cli import demo_insurer, main
from cate_spark.config.mapping import to_mapping
from cate_spark.config.operations import Explore, Gates, Operations, Orders, TextFormat
from cate_spark.config_file.config import Config, differences, load_config
from cate_spark.errors import BudgetError, ConfigError, DataError
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.run import evaluate
from cate_spark.model.certificate_check import CertificateCheck
from cate_spark.model.decide import simulate, starting_state
from cate_spark.model.model import FINAL, INCOMPLETE
from cate_spark.model.target import target_for
from cate_spark.policy.record_state import INELIGIBLE, UNAVAILABLE
from cate_spark.readers.points_table import RATING_PLAN, read_points_table
from cate_spark.report.pages import model_page
from cate_spark.report.presenter import presenter_for
from cate_spark.targets.rating_plan.betting import Ceiling
from cate_spark.targets.rating_plan.premiums import rounded_premiums
from cate_spark.targets.rating_plan.scoring import rater_of
from cate_spark.training.pipeline import train
from tests.conftest import ROOT
from tests.nights import night_in_process
from tests.spark.nights import store
from tests.support import cells_of, history_of
from tests.targets.rating_plan import config, records
from tests.unit.test_report import Page

REPORTS = {"flag": "has_violations", "mvr": "violations", "clue": "prior_claims", "vin": "title_brand"}
RELATIVITIES = {
    (f, level): Decimal(r) for f, level, r in list(csv.reader(io.StringIO(demo_insurer.RATING_PLAN)))[1:]
}
MVR = 1


def by_hand(quote, reports=REPORTS):
    """The example's premium in decimal arithmetic, with none of the product's code."""

    def count(value):
        return "missing" if pd.isna(value) else "2+" if value >= 2 else str(int(value))

    levels = {
        "age": "<25" if quote.age < 25 else "25-64" if quote.age < 65 else "65+",
        "territory": quote.territory,
        "vehicle_age": "0-3" if quote.vehicle_age < 4 else "4-11" if quote.vehicle_age < 12 else "12+",
        "violations": count(quote.violations if "mvr" in reports else quote.stated_violations),
        "prior_claims": count(quote.prior_claims) if "clue" in reports else "0",
        "title_brand": quote.title_brand if "vin" in reports else "clean",
    }
    premium = Decimal("412.1") * np.prod([RELATIVITIES[each] for each in levels.items()])
    return max(premium, Decimal(350)).quantize(Decimal("0.01"), ROUND_HALF_UP)


def full_premiums(quotes):
    return np.array([float(by_hand(quote)) for quote in quotes.itertuples()])


def trained(settings, history=None):
    return train(history_of(records(4000, 0) if history is None else history, settings), Gates())


def encoded(model, quotes):
    return model.encoder.encode(cells_of(quotes), history=True)[0]


@pytest.fixture(scope="module")
def bundle(tmp_path_factory):
    return trained(config(tmp_path_factory.mktemp("plan")))


def test_premiums_are_rounded_as_decimal_arithmetic_rounds_them():
    twentieths = np.random.default_rng(0).integers(14, 40, (2, 5000))
    exact = [Decimal("100.10") * int(a) * int(b) / 400 for a, b in twentieths.T]
    assert sum(each * 100 % 1 == Decimal("0.5") for each in exact) > 100
    expected = [float(max(each, Decimal(90)).quantize(Decimal("0.01"), ROUND_HALF_UP)) for each in exact]
    assert rounded_premiums(100.1, twentieths / 20, 90.0).tolist() == expected


def test_every_premium_is_the_tables_through_a_night_and_load(bundle, tmp_path):
    quotes, rng = records(600, 1), np.random.default_rng(0)
    incoming = quotes.copy()
    for product, column in REPORTS.items():
        holds = rng.random(len(quotes)) < 0.7
        incoming[column] = quotes[column].where(holds)
        incoming[f"{product}_status"] = pd.Series(np.where(quotes[column].isna(), "no_hit", "hit")).where(
            holds
        )
    night_in_process(tmp_path / "runs", bundle.model, bundle.card, "a", date(2025, 3, 1), pa.table(incoming))
    night = pd.read_parquet(tmp_path / "runs/a/predictions").sort_values("id")
    for found in night, cate_spark.load(store(bundle, tmp_path / "model")).predict(incoming):
        assert set(found.decided_by.dropna()) == {"incumbent", "defaults"}
        for quote, row in zip(quotes.itertuples(), found.itertuples(), strict=True):
            reports = row.products_used.split(",")
            assert row.premium == (by_hand(quote, reports) if row.status == "final" else None)
            assert (row.decided_by == "incumbent") == ({"mvr", "clue", "vin"} <= set(reports))


def test_a_final_quote_that_comes_again_keeps_its_premium(bundle, tmp_path):
    quotes = records(200, 1).dropna()
    free = quotes[["id", *bundle.model.spec.observed]].reset_index(drop=True)

    def night(day, **answers):
        arguments = bundle.model, bundle.card, f"n{day}", date(2025, 3, day), pa.table(free)
        night_in_process(
            tmp_path, *arguments, operations=Operations(orders=Orders(carry_open=True)), **answers
        )
        return [pd.read_parquet(tmp_path / f"n{day}/{name}") for name in ("plans", "predictions")]

    plans, first = night(1)
    for day in 2, 3:
        orders = plans[plans.action == "order"].merge(quotes, on="id").groupby("product", observed=True)
        files = {
            name: pa.table(own[["order_id", REPORTS[name]]].reset_index(drop=True)) for name, own in orders
        }
        plans, last = night(day, vendor_files=files)
    assert first.premium.isna().any()
    again = night(4)[1].sort_values("id")
    assert again.premium.tolist() == last.sort_values("id").premium.tolist()
    for quote, row in zip(quotes.itertuples(), again.itertuples(), strict=True):
        assert row.premium == by_hand(quote, row.products_used.split(","))


def test_with_cheapest_levels_nobody_is_overcharged_and_the_ceiling_holds(tmp_path):
    cheap = trained(config(tmp_path, if_not_ordered={}) | {"pricing": {"conversion": 0.001}})
    quotes = records(5000, 1)
    full = full_premiums(quotes)
    shortfalls = full - simulate(cheap.model, encoded(cheap.model, quotes)).outputs[:, 0]
    assert shortfalls.min() == 0
    assert 0.01 < shortfalls.sum() / full.sum() < 0.05
    assert cheap.card.certificate.leakage.stopped_by == "ceiling"


def test_the_ceiling_is_never_a_target_to_use_up(bundle, tmp_path):
    loose = trained(config(tmp_path, max_leakage=0.5))
    found, tight = (each.card.certificate.leakage for each in (loose, bundle))
    assert found.stopped_by == "money"
    assert found.net_saving == pytest.approx(tight.net_saving, abs=0.1)
    assert found.overall.leakage < 0.03


def test_a_flag_that_the_plan_does_not_rate_is_bought_to_route(bundle):
    flag, mvr, *_ = bundle.card.purchase_shares
    assert flag > 0.5 > mvr > 0


def test_a_conversion_column_orders_for_the_likely_quotes(tmp_path):
    def quotes(size, seed):
        return records(size, seed).assign(chance=np.where(np.arange(size) % 2, 0.9, 0.001))

    settings = config(tmp_path, max_leakage=0.2) | {"pricing": {"conversion": "chance"}}
    model = trained(settings, quotes(4000, 0)).model
    bills = model.prices.bill(simulate(model, encoded(model, quotes(1000, 1))).held)
    assert bills[::2].mean() < 0.1 * bills[1::2].mean()


def test_too_few_records_order_everything_and_say_how_many_are_needed(tmp_path):
    small = trained(config(tmp_path, max_leakage=0.01), records(500, 0))
    assert small.card.purchase_shares == pytest.approx((0, 1, 1, 1))
    assert small.card.certificate.is_exact
    assert any("the test needs" in note for note in small.card.notes)
    assert "Too little history" in Page(model_page(small.model, small.card)).text


def test_budgets_hold_or_are_refused(tmp_path):
    settings = config(tmp_path, max_leakage=0.2) | {"budget": {"average": 1.5}}
    found = trained(settings).card.certificate.leakage
    assert (found.overall.spend <= 1.5, found.stopped_by) == (True, "budget")
    with pytest.raises(BudgetError, match="rule out a certified leakage"):
        trained(config(tmp_path, max_leakage=0.03) | {"budget": {"per_record": 1}})


def test_a_failed_report_leaves_its_record_incomplete_and_a_forbidden_one_takes_its_default(bundle):
    model, quotes = bundle.model, records(500, 1)
    batch = encoded(model, quotes)
    wants = simulate(model, batch).held[MVR]

    def without_mvr(standing):
        start = starting_state(model.spec, batch)
        start.forbid(MVR, True, standing)
        return simulate(model, batch, start)

    assert wants.any()
    np.testing.assert_array_equal(without_mvr(UNAVAILABLE).status, np.where(wants, INCOMPLETE, FINAL))
    forbidden = without_mvr(INELIGIBLE)
    assert (forbidden.status == FINAL).all()
    for quote, held, premium in zip(
        quotes.itertuples(), forbidden.held.T, forbidden.outputs[:, 0], strict=True
    ):
        assert premium == float(by_hand(quote, np.array(list(REPORTS))[held].tolist()))


def test_a_history_may_lack_what_a_rule_forbade_and_nothing_else(tmp_path):
    history = records(4000, 0)
    allowed = history.territory != "rural"
    history = history.assign(prior_claims=history.prior_claims.where(allowed))
    history["clue_status"] = pd.Series("hit", history.index).where(allowed)
    with pytest.raises(DataError, match="'clue' was not bought"):
        trained(config(tmp_path), history)
    ruled = trained(config(tmp_path) | {"rules": {"clue": {"eligible": "territory <> 'rural'"}}}, history)
    found = ruled.card.certificate.leakage
    assert (ruled.card.rows.sampled, found.incomplete) == (4000, 0)
    assert found.net_saving > 0


def test_a_no_hit_that_the_plan_cannot_rate_gets_no_premium(tmp_path):
    settings = config(tmp_path)
    (tmp_path / "plan.csv").write_text(demo_insurer.RATING_PLAN.replace("violations,missing,1.10\n", ""))
    found, quotes = trained(settings), records(1000, 1)
    assert any("no level `missing` for 'violations'" in note for note in found.card.notes)
    final = simulate(found.model, encoded(found.model, quotes))
    np.testing.assert_array_equal(final.status == INCOMPLETE, final.held[MVR] & quotes.violations.isna())


def test_a_quote_beyond_the_tested_premiums_orders_every_report(tmp_path):
    history, quotes = records(5000, 0), records(500, 1)
    model = trained(config(tmp_path), history[history.age >= 25]).model
    batch = encoded(model, quotes)
    beyond = rater_of(model).highest_premiums(batch) > rater_of(model).premium_limit
    assert 0 < beyond.sum() <= (quotes.age < 25).sum()
    assert simulate(model, batch).held[1:, beyond].all()


def test_a_declared_value_with_no_level_is_rejected(bundle):
    quotes = records(3, 1).assign(stated_violations=[0, -4, None])
    batch, row_errors = bundle.model.encoder.encode(cells_of(quotes))
    assert row_errors.reasons == {1: ("stated_violations", "no bin of the rating plan covers -4.0")}
    assert batch.default_points[0, [0, 2]].tolist() == [1.0, 1.1]


@pytest.mark.parametrize(("size", "weighted"), [(1000, False), (20_000, False), (5000, True)])
def test_a_ceiling_just_under_the_true_leakage_seldom_passes_and_a_clear_one_does(size, weighted):
    rng, passes = np.random.default_rng(0), []
    for _ in range(200):
        # 4% of the quotes are mis-rated by half their premium. With weights, few of those are sampled.
        is_wrong = rng.random(size) < (0.01 / 0.97 if weighted else 0.04)
        premiums, weights = rng.uniform(200, 1000, size), np.where(is_wrong | (not weighted), 1, 0.25)
        ceilings = (Ceiling(limit, 500, 1000) for limit in (0.0199, 0.05))
        passes.append([each.holds(is_wrong * premiums / 2, premiums, weights, 0.95) for each in ceilings])
    just_under, clear = np.mean(passes, axis=0)
    assert just_under <= 0.05
    assert clear > 0.9


def test_the_nightly_check_seldom_fails_at_the_ceiling_and_soon_does_above_it():
    rng, ceiling = np.random.default_rng(0), Ceiling(0.02, 500, 1000)

    def fails(chance, nights):
        check = CertificateCheck()
        for _ in range(nights):
            premiums = rng.uniform(200, 1000, 100)
            logs = ceiling.log_winnings_against((rng.random(100) < chance) * premiums / 2, premiums)
            check = check.with_evidence(100, 0, logs.sum(axis=1)[None], np.array([[0.02]]))
        return check.failed

    assert np.mean([fails(0.04, 50) for _ in range(100)]) <= 0.05
    assert np.mean([fails(0.08, 10) for _ in range(100)]) > 0.9


@pytest.mark.parametrize("has_drifted", [False, True])
def test_explored_quotes_check_the_ceiling_and_a_failure_orders_every_report(bundle, tmp_path, has_drifted):
    quotes = records(1500, 1)
    if has_drifted:
        quotes = quotes.assign(title_brand="rebuilt")
    operations = Operations(explore=Explore(0.5), gates=Gates(dead_feeds="warn"))
    free = quotes[["id", *bundle.model.spec.observed]]

    def night(day, table):
        arguments = bundle.model, bundle.card, f"n{day}", date(2025, 3, day), pa.table(table)
        manifest = night_in_process(tmp_path, *arguments, operations=operations)
        return manifest, pd.read_parquet(tmp_path / f"n{day}/plans")

    _, plans = night(1, free)
    explored = quotes.id.isin(plans.id[plans.basis == "explore"])
    answered = quotes[explored].assign(**{f"{product}_status": "hit" for product in REPORTS})
    manifest, plans = night(2, pd.concat([answered, records(1600, 2)[1500:][list(free)]]))
    check = manifest["certificate"]
    assert (check["records"], check["failed"]) == (explored.sum(), has_drifted)
    assert check["sums"]["premium"] == pytest.approx(full_premiums(quotes[explored]).sum())
    assert any("orders every report" in warning for warning in manifest["warnings"]) == has_drifted
    assert ((plans["product"] == "mvr").sum() == 100) == has_drifted


def test_the_parts_of_a_premium_name_each_level_and_its_source(bundle):
    quote = records(1, 1).assign(
        age=70, stated_violations=3, violations=np.nan, prior_claims=1, title_brand=None
    )
    parts = target_for(bundle.model.spec).score_parts(bundle.model, cells_of(quote)).parts
    found = {part.variable: (part.level, part.amount, part.note) for part in parts}
    assert found["age"] == ("65+", 1.1, "the record")
    assert found["violations"] == ("2+", 1.55, "declared in stated_violations, without mvr")
    assert found["prior_claims"] == ("1", 1.25, "clue")
    assert found["title_brand"] == ("clean", 1.0, "the default level, without vin")
    premium = float(by_hand(next(quote.itertuples()), ["clue"]))
    assert np.prod([part.amount for part in parts]) == pytest.approx(premium, abs=0.005)


def test_the_card_opens_with_the_answer_and_words_the_rules(bundle):
    page, found = Page(model_page(bundle.model, bundle.card)), bundle.card.certificate.leakage
    assert page.headline.startswith(f"Saves {found.net_saving:.2f} a quote")
    for words in (
        "The bill goes from 14.00 to",
        "Money stopped",
        "is rated as declared in stated_violations",
        "Order flag",
    ):
        assert words in page.text
    slight = replace(found, missed=found.full_bill - found.overall.spend - 0.1)
    card = replace(bundle.card, certificate=replace(bundle.card.certificate, leakage=slight))
    assert presenter_for(bundle.model, card).headline().startswith("The saving is slight")


def test_bands_cut_the_premium_and_may_require_a_report(tmp_path):
    settings = config(tmp_path) | {
        "bands": {"labels": ["low", "high"], "cutoffs": [500]},
        "audit_only": ["sex"],
    }
    settings["products"]["vin"]["required_for"] = ["low"]
    history = history_of(records(4000, 0).assign(sex=np.tile(["f", "m"], 2000)), settings)
    evaluation = evaluate(history, Gates(), Experiment(("waterfall",), ("max_leakage",), splits=1))
    final = simulate(evaluation.model, encoded(evaluation.model, records(500, 1)))
    np.testing.assert_array_equal(final.decision, final.outputs[:, 0] >= 500)
    assert final.held[3, final.decision == 0].all()
    assert all(row.leakage <= row.max_leakage for row in evaluation.results)
    assert [len(audit.groups) for audit in evaluation.audits] == [2]


def test_past_premiums_must_be_reproduced(tmp_path):
    history = records(1000, 0)
    history["written"] = full_premiums(history).round()
    assert trained(config(tmp_path, score_column="written"), history).card.rows.sampled == 1000
    with pytest.raises(DataError, match="does not reproduce 'written'"):
        trained(config(tmp_path, score_column="written", base_rate=400), history)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"base_rate": None}, "base_rate: is needed"),
        ({"if_not_ordered": {"age": "65+"}}, "not a factor that comes with a report"),
        ({"if_not_ordered": {"title_brand": "clear"}}, "has no level 'clear'"),
        ({"if_not_ordered": {"violations": {"declared": "prior_claims"}}}, "is in a product"),
        ({"scorecard": "points.csv"}, "Keep one"),
        ({"max_disagreement": 0.05}, "give `max_leakage`"),
        ({"rating_plan": None, "scorecard": "points.csv"}, "rating_plan"),
    ],
)
def test_a_faulty_config_is_refused(tmp_path, changes, message):
    with pytest.raises(ConfigError, match=message):
        trained(config(tmp_path, **changes), records(300, 0))


def test_a_config_with_other_rates_differs_from_the_version(bundle, tmp_path):
    def changed(settings):
        return differences(Config(settings).training_spec(), bundle.model.spec).decisions

    assert changed(to_mapping(bundle.model.spec)) == []
    assert changed(config(tmp_path, base_rate=420)) == ["incumbent.base_rate"]
    settings = config(tmp_path)
    (tmp_path / "plan.csv").write_text(demo_insurer.RATING_PLAN.replace("1.55", "1.56"))
    assert changed(settings) == ["the rating plan"]


def read_plan(folder, text):
    (folder / "own.csv").write_text(text)
    return read_points_table(str(folder / "own.csv"), TextFormat(), {}, RATING_PLAN)


def test_tables_are_read_as_actuaries_keep_them(tmp_path):
    clean = read_plan(tmp_path, "variable,level,relativity\nBase rate,,412\nage,<25,1.6\nage,25+,1\n")
    assert (clean.base_points, [each.points for each in clean.variables[0].bins]) == (412, [1.6, 1])
    assert (
        read_plan(tmp_path, "Rating Factor;Level;Relativity\nBase rate;;412\nage;<25;1,60\n;25+;1,00\n")
        == clean
    )
    assert (
        read_plan(tmp_path, "Rates for 2025\n\nVariable,Level,Factor\nbase,,412\nage,<25,1.6\nage,25+,1\n")
        == clean
    )


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("use,work,0", "above zero"),
        ("use,work,-0.1", "above zero"),
        ("use,work,refer", "above zero"),
        ("use,work,1.1\nuse,Work,1.2", "overlap"),
        ("use,work,1.1\nuse,work,1.2", "overlap"),
        ('age,"[0, 30)",1.1\nage,"[25, inf)",1', "overlap"),
    ],
)
def test_impossible_relativities_and_overlapping_levels_are_refused(tmp_path, rows, message):
    with pytest.raises(ConfigError, match=message):
        read_plan(tmp_path, f"factor,level,relativity\n{rows}\n")


def test_overlapping_typed_ranges_and_percentages_are_refused(tmp_path):
    settings = config(tmp_path)
    (tmp_path / "plan.csv").write_text(demo_insurer.RATING_PLAN.replace("25-64", "20-64"))
    with pytest.raises((ConfigError, DataError), match="overlap"):
        trained(settings, records(300, 0))
    in_percent = pd.read_csv(io.StringIO(demo_insurer.RATING_PLAN)).eval("relativity = 100 * relativity")
    in_percent.to_csv(tmp_path / "plan.csv", index=False)
    with pytest.raises(DataError, match="look like percentages"):
        trained(settings, records(300, 0))


def test_init_drafts_a_config_that_trains(tmp_path, capsys):
    plan = config(tmp_path)["incumbent"]["rating_plan"]
    (tmp_path / "prices.csv").write_text("column,price\nviolations,9\nprior_claims,3.5\ntitle_brand,1.5\n")
    assert main(["init", plan, "--prices", str(tmp_path / "prices.csv"), "--base-rate", "412"]) == 0
    (tmp_path / "draft.yaml").write_text(capsys.readouterr().out)
    spec = trained(load_config(str(tmp_path / "draft.yaml")).document, records(500, 0)).model.spec
    assert (spec.observed, spec.incumbent.base_rate) == (("age", "territory", "vehicle_age"), 412)


def test_the_example_config_fits_its_plan(monkeypatch):
    monkeypatch.chdir(ROOT)
    history = demo_insurer.quotes(500, 0).to_pandas().assign(state="NY", has_licence=True)
    assert trained(load_config("conf/rating-plan.yaml").document, history).card.rows.sampled == 500
