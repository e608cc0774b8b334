import re
import sys
from importlib import metadata

import pytest

from cate_spark.requirements import LOWEST_VERSIONS, version_faults
from cate_spark.spark.compatibility import java_fault, python_faults
from cate_spark.spark.files import spark_url
from tests.conftest import ROOT
from tests.unit.test_layers import MODULES, imports_of


@pytest.mark.parametrize(
    ("spark", "java", "wanted"),
    [("3.5.1", "21", 17), ("4.0.0", "25", 21), ("3.5.6+amzn.0", "1.8", None), ("4.3.0", "25", None)],
)
def test_a_java_that_is_too_new_is_named_with_the_one_to_install(spark, java, wanted):
    fault = java_fault(spark, java)
    assert f"Install Java {wanted}" in fault if wanted else fault is None


def test_pyspark_must_suit_both_its_python_and_its_spark():
    assert not list(python_faults("3.5.6+amzn.0", "3.5.5-amzn-1", has_distutils=True))
    assert not list(python_faults("4.3.0", "4.3.0", has_distutils=False))
    assert "setuptools" in next(python_faults("3.5.1", "3.5.1", has_distutils=False))
    assert "pyspark==3.5.*" in next(python_faults("4.3.0", "3.5.1", has_distutils=True))


@pytest.mark.parametrize(
    ("version", "is_refused"),
    [("14.0.1", True), ("9.0.0", True), ("17.0.0", False), ("100.0.0.dev1+own", False)],
)
def test_a_library_below_its_bound_is_named(tmp_path, monkeypatch, version, is_refused):
    (folder := tmp_path / f"pyarrow-{version}.dist-info").mkdir()
    (folder / "METADATA").write_text(f"Name: pyarrow\nVersion: {version}\n")
    monkeypatch.syspath_prepend(tmp_path)
    start = f"pyarrow {version} is installed, but cate_spark needs 17 or newer"
    assert [fault.startswith(start) for fault in version_faults()] == [True] * is_refused


def test_every_library_that_is_imported_has_a_bound_and_is_locked():
    def key(name):
        return re.sub("[-_.]", "-", name.lower())

    packages = {name.split(".")[0] for path in MODULES for name in imports_of(path)}
    packages -= {*sys.stdlib_module_names, "cate_spark", "numba", "py4j"}  # an extra, and a part of PySpark
    distributions = metadata.packages_distributions()
    bounded = set(map(key, LOWEST_VERSIONS))
    assert {key(distributions.get(package, [package])[0]) for package in packages} - bounded == set()
    for lock in ROOT.glob("conf/*.lock"):
        assert bounded <= set(re.findall(r"^([\w-]+)==", lock.read_text(), re.M)), lock.name


def test_on_databricks_spark_is_not_given_a_volume_as_a_local_file(monkeypatch):
    urls = ["file:///Volumes/a/b", "file:///dbfs/a", "file:///dbfs2/Volumes/a"]
    assert list(map(spark_url, urls)) == urls
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    assert list(map(spark_url, urls)) == ["dbfs:/Volumes/a/b", "dbfs:/a", urls[2]]
