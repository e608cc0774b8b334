import itertools
from contextlib import ExitStack

import pytest

from tests.conftest import QUICK_JVM
from tests.e2e.test_platforms import environment
from tests.spark.nights import store
from tests.stores import installs
from tests.stores.drivers import Driver
from tests.stores.s3 import s3_server
from tests.support import PLANTED, bundle_of, planted, state_of


@pytest.fixture(scope="session")
def downloads(pytestconfig):
    return pytestconfig.cache


@pytest.fixture(scope="session")
def spark_3_5(downloads):
    return installs.spark_3_5(downloads)


@pytest.fixture(scope="module")
def s3(downloads, tmp_path_factory):
    with s3_server(installs.minio(downloads), tmp_path_factory.mktemp("s3")) as server:
        server.settings["driver.extraClassPath"] = ":".join(map(str, installs.jars(downloads, *installs.S3A)))
        yield server


@pytest.fixture(scope="session")
def model(tmp_path_factory):
    return store(bundle_of(state_of(planted(2000), PLANTED)), tmp_path_factory.mktemp("model"))


@pytest.fixture
def new_driver(tmp_path):
    numbers, variables = (
        itertools.count(),
        environment(SPARK_LOCAL_IP="127.0.0.1", AWS_EC2_METADATA_DISABLED="true"),
    )
    common = {"master": "local[2]", "sql.shuffle.partitions": 2, "driver.extraJavaOptions": QUICK_JVM}
    common["cate_spark.minBuckets"] = 2  # or these small nights would not leave the driver

    def start(python, settings):
        driver = Driver(python, common | settings, tmp_path / f"driver-{next(numbers)}", variables)
        drivers.callback(driver.kill)
        return driver

    with ExitStack() as drivers:
        yield start
