"""`decide` on one record against the product's own night, and as a web service would use it."""

import datetime
import math
import pickle
import random
import subprocess
import sys
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

import cate_spark
from cate_spark.config.operations import Orders
from cate_spark.data import single_cells
from cate_spark.data.cells import has_value, to_days, to_levels, to_numbers
from cate_spark.errors import ConfigError, DataError
from cate_spark.local import LocalModel
from tests import scorecards
from tests.nights import night_in_process
from tests.random_models import KINDS, answer, random_case
from tests.simulation import rows_of
from tests.spark.nights import store


def night(folder, name, model, card, operations, records):
    """Returns each record's row of predictions, and its rows of plans."""
    table = pa.Table.from_pandas(pd.DataFrame(records), preserve_index=False)
    night_in_process(folder, model, card, name, datetime.date.today(), table, operations=operations)
    plans = defaultdict(list)
    for row in sorted(rows_of(folder / name / "plans"), key=lambda row: row["rank"]):
        plans[row["id"]].append(row)
    return {row["id"]: row for row in rows_of(folder / name / "predictions")}, plans


def assert_same(result, row, plans):
    assert [tuple(order) for order in result.orders] == [
        (plan["product"], plan["cost"], plan["basis"]) for plan in plans if plan["action"] == "order"
    ]
    assert result.blocked == {plan["product"]: plan["action"] for plan in plans if plan["action"] != "order"}
    assert vars(result).keys() - {"orders", "blocked"} == row.keys() - {"run_id", "run_date"}
    for name in row.keys() - {"run_id", "run_date"}:
        expected = row[name]
        assert getattr(result, name) == (
            pytest.approx(expected, rel=1e-9) if isinstance(expected, float | list) else expected
        ), name


def applicants(case, size, seed):
    spec, frame = case.bundle.model.spec, case.records(size, seed)
    truths = frame.astype(object).where(frame.notna(), None).to_dict("records")
    free = ["id", *spec.free_columns, "branch", "consent", "amount"]
    return truths, [{name: truth[name] for name in free} for truth in truths]


def play_beside_nights(case, rng, folder, seen):
    """Each night's orders are answered in the next night's table, and in the record that `decide` is given."""
    model, operations = case.model(rng), case.operations(rng)
    spec, local = model.spec, LocalModel(model, "test", operations)
    truths, records = applicants(case, 80, rng.randrange(1, 1000))
    for number in range(12):
        rows, plans = night(folder, f"night{number}", model, case.bundle.card, operations, records)
        results = list(map(local.decide, records))
        for record, truth, result in zip(records, truths, results, strict=True):
            assert_same(result, rows[record["id"]], plans[record["id"]])
            seen.update([result.status, getattr(result, "decided_by", None), *result.blocked.values()])
            for order in result.orders:
                seen.update([order.basis, order.product])
                added = answer(rng, spec, order.product, truth)
                record |= added | ({"score": truth["score"]} if spec.score_column else {})
        if not any(result.orders for result in results):
            return records
    raise AssertionError("The orders never end.")


def compare_on_data_on_file(case, rng, folder):
    """Records come with any of the products, some of them stale, and with or without statuses."""
    model, operations = case.model(rng), case.operations(rng)
    spec, has_statuses = model.spec, rng.random() < 0.6
    truths, records = applicants(case, 120, rng.randrange(1, 1000))
    for record, truth in zip(records, truths, strict=True):
        for source in (each.name for each in spec.orderable if rng.random() < 0.4):
            added = answer(rng, spec, source, truth)
            record |= {
                name: cell for name, cell in added.items() if has_statuses or not name.endswith("_status")
            }
            record[f"{source}_as_of"] = datetime.date.today() - datetime.timedelta(rng.choice([0, 30, 31]))
    rows, plans = night(folder, "night", model, case.bundle.card, operations, records)
    local = LocalModel(model, "test", operations)
    # The night has not ordered this data, so it counts none of it against a limit.
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(local._decider, "_state_after_orders", local._decider._fresh_state)
        for record in records:
            assert_same(local.decide(record), rows[record["id"]], plans[record["id"]])


def check_case(kind, seed, folder, draws=2):
    case, rng, seen = random_case(kind, seed, folder), random.Random(seed), Counter()
    for draw in range(draws):
        play_beside_nights(case, rng, folder / f"played{draw}", seen)
        compare_on_data_on_file(case, rng, folder / f"on file{draw}")
    return seen


def test_it_equals_score_on_random_models_records_and_answers(tmp_path_factory):
    cases = [(kind, seed) for kind in KINDS for seed in range(1 + (kind in ("scorecard", "classes")))]
    seen = sum((check_case(kind, seed, tmp_path_factory.mktemp(kind)) for kind, seed in cases), Counter())
    assert seen.keys() >= {
        *("final", "provisional", "incomplete", "ineligible", "unavailable", "policy", "required", "explore"),
        *("incumbent", "bounds", "estimate", "defaults", "override", "model", "second"),
    }


CELLS = [
    *(
        None,
        math.nan,
        math.inf,
        pd.NA,
        pd.NaT,
        "",
        " ",
        "NA",
        "none",
        True,
        False,
        "TRUE",
        0,
        7,
        -7.0,
        0.1,
        2**70,
    ),
    *(
        "7",
        " 7.0 ",
        "007",
        "1e3",
        "1e999",
        "$1,200",
        "(5)",
        "12%",
        "seven",
        "Yes",
        "é",
        Decimal("1.10"),
        1e16,
    ),
    *(np.float32(0.7), np.float64(2.5), np.int64(3), np.bool_(True), np.str_("a"), datetime.timedelta(3)),
    *("2024-02-29", "2023-02-29", "2024-03-01 12:30", "1 Mar 2024", "01/02/2024", datetime.date(2024, 3, 1)),
    *(datetime.datetime(2024, 3, 1, 6), pd.Timestamp("2024-03-01 06:00", tz="Europe/Paris")),
]


@pytest.mark.parametrize("cell", CELLS, ids=repr)
def test_one_cell_is_read_as_a_column_of_it_is(cell):
    column = single_cells.as_column(cell)
    for read_one, read_all in [(single_cells.number_of, to_numbers), (single_cells.days_of, to_days)]:
        [value], [is_unreadable] = read_all(column)
        np.testing.assert_equal(read_one(cell), single_cells.UNREADABLE if is_unreadable else value)
    for exact in (False, True):
        assert single_cells.key_of(cell, exact) == next(iter(to_levels(column, exact).keys), None)
    assert single_cells.is_given(cell) == has_value(column)[0]


APPLICANT = {"id": "a", "age": 0.1, "home": "rent", "consent": True}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    history = scorecards.applicants(1500).assign(consent=True)
    history.loc[::6, "debt"] = np.nan
    config = scorecards.config_of(scorecards.write_points(folder), reasons=2, budget={"per_record": 7})
    config["products"] |= {"second": {"price": 2, "backs_up": "bureau"}}
    config["products"]["bureau"] |= {"blank": "no_hit", "required_for": ["approve"]}
    config["rules"] = {"bureau": {"eligible": "consent", "max_age_days": 30}}
    return store(scorecards.trained(history.drop(columns="score"), config), folder / "model")


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"age": "old"}, "age: 'old' is not a number"),
        ({"age": None}, "age: it is empty, and the points table has no missing bin"),
        ({"age": [1]}, "'age': Its type is list"),
        ({"age": object()}, "'age': <object"),
        ({"home": "boat"}, "home: no bin of the points table covers 'boat'"),
        ({"bureau_status": "ok"}, "bureau_status: 'ok' is not hit, no_hit or error"),
        ({"debt": 1, "bureau_as_of": "soon"}, "bureau_as_of: 'soon' is not a date"),
        ({"consent": object()}, "'consent'"),
        ({"consent": ...}, "needs a column 'consent', which the record lacks"),
        ({"home": ..., "hom": "own"}, "The record has no column 'home'. Did you mean 'hom'"),
        ({"AGE": 1, "Age": 1, "age": ...}, "2 columns could be 'age'"),
        ({7: 1}, "7"),
    ],
)
def test_bad_input_names_its_field(folder, changes, words):
    record = {name: cell for name, cell in (APPLICANT | changes).items() if cell is not ...}
    with pytest.raises(DataError) as error:
        cate_spark.load(folder).decide(record)
    assert words in str(error.value)


def test_a_record_may_be_spelt_and_typed_as_a_form_gives_it(folder):
    model, record = cate_spark.load(folder), APPLICANT | {"debt": 2.0, "cash": -2.0, "rent": 0.0}
    expected = model.decide(record)
    as_text = {name.upper(): f" {cell} ".title() for name, cell in record.items()} | {"ID": "a", "note": [1]}
    assert model.decide(as_text) == model.decide(pd.Series(record)) == expected
    assert (expected.decision, expected.reason_1, expected.to_dict()["orders"]) == ("decline", "debt", [])
    assert pickle.loads(pickle.dumps(model)).decide(record) == expected
    with pytest.raises(TypeError, match="use `plan`"):
        model.decide(pd.DataFrame([record]))
    dated = cate_spark.load(folder, config={"date_format": "DD/MM/YYYY"})
    for age, is_fresh in [(30, True), (31, False)]:
        as_of = f"{datetime.date.today() - datetime.timedelta(age):%d/%m/%Y}"
        assert ("bureau" in dated.decide(record | {"bureau_as_of": as_of}).products_used) == is_fresh


def test_a_vendor_that_is_down_gives_way_to_its_backup(folder):
    model, record = cate_spark.load(folder), APPLICANT | {"age": 2, "home": "own", "cash": 2, "rent": 2}
    assert [order.product for order in model.decide(record, unavailable=["Bureau"]).orders] == ["second"]
    result = model.decide(record, unavailable=["bureau", "second"])
    assert (result.status, result.blocked) == ("incomplete", {"bureau": "unavailable"})
    with pytest.raises(ConfigError, match="Did you mean 'bureau'"):
        model.decide(record, unavailable="buro")


def apply_online(model, truths, rng):
    """Returns each application's last record and result, and its bill."""
    for truth in truths:
        record, bill = {name: truth[name] for name in APPLICANT}, 0
        while (result := model.decide(record)).orders:
            for order in result.orders:
                record |= answer(rng, model._model.spec, order.product, truth)
                bill += order.cost
        yield record, result, bill


@pytest.fixture(scope="module")
def truths():
    people = scorecards.applicants(300, 1).assign(consent=True)
    return people.assign(debt=people.debt.mask(people.index % 5 == 0)).to_dict("records")


def test_no_application_passes_its_limit_and_no_night_orders_its_data_again(folder, truths, tmp_path):
    model = cate_spark.load(folder)
    records, results, bills = zip(*apply_online(model, truths, random.Random(0)), strict=True)
    assert 6 < max(bills) <= 7
    assert any("second" in result.products_used for result in results)
    for carries in (False, True):
        operations = replace(model._operations, orders=Orders(carry_open=carries))
        card = cate_spark.registry.store.ModelStore(folder).open().card()
        for name in ("first", "again"):
            rows, plans = night(tmp_path / str(carries), name, model._model, card, operations, records)
            for record, result in zip(records, results, strict=True):
                assert not any(f"{plan['product']}_status" in record for plan in plans[record["id"]])
                if result.status == "final" and not plans[record["id"]]:
                    assert rows[record["id"]]["decision"] == result.decision


def test_threads_share_a_model_from_its_first_call(folder, truths):
    expected = list(map(cate_spark.load(folder).decide, records := [t | {"rent": None} for t in truths]))
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-6)
    try:
        with ThreadPoolExecutor(8) as threads:
            assert list(threads.map(cate_spark.load(folder).decide, records)) == expected
    finally:
        sys.setswitchinterval(interval)


def test_it_imports_no_spark(folder):
    call = f"cate_spark.load({str(folder)!r}).decide({APPLICANT})"
    code = f"import sys, cate_spark; {call}; print('pyspark' in sys.modules)"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "False\n"
    )
