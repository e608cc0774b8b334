"""The evaluation of a model that keeps a rating plan: its bill, and the premium that it mis-rates, on test records.

Leakage is the mis-rated share of the premium with every report. Each split trains a policy and certifies that its
leakage is under the ceiling. A method is a named way of ordering reports, and the sweep tests it at several ceilings.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import astuple, dataclass, replace
from typing import Any

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.errors import BudgetError, ConfigError, listing
from cate_spark.evaluation.evaluator import Evaluator, PolicyTest, PooledTests
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import baseline
from cate_spark.evaluation.results import Sweep
from cate_spark.evaluation.splits import Split
from cate_spark.model.card import Estimate, ModelCard
from cate_spark.model.leakage import Leakage
from cate_spark.targets.rating_plan.records import PremiumComparison, RatedRecords, leakage_of
from cate_spark.targets.rating_plan.training import RatingPlanState, RatingPlanTrainer

_METHODS = ("waterfall", "waterfall_1", "waterfall_2", "waterfall_3", "everything")
_SWEEP: Sweep = "max_leakage"
_SWEPT_CEILINGS = (0.0025, 0.005, 0.01, 0.02, 0.05)
_Z = 1.959964  # for 95%


@dataclass(frozen=True)
class LeakageResult:
    """One row of results.csv: a method's means over one split's test records. Money is in currency units."""

    method: str
    split: int
    sweep: Sweep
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
    net_saving: Estimate
    options: tuple[LeakageResult, ...]  # the means over the splits, for each method and ceiling


@dataclass(frozen=True, eq=False)
class RatedSplit:
    """One split: its training state, and its test records with their full premiums."""

    state: RatingPlanState
    test: RatedRecords


class RatingPlanEvaluator(Evaluator[RatedSplit, PremiumComparison, RatingPlanFindings]):
    """The evaluator that compares our premiums with the fully informed ones, and shows what each ceiling costs."""

    default_sweeps = (_SWEEP,)

    @staticmethod
    def default_methods(spec: Spec) -> tuple[str, ...]:
        """Returns the methods to compare by default: ordering by segments ("waterfall"), and ordering everything."""
        return "waterfall", "everything"

    @staticmethod
    def check_experiment(experiment: Experiment) -> None:
        """Raises a ConfigError for a method or a sweep that cannot be used with a rating plan."""
        if others := [method for method in experiment.methods if method not in _METHODS]:
            raise ConfigError(
                f"--methods: {listing(others)} cannot keep a rating plan. Choose from {listing(_METHODS)}."
            )
        if others := [sweep for sweep in experiment.sweeps if sweep != _SWEEP]:
            raise ConfigError(f"--sweep: with a rating plan, sweep the ceiling {_SWEEP}, not {others[0]}.")

    def fit_split(self, split: Split) -> tuple[RatingPlanState, RatedSplit]:
        """Returns the state of the split's training records, and a `RatedSplit` of it and the test records."""
        trainer, training = RatingPlanTrainer(), self.history.where(split.trains)
        state = trainer.fit(training, trainer.fit_encoder(training))
        return state, RatedSplit(state, RatedRecords.of(self.history, state.encoder, split.tests))

    def test_policy(self, fitted: RatedSplit, is_shown: bool) -> PolicyTest[PremiumComparison]:
        """Returns the configured model, and a comparison of its premiums with the full ones on the test records."""
        return _certify_and_test(fitted, self.history.spec)

    def test_method(
        self, fitted: RatedSplit, policy: PolicyTest[PremiumComparison], split: int, method: str
    ) -> Iterator[LeakageResult]:
        """Yields a method's results on one split: at the configured ceiling, and at each ceiling of the sweep."""
        spec, play = self.history.spec, policy.play
        if method == "everything":
            yield _row_of(method, split, "none", 0.0, replace(play, charged=play.full, bill=play.full_bill))
            return
        (own,) = baseline(method).specs(spec)
        assert own.incumbent
        ceilings: list[tuple[Sweep, float]] = [("none", own.incumbent.max_leakage)]
        ceilings += [(_SWEEP, ceiling) for ceiling in _SWEPT_CEILINGS if self.experiment.sweeps]
        for sweep, ceiling in ceilings:
            variant = replace(own, incumbent=replace(own.incumbent, max_leakage=ceiling))
            with suppress(BudgetError):  # a ceiling that the budgets rule out is left out
                tested = policy if variant == spec else _certify_and_test(fitted, variant)
                yield _row_of(method, split, sweep, ceiling, tested.play)

    def pool(
        self, plays: Sequence[PremiumComparison], rows: Ints, results: Sequence[Any], card: ModelCard
    ) -> PooledTests[RatingPlanFindings]:
        """Returns the leakage over all splits' test records, and the data for audits of groups."""
        assert card.certificate
        assert card.certificate.leakage
        pooled, ids = (
            PremiumComparison.joined(plays),
            np.unique(self.history.draws[rows], return_inverse=True)[1],
        )
        savings = pooled.full_bill - pooled.bill - pooled.conversion * pooled.errors
        leaked = _ratio(pooled.weights * pooled.errors, pooled.weights * pooled.full, ids)
        findings = RatingPlanFindings(
            leakage=leakage_of(self.history, pooled, (), card.certificate.leakage.stopped_by),
            records=int(ids.max()) + 1,
            leaked=replace(leaked, low=max(leaked.low, 0.0)),
            net_saving=_ratio(pooled.weights * savings, pooled.weights, ids),
            options=tuple(_means_over_splits(results)),
        )
        return PooledTests(findings, pooled.audited(self.history), rivals={}, notes=card.notes)


EVALUATOR = RatingPlanEvaluator


def _certify_and_test(fitted: RatedSplit, spec: Spec) -> PolicyTest[PremiumComparison]:
    planned = RatingPlanTrainer().plan(fitted.state, spec)
    return PolicyTest(planned, fitted.test.rows, PremiumComparison.of(planned.model, fitted.test))


def _row_of(
    method: str, split: int, sweep: Sweep, ceiling: float, compared: PremiumComparison
) -> LeakageResult:
    spend, missed = compared.mean(compared.bill), compared.missed
    saving, incomplete = (
        compared.mean(compared.full_bill) - spend - missed,
        compared.mean(np.isnan(compared.charged)),
    )
    return LeakageResult(method, split, sweep, ceiling, spend, compared.leakage, missed, saving, incomplete)


def _ratio(above: Floats, below: Floats, ids: Ints) -> Estimate:
    """Returns the ratio of two sums, with its 95% interval by the delta method. An id's rows are one draw."""
    ratio = float(above.sum() / below.sum())
    margin = _Z * float(np.linalg.norm(np.bincount(ids, above - ratio * below)) / below.sum())
    return Estimate(ratio, ratio - margin, ratio + margin)


def _means_over_splits(rows: Sequence[LeakageResult]) -> Iterator[LeakageResult]:
    found: dict[tuple[str, float], dict[int, LeakageResult]] = defaultdict(dict)
    for row in rows:
        found[row.method, row.max_leakage][row.split] = row
    for (method, ceiling), by_split in sorted(found.items()):
        means = np.mean([astuple(row)[4:] for row in by_split.values()], axis=0).tolist()
        yield LeakageResult(method, 0, _SWEEP, ceiling, *means)
