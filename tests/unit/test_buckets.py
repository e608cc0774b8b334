"""However many buckets a night has, its tables are the same."""

import shutil
from datetime import date
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from cate_spark.data.ids import hash_buckets
from cate_spark.errors import CateError, DataError
from cate_spark.ledger.cap import Limits, count_baskets, share_out
from cate_spark.ledger.rebuild import rebuild_ledger
from cate_spark.ledger.runner import LocalRunner
from cate_spark.nightly import bucket_work
from cate_spark.nightly.buckets import BUCKET_BYTES, choose_buckets
from cate_spark.registry.store import ModelStore
from tests.nights import Output, night_in_process
from tests.simulation import ledger_rows, rows_of

GOLDEN = Path(__file__).parents[1] / "golden"


def published(output, run_id):
    return [
        sorted(rows_of(output.folder / run_id / name), key=str) for name in ("plans", "predictions", "ledger")
    ]


def play(output, buckets):
    """Four nights under a cap, with answers, retries, and records that come and go."""
    responses, runs = [], []
    for night, count in enumerate(buckets):
        ids = range(20 * night, 20 * night + 70)
        run = output.night(f"n{night}", ids, on=2 * night, cap=150, responses=responses, buckets=count)
        statuses = ["hit", "no_hit", "error"]
        responses = [
            (row["order_id"], statuses[int(row["order_id"], 16) % 3], row["attempt"]) for row in run.orders
        ]
        responses = [*(each for each in responses if each[0] < "c"), ("f" * 32, "hit", 1)]
        runs.append((published(output, f"n{night}"), run.manifest["actions"], run.warnings))
    return runs


def test_a_ledger_grows_and_shrinks_its_buckets_and_no_table_changes(tmp_path, monkeypatch):
    expected = play(Output(tmp_path / "one"), [1, 1, 1, 1])
    monkeypatch.setattr(bucket_work, "_MOST_BATCH_RECORDS", 7)
    output = Output(tmp_path / "many")
    assert play(output, [3, 3, 7, 2]) == expected
    assert min(expected[-1][1][action] for action in ("order", "pending", "deferred", "missing")) > 0
    assert {file.name.partition("-")[2] for file in max(output.ledger.glob("*.state")).iterdir()} == {
        "00000-of-00002.parquet",
        "00001-of-00002.parquet",
    }


def test_a_rebuild_gives_the_state_that_the_nights_did(tmp_path):
    play(output := Output(tmp_path), [2, 2, 2, 2])
    expected = ledger_rows(output.ledger)
    assert expected["state"]
    assert expected["deferred"]
    shutil.rmtree(output.ledger)
    rebuild_ledger(str(tmp_path))
    assert ledger_rows(output.ledger) == expected


def test_a_rebuild_from_the_tables_alone_gives_the_same_orders(tmp_path):
    """That is all that a run of format 1 or 2 has."""
    play(output := Output(tmp_path), [2, 2, 2, 2])

    def orders():
        return [row | {"last_seen": 0} for row in ledger_rows(output.ledger)["state"]]

    expected = orders()
    for folder in (output.ledger, *tmp_path.glob("*/_state")):
        shutil.rmtree(folder)
    assert "read from its tables" in rebuild_ledger(str(tmp_path)).warnings[0]
    assert orders() == expected


def test_the_copies_of_one_id_are_all_rejected_and_fill_no_single_bucket(tmp_path):
    output = Output(tmp_path)
    output.night("first", [7], buckets=4)
    run = output.night("second", [7] * 300 + list(range(8, 40_000)), on=1, cap=1, buckets=4)
    assert run.manifest["reject_causes"] == [{"column": "id", "cause": "the id is repeated", "rows": 300}]
    assert len(list((tmp_path / "second/rejects").iterdir())) == 4
    assert output.keys() >= {"7"}


def test_respelled_ids_are_found_in_other_buckets(tmp_path):
    Output(tmp_path).night("first", [f"00{n}" for n in range(100, 130)], buckets=5)
    with pytest.raises(DataError, match="30 of 30 new ids"):
        Output(tmp_path).night("second", range(100, 130), on=1, buckets=5)


@pytest.mark.parametrize("golden", ["format-2", "format-3"])
def test_carried_records_of_an_earlier_layout_keep_their_cells(tmp_path, golden):
    version, runs = (
        ModelStore(GOLDEN / golden / "models/waterfall").open(),
        shutil.copytree(GOLDEN / golden / "runs", tmp_path / "r"),
    )
    model, first = version.model(), rows_of(runs / "first/predictions")
    nobody = pq.read_table(GOLDEN / golden / "records.parquet")[:0]
    for day, buckets in ((2, 3), (3, 2)):
        night_in_process(runs, model, version.card(), str(day), date(2025, 3, day), nobody, buckets=buckets)
        found = {row["id"]: row["probability"] for row in rows_of(runs / str(day) / "predictions")}
        assert found == pytest.approx(
            {row["id"]: row["probability"] for row in first if row["status"] != "final"}
        )
        assert {row["action"] for row in rows_of(runs / str(day) / "plans")} == {"pending"}


def test_a_file_that_is_not_stored_exactly_commits_nothing(tmp_path, monkeypatch):
    store = LocalRunner.store

    def as_text(self, blobs, folder):
        return store(
            self,
            [
                b._replace(data=bytes(b.data).replace(b"\xff", b"?")) if b.label == "plans" else b
                for b in blobs
            ],
            folder,
        )

    monkeypatch.setattr(LocalRunner, "store", as_text)
    with pytest.raises(CateError, match="did not reach"):
        Output(tmp_path).night("first", range(900), buckets=2)
    assert not [path for path in tmp_path.rglob("*") if path.is_file()]


def test_what_repeated_and_failed_tasks_left_behind_is_passed_over(tmp_path, monkeypatch):
    expected, store = play(Output(tmp_path / "clean"), [2, 2]), LocalRunner.store

    def with_leftovers(self, blobs, folder):
        return store(self, [*(b._replace(data=bytes(b.data)[:-9]) for b in blobs), *blobs, *blobs], folder)

    monkeypatch.setattr(LocalRunner, "store", with_leftovers)
    assert play(Output(tmp_path / "littered"), [2, 2]) == expected


def test_a_ledger_file_that_is_passed_over_orders_nothing(tmp_path, monkeypatch):
    Output(tmp_path).night("first", range(20), buckets=2)
    monkeypatch.setattr(LocalRunner, "read_files", lambda self, files, work: list(work(iter(files[1:]))))
    with pytest.raises(CateError, match="passed over a file of the ledger"):
        Output(tmp_path).night("second", range(20), on=1, buckets=2)


@pytest.mark.parametrize("seed", range(10))
def test_a_cap_shared_out_over_buckets_equals_one_queue_of_records(seed):
    rng = np.random.default_rng(seed)
    hashes = rng.integers(-(2**63), 2**63, 400)
    queue = pa.table(
        {"priority": rng.integers(-3, 3, 400), "bill": rng.integers(0, 6, 400), "tie_break_hash": hashes}
    )
    money = left = int(rng.integers(0, 1100))
    expected = set()
    for row in sorted(
        queue.to_pylist(), key=lambda row: (-row["priority"], row["bill"], row["tie_break_hash"])
    ):
        if row["bill"] > left:
            expected.add(row["tie_break_hash"])
        else:
            left -= row["bill"]
    queues = [queue.filter(hash_buckets(hashes, 7) == bucket) for bucket in range(7)]
    quotas = share_out(money, list(map(count_baskets, queues)))
    deferred = (
        own.filter(Limits.of_quotas(quota, own).defers(own))
        for quota, own in zip(quotas, queues, strict=True)
    )
    assert {each for own in deferred for each in own["tie_break_hash"].to_pylist()} == expected


@pytest.mark.parametrize(
    ("full_buckets", "current", "cores", "expected"),
    [
        (0.5, 9, 64, 1),
        (10, 0, 2, 10),
        (11.5, 10, 2, 10),
        (20, 10, 2, 20),
        (6, 10, 2, 10),
        (3, 10, 2, 4),
        (3, 0, 16, 16),
    ],
)
def test_the_number_of_buckets_follows_the_load_but_not_its_small_changes(
    full_buckets, current, cores, expected
):
    assert choose_buckets(full_buckets * BUCKET_BYTES, current, 1, cores) == expected
