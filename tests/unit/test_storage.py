import itertools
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
from cate_spark.registry.store import ModelStore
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
