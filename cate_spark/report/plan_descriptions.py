"""The part of a model's description that covers its clusters of records, and the plan by which each buys data.

The fields of these classes are keys of `inspect --json`. Money is in currency units, per record.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from cate_spark.config.money import UNIT
from cate_spark.model.card import ModelCard
from cate_spark.model.model import Model
from cate_spark.policy.policy import Plan
from cate_spark.report.steps import Names, Step, steps_of


@dataclass(frozen=True)
class ClusterDescription:
    cluster: int
    share: float
    classes: dict[str, int]
    traits: tuple[TraitDescription, ...]  # the most distinctive first
    frequency: float | None  # of claims, if the label is a count


@dataclass(frozen=True)
class TraitDescription:
    column: str
    typical: str
    overall: str


@dataclass(frozen=True)
class PlanDescription:
    """What one cluster's records buy, as steps. It is `pooled` if it was chosen on all the records."""

    cluster: int | None  # None where one plan serves every record
    pooled: bool
    spend: float
    picks: tuple[PickDescription, ...]
    steps: tuple[Step, ...]
    findings: dict[str, Any]  # the selector's own diagnostics

    @property
    def products(self) -> set[str]:
        """The products that the plan buys when nothing is unavailable."""
        return {name for step in self.steps for rule in step.rules for name in rule.buy}

    @property
    def is_one_basket(self) -> bool:
        return len(self.steps) == 1 and self.steps[0].by is None


@dataclass(frozen=True)
class PickDescription:
    """A product that the selector picked, with the information that it and each of its columns add, in bits."""

    product: str
    gain: float
    columns: dict[str, float]


def describe_clusters(card: ModelCard, classes: Names) -> Iterator[ClusterDescription]:
    for number, profile in enumerate(card.clusters):
        share = sum(profile.by_class) / sum(card.rows.by_class)
        traits = tuple(TraitDescription(each.column, each.typical, each.overall) for each in profile.traits)
        yield ClusterDescription(
            number, share, dict(zip(classes, profile.by_class, strict=True)), traits, profile.frequency
        )


def describe_plans(model: Model, card: ModelCard) -> Iterator[PlanDescription]:
    plans = model.policy.plans
    for number, plan in enumerate(plans):
        is_own = len(plans) > 1 and not plan.pooled
        yield PlanDescription(
            cluster=number if len(plans) > 1 else None,
            pooled=plan.pooled,
            spend=plan.spend / UNIT,
            picks=tuple(_describe_picks(plan, model)),
            steps=steps_of(plan, model),
            findings=card.findings[number if is_own else -1],
        )


def _describe_picks(plan: Plan, model: Model) -> Iterator[PickDescription]:
    for pick in plan.picks:
        columns = {model.encoder.columns[column].name: gain for column, gain in pick.columns}
        yield PickDescription(model.spec.products[pick.product].name, pick.gain, columns)
