"""The waterfall as a selector: the best plan at the shadow price that the budget implies."""

from __future__ import annotations

from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Plan
from cate_spark.selection.candidates import BasketScorer, candidate_baskets
from cate_spark.selection.interface import Frontier, SelectorInput
from cate_spark.selection.losses import NOTHING, BasketLosses, check
from cate_spark.selection.waterfall.planner import Planner, WaterfallOptions
from cate_spark.selection.waterfall.rules import Fallbacks

Options = WaterfallOptions
PER_CLUSTER = False
SAMPLE_ROWS = 0

_HIGHEST_MULTIPLE = 1e6  # of the lowest shadow price
_BISECTIONS = 13
_LIGHT_PRUNING = 0.1  # for a second search, when the first leaves more than half of the budget unspent


def select(inputs: SelectorInput, prices: Prices, options: WaterfallOptions) -> Frontier:
    spec, out_of_fold, average = inputs.spec, inputs.out_of_fold, prices.budget.average
    assert out_of_fold is not None
    check(spec, out_of_fold.sample.classes)
    losses = BasketLosses(spec, out_of_fold)
    candidates = candidate_baskets(
        BasketScorer(out_of_fold), losses.segments.cheapest(prices), options.baskets
    )
    price = losses.shadow_price(prices, candidates)

    fallbacks: Fallbacks = "any" if average is None else "no dearer"
    planner = Planner(losses, candidates, spec.rounds, options, fallbacks)
    if (unconstrained := planner.plan_at(price)).fits(average):
        return Frontier((NOTHING, unconstrained.plan), losses.objective.unit)

    # Where the free columns tell few records apart, the bill leaps as the price falls. No price then finds
    # the baskets in between, but a plan that keeps every single record within the average does.
    affordable = [basket for basket in candidates if prices.cost(basket) <= (average or 0)]
    even = Planner(losses, affordable, spec.rounds, options, fallbacks).plan_at(price).plan
    plans = [NOTHING, even, _bisect(planner, price, average)]
    # The bill also leaps where pruning drops a whole line, though a narrower one would be worth buying.
    if plans[-1].spend < (average or 0) / 2:
        plans.append(_bisect(planner, price, average, _LIGHT_PRUNING))
    return Frontier(tuple(plans), losses.objective.unit)


def _bisect(planner: Planner, too_low: float, average: int | None, pruning: float = 1.0) -> Plan:
    """The plan at the lowest shadow price that keeps the average."""
    best, high_enough = NOTHING, too_low * _HIGHEST_MULTIPLE
    for _ in range(_BISECTIONS):
        middle = (too_low * high_enough) ** 0.5
        if (estimate := planner.plan_at(middle, pruning)).fits(average):
            best, high_enough = estimate.plan, middle
        else:
            too_low = middle
    return best
