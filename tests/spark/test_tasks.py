"""Folds, baskets and splits as Spark tasks. The suite's local session stands in for a cluster."""

import os
import threading
from importlib import import_module
from types import SimpleNamespace

import pytest

from cate_spark.config.operations import Gates, TextFormat
from cate_spark.config_file.config import Config
from cate_spark.errors import BudgetError
from cate_spark.evaluation.evaluator import evaluator_for
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.run import evaluate, read_for_evaluation
from cate_spark.model.target import TARGETS
from cate_spark.spark import history, tasks
from cate_spark.spark.tables import open_table
from cate_spark.training.pipeline import train


def test_each_item_is_a_task_in_another_process_unless_it_is_too_large_to_send(spark, monkeypatch):
    def work(number):
        return number**2, os.getpid()

    squares, processes = zip(*tasks.on_executors(spark, work, range(5)), strict=True)
    assert squares == (0, 1, 4, 9, 16)
    assert os.getpid() not in processes
    monkeypatch.setattr(tasks, "_MOST_SENT_BYTES", 10)
    assert tasks.on_executors(spark, work, [3]) == [(9, os.getpid())]
    assert not tasks.has_executors(spark)


def test_a_refusal_in_a_task_reaches_the_driver_as_it_is(spark):
    def work(number):
        raise BudgetError(f"Raise the budget to {number}.")

    with pytest.raises(BudgetError, match=r"^Raise the budget to 4\.$"):
        tasks.on_executors(spark, work, [4, 5])


@pytest.mark.parametrize("name", TARGETS)
def test_executors_give_the_results_that_the_driver_does(spark, tmp_path, monkeypatch, name):
    example, path = import_module(f"tests.targets.{name}"), str(tmp_path / "history.parquet")
    example.records(1500, 0).to_parquet(path)
    spec = Config(
        example.config(tmp_path), ["clusters=1", "classifier={name: boosting, trees: 8}"]
    ).training_spec()
    experiment = Experiment(evaluator_for(spec).default_methods(spec), sweeps=(), splits=2)
    past = read_for_evaluation(open_table(spark, path, spec.named_columns, TextFormat()), spec, experiment)

    def results():
        return evaluate(past, Gates(), experiment).results, train(past, Gates()).model.policy

    on_the_driver, sent = results(), []
    monkeypatch.setattr(history, "has_executors", lambda _: True)
    send = tasks.on_executors
    monkeypatch.setattr(tasks, "on_executors", lambda *args: sent.append(1) or send(*args))
    assert results() == on_the_driver
    assert len(sent) >= experiment.splits


def test_a_task_that_was_given_the_engines_map_keeps_to_one_thread(spark, monkeypatch):
    monkeypatch.setattr(history, "has_executors", lambda _: True)
    rows = SimpleNamespace(table=SimpleNamespace(frame=spark.range(1)))
    task_map = history.SparkEngine(rows).map

    def threads_of(count):
        return {*task_map(lambda _: threading.get_ident(), range(count)), threading.get_ident()}

    assert [len(threads) for threads in task_map(threads_of, [4])] == [1]
