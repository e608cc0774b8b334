import builtins
import os
from itertools import combinations

import lightgbm
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss
from threadpoolctl import threadpool_limits

from cate_spark.arrays import sigmoid, to_probabilities
from cate_spark.errors import CateError
from cate_spark.learners import boosting
from cate_spark.learners.fitting import fit_for_any_basket, fit_for_plans
from cate_spark.learners.trees import MaskedRecords, TreeFeatures, TreeSettings, boost
from cate_spark.model.trees.forest import join_forests
from tests.support import cells_of, state_of

PRICED = ["amount", "colour", "gappy"]
CONFIG = {
    "label": {"column": "y", "kind": "classes"},
    "observed": ["age"],
    "products": {name: {"price": 1, "columns": name, "blank": "no_hit"} for name in PRICED},
    "clusters": 1,
}
QUICK = {"classifier": {"name": "boosting", "trees": 10}}
BASKETS = [basket for size in range(4) for basket in combinations(range(3), size)]


def table(size, classes=2, seed=0):
    rng = np.random.default_rng(seed)
    age, amount, gappy = rng.normal(size=(3, size))
    colour, gap = rng.integers(0, 6, size), rng.random(size) < 0.2
    logits = 0.7 * age + 1.2 * np.abs(amount) + 1.5 * (colour % 2) + np.where(gap, 1, gappy) - 3.5
    frame = pd.DataFrame({"age": age, "amount": amount, "colour": np.array(list("abcdef"))[colour]})
    labels = rng.binomial(classes - 1, sigmoid(logits))
    return frame.assign(gappy=np.where(gap, np.nan, gappy), y=labels, risk=sigmoid(logits))


def out_of_fold_of(frame, settings=QUICK):
    state = state_of(frame, CONFIG | settings)
    return fit_for_any_basket(state.spec, state.sample)


def live(out_of_fold, basket):
    return to_probabilities(
        out_of_fold.classifier.logits(out_of_fold.sample.batch, out_of_fold.holding(basket))
    )


@pytest.mark.parametrize("classes", [2, 3])
def test_the_forest_equals_lightgbms_own_boosting(classes):
    sample = state_of(table(2500, classes), CONFIG).sample
    batch, shown = sample.batch, np.random.default_rng(0).random(sample.batch.held.shape) < 0.7
    features = TreeFeatures(batch, flags=False)
    seen = MaskedRecords(
        batch.take(np.arange(2000)), shown[:, :2000], np.eye(classes)[sample.labels[:2000]], np.ones(2000)
    )
    settings = TreeSettings(leaves=31, learning_rate=0.2, leaf_rows=20, l2=1.0)
    # A new object for each stage makes it score the earlier ones afresh, as it does with new masks.
    stages = boost(features, lambda: seen.take(np.arange(2000)), 12, settings, np.random.default_rng(0))
    forest = join_forests(list(stages))

    def derivatives(logits, _):
        predicted = to_probabilities(logits.reshape(2000, -1))[:, -len(seen.prior) :]
        return (predicted - seen.targets[:, -len(seen.prior) :]).squeeze(), (
            predicted * (1 - predicted)
        ).squeeze()

    categories = [index for index, column in enumerate(batch.columns) if column.is_category]
    x = np.where(batch.visible(shown), batch.codes, np.nan).T
    x[:, categories] = np.nan_to_num(x[:, categories])
    parameters = {
        "objective": derivatives,
        "num_class": len(seen.prior),
        "learning_rate": 0.2,
        "lambda_l2": 1,
    }
    parameters |= {"cat_l2": 0, "max_cat_to_onehot": 1, "min_data_per_group": 1, "min_data_in_bin": 1}
    rows = lightgbm.Dataset(
        x[:2000], init_score=np.tile(seen.prior, (2000, 1)).squeeze(), categorical_feature=categories
    )
    reference = lightgbm.train(parameters | {"verbosity": -1, "num_threads": 1}, rows, 12)
    expected = reference.predict(x, raw_score=True).reshape(len(x), -1) + seen.prior
    equal = np.isclose(forest.logits(batch, shown), expected, rtol=0, atol=1e-6).all(axis=1)
    # A few new records have a value that no training record in their node had, and which may go either way.
    assert equal[:2000].all()
    assert equal[2000:].mean() > 0.98


@pytest.mark.parametrize("seed", range(6))
def test_sparse_and_many_levelled_columns_train(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([40, 400, 1500]))
    frame = table(size, seed=seed).assign(
        colour=(rng.zipf(1.3, size) % 400).astype(str), amount=rng.random(size) < 0.02
    )
    frame["colour"] = ("c" + frame.colour).mask(rng.random(size) < 0.9 * rng.random())
    frame["gappy"] = frame.gappy.mask(rng.random(size) < 0.9)
    assert live(out_of_fold_of(frame), (0, 1, 2))[:, 1].mean() == pytest.approx(frame.y.mean(), abs=0.05)


def test_without_openmp_the_message_names_the_package_to_install(monkeypatch):
    def import_fails(name, *args):
        if name == "lightgbm":
            raise OSError("libgomp.so.1: cannot open shared object file")
        return real_import(name, *args)

    real_import = builtins.__import__
    monkeypatch.setattr(builtins, "__import__", import_fails)
    with pytest.raises(CateError, match="apt install libgomp1"):
        out_of_fold_of(table(100))


@pytest.fixture(scope="module")
def out_of_fold():
    return out_of_fold_of(table(3000), {})


@pytest.fixture(scope="module")
def unseen():
    frame = table(9000, seed=1)
    return state_of(table(3000), CONFIG).encoder.encode(cells_of(frame))[0], frame.risk.to_numpy()


@pytest.mark.parametrize("basket", BASKETS)
def test_every_basket_is_calibrated(out_of_fold, unseen, basket):
    assert live(out_of_fold, basket)[:, 1].mean() == pytest.approx(out_of_fold.sample.labels.mean(), rel=0.05)

    batch, risk = unseen
    probabilities = sigmoid(
        out_of_fold.classifier.logits(batch, batch.held & np.isin(range(3), basket)[:, None])
    )
    for third in np.array_split(np.argsort(probabilities[:, 0]), 3):
        assert probabilities[third].mean() == pytest.approx(risk[third].mean(), abs=0.04)


def test_it_comes_close_to_the_truth_and_each_product_helps_out_of_fold(out_of_fold):
    labels = out_of_fold.sample.labels
    losses = {basket: log_loss(labels, sigmoid(out_of_fold.predict(basket))) for basket in BASKETS}
    assert 0 < losses[0, 1, 2] - log_loss(table(3000).y, table(3000).risk) < 0.025
    assert all(
        losses[more] < losses[less] for less, more in combinations(BASKETS, 2) if set(less) < set(more)
    )


def test_the_live_model_stays_within_its_size():
    settings = {"classifier": {"name": "boosting", "trees": 7, "leaves": 4}}
    forest = out_of_fold_of(table(1000), settings).classifier.scorer
    assert len(forest.roots) == 7
    assert len(forest.column) <= 7 * (2 * 4 - 1)


def test_a_teacher_that_draws_its_records_for_each_stage_learns_as_much(monkeypatch):
    frame = table(3000)

    def loss():
        out_of_fold = out_of_fold_of(frame, {"classifier": {"name": "boosting", "trees": 40}})
        return log_loss(out_of_fold.sample.labels, sigmoid(out_of_fold.predict((0, 1, 2))[:, 0]))

    from_all = loss()
    monkeypatch.setattr(boosting, "_MOST_RECORDS", 1200)
    assert 0 < abs(loss() - from_all) < 0.01


def test_several_classes():
    out_of_fold = out_of_fold_of(table(1500, classes=3), {"classifier": {"name": "boosting", "trees": 20}})
    labels = out_of_fold.sample.labels
    np.testing.assert_allclose(live(out_of_fold, ()).mean(axis=0), np.bincount(labels) / 1500, atol=0.02)
    none, everything = (log_loss(labels, to_probabilities(out_of_fold.predict(b))) for b in ((), (0, 1, 2)))
    assert everything < none - 0.1


@pytest.mark.parametrize(
    "frame",
    [
        table(200).assign(amount=1.0, gappy=np.nan),
        table(200).assign(age=0.0, amount=1.0, colour="a", gappy=np.nan),
        table(20).assign(y=np.arange(20) % 2),
        table(3).assign(y=[0, 1, 0]),
        table(100).assign(y=np.arange(100) < 1),
        table(100).assign(y=np.arange(100) < 2),
        table(100).assign(y=np.minimum(np.arange(100), 2)),
    ],
    ids=["dead columns", "all dead", "20 rows", "3 rows", "a class of 1", "a class of 2", "two classes of 1"],
)
def test_awkward_samples_give_about_the_base_rate(frame):
    state = state_of(frame, CONFIG | QUICK | {"fill": "mean"})
    sample, out_of_fold = state.sample, fit_for_any_basket(state.spec, state.sample)
    filled = fit_for_plans(state.spec, sample, sample.batch.held).logits(sample.batch, sample.batch.held)
    for probabilities in (live(out_of_fold, ()), live(out_of_fold, (0, 1, 2)), to_probabilities(filled)):
        np.testing.assert_allclose(
            probabilities.mean(axis=0), np.bincount(sample.labels) / len(sample), atol=0.06
        )
    assert np.isfinite(out_of_fold.predict((0, 1))).all()


def test_the_number_of_cores_changes_nothing(monkeypatch):
    def fit(threads):
        monkeypatch.setattr(os, "cpu_count", lambda: threads)
        with threadpool_limits(threads):
            return live(out_of_fold_of(table(600)), (0, 2))

    np.testing.assert_array_equal(fit(1), fit(5))


@pytest.mark.parametrize("option", [{"trees": 0}, {"leaves": 33}, {"learning_rate": 0}])
def test_options_out_of_range_are_refused(option):
    with pytest.raises(ValueError, match=next(iter(option))):
        boosting.Options(**option)
