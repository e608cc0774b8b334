"""Measures a group's plans and their challengers by the objective, with the classifier that will use the data.

Information summed over pairs of columns counts a product of five similar columns nearly five times, and knows
nothing of cut-offs. So the counts propose baskets, and out-of-fold predictions settle between them.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy import Plan
from cate_spark.selection.interface import Frontier
from cate_spark.selection.losses import BasketLosses
from cate_spark.spec import Spec

_MOST_SCORINGS = 2_000_000  # records times baskets, for all groups together
_CLEAR_WIN = 2.0  # standard errors by which a challenger must beat the counts' choice
_SLIGHT_WIN = 1.0  # and that settle between a group's own plan and one of all records


def review(
    own: Frontier, pooled: tuple[Plan, ...], out_of_fold: OutOfFoldPredictions, records: Ints, spec: Spec
) -> Frontier:
    """A group's frontier, measured on its `records` of the sample.

    The `pooled` plans, of all records, take part too: a small group cannot prove that a product helps, though it does.
    """
    entrants = _entrants(own, spec) if own.plans else pooled
    plans = (*entrants, *pooled)
    baskets = [frozenset(plan.first_basket) for plan in plans]
    if len(set(baskets)) == 1:
        return replace(own, plans=(replace(plans[0], gain=0.0),))

    share = min(1, _MOST_SCORINGS / (len(set(baskets)) * len(out_of_fold.sample)))
    losses = BasketLosses(spec, out_of_fold.take(records[: max(2, round(share * len(records)))]))
    weights, numbers = losses.shares * losses.exposure, range(len(entrants))
    gains = [float((losses.smoothed(()) - losses.smoothed(plan.first_basket)) @ weights) for plan in plans]
    observed = [losses.observed(plan.first_basket) * weights for plan in plans]

    def lead(number: int, rival: int, errors: float) -> float:
        """The least by which one plan beats another, allowing for so many standard errors."""
        leads = observed[rival] - observed[number]
        return float(leads.sum() - errors * leads.std() * np.sqrt(len(leads)))

    if spec.budget.average is None:
        best = max(numbers, key=lambda number: lead(number, 0, _CLEAR_WIN))
        if pooled and baskets[best] != baskets[-1]:
            # In doubt, the plan with more records behind it stands, unless it buys more than the group's own.
            asks_more = baskets[best] < baskets[-1]
            stands = lead(-1, best, _SLIGHT_WIN) > 0 if asks_more else lead(best, -1, _SLIGHT_WIN) <= 0
            best = -1 if stands else best
        return replace(own, plans=(plans[best],))

    def earns_a_place(number: int) -> bool:
        no_dearer = (rival for rival in numbers if plans[rival].spend <= plans[number].spend)
        return lead(number, max(no_dearer, key=gains.__getitem__), _SLIGHT_WIN) > 0

    kept = [*numbers, *filter(earns_a_place, range(len(entrants), len(plans)))]
    return replace(own, plans=tuple(replace(plans[number], gain=gains[number]) for number in kept))


def _entrants(frontier: Frontier, spec: Spec) -> tuple[Plan, ...]:
    """With no average budget nothing rewards spending less, so the best plan leads, and no part of it enters."""
    challengers = frontier.challengers or ()
    if spec.budget.average is not None:
        return (*frontier.plans, *challengers)
    champion = frontier.best
    return (champion, *(plan for plan in challengers if set(plan.first_basket) - set(champion.first_basket)))
