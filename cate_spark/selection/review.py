"""Two out-of-fold checks that choose among the purchase plans that a feature selector proposes for a group.

A plan says which baskets (sets of paid data products) to buy. A group is a cluster or all records pooled, and its
`Frontier` holds the selector's plans and runners-up ("challengers"). `review` compares them by gain (loss avoided),
because the selector's sum of pairwise mutual information counts five similar columns nearly five times, and ignores
cut-offs.

`paying_frontier` replaces `review` when purchases `must_pay`. A basket pays if it saves more money on wrong decisions
than it adds to the bill, and a product pays if its basket does better with it than without it.
"""

from __future__ import annotations

from dataclasses import replace
from functools import partial

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.config.money import UNIT
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy.policy import Basket, Branch, Choice, Plan
from cate_spark.selection.candidates import useful_choices, without
from cate_spark.selection.interface import Frontier, is_routed
from cate_spark.selection.losses import BUY_NOTHING, BasketLosses, estimate_plan

_MOST_SCORINGS = 2_000_000  # the limit on records times baskets scored, for all groups together
_FEWEST_RECORDS = 20_000  # the fewest to score, for all groups together, however many baskets there are
_CLEAR_WIN = 2.0  # standard errors by which a challenger must beat the selector's best plan
_SLIGHT_WIN = 1.0  # standard errors that decide between a group's own plan and a pooled one


def review(
    own: Frontier, pooled: tuple[Plan, ...], out_of_fold: OutOfFoldPredictions, records: Ints, spec: Spec
) -> Frontier:
    """Returns a frontier of the group's best plan or, if mean spend has a budget, of its plans with remeasured gains.

    The `pooled` plans, learnt from all records, compete too: a group may be too small to show that a product helps.
    """
    contenders = _contenders(own, spec) if own.plans else pooled
    plans = (*contenders, *pooled)
    baskets = [frozenset(plan.first_basket) for plan in plans]
    if len(set(baskets)) == 1:
        return replace(own, plans=(replace(plans[0], gain=0.0),))

    share = min(1, _MOST_SCORINGS / (len(set(baskets)) * len(out_of_fold.sample)))
    losses = BasketLosses(spec, out_of_fold.take(records[: max(2, round(share * len(records)))]))
    weights, numbers = losses.shares * losses.exposure, range(len(contenders))
    gains = [float(losses.saved(plan.first_basket) @ weights) for plan in plans]
    observed = [losses.observed(plan.first_basket) * weights for plan in plans]

    def lead(number: int, rival: int, errors: float) -> float:
        """Returns how much lower plan `number`'s loss is than plan `rival`'s, less `errors` standard errors."""
        leads = observed[rival] - observed[number]
        return float(leads.sum() - errors * leads.std() * np.sqrt(len(leads)))

    if spec.budget.average is None:
        best = max(numbers, key=lambda number: lead(number, 0, _CLEAR_WIN))
        if pooled and baskets[best] != baskets[-1]:
            # The pooled plan has more evidence, so it wins a close call, unless its basket is a superset of the best's.
            asks_more = baskets[best] < baskets[-1]
            stands = lead(-1, best, _SLIGHT_WIN) > 0 if asks_more else lead(best, -1, _SLIGHT_WIN) <= 0
            best = -1 if stands else best
        return replace(own, plans=(plans[best],))

    def beats_own_plans(number: int) -> bool:
        if out_of_fold.sample.claims:  # a cluster's claims are too few to tell, so the expected gains decide
            return True
        no_dearer = (rival for rival in numbers if plans[rival].spend <= plans[number].spend)
        return lead(number, max(no_dearer, key=gains.__getitem__), _SLIGHT_WIN) > 0

    kept = [*numbers, *filter(beats_own_plans, range(len(contenders), len(plans)))]
    return replace(own, plans=tuple(replace(plans[number], gain=gains[number]) for number in kept))


def _contenders(frontier: Frontier, spec: Spec) -> tuple[Plan, ...]:
    """Returns all plans and challengers or, with no average budget, the best plan and challengers that add to it."""
    challengers = frontier.challengers or ()
    if spec.budget.average is not None:
        return (*frontier.plans, *challengers)
    champion = frontier.best
    return (champion, *(plan for plan in challengers if set(plan.first_basket) - set(champion.first_basket)))


def must_pay(spec: Spec) -> bool:
    """Returns whether purchases must repay their cost: true if losses are in money and there is no average budget."""
    return spec.has_money_losses and spec.budget.average is None


def paying_frontier(
    own: Frontier, pooled: tuple[Plan, ...], out_of_fold: OutOfFoldPredictions, records: Ints, prices: Prices
) -> Frontier:
    """Returns a frontier of one plan: of a group's proposals, the one that saves most after its bill.

    The plans are measured on the group's `records` of the sample. Products that do not pay are dropped from the winner,
    which may therefore buy nothing. The `pooled` plan has more evidence behind it, and so wins unless the group's own
    leads by a standard error. If `own.challengers` is None, the pooled plan is used only when the group has no plans.
    """
    if own.plans and own.challengers is None:
        pooled = ()
    proposals = (*own.plans, *(own.challengers or ()), *pooled)
    payback = _Payback(BasketLosses(prices.spec, _scored_part(out_of_fold, records, proposals)), prices)
    # A product that does not pay can hide one that does, so the selector's own favourite is tried as well.
    starts = [max(proposals, key=payback.net_saving), *([own.best] if own.plans else [])]
    best = max(map(payback.paying_part, starts), key=payback.net_saving)
    for rival in map(payback.paying_part, pooled):
        if payback.is_within_error(rival.first_basket, best.first_basket):
            best = rival
    return replace(own, plans=(best,), unit="money", challengers=None)


def _scored_part(
    out_of_fold: OutOfFoldPredictions, records: Ints, plans: tuple[Plan, ...]
) -> OutOfFoldPredictions:
    """Returns the predictions for a group's records, or for the first of them if there are many baskets to score."""
    if any(map(is_routed, plans)) and len(records) == len(out_of_fold.sample):
        return out_of_fold  # the selector has scored its baskets on these already
    baskets = len(plans) + max(len(plan.first_basket) for plan in plans) ** 2
    share = max(_MOST_SCORINGS / baskets, _FEWEST_RECORDS) / len(out_of_fold.sample)
    return out_of_fold.take(records[: max(2, round(share * len(records)))])


class _Payback:
    """The calculator of net savings: the money that a basket or plan saves on wrong decisions, less its added bill."""

    def __init__(self, losses: BasketLosses, prices: Prices) -> None:
        self._losses, self._bill = losses, partial(losses.mean_bill, prices=prices)
        self._routed: dict[Plan, Plan] = {}
        self._least_bill = self._bill(())  # the cost of the mandatory products alone

    def net_saving(self, plan: Plan) -> float:
        """Returns the plan's net saving per record, in units of the currency."""
        if not is_routed(plan):
            return self._net(plan.first_basket)
        if plan not in self._routed:
            self._routed[plan] = estimate_plan(plan.nodes, self._losses).plan
        return self._routed[plan].gain - (self._routed[plan].spend - self._least_bill) / UNIT

    def paying_part(self, plan: Plan) -> Plan:
        """Returns the plan without the products that do not pay, in its first basket and in its fallbacks.

        A plan with branches had each purchase weighed when it was built, so it is kept whole or becomes BUY_NOTHING.
        """
        if is_routed(plan):
            return plan if self.net_saving(plan) > 0 else BUY_NOTHING
        if not (first := self._paying_basket(plan.first_basket)):
            return replace(BUY_NOTHING, pooled=plan.pooled)
        (node,) = plan.nodes
        fallbacks = (self._paying_basket(choice.basket) for choice in node.branches[0].choices[1:])
        choices = useful_choices(
            Choice(basket, max(float(self._losses.saved(basket) @ self._losses.shares), 0.0))
            for basket in (first, *sorted(fallbacks, key=self._net, reverse=True))
        )
        return replace(
            plan,
            nodes=(replace(node, branches=(Branch(choices),)),),
            spend=self._bill(first),
            gain=self._loss_saved_per_record(first),
            picks=tuple(pick for pick in plan.picks if pick.product in first),
        )

    def is_within_error(self, basket: Basket, better: Basket) -> bool:
        """Returns whether the better basket's lead in net saving is less than its standard error."""
        losses = self._losses
        leads = (losses.saved(better) - losses.saved(basket)) * losses.shares * losses.exposure
        return bool(self._net(better) - self._net(basket) < leads.std() * np.sqrt(len(leads)))

    def _paying_basket(self, basket: Basket) -> Basket:
        """Returns the basket less the products that do not pay, least useful first, or () if the rest does not pay."""
        while True:
            before = basket
            for product in reversed(before):
                rest = without(basket, product)
                if self._net(rest) >= self._net(basket) or self._labels_prefer(rest, basket):
                    basket = rest
            if basket == before:
                return basket if self._net(basket) > 0 else ()

    def _labels_prefer(self, rest: Basket, basket: Basket) -> bool:
        """Returns whether the smaller basket has the better net saving by real labels alone, by a standard error.

        The usual losses mix labels with predictions, so a product that the model wrongly relies on can seem to pay.
        """
        losses = self._losses
        if losses.predictions.sample.is_drawn.any():  # then only some records have a real label
            return False
        saved = (losses.observed(rest) - losses.observed(basket)) * losses.shares * losses.exposure
        most_saved = saved.sum() + saved.std() * np.sqrt(len(saved))
        return bool(most_saved < (self._bill(basket) - self._bill(rest)) / UNIT)

    def _net(self, basket: Basket) -> float:  # the net saving per record, in units of the currency
        return self._loss_saved_per_record(basket) - (self._bill(basket) - self._least_bill) / UNIT

    def _loss_saved_per_record(self, basket: Basket) -> float:
        return float(self._losses.saved(basket) @ (self._losses.shares * self._losses.exposure))
