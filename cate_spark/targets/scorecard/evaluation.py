"""The evaluation of a model that buys less data, yet aims to decide as the incumbent (the user's own scorecard) does.

Disagreement is the share of records whose decision differs from the incumbent's, and a bound is a limit on it. Each
train/test split trains a model and certifies it, which means testing statistically that it meets the bound. A method is
a named way of buying data, and a sweep tests a method at several bounds.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.errors import BudgetError, ConfigError, listing
from cate_spark.evaluation.evaluator import Evaluator, PolicyTest, PooledTests
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import baseline
from cate_spark.evaluation.results import Sweep
from cate_spark.evaluation.splits import Split
from cate_spark.model.card import Agreement, ModelCard
from cate_spark.model.decide import simulate
from cate_spark.model.model import UNDECIDED
from cate_spark.targets.scorecard.certify import upper_bound
from cate_spark.targets.scorecard.records import (
    DecisionComparison,
    ScoredRecords,
    agreement,
    audited,
    read_outcomes,
)
from cate_spark.targets.scorecard.training import ScorecardState, ScorecardTrainer
from cate_spark.training.certifying import start_under_rules

_METHODS = ("waterfall", "waterfall_1", "waterfall_2", "waterfall_3", "everything")
_SWEEP: Sweep = "max_disagreement"
_SWEPT_BOUNDS = (0.0, 0.0025, 0.005, 0.01, 0.02, 0.05)


@dataclass(frozen=True)
class AgreementResult:
    """One row of results.csv: a method's means over one split's test records. Money is in currency units."""

    method: str
    split: int
    sweep: Sweep
    max_disagreement: float
    spend: float
    products: float
    disagreement: float
    incomplete: float  # the share of the records that got no decision


@dataclass(frozen=True)
class BoundSummary:
    """A method's spend per record (in currency units) and disagreement under one bound, averaged over the splits."""

    method: str
    max_disagreement: float
    spend: float
    disagreement: float


@dataclass(frozen=True)
class ScorecardFindings:
    """The results that only a scorecard's evaluation has: its agreement, and the spend under each bound."""

    agreement: Agreement  # of the configured policy, over all splits
    records: int  # the distinct ids among the test records
    interval: tuple[float, float]  # the 95% interval of the disagreement
    options: tuple[BoundSummary, ...]


@dataclass(frozen=True, eq=False)
class ScoredSplit:
    """One split: what was fitted on its training records, and its test records with the incumbent's decisions."""

    state: ScorecardState
    test: ScoredRecords


class ScorecardEvaluator(Evaluator[ScoredSplit, DecisionComparison, ScorecardFindings]):
    """The evaluator that compares our decisions with the incumbent's, and shows what each bound costs."""

    default_sweeps = (_SWEEP,)

    @staticmethod
    def default_methods(spec: Spec) -> tuple[str, ...]:
        """Returns the methods to compare by default: buying in rounds ("waterfall"), and buying everything."""
        return "waterfall", "everything"

    @staticmethod
    def check_experiment(experiment: Experiment) -> None:
        """Raises a ConfigError for a method or a sweep that cannot be used with an incumbent."""
        if others := [method for method in experiment.methods if method not in _METHODS]:
            raise ConfigError(
                f"--methods: {listing(others)} cannot keep an incumbent. Choose from {listing(_METHODS)}."
            )
        if others := [sweep for sweep in experiment.sweeps if sweep != _SWEEP]:
            raise ConfigError(
                f"--sweep: with an incumbent the bound sets the spend, so sweep {_SWEEP}, not {others[0]}."
            )

    def fit_split(self, split: Split) -> tuple[ScorecardState, ScoredSplit]:
        """Returns the state fitted on the split's training records, and a `ScoredSplit` of it and the test records."""
        trainer, training = ScorecardTrainer(), self.history.where(split.trains)
        state = trainer.fit(training, trainer.fit_encoder(training))
        return state, ScoredSplit(state, ScoredRecords.of(self.history, state.encoder, split.tests))

    def test_policy(self, fitted: ScoredSplit, is_shown: bool) -> PolicyTest[DecisionComparison]:
        """Returns the configured model, and a comparison of its decisions with the incumbent's on the test records."""
        return self._certify_and_test(fitted, self.history.spec)

    def test_method(
        self, fitted: ScoredSplit, policy: PolicyTest[DecisionComparison], split: int, method: str
    ) -> Iterator[AgreementResult]:
        """Yields a method's results on one split: at the configured bound, and at each bound of the sweep."""
        spec = self.history.spec
        if method == "everything":
            everything = policy.play.buying_everything()
            yield _result_row(method, split, "none", spec.with_max_disagreement(0.0), everything)
            return
        (own,) = baseline(method).specs(spec)
        variants: list[tuple[Sweep, Spec]] = [("none", own)]
        if self.experiment.sweeps:  # only a points table can promise no disagreement at all
            variants += [(_SWEEP, own.with_max_disagreement(b)) for b in _SWEPT_BOUNDS if b or spec.scorecard]
        for sweep, variant in variants:
            with suppress(BudgetError):  # a bound that the budgets rule out is left out
                tested = policy if variant == spec else self._certify_and_test(fitted, variant)
                yield _result_row(method, split, sweep, variant, tested.play)

    def pool(
        self, plays: Sequence[DecisionComparison], rows: Ints, results: Sequence[Any], card: ModelCard
    ) -> PooledTests[ScorecardFindings]:
        """Returns the agreement with the incumbent over all splits' test records, and the data for fairness audits."""
        history, pooled = self.history, DecisionComparison.joined(plays)
        outcomes = read_outcomes(history).labels
        _, first = np.unique(history.draws[rows], return_index=True)  # an id counts once over all splits
        is_wrong, weights = pooled.is_wrong[first], pooled.weights[first]
        findings = ScorecardFindings(
            agreement=agreement(history, pooled, outcomes),
            records=len(first),
            interval=(1 - upper_bound(~is_wrong, weights, 0.975), upper_bound(is_wrong, weights, 0.975)),
            options=tuple(_means_over_splits(results)),
        )
        return PooledTests(findings, audited(history, pooled, outcomes), rivals={}, notes=card.notes)

    def _certify_and_test(self, fitted: ScoredSplit, spec: Spec) -> PolicyTest[DecisionComparison]:
        planned, test = ScorecardTrainer().plan(fitted.state, spec), fitted.test
        start = start_under_rules(spec, self.history, test.sample.batch, test.rows)
        final = simulate(planned.model, test.sample.batch, start)
        return PolicyTest(planned, test.rows, DecisionComparison.of(planned.model, test, start, final))


EVALUATOR = ScorecardEvaluator


def _result_row(
    method: str, split: int, sweep: Sweep, spec: Spec, compared: DecisionComparison
) -> AgreementResult:
    assert spec.incumbent
    return AgreementResult(
        method,
        split,
        sweep,
        spec.incumbent.total_bound,
        spend=compared.mean(compared.bill) / UNIT,
        products=compared.mean(compared.products),
        disagreement=compared.mean(compared.is_wrong),
        incomplete=compared.mean(compared.decided_by == UNDECIDED),
    )


def _means_over_splits(rows: Sequence[AgreementResult]) -> Iterator[BoundSummary]:
    found: dict[tuple[str, float], dict[int, AgreementResult]] = defaultdict(dict)
    for row in rows:
        found[row.method, row.max_disagreement][row.split] = row
    for (method, limit), by_split in sorted(found.items()):
        spend, disagreement = np.mean([(row.spend, row.disagreement) for row in by_split.values()], axis=0)
        yield BoundSummary(method, limit, float(spend), float(disagreement))
