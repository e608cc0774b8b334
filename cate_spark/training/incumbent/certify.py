"""Finds the cheapest policy whose disagreement passes a test on records that were kept out of the fitting.

This is fixed-sequence testing (Learn then Test, Angelopoulos et al. 2021). The policies, dearest first, are chosen
without those records, and the walk stops at the first that fails. So all the tests together err no more than one.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain

import numpy as np
from scipy.stats import beta

from cate_spark.classifiers.score_regression import ScoreRegressions
from cate_spark.errors import BudgetError
from cate_spark.features.charges import prices_for
from cate_spark.features.sample import Sample
from cate_spark.model import Model
from cate_spark.model.decide import FINAL, simulate
from cate_spark.policy import Basket, Plan
from cate_spark.selection.candidates import candidate_baskets
from cate_spark.selection.estimate import PlanEstimate, estimate_plan
from cate_spark.selection.losses import BasketLosses
from cate_spark.selection.score_information import ScoreInformation
from cate_spark.selection.waterfall.planner import Options, Planner
from cate_spark.spec import Incumbent, Spec
from cate_spark.spec.prices import Prices

# Shadow prices, in disagreement for the full bill.
_LADDER = np.geomspace(1e-5, 10, 150)
_FIRST_PRICE = 0.2  # of max_disagreement; a lower price buys nearly everything
_LEAST_SAVING = 0.002  # of the full bill, from one policy to the next
_AMPLE_DISAGREEMENTS = (
    10  # where the bound allows fewer on the certificate's records, more records would save much
)

log = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class Certified:
    model: Model
    is_exact: bool
    notes: tuple[str, ...]


def certify(
    spec: Spec, regressions: ScoreRegressions, model_for: Callable[[Plan], Model], test: Sample
) -> Certified:
    assert spec.incumbent
    limit, confidence = spec.incumbent.max_disagreement, spec.incumbent.confidence
    plans = _Plans(spec, regressions)
    exact = plans.exact()
    best, bound = exact, 1.0
    if not exact or len(test) >= fewest_records(limit, confidence):
        log.info("Certifying on %s records that were set aside", f"{len(test):,}")
        for plan in plans.dearest_first():
            final = simulate(model_for(plan), test.batch)
            differs = (final.decision != test.labels)[final.status == FINAL]
            if (bound := upper_bound(int(differs.sum()), len(differs), confidence)) > limit:
                break
            if not best or plan.spend < best.spend:
                best = plan
    if not best:
        raise BudgetError(_ruled_out(spec.incumbent, bound, len(test)))
    return Certified(model_for(best), best is exact, tuple(_notes(spec.incumbent, best is exact, len(test))))


def upper_bound(disagreements: int, records: int, confidence: float) -> float:
    """Clopper and Pearson's. It is within a limit just when the exact binomial test rejects that limit."""
    return (
        1.0
        if disagreements == records
        else float(beta.ppf(confidence, disagreements + 1, records - disagreements))
    )


def fewest_records(limit: float, confidence: float) -> float:
    """On fewer, even a policy that never disagrees fails the test."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-limit)) if limit else math.inf


def reachable_baskets(plan: Plan, prices: Prices) -> set[Basket]:
    """Every basket on a path of the plan, and all that `required_for` can make of one."""
    arrivals: dict[int, frozenset[int]] = {0: frozenset()}
    baskets = {arrivals[0]}
    for index, node in enumerate(plan.nodes):  # parents come before their children
        for choice in chain(*(branch.choices for branch in node.branches)):
            baskets.add(held := arrivals[index].union(choice.basket))
            if choice.then is not None:
                arrivals[choice.then] = held
    for required in prices.required_for.T:
        baskets |= {basket.union(np.flatnonzero(required).tolist()) for basket in baskets}
    return {tuple(sorted(basket)) for basket in baskets}


class _Plans:
    """The plans that the budgets allow. They know only the records that the regressions were fitted on."""

    def __init__(self, spec: Spec, regressions: ScoreRegressions) -> None:
        self._spec, self._regressions, self._prices = spec, regressions, prices_for(spec, regressions.sample)
        self._options = Options(**spec.selector.options)
        information = ScoreInformation(
            regressions.sample.batch, regressions.scores, regressions.bounds.needed
        )
        self._candidates = candidate_baskets(information, self._prices, self._options.baskets)
        self._everything = tuple(information.informative())
        self._full_bill = max(self._prices.cost(self._everything), 1)

    def exact(self) -> Plan | None:
        """The cheapest that never disagrees. With no points table, that is to buy everything."""
        if not self._prices.allows(self._everything):
            return None
        if self._spec.scorecard:
            estimate = self._planner(0.0).plan_at(1 / self._full_bill)
        else:
            estimate = estimate_plan(Plan.fixed(self._everything, 0, 1).nodes, self._losses(0.0))
        return estimate.plan if self._fits(estimate) else None

    def dearest_first(self) -> Iterator[Plan]:
        assert self._spec.incumbent
        limit = self._spec.incumbent.max_disagreement
        planner, spend = self._planner(limit or Incumbent.max_disagreement), math.inf
        for price in _LADDER[np.searchsorted(_LADDER, _FIRST_PRICE * limit) :]:
            estimate = planner.plan_at(price / self._full_bill)
            if self._fits(estimate) and estimate.plan.spend < spend - _LEAST_SAVING * self._full_bill:
                spend = estimate.plan.spend
                yield estimate.plan

    def _fits(self, estimate: PlanEstimate) -> bool:
        return estimate.fits(self._prices.budget.average)

    def _losses(self, limit: float) -> BasketLosses:
        return BasketLosses(self._spec.with_max_disagreement(limit), self._regressions)

    def _planner(self, limit: float) -> Planner:
        # A fallback would be a path that was never certified.
        return Planner(
            self._losses(limit), self._candidates, self._spec.rounds, self._options, "none", not limit
        )


def _notes(incumbent: Incumbent, is_exact: bool, records: int) -> Iterator[str]:
    limit = incumbent.max_disagreement
    if not limit or (not is_exact and records * limit >= _AMPLE_DISAGREEMENTS):
        return
    fewest = fewest_records(limit, incumbent.confidence)
    if is_exact:
        buys = (
            "stops only where no purchase could change the decision"
            if incumbent.scorecard
            else "buys everything"
        )
        why = (
            f"the test needs {fewest:,} or more" if records < fewest else "no cheaper policy passed the test"
        )
        yield f"This policy {buys}: {records:,} records were set aside to certify {_percent(limit)}, and {why}."
    if records * limit < _AMPLE_DISAGREEMENTS:
        yield (
            f"With {records:,} records to certify on, the policy has to be cautious. More history, or a higher "
            "incumbent.max_disagreement, would lower the bill."
        )


def _ruled_out(incumbent: Incumbent, least: float, records: int) -> str:
    refusal = f"The budgets rule out a disagreement of at most {_percent(incumbent.max_disagreement)}."
    if least == 1:
        return f"{refusal} They leave no policy at all, as required_for costs more. Raise them."
    digits = 1 - math.floor(math.log10(least))
    return (
        f"{refusal} The least that can be certified within them, on {records:,} records, is "
        f"{_percent(rounded := math.ceil(least * 10**digits) / 10**digits)}. Raise the budgets, or set "
        f"incumbent.max_disagreement to {rounded:g}."
    )


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
