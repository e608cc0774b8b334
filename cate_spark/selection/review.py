"""Checks a frontier against its challengers, with the classifier that will use the data.

Information summed over pairs of columns counts a product of five similar columns nearly five times. So the
counts propose baskets, and out-of-fold predictions settle between them.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy import Plan
from cate_spark.policy.objectives.log_loss import LogLoss
from cate_spark.selection.interface import Frontier
from cate_spark.spec import Budget

_MOST_SCORINGS = 1_000_000  # records times baskets, for all groups together
_CLEAR_WIN = 2.0  # standard errors


def review(frontier: Frontier, out_of_fold: OutOfFoldPredictions, records: Ints, budget: Budget) -> Frontier:
    """Reviews a group's plans on its `records` of the sample, if the selector named challengers."""
    if not frontier.challengers or len(records) < 2:
        return frontier
    champion = frontier.best
    if budget.average is None:
        # A part of the champion has nothing new to offer, and there is no reward for spending less.
        rivals = [
            plan for plan in frontier.challengers if set(plan.first_basket) - set(champion.first_basket)
        ]
        plans = [champion, *rivals]
    else:
        plans = [*frontier.plans, *frontier.challengers]
    if len(plans) == 1:
        return frontier

    share = min(1, _MOST_SCORINGS / (len(plans) * len(out_of_fold.sample)))
    group = out_of_fold.take(records[: max(2, round(share * len(records)))])
    losses = np.array([_bits_lost(group, plan.first_basket) for plan in plans])
    if budget.average is None:
        return replace(frontier, plans=(_winner(plans, losses),), challengers=())
    gains = (_bits_lost(group, ()) - losses).mean(axis=1)
    measured = (replace(plan, gain=float(gain)) for plan, gain in zip(plans, gains, strict=True))
    return replace(frontier, plans=tuple(measured), challengers=())


def _bits_lost(group: OutOfFoldPredictions, basket: tuple[int, ...]) -> Floats:
    return LogLoss().losses(group.predict(basket), group.sample.labels) * group.sample.weights


def _winner(plans: list[Plan], losses: Floats) -> Plan:
    """The first plan, unless another beats it beyond doubt."""
    leads = losses[0] - losses
    assured = leads.mean(axis=1) - _CLEAR_WIN * leads.std(axis=1) / np.sqrt(leads.shape[1])
    return plans[int(assured.argmax())]
