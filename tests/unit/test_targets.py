"""What every registered target must do. A new one brings its example in tests/targets/, and needs no change here."""

import csv
import hashlib
import io
import re
import shutil
from dataclasses import replace
from datetime import date
from importlib import import_module
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cate_spark
from cate_spark.cli import main
from cate_spark.config.operations import Controls, Gates, Operations, Orders, Rule
from cate_spark.evaluation.evaluator import evaluator_for
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.run import evaluate
from cate_spark.ledger.erasure import erase_records
from cate_spark.ledger.rebuild import rebuild_ledger
from cate_spark.model.decide import decide, simulate
from cate_spark.model.model import FINAL
from cate_spark.model.target import TARGETS, target_for, target_name
from cate_spark.policy.record_state import RecordState
from cate_spark.registry import codec
from cate_spark.registry.store import ModelStore
from cate_spark.report.pages import evaluation_page, model_page
from cate_spark.report.presenter import presenter_for
from cate_spark.training.pipeline import finish, fit_state, train
from cate_spark.training.promotion import reasons_to_hold_back
from tests.nights import night_in_process
from tests.spark.nights import store
from tests.support import cells_of, history_of
from tests.unit.test_report import Page


@pytest.fixture(scope="module", params=TARGETS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def example(name):
    return import_module(f"tests.targets.{name}")


@pytest.fixture(scope="module")
def history(example, tmp_path_factory):
    return history_of(example.records(2500, 0), example.config(tmp_path_factory.mktemp("example")))


@pytest.fixture(scope="module")
def bundle(history):
    return train(history, Gates())


@pytest.fixture(scope="module")
def new_records(example):
    return example.records(1000, 1)


@pytest.fixture(scope="module")
def batch(bundle, new_records):
    return bundle.model.encoder.encode(cells_of(new_records), history=True)[0]


def test_its_example_asks_for_it(name, history):
    assert target_name(history.spec) == name


def test_every_record_ends_final_for_the_bill_on_the_card(bundle, batch):
    final, quality = simulate(bundle.model, batch), bundle.card.quality
    assert (final.status == FINAL).all()
    assert 0 < quality["policy"].spend < quality["everything"].spend
    assert bundle.model.prices.bill(final.held).mean() == pytest.approx(quality["policy"].spend, rel=0.15)


def test_buying_brings_its_scores_closer_to_those_with_everything(bundle, batch):
    model = bundle.model
    before, after, full = (
        target_for(model.spec).scores(decisions.outputs)
        for decisions in (
            decide(model, batch.holding(np.zeros_like(batch.held))),
            simulate(model, batch),
            decide(model, batch),
        )
    )
    assert np.abs(after - full).mean() < 0.8 * np.abs(before - full).mean()


def test_it_is_blind_to_what_is_not_held(bundle, batch, new_records):
    model, rng = bundle.model, np.random.default_rng(0)
    held = rng.random(batch.held.shape) < 0.5
    altered = new_records.copy()
    for product, holds in zip(model.spec.products, held, strict=True):
        for column in product.columns:
            altered[column] = altered[column].where(holds, rng.permutation(altered[column]))
    seen, blind = (
        decide(model, records, RecordState.fresh(held, model.prices, model.spec.rounds))
        for records in (batch, model.encoder.encode(cells_of(altered), history=True)[0])
    )
    np.testing.assert_array_equal(seen.outputs, blind.outputs)
    np.testing.assert_equal(vars(seen.lines), vars(blind.lines))


def test_training_replanning_and_storage_all_give_the_same_model(history, bundle, batch):
    stored = codec.encode(bundle.model)
    assert codec.encode(train(history, Gates(), bundle).model) == stored
    np.testing.assert_array_equal(
        simulate(codec.decode(*stored), batch).outputs, simulate(bundle.model, batch).outputs
    )


def test_a_plan_leaves_the_state_as_it_was_for_the_next(history, bundle):
    spec, state = history.spec, fit_state(history, Gates())
    finish(
        state,
        replace(spec, products=tuple(replace(each, price=3 * each.price + 1) for each in spec.products)),
    )
    again = finish(state, spec)
    assert codec.encode(again.model) == codec.encode(bundle.model)
    assert reasons_to_hold_back(again, bundle, Gates(), history) == []


def test_a_night_and_load_give_the_same_tables(bundle, new_records, tmp_path):
    spec = bundle.model.spec
    incoming = new_records[["id", *spec.observed, *spec.priced_columns]].copy()
    incoming.loc[::2, list(spec.priced_columns)] = None
    manifest = night_in_process(
        tmp_path / "runs", bundle.model, bundle.card, "first", date(2025, 3, 1), pa.table(incoming)
    )
    loaded = (
        cate_spark.load(store(bundle, tmp_path / "model")).predict(incoming).drop(columns="model_version")
    )
    night = pd.read_parquet(tmp_path / "runs/first/predictions").set_index("id").loc[loaded.id].reset_index()
    pd.testing.assert_frame_equal(night[list(loaded)].astype(str), loaded.astype(str))
    assert {key: n for key, n in manifest["statuses"].items() if n} == loaded.status.value_counts().to_dict()


def test_the_card_and_inspect_describe_it(bundle, tmp_path, capsys):
    words = presenter_for(bundle.model, bundle.card)
    assert Page(model_page(bundle.model, bundle.card)).headline == words.headline()
    assert main(["inspect", "--model", store(bundle, tmp_path)]) == 0
    printed = capsys.readouterr().out
    assert all(heading in printed for heading in words.summary() | words.settings())


def test_the_card_has_the_rules_any_table_with_its_checksum_and_no_long_decimals(bundle):
    spec, rule = bundle.model.spec, Rule(eligible="consent <> '<no>'", max_age_days=90)
    model = replace(bundle.model, controls=Controls(5000 * 10**6, rules={spec.products[0].name: rule}))
    text = Page(model_page(model, replace(bundle.card, explore_share=0.1))).text
    assert f"{spec.products[0].name} {rule.eligible} 90 days" in text
    assert "A night spends at most 5,000.00" in text
    assert not re.findall(r"(?<![\d.])\d+\.\d{5,}", text)
    quality = {name: each.spend / 1e6 for name, each in bundle.card.quality.items()}
    spend = presenter_for(model, replace(bundle.card, explore_share=0.1)).model.spend
    assert spend == pytest.approx(0.9 * quality["policy"] + 0.1 * sum(p.price for p in spec.products) / 1e6)
    assert f"{spend:.2f}" in text
    if spec.incumbent:
        content = Path(spec.incumbent.table_file).read_bytes()
        assert hashlib.sha256(content).hexdigest() in text
        for _, level, points in list(csv.reader(content.decode().splitlines()))[1:]:
            assert re.search(rf"{re.escape(level)} (.{{1,20}} )?{float(points):g} ", text)


def test_it_is_evaluated_by_its_default_methods(history, bundle):
    methods = evaluator_for(history.spec).default_methods(history.spec)
    evaluation = evaluate(history, Gates(), Experiment(methods, sweeps=(), splits=1))
    rows = list(csv.DictReader(io.StringIO(evaluation.to_csv())))
    assert tuple(row["method"] for row in rows) == methods
    ways = evaluation.case.ways
    assert 0 < ways["policy"].spend < ways["everything"].spend
    assert "The business case" in Page(evaluation_page(evaluation)).text
    assert list(presenter_for(evaluation.model, evaluation.card).evaluation_summary(evaluation))


def test_its_records_are_carried_kept_explained_and_erased(bundle, new_records, tmp_path, capsys):
    spec, people, runs = bundle.model.spec, new_records[:60], tmp_path / "runs"
    operations = Operations(orders=Orders(carry_open=True), keep_records=True)
    table, files = pa.Table.from_pandas(people[[spec.id, *spec.free_columns]]), {}

    def night(number, incoming):
        day = date(2025, 1, 1 + number)
        night_in_process(
            runs, bundle.model, bundle.card, str(number), day, incoming, (), operations, 1, files
        )
        return (pd.read_parquet(runs / str(number) / name) for name in ("plans", "predictions"))

    finals = []
    for number in range(spec.rounds + 1):
        plans, predictions = night(number, table[:0] if number else table)
        finals.append(predictions.query("status == 'final'"))
        orders = plans.query("action == 'order'").merge(people, on=spec.id)
        files = {
            each.name: pa.Table.from_pandas(own[["order_id", *each.columns]])
            for each in spec.products
            if len(own := orders[orders["product"] == each.name])
        }
    plans, again = night(9, table)
    first, again = (
        each.sort_values(spec.id).drop(columns=["run_id", "run_date"]) for each in (pd.concat(finals), again)
    )
    assert plans.empty
    assert again.to_csv(index=False) == first.to_csv(index=False)

    id_ = finals[1][spec.id].iloc[0]
    ModelStore(tmp_path / "model").save(replace(bundle, card=replace(bundle.card, version="test")))
    assert main(["explain", id_, "--runs", runs, "--model", tmp_path / "model"]) == 0
    assert "Variable" in capsys.readouterr().out
    assert erase_records(str(runs), pa.array([str(id_)])).found == {str(id_)}
    shutil.rmtree(runs / "_ledger")
    assert not rebuild_ledger(str(runs)).warnings
    assert set(next(night(10, table))[spec.id]) == {id_}
