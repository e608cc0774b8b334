"""Imports point down the list in docs/architecture.md, and the mathematics loads no Spark."""

import ast
import re
import subprocess
import sys

import pytest

from cate_spark.learners import CLASSIFIERS
from cate_spark.selection import SELECTORS
from tests.conftest import ROOT

PACKAGE = ROOT / "cate_spark"
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or path.name[0] != "_")
# Entry points share their results' types, and the orchestrating packages share their steps.
SIDEWAYS = {("ml", "local"), ("evaluation", "training")}


def documented_levels():
    picture = re.search(
        r"```\ncate_spark/.*?\n(.*?)```", (ROOT / "docs" / "architecture.md").read_text(), re.S
    )[1]
    rows = [
        re.findall(r"(\w+)(?:/|\.py)", re.split(r"\s{3,}", line.strip())[0]) for line in picture.splitlines()
    ]
    return {name: level for level, names in enumerate(rows) for name in names}


def imports_of(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def package_of(path):
    return path.relative_to(PACKAGE).parts[0].removesuffix(".py")


def test_the_picture_shows_every_package():
    assert set(documented_levels()) == set(map(package_of, MODULES))


def test_imports_point_down():
    levels = documented_levels()
    edges = {
        (package_of(path), name.split(".")[1])
        for path in MODULES
        for name in imports_of(path)
        if name.startswith("cate_spark.") and not name.endswith("__version__")
    }
    assert {(a, b) for a, b in edges - SIDEWAYS if a != b and levels[a] >= levels[b]} == set()


def test_nothing_below_the_spark_package_imports_pyspark():
    levels = documented_levels()
    below = [path for path in MODULES if levels[package_of(path)] > levels["spark"]]
    assert [path for path in below if any(name.startswith("pyspark") for name in imports_of(path))] == []


def test_no_private_module_of_a_library_is_imported():
    private = re.compile(r"(?!cate_spark|__future__).*\._|pyspark\.sql\.pandas")
    found = {path.name for path in MODULES for name in imports_of(path) if private.match(name)}
    assert found == {"internals.py"}


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        ("cate_spark.nightly.bucket_work, cate_spark.local", "pyspark sklearn lightgbm pydantic sqlglot"),
        (", ".join([*SELECTORS.values(), *CLASSIFIERS.values(), "cate_spark.training.pipeline"]), "pyspark"),
    ],
    ids=["scoring", "training"],
)
def test_layers_load_only_what_they_need(modules, unwanted):
    code = f"import sys, {modules}; print(*set({unwanted.split()}) & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )
