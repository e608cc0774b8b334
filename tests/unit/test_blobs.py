"""Rows come out of their blobs as they went in, to the last bit."""

import datetime as dt
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

from cate_spark.data.cell_tables import in_one_type
from cate_spark.storage import blobs
from cate_spark.storage.blobs import join_narrow, widen

ODD_DOUBLES = [-0.0, np.nan, np.inf, 2.0**31, 0.1 + 0.2, 1e-320, 21474836.48, float(np.float32(0.1))]
ODD_INTEGERS = [128, -129, 2**15, 2**31, -(2**63), 2**53 + 1]


def random_table(rng, first):
    size = int(rng.integers(0, 600))
    is_bare = rng.random(size) < rng.choice([0, 0.5, 1])

    def column(values, odd):
        if size and rng.random() < 0.3:
            values[rng.integers(size)] = odd[rng.integers(len(odd))]
        return pa.array(values, mask=is_bare | (rng.random(size) < rng.choice([0, 0, 0.1])))

    columns = {
        "row": first + np.arange(size),
        "small": column(rng.integers(-5, 100, size), ODD_INTEGERS),
        "whole": column(rng.integers(0, 10**6, size).astype(float), ODD_DOUBLES),
        "money": column(rng.normal(0, 1e4, size).round(2), ODD_DOUBLES),
        "single": column(rng.random(size, np.float32), [np.nan]),
        "text": pa.array(rng.choice(["a", "", "é"], size), pa.string(), mask=is_bare),
        "decimal": pa.repeat(Decimal("1.10"), size),
        "day": pa.repeat(dt.date(2024, 1, 31), size),
        "list": pa.array([[1]] * size, pa.list_(pa.int64())),
    }
    return pa.table(columns)[1:]


@pytest.mark.parametrize("seed", range(20))
def test_narrow_blobs_restore_every_cell_in_its_bucket(seed, monkeypatch):
    monkeypatch.setattr(blobs, "_NARROWED_BYTES", 20_000)
    monkeypatch.setattr(blobs, "_CHUNK_BYTES", 40_000)
    rng = np.random.default_rng(seed)
    tables = [random_table(rng, 1000 * number) for number in range(8)]
    schema = tables[0].schema
    sent = list(blobs.scatter_narrow("t", ((t, t["row"].to_numpy() % 3) for t in tables), schema))
    for bucket in range(3):
        joined = join_narrow(blobs.unpack(blob for blob in sent if blob.bucket == bucket), schema)
        found = pa.concat_tables(
            widen(t[start : start + 101], schema) for t in joined for start in range(0, len(t), 101)
        )
        expected = [row for table in tables for row in table.to_pylist() if row["row"] % 3 == bucket]
        assert found.schema == schema
        assert repr(found.sort_by("row").to_pylist()) == repr(expected)


def test_amounts_and_absent_products_travel_in_under_a_third_of_the_bytes():
    rng = np.random.default_rng(0)
    is_bare = rng.random(10_000) < 0.5
    table = pa.table({f"c{n}": pa.array(rng.normal(0, 1e4, 10_000).round(2), mask=is_bare) for n in range(9)})
    sent = blobs.scatter_narrow("t", [(table, np.zeros(len(table), int))], table.schema)
    assert sum(len(blob.data) for blob in sent) < table.nbytes / 3


@pytest.mark.parametrize(
    ("first", "second", "is_quantity", "expected"),
    [
        ([7], [0.5], False, [7.0, 0.5]),
        (pa.array([0.1], pa.float32()), [0.5], False, [0.1, 0.5]),
        ([2**53 + 1], [0.5], True, ["9007199254740993", "0.5"]),
        ([7], ["007"], False, ["7", "007"]),
        ([7], ["007"], True, [7.0, 7.0]),
        ([7], ["12x"], True, ["7", "12x"]),
        ([dt.date(2024, 1, 31)], pa.array([None], pa.string()), False, [dt.date(2024, 1, 31), None]),
        ([dt.date(2024, 1, 31)], ["2024-02-01"], False, ["2024-01-31", "2024-02-01"]),
    ],
)
def test_cells_of_different_types_keep_their_meaning_in_one(first, second, is_quantity, expected):
    columns = in_one_type([pa.array(first), pa.array(second)], is_quantity)
    assert repr(pa.concat_arrays(columns).to_pylist()) == repr(expected)
