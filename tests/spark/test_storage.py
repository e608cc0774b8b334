"""Files that only Spark can reach, and catalog tables, beside the same on a local disk."""

import gzip
import json
import shutil

import pandas as pd
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import cate_spark
from cate_spark.errors import DataError
from cate_spark.nightly.platform import MIN_BUCKETS_KEY
from cate_spark.nightly.scoring import NightScorer
from cate_spark.registry.store import ModelStore
from cate_spark.spark import files
from cate_spark.storage import consensus
from tests.conftest import MOUNTED
from tests.spark.nights import Nights, save, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, state_of

FREE = ["id", "income", "age"]
CONFIG = PLANTED | {"reasons": 2, "audit_only": "segment"}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return store(bundle_of(state_of(planted(2000), CONFIG)), tmp_path_factory.mktemp("model"))


def contents(folder):
    """The last bits of a linear model's probability depend on the batch that a record is in."""
    table = pq.read_table(folder)
    if "probability" in table.column_names:
        table = table.drop_columns("probability").append_column(
            "probability", pc.round(table["probability"], 10)
        )
    return table.schema.remove_metadata(), sorted(table.to_pylist(), key=str)


def test_the_driver_and_the_executors_write_the_same_tables_as_the_buckets_change(
    cate, spark, model, tmp_path, on_executors
):
    truth, keys = planted(300, seed=1), ("orders.carry_open=true", "keep_records=true", "budget.nightly=400")
    truth.loc[7, "id"] = None
    runs = []
    for name, ways in {"direct": ["", "", "", ""], "mixed": [MOUNTED, MOUNTED, "", ""]}.items():
        (folder := tmp_path / name).mkdir()
        truth[[*FREE, "segment"]].to_parquet(folder / "new.parquet")
        (folder / "none.csv.gz").write_bytes(gzip.compress(b"id;income;age\n"))
        flags, own = [], []
        for night, way in enumerate(ways):
            spark.conf.set(MIN_BUCKETS_KEY, 1 if name == "direct" else (2, 2, 5, 1)[night])
            incoming = folder / ("none.csv.gz" if night else "new.parquet")
            own.append(
                Nights(cate, model, folder, way).score(
                    incoming, *keys, on=night, run_id=f"n:{night}", flags=flags
                )
            )
            own[-1].folder = own[-1].folder.with_name(f"n%3A{night}")
            answers = own[-1].orders.query("product == 'signal0'").merge(truth)[["order_id", "signal0"]]
            answers.to_csv(folder / f"answers {night}.csv", index=False)
            flags = ["--vendor-file", f"signal0={way}{folder}/answers*.csv"]
        runs.append(own)
    for direct, mixed in zip(*runs, strict=True):
        for table in ("plans", "predictions", "rejects", "ledger", "records"):
            assert contents(direct.folder / table) == contents(mixed.folder / table)
        assert direct.manifest["rows"] == mixed.manifest["rows"]
    assert min(runs[1][1].manifest["rows"][name] for name in ("records", "plans", "open")) > 0

    output = f"{MOUNTED}{runs[1][0].folder.parent}"
    shutil.rmtree(runs[1][0].folder.parent / "_ledger")
    assert "Runs replayed  4" in cate("rebuild", "--output", output)
    cate("monitor", "--runs", output, "--output", f"{MOUNTED}{tmp_path}/monitor")
    assert pd.read_csv(tmp_path / "monitor/invoices.csv").orders.sum() == sum(
        len(run.orders) for run in runs[0]
    )


def test_every_verb_takes_a_url(cate, tmp_path):
    planted(400).to_csv(tmp_path / "history.csv", index=False)
    (tmp_path / "c.yaml").write_text(json.dumps(PLANTED | {"clusters": 1}))
    at = f"{MOUNTED}{tmp_path}"
    flags = "--config", f"{at}/c.yaml", "--history", f"{at}/history.csv", "--model", f"{at}/model"
    cate("train", *flags)
    cate("replan", *flags, "--set", "budget.per_record=1")
    first, second = ModelStore(tmp_path / "model").versions()
    assert cate_spark.load(f"{at}/model", first).version == first
    other = first if ModelStore(tmp_path / "model").live_version() == second else second
    assert "in place of" in cate("promote", other, "--model", f"{at}/model")
    assert other in cate("inspect", "--model", f"{at}/model")
    assert len(cate_spark.load(f"{at}/model").predict(f"{at}/hist*.csv")) == 400
    assert "label:" in cate("init", f"{at}/history.csv", "--label", "y")
    assert "ok      output" in cate("check", "--output", f"{at}/runs")


@pytest.mark.parametrize("location", ["dbfs:/runs", "nowhere://bucket/runs", "viewfs://unmounted/runs"])
def test_a_location_that_cannot_be_reached_is_no_local_folder(cate, model, tmp_path, monkeypatch, location):
    monkeypatch.chdir(tmp_path)
    code = 1 if location.startswith("viewfs") else 2
    flags = "--incoming", save(planted(3)[FREE], tmp_path), "--model", model, "--output", location
    assert "reach" in cate("score", *flags, expect=code)
    assert len(list(tmp_path.iterdir())) == 1


def test_a_text_file_past_the_limit_is_refused(cate, model, tmp_path, monkeypatch, on_executors):
    monkeypatch.setattr(files, "MOST_HANDED_BYTES", 10)
    planted(3)[FREE].to_csv(tmp_path / "new.csv")
    assert "Split it" in Nights(cate, model, tmp_path, MOUNTED).score(tmp_path / "new.csv", expect=3).printed


def test_a_run_that_was_killed_within_its_commit_is_finished_by_the_next(cate, model, tmp_path, monkeypatch):
    nights, incoming = Nights(cate, model, tmp_path, MOUNTED), save(planted(20, seed=1)[FREE], tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(consensus, "_agree", lambda *_: 1 / 0)
        assert (
            cate_spark.cli.main(
                [
                    "score",
                    "--incoming",
                    incoming,
                    "--model",
                    model,
                    "--output",
                    f"{MOUNTED}{nights.output}",
                    "--run-id",
                    "a",
                    "--run-date",
                    "2025-03-01",
                ]
            )
            == 1
        )
    run = nights.score(incoming, run_id="b", on=1)
    assert "'a' was cut short" in run.printed
    assert set(run.plans.action) == {"pending"}

    state = next((nights.output / "_ledger").glob("00000002*.state/*.parquet"))
    state.write_bytes(b"")
    assert "does not match" in nights.score(incoming, on=2, expect=3).printed


def test_a_cluster_that_passes_over_damaged_files_does_not_for_us(cate, spark, model, tmp_path, on_executors):
    path = save(planted(2000, seed=1)[FREE], tmp_path)
    path.write_bytes(b"PAR1" + b"\xff" * 100 + path.read_bytes()[104:])
    spark.conf.set("spark.sql.files.ignoreCorruptFiles", "true")
    try:
        assert "damaged" in Nights(cate, model, tmp_path, MOUNTED).score(path, expect=3).printed
    finally:
        spark.conf.unset("spark.sql.files.ignoreCorruptFiles")


def test_a_catalog_table_that_changes_during_the_run_is_refused(cate, spark, model, tmp_path, monkeypatch):
    records, score = spark.createDataFrame(planted(5)[FREE]), NightScorer.score
    records.write.saveAsTable("growing")

    def append(*arguments):
        records.write.insertInto("growing")
        return score(*arguments)

    monkeypatch.setattr(NightScorer, "score", append)
    assert "changed during the run" in Nights(cate, model, tmp_path).score("table:growing", expect=3).printed


def test_a_run_is_published_to_a_catalog_once(cate, spark, model, tmp_path):
    nights, incoming = Nights(cate, model, tmp_path), save(planted(50, seed=1)[FREE], tmp_path)
    keys = "publish={plans: risk.plans, predictions: risk.`scores`}"
    assert "publish.plans" in nights.score(incoming, keys, expect=2).printed
    assert not nights.output.exists()
    spark.sql("CREATE DATABASE risk")

    def published(table, run):
        rows = spark.table(table).where(f"run_id = '{run.folder.name}'").toPandas()
        return sorted(map(str, rows[list(run.plans)].values.tolist()))

    first = nights.score(incoming, keys, run_id="a")
    expected = sorted(map(str, first.plans.astype({"run_date": object}).values.tolist()))
    assert published("risk.plans", first) == expected
    # A publisher that was killed has left only some of the rows, and no mark.
    part = spark.createDataFrame(spark.table("risk.plans").head(7), spark.table("risk.plans").schema)
    part.write.insertInto("risk.plans", overwrite=True)
    shutil.rmtree(first.folder / "_published")
    nights.score(incoming, keys, run_id="a")
    assert published("risk.plans", first) == expected

    spark.sql("TRUNCATE TABLE risk.plans")  # a dispatcher deletes the orders that it has sent
    nights.score(incoming, keys, run_id="a")
    nights.score(planted(9, seed=2)[[*FREE, *SIGNALS]], keys, "explore=0.1", on=1)
    assert published("risk.plans", first) == []
    assert spark.table("risk.scores").selectExpr("count(*)", "count(explored)").first() == (59, 9)


@pytest.mark.parametrize("log", ["_delta_log/0.json", "_spark_metadata/0", "metadata/v1.metadata.json"])
def test_the_bare_files_of_a_table_with_a_log_are_refused(spark, model, tmp_path, way, log):
    for file in (tmp_path / "t" / log, tmp_path / "t/data/day=1/0.parquet"):
        file.parent.mkdir(parents=True)
        planted(2)[FREE].to_parquet(file)
    for location in ("", "t", "t/data", "t/data/day=1", "t/data/day=1/0.parquet", "*/data/*/*.parquet"):
        with pytest.raises(DataError, match="catalog name"):
            cate_spark.load(model).predict(f"{way}{tmp_path}/{location}")


def test_check_warns_of_a_mounted_object_store(cate, monkeypatch, tmp_path):
    (mounts := tmp_path / "mounts").write_text(
        f"/dev/a / ext4 rw 0 0\nbucket {tmp_path}/a\\040b fuse.gcsfuse rw 0 0\n"
    )
    monkeypatch.setattr("cate_spark.cli.preflight._MOUNTS", mounts)
    assert "FUSE" in cate("check", "--output", tmp_path / "a b/runs")
    assert "FUSE" not in cate("check", "--output", tmp_path / "runs")
