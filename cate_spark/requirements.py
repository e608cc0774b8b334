"""The oldest version of each library that the package runs on, and the check of the installed versions.

setup.py reads this file without the package, so it imports only the standard library.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import metadata

# Each is a release that exists, because tests/stores/test_versions.py installs exactly these.
LOWEST_VERSIONS = {
    "fsspec": "2024.12",
    "jinja2": "3.1",
    "joblib": "1.2",
    "lightgbm": "4.5",  # earlier ones fill standard output with their log
    "numpy": "1.23.2",
    "pandas": "1.5",
    "pyarrow": "17",  # 14 and 15 crash the process, and before 17 a filter takes no NumPy mask
    "pydantic": "2.7",
    "pyspark": "3.5",
    "python-calamine": "0.4",  # the first that reports merged cells
    "rich": "13",
    "ruamel.yaml": "0.18",
    "scikit-learn": "1.7",
    "scipy": "1.9.2",
    "sqlglot": "30.37",  # earlier ones bind some operators in another order than Spark does
    "threadpoolctl": "3.1",
    "typer": "0.16",
    "webencodings": "0.5.1",
    "xxhash": "3.2",
}


def version_faults(versions: Mapping[str, str] | None = None) -> Iterator[str]:
    """Yields a message for each library that is too old, among these `versions` or else among those installed."""
    for name, installed in (versions or _installed_versions()).items():
        if _version_numbers(installed) < _version_numbers(lowest := LOWEST_VERSIONS.get(name, "")):
            yield (
                f"{name} {installed} is installed, but cate_spark needs {lowest} or newer. "
                f"Run `pip install '{name}>={lowest}'`, for the executors too."
            )


def _installed_versions() -> dict[str, str]:
    versions = {}
    for name in LOWEST_VERSIONS:
        # A cluster puts PySpark on the path without installing it.
        with suppress(metadata.PackageNotFoundError):
            versions[name] = metadata.version(name)
    return versions


def _version_numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall("[0-9]+", version)]
