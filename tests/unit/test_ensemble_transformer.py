import json
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from joblib import parallel_backend
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

from cate_spark.errors import ConfigError, DataError
from cate_spark.selection.ensemble.accuracy import light_classifiers
from cate_spark.selection.ensemble.method import PRESETS
from cate_spark.selection.ensemble.transformer import GreedyEnsembleSelector


def planted(rows, width, signals, seed=0):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(rows, width))
    return values, (values[:, :signals].sum(axis=1) + rng.logistic(size=rows) > 0).astype(int)


@pytest.fixture
def quick(monkeypatch):
    """The default preset with less of everything, for tests of behaviour and not of quality."""
    monkeypatch.setitem(
        PRESETS, "default", replace(PRESETS["default"], most_draws=2, population=6, generations=2)
    )


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.SkipTestWarning")
def test_passes_scikit_learns_checks(monkeypatch):
    monkeypatch.setitem(PRESETS, "default", replace(PRESETS["default"], most_draws=1, population=4))
    check_estimator(GreedyEnsembleSelector())


def test_finds_8_signals_among_400_columns_and_beats_them_all_on_unseen_rows():
    values, labels = planted(5000, 400, signals=8)
    seen, unseen = (values[:2000], labels[:2000]), (values[2000:], labels[2000:])
    pipeline = make_pipeline(GreedyEnsembleSelector(), LogisticRegression()).fit(*seen)
    assert pipeline[0].support_[:8].sum() >= 7
    assert pipeline[0].support_.sum() <= 20
    assert pipeline.score(*unseen) > LogisticRegression().fit(*seen).score(*unseen) + 0.03


def test_works_on_62_rows_in_a_pipeline_under_cross_validation(quick):
    values, labels = planted(62, 300, signals=0)
    values[:, :10] += 2 * labels[:, None]
    pipeline = make_pipeline(GreedyEnsembleSelector(), LogisticRegression())
    assert cross_val_score(pipeline, values, labels, cv=3).mean() > 0.85


@pytest.mark.filterwarnings("error")
def test_takes_gaps_constants_and_several_named_classes(quick):
    rng = np.random.default_rng(0)
    labels = np.append(rng.choice(["low", "mid", "high"], 299), "alone")
    frame = pd.DataFrame(rng.normal(size=(300, 12))).add_prefix("noise")
    frame = frame.assign(constant=1, empty=np.nan, once=np.append(1, np.full(299, np.nan)))
    frame["is_low"] = 3 * (labels == "low") + rng.normal(size=300)
    frame["is_high"] = np.where(rng.random(300) < 0.2, np.nan, 3 * (labels == "high") + rng.normal(size=300))

    selector = GreedyEnsembleSelector().set_output(transform="pandas").fit(frame, labels)
    kept = selector.transform(frame)
    assert {"is_low", "is_high"} <= set(kept) <= set(frame) - {"constant", "empty"}
    assert kept["is_high"].equals(frame["is_high"])
    findings = json.loads(json.dumps(selector.findings_, allow_nan=False))
    assert set(findings["kept"]) == set(kept)
    assert list(findings["base_selectors"]) == ["information_gain", "pearson", "mrmr", "one_r", "cfs"]
    assert findings["fitness"] == max(
        effect["fitness"] for each in findings["effects"].values() for effect in each
    )


def test_the_seed_decides_the_result_and_n_jobs_does_not(quick):
    data = planted(150, 12, signals=3)
    first, reseeded = (GreedyEnsembleSelector(random_state=seed).fit(*data).findings_ for seed in (0, 1))
    with parallel_backend("threading"):
        assert GreedyEnsembleSelector(n_jobs=2).fit(*data).findings_ == first
    assert reseeded != first


def test_the_published_preset_keeps_exactly_the_columns_above_theta(monkeypatch):
    panel = replace(PRESETS["published"].panel, classifiers=light_classifiers, folds=2)
    monkeypatch.setitem(PRESETS, "published", replace(PRESETS["published"], panel=panel))
    selector = GreedyEnsembleSelector(preset="published").fit(*planted(300, 12, signals=3))
    findings = selector.findings_
    assert findings["kept"] == [
        name for name, score in findings["scores"].items() if score > findings["theta"]
    ]
    assert (findings["metric"], len(findings["generations"])) == ("accuracy", 25)


@pytest.mark.parametrize("options", [{"preset": "paper"}, {"search": "random"}, {"subset_size": 0}])
def test_a_bad_option_is_named(options):
    with pytest.raises(ConfigError, match=next(iter(options))):
        GreedyEnsembleSelector(**options).fit(*planted(30, 4, signals=1))


def test_refuses_a_table_that_cannot_be_searched():
    values, labels = planted(30, 4, signals=1)
    with pytest.raises(DataError, match="at least 3 rows each"):
        GreedyEnsembleSelector().fit(values, np.arange(30) < 2)
    with pytest.raises(DataError, match="constant"):
        GreedyEnsembleSelector().fit(np.ones_like(values), labels)
