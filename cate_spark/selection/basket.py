"""The budgeted greedy pick, for any measure of what a product would add to a basket."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

from cate_spark.policy import Branch, Choice, Node, Pick, Plan
from cate_spark.selection.interface import Frontier
from cate_spark.spec.money import UNIT
from cate_spark.spec.prices import Prices

Picks = tuple[Pick, ...]
Offers = Callable[[Picks], Sequence[Pick]]  # the products that would add something to these picks
Merit = Callable[[float, int], float]  # of a gain at a price

_MOST_CHOICES = 16
_MOST_LEADERS = 6


def greedy_frontier(offers: Offers, prices: Prices, price_weight: float | None = None) -> Frontier:
    """Every stage of the greedy pick as a plan, from buying nothing upwards.

    The pick is by gain per unit of price, with the best single product beside it; with a `price_weight`
    it is by gain less that weight times the price, as in the paper. Its challengers are the other single
    products, the picks that each do without one leading product and, of a few products, every basket.
    """
    offers = cache(offers)
    merit: Merit = (
        _per_price if price_weight is None else lambda gain, price: gain - price_weight * price / UNIT
    )
    by_merit = list(_grow(offers, prices, merit))
    stages = list(by_merit)
    if price_weight is None:
        # Where money is not the only limit, dear products can make the better basket at any size.
        by_gain = _grow(offers, prices, lambda gain, price: gain)
        several = prices.budget.average is not None or len(by_merit[-1]) == prices.max_products
        stages += [picks for picks in by_gain if several or len(picks) == 1]

    singles = [(pick,) for pick in offers(()) if prices.allows([pick.product])]
    singles.sort(key=_gain, reverse=True)
    leaders = max(stages, key=_gain)[:_MOST_LEADERS]
    alternatives = [list(_grow(offers, prices, merit, without=pick.product)) for pick in leaders]
    challengers = [*(alternative[-1] for alternative in alternatives), *singles[:_MOST_LEADERS]]
    if prices.budget.average is not None:
        challengers += [picks for alternative in alternatives for picks in alternative[:_MOST_LEADERS]]
    if len(singles) <= _MOST_LEADERS:
        challengers += _every_basket(offers, prices, [pick.product for (pick,) in singles])

    choices = map(_choice, dict.fromkeys(chain(stages, singles, challengers, *alternatives)))
    costs = {
        choice: prices.cost(choice.basket) for choice in sorted(choices, key=lambda choice: -choice.gain)
    }
    return Frontier(
        plans=tuple(_plan(picks, costs, prices) for picks in dict.fromkeys(stages)),
        challengers=tuple(_plan(picks, costs, prices) for picks in _unlike(stages, challengers)),
    )


def useful_choices(choices: Iterable[Choice]) -> tuple[Choice, ...]:
    """Drops each choice that contains an earlier one: whenever it is allowed, so is the earlier."""
    kept: list[Choice] = []
    for choice in choices:
        if not choice.basket or len(kept) == _MOST_CHOICES:
            break
        if not any(set(earlier.basket) <= set(choice.basket) for earlier in kept):
            kept.append(choice)
    return tuple(kept)


def _grow(offers: Offers, prices: Prices, merit: Merit, without: int | None = None) -> Iterator[Picks]:
    picks: Picks = ()
    while True:
        yield picks
        basket = [pick.product for pick in picks]
        if len(basket) == prices.max_products:
            return
        extra, limit = prices.extra_costs(basket).tolist(), prices.budget.per_record
        left = math.inf if limit is None else limit - prices.cost(basket)
        ranked = [
            (merit(offer.gain, extra[offer.product]), offer.gain, -offer.product, offer)
            for offer in offers(picks)
            if offer.product != without and extra[offer.product] <= left
        ]
        if not ranked:
            return
        picks = (*picks, max(ranked)[-1])


def _every_basket(offers: Offers, prices: Prices, products: list[int]) -> list[Picks]:
    """Those that are affordable, and in which each product adds something to the ones before it."""
    baskets: list[Picks] = [()]
    for product in products:
        baskets += [
            (*picks, offer)
            for picks in baskets
            if prices.allows([product, *(pick.product for pick in picks)])
            for offer in offers(picks)
            if offer.product == product
        ]
    return baskets


def _unlike(stages: list[Picks], challengers: list[Picks]) -> list[Picks]:
    """One challenger for each set of products that no stage has."""
    first: dict[frozenset[int], Picks] = {}
    for picks in chain(stages, challengers):
        first.setdefault(frozenset(pick.product for pick in picks), picks)
    return [picks for picks in first.values() if picks not in stages]


def _plan(picks: Picks, costs: dict[Choice, int], prices: Prices) -> Plan:
    first = _choice(picks)
    spend = costs[first]
    # Under an average budget, an outage must not raise the bill.
    spares = (choice for choice, cost in costs.items() if cost <= spend or prices.budget.average is None)
    return Plan((Node((Branch(useful_choices([first, *spares])),)),), spend, first.gain, picks)


def _choice(picks: Picks) -> Choice:
    by_gain = sorted(picks, key=lambda pick: -pick.gain)
    return Choice(tuple(pick.product for pick in by_gain), _gain(picks))


def _gain(picks: Picks) -> float:
    return sum((pick.gain for pick in picks), 0.0)


def _per_price(gain: float, price: int) -> float:
    return gain / price if price else math.inf
