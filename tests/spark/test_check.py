import json

import pytest

from cate_spark.cli import preflight
from cate_spark.registry.store import ModelStore
from cate_spark.storage.folder import Folder
from tests.support import PLANTED, bundle_of, planted, state_of


@pytest.fixture(scope="module")
def bundle():
    return bundle_of(state_of(planted(600), PLANTED))


@pytest.fixture
def folder(tmp_path, bundle, monkeypatch):
    monkeypatch.chdir(tmp_path)
    store = ModelStore("model")
    store.promote(store.save(bundle).name)
    planted(200).to_parquet("history.parquet")
    planted(50, seed=1)[["id", "income", "age"]].to_parquet("night.parquet")
    (tmp_path / "c.yaml").write_text(json.dumps(PLANTED))
    return tmp_path


@pytest.fixture
def sound_executors(monkeypatch):
    monkeypatch.setattr(preflight, "executor_versions", lambda spark: [preflight.driver_versions()])


def verdicts(printed):
    lines = [line.split() for line in printed.splitlines()]
    return {words[1]: words[0] for words in lines if words and words[0] in ("ok", "warning", "failed")}


def test_everything_is_checked_and_nothing_is_left_behind(cate, spark, folder):
    before, settings = sorted(folder.rglob("*")), spark.sql("SET").collect()
    paths = "paths={history: history.parquet, incoming: night.parquet, model: model, output: new/runs}"
    printed = cate("check", "--config", "c.yaml", "--set", paths)
    subjects = ["model", "config", "agreement", "executors", "history", "incoming", "output"]
    assert verdicts(printed) == dict.fromkeys(subjects, "ok")
    assert sorted(folder.rglob("*")) == before
    assert spark.sql("SET").collect() == settings


def test_a_config_alone_is_enough(cate, folder, sound_executors):
    assert verdicts(cate("check", "--config", "c.yaml")) == {"config": "ok", "executors": "ok"}
    assert "Did you mean 'clusters'" in cate("check", "--config", "c.yaml", "--set", "cluster=2", expect=2)


def test_a_model_is_needed_unless_one_is_to_be_trained(cate, folder, sound_executors):
    assert "There is no model" in cate("check", "--model", "new", expect=2)
    printed = cate("check", "--model", "new", "--config", "c.yaml", "--history", "night.parquet", expect=3)
    assert verdicts(printed) == {"model": "ok", "config": "ok", "executors": "ok", "history": "failed"}
    assert "no column 'y'" in printed


def test_other_prices_fail_and_other_differences_warn(cate, folder, sound_executors):
    flags = "check", "--config", "c.yaml", "--model", "model", "--set"
    assert "Run `replan`" in cate(*flags, "costs.signal0=2", expect=2)
    assert verdicts(cate(*flags, "seed=1"))["agreement"] == "warning"


def test_unreadable_values_and_bad_rules_are_found(cate, folder, sound_executors):
    (folder / "bad.csv").write_text("id,income,age\na,12x,30\nb,20000,30\n")
    assert "'12x' is not a number" in cate("check", "--model", "model", "--incoming", "bad.csv", expect=3)
    rule = "rules.signal0.eligible=consent"
    assert "'consent'" in cate(
        "check", "--model", "model", "--incoming", "night.parquet", "--set", rule, expect=3
    )


def test_storage_that_cannot_commit_is_refused(cate, folder, sound_executors, monkeypatch):
    assert "Cannot write to c.yaml/runs" in cate("check", "--output", "c.yaml/runs", expect=2)
    monkeypatch.setattr(Folder, "create", lambda self, name, data: True)
    assert "lacks exclusive create" in cate("check", "--output", "runs", expect=2)
    assert not list(folder.glob("_check*"))


def test_executors_with_other_libraries_warn(cate, monkeypatch):
    older = preflight.driver_versions() | {"numpy": "1.24.0"}
    monkeypatch.setattr(preflight, "executor_versions", lambda spark: [older])
    assert "numpy is 1.24.0 there" in cate("check")


def test_vendor_files_are_read(cate, folder, sound_executors):
    flags = "check", "--model", "model", "--set", "paths.vendor_files.signal0=v*.csv"
    assert "no file matches" in cate(*flags)
    (folder / "v1.csv").write_text("id,signal0\na,1\nb,1x\n")
    assert "1 of the first 2 rows cannot be read" in cate(*flags)
    (folder / "v1.csv").write_text("who,signal0\na,1\n")
    assert "needs a column 'order_id'" in cate(*flags, expect=3)
