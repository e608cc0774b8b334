"""Planted data, and models made without Spark."""

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.cluster import KMeans

from cate_spark.config import Config
from cate_spark.core.card import Rows, Trained
from cate_spark.core.classes import Classes
from cate_spark.core.clustering import Clustering
from cate_spark.core.counts import Counter
from cate_spark.core.encoder import Encoder
from cate_spark.core.sample import Sample

SIGNALS = ["signal0", "signal1", "signal2"]
NOISE = ["noise0", "noise1", "noise2"]
PLANTED = {
    "id": "id",
    "label": "y",
    "observed": ["income", "age"],
    "costs": dict.fromkeys(SIGNALS + NOISE, 1),
    "clusters": 3,
    "classifier": "logistic",
}


def planted(size, seed=0):
    """Three segments that the free columns give away, each with a label that follows a signal of its own."""
    rng = np.random.default_rng(seed)
    segment = rng.choice(3, size, p=[0.45, 0.33, 0.22])
    frame = pd.DataFrame(rng.normal(size=(size, 6)).round(4), columns=SIGNALS + NOISE)
    own_signal = frame[SIGNALS].to_numpy()[np.arange(size), segment]
    return frame.assign(
        id=[f"r{seed}-{number}" for number in range(size)],
        segment=segment,
        income=(np.array([20e3, 60e3, 100e3])[segment] + rng.normal(0, 3e3, size)).round(),
        age=(np.array([30, 60, 35])[segment] + rng.normal(0, 2, size)).round(),
        y=(rng.random(size) < 1 / (1 + np.exp(1 - 2.5 * own_signal))).astype(int),
    )


def spec_of(config, frame=None):
    return Config(config).spec().resolve([] if frame is None else frame.columns)


def cells_of(frame):
    return {name: pa.array(frame[name], from_pandas=True) for name in frame.columns}


def counts_of(sample, clusters=None):
    counter = Counter([column.coarse_bins for column in sample.batch.columns], sample.classes)
    clusters = np.zeros(len(sample), int) if clusters is None else clusters
    counter.add(sample.batch.coarse_codes(), clusters, sample.labels)
    return dict(counter.drain())


def study_of(frame, config, leaving_out=()):
    """What `study_history` gives, with scikit-learn's KMeans standing in for MLlib's."""
    from cate_spark.spark.counting import POOLED
    from cate_spark.training import Study

    spec, cells = spec_of(config, frame), cells_of(frame)
    encoder, classes = Encoder.fit(spec, cells), Classes.fit(spec, cells[spec.label].unique())
    encoder = Encoder(spec, tuple(column for column in encoder.columns if column.name not in leaving_out))
    sample = Sample(
        encoder.encode(cells, history=True)[0], classes.read(cells[spec.label]), np.ones(len(classes))
    )
    clustering = Clustering.single(sample.batch)
    if spec.clusters not in (1, "auto"):
        centres = KMeans(spec.clusters, n_init=2, random_state=0).fit(clustering.points(sample.batch))
        clustering = clustering.around(centres.cluster_centers_, sample.batch)
    counts = counts_of(sample, clustering.assign(sample.batch)) | {POOLED: counts_of(sample)[0]}
    rows = Rows(tuple(np.bincount(sample.labels).tolist()), 0, 0, len(sample))
    return Study(spec, "memory", encoder, classes, sample, clustering, counts, rows)


def trained_of(study, spec=None):
    from cate_spark.training import plan
    from cate_spark.training.describe import describe

    spec = spec or study.spec
    planned = plan(study, spec)
    return Trained(planned.model, describe(study, planned), study.groundwork(spec))


def baskets_of(model):
    """Each plan's first basket, by product name."""
    return [{model.spec.products[p].name for p in plan.first_basket} for plan in model.policy.plans]
