"""The oldest libraries that are allowed, wrong mixes of Java and Spark, and a platform's own PySpark."""

import os
import re
import sys
import zipfile
from pathlib import Path

import numpy as np
import pytest
import yaml

from cate_spark import load
from cate_spark.requirements import LOWEST_VERSIONS
from tests.conftest import ROOT
from tests.e2e.test_platforms import checkout, run  # noqa: F401
from tests.spark.nights import Nights, save
from tests.stores import installs
from tests.support import PLANTED, SIGNALS, planted
from tests.unit.test_reader import workbook

pytestmark = pytest.mark.platform


def test_the_lowest_versions_train_and_run_nights(downloads, new_driver, tmp_path):
    cate, model = new_driver(installs.lowest_versions(downloads), {}), tmp_path / "model"
    config = PLANTED | {"classifier": "boosting", "budget": {"average": 1}}
    config["rules"] = {signal: {"eligible": "consent AND name <> 'o''hara'"} for signal in SIGNALS}
    (tmp_path / "config.yaml").write_text(yaml.safe_dump(config))
    history = save(planted(3000).drop(columns="segment").assign(consent=True, name="ann"), tmp_path)
    cate("train", "--config", tmp_path / "config.yaml", "--history", history, "--model", model)

    new = planted(200, seed=1)
    new = new.assign(
        consent=np.where(new.index % 5, "yes", "no"), name=np.where(new.index % 7, "Ann", "O'Hara")
    )
    free = new[["id", "income", "age", "consent", "name"]]
    (tmp_path / "new.xlsx").write_bytes(workbook(Applications=[list(free), *free.to_numpy().tolist()]))
    nights, carry = Nights(cate, model, tmp_path), "orders.carry_open=true"
    orders = nights.score(tmp_path / "new.xlsx", carry).orders
    eligible = new.query("consent == 'yes' and name == 'Ann'").set_index("id")
    assert sorted(orders.id) == sorted(eligible.index)
    assert list(orders["product"]) == [SIGNALS[segment] for segment in eligible.segment[orders.id]]

    flags, joined = [], free.copy()
    for signal, own in orders.groupby("product"):
        eligible.loc[own.id, [signal]].to_csv(tmp_path / f"{signal}.csv")
        flags += ["--vendor-file", f"{signal}={tmp_path / signal}.csv"]
        joined[signal] = new[signal].where(new.id.isin(own.id))
    second = nights.score(free[:0], carry, on=1, flags=flags)
    predictions = second.predictions.set_index("id").loc[eligible.index]
    assert (set(predictions.status), len(second.orders)) == ({"final"}, 0)
    # This process has the locked versions, which must give the same model the same answers.
    expected = load(model).predict(joined).set_index("id").loc[eligible.index]
    np.testing.assert_allclose(predictions.probability, expected.probability, rtol=1e-9)
    assert np.corrcoef(predictions.probability, eligible.y)[0, 1] > 0.4


def test_check_says_which_java_spark_3_5_needs(spark_3_5, tmp_path):
    releases = [
        *Path("/usr/lib/jvm").glob("*/release"),
        *Path(os.environ.get("JAVA_HOME", "/")).glob("../*/release"),
    ]
    newer = [file.parent for file in releases if re.search(r'^JAVA_VERSION="[2-9]\d', file.read_text(), re.M)]
    if not newer:
        pytest.skip("there is no Java 20 or newer under /usr/lib/jvm, or beside JAVA_HOME")
    done = run(spark_3_5, ROOT / "jobs/cate.py", "check", cwd=tmp_path, expect=2, JAVA_HOME=newer[0])
    assert "Install Java 17" in done.stderr
    assert "Traceback" not in done.stderr


def test_a_wheel_can_be_built_that_does_not_ask_for_pyspark(checkout, tmp_path):  # noqa: F811
    run(
        sys.executable,
        "-m",
        "build",
        "--outdir",
        tmp_path,
        checkout,
        cwd=tmp_path,
        CATE_SPARK_WITHOUT_PYSPARK=1,
    )
    wheel = zipfile.Path(next(tmp_path.glob("*.whl")))
    [metadata] = (folder / "METADATA" for folder in wheel.iterdir() if folder.name.endswith(".dist-info"))
    needed = re.findall(r"^Requires-Dist: ([\w.-]+)[^;\n]*$", metadata.read_text(), re.M)
    assert set(needed) == set(LOWEST_VERSIONS) - {"pyspark"}
