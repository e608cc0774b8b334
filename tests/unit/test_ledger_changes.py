"""Prices, products and ids change between nights, and nothing is bought twice or past a limit."""

import shutil
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

from cate_spark.errors import DataError
from cate_spark.ledger.rebuild import rebuild_ledger
from cate_spark.ledger.similar_ids import SimilarIds
from cate_spark.nightly.config_checks import require_exact_bills
from tests.nights import Output
from tests.simulation import Offer
from tests.support import PLANTED, spec_of

HIGHEST = 10**11 - 1  # price


@pytest.fixture
def output(tmp_path):
    return Output(tmp_path / "runs")


def products(prices=(1, 1, 1), **columns):
    """The config of products with these of the signal columns, by number."""
    return {
        name: {"price": price, "columns": [f"signal{number}" for number in numbers]}
        for (name, numbers), price in zip(columns.items(), prices, strict=False)
    }


def errors(orders):
    return [(row["order_id"], "error", row["attempt"]) for row in orders]


@pytest.mark.parametrize(("price", "retried"), [(4.2, False), (3.7, True)])
def test_a_retry_at_a_higher_price_keeps_to_the_records_limit(output, price, retried):
    def config(price):
        return {"products": products((price, 0.8, 9), a=[0], b=[1], c=[2]), "budget": {"per_record": 4.5}}

    first = output.night("first", [1], config=config(3.5), basket=(0, 1))
    responses = errors(first.orders[:1])
    second = output.night("second", [1], on=1, config=config(price), basket=(0, 1), responses=responses)
    assert [row["cost"] for row in second.orders] == ([Decimal("3.7")] if retried else [])
    assert second.actions["pending"] == 1


def test_a_retry_under_a_higher_fee_keeps_to_the_records_limit(output):
    first = output.night("first", [1])
    dearer = replace(Offer(), fee=Decimal("2.40")).config
    second = output.night("second", [1], on=1, config=dearer, responses=errors(first.orders))
    assert second.actions == {"order": 1, "ineligible": 2}  # all three would come to 7.05, of 7.00


@pytest.mark.parametrize("names", [("x", "b", "c"), ("A", "B", "C"), ("b", "c", "a")])
@pytest.mark.parametrize("rebuilt", [False, True])
def test_renamed_products_keep_their_orders_and_order_ids(output, names, rebuilt):
    first, renamed = output.night("first", [1]), Offer(names=names, fee_name="call").config
    second = output.night("second", [1], on=1, config=renamed)
    assert second.actions == {"pending": 3}
    assert "products were renamed" in second.warnings
    if rebuilt:
        shutil.rmtree(output.ledger)
        rebuild_ledger(str(output.folder))
    retries = output.night("rolled back", [1], on=2, responses=errors(first.orders)).orders
    assert [(row["order_id"], row["cost"], row["attempt"]) for row in retries] == [
        (row["order_id"], row["cost"], 2) for row in first.orders
    ]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({"a": [0, 1, 2]}, {"x": [0], "y": [1, 2]}),
        ({"a": [0, 1, 2]}, {"a": [0], "y": [1, 2]}),
        ({"a": [0], "b": [1, 2]}, {"x": [0, 1, 2]}),
    ],
)
def test_columns_on_order_are_not_ordered_again_from_a_split_or_merged_product(output, before, after):
    def night(run_id, records, on, columns):
        config = {"products": products(**columns)}
        return output.night(run_id, records, on=on, config=config, basket=tuple(range(len(columns))))

    night("first", [1], 0, before)
    assert night("second", [1, 2], 1, after).actions == {"pending": len(after), "order": len(after)}
    assert set(night("third", [1, 2], 2, after).actions) == {"pending"}
    assert {row["id"] for row in night("expired", [1, 2], 3, after).orders} == {1}


def test_orders_are_dropped_a_year_after_they_can_last_prevent_a_purchase(output):
    first = output.night("first", [1, 2])
    hit = [(row["order_id"], "hit", 1) for row in first.orders if row["id"] == 2]
    output.night("answers", [3], on=1, responses=hit, basket=(0,))
    output.night("a year on", [4], on=365)
    assert output.keys() == {"1", "2", "3", "4"}
    output.night("a day more", [4], on=366)
    assert output.keys() == {"2", "3", "4"}
    assert output.night("back", [1, 2], on=900).actions == {"order": 6}


@pytest.mark.parametrize(("cap", "orders"), [(None, 93), (HIGHEST, 1)])
def test_a_bill_beyond_64_bits_is_exact(output, cap, orders):
    config = {"products": products((HIGHEST, 1, 1), a=[0], b=[1], c=[2]), "budget": {}}
    run = output.night("first", range(93), config=config, basket=(0,), cap=cap)
    assert len(run.orders) == orders
    assert Decimal(run.manifest["spend"]["total"]) == orders * HIGHEST
    second = output.night("second", [], on=3, config=config, basket=(0,))
    assert Decimal(second.manifest["spend"]["ledger_change"]) == -orders * HIGHEST


def test_prices_that_one_records_bill_could_overflow_are_refused():
    with pytest.raises(DataError, match="larger unit"):
        require_exact_bills(spec_of(PLANTED | {"costs": {f"c{number}": HIGHEST for number in range(93)}}))


NUMBERS = range(100_000, 100_040)


@pytest.mark.parametrize("spell", [float, "{}.0".format, "{:.5e}".format, " {} ".format, Decimal])
def test_a_whole_number_is_one_id_however_it_is_written(output, spell):
    output.night("first", NUMBERS)
    assert set(output.night("second", list(map(spell, NUMBERS)), on=1).actions) == {"pending"}


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("{:09}".format, str),
        (str, "{:,}".format),
        (str, "{},0".format),
        (str, "'{}'".format),
        (str, "ACC-{}".format),
        ("ab{}".format, "AB{}".format),
        ("12-{}-ff".format, "12{}FF".format),
        ("1-{}".format, "1/{}".format),
        (lambda n: str(n**3 * 1001), lambda n: repr(float(n**3 * 1001))),
        (lambda n: str(n**3 * 7), lambda n: f"{n**3 * 7:.5E}"),
    ],
)
def test_a_night_of_ids_in_disguise_is_refused(output, before, after):
    output.night("first", list(map(before, NUMBERS)))
    with pytest.raises(DataError, match=r"another spelling.*--allow-similar-ids"):
        output.night("second", list(map(after, NUMBERS)), on=1)
    assert set(output.night("second", list(map(before, NUMBERS)), on=1).actions) == {"pending"}


def test_ids_in_disguise_are_found_among_many_new_ones_and_one_alone_only_warns(output):
    output.night("first", [f"{number:09}" for number in NUMBERS])
    with pytest.raises(DataError, match="another spelling"):
        output.night("second", [*NUMBERS, *range(8000)], on=1)
    warnings = output.night("second", [100_000, 1, 2], on=1).warnings
    assert "another spelling" in warnings
    assert "100000" not in warnings


@pytest.mark.parametrize(
    ("absent", "new"),
    [
        ([f"n0-{n}" for n in range(300)], [f"n1-{n}" for n in range(300)]),
        ([f"A{n}" for n in range(300)], [f"B{n}" for n in range(300)]),
        ([f"{n:08x}" for n in range(300)], [f"{n:08x}" for n in range(300, 1300)]),
        ([str(10**12 + n) for n in range(1, 300, 2)], [str(10**12 + n) for n in range(0, 300, 2)]),
        ([str(10**12 + n) for n in range(10, 3000, 20)], [str(10**12 + n) for n in range(0, 3000, 20)]),
        ([str(10**18 + n) for n in range(1, 300, 2)], [str(10**18 + n) for n in range(0, 300, 2)]),
    ],
)
def test_neighbouring_ids_are_not_taken_for_disguises(absent, new):
    assert list(SimilarIds(new).among(pa.array(absent))) == []
