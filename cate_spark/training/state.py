"""All that is learnt of a history before prices come into it. Any number of plans can share one state."""

from __future__ import annotations

import hashlib
import logging
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial, reduce
from operator import add
from typing import Any

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.counts import Counts
from cate_spark.data.encoder import Cells, Encoder
from cate_spark.data.history import History
from cate_spark.data.label import Classes
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.learners.fitting import fit_for_any_basket
from cate_spark.learners.teacher import quiet_and_repeatable
from cate_spark.model.card import ModelBundle, PastPurchases, ReplanCache, Rows
from cate_spark.model.clustering import Clustering
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.selection import select, selector_named
from cate_spark.selection.counting import POOLED, count_by_cluster, count_sample, effective_counts
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.screening import choose_cluster_count, shortlist
from cate_spark.training.card import past_purchases
from cate_spark.training.completion import completed
from cate_spark.training.diagnosis import check_history

_MOST_COUNT_CELLS = 16_000_000  # per cluster; it keeps a worker under 500 MB

log = logging.getLogger(__name__)


@dataclass(eq=False)
class TrainingState:
    spec: Spec
    location: str
    encoder: Encoder
    classes: Classes
    sample: Sample  # as history holds it
    planning_sample: Sample  # the same records, with what history did not buy filled in
    clustering: Clustering
    counts: dict[int, Counts]  # by cluster, and POOLED
    rows: Rows
    audited: Cells  # the sample's `audit_only` columns
    past_purchases: PastPurchases | None
    notes: tuple[str, ...] = ()
    frontiers: dict[int, Frontier] = field(default_factory=dict)  # for `spec`, from the executors
    findings: dict[str, dict[int, dict[str, Any]]] = field(default_factory=dict)  # by selector, then group
    out_of_fold_by_classifier: dict[str, OutOfFoldPredictions] = field(default_factory=dict)  # by classifier
    reviews: dict[tuple, Frontier] = field(default_factory=dict)

    @cached_property
    def members(self) -> dict[int, Ints]:
        """Each group's records of the sample."""
        return _members(self.clustering, self.sample)

    @cached_property
    def history_bins(self) -> Ints:
        """The baseline for drift."""
        if self.sample.is_adjusted:
            return self.sample.unweighted().batch.histogram()
        return self.counts[POOLED].singles.sum(axis=0)

    def selector_counts(self, group: int) -> Counts:
        return effective_counts(self.counts[group], self.sample.design_effect)

    def out_of_fold(self, spec: Spec) -> OutOfFoldPredictions:
        key = repr(spec.classifier)
        if key not in self.out_of_fold_by_classifier:
            self.out_of_fold_by_classifier[key] = _fit_classifier(spec, self.sample)
        return self.out_of_fold_by_classifier[key]

    def unclustered(self) -> TrainingState:
        """The same records as one cluster. The two states share their classifiers."""
        if len(self.clustering) == 1:
            return self
        return replace(
            self,
            clustering=Clustering.single(self.sample.batch),
            counts=dict.fromkeys([0, POOLED], self.counts[POOLED]),
            frontiers={},
        )

    def replan_cache(self, spec: Spec) -> ReplanCache:
        out_of_fold = self.out_of_fold(spec)
        counts = tuple(Counts.from_bytes(self.counts[c].to_bytes()) for c in range(len(self.clustering)))
        return ReplanCache(_digest(self.sample), counts, out_of_fold.fold_classifiers, out_of_fold.tables)


def fit_state(history: History, gates: Gates, with_classifier: bool = False) -> TrainingState:
    """`with_classifier` fits that on a thread, while Spark clusters and counts. Otherwise it waits until needed."""
    with quiet_and_repeatable(), ThreadPoolExecutor(1) as thread:
        return _fit_state(history, gates, thread, with_classifier)


def _fit_state(history: History, gates: Gates, thread: Executor, with_classifier: bool) -> TrainingState:
    spec = history.spec
    check_classes(spec, history.classes)
    encoder = Encoder.fit(spec, history.cells)
    _check_monotone(encoder)
    # A part of a history is a split, and `evaluate` has judged the whole.
    notes = [] if history.row_filter else [*history.notes, *check_history(history, encoder, gates)]
    for note in notes:
        log.warning("%s", note)
    sample, rows = history.sample(encoder)
    cluster = cache(partial(_cluster, history, sample))

    if len(spec.priced_columns) > spec.max_columns:
        kept = shortlist(sample, cluster().assign(sample.batch), spec.max_columns)
        encoder = replace(encoder, columns=tuple(encoder.columns[index] for index in kept))
        sample, rows = history.sample(encoder)
        notes.append(
            f"Of {len(spec.priced_columns):,} priced columns, the {spec.max_columns} most relevant in the sample "
            "were kept (max_columns)."
        )
    _check_size(encoder, history.classes)
    fitting = thread.submit(_fit_classifier, spec, sample) if with_classifier or sample.purchases else None
    clustering = cluster()
    if isinstance(spec.clusters, int) and len(clustering) < spec.clusters:
        notes.append(
            f"The observed columns gave {len(clustering)} clusters, not the {spec.clusters} asked for."
        )
    planning_sample = fitting.result().sample if fitting and sample.purchases else sample

    log.info(
        "Counting %s, and selecting in %s",
        "the sample" if sample.is_adjusted else "every row",
        "1 cluster" if len(clustering) == 1 else f"{len(clustering)} clusters",
    )
    selector, prices, columns = selector_named(spec.selector.name), Prices.of(spec), encoder.columns
    samples = {g: group_sample(planning_sample, own, spec) for g, own in _members(clustering, sample).items()}
    # A single cluster is the pooled group, and is not worked on twice.
    working = set(samples if len(clustering) > 1 else [POOLED]) if selector.PER_CLUSTER else set()
    design_effect = sample.design_effect

    def select_in(group: int, counts: Counts) -> Frontier | None:
        inputs = SelectorInput(
            spec, columns, effective_counts(counts, design_effect), samples[group], pooled=group == POOLED
        )
        return select(spec.selector, inputs, prices) if group in working else None

    if sample.is_adjusted:
        groups = history.engine.run_by_group(count_sample(planning_sample, clustering), select_in)
        readable = history.labels[~history.encode(encoder)[1].refused]
        by_class = (np.bincount(readable) * history.class_weights).round().astype(int)
    else:
        groups = count_by_cluster(history, encoder, clustering, select_in)
        by_class = groups[POOLED][0].class_sizes
    expected = round(history.class_weights[history.labels].sum())
    rejected = sum(history.unreadable.values()) + (
        0 if history.row_filter else expected - int(by_class.sum())
    )
    return TrainingState(
        spec=spec,
        location=history.location,
        encoder=encoder,
        classes=history.classes,
        sample=sample,
        planning_sample=planning_sample,
        clustering=clustering,
        counts={group: total for group, (total, _) in groups.items()},
        rows=Rows(tuple(by_class.tolist()), history.unlabelled, rejected, len(sample)),
        audited=history.audited(rows),
        past_purchases=past_purchases(history, encoder),
        notes=tuple(notes),
        frontiers={group: frontier for group, (_, frontier) in groups.items() if frontier},
        out_of_fold_by_classifier={repr(spec.classifier): fitting.result()} if fitting else {},
    )


def restore_state(history: History, stored: ModelBundle, gates: Gates) -> TrainingState | str:
    """The state behind a stored version or, if it no longer holds, what has changed."""
    spec, model, replan_cache = history.spec, stored.model, stored.replan_cache
    check_classes(spec, history.classes)
    if not replan_cache.sample_digest:
        return "The way of training changed"
    if changed := [key for key, value in _shape(spec).items() if value != _shape(model.spec)[key]]:
        return f"The config's {', '.join(changed)} changed"
    encoder = replace(model.encoder, spec=spec)
    sample, rows = history.sample(encoder)
    if _digest(sample) != replan_cache.sample_digest:
        return "The history changed"
    out_of_fold = OutOfFoldPredictions(
        sample,
        sample.folds,
        model.classifier,
        replan_cache.fold_classifiers,
        dict(replan_cache.prediction_tables),
    )
    out_of_fold = completed(out_of_fold, spec.seed)
    groups = [*range(len(replan_cache.counts)), POOLED]
    return TrainingState(
        spec=spec,
        location=history.location,
        encoder=encoder,
        classes=model.classes,
        sample=sample,
        planning_sample=out_of_fold.sample,
        clustering=model.clustering,
        counts=dict(zip(groups, [*replan_cache.counts, reduce(add, replan_cache.counts)], strict=True)),
        rows=stored.card.rows,
        audited=history.audited(rows),
        past_purchases=past_purchases(history, encoder),
        notes=(*history.notes, *check_history(history, encoder, gates)),
        findings={repr(model.spec.selector): dict(zip(groups, stored.card.findings, strict=True))},
        out_of_fold_by_classifier={repr(model.spec.classifier): out_of_fold},
    )


def check_classes(spec: Spec, classes: Classes) -> None:
    """A key or a selector that suits only some labels says so before any long work."""
    for key in ("reasons", "monotone"):
        if getattr(spec, key) and len(classes) > 2:
            raise ConfigError(
                f"{key}: needs a label with two classes, but {spec.label!r} has {len(classes)}. "
                "Name the values that count as positive in label.positive."
            )
    if check := getattr(selector_named(spec.selector.name), "check", None):
        check(spec, len(classes))


def group_sample(sample: Sample, records: Ints, spec: Spec) -> Sample:
    """One row of each id, as a selector splits these records in its own way."""
    most = selector_named(spec.selector.name).SAMPLE_ROWS
    return sample.take(records).one_per_id().unweighted().at_most(most) if most else sample.take(records[:0])


def _fit_classifier(spec: Spec, sample: Sample) -> OutOfFoldPredictions:
    log.info("Fitting the %s classifier on %s sampled rows", spec.classifier.name, f"{len(sample):,}")
    return completed(fit_for_any_basket(spec, sample), spec.seed)


def _cluster(history: History, sample: Sample) -> Clustering:
    spec, single = history.spec, Clustering.single(sample.batch)
    log.info("Clustering the observed columns")
    count = choose_cluster_count(sample, single, spec.seed) if spec.clusters == "auto" else spec.clusters
    points = single.points(sample.batch)
    if count == 1 or not np.ptp(points, axis=0).any():
        return single
    return single.around(history.engine.fit_centres(points, count, spec.seed), sample.batch)


def _members(clustering: Clustering, sample: Sample) -> dict[int, Ints]:
    clusters = clustering.assign(sample.batch)
    return {c: np.flatnonzero(clusters == c) for c in range(len(clustering))} | {
        POOLED: np.arange(len(sample))
    }


def _check_monotone(encoder: Encoder) -> None:
    if unordered := [name for name in encoder.spec.monotone if name in encoder.categories]:
        raise ConfigError(
            f"monotone: {unordered[0]!r} holds categories, which have no order. Leave it out, or write it as numbers."
        )


def _check_size(encoder: Encoder, classes: Classes) -> None:
    bins = sum(column.coarse_bins for column in encoder.columns)
    if len(classes) * bins**2 / 2 > _MOST_COUNT_CELLS:
        raise ConfigError(
            f"{len(encoder.columns)} columns and {len(classes)} classes are too many to count in pairs. "
            "Lower max_columns, or observe fewer columns."
        )


def _shape(spec: Spec) -> dict[str, object]:
    """The config keys on which a state depends."""
    keys = (
        "label",
        "observed",
        "categorical",
        "exact_text",
        "special_values",
        "clusters",
        "seed",
        "sample_rows",
        "max_columns",
        "weight",
        "random_sample",
        "monotone",
    )
    products = [(product.columns, product.blank == "not_bought") for product in spec.products]
    others = {"label.positive": spec.positive, "products": products, "incumbent": spec.incumbent}
    return {key: getattr(spec, key) for key in keys} | others


def _digest(sample: Sample) -> str:
    digest = hashlib.sha256()
    values = np.nan_to_num(sample.batch.values + 0.0, nan=np.pi)
    for array in (values, sample.batch.held, sample.labels.astype(np.int64), sample.class_weights):
        digest.update(array.tobytes())
    if sample.has_repeated_ids:  # only then do the ids bear on the folds
        digest.update(sample.folds.astype(np.int64).tobytes())
    if sample.row_weights is not None:
        digest.update(sample.row_weights.tobytes())
    if sample.purchases:
        digest.update(sample.purchases.planned.tobytes())
        digest.update(sample.basket_weights(sample.batch.held).astype(np.float32).tobytes())
    return digest.hexdigest()
