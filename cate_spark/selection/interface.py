"""What goes into a selector, and what comes out."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any

from cate_spark.features.column import Column, products_of
from cate_spark.features.counts import Counts
from cate_spark.features.sample import Sample
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy import Plan
from cate_spark.spec import Spec


@dataclass(frozen=True, eq=False)
class SelectorInput:
    """What is known of one group of records: a cluster, or all of them pooled."""

    spec: Spec
    columns: tuple[Column, ...]
    counts: Counts  # of every row of the group
    sample: Sample  # the group's sampled records, up to the selector's SAMPLE_ROWS
    pooled: bool
    out_of_fold: OutOfFoldPredictions | None = None  # for selectors that run on the driver
    findings: dict[str, Any] = field(default_factory=dict)  # from an earlier run on this same input

    @property
    def products(self) -> list[int]:
        return products_of(self.columns)


@dataclass(frozen=True)
class Frontier:
    """A group's plans, all within the per-record limits. With none, the group takes the pooled plans."""

    plans: tuple[Plan, ...]
    unit: str = "bits"  # of the gains
    challengers: tuple[Plan, ...] | None = None  # more baskets for `review` to try; None asks for no review
    findings: dict[str, Any] = field(default_factory=dict)  # JSON; true at any price, and shown in reports
    is_baseline: bool = False  # its plans are there to be compared with, and stand even if they do not pay

    @property
    def best(self) -> Plan:
        return max(self.plans, key=lambda plan: (plan.gain, -plan.spend))


def is_routed(plan: Plan) -> bool:
    """Returns whether the plan does more than buy one basket for all of its records."""
    return len(plan.nodes) > 1 or bool(plan.nodes[0].edges)
