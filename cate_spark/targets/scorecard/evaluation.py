"""The evaluation of a model that buys less data, yet aims to decide as the incumbent (the user's own scorecard) does.

Disagreement is the share of records whose decision differs from the incumbent's, and a bound is a limit on it. Each
train/test split trains a model and certifies it, which means testing statistically that it meets the bound. A method is
a named way of buying data, and a sweep tests a method at several bounds.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
from sklearn.linear_model import LogisticRegression

from cate_spark.arrays import Floats, Ints, logit
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History, RowFilter
from cate_spark.data.label import UNLABELLED
from cate_spark.evaluation.evaluator import PooledTests
from cate_spark.evaluation.incumbents import (
    BoundResult,
    IncumbentEvaluator,
    IncumbentPlays,
    means_over_splits,
)
from cate_spark.evaluation.measurer import Measurer, has_exposure
from cate_spark.evaluation.plays import HeldOutRecords, Play
from cate_spark.evaluation.results import Sweep
from cate_spark.evaluation.ways import joined
from cate_spark.model.card import Agreement, ModelCard
from cate_spark.model.decide import simulate
from cate_spark.model.model import Decisions
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.targets.scorecard.certify import upper_bound
from cate_spark.targets.scorecard.estimator import full_scores
from cate_spark.targets.scorecard.records import (
    DecisionComparison,
    ScoredRecords,
    agreement,
    read_outcomes,
)

_SWEEP: Sweep = "max_disagreement"
_SWEPT_BOUNDS = (0.0, 0.0025, 0.005, 0.01, 0.02, 0.05)
_BOUNDS_OF_ONE_DECISION = (0.005, 0.01, 0.02)
_FEW_BANDS = 3  # with more, each decision is tried at one bound only
_FEWEST_OUTCOMES = 10  # of each kind, from which to estimate a bad rate for each score


@dataclass(frozen=True)
class AgreementResult(BoundResult):
    """One row of results.csv: a method's means over one split's test records. Money is in currency units."""

    max_disagreement: float
    spend: float
    products: float
    disagreement: float
    incomplete: float  # the share of the records that got no decision
    cost_of_changes: (
        float | None
    )  # the decision loss, less that of buying everything; None if it has no price
    net_saving: float | None


@dataclass(frozen=True)
class ScorecardFindings:
    """The results that only a scorecard's evaluation has: its agreement, and the spend under each bound."""

    agreement: Agreement  # of the configured policy, over all splits
    records: int  # the distinct ids among the test records
    interval: tuple[float, float]  # the 95% interval of the disagreement
    options: tuple[AgreementResult, ...]  # the means over the splits, for each method and bound


class ScorecardMeasurer(Measurer):
    """The measurer of plays against the incumbent's decisions and, where the history has them, against outcomes."""

    @staticmethod
    def records_of(history: History, encoder: Encoder, part: RowFilter | None = None) -> HeldOutRecords:
        """Returns the records that `part` selects, with the incumbent's bands as their labels."""
        scored = ScoredRecords.of(history, encoder, part)
        return HeldOutRecords(history, scored.sample, scored.rows)

    def losses(self, play: Play, final: Decisions) -> dict[str, Floats]:
        """Returns 1 for each record to which the model gives a final decision other than its own incumbent's."""
        ours, theirs = final.decision, play.records.sample.labels
        is_wrong = final.is_by_model & (ours != theirs) & (ours != NO_DECISION) & (theirs != NO_DECISION)
        return {"disagreement": is_wrong.astype(float)}

    @property
    def labels(self) -> Ints:
        return self._outcomes[self.records.rows]

    @cached_property
    def chances(self) -> Floats | None:
        """Each record's outcome or, where it has none, the bad rate that the history shows at its full score.

        Declined applicants seldom have outcomes, yet they are the ones whom an estimate wrongly approves.
        """
        history, encoder, is_known = (
            self.records.history,
            self.everything.model.encoder,
            self.labels != UNLABELLED,
        )
        if not (self.costs.decision and has_exposure(self.costs, history)):
            return None
        if (self._outcomes != UNLABELLED).all():
            return self.labels.astype(float)
        past = ScoredRecords.of(history, encoder).with_full_score()
        past = past.take(np.flatnonzero(self._outcomes[past.rows] != UNLABELLED))
        if np.bincount(outcomes := self._outcomes[past.rows], minlength=2).min() < _FEWEST_OUTCOMES:
            return None
        past_scores, scores = (full_scores(encoder, each.sample.batch) for each in (past, self.records))
        return np.where(is_known, self.labels, _bad_rates(past_scores, outcomes, past.sample.weights, scores))

    @property
    def notes(self) -> tuple[str, ...]:
        """A sentence on why the changed decisions have no price, or on how unknown outcomes were priced."""
        costs, unknown = self.costs.decision, (self._outcomes == UNLABELLED).mean()
        if self.chances is not None:
            estimated = (
                f"{unknown:.1%} of the records have no outcome. Their decisions are priced at the bad rate that the "
                "others show at the same full score, by a logistic regression."
            )
            return (estimated,) if unknown else ()
        remedy = "Give `decision`, with what a bad approval and a good decline cost."
        if unknown == 1:
            remedy = "Give a `label` of outcomes, and `decision`, with what a bad approval and a good decline cost."
        elif costs and not has_exposure(self.costs, self.records.history):
            remedy = f"Add the exposure {costs.exposure!r} to the history."
        elif costs:
            remedy = f"That takes {_FEWEST_OUTCOMES} good and {_FEWEST_OUTCOMES} bad outcomes or more."
        return (f"The changed decisions are not priced, so the saving counts the data alone. {remedy}",)

    @cached_property
    def _outcomes(self) -> Ints:
        return read_outcomes(self.records.history).labels


class ScorecardEvaluator(IncumbentEvaluator[DecisionComparison, ScorecardFindings]):
    """The evaluator that compares our decisions with the incumbent's, and shows what each bound costs."""

    noun, default_sweeps, measurer = "an incumbent", (_SWEEP,), ScorecardMeasurer

    def swept_specs(self, spec: Spec) -> Iterator[tuple[str, Spec]]:
        """Yields the spec at each bound on all decisions together, and then with a bound for one decision alone."""
        assert spec.incumbent
        assert spec.bands
        for bound in _SWEPT_BOUNDS:
            if bound or spec.scorecard:  # only a points table can promise no disagreement at all
                yield _SWEEP, spec.with_max_disagreement(bound)
        labels = spec.bands.labels
        bounds = _BOUNDS_OF_ONE_DECISION if len(labels) <= _FEW_BANDS else _BOUNDS_OF_ONE_DECISION[1:2]
        for label, bound in product(labels, bounds):
            incumbent = replace(spec.incumbent, max_disagreement={label: bound})
            yield f"{_SWEEP}.{label}", replace(spec, incumbent=incumbent)

    def compare_with_incumbent(self, play: Play) -> DecisionComparison:
        """Returns each record's decision and bill without any overrides, beside the incumbent's."""
        scored = ScoredRecords(play.records.sample, play.records.rows)
        start = replace(play.records.start(play.model.spec), overrides=None)
        final = simulate(play.model, scored.sample.batch, start) if play.final.overrides else play.final
        return DecisionComparison.of(play.model, scored, start, final)

    def result_row(
        self, row: BoundResult, spec: Spec | None, means: dict[str, float], full: dict[str, float]
    ) -> AgreementResult:
        """Returns the row with the bound, the spend, the disagreement and what that costs."""
        cost = means["decision_loss"] - full["decision_loss"] if "decision_loss" in means else None
        return AgreementResult(
            **vars(row),
            max_disagreement=(spec.disagreement_bound if spec else None) or 0.0,
            spend=means["spend"],
            products=means["products"],
            disagreement=means["disagreement"],
            incomplete=means["incomplete"],
            cost_of_changes=cost,
            net_saving=None if cost is None else full["spend"] - means["spend"] - cost,
        )

    def pool(
        self,
        plays: Sequence[IncumbentPlays[DecisionComparison]],
        rows: Ints,
        results: Sequence[Any],
        card: ModelCard,
    ) -> PooledTests[ScorecardFindings]:
        """Returns the agreement with the incumbent over all splits' test records."""
        history, pooled = self.history, joined(plays)
        _, first = np.unique(history.draws[rows], return_index=True)  # an id counts once over all splits
        is_wrong, weights = pooled.compared.is_wrong[first], pooled.compared.weights[first]
        findings = ScorecardFindings(
            agreement=agreement(history, pooled.compared, read_outcomes(history).labels),
            records=len(first),
            interval=(1 - upper_bound(~is_wrong, weights, 0.975), upper_bound(is_wrong, weights, 0.975)),
            options=means_over_splits(results, _SWEEP),
        )
        return PooledTests(findings, pooled.played, (*pooled.notes, *card.notes))


EVALUATOR = ScorecardEvaluator


def _bad_rates(past_scores: Floats, outcomes: Ints, weights: Floats, scores: Floats) -> Floats:
    """Returns the bad rate at each score, by a logistic regression on the past ones. NaN is taken for their mean."""
    if past_scores.min() >= 0 and past_scores.max() <= 1:  # they are probabilities
        past_scores, scores = (logit(each.clip(1e-6, 1 - 1e-6)) for each in (past_scores, scores))
    mean, spread = past_scores.mean(), past_scores.std() or 1.0
    curve = LogisticRegression().fit((past_scores[:, None] - mean) / spread, outcomes, weights)
    return curve.predict_proba(np.nan_to_num((scores[:, None] - mean) / spread))[:, 1]
