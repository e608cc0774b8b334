"""Wrong mixes of Java and Spark, and a platform's own PySpark."""

import os
import re
import sys
import zipfile
from pathlib import Path

import pytest

from tests.conftest import ROOT
from tests.e2e.test_platforms import checkout, run  # noqa: F401

pytestmark = pytest.mark.platform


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
    needed = re.findall(r"^Requires-Dist: (\w+)[^;\n]*$", metadata.read_text(), re.M)
    assert "pyarrow" in needed
    assert "pyspark" not in needed
