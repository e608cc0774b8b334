"""How a policy treats the groups of an `audit_only` column, beside buying everything. Money is in whole units."""

from __future__ import annotations

from dataclasses import dataclass

from cate_spark.spec import Spec


def bad_class(spec: Spec) -> int:
    """Returns the class that a bad rate counts: the positive one, unless our own probability of it is good news."""
    return int(spec.higher_is_worse or bool(spec.incumbent))


@dataclass(frozen=True)
class Estimate:
    """With its 95% interval."""

    value: float
    low: float
    high: float


@dataclass(frozen=True)
class Treatment:
    """Of one group, by one way of buying."""

    spend: float
    decision_rates: tuple[float, ...]  # [band or, without `bands`, class]
    approval_rate: float | None  # None with several classes
    ratio: Estimate | None  # adverse impact: that rate over the benchmark group's


@dataclass(frozen=True)
class AuditGroup:
    name: str
    records: int
    share: float
    buying_rate: float  # the share for which the policy buys anything
    actual_rates: tuple[float, ...]  # [class]; empty where no record has an outcome
    policy: Treatment
    everything: Treatment
    ratio_change: Estimate | None  # the policy's ratio less that of buying everything, on the same records


@dataclass(frozen=True)
class Audit:
    column: str
    groups: tuple[AuditGroup, ...]
    benchmark: str | None  # the sizeable, identifiable group most often approved with everything bought
    withheld: int = 0  # records in no group, as even pooled they are too few to show
