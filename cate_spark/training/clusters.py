"""The first stage of training on outcomes: it clusters and tabulates the history (past records), and fits a classifier.

Records are clustered on the observed columns, which cost nothing. A group is one cluster, or POOLED for all records,
and its counts are contingency tables of the columns against the label. From those, the selector (the feature-selection
algorithm) proposes a `Frontier`: the group's alternative plans of which products (paid data) to buy. One classifier
scores a record with any subset of products. To replan is to reuse a stored version's fit with new prices or budgets.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial, reduce
from itertools import chain
from operator import add
from typing import Any

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.sections import CountOrAuto
from cate_spark.config.spec import Spec
from cate_spark.data.counts import Counts
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.label import Classes
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.errors import ConfigError
from cate_spark.learners.fitting import fit_for_any_basket
from cate_spark.learners.tasks import Memo, TaskMap, quiet_and_repeatable
from cate_spark.model.card import ModelBundle, ReplanCache, Rows
from cate_spark.model.clustering import Clustering
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.selection import select, selector_named
from cate_spark.selection.counting import POOLED, count_by_cluster, count_sample, effective_counts
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.screening import choose_cluster_count, shortlist
from cate_spark.training.completion import with_products_imputed
from cate_spark.training.expected_claims import with_expected_claims
from cate_spark.training.trainer import TrainingState, digest_of_all

_MOST_COUNT_CELLS = 16_000_000  # per cluster; it keeps a worker under 500 MB

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class ClusteredState(TrainingState):
    """The result of this stage: the clusters, their counts and the classifier, from which purchases are planned."""

    sample_rows: Ints  # the index of each record of `sample` among the history's rows in memory
    planning_sample: Sample  # the records of `sample`, with the data not bought for them imputed
    clustering: Clustering
    counts: Mapping[int, Counts]  # by group
    frontiers: Mapping[int, Frontier]  # by group; only those computed in the same Spark job as the counts
    findings: Mapping[int, dict[str, Any]]  # by group: the selector's results that do not depend on prices
    # Returns the classifier and its out-of-fold predictions. Fitting is slow and not always needed, so it is lazy.
    out_of_fold: Callable[[], OutOfFoldPredictions]

    @cached_property
    def members(self) -> dict[int, Ints]:
        """The positions in the sample of each group's records."""
        return _positions_by_group(self.clustering, self.sample)

    @cached_property
    def history_bins(self) -> Ints:
        """The history's count of records in each bin of each column, which is the baseline for drift."""
        if self.sample.is_adjusted:
            return self.sample.unweighted().batch.histogram()
        return self.counts[POOLED].singles.sum(axis=0)

    def clustered_for(self, spec: Spec) -> ClusteredState:
        """Returns this state, but with all records in a single cluster if the spec needs no more."""
        if needs_clusters(spec) or len(self.clustering) == 1:
            return self
        counts = dict.fromkeys([0, POOLED], self.counts[POOLED])
        return replace(self, clustering=Clustering.single(self.sample.batch), counts=counts, frontiers={})

    def replan_cache(self) -> ReplanCache:
        """Returns the counts and the fitted classifiers, from which `restore_clusters` makes this state again."""
        out_of_fold = self.out_of_fold()
        counts = tuple(Counts.from_bytes(self.counts[c].to_bytes()) for c in range(len(self.clustering)))
        return ReplanCache(_digest(self.sample), counts, out_of_fold.fold_classifiers, out_of_fold.tables)


class OutdatedFitError(Exception):
    """The error that a stored fit cannot be reused, because the history, config or training method has changed."""


def needs_clusters(spec: Spec) -> bool:
    """Returns whether to look for clusters. Under `auto`, only a selector that plans for each cluster needs them."""
    return selector_named(spec.selector.name).PER_CLUSTER if spec.clusters == "auto" else spec.clusters != 1


def fit_clusters(
    history: History, encoder: Encoder, with_classifier: bool, rivals: Iterable[Spec] = ()
) -> ClusteredState:
    """Returns the clustered history. The classifier is fitted on first use, or on a thread now if `with_classifier`.

    `rivals` are any other specs that will be planned from the same state.
    """
    spec, notes = history.spec, []
    count = spec.clusters if any(map(needs_clusters, [spec, *rivals])) else 1
    with quiet_and_repeatable(), ThreadPoolExecutor(1) as thread:
        sample, rows = history.sample(encoder)
        cluster = cache(partial(_cluster, history, sample, count))
        if len(spec.priced_columns) > spec.max_columns:
            kept = shortlist(sample, cluster().assign(sample.batch), spec.max_columns)
            encoder = replace(encoder, columns=tuple(encoder.columns[index] for index in kept))
            sample, rows = history.sample(encoder)
            notes.append(
                f"Of {len(spec.priced_columns):,} priced columns, the {spec.max_columns} most relevant in the sample "
                "were kept (max_columns)."
            )
        _check_size(encoder, history.classes)

        out_of_fold = Memo(partial(_fit_classifier, spec, sample, history.engine.map))
        fitting = thread.submit(out_of_fold) if with_classifier or sample.purchases.is_selective else None
        clustering = cluster()
        if isinstance(spec.clusters, int) and len(clustering) < spec.clusters:
            notes.append(
                f"The observed columns gave {len(clustering)} clusters, not the {spec.clusters} asked for."
            )
        planning_sample = fitting.result().sample if fitting and sample.purchases.is_selective else sample
        groups = _count_and_select(history, encoder, clustering, sample, planning_sample)
        if fitting:
            fitting.result()  # raises if the fit failed

    counts = {group: total for group, (total, _) in groups.items()}
    frontiers = {group: frontier for group, (_, frontier) in groups.items() if frontier}
    return ClusteredState(
        history=history,
        encoder=encoder,
        sample=sample,
        rows=_count_rows(history, encoder, sample, counts[POOLED]),
        notes=tuple(notes),
        sample_rows=rows,
        planning_sample=planning_sample,
        clustering=clustering,
        counts=counts,
        frontiers=frontiers,
        findings={group: frontier.findings for group, frontier in frontiers.items()},
        out_of_fold=out_of_fold,
    )


def restore_clusters(history: History, stored: ModelBundle) -> ClusteredState:
    """Rebuilds a stored version's state. Raises OutdatedFitError if the data or the settings for fitting changed."""
    spec, model, kept = history.spec, stored.model, stored.replan_cache
    if not kept.sample_digest:
        raise OutdatedFitError("The way of training changed")
    before = model.spec.fitting_keys()
    if changed := [key for key, value in spec.fitting_keys().items() if value != before[key]]:
        raise OutdatedFitError(f"The config's {', '.join(changed)} changed")
    if needs_clusters(spec) and not needs_clusters(model.spec):
        raise OutdatedFitError("The selector changed to one that needs clusters")
    encoder = replace(model.encoder, spec=spec)
    sample, rows = history.sample(encoder)
    if _digest(sample) != kept.sample_digest:
        raise OutdatedFitError("The history changed")

    if spec.classifier == model.spec.classifier:
        tables = dict(kept.prediction_tables)
        fits = OutOfFoldPredictions(sample, sample.folds, model.classifier, kept.fold_classifiers, tables)
        predictions = _for_planning(fits, spec.seed)
    else:
        predictions = _fit_classifier(spec, sample, history.engine.map)
    groups = [*range(len(kept.counts)), POOLED]
    findings = dict(zip(groups, stored.card.findings, strict=True))
    return ClusteredState(
        history=replace(history, classes=model.classes),
        encoder=encoder,
        sample=sample,
        rows=stored.card.rows,
        notes=(f"Replanned from version {stored.card.version}, on its clusters and counts.",),
        sample_rows=rows,
        planning_sample=predictions.sample,
        clustering=model.clustering,
        counts=dict(zip(groups, [*kept.counts, reduce(add, kept.counts)], strict=True)),
        frontiers={},
        findings=findings if spec.selector == model.spec.selector else {},
        out_of_fold=lambda: predictions,
    ).clustered_for(spec)


def group_sample(sample: Sample, records: Ints, spec: Spec) -> Sample:
    """Returns the selector's sample of `records`, possibly empty. It has one row per id, so no id spans two folds."""
    most = selector_named(spec.selector.name).SAMPLE_ROWS  # 0 if it needs no sample of a group
    return sample.take(records).one_per_id().unweighted().at_most(most) if most else sample.take(records[:0])


def _fit_classifier(spec: Spec, sample: Sample, tasks: TaskMap) -> OutOfFoldPredictions:
    """Returns the fitted classifier with its out-of-fold predictions, on the sample with missing products imputed."""
    log.info("Fitting the %s classifier on %s sampled rows", spec.classifier.name, f"{len(sample):,}")
    return _for_planning(fit_for_any_basket(spec, sample, tasks), spec.seed)


def _for_planning(out_of_fold: OutOfFoldPredictions, seed: int) -> OutOfFoldPredictions:
    """Returns the predictions with any missing products imputed, and with the outcomes that purchases are judged by."""
    if out_of_fold.sample.claims and not out_of_fold.sample.purchases.is_selective:
        return with_expected_claims(out_of_fold)
    return with_products_imputed(out_of_fold, seed)


def _cluster(history: History, sample: Sample, count: CountOrAuto) -> Clustering:
    """Returns the k-means clustering of the sample, or a single cluster if the observed columns do not vary."""
    spec, single = history.spec, Clustering.single(sample.batch)
    if count == 1:
        return single
    log.info("Clustering the observed columns")
    count = choose_cluster_count(sample, single, spec.seed) if count == "auto" else count
    points = single.points(sample.batch)
    if count == 1 or not np.ptp(points, axis=0).any():
        return single
    return single.around(history.engine.fit_centres(points, count, spec.seed), sample.batch)


def _positions_by_group(clustering: Clustering, sample: Sample) -> dict[int, Ints]:
    clusters = clustering.assign(sample.batch)
    by_cluster = {cluster: np.flatnonzero(clusters == cluster) for cluster in range(len(clustering))}
    return by_cluster | {POOLED: np.arange(len(sample))}


def _check_size(encoder: Encoder, classes: Classes) -> None:
    """Raises a ConfigError if the contingency tables would not fit in a worker's memory."""
    bins = sum(column.coarse_bins for column in encoder.columns)
    if len(classes) * bins**2 / 2 > _MOST_COUNT_CELLS:
        raise ConfigError(
            f"{len(encoder.columns)} columns and {len(classes)} classes are too many to count in pairs. "
            "Lower max_columns, or observe fewer columns."
        )


def _count_and_select(
    history: History, encoder: Encoder, clustering: Clustering, sample: Sample, planning_sample: Sample
) -> dict[int, tuple[Counts, Frontier | None]]:
    """Returns each group's counts and frontier. The frontier is None if the executors did not select for the group."""
    log.info(
        "Counting %s, and selecting in %s",
        "the sample" if sample.is_adjusted else "every row",
        "1 cluster" if len(clustering) == 1 else f"{len(clustering)} clusters",
    )
    # The executors get these plain values, and neither the history nor the whole sample.
    spec, prices = history.spec, Prices.of(history.spec)
    columns, design_effect = encoder.columns, sample.design_effect
    positions = _positions_by_group(clustering, sample)
    samples = {group: group_sample(planning_sample, own, spec) for group, own in positions.items()}
    # A single cluster is the pooled group, and is not worked on twice.
    working = set(samples if len(clustering) > 1 else [POOLED])
    working = working if selector_named(spec.selector.name).PER_CLUSTER else set()

    def select_in(group: int, counts: Counts) -> Frontier | None:
        counts = effective_counts(counts, design_effect)
        inputs = SelectorInput(spec, columns, counts, samples[group], pooled=group == POOLED)
        return select(spec.selector, inputs, prices) if group in working else None

    if sample.is_adjusted:
        return history.engine.run_by_group(count_sample(planning_sample, clustering), select_in)
    mean_time = sample.claims.totals.mean_time if sample.claims else 1
    return count_by_cluster(history, encoder, clustering, select_in, mean_time)


def _count_rows(history: History, encoder: Encoder, sample: Sample, pooled: Counts) -> Rows:
    """Returns the history's row counts: usable (by class), unlabelled, rejected, and sampled."""
    by_class = pooled.class_sizes
    if sample.is_adjusted:  # a weighted or partly bought history, of which only the sample was counted
        readable = history.labels[~history.encode(encoder)[1].refused]
        by_class = (np.bincount(readable) * history.class_weights).round().astype(int)
    # The size of a filtered history, such as a split, is only estimated, so a shortfall need not mean rejected rows.
    expected = round(history.class_weights[history.labels].sum())
    shortfall = 0 if history.row_filter else expected - int(by_class.sum())
    rejected = sum(history.unreadable.values()) + shortfall
    return Rows(tuple(by_class.tolist()), history.unlabelled, rejected, len(sample))


def _digest(sample: Sample) -> str:
    """Returns a digest of all that the fitting read from the sample. Stored versions hold it, so it must not change."""
    # One column at a time, since a copy of all the values would be the driver's peak of memory.
    values = (np.nan_to_num(column + 0.0, nan=np.pi) for column in sample.batch.values)
    arrays = [sample.batch.held, sample.labels.astype(np.int64), sample.class_weights]
    if sample.has_repeated_ids:  # only then do the ids bear on the folds
        arrays.append(sample.folds.astype(np.int64))
    if sample.claims:
        arrays += [sample.claims.counts, sample.claims.time]
    if sample.is_weighted:
        arrays.append(sample.row_weights)
    if sample.purchases.is_selective:
        arrays += [sample.purchases.planned, sample.basket_weights(sample.batch.held).astype(np.float32)]
    return digest_of_all(chain(values, arrays))
