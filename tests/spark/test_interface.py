"""Programs and objects of each release keep working. Additions to the interface pass; nothing else does."""

import pickle
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel

from tests.interface import facts

GOLDEN = Path(__file__).parents[1] / "golden"


@pytest.fixture(params=sorted(GOLDEN.glob("release-*")), ids=lambda folder: folder.name)
def release(request):
    return request.param


def test_nothing_that_was_released_is_removed_or_changed(release, spark, tmp_path):
    released = set((release / "interface.txt").read_text().splitlines())
    assert sorted(released - facts(spark, tmp_path)) == []


def test_a_saved_pipeline_loads_and_answers_as_it_did(release, spark):
    expected = pd.read_parquet(release / "pipeline-answers.parquet")
    records = spark.createDataFrame(expected.drop(columns="risk"))
    scored = PipelineModel.load(str(release / "fitted-pipeline")).transform(records).collect()
    np.testing.assert_allclose([row.probability[1] for row in scored], expected.risk, atol=1e-12)

    [estimator] = Pipeline.load(str(release / "pipeline")).getStages()
    assert estimator.getOrDefault("costs") == {"signal0": 1, "signal1": 1}


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.InconsistentVersionWarning")
def test_a_pickled_selector_loads_and_keeps_its_columns(release):
    selector = pickle.loads((release / "ensemble-selector.pickle").read_bytes())
    table = pd.DataFrame(np.eye(selector.n_features_in_), columns=selector.feature_names_in_)
    assert "signal0" in selector.get_feature_names_out()
    assert selector.transform(table).shape[1] == len(selector.findings_["kept"])
