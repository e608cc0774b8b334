"""The search for the policy with the least bill plus missed premium whose leakage is certified to be under the ceiling.

A plan is a tree that says which basket (set of reports) to order next. Leakage is the mis-rated share of the full
premium, which is the premium with every report. The missed premium is the mis-rated premium times `conversion`. The
ladder of training/certifying.py runs from ordering everything down to the plan that makes most money, and no further.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Iterator, MutableMapping
from dataclasses import dataclass, field, replace
from itertools import islice

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.sample import FULL_COVERAGE, Sample
from cate_spark.errors import BudgetError
from cate_spark.model.leakage import Limit
from cate_spark.model.model import Model
from cate_spark.policy.policy import Basket, Plan, Policy
from cate_spark.report.formats import percent, stated_percent
from cate_spark.selection.candidates import candidate_baskets
from cate_spark.selection.losses import BasketLosses, estimate_plan
from cate_spark.selection.waterfall.planner import WaterfallOptions, WaterfallPlanner, configured_segments
from cate_spark.selection.waterfall.segmenting import Segmenter
from cate_spark.targets.rating_plan.records import PremiumComparison, RatedRecords
from cate_spark.targets.rating_plan.scoring import RatingPlanTarget, ceiling_of, rater_of
from cate_spark.training.certifying import Walk, ladder, walk
from cate_spark.training.trainer import PlannedModel

_SEGMENTS = 32
_PRUNING = 0.3  # errors in premiums are measured and not predicted, so smaller gains can be trusted
_PRICE_STEP = 1.04  # from one shadow price of the ladder to the next
_FIRST_LEAKAGE = 0.2  # the first plan leaks at most this share of the ceiling
_FORCED_PRICES = np.geomspace(1, 1e4, 150)  # multiples of the break-even price, for a tight average budget
_SCORING_ROWS = 10_000  # the most records on which baskets are compared to choose the candidates

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class CertifiedModel(PlannedModel):
    """A model with its certified policy, and what kept that policy from ordering less."""

    stopped_by: Limit = "money"


def certify(
    blank: Model, fitting: RatedRecords, testing: RatedRecords, tables: MutableMapping[str, np.ndarray]
) -> CertifiedModel:
    """Returns the model `blank` with the best certified policy. Raises BudgetError if the budgets allow none.

    `tables` holds the trees of segments that have been grown on the `fitting` records, and gains any new ones.
    """
    assert blank.spec.incumbent
    plans, ceiling, confidence = (
        _CandidatePolicies(blank, fitting),
        ceiling_of(blank),
        blank.spec.incumbent.confidence,
    )
    # The test and the training weights are each relative to their own mean, so they can be compared.
    weights = testing.sample.weights / max(testing.sample.weights.max(), fitting.sample.weights.max())

    def model_for(plan: Plan) -> Model:
        return replace(blank, policy=Policy((plan,), (1.0,), "money"))

    def test(plan: Plan) -> PremiumComparison:
        return PremiumComparison.of(model_for(plan), testing)

    def holds(errors: Floats) -> bool:
        return ceiling.holds(errors, testing.premiums, weights, confidence)

    exact, walked, notes = plans.exact(), Walk[PremiumComparison]([], None), []
    stopped_by: Limit = "ceiling"
    if ceiling.limit and not holds(np.zeros(len(weights))):
        stopped_by, fewest = "records", ceiling.fewest_records(testing.premiums, weights, confidence)
        times = math.ceil(10 * fewest / len(weights)) / 10
        notes.append(
            f"{len(weights):,} records were set aside to certify a leakage of {stated_percent(ceiling.limit)}, and "
            f"the test needs {fewest:,} or more, which takes a history {times:g} times as long. "
            "Give more history, or raise incumbent.max_leakage, though each new try weakens the certificate a little."
        )
    elif ceiling.limit:
        log.info("Certifying on %s records that were set aside", f"{len(weights):,}")
        walked = walk(plans.dearest_first(tables), test, lambda found: holds(found.errors))

    # Every plan that passed is certified, so the same records may choose among them.
    certified = [*([(exact, test(exact))] if exact else []), *walked.passed]
    if not certified:
        raise BudgetError(" ".join([_budget_refusal(ceiling.limit, walked.failure), *notes]))
    best, _ = min(certified, key=lambda each: _total(each[1]))
    if plans.is_forced:
        stopped_by = "budget"
    elif ceiling.limit and not notes and not _would_pay(walked.failure, certified):
        stopped_by = "money"
    return CertifiedModel(
        model_for(best), is_exact=best is exact, warnings=tuple(notes), stopped_by=stopped_by
    )


def _total(compared: PremiumComparison) -> float:
    return compared.mean(compared.bill) + compared.missed


def _would_pay(failure: PremiumComparison | None, certified: list[tuple[Plan, PremiumComparison]]) -> bool:
    """Returns whether the plan that failed the test would have cost less in all than any that passed."""
    return failure is not None and all(_total(failure) < _total(each) for _, each in certified)


def _budget_refusal(limit: float, failure: PremiumComparison | None) -> str:
    found = (
        f" The best policy within them leaks {percent(failure.leakage)}, and a ceiling must be clear of that."
        if failure
        else ""
    )
    return (
        f"The budgets rule out a certified leakage of at most {stated_percent(limit)}.{found} Raise the budgets, or "
        "incumbent.max_leakage."
    )


@dataclass(frozen=True, eq=False)
class _BasketPremiums:
    """The records' premiums with each basket of reports, in the form of the predictions that a planner takes."""

    model: Model
    records: RatedRecords
    credibility: float = 1.0  # nothing is fitted, so every gain is real
    _known: dict[frozenset[int], Floats] = field(default_factory=dict)

    @property
    def sample(self) -> Sample:
        return self.records.sample

    def planning_outcomes(self) -> Floats:
        return self.records.premiums

    def predict(self, basket: Basket) -> Floats:
        if (key := frozenset(basket)) not in self._known:
            self._known[key] = self._rated(basket)
        return self._known[key]

    predict_live = predict

    def information(self, basket: Basket) -> float:
        """Returns minus the mean mis-rated premium with this basket."""
        return -float(np.abs(self._rated(basket)[:, 0] - self.records.premiums) @ self.sample.weights)

    def informative(self) -> list[int]:
        """Returns the reports that the plan reads, and any others that could show whom to order those for."""
        eligible = ~self.records.history.ineligible[:, self.records.rows]
        is_known = (self.sample.batch.held | ~eligible).mean(axis=1) >= FULL_COVERAGE
        return np.flatnonzero(self.model.encoder.needed | (is_known & (self.model.spec.rounds > 1))).tolist()

    def _rated(self, basket: Basket) -> Floats:
        held = np.isin(np.arange(len(self.model.prices)), basket)[:, None]
        return rater_of(self.model).logits(self.sample.batch, held)


class _CandidatePolicies:
    """The plans that the budgets allow, built only from the records that were not set aside."""

    def __init__(self, model: Model, records: RatedRecords) -> None:
        self._model, self._records = model, records
        self._losses = losses = BasketLosses(model.spec, _BasketPremiums(model, records))
        self._mean_premium = float(records.premiums @ losses.shares)
        losses.objective = replace(RatingPlanTarget(model.spec).objective, typical_premium=self._mean_premium)
        losses.rarer_cases = len(records.rows)  # no outcome is rare: every record shows its own error
        self._everything = tuple(np.flatnonzero(model.encoder.needed).tolist())
        self.is_forced = False  # whether the average budget ruled out every plan that orders all that pays

    def exact(self) -> Plan | None:
        """Returns the plan that orders every report that the rating plan reads, or None if it is over budget."""
        prices = self._losses.prices
        estimate = estimate_plan(self._orders_everything().nodes, self._losses)
        return (
            estimate.plan
            if prices.allows(self._everything) and estimate.fits(prices.budget.average)
            else None
        )

    def dearest_first(self, tables: MutableMapping[str, np.ndarray]) -> Iterator[Plan]:
        """Yields affordable plans, each clearly cheaper than the one before, down to the one that makes most money."""
        losses, spec = self._losses, self._model.spec
        planner, average = self._planner(spec, tables), spec.budget.average
        full_bill = max(losses.prices.cost(self._everything), 1)
        # Prices are multiples of the break-even one, at which a report must find as much as it costs.
        allowed = losses.objective.scale * float(losses.exposure @ losses.shares) * (spec.leakage_bound or 0)
        first = np.clip(_FIRST_LEAKAGE * allowed * UNIT / full_bill, 1e-9, 1)
        multiples = np.geomspace(first, 1, 1 + round(-np.log(first) / np.log(_PRICE_STEP)))
        has_any = False
        for plan in ladder(planner, multiples / UNIT, full_bill, average, _PRUNING):
            has_any = True
            yield plan
        if not has_any:
            self.is_forced = True
            yield from islice(ladder(planner, _FORCED_PRICES / UNIT, full_bill, average, _PRUNING), 1)

    def _orders_everything(self) -> Plan:
        saved = self._losses.saved(self._everything) @ self._losses.shares
        return Plan.fixed(self._everything, 0, float(saved))

    def _planner(self, spec: Spec, tables: MutableMapping[str, np.ndarray]) -> WaterfallPlanner:
        losses, options = self._losses, replace(WaterfallOptions(segments=_SEGMENTS), **spec.selector.options)
        first_rows = self._records.take(np.arange(min(len(self._records.rows), _SCORING_ROWS)))
        cheapest = losses.segments.cheapest(losses.prices)
        candidates = candidate_baskets(_BasketPremiums(self._model, first_rows), cheapest, options.baskets)
        segments = configured_segments(
            Segmenter(losses, candidates, options.segments, tables), spec.rounds, options
        )
        # A fallback purchase, for when a report cannot be ordered, would be a path that was never certified.
        return WaterfallPlanner(losses, candidates, spec.rounds, options, "none", segments=segments)
