import json
from datetime import datetime
from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
from pyspark.ml import Pipeline, PipelineModel
from pyspark.ml.evaluation import BinaryClassificationEvaluator, MulticlassClassificationEvaluator
from pyspark.ml.feature import VectorAssembler
from pyspark.ml.tuning import CrossValidator, ParamGridBuilder
from pyspark.sql import functions as F
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score

import cate_spark
from cate_spark import CateClassifier, CateModel
from cate_spark.errors import ConfigError, DataError
from cate_spark.registry.store import pack
from tests.spark.nights import Nights, store
from tests.support import PLANTED, SIGNALS, bundle_of, planted, state_of

HISTORY = planted(900)
NEW = planted(60, seed=1).rename(columns={"y": "label"})


def model_of(history, config):
    return CateModel(trained=pack(bundle_of(state_of(history, config))))


@pytest.fixture(scope="module")
def model():
    return model_of(HISTORY, PLANTED)


def quick(**params):
    costs = dict.fromkeys(SIGNALS, Decimal("1.10"))
    fixed = {"observed_cols": ("income", "age"), "costs": costs, "clusters": 1, "classifier": "logistic"}
    return CateClassifier(**fixed | params)


def test_a_pipeline_fits_saves_and_loads(spark, tmp_path):
    history = spark.createDataFrame(HISTORY)
    pipeline = Pipeline(
        stages=[quick(label_col="y", id_col="id", budget=np.float64(2.2), cluster_col="group")]
    )
    pipeline.save(str(tmp_path / "pipeline"))
    fitted = Pipeline.load(str(tmp_path / "pipeline")).fit(history)
    fitted.save(str(tmp_path / "fitted"))
    loaded = PipelineModel.load(str(tmp_path / "fitted"))

    scored = loaded.transform(history).toPandas()
    assert "group" in scored
    expected = fitted.stages[0].to_local().predict(HISTORY)["probability"]
    np.testing.assert_allclose([vector[1] for vector in scored["probability"]], expected, atol=1e-12)
    assert roc_auc_score(HISTORY["y"], expected) > 0.65
    bills = loaded.stages[0].to_local().plan(HISTORY.drop(columns=SIGNALS)).groupby("id")["cost"].sum()
    assert set(bills) == {Decimal("2.2")}


def test_cross_validation_tunes_a_param(spark):
    history = spark.createDataFrame(HISTORY[["income", "age", *SIGNALS]].assign(label=HISTORY["y"]))
    estimator = quick(costs={"*": 1})
    grid = ParamGridBuilder().addGrid(estimator.budget, [1]).build()
    evaluator = BinaryClassificationEvaluator()
    tuning = CrossValidator(estimator=estimator, estimatorParamMaps=grid, evaluator=evaluator, numFolds=2)
    tuned = tuning.fit(history)
    assert tuned.avgMetrics[0] > 0.6
    assert len(tuned.bestModel.to_local().plan(HISTORY[["income", "age"]])) == len(HISTORY)


def test_mllibs_evaluators_agree_with_scikit_learn(spark, model):
    scored, local = model.transform(spark.createDataFrame(NEW)).cache(), model.to_local().predict(NEW)
    auc = BinaryClassificationEvaluator().evaluate(scored)
    accuracy = MulticlassClassificationEvaluator(metricName="accuracy").evaluate(scored)
    scored.unpersist()
    assert auc == pytest.approx(roc_auc_score(NEW["label"], local["probability"]))
    assert accuracy == pytest.approx(accuracy_score(NEW["label"], local["prediction"]))


def test_several_classes(spark):
    model = model_of(HISTORY, PLANTED | {"label": "segment", "observed": ["age"], "clusters": 1})
    scored = model.transform(spark.createDataFrame(NEW))
    loss = MulticlassClassificationEvaluator(labelCol="segment", metricName="logLoss").evaluate(scored)
    assert model.classes == [0, 1, 2]
    assert loss == pytest.approx(
        log_loss(NEW["segment"], np.stack(model.to_local().predict(NEW)["probabilities"]))
    )


def test_transform_keeps_the_inputs_columns_as_they_are(spark, model):
    odd = {
        "a.b": F.when(F.col("segment") > 0, F.lit(2**53 + 1)),
        "c0": F.lit(datetime(2025, 3, 30, 1, 30)),
        "nested": F.struct(F.array("id").alias("ids"), F.create_map("id", "age").alias("ages")),
        "void": F.lit(None),
        "probabilities": F.lit(Decimal("0.10")),
    }
    frame = VectorAssembler(inputCols=["age"], outputCol="features").transform(spark.createDataFrame(NEW))
    frame = frame.withColumns(odd)
    scored, width = model.transform(frame), len(frame.columns)
    added = ["rawPrediction", "probability", "prediction", "cluster", "status", "products_used"]
    assert scored.columns == [*frame.columns, *added]
    assert scored.schema["features"].metadata == frame.schema["features"].metadata
    assert [tuple(row)[:width] for row in scored.collect()] == [tuple(row) for row in frame.collect()]


def test_an_output_name_that_is_taken_names_its_param(spark, model):
    frame = spark.createDataFrame(NEW.assign(Status="open"))
    with pytest.raises(ConfigError, match="Set status_col to another name"):
        model.transform(frame)
    assert "status" not in model.transform(frame, {model.status_col: ""}).columns


def test_plans_equal_the_local_models(spark, model):
    incoming = NEW[["id", "income", "age", "signal0"]]
    planned, local = model.plan(spark.createDataFrame(incoming)).toPandas(), model.to_local().plan(incoming)
    assert len(local) > 20
    pd.testing.assert_frame_equal(planned, local, check_dtype=False)


def test_unreadable_rows_stop_the_job_or_are_kept_and_listed(spark, model):
    rows = [("a", "20000", 30), ("b", "12x", 30), ("c", "20000", 30), ("c", "20000", 30)]
    frame = spark.createDataFrame(rows, "id string, income string, age int").coalesce(1)
    with pytest.raises(Exception, match="income: '12x' is not a number"):
        model.transform(frame).collect()
    lenient = model.copy().setParams(handle_invalid="keep")
    scored = [(row.status, row.probability is None) for row in lenient.transform(frame).collect()]
    assert scored == [("provisional", False), ("rejected", True), *[("provisional", False)] * 2]
    assert {row.id for row in lenient.plan(frame).collect()} == {"a"}
    assert sorted(map(tuple, model.rejects(frame).collect())) == [
        ("b", "income", "'12x' is not a number"),
        *[("c", "id", "the id is repeated")] * 2,
    ]


def test_a_model_moves_to_a_folder_and_back(model, tmp_path):
    assert model.to_folder(tmp_path) == model.to_folder(tmp_path) == cate_spark.load(tmp_path).version
    pd.testing.assert_frame_equal(cate_spark.load(tmp_path).predict(NEW), model.to_local().predict(NEW))
    assert CateModel.from_folder(tmp_path).getOrDefault("trained") == model.getOrDefault("trained")


def test_a_damaged_or_newer_model_is_refused(model):
    text = model.getOrDefault("trained")
    for damaged in (text[:-9], text.replace('"model.json": "e', '"model.json": "f')):
        with pytest.raises(DataError, match="damaged"):
            CateModel(trained=damaged).to_local()
    with pytest.raises(DataError, match="newer cate_spark"):
        CateModel(trained=json.dumps(json.loads(text) | {"format": 99})).to_local()


def test_params_override_a_config_file(tmp_path):
    (tmp_path / "c.yaml").write_text(
        "label: {column: y, positive: bad}\nbudget: {average: 1, per_record: 9}\nseed: 4"
    )
    spec = quick(config=tmp_path / "c.yaml", budget=5, costs={"a.b": 1e-6})._config().spec()
    assert (spec.label, spec.positive, spec.seed) == ("y", ("bad",), 4)
    assert (spec.budget.per_record, spec.budget.average) == (5_000_000, 1_000_000)
    assert [(product.name, product.price) for product in spec.products] == [("a.b", 1)]


def test_bad_params_are_refused_in_the_command_lines_words(spark):
    with pytest.raises(TypeError, match="Did you mean 'label_col'"):
        CateClassifier(labelCol="y")
    with pytest.raises(ConfigError, match=r"budget\.per_record: must be from 0"):
        quick(budget=-1).fit(spark.range(1))
    with pytest.raises(ConfigError, match="Did you mean 'decision'"):
        quick(config={"decison": {}}).fit(spark.range(1))
    with pytest.raises(DataError, match="no column 'label'"):
        quick().fit(spark.range(1))


def test_reasons_are_the_same_at_night_in_pandas_and_in_a_pipeline(cate, spark, tmp_path):
    bundle, names = bundle_of(state_of(HISTORY, PLANTED | {"reasons": 2})), ["reason_1", "reason_2"]
    folder = store(bundle, tmp_path / "model")
    tables = (
        cate_spark.load(folder).predict(NEW),
        Nights(cate, folder, tmp_path).score(NEW).predictions,
        CateModel(trained=pack(bundle)).transform(spark.createDataFrame(NEW)).toPandas(),
    )
    local, night, pipeline = (t.set_index("id").loc[NEW["id"], names].fillna("").to_numpy() for t in tables)
    assert local.tolist() == night.tolist() == pipeline.tolist()
    assert ((local[:, 0] != "") == (tables[0]["prediction"] == 1)).all()
    assert 0 < (local[:, 0] != "").sum() < len(NEW)
