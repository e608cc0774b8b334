"""The evaluation of a model that keeps a rating plan: its bill, and the premium that it mis-rates, on test records.

Leakage is the mis-rated share of the premium with every report. Each split trains a policy and certifies that its
leakage is under the ceiling. A method is a named way of ordering reports, and the sweep tests it at several ceilings.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.sections import Pricing
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History, RowFilter
from cate_spark.evaluation.evaluator import PooledTests
from cate_spark.evaluation.incumbents import (
    BoundResult,
    IncumbentEvaluator,
    IncumbentPlays,
    means_over_splits,
)
from cate_spark.evaluation.measurer import Measurer
from cate_spark.evaluation.plays import HeldOutRecords, Play
from cate_spark.evaluation.results import Sweep
from cate_spark.evaluation.ways import joined
from cate_spark.model.card import Estimate, ModelCard
from cate_spark.model.leakage import Leakage
from cate_spark.model.model import Decisions
from cate_spark.targets.rating_plan.records import PremiumComparison, RatedRecords, leakage_of
from cate_spark.targets.rating_plan.scoring import rater_of

_SWEEP: Sweep = "max_leakage"
_SWEPT_CEILINGS = (0.0025, 0.005, 0.01, 0.02, 0.05)
_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class LeakageResult(BoundResult):
    """One row of results.csv: a method's means over one split's test records. Money is in currency units."""

    max_leakage: float
    spend: float
    leakage: float
    missed_premium: float  # the mis-rated premium times `conversion`
    net_saving: float
    incomplete: float  # the share of the records that got no premium


@dataclass(frozen=True)
class RatingPlanFindings:
    """The results that only a rating plan's evaluation has."""

    leakage: Leakage  # of the configured policy, over all splits
    records: int  # the distinct ids among the test records
    leaked: Estimate  # the leakage
    options: tuple[LeakageResult, ...]  # the means over the splits, for each method and ceiling


class RatingPlanMeasurer(Measurer):
    """The measurer of plays against the premiums that every report would give."""

    price_name = "premium"

    @staticmethod
    def records_of(history: History, encoder: Encoder, part: RowFilter | None = None) -> HeldOutRecords:
        """Returns the records that `part` selects, leaving out any whose full premium cannot be worked out."""
        rated = RatedRecords.of(history, encoder, part)
        return HeldOutRecords(history, rated.sample, rated.rows)

    def losses(self, play: Play, final: Decisions) -> dict[str, Floats]:
        """Returns each record's mis-rated premium, after conversion and as a share of the mean full premium."""
        full, sample = _full_premiums(play), self.records.sample
        errors = np.where(final.is_by_model, np.abs(final.outputs[:, 0] - full), 0)
        conversion = (self.costs.pricing or Pricing()).fixed_conversion * sample.batch.exposure
        return {
            "missed_premium": conversion * errors,
            "leakage": errors / np.average(full, weights=sample.weights),
        }


class RatingPlanEvaluator(IncumbentEvaluator[PremiumComparison, RatingPlanFindings]):
    """The evaluator that compares our premiums with the fully informed ones, and shows what each ceiling costs."""

    noun, default_sweeps, measurer = "a rating plan", (_SWEEP,), RatingPlanMeasurer

    def swept_specs(self, spec: Spec) -> Iterator[tuple[str, Spec]]:
        """Yields the spec at each ceiling of the sweep."""
        assert spec.incumbent
        for ceiling in _SWEPT_CEILINGS:
            yield _SWEEP, replace(spec, incumbent=replace(spec.incumbent, max_leakage=ceiling))

    def compare_with_incumbent(self, play: Play) -> PremiumComparison:
        """Returns each record's premium and bill, beside those with every report."""
        rated = RatedRecords(self.history, play.records.sample, play.records.rows, _full_premiums(play))
        return PremiumComparison.of(play.model, rated)

    def result_row(
        self, row: BoundResult, spec: Spec | None, means: dict[str, float], full: dict[str, float]
    ) -> LeakageResult:
        """Returns the row with the ceiling, the spend, the premium missed and the net saving."""
        return LeakageResult(
            **vars(row),
            max_leakage=(spec.leakage_bound if spec else None) or 0.0,
            spend=means["spend"],
            leakage=means["leakage"],
            missed_premium=means["missed_premium"],
            net_saving=full["spend"] - means["spend"] - means["missed_premium"],
            incomplete=means["incomplete"],
        )

    def pool(
        self,
        plays: Sequence[IncumbentPlays[PremiumComparison]],
        rows: Ints,
        results: Sequence[Any],
        card: ModelCard,
    ) -> PooledTests[RatingPlanFindings]:
        """Returns the leakage over all splits' test records."""
        assert card.certificate
        assert card.certificate.leakage
        pooled = PremiumComparison.joined([each.compared for each in plays])
        ids = np.unique(self.history.draws[rows], return_inverse=True)[1]
        leaked = _ratio(pooled.weights * pooled.errors, pooled.weights * pooled.full, ids)
        findings = RatingPlanFindings(
            leakage=leakage_of(self.history, pooled, (), card.certificate.leakage.stopped_by),
            records=int(ids.max()) + 1,
            leaked=replace(leaked, low=max(leaked.low, 0.0)),
            options=means_over_splits(results, _SWEEP),
        )
        return PooledTests(findings, joined([each.played for each in plays]), card.notes)


EVALUATOR = RatingPlanEvaluator


def _full_premiums(play: Play) -> Floats:
    batch = play.records.sample.batch
    return rater_of(play.model).premiums(batch, batch.held)


def _ratio(above: Floats, below: Floats, ids: Ints) -> Estimate:
    """Returns the ratio of two sums, with its 95% interval by the delta method. An id's rows are one draw."""
    ratio = float(above.sum() / below.sum())
    margin = _Z * float(np.linalg.norm(np.bincount(ids, above - ratio * below)) / below.sum())
    return Estimate(ratio, ratio - margin, ratio + margin)
