"""Finds the cheapest policy whose disagreement passes a test on records that were kept out of the fitting.

This is fixed-sequence testing (Learn then Test, Angelopoulos et al. 2021). The policies, dearest first, are chosen
without those records, and the walk stops at the first that fails. So all the tests together err no more than one.
A policy passes only if it passes the test of every bound, so several bounds cost no confidence either.

Upper confidence bounds on the share of records that get a wrong decision.

How much each basket tells of the incumbent's score, by linear regression, which is quick enough to try many.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from itertools import chain

import numpy as np
from scipy.stats import beta

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.charges import prices_for
from cate_spark.data.column import FREE
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import Encoded
from cate_spark.data.prices import Prices
from cate_spark.data.sample import Sample
from cate_spark.errors import BudgetError, listing
from cate_spark.model.decide import simulate
from cate_spark.model.model import FINAL, Model
from cate_spark.policy.policy import Basket, Plan
from cate_spark.selection.candidates import candidate_baskets
from cate_spark.selection.losses import BasketLosses, PlanEstimate, estimate_plan
from cate_spark.selection.waterfall.planner import Planner, WaterfallOptions
from cate_spark.targets.scorecard.regressions import ScoreRegressions
from cate_spark.training.trainer import PlannedModel

_ROWS = 10_000
_RIDGE = 1e-3


class ScoreInformation:
    def __init__(self, batch: Encoded, scores: Floats, needed: Flags) -> None:
        batch, scores, self._needed = batch.take(slice(_ROWS)), scores[:_ROWS], needed
        if batch.points is None:
            design = DesignMatrix.fit(batch, range(len(batch.columns)))
            features = design.points(batch, batch.held).T
            self._owners = np.array([batch.columns[c].product for c in design.columns])
        else:
            features, self._owners = np.nan_to_num(batch.points), np.array([*range(len(needed)), FREE])
        self._covariances = np.atleast_2d(np.cov(np.vstack([features, scores]), bias=True))

    def information(self, basket: Basket) -> float:
        """The less spread is left, the more: disagreement is about in proportion to it."""
        known = np.flatnonzero(np.isin(self._owners, [*basket, FREE]))
        among, with_score = self._covariances[np.ix_(known, known)], self._covariances[known, -1]
        among = among + np.diag(_RIDGE * among.diagonal() + 1e-12)
        return -float(
            np.sqrt(max(self._covariances[-1, -1] - with_score @ np.linalg.solve(among, with_score), 0))
        )

    def informative(self) -> list[int]:
        return np.flatnonzero(self._needed).tolist()


def upper_bound(is_wrong: Flags, weights: Floats, confidence: float, heaviest: float | None = None) -> float:
    """An upper confidence bound on the weighted share of wrong records in the population.

    One more wrong record is assumed, of the `heaviest` weight that a record can have. The wrong and the right totals
    are then taken as gamma variables with their observed means and variances, whose ratio has a beta distribution.
    With equal weights this is exactly Clopper and Pearson's bound, and so the exact binomial test.
    """
    wrong, right, heaviest = weights[is_wrong], weights[~is_wrong], heaviest or weights.max(initial=0)
    if not len(right):
        return 1.0
    wrong_total, right_total = wrong.sum() + heaviest, right.sum()
    wrong_scale, right_scale = (wrong @ wrong + heaviest**2) / wrong_total, right @ right / right_total
    quantile = beta.ppf(confidence, wrong_total / wrong_scale, right_total / right_scale)
    return float(wrong_scale * quantile / (wrong_scale * quantile + right_scale * (1 - quantile)))


def fewest_records(limit: float, confidence: float) -> int:
    """The number of equally weighted records below which even a policy that is never wrong fails the test."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-limit))


# Shadow prices, in disagreement for the full bill.
_LADDER = np.geomspace(1e-5, 10, 150)
_FIRST_PRICE = 0.2  # of max_disagreement; a lower price buys nearly everything
_LEAST_SAVING = 0.002  # of the full bill, from one policy to the next
_AMPLE_DISAGREEMENTS = 10  # where a bound allows fewer on the test records, more records would save much
_USUAL_LIMIT = 0.01

log = logging.getLogger(__name__)


def certify(
    spec: Spec, regressions: ScoreRegressions, model_for: Callable[[Plan], Model], test: Sample
) -> PlannedModel:
    """The cheapest certified policy. It is tested without `rules`, which can only take estimates away."""
    assert spec.incumbent
    plans, confidence = _Plans(spec, regressions), spec.incumbent.confidence
    exact = plans.exact()
    # The weights of both parts are relative to the mean of their own part.
    heaviest = max(test.weights.max(), regressions.sample.weights.max())
    # With no exact plan, this finds the least bound that the budgets would allow.
    bounds = spec.bounds or spec.with_max_disagreement(_USUAL_LIMIT).bounds

    def certifiable(is_wrong: Flags, bands: Ints) -> Floats:
        """[bound]: the least limit that the test records would pass."""
        wrong_in = (is_wrong & np.isin(bands, bound.bands) for bound in bounds)
        return np.array([upper_bound(wrong, test.weights, confidence, heaviest) for wrong in wrong_in])

    limits = np.array([bound.limit if spec.bounds else 0 for bound in bounds])
    best, least = exact, None
    if not exact or (spec.bounds and (certifiable(np.zeros(len(test), bool), test.labels) <= limits).all()):
        log.info("Certifying on %s records that were set aside", f"{len(test):,}")
        for plan in plans.dearest_first():
            final = simulate(model_for(plan), test.batch)
            least = certifiable((final.decision != test.labels) & (final.status == FINAL), final.decision)
            if (least > limits).any():
                break
            if not best or plan.spend < best.spend:
                best = plan
    if not best:
        raise BudgetError(_ruled_out(spec, least, len(test)))
    notes = tuple(_notes(spec, best is exact, test.weights / heaviest))
    return PlannedModel(model_for(best), is_exact=best is exact, warnings=notes)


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
        self._options = WaterfallOptions(**spec.selector.options)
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
        spec = self._spec.with_max_disagreement(0.0)
        if spec.scorecard:
            estimate = self._planner(spec).plan_at(1 / self._full_bill)
        else:
            estimate = estimate_plan(
                Plan.fixed(self._everything, 0, 1).nodes, BasketLosses(spec, self._regressions)
            )
        return estimate.plan if self._fits(estimate) else None

    def dearest_first(self) -> Iterator[Plan]:
        spec = self._spec if self._spec.bounds else self._spec.with_max_disagreement(_USUAL_LIMIT)
        assert spec.bands
        has_every_band = len(spec.estimated_bands) == len(spec.bands.labels)
        can_complete = self._prices.allows(self._everything)
        if not (spec.bounds and (has_every_band or can_complete)):
            return
        completes = can_complete and (spec.explains_estimates or not has_every_band)
        planner, spend = self._planner(spec, self._everything if completes else ()), math.inf
        first_price = _FIRST_PRICE * max((bound.limit for bound in self._spec.bounds), default=0)
        for price in _LADDER[np.searchsorted(_LADDER, first_price) :]:
            estimate = planner.plan_at(price / self._full_bill)
            if self._fits(estimate) and estimate.plan.spend < spend - _LEAST_SAVING * self._full_bill:
                spend = estimate.plan.spend
                yield estimate.plan

    def _fits(self, estimate: PlanEstimate) -> bool:
        return estimate.fits(self._prices.budget.average)

    def _planner(self, spec: Spec, completion: Basket = ()) -> Planner:
        losses = BasketLosses(spec, self._regressions, completion)
        # A fallback would be a path that was never certified.
        return Planner(losses, self._candidates, spec.rounds, self._options, "none", not spec.bounds)


def _notes(spec: Spec, is_exact: bool, weights: Floats) -> Iterator[str]:
    """`weights` are the test records', as shares of the heaviest."""
    assert spec.incumbent
    if not spec.bounds:
        return
    limit, records = min(bound.limit for bound in spec.bounds), len(weights)
    if is_exact:
        buys = (
            "stops only where no purchase could change the decision" if spec.scorecard else "buys everything"
        )
        fewest = math.ceil(fewest_records(limit, spec.incumbent.confidence) / weights.mean())
        why = (
            f"the test needs {fewest:,} or more" if records < fewest else "no cheaper policy passed the test"
        )
        yield f"This policy {buys}: {records:,} records were set aside to certify {_percent(limit)}, and {why}."
    if weights.sum() * limit < _AMPLE_DISAGREEMENTS:
        yield (
            f"With {records:,} records to certify on, the policy has to be cautious. More history, or a higher "
            "incumbent.max_disagreement, would lower the bill."
        )


def _ruled_out(spec: Spec, least: Floats | None, records: int) -> str:
    """`least` has, for each bound, the least limit that the dearest affordable policy could be certified for."""
    assert spec.incumbent
    assert spec.bands
    refusal = f"The budgets rule out a disagreement of at most {_percent(spec.incumbent.total_bound)}."
    if least is None:
        if never := [
            label for band, label in enumerate(spec.bands.labels) if band not in spec.estimated_bands
        ]:
            return (
                f"{refusal} No estimate may give {listing(never)}, and the budgets do not pay for the full scores. "
                "Raise them, or give each band a bound of its own in incumbent.max_disagreement."
            )
        return f"{refusal} They leave no policy at all, as required_for costs more. Raise them."
    setting = f"{_rounded_up(least.max()):g}"
    if spec.bounds and isinstance(spec.incumbent.max_disagreement, dict):
        pairs = zip(spec.bounds, least, strict=True)
        by_band = (f"{spec.bands.labels[b.bands[0]]}: {max(b.limit, _rounded_up(own)):g}" for b, own in pairs)
        setting = f"{{{', '.join(by_band)}}}"
    return (
        f"{refusal} The least that can be certified within them, on {records:,} records, is "
        f"{_percent(_rounded_up(least.sum()))}. Raise the budgets, or set incumbent.max_disagreement to {setting}."
    )


def _rounded_up(share: float) -> float:
    """To two significant digits."""
    digits = 1 - math.floor(math.log10(share))
    return math.ceil(share * 10**digits) / 10**digits


def _percent(share: float) -> str:
    return f"{100 * share:g}%"
