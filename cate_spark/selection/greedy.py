"""The searches over baskets that the selectors share: the greedy pick, and the list of all affordable baskets.

A basket is a set of paid products, and a `Pick` is one product with the gain that it added. A stage is the basket
after some number of greedy picks. The caller says how gains are measured.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache
from itertools import chain

from cate_spark.config.money import UNIT
from cate_spark.data.prices import Prices
from cate_spark.policy.policy import Basket, Branch, Choice, Node, Pick, Plan
from cate_spark.selection.interface import Frontier

Picks = tuple[Pick, ...]
Offers = Callable[[Picks], Sequence[Pick]]  # the products that would add something to these picks
Measure = Callable[[Picks, int], Pick | None]  # what a product would add to these picks, if anything
Merit = Callable[[float, int], float]  # ranks an offer, from its gain and its price

_MOST_CHOICES = 16  # a first choice and its fallbacks
_MOST_LEADERS = 6  # the best products, around which challengers are made


def greedy_frontier(
    offers: Offers, products: Sequence[int], prices: Prices, price_weight: float | None = None
) -> Frontier:
    """Returns a frontier in which every stage of the greedy pick is a plan, from buying nothing upwards.

    The pick is by gain per unit of price, with the best single product beside it; with a `price_weight` it is by gain
    less that weight times the price, as in the CATE paper. The challengers, which `review` may prefer, are the other
    single products, the picks that each do without one leading product and, of a few products, every basket.
    """
    offered = cache(lambda picks: {pick.product: pick for pick in offers(picks)})

    def measure(picks: Picks, product: int) -> Pick | None:
        return offered(picks).get(product)

    def merit(gain: float, price: int) -> float:
        return by_gain_per_price(gain, price) if price_weight is None else gain - price_weight * price / UNIT

    def grow(merit: Merit, excluded: int | None = None) -> list[Picks]:
        return list(greedy_stages(measure, [p for p in products if p != excluded], prices, merit))

    stages = grow(merit)
    if price_weight is None:
        # Where money is not the only limit, dear products can make the better basket at any size.
        several = prices.budget.average is not None or len(stages[-1]) == prices.max_products
        stages += [picks for picks in grow(by_gain) if several or len(picks) == 1]

    singles = [(pick,) for pick in offered(()).values() if prices.allows([pick.product])]
    singles.sort(key=_gain, reverse=True)
    alternatives = [grow(merit, excluded=pick.product) for pick in max(stages, key=_gain)[:_MOST_LEADERS]]
    challengers = [*(alternative[-1] for alternative in alternatives), *singles[:_MOST_LEADERS]]
    if prices.budget.average is not None:
        challengers += [picks for alternative in alternatives for picks in alternative[:_MOST_LEADERS]]
    if len(singles) <= _MOST_LEADERS:
        challengers += every_basket(measure, [pick.product for (pick,) in singles], prices)

    choices = map(_choice, dict.fromkeys(chain(stages, singles, challengers, *alternatives)))
    best_first = sorted(choices, key=lambda choice: -choice.gain)
    costs = {choice: prices.cost(choice.basket) for choice in best_first}
    return Frontier(
        plans=tuple(_plan(picks, costs, prices) for picks in dict.fromkeys(stages)),
        challengers=tuple(_plan(picks, costs, prices) for picks in _new_challengers(stages, challengers)),
    )


def greedy_stages(
    measure: Measure, products: Sequence[int], prices: Prices, merit: Merit, lazy: bool = False
) -> Iterator[Picks]:
    """Yields the stages from nothing upwards, each adding the affordable product of most merit. Ties go to the first.

    A `lazy` search takes it that no product's merit grows with the basket, and measures only the leaders again.
    """
    picks: Picks = ()
    bounds = dict.fromkeys(products, math.inf)
    while True:
        yield picks
        extra_costs, has_room = prices.extra_costs(basket_of(picks)), prices.has_room(basket_of(picks))
        best: tuple[float, float, Pick] | None = None
        for product in sorted(bounds, key=lambda product: -bounds[product]):
            if best and bounds[product] < best[0]:
                break
            if has_room[product] and (pick := measure(picks, product)):
                offer = merit(pick.gain, int(extra_costs[product])), pick.gain, pick
                best = offer if not best or offer[:2] > best[:2] else best
                bounds[product] = offer[0] if lazy else math.inf
        if not best:
            return
        picks = (*picks, best[2])
        del bounds[best[2].product]


def every_basket(measure: Measure, products: Sequence[int], prices: Prices) -> Iterator[Picks]:
    """Yields the affordable baskets, smallest first, leaving out any with a product that adds nothing."""
    found: list[tuple[Picks, int]] = [((), 0)]  # with the first product that may follow
    for picks, start in found:
        yield picks
        has_room = prices.has_room(basket_of(picks))
        for position, product in enumerate(products[start:], start):
            if has_room[product] and (pick := measure(picks, product)):
                found.append(((*picks, pick), position + 1))


def useful_choices(choices: Iterable[Choice]) -> tuple[Choice, ...]:
    """Returns the ranked choices, less any that contains an earlier one and so could never be the first allowed."""
    kept: list[Choice] = []
    for choice in choices:
        if not choice.basket or len(kept) == _MOST_CHOICES:
            break
        if not any(set(earlier.basket) <= set(choice.basket) for earlier in kept):
            kept.append(choice)
    return tuple(kept)


def by_gain(gain: float, price: int) -> float:
    return gain


def by_gain_per_price(gain: float, price: int) -> float:
    return gain / price if price else math.copysign(math.inf, gain)


def basket_of(picks: Picks) -> Basket:
    return tuple(pick.product for pick in picks)


def without(basket: Basket, *products: int) -> Basket:
    return tuple(product for product in basket if product not in products)


def _new_challengers(stages: list[Picks], challengers: list[Picks]) -> list[Picks]:
    """Returns one challenger for each set of products that no stage has."""
    first: dict[frozenset[int], Picks] = {}
    for picks in chain(stages, challengers):
        first.setdefault(frozenset(basket_of(picks)), picks)
    return [picks for picks in first.values() if picks not in stages]


def _plan(picks: Picks, costs: dict[Choice, int], prices: Prices) -> Plan:
    """Returns the plan that buys these picks, and falls back on the other choices when they cannot be ordered."""
    first = _choice(picks)
    spend = costs[first]
    # Under an average budget, an outage must not raise the bill.
    spares = (choice for choice, cost in costs.items() if cost <= spend or prices.budget.average is None)
    return Plan((Node((Branch(useful_choices([first, *spares])),)),), spend, first.gain, picks)


def _choice(picks: Picks) -> Choice:
    return Choice(tuple(pick.product for pick in sorted(picks, key=lambda pick: -pick.gain)), _gain(picks))


def _gain(picks: Picks) -> float:
    return sum((pick.gain for pick in picks), 0.0)
