"""The search for the cheapest data-buying policy that passes a test of keeping the decisions of the user's scorecard.

That scorecard is the incumbent, and its decisions are bands (ranges) of its score. A plan is a tree that says which
basket (set of paid data products) to buy next, or to stop and estimate the score by regression. A bound limits the
share of records decided differently from the incumbent. A plan is certified if it meets every bound on held-out
records. An exact plan can never differ from the incumbent. The full bill is the cost of all data that the score needs.

The plans are walked as training/certifying.py describes. A plan passes only if it passes the test of every bound, so
several bounds cost no confidence.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

import numpy as np
from scipy.stats import beta

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.column import FREE
from cate_spark.data.design_matrix import DesignMatrix
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.prices import Prices, prices_for
from cate_spark.data.sample import Sample
from cate_spark.errors import BudgetError, listing
from cate_spark.model.decide import simulate
from cate_spark.model.model import FINAL, Model
from cate_spark.policy.policy import Basket, Plan
from cate_spark.report.formats import stated_percent
from cate_spark.selection.candidates import candidate_baskets
from cate_spark.selection.losses import BasketLosses, estimate_plan
from cate_spark.selection.waterfall.planner import WaterfallOptions, WaterfallPlanner, configured_segments
from cate_spark.selection.waterfall.segmenting import Segmenter
from cate_spark.targets.scorecard.regressions import ScoreRegressions
from cate_spark.training.certifying import ladder, walk
from cate_spark.training.trainer import PlannedModel

_SHADOW_PRICES = np.geomspace(1e-5, 10, 225)  # disagreement accepted per full bill saved
_SMOOTHING = 0.5  # of that for outcomes, since a score holds far less noise than a label
_FIRST_PRICE = 0.2  # of max_disagreement; a lower price buys nearly everything
_AMPLE_DISAGREEMENTS = 10  # if a bound allows fewer in the test, more history would cut the spend
_USUAL_LIMIT = 0.01
_REGRESSION_ROWS, _RIDGE = 10_000, 1e-3

log = logging.getLogger(__name__)


def certify(
    spec: Spec, regressions: ScoreRegressions, model_for: Callable[[Plan], Model], test: Sample
) -> PlannedModel:
    """Returns the model whose policy is the cheapest certified plan. Raises BudgetError if the budgets allow none."""
    # The test leaves out the config's eligibility `rules`, since they can only mean fewer estimated decisions.
    assert spec.incumbent
    plans, confidence = _CandidatePlans(spec, regressions), spec.incumbent.confidence
    exact = plans.exact()
    # The test and the training weights are each relative to their own mean, so they can be compared.
    heaviest = max(test.weights.max(), regressions.sample.weights.max())
    # With no exact plan, this finds the least bound that the budgets would allow.
    bounds = spec.bounds or spec.with_max_disagreement(_USUAL_LIMIT).bounds

    def certifiable(is_wrong: Flags, bands: Ints) -> Floats:
        """Returns the upper confidence limit on the rate of each kind of disagreement that the config bounds."""
        wrong_in = (is_wrong & np.isin(bands, bound.bands) for bound in bounds)
        return np.array([upper_bound(wrong, test.weights, confidence, heaviest) for wrong in wrong_in])

    def tested(plan: Plan) -> Floats:
        final = simulate(model_for(plan), test.batch)
        return certifiable((final.decision != test.labels) & (final.status == FINAL), final.decision)

    limits = np.array([bound.limit if spec.bounds else 0 for bound in bounds])
    best, least = exact, None
    if not exact or (spec.bounds and (certifiable(np.zeros(len(test), bool), test.labels) <= limits).all()):
        log.info("Certifying on the %s set-aside records that have a full score", f"{len(test):,}")
        walked = walk(plans.dearest_first(), tested, lambda found: bool((found <= limits).all()))
        certified = filter(None, [exact, *(plan for plan, _ in walked.passed)])
        best, least = min(certified, key=lambda plan: plan.spend, default=None), walked.failure
    if not best:
        raise BudgetError(_budget_refusal(spec, least, len(test)))
    notes = tuple(_notes(spec, best is exact, test.weights / heaviest))
    return PlannedModel(model_for(best), is_exact=best is exact, warnings=notes)


def upper_bound(is_wrong: Flags, weights: Floats, confidence: float, heaviest: float | None = None) -> float:
    """Returns an upper confidence bound on the weighted share of wrong records in the population.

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
    """Returns the fewest equally weighted records on which a policy that is never wrong passes the test."""
    return math.ceil(math.log(1 - confidence) / math.log1p(-limit))


def reachable_baskets(plan: Plan, prices: Prices) -> set[Basket]:
    """Returns every basket that a record may have bought under the plan, with any that its decision requires."""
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


class _CandidatePlans:
    """The plans that the budgets allow, built only from the records that the regressions were fitted on."""

    def __init__(self, spec: Spec, regressions: ScoreRegressions) -> None:
        self._spec, self._regressions, self._prices = spec, regressions, prices_for(spec, regressions.sample)
        options = WaterfallOptions(**spec.selector.options)
        self._options = replace(options, smoothing=_SMOOTHING * options.smoothing)
        batch, needed = regressions.sample.batch, regressions.bounds.needed
        information = _ScoreInformation(batch, regressions.scores, needed)
        self._candidates = candidate_baskets(information, self._prices, self._options.baskets)
        regressions.fit(self._candidates)
        self._everything = tuple(information.informative())
        self._full_bill = max(self._prices.cost(self._everything), 1)

    def exact(self) -> Plan | None:
        """Returns the cheapest exact plan, or None if over budget. Given only past scores, it buys everything."""
        if not self._prices.allows(self._everything):
            return None
        spec = self._spec.with_max_disagreement(0.0)
        if spec.scorecard:
            estimate = self._planner_for(spec).plan_at(1 / self._full_bill)
        else:
            buy_everything = Plan.fixed(self._everything, 0, 1)
            estimate = estimate_plan(buy_everything.nodes, BasketLosses(spec, self._regressions))
        return estimate.plan if estimate.fits(self._prices.budget.average) else None

    def dearest_first(self) -> Iterator[Plan]:
        """Yields affordable plans, each clearly cheaper than the one before."""
        spec = self._spec if self._spec.bounds else self._spec.with_max_disagreement(_USUAL_LIMIT)
        assert spec.bands
        has_every_band = len(spec.estimated_bands) == len(spec.bands.labels)
        can_complete = self._prices.allows(self._everything)
        if not (spec.bounds and (has_every_band or can_complete)):
            return
        completes = can_complete and (spec.explains_estimates or not has_every_band)
        planner = self._planner_for(spec, self._everything if completes else ())
        first_price = _FIRST_PRICE * max((bound.limit for bound in self._spec.bounds), default=0)
        shadow_prices = _SHADOW_PRICES[np.searchsorted(_SHADOW_PRICES, first_price) :] / self._full_bill
        yield from ladder(planner, shadow_prices, self._full_bill, self._prices.budget.average)

    def _planner_for(self, spec: Spec, completion: Basket = ()) -> WaterfallPlanner:
        """Returns a planner in which a record whose band may not be estimated buys all of `completion`."""
        losses = BasketLosses(spec, self._regressions, completion)
        options, candidates = self._options, self._candidates
        segments = configured_segments(Segmenter(losses, candidates, options.segments), spec.rounds, options)
        # A fallback purchase, for when a product cannot be ordered, would be a path that was never certified.
        return WaterfallPlanner(losses, candidates, spec.rounds, options, "none", not spec.bounds, segments)


class _ScoreInformation:
    """A measure of how well a basket predicts the score. It uses linear regression, so that many can be tried."""

    def __init__(self, batch: EncodedBatch, scores: Floats, needed: Flags) -> None:
        batch, scores, self._needed = batch.take(slice(_REGRESSION_ROWS)), scores[:_REGRESSION_ROWS], needed
        if batch.points is None:
            design = DesignMatrix.fit(batch, range(len(batch.columns)))
            features = design.points(batch, batch.held).T
            self._owners = np.array([batch.columns[c].product for c in design.columns])
        else:
            features, self._owners = np.nan_to_num(batch.points), np.array([*range(len(needed)), FREE])
        self._covariances = np.atleast_2d(np.cov(np.vstack([features, scores]), bias=True))

    def information(self, basket: Basket) -> float:
        """Returns minus the residual standard deviation given a basket. Disagreement is roughly proportional to it."""
        known = np.flatnonzero(np.isin(self._owners, [*basket, FREE]))
        among, with_score = self._covariances[np.ix_(known, known)], self._covariances[known, -1]
        among = among + np.diag(_RIDGE * among.diagonal() + 1e-12)
        variance_left = self._covariances[-1, -1] - with_score @ np.linalg.solve(among, with_score)
        return -float(np.sqrt(max(variance_left, 0)))

    def informative(self) -> list[int]:
        """Returns the indices of the products that the full score needs."""
        return np.flatnonzero(self._needed).tolist()


def _notes(spec: Spec, is_exact: bool, weights: Floats) -> Iterator[str]:
    """Yields warnings on why a policy saves little. `weights` are the test records' weights over the largest one."""
    assert spec.incumbent
    if not spec.bounds:
        return
    limit, records = min(bound.limit for bound in spec.bounds), len(weights)
    if is_exact:
        buys = "buys everything"
        if spec.scorecard:
            buys = "stops only where no purchase could change the decision"
        fewest = math.ceil(fewest_records(limit, spec.incumbent.confidence) / weights.mean())
        why = "no cheaper policy passed the test"
        if records < fewest:
            why = f"the test needs {fewest:,} or more"
        yield f"This policy {buys}: {records:,} records were set aside to certify {stated_percent(limit)}, and {why}."
    if weights.sum() * limit < _AMPLE_DISAGREEMENTS:
        yield (
            f"With {records:,} fully scored records to certify on, the policy has to be cautious. More history, or a "
            "higher incumbent.max_disagreement, would lower the bill."
        )


def _budget_refusal(spec: Spec, least: Floats | None, records: int) -> str:
    """Returns the error for budgets that are too low. `least` is the lowest certifiable limit of each bound."""
    assert spec.incumbent
    assert spec.bands
    refusal = f"The budgets rule out a disagreement of at most {stated_percent(spec.incumbent.total_bound)}."
    if least is None:
        never = [label for band, label in enumerate(spec.bands.labels) if band not in spec.estimated_bands]
        if never:
            return (
                f"{refusal} No estimate may give {listing(never)}, and the budgets do not pay for the full scores. "
                "Raise them, or give each band a bound of its own in incumbent.max_disagreement."
            )
        return f"{refusal} They leave no policy at all, as required_for costs more. Raise them."
    total, setting = _rounded_up(least.sum()), f"{_rounded_up(least.max()):g}"
    if spec.bounds and isinstance(spec.incumbent.max_disagreement, dict):
        pairs = zip(spec.bounds, least, strict=True)
        by_band = (f"{spec.bands.labels[b.bands[0]]}: {max(b.limit, _rounded_up(own)):g}" for b, own in pairs)
        setting = f"{{{', '.join(by_band)}}}"
    return (
        f"{refusal} The least that can be certified within them, on {records:,} records, is "
        f"{stated_percent(total)}. Raise the budgets, or set incumbent.max_disagreement to {setting}."
    )


def _rounded_up(share: float) -> float:
    digits = 1 - math.floor(math.log10(share))  # the decimal places that keep two significant digits
    return math.ceil(share * 10**digits) / 10**digits
