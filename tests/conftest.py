import os
import sys
from pathlib import Path

import pytest

from cate_spark.nightly.platform import MIN_BUCKETS_KEY

ROOT = Path(__file__).parents[1]
# Tiny tables never repay the optimising compiler. Without it, the default code cache is too small for Spark.
QUICK_JVM = "-XX:TieredStopAtLevel=1 -XX:ReservedCodeCacheSize=400m -XX:+UseSerialGC"
MOUNTED = "viewfs://mounted/disk"  # the local disk, by a URL that only Spark can open


@pytest.fixture(scope="session")
def spark(tmp_path_factory):
    """The one SparkSession of the whole suite."""
    from pyspark.sql import SparkSession

    os.environ["PYSPARK_PYTHON"] = sys.executable
    os.environ["PYTHONPATH"] = str(ROOT)
    os.environ["SPARK_LOCAL_IP"] = "127.0.0.1"
    session = (
        SparkSession.builder.master("local[2]")
        .config("spark.ui.enabled", "false")
        .config("spark.ui.showConsoleProgress", "false")
        .config("spark.sql.shuffle.partitions", "2")
        .config("spark.driver.memory", "2g")
        .config("spark.driver.extraJavaOptions", QUICK_JVM)
        .config("spark.sql.codegen.cache.maxEntries", "2000")
        .config("spark.python.sql.dataFrameDebugging.enabled", "false")
        .config("spark.hadoop.fs.viewfs.mounttable.mounted.link./disk", "file:///")
        .config("spark.sql.warehouse.dir", str(tmp_path_factory.mktemp("warehouse")))
        .getOrCreate()
    )
    session.sparkContext.setLogLevel("OFF")
    yield session
    session.stop()


@pytest.fixture
def on_executors(spark):
    """Makes even the smallest night run as Spark jobs, in two buckets."""
    spark.conf.set(MIN_BUCKETS_KEY, "2")
    yield
    spark.conf.unset(MIN_BUCKETS_KEY)


@pytest.fixture(params=["", MOUNTED], ids=["driver_on_a_path", "executors_on_a_url"])
def way(request):
    """What to put before an absolute path. The two cases differ in every way in which a night can be run."""
    if request.param:
        request.getfixturevalue("on_executors")
    return request.param


@pytest.fixture(scope="session")
def public_data():
    """Public data sets that may not be redistributed, so they sit beside the checkout."""
    folder = ROOT.parent / "shared" / "data"
    if not folder.is_dir():
        pytest.skip("the public data sets are not beside this checkout")
    return folder


@pytest.fixture
def cate(spark, capsys):
    """Runs a verb in this process, checks its exit code, and returns all that it printed."""
    from cate_spark.cli import main

    def run(*argv, expect=0):
        capsys.readouterr()
        code = main([str(word) for word in argv])
        printed = "".join(capsys.readouterr())
        assert code == expect, printed
        assert expect == 0 or "Traceback" not in printed
        return printed

    return run
