"""A record through time, by the command line: bad files, corrections, returns, new versions, `explain` and `erase`."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.parquet as pq
import pytest

from tests import scorecards
from tests.simulation import crashing
from tests.spark.nights import Nights, store
from tests.spark.test_vendors import counts, sent
from tests.support import PLANTED, bundle_of, planted, state_of

FREE, CARRY, KEEP = ["id", "age", "home"], "orders.carry_open=true", "keep_records=true"
PRODUCTS = {
    "bureau": {"price": 3, "columns": ["debt", "cash"], "blank": "no_hit"},
    "second": {"price": 4, "backs_up": "bureau"},
    "landlord": {"price": 1, "columns": ["rent"]},
}
EXACT = {"limit": 0, "rounds": 1, "products": PRODUCTS, "reasons": {"top": 2, "for": ["decline"]}}


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Returns a function that trains an exact scorecard. In its history, the bureau lacks a fifth of the records."""
    folder, history = tmp_path_factory.mktemp("points"), scorecards.applicants(1500).drop(columns="score")
    points = pd.read_csv(scorecards.write_points(folder), keep_default_na=False)
    points.loc[len(points)] = "cash", "missing", 0
    history.loc[::5, ["debt", "cash"]] = np.nan

    def trained(without=(), renamed=None, is_whole=False, **keys):
        table = (
            points[: len(points) - is_whole]
            .query("variable not in @without")
            .replace({"variable": renamed or {}})
        )
        table.to_csv(path := folder / f"{len(list(folder.iterdir()))}.csv", index=False)
        return scorecards.trained(
            (history.dropna() if is_whole else history).rename(columns=renamed or {}),
            scorecards.config_of(str(path), **EXACT | keys),
        )

    return trained


@pytest.fixture(scope="module")
def bundle(train):
    return train()


@pytest.fixture
def nights(cate, bundle, tmp_path):
    return Nights(cate, store(bundle, tmp_path / "model"), tmp_path)


def answers(run, people, folder, name, **changes):
    """Sends each vendor's file for a run's orders, and returns the flags that give them to a night."""
    orders = run.orders.merge(people.assign(**changes), on="id")
    columns = {"bureau": ["debt", "cash"], "landlord": ["rent"]}
    return sent(folder, name, **{p: own[["order_id", *columns[p]]] for p, own in orders.groupby("product")})


def decisions(run):
    return run.predictions.set_index("id").decision.dropna().to_dict()


def true_decisions(people, ids):
    approved = (
        scorecards.scores_of(people.set_index("id").loc[list(ids)]) >= scorecards.TWO_BANDS["cutoffs"][0]
    )
    return approved.map({True: "approve", False: "decline"}).to_dict()


def test_one_bad_file_trips_the_gate_behind_a_good_one(nights, tmp_path):
    people = scorecards.applicants(200, 1)
    first = nights.score(people[FREE], CARRY)
    answers(first, people[:100], tmp_path, "good")
    flags = ["--vendor-file", f"bureau={tmp_path}/bureau/*.csv"]
    for changes, words in [
        ({"debt": None}, "Dead feed in the file bad.csv of 'bureau': 'debt' had values"),
        ({"debt": None, "cash": None}, "Dead feed in the file bad.csv"),
        ({"cash": people.cash[100:] * 1000}, "bad.csv of 'bureau': 'cash' has changed its scale"),
    ]:
        answers(first, people[100:], tmp_path, "bad", **changes)
        assert words in nights.score(people[FREE][:0], CARRY, on=1, flags=flags, expect=3).printed


@pytest.mark.parametrize("keeps_records", [True, False])
def test_a_correction_replaces_answers_at_no_charge(cate, bundle, tmp_path, way, keeps_records):
    nights, people = (
        Nights(cate, store(bundle, tmp_path / "model"), tmp_path, way),
        scorecards.applicants(120, 1),
    )
    keys, nobody = (CARRY, f"keep_records={keeps_records}"), people[FREE][:0]
    first = nights.score(people[FREE], *keys)
    bad = answers(first, people, tmp_path, "bad", debt=-people.debt)
    wrong = decisions(nights.score(nobody, *keys, on=1, flags=bad))
    assert wrong != true_decisions(people, wrong)

    good = answers(first, people, tmp_path, "good")[:2]
    assert "--correction" in nights.score(nobody, *keys, on=2, flags=good).printed
    run = nights.score(nobody, *keys, on=3, flags=["--correction", good[1], *bad])
    assert (run.manifest["spend"]["ledger_change"], set(run.ledger.event)) == ("0.000000", {"corrected"})
    assert counts(run, "bureau") == {"corrected": len(wrong), "repeated": len(wrong)}
    assert run.manifest["corrections"]["to_send_again"] == len(wrong) * (not keeps_records)
    if not keeps_records:
        assert set(nights.score(people[FREE], *keys, on=4).predictions.query("id in @wrong").status) == {
            "incomplete"
        }
        run = nights.score(people[FREE], *keys, on=5, flags=["--correction", good[1], *bad])
    assert {id_: decisions(run)[id_] for id_ in wrong} == true_decisions(people, wrong)
    if keeps_records and not way:
        cate("collect", "--runs", nights.output, "--output", tmp_path / "history")
        history = pd.read_parquet(tmp_path / "history").set_index("id").loc[list(wrong)]
        assert history.debt.to_dict() == people.set_index("id").debt[list(wrong)].to_dict()
        cate("monitor", "--runs", nights.output, "--output", tmp_path / "monitor")
        invoice = pd.read_csv(tmp_path / "monitor/invoices.csv").set_index("product").loc["bureau"]
        assert (invoice.orders, invoice.hits, invoice.amount) == (len(wrong), len(wrong), 3 * len(wrong))


@pytest.mark.parametrize("keeps_records", [True, False])
def test_bad_values_that_stay_in_a_joined_table_are_not_scored_after_their_correction(
    nights, tmp_path, keeps_records
):
    people, keys = scorecards.applicants(80, 1), (f"keep_records={keeps_records}",)
    first = nights.score(people[FREE], *keys)
    right = people[people.id.isin(first.orders.query("product == 'bureau'").id)].drop(columns="score")
    right = right.assign(rent=right.rent.where(right.id.isin(first.orders.query("product == 'landlord'").id)))
    bad = right.assign(debt=-right.debt)
    assert decisions(nights.score(bad, *keys, on=1)) != true_decisions(people, right.id)
    correction = ["--correction", answers(first, people, tmp_path, "good")[1]]
    assert decisions(nights.score(bad, *keys, on=2, flags=correction)) == true_decisions(people, right.id)

    for day, table in [(3, bad), (4, bad.assign(age=bad.age + 1e-6)), (90, bad)]:
        run = nights.score(table, *keys, on=day)
        assert f"{len(bad)} incoming rows have a vendor's values that differ" in run.printed
        assert decisions(run) == true_decisions(people, decisions(run))
        assert len(decisions(run)) == len(bad) or day > 3 + keeps_records
        assert run.orders.query("product != 'landlord'").empty
    right.to_csv(as_text := tmp_path / "right.csv", index=False)
    run = nights.score(as_text, *keys, on=91)
    assert decisions(run) == true_decisions(people, right.id)
    assert "differ from its correction" not in run.printed


def test_an_unanswered_backup_order_does_not_let_corrected_values_back_in(nights, tmp_path):
    people = scorecards.applicants(40, 1).drop(columns="score")
    first = nights.score(people[[*FREE, "rent"]])
    people = people[people.id.isin(first.orders.id)]
    down = nights.score(people[[*FREE, "rent"]], "rules.bureau.available=false", on=8)
    assert set(down.orders["product"]) == {"second"}
    bad = people.assign(debt=-people.debt, bureau_status="hit")
    nights.score(bad, on=9)
    nights.score(bad[:0], on=10, flags=["--correction", answers(first, people, tmp_path, "good")[1]])
    run = nights.score(bad, on=11)
    assert f"{len(bad)} incoming rows have a vendor's values that differ" in run.printed
    assert decisions(run) == true_decisions(people, decisions(run))


@pytest.mark.parametrize("day_of_outage", [0, 8])
def test_corrected_values_are_set_aside_when_the_backup_has_a_hit_too(nights, tmp_path, day_of_outage):
    people, runs = scorecards.applicants(40, 1).drop(columns="score"), {}
    for day in (0, 8):
        keys = "orders.retries=0", f"rules.bureau.available={day != day_of_outage}"
        run = nights.score(people[[*FREE, "rent"]], *keys, on=day)
        runs[run.orders["product"].iloc[0]], people = run, people[people.id.isin(run.orders.id)]
    assert runs.keys() == {"bureau", "second"}
    bad = people.assign(debt=-people.debt, bureau_status="hit", second_status="hit")
    nights.score(bad, on=9)
    nights.score(bad[:0], on=10, flags=["--correction", answers(runs["bureau"], people, tmp_path, "good")[1]])
    run = nights.score(bad, on=11)
    assert (set(run.predictions.status), len(run.orders)) == ({"incomplete"}, 0)


def test_values_that_are_corrected_to_a_no_hit_are_not_the_backups_answer(nights, tmp_path):
    people, keys = scorecards.applicants(30, 1).drop(columns="score"), ("gates.dead_feeds=warn",)
    first = nights.score(people[[*FREE, "rent"]])
    people = people[people.id.isin(first.orders.id)]
    bad = people.assign(debt=-people.debt)
    nights.score(bad, on=1)
    correction = ["--correction", answers(first, people, tmp_path, "empty", debt=None, cash=None)[1]]
    assert set(nights.score(bad, *keys, on=2, flags=correction).orders["product"]) == {"second"}
    waiting = nights.score(bad, *keys, on=3)
    assert (set(waiting.plans.action), decisions(waiting)) == ({"pending"}, {})
    assert decisions(nights.score(people, *keys, on=4)) == true_decisions(people, people.id)


@pytest.mark.parametrize("bad_name", ["bad", "renamed"])
def test_a_correction_stands_under_a_version_that_reads_other_columns(nights, train, tmp_path, bad_name):
    people = scorecards.applicants(60, 1)
    first = nights.score(people[FREE])
    bad = answers(first, people, tmp_path, "bad", debt=-people.debt)
    nights.score(people[FREE], on=1, flags=bad)
    good = answers(first, people, tmp_path, "right")
    nights.score(people[FREE], on=1, flags=["--correction", good[1], *bad])

    narrow = PRODUCTS | {"bureau": PRODUCTS["bureau"] | {"columns": ["debt"]}}
    store(train(without=["cash"], products=narrow), nights.model)
    assert nights.score(people[FREE], KEEP, on=2, flags=bad).records.debt.isna().all()
    bad = answers(first, people, tmp_path, bad_name, debt=-people.debt)
    run = nights.score(people[FREE], KEEP, on=2, flags=[*bad, *good[:2]])
    scored = run.records.dropna(subset="debt").set_index("id").debt
    assert len(scored) > 20
    assert scored.to_dict() == people.set_index("id").debt[scored.index].to_dict()


@pytest.mark.parametrize("given", [["first", "second"], ["first"]])
def test_the_later_of_two_corrections_on_one_date_stands_under_other_columns(nights, train, tmp_path, given):
    people = scorecards.applicants(60, 1)
    first = nights.score(people[FREE])
    bad = answers(first, people, tmp_path, "bad", debt=-people.debt)
    nights.score(people[FREE], on=1, flags=bad)
    files = {
        name: answers(first, people, tmp_path, name, debt=people.debt + error)[1]
        for name, error in [("first", 0.25), ("second", 0)]
    }
    for file in files.values():
        nights.score(people[FREE], on=2, flags=["--correction", file, *bad])

    narrow = PRODUCTS | {"bureau": PRODUCTS["bureau"] | {"columns": ["debt"]}}
    store(train(without=["cash"], products=narrow), nights.model)
    flags = [*bad[2:], *(flag for name in given for flag in ("--vendor-file", files[name]))]
    run = nights.score(people[FREE], KEEP, "gates.max_missing_share=1", on=3, flags=flags)
    scored = run.records.dropna(subset="debt").set_index("id").debt
    assert (len(scored) > 20) == ("second" in given)
    assert scored.to_dict() == people.set_index("id").debt[scored.index].to_dict()


@pytest.mark.parametrize("keys", [(KEEP,), ()])
def test_a_kept_row_is_not_recalled_once_its_record_was_scored_with_other_inputs(nights, tmp_path, keys):
    """On the second date the records come older, and are not kept: they await the landlord, or the run keeps none."""
    people, rule = scorecards.applicants(40, 1), "rules.landlord={eligible: age > 5, required: age > 5}"
    first = nights.score(people[FREE], KEEP, rule)
    bad = answers(first, people, tmp_path, "bad", debt=-people.debt)
    assert len(nights.score(people[FREE], KEEP, rule, on=1, flags=bad).records) == len(people)
    cap = "budget.nightly=0.01"  # so that no new order shows the kept rows to be old
    older = nights.score(people[FREE].assign(age=9), *keys, rule, cap, on=2, flags=bad).predictions
    outdated = older.id[(older.status == "provisional") | (not keys)]
    assert outdated.isin(first.orders.query("product == 'bureau'").id).any()

    good = answers(first, people, tmp_path, "good")[1]
    run = nights.score(people[FREE][:0], KEEP, rule, cap, on=3, flags=["--correction", good])
    assert not run.predictions.id.isin(outdated).any()
    assert run.manifest["corrections"]["to_send_again"]


def test_a_no_hit_that_is_stated_again_under_other_columns_is_no_correction(nights, train, tmp_path):
    people = scorecards.applicants(20, 1)
    first = nights.score(people[FREE], CARRY)
    no_hits = answers(first, people, tmp_path, "empty", debt=None, cash=None, rent=people.rent)
    nights.score(people[FREE][:0], CARRY, "gates.dead_feeds=warn", on=1, flags=no_hits)
    narrow = PRODUCTS | {"bureau": PRODUCTS["bureau"] | {"columns": ["debt"]}}
    store(train(without=["cash"], products=narrow), nights.model)
    run = nights.score(
        people[FREE][:0], CARRY, "gates.dead_feeds=warn", on=2, flags=["--correction", no_hits[1]]
    )
    assert counts(run, "bureau").keys() == {"repeated"}


def test_a_correction_is_scored_with_the_inputs_that_the_record_last_came_with(nights, tmp_path):
    keys = CARRY, KEEP, "overrides=[{when: age > 90, decision: withdrawn}]"
    people = scorecards.applicants(20, 1)
    first = nights.score(people[[*FREE, "rent"]], *keys)
    people, nobody = people[people.id.isin(first.orders.id)], people[FREE][:0]
    assert set(decisions(nights.score(people[[*FREE, "rent"]].assign(age=99), *keys, on=1)).values()) == {
        "withdrawn"
    }
    nights.score(nobody, *keys, on=2, flags=answers(first, people, tmp_path, "bad", debt=-people.debt))
    assert set(nights.score(people[FREE], *keys, on=3).predictions.status) == {"incomplete"}
    run = nights.score(
        nobody, *keys, on=4, flags=["--correction", answers(first, people, tmp_path, "good")[1]]
    )
    assert decisions(run) == true_decisions(people, people.id)


@pytest.mark.parametrize("backup_status", [{}, {"second_status": None}])
def test_a_code_that_comes_with_a_no_hit_is_not_the_backups_answer(nights, backup_status):
    people = scorecards.applicants(30, 1).drop(columns="score")
    people = people[people.id.isin(nights.score(people[[*FREE, "rent"]]).orders.id)]
    coded = people.assign(debt=0.0, cash=0.0, bureau_status="no_hit", **backup_status)
    assert set(nights.score(coded, on=1).orders["product"]) == {"second"}
    waiting = nights.score(coded, on=2)
    assert (set(waiting.plans.action), len(waiting.ledger), decisions(waiting)) == ({"pending"}, 0, {})
    answered = nights.score(
        people.assign(bureau_status="no_hit", **dict.fromkeys(backup_status, "hit")), on=3
    )
    assert set(map(tuple, answered.ledger[["product", "event"]].values)) == {("second", "hit")}
    assert decisions(answered) == true_decisions(people, people.id)


@pytest.mark.parametrize("keeps_records", [True, False])
def test_final_is_final(nights, train, tmp_path, keeps_records):
    people, keys = scorecards.applicants(60, 1), (CARRY, f"keep_records={keeps_records}")
    first = nights.score(people[FREE], *keys)
    closing = nights.score(people[FREE][:0], *keys, on=1, flags=answers(first, people, tmp_path, "1"))
    people = people[people.id.isin(closing.predictions.id)]
    people.astype(str)[FREE].to_csv(again := tmp_path / "again.csv", index=False)
    store(train(bands=scorecards.TWO_BANDS | {"cutoffs": [480]}), nights.model)
    run = nights.score(again, *keys, on=2)
    frames = (
        each.predictions.drop(columns=["run_id", "run_date"]).sort_values("id", ignore_index=True)
        for each in (run, closing)
    )
    pd.testing.assert_frame_equal(*frames)
    assert (run.manifest["rows"]["kept"], run.manifest["statuses"]["final"], len(run.plans)) == (
        len(people),
        len(people),
        0,
    )

    run = nights.score(people[FREE].assign(age=people.age + 1), *keys, on=3)
    assert run.orders.empty
    if keeps_records:
        scores = scorecards.scores_of(people.assign(age=people.age + 1).set_index("id"))
        assert decisions(run) == (scores >= 480).map({True: "approve", False: "decline"}).to_dict()
    else:
        assert set(run.predictions.status) == {"incomplete"}


def test_a_column_that_an_answer_lacked_is_unknown_until_it_comes(nights, train, bundle, tmp_path):
    narrow = PRODUCTS | {"bureau": PRODUCTS["bureau"] | {"columns": ["debt"]}}
    store(train(without=["cash"], products=narrow), nights.model)
    people, nobody = scorecards.applicants(80, 1), scorecards.applicants(1)[FREE][:0]
    first = nights.score(people[FREE], CARRY)
    rows = first.orders.query("product == 'bureau'").merge(people, on="id")
    old = sent(tmp_path, "old", bureau=rows[["order_id", "debt"]])
    waiting = set(nights.score(nobody, CARRY, on=1, flags=old).predictions.query("status != 'final'").id)
    store(train(), nights.model)
    landlord = answers(first, people, tmp_path, "new")[2:]
    run = nights.score(nobody, CARRY, on=2, flags=[*old, *landlord])
    assert "lack 'cash'" in run.printed
    assert "incumbent" not in set(run.predictions.decided_by)
    assert run.orders.query("product != 'landlord'").empty
    assert decisions(run) == true_decisions(people, decisions(run))
    last = nights.score(nobody, CARRY, on=3, flags=["--vendor-file", f"bureau={tmp_path}/bureau/*.csv"])
    assert decisions(run) | decisions(last) == true_decisions(people, waiting)


def test_an_unanswered_order_of_the_backup_does_not_vouch_for_a_column_that_a_late_answer_lacks(
    nights, train
):
    narrow = PRODUCTS | {"bureau": PRODUCTS["bureau"] | {"columns": ["debt"]}}
    store(train(without=["cash"], products=narrow), nights.model)
    people = scorecards.applicants(40, 1).assign(cash=np.nan)
    buyers = people[people.id.isin(nights.score(people[[*FREE, "rent"]]).orders.id)]
    store(train(), nights.model)
    down = nights.score(buyers[[*FREE, "rent"]], "rules.bureau.available=false", on=8)
    assert set(down.orders["product"]) == {"second"}
    run = nights.score(buyers.assign(bureau_status="hit"), on=9)
    assert "lack 'cash'" in run.printed
    assert "incumbent" not in set(run.predictions.decided_by)


def test_an_answer_that_comes_after_a_record_gave_up_on_it_does_not_reopen_it(cate, tmp_path):
    config = PLANTED | {"costs": {"signal0": 1}, "clusters": 1}
    nights = Nights(cate, store(bundle_of(state_of(planted(1000), config)), tmp_path / "model"), tmp_path)
    people, keys = planted(10, seed=1)[["id", "income", "age"]], (CARRY, "orders.retries=0")
    late = nights.score(people, *keys).orders[["order_id"]].assign(signal0=1.0)
    closing = nights.score(people[:0], *keys, on=8).predictions.set_index("id")
    nights.score(people[:0], *keys, on=9, flags=sent(tmp_path, "late", signal0=late))
    again = nights.score(people, *keys, on=10).predictions.set_index("id")
    assert (len(late), set(again.status)) == (10, {"final"})
    assert again.probability.to_dict() == closing.probability.to_dict()


def test_a_bill_that_grows_only_by_carried_records_later_rounds_gets_no_warning(nights, train, tmp_path):
    store(train(rounds=2, products=PRODUCTS | {"landlord": {"price": 9, "columns": ["rent"]}}), nights.model)
    people = scorecards.applicants(1400, 1)
    first = nights.score(people[FREE][:200], CARRY)
    second = nights.score(people[FREE][200:400], CARRY, on=1, flags=answers(first, people, tmp_path, "1"))
    assert float(second.manifest["spend"]["total"]) > 1.5 * float(first.manifest["spend"]["total"])
    assert "The spend is" not in second.printed
    assert "The spend is" in nights.score(people[FREE][400:], CARRY, on=2).printed


def test_a_new_free_column_holds_carried_records_until_they_come_again(nights, train):
    people = scorecards.applicants(30, 1)
    store(train(without=["age"], observed=["home"]), nights.model)
    waiting = set(nights.score(people[FREE], CARRY).orders.id)
    store(train(), nights.model)
    for night in (1, 2):
        run = nights.score(people[FREE][:0], CARRY, on=night)
        assert (set(run.predictions.id), set(run.predictions.status)) == (waiting, {"incomplete"})
    assert "incomplete" not in set(nights.score(people[FREE], CARRY, on=3).predictions.status)


def test_a_cleared_consent_replaces_the_carried_one(nights):
    people = scorecards.applicants(20, 1)[FREE].assign(consented="2025-01-01")
    keys = CARRY, "rules.bureau.eligible=consented IS NOT NULL"
    assert "deferred" in set(nights.score(people, *keys, "budget.nightly=1").plans.action)
    run = nights.score(people.assign(consented=None), *keys, "budget.nightly=null", on=1)
    assert run.orders.query("product != 'landlord'").empty
    assert not run.rules.bureau_eligible.any()


def test_a_returning_customer_may_buy_again_but_a_whole_batch_is_a_broken_join(nights):
    people, new = scorecards.applicants(40, 1), scorecards.applicants(300, 2)[FREE]
    buyers = nights.score(people[FREE]).orders.id.unique()
    people = people[people.id.isin(buyers)]
    nights.score(people, on=1)
    assert "max_age_days" in nights.score(people[FREE], on=330, expect=3).printed
    ages = (f"rules.{name}.max_age_days=90" for name in ("bureau", "landlord"))
    assert set(nights.score(people[FREE], *ages, on=330, flags=["--dry-run"]).orders.id) == set(buyers)
    run = nights.score(pd.concat([people[FREE][:1], new]), on=330)
    assert run.manifest["rows"]["returned"] == 1
    assert people.id.iloc[0] in set(run.orders.id)


@pytest.mark.parametrize(("delivered", "is_retried"), [(0.8, False), (0.4, True), (0, True)])
def test_blanks_are_no_hits_at_their_timeout_if_their_share_fits_the_history(nights, delivered, is_retried):
    people = scorecards.applicants(400, 1)
    first = nights.score(people[FREE])
    people.loc[int(400 * delivered) :, ["debt", "cash"]] = np.nan
    blank = set(people.id[people.debt.isna()]) & set(first.orders.query("product == 'bureau'").id)
    assert nights.score(people, on=1).orders.empty
    run = nights.score(people, on=7)
    assert set(run.ledger.query("event == 'expired'" if is_retried else "event == 'no_hit'").id) == blank
    assert set(run.orders["product"]) == {"bureau" if is_retried else "second"}


def test_a_retry_waits_for_the_backup(nights):
    people = scorecards.applicants(20, 1)[[*FREE, "rent"]]
    errors = nights.score(people).orders[["order_id"]].assign(status="error")
    down = nights.score(people, "rules.bureau.available=false", on=1, responses=errors)
    assert set(down.orders["product"]) == {"second"}
    assert set(map(tuple, nights.score(people, on=2).plans[["product", "action"]].values)) == {
        ("second", "pending")
    }


def test_respelled_ids_are_refused_when_carried_and_in_a_vendors_file(nights, tmp_path):
    people = scorecards.applicants(40, 1).assign(id=[f"k{n:06d}" for n in range(40)])
    nights.score(people[FREE], CARRY)
    assert (
        "another spelling"
        in nights.score(people[FREE].assign(id=people.id.str.upper()), CARRY, on=1, expect=3).printed
    )
    flags = sent(tmp_path, "1", bureau=people[["id", "debt", "cash"]].assign(id=range(40)))
    assert "in vendors' files" in nights.score(people[FREE], CARRY, on=1, flags=flags, expect=3).printed


def test_a_product_renamed_with_its_columns_is_refused_while_orders_are_open(nights, train):
    people, renamed = scorecards.applicants(20, 1)[FREE], {"rent": "lease"}
    nights.score(people)
    others = {name: PRODUCTS[name] for name in ("bureau", "second")}
    store(
        train(renamed=renamed, products=others | {"agent": {"price": 1, "columns": ["lease"]}}), nights.model
    )
    assert "--drop-product landlord" in nights.score(people, on=1, expect=3).printed
    more, flags = scorecards.applicants(20, 2)[FREE], ["--drop-product", "landlord", "--dry-run"]
    assert "agent" in set(nights.score(more, on=1, flags=flags).orders["product"])
    store(
        train(renamed=renamed, products=others | {"landlord": {"price": 1, "columns": ["lease"]}}),
        nights.model,
    )
    assert nights.score(people, on=1).orders.empty


def test_nothing_else_is_bought_for_a_record_that_it_would_seldom_settle(nights, train):
    products = PRODUCTS | {"bureau": PRODUCTS["bureau"] | {"required_for": ["approve"]}}
    store(train(products=products, rounds=2), nights.model)
    people = scorecards.applicants(200, 1)[FREE].assign(consent=False, rent=None)
    # A few are so near a sure decline that the policy would not begin with the bureau for them anyway.
    want_bureau = nights.score(people, flags=["--dry-run"]).orders.query("product == 'bureau'").id
    assert len(want_bureau) > 180
    assert not nights.score(people, "rules.bureau.eligible=consent").orders.id.isin(want_bureau).any()
    store(train(rounds=2), nights.model)  # the bureau settles most of those that cannot have the landlord
    assert len(
        nights.score(people, "rules.bureau.eligible=null", "rules.landlord.eligible=consent", on=1).orders
    )


def test_a_deferred_basket_gains_priority_as_it_waits(nights):
    waiting = None
    for night in range(12):
        run = nights.score(scorecards.applicants(30, night + 1)[FREE], CARRY, "budget.nightly=60", on=night)
        deferred = set(run.plans.query("action == 'deferred' and attempt == 0").id)
        waiting = deferred if waiting is None else waiting & deferred
        assert deferred
        if not waiting:
            break
    assert not waiting


def test_other_headings_and_a_trailer_are_read(nights, tmp_path):
    people, keys = (
        scorecards.applicants(30, 1),
        (CARRY, "rules.bureau.max_age_days=10", "gates.max_reject_share=0"),
    )
    orders = nights.score(people[FREE], *keys).orders.query("product == 'bureau'")
    rows = "".join(f"{order_id}|1|1|2024-01-01\n" for order_id in orders.order_id)
    (file := tmp_path / "bureau.txt").write_text(f"Order Id|debt|cash|As Of\n{rows}T|{len(orders)}\n")
    run = nights.score(people[FREE][:0], *keys, on=1, flags=["--vendor-file", f"bureau={file}"])
    assert counts(run, "bureau") == {"answered": len(orders)}
    assert "bureau" not in "".join(run.predictions.products_used)  # its data is stale


def test_carried_records_that_are_rejected_close(nights, train, tmp_path):
    store(train(is_whole=True), nights.model)
    people = scorecards.applicants(30, 1)[FREE]
    orders = nights.score(people, CARRY).orders.query("product == 'bureau'")[:3]
    flags = sent(tmp_path, "1", bureau=orders[["order_id"]].assign(debt=1, cash=None))  # no bin covers that
    assert set(nights.score(people[:0], CARRY, on=1, flags=flags).rejects.id) == set(orders.id)
    assert nights.score(people[:0], CARRY, on=2).rejects.empty


def life(nights, folder):
    """Three nights of some people, and returns those and one who was declined on bought data."""
    people = scorecards.applicants(40, 1).assign(consent=True, id=[f"person-{n:03d}" for n in range(40)])
    keys = CARRY, KEEP, "rules.bureau.eligible=consent"
    first = nights.score(people[[*FREE, "consent"]], *keys, run_id="first")
    nights.score(people[[*FREE, "consent"]][:0], *keys, on=1, run_id="quiet")
    last = nights.score(
        people[[*FREE, "consent"]][:0],
        *keys,
        on=2,
        run_id="last",
        flags=answers(first, people[:30], folder, "1"),
    )
    declined = last.predictions.query("decision == 'decline' and decided_by == 'incumbent'").id.iloc[0]
    return people.set_index("id"), declined, keys


def test_explain_tells_a_records_story_without_java(nights, cate, tmp_path):
    people, declined, _ = life(nights, tmp_path)
    argv = ["explain", declined, "--runs", nights.output, "--model", nights.model]
    story = json.loads(cate(*argv, "--json"))
    first, _, last = story["nights"]
    assert first["rules"][0] == {
        "product": "bureau",
        "kind": "eligible",
        "condition": "consent",
        "is_met": True,
    }
    assert (story["bill"], first["rule_values"]) == ("4.000000", {"consent": "true"})
    assert sum(part["amount"] for part in last["score_parts"]["parts"]) == people.score[declined]
    worst = max(last["score_parts"]["parts"], key=lambda part: part["shortfall"] or 0)
    assert worst["variable"] == last["result"]["reason_1"]

    check = "import sys; from cate_spark.cli import main; sys.exit(main() or 'pyspark' in sys.modules)"
    printed = subprocess.run(
        [sys.executable, "-c", check, *argv], capture_output=True, text=True, check=True
    ).stdout
    for words in (
        "bureau for 3.00, as the policy chose",
        "bureau answered with data",
        "decline below 520; approve from 520",
        "Shortfall",
        "Final: decline",
        last["result"]["reason_1"],
    ):
        assert words in printed
    assert "No run has a record" in cate("explain", "nobody", "--runs", nights.output, expect=3)


def all_text(folder):
    files = [file for file in folder.rglob("*") if file.is_file()]
    tables = (str(pq.ParquetFile(file).read().to_pylist()) for file in files if file.suffix == ".parquet")
    return "".join([*tables, *(file.read_bytes().decode("latin-1") for file in files)])


def test_erase_leaves_no_id_or_value_and_the_same_invoices(cate, bundle, tmp_path, way):
    nights = Nights(cate, store(bundle, tmp_path / "model"), tmp_path, way)
    people, declined, keys = life(nights, tmp_path)
    still_open = nights.score(
        people.reset_index()[[*FREE, "consent"]][:0], *keys, on=2, flags=["--dry-run"]
    ).plans.iloc[0]
    people.loc[[declined, still_open.id]].reset_index()[["id"]].to_csv(
        ids := tmp_path / "ids.csv", index=False
    )
    runs = f"{way}{nights.output}"

    def invoices():
        cate("monitor", "--runs", runs, "--output", tmp_path / "monitor")
        return (tmp_path / "monitor/invoices.csv").read_text()

    before, values = invoices(), [declined, still_open.id, f"'debt': {people.debt[declined]},"]
    assert all(value in all_text(nights.output) for value in values)
    assert "Erased 2 records from 4 runs" in cate("erase", "--runs", runs, "--ids", ids)
    assert not any(value in all_text(nights.output) for value in values)
    assert invoices() == before
    cate("explain", declined, "--runs", runs, expect=3)
    cate("collect", "--runs", runs, "--output", tmp_path / "history")

    shutil.rmtree(nights.output / "_ledger")
    assert "Warning" not in cate("rebuild", "--output", runs)
    back = people.loc[[still_open.id]].reset_index()[[*FREE, "consent"]]
    run = nights.score(
        back, *keys, on=3, responses=pd.DataFrame({"order_id": [still_open.order_id], "status": "error"})
    )
    assert still_open.order_id not in set(run.plans.order_id)
    assert set(run.plans.query("id == @still_open.id").action) == {"order"}
    assert run.ledger.query("event == 'error'").id.isna().tolist() == [True]


def test_an_erased_id_that_returns_on_the_same_date_gets_new_order_ids_after_a_rebuild(
    nights, cate, tmp_path
):
    people = scorecards.applicants(5, 1)[FREE]
    first = nights.score(people)
    people[["id"]].to_csv(tmp_path / "ids.csv", index=False)
    cate("erase", "--runs", nights.output, "--ids", tmp_path / "ids.csv")
    shutil.rmtree(nights.output / "_ledger")
    cate("rebuild", "--output", nights.output)
    orders = nights.score(people).orders
    assert len(orders) == len(first.orders) > 0
    assert not orders.order_id.isin(first.orders.order_id).any()


def test_erase_finishes_after_being_killed_at_any_stage(nights, cate, tmp_path):
    people, declined, keys = life(nights, tmp_path)
    pd.DataFrame({"id": [declined]}).to_csv(ids := tmp_path / "ids.csv", index=False)
    shutil.copytree(nights.output, original := tmp_path / "original")
    for stage in range(0, 60, 3):
        shutil.rmtree(nights.output)
        shutil.copytree(original, nights.output)
        with crashing(after=stage):
            cate("erase", "--runs", nights.output, "--ids", ids)
        if stage % 2:
            assert nights.score(people.reset_index()[[*FREE, "consent"]][:0], *keys, on=3).orders.empty
        cate("erase", "--runs", nights.output, "--ids", ids)
        assert declined not in all_text(nights.output)
        assert "Warning" not in cate("rebuild", "--output", nights.output)


@pytest.mark.parametrize("version", [1, 2, 3])
def test_explain_and_erase_take_the_runs_of_earlier_releases(cate, tmp_path, version):
    shutil.copytree(Path(__file__).parents[1] / f"golden/format-{version}/runs", runs := tmp_path / "runs")
    plans = pd.read_parquet(runs / "first/plans")
    id_, order_id = plans.query("action == 'order'").iloc[0][[plans.columns[0], "order_id"]]
    assert order_id in cate("explain", id_, "--runs", runs)
    pd.DataFrame({plans.columns[0]: [id_]}).to_csv(tmp_path / "ids.csv", index=False)
    assert "Erased 1 record from 1 run" in cate("erase", "--runs", runs, "--ids", tmp_path / "ids.csv")
    assert f"'{id_}'" not in all_text(runs)
    assert set(pd.read_parquet(runs / "first/plans").order_id) == set(plans.order_id)
    for _ in range(2):
        assert "Warning" not in cate("rebuild", "--output", runs).replace("Warning: The carried", "")
        shutil.rmtree(runs / "_ledger")


def test_erase_names_a_damaged_file_and_a_rejected_row_that_quotes_an_id_goes(nights, cate, tmp_path):
    (tmp_path / "night.csv").write_text("age,id,home\n1,kept-1,own\n2,erased-1,own,one too many\n")
    run = nights.score(tmp_path / "night.csv")
    assert "erased-1" in all_text(nights.output)
    (tmp_path / "ids.csv").write_text("ID\nerased-1\n")
    (run.folder / "predictions/part-00000.parquet").write_bytes(b"")
    assert "predictions/part-00000" in cate(
        "erase", "--runs", nights.output, "--ids", tmp_path / "ids.csv", expect=3
    )
    (run.folder / "predictions/part-00000.parquet").unlink()
    assert "erased-1" not in all_text(nights.output)


def test_explain_splits_a_learnt_models_score_without_reason_codes(cate, tmp_path):
    people = planted(5, seed=1)
    nights = Nights(cate, store(bundle_of(state_of(planted(1000), PLANTED)), tmp_path / "model"), tmp_path)
    nights.score(people, KEEP)
    stories = (
        cate("explain", id_, "--runs", nights.output, "--model", nights.model, "--json") for id_ in people.id
    )
    told = [json.loads(story)["nights"][0] for story in stories]
    chances = np.array([night["result"]["probability"] for night in told])
    effects = np.array([sum(part["amount"] for part in night["score_parts"]["parts"]) for night in told])
    assert np.log(chances / (1 - chances)) - effects == pytest.approx(
        [np.log(chances[0] / (1 - chances[0])) - effects[0]] * 5, abs=1e-4
    )
