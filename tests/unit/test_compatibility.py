import pytest

from cate_spark.spark.compatibility import java_fault, python_faults
from cate_spark.spark.files import spark_url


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


def test_on_databricks_spark_is_not_given_a_volume_as_a_local_file(monkeypatch):
    urls = ["file:///Volumes/a/b", "file:///dbfs/a", "file:///dbfs2/Volumes/a"]
    assert list(map(spark_url, urls)) == urls
    monkeypatch.setenv("DATABRICKS_RUNTIME_VERSION", "16.4")
    assert list(map(spark_url, urls)) == ["dbfs:/Volumes/a/b", "dbfs:/a", urls[2]]
