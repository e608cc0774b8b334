"""The fair-lending audit: spend, decision rates and adverse-impact ratios for each group of an `audit_only` column.

Such a column (sex, say) is reported on, and is never an input. A group's adverse-impact ratio is its approval rate
divided by that of the benchmark group. The benchmark is the group that is approved most often when all data is bought,
leaving out small groups and catch-alls such as "other" or "unknown". Two ways of buying data are compared: the model's
policy, which chooses what to buy for each record, and buying everything.
"""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pyarrow as pa

from cate_spark.arrays import Flags, Floats, Ints, effective_size
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Cells
from cate_spark.data.groups import Grouping
from cate_spark.data.label import UNLABELLED
from cate_spark.model.card import Audit, AuditGroup, Estimate, Treatment

_Z = 1.959964  # for 95%
_BENCHMARK_RECORDS, _BENCHMARK_SHARE = 30, 0.05  # a smaller group could lead by chance


@dataclass(frozen=True, eq=False)
class TreatedRecords:
    """The spend and decisions that result from one way of buying data. Every array has one entry for each record."""

    bill: Floats  # the spend on data, in currency units such as dollars
    buys: Floats  # 1 if anything is bought
    decision: Ints  # the index of a class or of a score range; below zero if there is no decision
    weights: Floats  # the record's weight in approval rates and other decision rates


@dataclass(frozen=True, eq=False)
class AuditedRecords:
    """Records that were decided both by the policy and with everything bought."""

    spec: Spec
    classes: int
    labels: Ints
    ids: Ints  # the rows of one id count as one independent observation
    weights: Floats
    policy: TreatedRecords
    everything: TreatedRecords

    def audits(self, cells: Cells) -> tuple[Audit, ...]:
        """Returns one Audit, with the figures of every group, for each column of `cells`, if there are decisions."""
        if not self.spec.has_decisions:
            return ()
        return tuple(self._audit_of_column(name, column) for name, column in cells.items())

    def approval_rate(self, way: TreatedRecords) -> float | None:
        """Returns the weighted share of the records that are approved, or None where nothing counts as approval."""
        if self.classes != 2 or not self.spec.has_decisions:
            return None
        return self._approvals(way, np.ones(len(self.ids), bool)).value

    def bad_rate(self, way: TreatedRecords) -> float | None:
        """Returns the bad rate of approved, labelled records, or None if there are none or the label is not binary."""
        weights = way.weights * np.isin(way.decision, self.spec.approvals) * (self.labels != UNLABELLED)
        if self.classes != 2 or not weights.any():
            return None
        return float(np.average(self.labels == self.spec.bad_class, weights=weights))

    def _audit_of_column(self, column: str, cells: pa.Array) -> Audit:
        grouping = Grouping.fit(self.spec, column, cells, self.ids)
        groups = dict(grouping.members(cells, self.ids))
        least = max(_BENCHMARK_RECORDS, _BENCHMARK_SHARE * self._count_unique_ids(np.ones(len(cells), bool)))
        rates = {
            name: self._approvals(self.everything, own).value
            for name, own in groups.items()
            if grouping.is_identifiable(name) and self._count_unique_ids(own) >= least
        }
        benchmark = max(rates, key=rates.__getitem__) if rates and self.classes == 2 else None
        is_shown = np.any([np.zeros(len(cells), bool), *groups.values()], axis=0)
        shown = tuple(
            self._group(name, own, None if benchmark is None or benchmark == name else groups[benchmark])
            for name, own in groups.items()
        )
        return Audit(column, shown, benchmark, withheld=self._count_unique_ids(~is_shown))

    def _count_unique_ids(self, members: Flags) -> int:
        return len(np.unique(self.ids[members]))

    def _group(self, name: str, members: Flags, benchmark: Flags | None) -> AuditGroup:
        """Returns a group's figures. `members` flags its records, and `benchmark` the benchmark group's records."""
        weights, spec = self.weights * members, self.spec
        ways, ratios = [], []
        for way in (self.policy, self.everything):
            own = self._approvals(way, members)
            ratios.append(None if benchmark is None else _Ratio.of(own, self._approvals(way, benchmark)))
            decisions = range(len(spec.bands.labels) if spec.bands else self.classes)
            ways.append(
                Treatment(
                    spend=float(np.average(way.bill, weights=weights)),
                    decision_rates=tuple(float((way.decision == each) @ own.shares) for each in decisions),
                    approval_rate=own.value if self.classes == 2 else None,
                    ratio=ratios[-1].estimate if ratios[-1] else None,
                )
            )
        known = self.labels != UNLABELLED
        outcomes = np.bincount(self.labels[known], weights[known], self.classes)
        return AuditGroup(
            name=name,
            records=self._count_unique_ids(members),
            share=float(weights.sum() / self.weights.sum()),
            buying_rate=float(np.average(self.policy.buys, weights=weights)),
            actual_rates=tuple((outcomes / outcomes.sum()).tolist()) if outcomes.any() else (),
            policy=ways[0],
            everything=ways[1],
            ratio_change=ratios[0].minus(ratios[1]) if ratios[0] and ratios[1] else None,
        )

    def _approvals(self, way: TreatedRecords, members: Flags) -> _Rate:
        weights = (way.weights if way.weights[members].any() else self.weights) * members
        shares, approved = weights / weights.sum(), np.isin(way.decision, self.spec.approvals)
        value = min(float(approved @ shares), 1.0)
        size = effective_size(self._sum_by_id(shares))
        return _Rate(value, size, shares, influence=self._sum_by_id(shares * (approved - value)))

    def _sum_by_id(self, values: Floats) -> Floats:
        """Returns one total of the records' values for each distinct id, in the order of the ids."""
        return np.bincount(self._id_index_of_each_record, values).astype(float)

    @cached_property
    def _id_index_of_each_record(self) -> Ints:
        return np.unique(self.ids, return_inverse=True)[1]


@dataclass(frozen=True, eq=False)
class _Rate:
    """A group's approval rate, with what its sampling error depends on."""

    value: float
    size: float  # the effective sample size
    shares: Floats  # each record's weight in the rate; they add up to one
    influence: Floats  # each id's part in the rate's sampling error

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval, which holds for small groups and for rates of 0 and 1."""
        shrinkage = _Z**2 / self.size
        middle = self.value + shrinkage / 2
        half_width = np.sqrt(shrinkage * self.value * (1 - self.value) + shrinkage**2 / 4)
        return max(0.0, (middle - half_width) / (1 + shrinkage)), (middle + half_width) / (1 + shrinkage)


@dataclass(frozen=True, eq=False)
class _Ratio:
    """An adverse-impact ratio, with each id's part in its sampling error."""

    estimate: Estimate
    influence: Floats

    @classmethod
    def of(cls, own: _Rate, other: _Rate) -> _Ratio | None:
        """Returns `own` over `other` with its interval (MOVER-R, Donner and Zou 2012), or None if `other` is near 0."""
        if 2 * other.value <= other.interval[1]:  # too few approvals to divide by
            return None

        def end(top: float, bottom: float, sign: int) -> float:
            both, divisor = own.value * other.value, bottom * (2 * other.value - bottom)
            root = np.sqrt(max(both**2 - top * (2 * own.value - top) * divisor, 0))
            return float((both + sign * root) / divisor)

        (low, high), (other_low, other_high), value = own.interval, other.interval, own.value / other.value
        influence = (own.influence - value * other.influence) / other.value
        return cls(Estimate(value, end(low, other_high, -1), end(high, other_low, 1)), influence)

    def minus(self, other: _Ratio) -> Estimate:
        """Returns this ratio less `other`, by the paired delta method: records decided alike add almost no error."""
        change = self.estimate.value - other.estimate.value
        half_width = _Z * float(np.linalg.norm(self.influence - other.influence))
        return Estimate(change, change - half_width, change + half_width)
