"""Several different rows under one id, with no JVM."""

from dataclasses import replace

import numpy as np
import pytest

from cate_spark.config.operations import Gates
from cate_spark.data.encoder import Encoder
from cate_spark.data.sample import FOLDS
from cate_spark.evaluation.splits import out_of_time, stratified
from cate_spark.training import pipeline
from cate_spark.training.clusters import OutdatedFitError, restore_clusters
from tests import support

NOISE = [f"noise{number}" for number in range(6)]
CONFIG = {
    "label": "y",
    "observed": ["month"],
    "costs": dict.fromkeys(["signal", *NOISE], 1),
    "clusters": 1,
    "classifier": "logistic",
}


def snapshots(customers=500, months=6, changing=0.0, labels=None):
    """Each customer's row for each month. That share of the labels is drawn afresh."""
    rng = np.random.default_rng(0)
    customer = np.repeat(np.arange(customers), months)
    columns = {name: rng.normal(size=customers)[customer] for name in ["signal", *NOISE]}
    y = 2 * columns["signal"] + rng.logistic(size=customers)[customer] > 1
    y = np.where(rng.random(len(y)) < changing, rng.random(len(y)) < 0.35, y).astype(int)
    columns |= {"y": y if labels is None else labels, "month": np.tile(np.arange(months), customers)}
    return replace(support.history_of(columns, CONFIG), draws=customer, has_ids=True)


def sample_of(history):
    return history.sample(Encoder.fit(history.spec, history.cells))[0]


@pytest.mark.parametrize("changing", [0, 0.5])
def test_the_rows_of_one_id_share_a_fold_in_any_part_of_the_sample(changing):
    whole = sample_of(snapshots(changing=changing))
    for sample in (whole, whole.take(np.arange(0, len(whole), 2)), whole.at_most(1500)):
        assert len(set(zip(sample.ids, sample.folds, strict=True))) == len(set(sample.ids))
        assert np.bincount(sample.folds) / len(sample) == pytest.approx([1 / FOLDS] * FOLDS, abs=0.03)


def test_a_class_with_one_id_is_still_seen_by_every_fit():
    sample = sample_of(snapshots(20, 3, labels=(np.arange(60) < 3).astype(int)))
    assert all(sample.labels[sample.folds != fold].any() for fold in range(FOLDS))


def test_one_row_per_id_is_drawn_uniformly():
    sample = sample_of(snapshots(3000, 3)).one_per_id()
    assert sorted(sample.ids) == list(range(3000))
    assert np.unique(sample.batch.values[0], return_counts=True)[1] == pytest.approx([1000] * 3, abs=90)


def test_the_design_effect_runs_from_one_to_the_rows_of_an_id():
    assert sample_of(snapshots()).design_effect == pytest.approx(6)
    assert sample_of(snapshots(changing=1)).design_effect == pytest.approx(1, abs=0.2)


def test_snapshots_do_not_make_noise_significant():
    history = snapshots(300, 12)
    bundle = pipeline.train(history, Gates())
    assert support.baskets_of(bundle.model) == [{"signal"}]
    assert sum(bundle.card.rows.by_class) == 3600
    assert "The 3,600 sampled rows belong to 300 ids" in bundle.card.notes[0]

    unaware = pipeline.train(replace(history, has_ids=False), Gates())
    assert support.baskets_of(unaware.model)[0] > {"signal"}
    with pytest.raises(OutdatedFitError, match="The history changed"):  # its folds cut through ids
        restore_clusters(history, unaware)


def test_ids_that_do_not_repeat_change_neither_the_folds_nor_the_digest():
    history = snapshots(months=1, changing=0.1)
    state = restore_clusters(history, pipeline.train(replace(history, has_ids=False), Gates()))
    for label in (0, 1):
        folds = state.sample.folds[state.sample.labels == label]
        first = (state.sample.labels < label).sum()
        assert folds.tolist() == [(first + turn) % FOLDS for turn in range(len(folds))]


@pytest.mark.parametrize("changing", [0, 0.5])
def test_no_id_is_on_both_sides_of_a_split(changing):
    history = snapshots(changing=changing)
    for split in (
        *stratified(history, 5, 0.2).splits,
        *out_of_time(history, "month", 2, 0.34, Gates()).splits,
    ):
        trained, tested = (set(history.where(side).draws) for side in (split.trains, split.tests))
        assert not trained & tested
        assert len(trained) > 200
        assert len(tested) > 70
