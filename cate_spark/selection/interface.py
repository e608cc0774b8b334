"""The input and result of a selector (an algorithm that chooses which data to buy), and the sharing of the budget.

A group is one cluster of records, or all records pooled. A plan says which baskets (sets of paid data products) a
group buys. Each plan has an expected spend and an expected gain (information added or loss avoided), both per record.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from cate_spark.config.money import format_money
from cate_spark.config.sections import Budget
from cate_spark.config.spec import Spec
from cate_spark.data.column import Column, products_of
from cate_spark.data.counts import Counts
from cate_spark.data.sample import Sample
from cate_spark.errors import BudgetError
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.policy import Plan, Policy

_SPEND_STEPS = 10_000  # the knapsack keeps one best solution in each of this many intervals of mean spend


@dataclass(frozen=True, eq=False)
class SelectorInput:
    """The data that a selector is given to propose plans for one group."""

    spec: Spec
    columns: tuple[Column, ...]
    counts: Counts  # co-occurrence counts of column bins by class, over all of the group's rows
    sample: Sample  # the group's sampled records, up to the number that the selector asks for
    pooled: bool  # whether the group is all records, rather than one cluster
    out_of_fold: OutOfFoldPredictions | None = None  # for selectors that run on the driver
    findings: dict[str, Any] = field(default_factory=dict)  # `Frontier.findings` of an earlier run, for reuse

    @property
    def products(self) -> list[int]:
        """The indices of the paid products that supply any of the columns."""
        return products_of(self.columns)


@dataclass(frozen=True)
class Frontier:
    """A group's candidate plans, each within the per-record limits. If it has none, the pooled group's are used."""

    plans: tuple[Plan, ...]
    unit: str = "bits"  # of the gains
    challengers: tuple[Plan, ...] | None = None  # runners-up to compare out of fold; None: no comparison
    findings: dict[str, Any] = field(default_factory=dict)  # JSON for reports; independent of prices
    is_baseline: bool = False  # the plans are a benchmark, and are kept even if they cost more than they save
    notes: tuple[str, ...] = ()  # sentences for the model's card

    @property
    def best(self) -> Plan:
        """The plan with the most gain, and the cheapest of any that tie."""
        return max(self.plans, key=lambda plan: (plan.gain, -plan.spend))


def is_routed(plan: Plan) -> bool:
    """Returns whether the plan branches or has several steps, rather than buying one basket for all of its records."""
    return len(plan.nodes) > 1 or len(plan.nodes[0].branches) > 1


def allocate(frontiers: Sequence[Frontier], sizes: Sequence[float], budget: Budget, unit: str) -> Policy:
    """Returns the policy (one plan per group) that gains most within the average budget. `sizes` weight the groups."""
    shares = tuple(size / sum(sizes) for size in sizes)
    if budget.average is None:
        plans = tuple(frontier.best for frontier in frontiers)
    else:
        least = np.dot(shares, [min(plan.spend for plan in frontier.plans) for frontier in frontiers])
        if least > budget.average:
            raise BudgetError(
                f"budget.average is {format_money(budget.average)}, but the products that have required_for cost "
                f"{format_money(least)} a record by themselves. Raise the budget."
            )
        plans = _knapsack([frontier.plans for frontier in frontiers], shares, budget.average)
    return Policy(plans, shares, unit)


def _knapsack(options: Sequence[Sequence[Plan]], shares: Sequence[float], average: int) -> tuple[Plan, ...]:
    """Returns one plan for each group, by solving a multiple-choice knapsack that merges the groups one at a time.

    It finds what a single Lagrange multiplier on spend would find, and also uses the budget that method leaves unspent.
    """
    spends, gains, chosen = np.zeros(1), np.zeros(1), np.zeros((1, 0), np.intp)
    options = list(map(_undominated, options))
    for plans, share in zip(options, shares, strict=True):
        spends = np.add.outer(spends, [share * plan.spend for plan in plans]).ravel()
        gains = np.add.outer(gains, [share * plan.gain for plan in plans]).ravel()
        steps = np.ceil((spends / max(average, 1)).round(12) * _SPEND_STEPS)
        order = np.lexsort((spends, -gains, steps))
        order = order[steps[order] <= (_SPEND_STEPS if average else 0)]
        best_before = np.maximum.accumulate(np.append(-np.inf, gains[order]))[:-1]
        kept = order[gains[order] > best_before]
        spends, gains = spends[kept], gains[kept]
        chosen = np.column_stack([chosen[kept // len(plans)], kept % len(plans)])
    return tuple(plans[index] for plans, index in zip(options, chosen[-1], strict=True))


def _undominated(plans: Sequence[Plan]) -> list[Plan]:
    """Returns, from the cheapest up, each plan that gains more than every plan before it."""
    kept: list[Plan] = []
    for plan in sorted(plans, key=lambda plan: (plan.spend, -plan.gain)):
        if not kept or plan.gain > kept[-1].gain:
            kept.append(plan)
    return kept
