"""From a study, prices and budgets to a model. It needs no Spark."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cate_spark.classifiers import fit_for_plans
from cate_spark.core.arrays import Flags, Floats
from cate_spark.core.decide import play
from cate_spark.core.model import Model
from cate_spark.core.policy import Policy
from cate_spark.core.prices import Prices
from cate_spark.core.spec import Spec
from cate_spark.core.validation import Validation
from cate_spark.selection import select, selector_named
from cate_spark.selection.allocate import allocate
from cate_spark.selection.evidence import Evidence, Frontier
from cate_spark.selection.review import review
from cate_spark.spark.counting import POOLED
from cate_spark.training.study import Study, group_sample

_PRODUCT_LIMITS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # tried by `max_products: auto`


@dataclass(frozen=True, eq=False)
class Planned:
    model: Model
    findings: tuple[dict[str, Any], ...]  # for each cluster, then for POOLED
    notes: tuple[str, ...] = ()


def plan(study: Study, spec: Spec) -> Planned:
    """`spec` may differ from the study's in prices, budgets, selector, classifier, fill and rounds."""
    policy, notes = _choose_policy(study, spec), []
    if spec.budget.max_products == "auto":
        limit, policy = _fewest_products(study, spec, policy)
        notes.append(f"max_products: auto chose {limit}, the fewest within one standard error of the best.")
    found = study.findings.get(repr(spec.selector), {})
    findings = tuple(found.get(group, {}) for group in [*range(len(study.clustering)), POOLED])
    return Planned(with_policy(study, spec, policy), findings, tuple(notes))


def with_policy(study: Study, spec: Spec, policy: Policy) -> Model:
    """Under the paper's fills, the classifier is refitted to what this policy buys."""
    model = _masked_model(study, spec, policy)
    if spec.fill == "missing":
        return model
    bought = play(model, study.sample.batch).held
    return replace(model, plan_classifier=fit_for_plans(spec, study.sample, bought))


def play_out_of_fold(model: Model, validation: Validation) -> tuple[Flags, Floats]:
    """What each sampled record would buy, and its final probabilities, by the classifier blind to it."""
    sample = validation.sample
    bought, probabilities = np.empty_like(sample.batch.held), np.empty((len(sample), sample.classes))
    for fold, classifier in enumerate(validation.fold_classifiers):
        records = np.flatnonzero(validation.folds == fold)
        final = play(replace(model, classifier=classifier, plan_classifier=None), sample.batch.take(records))
        bought[:, records], probabilities[records] = final.held, final.probabilities
    return bought, probabilities


def _masked_model(study: Study, spec: Spec, policy: Policy) -> Model:
    return Model(
        encoder=replace(study.encoder, spec=spec),
        classes=study.classes,
        clustering=study.clustering,
        policy=policy,
        classifier=study.validation(spec).classifier,
        plan_classifier=None,
        history_bins=study.counts[POOLED].singles.sum(axis=0),
    )


def _choose_policy(study: Study, spec: Spec) -> Policy:
    pooled = _frontier(study, spec, POOLED)
    if not selector_named(spec.selector.name).PER_CLUSTER or len(study.clustering) == 1:
        return allocate([_reviewed(study, spec, POOLED, pooled)], pooled, [1], spec.budget)
    clusters = range(len(study.clustering))
    frontiers = [_reviewed(study, spec, cluster, _frontier(study, spec, cluster)) for cluster in clusters]
    if not all(frontier.plans for frontier in frontiers):
        pooled = _reviewed(study, spec, POOLED, pooled)
    sizes = [int(study.counts[cluster].class_sizes.sum()) for cluster in clusters]
    return allocate(frontiers, pooled, sizes, spec.budget)


def _frontier(study: Study, spec: Spec, group: int) -> Frontier:
    """The executors' result if it was for this same spec; otherwise the selector runs here, on the counts."""
    findings = study.findings.setdefault(repr(spec.selector), {})
    frontier = study.frontiers.get(group) if spec == study.spec else None
    if frontier is None:
        per_cluster = selector_named(spec.selector.name).PER_CLUSTER
        evidence = Evidence(
            spec=spec,
            columns=study.encoder.columns,
            counts=study.counts[group],
            sample=group_sample(study.sample, study.members[group], spec) if per_cluster else study.sample,
            pooled=group == POOLED,
            validation=None if per_cluster else study.validation(spec),
            findings=findings.get(group, {}),
        )
        frontier = select(spec.selector, evidence, Prices.of(spec))
    findings[group] = frontier.findings
    return frontier


def _reviewed(study: Study, spec: Spec, group: int, frontier: Frontier) -> Frontier:
    # The paper's fills are judged by a classifier that does not exist until the plans do.
    if spec.fill != "missing":
        return frontier
    # Every average budget has the same review, which matters when they are swept.
    key = group, repr(spec.classifier), spec.budget.average is None, frontier.plans, frontier.challengers
    if key not in study.reviews:
        study.reviews[key] = review(frontier, study.validation(spec), study.members[group], spec.budget)
    return study.reviews[key]


def _fewest_products(study: Study, spec: Spec, unlimited: Policy) -> tuple[int, Policy]:
    validation, sample = study.validation(spec), study.sample

    def losses(policy: Policy) -> tuple[int, Floats]:
        bought, probabilities = play_out_of_fold(_masked_model(study, spec, policy), validation)
        right = probabilities[np.arange(len(sample)), sample.labels]
        return int(bought.sum(axis=0).max()), -np.log(right.clip(1e-9)) * sample.weights

    most, unlimited_losses = losses(unlimited)
    policies = {
        limit: _choose_policy(study, replace(spec, budget=replace(spec.budget, max_products=limit)))
        for limit in _PRODUCT_LIMITS
        if limit < most
    }
    by_limit = {limit: losses(policy)[1] for limit, policy in policies.items()} | {most: unlimited_losses}
    best = min(by_limit.values(), key=np.mean)
    good_enough = best.mean() + best.std() / np.sqrt(len(best))
    limit = min(limit for limit, loss in by_limit.items() if loss.mean() <= good_enough)
    return limit, policies.get(limit, unlimited)
