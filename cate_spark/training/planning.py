"""Chooses the policy (which paid data to buy for whom) of a model that learns from outcomes, within its budgets.

A group is one cluster, or POOLED for all records, and a plan says which products (paid data) a group buys. The selector
(a feature-selection algorithm) proposes each group's frontier: its alternative plans, at rising spend. A review
measures those plans again by out-of-fold predictions. The policy is one plan per cluster, chosen within the budget.
"""

from __future__ import annotations

from dataclasses import replace
from functools import cache
from itertools import islice

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices, prices_for
from cate_spark.learners.fitting import fit_for_plans
from cate_spark.model.decide import simulate, simulate_nights
from cate_spark.model.families import Response
from cate_spark.model.model import Model
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.policy import Plan, Policy
from cate_spark.selection import select, selector_named
from cate_spark.selection.counting import POOLED, effective_counts
from cate_spark.selection.interface import Frontier, SelectorInput, allocate, is_routed
from cate_spark.selection.losses import BasketLosses
from cate_spark.selection.price_segments import PriceSegments
from cate_spark.selection.review import must_pay, paying_frontier, review
from cate_spark.training.clusters import ClusteredState, group_sample
from cate_spark.training.trainer import PlannedModel

_NotedPolicy = tuple[Policy, tuple[str, ...]]  # with the selector's sentences for the card

_PRODUCT_LIMITS = (0, 1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)  # tried by `max_products: auto`


class PolicyPlanner:
    """Plans policies from `state`, the clustered training data and its classifiers. Caches selections and reviews."""

    def __init__(self, state: ClusteredState) -> None:
        self._state = state
        self._findings = {repr(state.spec.selector): dict(state.findings)}  # by selector, and then by group
        self._reviews: dict[tuple, Frontier] = {}

    def plan(self, spec: Spec) -> PlannedModel:
        """Returns the model for `spec`. Its prices, budgets, selector, `fill` and `rounds` may differ from `state`."""
        state = self._state
        assert spec.classifier == state.spec.classifier
        policy, notes = self._choose_policy(spec)
        if spec.budget.max_products == "auto":
            limit, (policy, notes) = self._fewest_products(spec, (policy, notes))
            notes += (f"max_products: auto chose {limit}, the fewest within one standard error of the best.",)
        model = self._model_with_policy(spec, policy)
        if spec.fill != "missing":  # filling unbought data with zero or the mean needs a refit to this policy
            bought = simulate(model, state.planning_sample.batch).held
            model = replace(
                model,
                plan_classifier=fit_for_plans(spec, state.planning_sample, bought, state.history.engine.map),
            )
        found = self._findings[repr(spec.selector)]
        findings = tuple(found.get(group, {}) for group in [*range(len(state.clustering)), POOLED])
        return PlannedModel(model, findings, notes=notes)

    def _model_with_policy(self, spec: Spec, policy: Policy) -> Model:
        state = self._state
        return Model(
            encoder=replace(state.encoder, spec=spec),
            classes=state.history.classes,
            clustering=state.clustering,
            policy=policy,
            classifier=state.out_of_fold().classifier,
            plan_classifier=None,
            history_bins=state.history_bins,
            no_hit_rates=state.sample.no_hit_rates,
            claims=state.sample.claims.totals if state.sample.claims else None,
        )

    def _choose_policy(self, spec: Spec) -> _NotedPolicy:
        """Returns the best policy and its notes. A per-cluster selector plans for each segment of prices by itself."""
        state, per_cluster = self._state, selector_named(spec.selector.name).PER_CLUSTER
        overall = prices_for(spec, state.planning_sample)
        pooled = self._proposals(spec, POOLED, overall)
        groups = range(len(state.clustering)) if per_cluster and len(state.clustering) > 1 else [POOLED]
        sizes = [state.counts[group].class_sizes.sum().item() for group in groups]
        segments = [PriceSegments([overall], [1.0])] * len(groups)
        if per_cluster and overall.varies:
            members = (state.planning_sample.take(state.members[group]) for group in groups)
            segments = [PriceSegments.of(overall, each.batch, each.weights) for each in members]

        @cache
        def pooled_at(prices: Prices) -> Frontier:
            proposed = pooled if prices is overall else self._proposals(spec, POOLED, prices)
            return self._reviewed(spec, POOLED, proposed, (), prices)

        def frontier_of(group: int, prices: Prices) -> Frontier:
            frontier = pooled_at(prices)
            if group != POOLED:
                borrowed = tuple(replace(plan, pooled=True) for plan in frontier.plans)
                own = self._proposals(spec, group, prices)
                own = own if own.plans else replace(frontier, plans=())
                frontier = self._reviewed(spec, group, own, borrowed, prices)
            return self._with_required_spend(spec, group, frontier, prices)

        frontiers = [
            frontier_of(group, prices)
            for group, own in zip(groups, segments, strict=True)
            for prices in own.prices
        ]
        parts = [size * share for size, own in zip(sizes, segments, strict=True) for share in own.shares]
        unit = frontiers[0].unit
        chosen = iter(allocate(frontiers, parts, spec.budget, unit).plans)
        plans = tuple(own.join_plans(list(islice(chosen, len(own.prices)))) for own in segments)
        policy = Policy(plans, tuple(size / sum(sizes) for size in sizes), unit)
        return policy, pooled.notes if policy.spend else ()

    def _proposals(self, spec: Spec, group: int, prices: Prices) -> Frontier:
        """Returns the selector's frontier for a group. The one in `state` is reused if spec and prices match."""
        state, findings = self._state, self._findings.setdefault(repr(spec.selector), {})
        frontier = state.frontiers.get(group) if spec == state.spec else None
        if frontier is None or prices.varies:
            per_cluster, sample = selector_named(spec.selector.name).PER_CLUSTER, state.planning_sample
            inputs = SelectorInput(
                spec=spec,
                columns=state.encoder.columns,
                counts=effective_counts(state.counts[group], state.sample.design_effect),
                sample=group_sample(sample, state.members[group], spec) if per_cluster else sample,
                pooled=group == POOLED,
                out_of_fold=None if per_cluster else state.out_of_fold(),
                findings=findings.get(group, {}),
            )
            frontier = select(spec.selector, inputs, prices)
        findings[group] = frontier.findings
        return frontier

    def _reviewed(
        self, spec: Spec, group: int, own: Frontier, pooled: tuple[Plan, ...], prices: Prices
    ) -> Frontier:
        """Returns the group's frontier, from its `own` plans and the `pooled` ones, after any review that applies."""
        out_of_fold, members = self._state.out_of_fold(), self._state.members[group]
        if must_pay(spec) and not own.is_baseline:
            return paying_frontier(own, pooled, out_of_fold, members, prices)
        # No review if the selector asks for none, or if unbought data is imputed, as that classifier is fitted later.
        if spec.fill != "missing" or own.challengers is None:
            return own if own.plans else replace(own, plans=pooled)
        # The review does not depend on the average budget's amount, so a sweep over amounts shares one cache entry.
        budget = replace(spec.budget, average=None if spec.budget.average is None else 0)
        key = group, repr(replace(spec, budget=budget)), own.plans, own.challengers, pooled
        if key not in self._reviews:
            self._reviews[key] = review(own, pooled, out_of_fold, members, spec)
        return self._reviews[key]

    def _with_required_spend(self, spec: Spec, group: int, frontier: Frontier, prices: Prices) -> Frontier:
        """Returns the frontier with the cost of mandatory (`required_for`) products added to plans that lack it."""
        if not prices.reserved:
            return frontier
        losses, members = BasketLosses(spec, self._state.out_of_fold()), self._state.members[group]

        def priced(plan: Plan) -> Plan:
            if is_routed(plan):
                return plan
            bills = losses.bills(plan.first_basket, prices)[members]
            return replace(plan, spend=float(np.average(bills, weights=losses.shares[members]).round(3)))

        return replace(frontier, plans=tuple(map(priced, frontier.plans)))

    def _fewest_products(self, spec: Spec, unlimited: _NotedPolicy) -> tuple[int, _NotedPolicy]:
        """Returns the lowest limit on products whose loss is within a standard error of the best, and its policy."""
        out_of_fold = self._state.out_of_fold()
        sample = out_of_fold.sample

        def losses(noted: _NotedPolicy) -> tuple[int, Floats]:
            bought_on, outputs = simulate_out_of_fold(self._model_with_policy(spec, noted[0]), out_of_fold)
            most_products = int((bought_on > 0).sum(axis=0).max())
            return most_products, Response.of(sample).losses(outputs) * sample.weights

        most, unlimited_losses = losses(unlimited)
        policies = {
            limit: self._choose_policy(replace(spec, budget=replace(spec.budget, max_products=limit)))
            for limit in _PRODUCT_LIMITS
            if limit < most
        }
        by_limit = {limit: losses(policy)[1] for limit, policy in policies.items()} | {most: unlimited_losses}
        best = min(by_limit.values(), key=np.mean)
        # The noise in claims dwarfs all that data can explain, so there the error is that of the whole gain.
        spread = (best - by_limit[min(by_limit)] if sample.claims else best).std()
        good_enough = best.mean() + spread / np.sqrt(len(best))
        limit = min(limit for limit, loss in by_limit.items() if loss.mean() <= good_enough)
        return limit, policies.get(limit, unlimited)


def simulate_out_of_fold(model: Model, out_of_fold: OutOfFoldPredictions) -> tuple[Ints, Floats]:
    """Returns the [product, record] round of purchase (0 for never) and each record's final outputs, out of fold."""
    sample = out_of_fold.sample
    bought_on = np.empty_like(sample.batch.held, np.int8)
    outputs = np.empty((len(sample), len(sample.offset)))
    for fold, classifier in enumerate(out_of_fold.fold_classifiers):
        records = np.flatnonzero(out_of_fold.folds == fold)
        fold_model = replace(model, classifier=classifier, plan_classifier=None)
        final, bought_on[:, records] = simulate_nights(fold_model, sample.batch.take(records))
        outputs[records] = final.outputs
    return bought_on, outputs
