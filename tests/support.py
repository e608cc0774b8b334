"""Planted data, and models made without Spark."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
from sklearn.cluster import KMeans

from cate_spark.conditions.condition import Condition
from cate_spark.config.operations import Gates
from cate_spark.config_file.config import Config
from cate_spark.data.counts import PairCounter
from cate_spark.data.history import History
from cate_spark.data.label import ONE_CLASS, Classes
from cate_spark.learners.tasks import on_threads
from cate_spark.policy.overrides import OverrideList
from cate_spark.policy.rules import numbered_rules, rule_conditions
from cate_spark.training import pipeline
from cate_spark.training.trainer import trainer_for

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
    return {name: pa.array(frame[name], from_pandas=True) for name in frame}


def counts_of(sample, clusters=None):
    counter = PairCounter([column.coarse_bins for column in sample.batch.columns], sample.classes)
    clusters = np.zeros(len(sample), int) if clusters is None else clusters
    counter.add(sample.batch.coarse_codes(), clusters, sample.labels)
    return dict(counter.drain())


@dataclass
class MemoryEngine:
    """Stands in for Spark, with scikit-learn's KMeans for MLlib's and one task for the counts."""

    cells: dict
    draws: np.ndarray
    has_executors = False
    map = staticmethod(on_threads)

    def fit_centres(self, points, count, seed):
        return KMeans(count, n_init=4, random_state=seed).fit(points).cluster_centers_

    def count_by_group(self, count, columns, draws, work):
        cells = {name: column for name, column in self.cells.items() if name in columns}
        return {group: (counts, work(group, counts)) for group, counts in count(iter([(cells, self.draws)]))}

    def run_by_group(self, counts, work):
        return {group: (each, work(group, each)) for group, each in counts}


def history_of(table, config, class_weights=None):
    """What `read_history` gives for a frame, or a dict of columns, that is small enough to be sampled whole."""
    cells = cells_of(table)
    spec = Config(config).training_spec().resolve(cells)
    overrides = Config(config).operations_for(spec).overrides
    spec = OverrideList(spec, overrides).planned_spec()
    classes, labels = ONE_CLASS, np.zeros(len(cells[spec.observed[0]]), int)
    if spec.learnt_label:
        classes = Classes.fit(spec, cells[spec.label])
        labels = classes.read(cells[spec.label])
    draws = np.random.default_rng(1).integers(-(2**62), 2**62, len(labels))
    weights = np.ones(len(classes)) if class_weights is None else np.array(class_weights)
    has_label = labels >= 0
    labelled, others = (
        {name: own.filter(rows) for name, own in cells.items()} for rows in (has_label, ~has_label)
    )
    engine, unlabelled = MemoryEngine(cells, draws), int((~has_label).sum())
    history = History(
        spec,
        "history",
        engine,
        classes,
        unlabelled,
        {},
        labelled,
        labels[has_label],
        draws[has_label],
        weights,
    )
    rules = numbered_rules(Config(config).operations_for(spec).rules, spec)
    answers = {
        alias: Condition(sql, list(cells)).evaluate(cells, len(labels), spec.exact_text)
        for alias, sql in rule_conditions(rules).items()
    }
    return replace(
        history,
        rules=rules,
        overrides=tuple(
            each for each in overrides if not OverrideList(spec, (each,), list(cells)).conditions[0].missing
        ),
        answers={alias: own[has_label] for alias, own in answers.items()},
        unlabelled_cells=others if unlabelled else {},
        unlabelled_answers={alias: own[~has_label] for alias, own in answers.items()},
    )


def state_of(table, config):
    return pipeline.fit_state(history_of(table, config), Gates())


def plan(state, spec):
    return trainer_for(spec).plan(state, spec)


def bundle_of(state, spec=None):
    return pipeline.finish(state, spec or state.spec)


def baskets_of(model):
    """Each plan's first basket, by product name."""
    return [{model.spec.products[p].name for p in plan.first_basket} for plan in model.policy.plans]
