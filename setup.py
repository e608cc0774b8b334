"""Loose bounds, so that the package fits a managed platform's libraries. conf/*.lock has exact versions."""

import os
from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

PACKAGE = Path(__file__).parent / "cate_spark"
LOWEST_VERSIONS = run_path(str(PACKAGE / "requirements.py"))["LOWEST_VERSIONS"]
UPPER_BOUNDS = {"pandas": ",<3"}  # PySpark does not support pandas 3
EXTRAS = {"pyspark": "[sql]"}
# A managed platform brings its own PySpark, and may refuse a library that asks for one.
LEFT_OUT = ["pyspark"] if os.environ.get("CATE_SPARK_WITHOUT_PYSPARK") else []

setup(
    name="cate-spark",
    version=run_path(str(PACKAGE / "__init__.py"))["__version__"],
    description="Learn which data is worth buying for whom, and plan the purchases in a nightly Spark job.",
    packages=find_packages(include=["cate_spark", "cate_spark.*"]),
    package_data={
        "cate_spark": ["py.typed", "report/templates/*", "targets/*/templates/*", "spark/log4j2.properties"]
    },
    include_package_data=False,
    entry_points={"console_scripts": ["cate-spark = cate_spark.cli:main"]},
    python_requires=">=3.10",
    install_requires=[
        f"{name}{EXTRAS.get(name, '')}>={lowest}{UPPER_BOUNDS.get(name, '')}"
        for name, lowest in LOWEST_VERSIONS.items()
        if name not in LEFT_OUT
    ],
    extras_require={
        "benchmark": ["lleaves", "llvmlite<0.45", "mrmr-selection", "psutil"],
        "connect": ["pyspark[connect]"],
        "dev": [
            "build",
            "hypothesis",
            "markdown-it-py",
            "mypy",
            "numba",
            "psutil",
            "pytest",
            "pyyaml",
            "ruff",
        ],
        "numba": ["numba>=0.57"],
    },
)
