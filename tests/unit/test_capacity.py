"""The choices that held-out records make in boosting, and that no result depends on where a fit runs."""

import logging
import pickle

import lightgbm
import numpy as np
import pandas as pd
import pytest
from pyspark import cloudpickle
from sklearn.metrics import log_loss

from cate_spark.arrays import sigmoid
from cate_spark.data.encoder import Encoder
from cate_spark.learners.fitting import fit_for_any_basket
from cate_spark.learners.tasks import in_turn
from cate_spark.learners.validation import ValidatedRun, best_forests, clear_winner
from cate_spark.model.trees.forest import Forest
from tests.support import cells_of, history_of

PRODUCTS = {name: {"price": 1, "columns": list(name), "blank": "no_hit"} for name in ("bc", "de", "f")}
CONFIG = {"label": "y", "observed": ["a"], "products": PRODUCTS}


def table(kind, size, seed):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(size, 6))
    a, b, c, d, e, _ = values.T
    is_blank = (rng.random((size, 6)) < 0.25) & (kind == "blanks") & [False, True, False, True, False, False]
    logits = {
        "separable": 6 * (a * b + np.sign(c) * d + np.sin(2 * e)),
        "noisy": 0.3 * a + 0.4 * b - 0.3 * d - 1,
        "blanks": 0.5 * a + 2 * is_blank[:, 1] - 1.5 * is_blank[:, 3] + 0.8 * c - 1,
    }[kind]
    frame = pd.DataFrame(np.where(is_blank, np.nan, values), columns=list("abcdef"))
    return frame.assign(y=(rng.random(size) < sigmoid(logits)).astype(int))


def sample_of(frame, config=CONFIG):
    history = history_of(frame, config)
    encoder = Encoder.fit(history.spec, history.cells)
    return history.spec, encoder, history.sample(encoder)[0]


def cross_validated_lightgbm(frame):
    rows, trials = (
        lightgbm.Dataset(frame.drop(columns="y"), frame.y, params={"feature_pre_filter": False}),
        [],
    )
    for leaves, leaf_rows in ((4, 20), (15, 20), (63, 5)):
        settings = {"objective": "binary", "num_leaves": leaves, "min_data_in_leaf": leaf_rows}
        settings |= {"verbosity": -1, "num_threads": 1}
        stop = lightgbm.early_stopping(10, verbose=False)
        losses = lightgbm.cv(settings, rows, 500, nfold=3, callbacks=[stop])["valid binary_logloss-mean"]
        trials.append((losses[-1], len(losses), settings))
    _, rounds, settings = min(trials, key=lambda trial: trial[0])
    return lightgbm.train(settings, rows, rounds)


@pytest.mark.parametrize("kind", ["separable", "noisy", "blanks"])
def test_with_everything_bought_it_is_within_two_percent_of_a_cross_validated_lightgbm(kind, caplog):
    frame, new = table(kind, 1500, 0), table(kind, 20_000, 1)
    spec, encoder, sample = sample_of(frame)
    with caplog.at_level(logging.INFO, "cate_spark"):
        classifier = fit_for_any_basket(spec, sample).classifier
    batch = encoder.encode(cells_of(new), history=True)[0]
    ours = log_loss(new.y, sigmoid(classifier.logits(batch, batch.held)))
    assert ours < 1.02 * log_loss(new.y, cross_validated_lightgbm(frame).predict(new.drop(columns="y")))
    assert kind != "separable" or "shallow" in caplog.text or "randomised" in caplog.text


@pytest.mark.parametrize("classifier", [{"name": "boosting", "trees": 12}, "logistic"])
def test_fits_that_are_sent_away_one_by_one_and_in_reverse_give_the_same_bits(classifier):
    def far_away(work, items):
        sent = cloudpickle.dumps(work)
        results = in_turn(lambda item: pickle.dumps(pickle.loads(sent)(item)), items[::-1])
        return list(map(pickle.loads, results[::-1]))

    spec, _, sample = sample_of(table("blanks", 500, 0), CONFIG | {"classifier": classifier})
    here, there = fit_for_any_basket(spec, sample), fit_for_any_basket(spec, sample, far_away)
    for basket in ((), (1,), (0, 1, 2)):
        np.testing.assert_array_equal(here.predict(basket), there.predict(basket))
        np.testing.assert_array_equal(here.predict_live(basket), there.predict_live(basket))


def test_a_candidate_wins_only_by_more_than_chance():
    rng = np.random.default_rng(0)
    first, noise = 1 + rng.exponential(size=(1, 400)), rng.normal(size=(1, 400))
    noise = 0.3 * (noise - noise.mean())  # a standard error of 0.015 in the mean
    assert clear_winner([first, first + noise - 0.01, first + 0.1]) == 0
    assert clear_winner([first, first + noise - 0.05, first + noise - 0.1, first + 0.1]) == 2
    assert clear_winner([first, 0.9 * first]) == 1


def test_runs_are_cut_where_their_joint_loss_is_least():
    def run(*losses):
        return ValidatedRun([Forest.constant(np.ones(1))] * len(losses), np.array(losses, float)[:, None])

    forests = best_forests([run(9, 5, 6, 7), run(9, 7, 4, 4), run(9, 8)])
    assert [len(forest.roots) for forest in forests] == [3, 3, 2]
