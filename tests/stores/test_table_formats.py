"""Real Iceberg and Delta tables, whose folders hold rows that have been deleted."""

import sys

import pytest

from tests.e2e.test_platforms import run
from tests.spark.nights import Nights, save
from tests.spark.test_storage import FREE
from tests.stores import installs
from tests.support import planted

pytestmark = pytest.mark.platform


def test_an_iceberg_table_is_read_at_one_snapshot_and_published_to_once(
    downloads, spark_3_5, new_driver, model, tmp_path
):
    [jar] = installs.jars(downloads, *installs.ICEBERG)
    settings = {
        "driver.extraClassPath": jar,
        "sql.extensions": "org.apache.iceberg.spark.extensions.IcebergSparkSessionExtensions",
        "sql.catalog.lake": "org.apache.iceberg.spark.SparkCatalog",
        "sql.catalog.lake.type": "hadoop",
        "sql.catalog.lake.warehouse": tmp_path / "lake",
    }
    driver, records = new_driver(spark_3_5, settings), planted(300, seed=1)[FREE]
    driver.sql(
        "CREATE TABLE lake.risk.new USING iceberg TBLPROPERTIES ('write.delete.mode' = 'merge-on-read') "
        f"AS SELECT * FROM parquet.`{save(records, tmp_path)}`"
    )
    driver.sql("DELETE FROM lake.risk.new WHERE age > 50")
    assert driver.sql("SELECT count(*) > 0 FROM lake.risk.new.delete_files") == [[True]]
    [[snapshot]] = driver.sql("SELECT snapshot_id FROM lake.risk.new.refs")

    nights, keys = (
        Nights(driver, model, tmp_path),
        "publish={plans: lake.risk.plans, predictions: lake.risk.scores}",
    )
    for location in ("", "/data", "/data/*.parquet"):
        assert "catalog name" in nights.score(f"{tmp_path}/lake/risk/new{location}", expect=3).printed
    first = nights.score("table:lake.risk.new", keys, run_id="a")
    assert first.manifest["inputs"]["incoming"]["snapshot"] == snapshot
    expected = Nights(driver, model, tmp_path / "plain").score(
        save(records.query("age <= 50"), tmp_path), run_id="a"
    )
    assert first.predictions.sort_values("id").to_csv(index=False) == expected.predictions.sort_values(
        "id"
    ).to_csv(index=False)

    driver.sql("DELETE FROM lake.risk.new WHERE age < 30")
    assert "other input" in nights.score("table:lake.risk.new", keys, run_id="a", expect=3).printed
    nights.score(f"table:lake.risk.new VERSION AS OF {snapshot}", keys, run_id="a")
    assert sorted(row[0] for row in driver.sql("SELECT order_id FROM lake.risk.plans")) == sorted(
        first.plans.order_id
    )
    assert driver.sql("SELECT count(*) FROM lake.risk.scores") == [[len(first.predictions)]]
    assert driver.sql(
        "SELECT count(*) FROM lake.risk.plans.snapshots WHERE summary['added-records'] > 0"
    ) == [[1]]


def test_a_delta_tables_folder_partition_and_glob_are_refused(downloads, cate, model, tmp_path, way):
    program = f"""
import deltalake, pyarrow.parquet as pq
deltalake.write_deltalake("delta", pq.read_table({str(save(planted(60), tmp_path))!r}), partition_by="segment")
deltalake.DeltaTable("delta").delete("age > 30")
"""
    run(sys.executable, "-c", program, cwd=tmp_path, PYTHONPATH=installs.library(downloads, "deltalake"))
    for location in ("delta", "delta/segment=0", "delta/*/*.parquet", "del*"):
        printed = Nights(cate, model, tmp_path, way).score(tmp_path / location, expect=3).printed
        assert "Delta" in printed
        assert "table:" in printed
