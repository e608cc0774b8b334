"""The shipping of this package to a session's workers, so that they run the driver's code, installed or not."""

from __future__ import annotations

import atexit
import shutil
import tempfile
import threading
import zipfile
from functools import cache
from pathlib import Path
from weakref import WeakSet

from pyspark.sql import SparkSession

_PACKAGE = Path(__file__).parents[1]
_shipped_to: WeakSet[object] = WeakSet()
_lock = threading.Lock()  # CrossValidator fits in threads


def ship_package(spark: SparkSession) -> None:
    """Sends the package to the workers as a zip file, once for each connection to a cluster. Changes no setting."""
    if not _PACKAGE.is_dir():  # the package is already an archive, sent through --py-files
        return
    connection = spark if is_connect(spark) else spark.sparkContext
    with _lock:
        if connection in _shipped_to:
            return
        if is_connect(spark):
            spark.addArtifacts(_zipped_package_path(), pyfile=True)
        else:
            spark.sparkContext.addPyFile(_zipped_package_path())
        _shipped_to.add(connection)


def is_connect(spark: SparkSession) -> bool:
    """Returns whether the session is a client of Spark Connect, which has no JVM or SparkContext of its own."""
    return ".connect." in type(spark).__module__


@cache
def _zipped_package_path() -> str:
    folder = Path(tempfile.mkdtemp(prefix="cate_spark-"))
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    path = folder / f"{folder.name}.zip"  # Spark refuses two files of one name
    with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
        for source in _PACKAGE.rglob("*.py"):
            archive.write(source, source.relative_to(_PACKAGE.parent))
    return str(path)
