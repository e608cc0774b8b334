"""The public interface as a set of facts, so that a release's can be compared with today's."""

import dataclasses
import inspect
import io
import json
import re
from contextlib import redirect_stdout
from importlib import import_module
from pathlib import Path
from typing import get_args

import numpy as np
import pandas as pd
import pyarrow.parquet as pq

import cate_spark
from cate_spark.cli import main
from cate_spark.config_file.schema import OperationSettings, SpecSettings
from cate_spark.learners import CLASSIFIERS
from cate_spark.selection import SELECTORS

GOLDEN_MODELS = Path(__file__).parent / "golden" / "format-1" / "models"


def run(*argv):
    with redirect_stdout(io.StringIO()) as printed:
        assert main(argv) == 0
    return printed.getvalue()


def python_facts():
    exported = {name: getattr(cate_spark, name) for name in cate_spark.__all__}
    yield from (f"cate_spark exports {name}" for name in exported)
    errors = [getattr(cate_spark.errors, name) for name in ("CateError", "ConfigError", "DataError")]
    local_model = type(cate_spark.load(GOLDEN_MODELS / "paper"))
    for thing in (*exported.values(), *errors, local_model, main):
        path = f"{thing.__module__}.{thing.__name__}"
        yield f"{path} exists"
        if thing in errors:
            yield f"{path} exits with {thing.exit_code}"
        elif thing is not local_model:
            yield from _parameters(path, thing)
        if inspect.isclass(thing):
            yield from _class_facts(path, thing)
    for stage in (cate_spark.CateClassifier(), cate_spark.CateModel()):
        for param in stage.params:
            default = stage.getOrDefault(param) if stage.hasDefault(param) else None
            yield f"{type(stage).__name__} has the Param {param.name} = {default!r}"


def _class_facts(path, cls):
    for base in cls.__mro__[1:]:
        if base.__name__ in (
            "ValueError",
            "CateError",
            "Estimator",
            "Model",
            "BaseEstimator",
            "SelectorMixin",
        ):
            yield f"{path} is a {base.__name__}"
    for name, member in inspect.getmembers(cls):
        function = getattr(member, "fget", member)
        if (
            inspect.isroutine(function)
            and name[0] != "_"
            and "cate_spark" in str(inspect.getmodule(function))
        ):
            yield f"{path}.{name} exists"
            yield from _parameters(f"{path}.{name}", function)


def _parameters(path, function):
    """A new parameter adds a fact, unless it is required: that changes the list of required ones."""
    parameters = list(inspect.signature(function).parameters.values())
    yield f"{path} requires {[p.name for p in parameters if p.default is p.empty and p.kind < p.VAR_KEYWORD]}"
    for position, p in enumerate(parameters):
        place = f"at position {position}" if p.kind == p.POSITIONAL_OR_KEYWORD else p.kind.description
        yield f"{path} takes {p.name} {place}" + ("" if p.default is p.empty else f" = {p.default!r}")


def command_facts():
    for verb in re.findall(r"^  ([a-z]+) ", run("--help").partition("Commands:")[2], re.M):
        text = run(verb, "--help")
        yield "command " + re.search(r"Usage: cate-spark (.*)", text)[1]
        for flag, value in re.findall(r"^  (--[a-z-]+)( \S+)?", text.partition("Options:")[2], re.M):
            yield f"command {verb} takes {flag}" + " and a value" * bool(value)


def config_facts():
    for section in (SpecSettings, OperationSettings):
        yield from (f"config key {key}" for key in _keys(section, ""))
    for kind, registry in {"selector": SELECTORS, "classifier": CLASSIFIERS}.items():
        for name, module in registry.items():
            yield f"config {kind} {name}"
            for option in dataclasses.fields(import_module(module).Options):
                yield f"config {kind} {name} takes {option.name} = {option.default!r}"


def _keys(annotation, prefix):
    for name, field in getattr(annotation, "model_fields", {}).items():
        yield prefix + {"for": "decisions"}.get(name, name)  # as the releases recorded `reasons.for`
        yield from _keys(field.annotation, f"{prefix}{name}.")
    for inner in get_args(annotation):
        yield from _keys(inner, prefix)


def output_facts(folder):
    """Runs each verb that writes something, on the active SparkSession if there is one."""
    rng = np.random.default_rng(0)
    history = pd.DataFrame(rng.normal(size=(600, 3)), columns=["user_free", "user_a", "user_b"])
    risk = history.user_a + history.user_b + rng.normal(size=600) / 2
    history = history.assign(user_id=np.arange(600), user_y=risk > 0, user_grade=np.digitize(risk, [-1, 1]))
    history.to_parquet(folder / "history.parquet")
    incoming = history.drop(columns=["user_a", "user_b"]).astype({"user_free": str})
    incoming.assign(user_free=incoming.user_free.mask(incoming.index == 0, "12x")).to_csv(
        folder / "tonight.csv"
    )
    common = {"id": "user_id", "observed": ["user_free"], "costs": {"user_a": 1, "user_b": 2}}
    common |= {"classifier": "logistic", "clusters": 1}
    costs = {"false_negative": 90, "false_positive": 60}
    variants = {
        "waterfall": {"label": "user_y", "selector": "waterfall", "rounds": 2, "decision": costs},
        "classes": {"label": "user_grade", "selector": "ensemble", "budget": {"per_record": 3}},
    }
    for name, variant in variants.items():
        (folder / name).mkdir()
        config, model, runs = (folder / name / each for each in ("config.json", "model", "runs"))
        config.write_text(json.dumps(common | variant))
        run("train", "--config", config, "--history", folder / "history.parquet", "--model", model)
        yield from _json_facts(f"{name}: inspect", json.loads(run("inspect", "--model", model, "--json")))

        run(
            "score", "--incoming", folder / "tonight.csv", "--model", model, "--output", runs, "--run-id", "a"
        )
        yield from (f"{name}: a run has {path.name}" for path in (runs / "a").iterdir())
        manifest = json.loads((runs / "a" / "manifest.json").read_text())
        yield from _json_facts(f"{name}: manifest", manifest)
        yield from _json_facts(f"{name}: effective config", manifest["config"], values=True)
        for table in ("plans", "predictions", "rejects", "ledger"):
            for place, field in enumerate(pq.read_table(runs / "a" / table).schema):
                yield f"{name}: {table} column {place} is {field.name}, of type {field.type}"

        local = cate_spark.load(model)
        for method in (local.plan, local.predict, local.rejects):
            for column, kind in method(incoming).dtypes.items():
                yield f"{name}: load().{method.__name__} has {column}, of type {kind}"

    inputs = "--config", folder / "waterfall" / "config.json", "--history", folder / "history.parquet"
    run("evaluate", *inputs, "--output", folder / "evaluation", "--splits", 1, "--no-sweep")
    yield from (f"an evaluation has {path.name}" for path in (folder / "evaluation").iterdir())
    for place, column in enumerate(pd.read_csv(folder / "evaluation" / "results.csv")):
        yield f"results.csv column {place} is {column}"


def spark_ml_facts(spark):
    model = cate_spark.CateModel.from_folder(GOLDEN_MODELS / "waterfall")
    records = spark.read.parquet(str(GOLDEN_MODELS.parent / "records.parquet"))
    for method in (model.transform, model.plan, model.rejects):
        for column, kind in method(records).dtypes:
            yield f"CateModel.{method.__name__} has {column}, of type {kind}"


def _json_facts(path, value, values=False):
    """The user's own names, which all start with `user_` here, are no part of the interface."""
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _json_facts(f"{path}.{'*' if key.startswith('user_') else key}", inner, values)
    elif isinstance(value, list):
        for inner in value:
            yield from _json_facts(f"{path}[]", inner, values)
    elif values:
        yield f"{path} = {value!r}"
    elif value is not None:
        yield f"{path} is " + ("text" if isinstance(value, str) else "a number or a truth value")


def facts(spark, folder):
    return {*python_facts(), *command_facts(), *config_facts(), *output_facts(folder), *spark_ml_facts(spark)}
