"""What operators and feeds really do, through `score`. tests/unit/test_ledger_*.py have more of each kind."""

import shutil
from dataclasses import replace
from datetime import date
from functools import cache
from unittest import mock

import pandas as pd
import pytest

from cate_spark.cli import main
from cate_spark.errors import DataError
from cate_spark.nightly import preparation
from cate_spark.storage.folder import Folder
from tests.simulation import CAP, TERMS, Offer, Simulation, trained_bundle
from tests.spark.nights import FIRST_DAY, Nights, save, settings, store


@pytest.fixture(scope="module")
def bundle():
    return trained_bundle()


@pytest.fixture
def nights(cate, bundle, tmp_path):
    model = store(replace(bundle, model=Offer().model(bundle.model)), tmp_path / "model")
    return Nights(cate, model, tmp_path)


def csv(nights, ids):
    file = nights.folder / "tonight.csv"
    file.write_text("id,income,age,sex\n" + "".join(f"{id_},30000,40,F\n" for id_ in ids))
    return file


def test_respelled_ids_in_a_csv_are_the_same_records_or_are_refused(nights):
    first = nights.score(csv(nights, ["100000", "200000", "300000"]))
    second = nights.score(csv(nights, ["1e+05", "200000.0", "3.0E5"]), on=1)
    assert set(second.plans.action) == {"pending"}
    assert set(second.plans.order_id) == set(first.orders.order_id)
    assert set(second.plans.id) == {"1e+05", "200000.0", "3.0E5"}

    padded = csv(nights, ["0100000", "0200000", "0300000"])
    assert "'0100000' for '100000'" in nights.score(padded, on=1, expect=3).printed
    assert len(nights.score(padded, on=1, flags=["--allow-similar-ids"]).orders) == 9


@pytest.mark.parametrize("ids", [[1, 2, 1, 2], [1, 1]], ids=["appended", "replaced"])
def test_a_csv_that_changes_during_the_run_is_refused(nights, ids):
    scorer = preparation.NightScorer

    def change_first(*arguments):
        csv(nights, ids)
        return scorer(*arguments)

    with mock.patch.object(preparation, "NightScorer", change_first):
        run = nights.score(csv(nights, [1, 2]), expect=3)
    assert "tonight.csv changed during the run" in run.printed
    assert not [path for path in nights.output.rglob("*") if path.is_file()]


def test_the_night_after_a_kill_says_in_its_manifest_to_send_the_orders(nights):
    with mock.patch.object(Folder, "move_to", side_effect=SystemExit(137)):
        nights.score(csv(nights, [1]), run_id="killed", expect=137)
    run = nights.score(csv(nights, [1]), on=1)
    assert any("'killed'" in warning and "send them too" in warning for warning in run.manifest["warnings"])
    assert set(run.plans.order_id) == set(pd.read_parquet(nights.output / "killed/plans").order_id)


def test_a_far_date_needs_its_flag(nights):
    far = (date.today() - FIRST_DAY).days + 33
    assert "--allow-future-date" in nights.score(csv(nights, [1]), on=far, expect=2).printed
    assert len(nights.score(csv(nights, [1]), on=far, flags=["--allow-future-date"]).orders) == 3


@pytest.mark.parametrize(("name", "code"), [("night", 3), ("_ledger", 2)])
def test_a_plain_file_in_the_way_is_refused_in_words(nights, name, code):
    nights.output.mkdir()
    (nights.output / name).touch()
    assert name in nights.score(csv(nights, [1]), run_id="night", expect=code).printed
    assert [path.name for path in nights.output.iterdir()] == [name]


def test_a_dangling_link_among_the_incoming_files_is_refused_in_words(nights):
    (folder := nights.folder / "feed").mkdir()
    shutil.move(csv(nights, [1]), folder)
    (folder / "more.csv").symlink_to("nowhere")
    assert "more.csv is a link that cannot be followed" in nights.score(folder, expect=3).printed


def test_a_rule_on_an_audited_column_is_named_in_the_manifest_and_on_the_page(nights):
    rules = ["rules.a.eligible=SEX = 'F'", "rules.b.eligible=age > 18 or 'sex' = ''"]
    run = nights.score(csv(nights, [1]), "audit_only=[sex]", *rules)
    (warning,) = (warning for warning in run.manifest["warnings"] if "rules." in warning)
    assert warning.startswith("rules.a.eligible reads 'sex', which is audit_only")
    assert "through this rule it decides what is bought" in (run.folder / "report.html").read_text()


def test_check_and_a_dry_run_find_a_damaged_ledger(nights, cate):
    nights.score(csv(nights, [1]))
    max(nights.output.glob("_ledger/*.state/*")).write_bytes(b"")
    assert "rebuild" in cate("check", "--output", nights.output, expect=3)
    assert "rebuild" in nights.score(csv(nights, [1]), flags=["--dry-run"], expect=3).printed
    cate("rebuild", "--output", nights.output)
    assert set(nights.score(csv(nights, [1]), on=1).plans.action) == {"pending"}


def test_simulated_nights_are_refused_or_right(spark, bundle, tmp_path, capsys):
    terms = [f"orders.{key}={value}" for key, value in vars(TERMS).items()]
    overrides = settings([*terms, f"budget.nightly={CAP}", "gates.max_missing_share=1"])

    @cache
    def model_of(offer):
        return store(replace(bundle, model=offer.model(bundle.model)), tmp_path / f"model{hash(offer)}")

    def score(offer, run_id, run_date, incoming, responses):
        argv = ["score", "--model", model_of(offer), "--output", tmp_path / "runs", *overrides]
        argv += ["--incoming", save(incoming, tmp_path), "--run-id", run_id, "--run-date", run_date]
        if responses:
            answers = pd.DataFrame(responses, columns=["order_id", "status", "attempt"])
            argv += ["--responses", save(answers, tmp_path)]
        code, printed = main(argv), capsys.readouterr().err
        if code == 3:
            raise DataError(printed)
        assert code == 0, printed

    simulation = Simulation(tmp_path, score, seed=102, trouble=0.5)
    for _ in range(10):
        simulation.night()
    assert set(simulation.seen) >= {"refused", "crash", "names", "prices", "hit", "error", "expired"}
