"""Records a new release: `python -m tests.golden.release`. It never touches an existing one."""

import pickle
import tempfile
from pathlib import Path

from pyspark.ml import Pipeline

from cate_spark import CateClassifier, GreedyEnsembleSelector, __version__
from cate_spark.spark.session import spark_session
from tests.interface import facts
from tests.support import NOISE, SIGNALS, planted


def write_pipelines(spark, history, folder):
    estimator = CateClassifier(
        observed_cols=["income", "age"],
        costs={"signal0": 1, "signal1": 1},
        label_col="y",
        clusters=1,
        classifier={"trees": 8},
    )
    pipeline = Pipeline(stages=[estimator])
    pipeline.save(str(folder / "pipeline"))
    fitted = pipeline.fit(spark.createDataFrame(history[["income", "age", "signal0", "signal1", "y"]]))
    fitted.save(str(folder / "fitted-pipeline"))
    records = planted(20, seed=1)[["income", "age", "signal0"]]
    risk = [row.probability[1] for row in fitted.transform(spark.createDataFrame(records)).collect()]
    records.assign(risk=risk).to_parquet(folder / "pipeline-answers.parquet")
    for checksum in folder.rglob("*.crc"):
        checksum.unlink()


if __name__ == "__main__":
    folder = Path(__file__).with_name(f"release-{__version__.partition('.')[0]}")
    folder.mkdir()
    history = planted(1200)
    selector = GreedyEnsembleSelector(search="greedy").fit(history[SIGNALS + NOISE], history.y)
    (folder / "ensemble-selector.pickle").write_bytes(pickle.dumps(selector))
    with spark_session() as spark, tempfile.TemporaryDirectory() as scratch:
        # First, because a manifest lists the libraries that its process has loaded.
        lines = sorted(facts(spark, Path(scratch)))
        write_pipelines(spark, history, folder)
    (folder / "interface.txt").write_text("\n".join(lines) + "\n")
