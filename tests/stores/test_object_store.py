"""Whole nights on S3, through Spark 3.5's own connector, and on a `viewfs://` path."""

import json
import re
import shutil
import sys
import threading
import time
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.conftest import MOUNTED
from tests.spark.nights import Run, day, save
from tests.spark.test_storage import FREE
from tests.stores.s3 import BUCKET
from tests.support import NOISE, PLANTED, SIGNALS, planted

pytestmark = pytest.mark.platform

CONFIG = PLANTED | {"orders": {"carry_open": True}, "budget": {"nightly": 2000}}
# A night is killed as soon as each of these shows: within its work, and then within or just after its commit.
KILLED_AT = ["_ledger/00000002*.work/run/plans", "_ledger/00000002.json*"]


def folder_store(folder, way):
    folder.mkdir()

    def upload(file, name):
        shutil.copy(file, folder / name)
        return f"{way}{folder}/{name}"

    settings = {"hadoop.fs.viewfs.mounttable.mounted.link./disk": "file:///"}
    return SimpleNamespace(
        url=f"{way}{folder}",
        disk=folder,
        settings=settings,
        upload=upload,
        download=lambda name, _: folder / name,
    )


def contents(run):
    frames = (getattr(run, name) for name in ("plans", "predictions", "rejects", "ledger"))
    return [
        sorted(f.drop(columns="model_version", errors="ignore").round(10).to_csv(index=False).splitlines())
        for f in frames
    ]


def three_nights(start, store, scratch, killed_at=()):
    scratch.mkdir()
    (scratch / "config.yaml").write_text(json.dumps(CONFIG))
    common = "--config", store.upload(scratch / "config.yaml", "config.yaml"), "--model", f"{store.url}/model"
    driver, truth = start(), planted(6000, seed=1)
    driver("train", *common, "--history", store.upload(save(planted(3000), scratch), "history.parquet"))
    runs, answers = [], []
    for night in range(3):
        new = store.upload(save(truth[FREE][night::3], scratch), f"new-{night}.parquet")
        argv = (
            "score",
            *common,
            "--incoming",
            new,
            "--output",
            f"{store.url}/runs",
            "--run-date",
            day(night),
            *answers,
        )
        for pattern in killed_at if night == 1 else ():
            driver.start(*argv)
            deadline = time.monotonic() + 300
            while not any((store.disk / "runs").glob(pattern)):
                assert time.monotonic() < deadline, driver.answer()
                time.sleep(0.005)
            driver.kill()
            assert not (store.disk / f"runs/{day(night)}/manifest.json").exists()
            driver = start()
        driver(*argv)
        runs.append(Run(store.download(f"runs/{day(night)}", scratch / f"run-{night}"), ""))
        ordered = runs[-1].orders.query("product == 'signal0'").merge(truth)
        ordered[["order_id", "signal0"]].to_csv(scratch / "answers.csv", index=False)
        answers = "--vendor-file", f"signal0={store.upload(scratch / 'answers.csv', f'answers-{night}.csv')}"
    assert (runs[2].ledger.event == "hit").sum() > 100
    found, erased = list(map(contents, runs)), runs[1].orders[["id"]].sort_values("id")[:1]
    assert "Ordered" in driver("explain", erased.id.iloc[0], "--runs", f"{store.url}/runs")
    driver(
        "erase", "--runs", f"{store.url}/runs", "--ids", store.upload(save(erased, scratch), "ids.parquet")
    )
    driver("explain", erased.id.iloc[0], "--runs", f"{store.url}/runs", expect=3)
    assert "Warning" not in driver("rebuild", "--output", f"{store.url}/runs")
    driver.kill()
    return [*found, contents(Run(store.download(f"runs/{day(1)}", scratch / "erased"), ""))]


@pytest.mark.parametrize("kind", ["s3", "viewfs"])
def test_training_three_nights_and_a_kill_give_the_tables_of_a_local_disk(
    request, new_driver, tmp_path, kind
):
    python, store = sys.executable, folder_store(tmp_path / "mounted", MOUNTED)
    if kind == "s3":
        python, store = request.getfixturevalue("spark_3_5"), request.getfixturevalue("s3")
    found = three_nights(lambda: new_driver(python, store.settings), store, tmp_path / "a", KILLED_AT)
    assert found == three_nights(
        lambda: new_driver(python, {}), folder_store(tmp_path / "disk", ""), tmp_path / "b"
    )


@pytest.fixture
def night(s3, model, tmp_path, request):
    """The words of a night on S3, into a folder of this test's own."""
    incoming = s3.upload(save(planted(500, seed=1)[FREE], tmp_path), "incoming.parquet")
    flags = "--model", model, "--incoming", incoming, "--output", f"{s3.url}/{request.node.name}"
    return lambda run_id, on=0: ("score", *flags, "--run-id", run_id, "--run-date", day(on))


def test_a_race_has_one_winner(s3, spark_3_5, new_driver, night, monkeypatch, tmp_path):
    both, arrived = threading.Barrier(2, timeout=120), []

    def let_both_start_together(request):
        if re.match("PUT .*claims/content-", request) and len(arrived) < 2:
            arrived.append(request)
            both.wait()
        return True

    monkeypatch.setattr(s3.relay, "before_reply", let_both_start_together)
    drivers = {name: new_driver(spark_3_5, s3.settings) for name in "ab"}
    for name, driver in drivers.items():
        driver.start(*night(name))
    (won, _, winner), (lost, printed, loser) = sorted(
        (*driver.answer(), name) for name, driver in drivers.items()
    )
    assert (won, lost, len(set(arrived))) == (0, 3, 2), printed
    assert "Another run committed" in printed
    drivers[loser](*night("next", 1))
    output = s3.download("test_a_race_has_one_winner", tmp_path / "copy")
    assert {path.name for path in output.iterdir()} == {"_ledger", winner, "next"}
    assert set(Run(output / "next", "").plans.action) == {"pending"}


def test_lost_replies_lose_nothing(s3, spark_3_5, new_driver, night, monkeypatch, tmp_path):
    lost = set()

    def lose_each_first_reply(request):
        is_lost = re.match(r"PUT .*/00000001\.(json|published)", request) and request not in lost
        lost.update([request] if is_lost else [])
        return not is_lost

    monkeypatch.setattr(s3.relay, "before_reply", lose_each_first_reply)
    driver = new_driver(spark_3_5, s3.settings)
    driver(*night("first"))
    assert any(request.endswith("/00000001.json") for request in lost)
    driver(*night("next", 1))
    first, second = (
        Run(s3.download(f"test_lost_replies_lose_nothing/{n}", tmp_path / n), "") for n in ("first", "next")
    )
    assert sorted(second.plans.query("action == 'pending'").order_id) == sorted(first.orders.order_id) != []
    assert second.orders.empty


def test_a_night_fetches_little_more_than_its_columns_under_a_limited_role(
    s3, spark_3_5, new_driver, model, tmp_path
):
    rows, rng = planted(400_000, seed=1), np.random.default_rng(0)
    columns = {"id": rows.id}
    for name in [*FREE[1:], *SIGNALS, *NOISE]:  # each needed column lies between others
        columns |= {f"other_{name}_{n}": rng.random(len(rows)) for n in range(3)}
        columns[name] = rows[name] + rng.random(len(rows)) * 1e-4
    pq.write_table(pa.Table.from_pandas(pd.DataFrame(columns)), file := tmp_path / "wide.parquet", 100_000)
    footer = pq.read_metadata(file)
    chunks = [
        footer.row_group(g).column(c) for g in range(footer.num_row_groups) for c in range(len(columns))
    ]
    needed = sum(
        chunk.total_compressed_size for chunk in chunks if not chunk.path_in_schema.startswith("other")
    )

    driver = new_driver(spark_3_5, s3.settings)
    words = "score", "--model", model, "--incoming", s3.upload(file, "wide.parquet"), "--output"
    assert "cannot reach" in driver(*words, f"s3a://{BUCKET}/another-team/runs", expect=2)
    s3.relay.sizes.clear()
    driver(*words, f"{s3.url}/wide-runs")
    print(f"fetched {sum(s3.relay.sizes) / needed:.2f} times the needed {needed:,} bytes")
    assert needed < sum(s3.relay.sizes) <= 1.5 * needed < file.stat().st_size / 2
