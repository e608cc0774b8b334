"""Imports point down the list in CONTRIBUTING.md, and the mathematics loads no Spark."""

import ast
import graphlib
import re
import subprocess
import sys
from collections import Counter

import pytest

from cate_spark.learners import CLASSIFIERS
from cate_spark.model.target import TARGETS
from cate_spark.selection import SELECTORS
from tests.conftest import ROOT

PACKAGE = ROOT / "cate_spark"
MODULES = sorted(path for path in PACKAGE.rglob("*.py") if path.parent != PACKAGE or path.name[0] != "_")
# Entry points share their results' types, and the orchestrating packages share their steps.
SIDEWAYS = {("ml", "local"), ("evaluation", "training")}


def documented_levels():
    picture = re.search(r"```\ncate_spark/.*?\n(.*?)```", (ROOT / "CONTRIBUTING.md").read_text(), re.S)[1]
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


def module_of(path):
    return ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__")


def test_no_import_goes_in_a_circle():
    modules = set(map(module_of, MODULES))
    graph = {
        module_of(path): {name if name in modules else name.rpartition(".")[0] for name in imports_of(path)}
        & modules
        for path in MODULES
    }
    assert set(graphlib.TopologicalSorter(graph).static_order()) == modules


def test_no_two_classes_share_a_name():
    trees = (ast.parse(path.read_text()) for path in MODULES)
    names = Counter(node.name for tree in trees for node in ast.walk(tree) if isinstance(node, ast.ClassDef))
    assert [name for name, count in names.items() if count > 1] == []


def test_few_conditions_outside_targets_and_config_ask_which_target_it_is():
    """A condition counts if it reads one of the keys or properties that tell the targets apart."""
    telling = re.compile(
        r"""(\.|get\(['"])(incumbent|scorecard|learnt_label|sole_training_sample|has_probabilities)\b"""
    )
    found = [
        f"{path.relative_to(PACKAGE)}:{node.lineno}"
        for path in MODULES
        if package_of(path) not in ("targets", "config", "config_file")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.If | ast.IfExp) and telling.search(ast.unparse(node.test))
    ]
    assert len(found) <= 15, found


def test_nothing_below_the_spark_package_imports_pyspark():
    levels = documented_levels()
    below = [path for path in MODULES if levels[package_of(path)] > levels["spark"]]
    assert [path for path in below if any(name.startswith("pyspark") for name in imports_of(path))] == []


def test_no_private_module_of_a_library_is_imported():
    private = re.compile(r"(?!cate_spark|__future__).*\._|pyspark\.sql\.pandas")
    found = {path.name for path in MODULES for name in imports_of(path) if private.match(name)}
    assert found == {"internals.py"}


def parts_of_targets(module):
    return [f"{package}.{module}" for package in TARGETS.values()]


@pytest.mark.parametrize(
    ("modules", "unwanted"),
    [
        (
            ", ".join(["cate_spark.nightly.bucket_work, cate_spark.local", *parts_of_targets("scoring")]),
            "pyspark sklearn scipy lightgbm pydantic sqlglot",
        ),
        (", ".join([*SELECTORS.values(), *CLASSIFIERS.values(), *parts_of_targets("training")]), "pyspark"),
    ],
    ids=["scoring", "training"],
)
def test_layers_load_only_what_they_need(modules, unwanted):
    code = f"import sys, {modules}; print(*set({unwanted.split()}) & set(sys.modules))"
    assert (
        subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
        == "\n"
    )
