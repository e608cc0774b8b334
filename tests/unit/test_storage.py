import itertools
import json
import multiprocessing
import os
import signal
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from fsspec.implementations.local import LocalFileSystem

import cate_spark
from cate_spark.errors import ConfigError, DataError
from cate_spark.io.registry.folder import ModelStore
from cate_spark.orders.ledger import MANIFEST, Ledger
from tests.support import PLANTED, bundle_of, planted, state_of

pytestmark = pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")


@pytest.fixture(scope="module")
def state():
    return state_of(planted(600), PLANTED)


@pytest.fixture
def store(state, tmp_path):
    store = ModelStore(tmp_path / "model")
    store.promote(store.save(bundle_of(state)).name)
    return store


def survives(work, steps):
    """Runs `work` in a child process, which gets SIGKILL after that many changes to the file system."""

    def doomed():
        clock = itertools.count(1)

        def fatal(operation):
            def operate(*args, **kwargs):
                result = operation(*args, **kwargs)
                if next(clock) == steps:
                    os.kill(os.getpid(), signal.SIGKILL)
                return result

            return operate

        for name in ("_open", "mv", "rm"):
            setattr(LocalFileSystem, name, fatal(getattr(LocalFileSystem, name)))
        work()

    child = multiprocessing.get_context("fork").Process(target=doomed)
    child.start()
    child.join()
    assert child.exitcode in (0, -signal.SIGKILL)
    return child.exitcode == 0


def test_a_kill_at_any_step_of_saving_leaves_the_live_model_whole(store, state):
    before = store.live_version()
    template = bundle_of(state)
    for steps in itertools.count(1):
        bundle = replace(template, card=replace(template.card, version=f"v{steps}"))
        finished = survives(lambda bundle=bundle: store.promote(store.save(bundle).name), steps)
        assert store.open().bundle().card.version in (before, f"v{steps}")
        if finished:
            break
        before = store.live_version()
    assert steps > 10
    assert all(store.open(version).model() for version in store.versions())


def commit_night(output, run_id):
    ledger = Ledger(output)
    ledger.finish_interrupted()
    if not ledger.manifest(run_id):
        for name in ("plans", "predictions"):
            (ledger.work / "run" / name).write("part", run_id)
        (ledger.work / "run").write(MANIFEST, json.dumps({"format": 1}))
        ledger.next_state.write("part", (ledger.state.read("part").decode() if ledger.state else "") + run_id)
        ledger.commit(run_id, "2025-01-01", rows=1, spend=5, has_state=True)


def test_a_kill_at_any_step_of_a_commit_books_the_run_exactly_once(tmp_path):
    for steps in itertools.count(1):
        output = tmp_path / str(steps)
        commit_night(output, "a")
        finished = survives(lambda output=output: commit_night(output, "b"), steps)
        if (output / "b" / MANIFEST).exists():
            assert len(list(output.glob("b/*/part"))) == 2
        commit_night(output, "b")
        commit_night(output, "c")
        ledger = Ledger(output)
        assert (ledger.state.read("part"), ledger.spent_on("2025-01-01")) == (b"abc", 15)
        assert [part.read_text() for part in sorted(output.glob("[abc]/*/part"))] == list("aabbcc")
        assert sorted(path.suffix for path in output.glob("_ledger/*/") if path.is_dir()) == [".state"] * 2
        if finished:
            break
    assert steps > 10


def test_a_lost_ledger_state_is_refused_rather_than_ordered_again(tmp_path):
    commit_night(tmp_path, "a")
    Ledger(tmp_path).state.remove()
    with pytest.raises(DataError, match="everything would be ordered again"):
        commit_night(tmp_path, "b")


@pytest.mark.parametrize("run_id", ["..", "../x", "_ledger", "a/b"])
def test_a_run_id_names_one_visible_folder(tmp_path, run_id):
    commit_night(tmp_path, run_id)
    (folder,) = (path for path in tmp_path.iterdir() if path.name != "_ledger")
    assert (folder / MANIFEST).exists()
    assert folder.name[0] not in "._"


@pytest.mark.parametrize(
    ("name", "change", "words"),
    [
        ("model.npz", lambda data: data[:-9], "damaged: model.npz does not match its checksum"),
        ("model.json", lambda data: data.replace(b"income", b"incoma"), "damaged: model.json"),
        ("version.json", lambda data: data[:9], "damaged: version.json cannot be read"),
        (
            "version.json",
            lambda data: data.replace(b'"format": ', b'"format": 99'),
            r"format 99\d, from a newer",
        ),
    ],
)
def test_a_damaged_or_newer_model_is_refused_in_words(store, name, change, words):
    folder = store.open().folder
    folder.write(name, change(folder.read(name)))
    with pytest.raises(DataError, match=words):
        cate_spark.load(store.folder)


def test_a_folder_with_no_model_says_so(tmp_path):
    with pytest.raises(ConfigError, match="no model in"):
        cate_spark.load(tmp_path / "nowhere")


def test_load_leaves_out_what_score_would_reject_and_says_so(store):
    frame = pd.DataFrame(
        {
            "ID": pd.array([9007199254740993, 2, 2, None, 5], "Int64"),
            "income": [1, 2, 3, 4, "12x"],
            "age": np.nan,
        }
    )
    model = cate_spark.load(store.folder)
    with pytest.warns(UserWarning, match="Left out 4 of 5 rows"):
        assert model.predict(frame).id.tolist() == [9007199254740993]
    assert model.rejects(frame).cause.tolist() == [
        *["the id is repeated"] * 2,
        "the id is empty",
        "'12x' is not a number",
    ]
    assert model.plan(frame[:0]).empty
