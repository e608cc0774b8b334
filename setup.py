"""Loose bounds, so that the package fits a managed platform's libraries. conf/*.lock has exact versions."""

import os
from pathlib import Path
from runpy import run_path

from setuptools import find_packages, setup

# A managed platform brings its own PySpark, and may refuse a library that asks for one.
PYSPARK = [] if os.environ.get("CATE_SPARK_WITHOUT_PYSPARK") else ["pyspark[sql]>=3.5"]

setup(
    name="cate-spark",
    version=run_path(str(Path(__file__).parent / "cate_spark" / "__init__.py"))["__version__"],
    description="Learn which data is worth buying for whom, and plan the purchases in a nightly Spark job.",
    packages=find_packages(include=["cate_spark", "cate_spark.*"]),
    package_data={"cate_spark": ["py.typed", "report/templates/*", "spark/log4j2.properties"]},
    include_package_data=False,
    entry_points={"console_scripts": ["cate-spark = cate_spark.cli:main"]},
    python_requires=">=3.10",
    install_requires=[
        "fsspec>=2024.12",
        "jinja2>=3.1",
        "joblib>=1.2",
        "lightgbm>=4.1",
        "numpy>=1.23",
        "pandas>=1.5,<3",  # PySpark does not support pandas 3
        "pyarrow>=14",
        "pydantic>=2.7",
        *PYSPARK,
        "python-calamine>=0.3",
        "rich>=13",
        "ruamel.yaml>=0.18",
        "scikit-learn>=1.7",
        "scipy>=1.9",
        "sqlglot>=30",
        "threadpoolctl>=3.1",
        "typer>=0.16",
        "webencodings>=0.5",
    ],
    extras_require={
        "benchmark": ["lleaves", "llvmlite<0.45", "mrmr-selection", "psutil"],
        "connect": ["pyspark[connect]"],
        "dev": ["build", "hypothesis", "mypy", "numba", "psutil", "pytest", "pyyaml", "ruff"],
        "numba": ["numba>=0.57"],
    },
)
