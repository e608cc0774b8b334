"""A frontier of fixed baskets from the greedy pick, for any measure of what a product would add.

The two searches over baskets that every selector shares: the greedy pick, and the list of all affordable ones.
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
Measure = Callable[[Picks, int], Pick | None]  # what a product would add to these picks, if anything
Merit = Callable[[float, int], float]  # of a gain at a price


def basket_of(picks: Picks) -> Basket:
    return tuple(pick.product for pick in picks)


def by_gain(gain: float, price: int) -> float:
    return gain


def by_gain_per_price(gain: float, price: int) -> float:
    return gain / price if price else math.copysign(math.inf, gain)


def greedy_stages(
    measure: Measure, products: Sequence[int], prices: Prices, merit: Merit, lazy: bool = False
) -> Iterator[Picks]:
    """From nothing upwards, each time with the affordable product of most merit. The earlier product wins a tie.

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
    """The affordable ones, smallest first, in which each product adds something to the ones before it."""
    found: list[tuple[Picks, int]] = [((), 0)]  # with the first product that may follow
    for picks, start in found:
        yield picks
        has_room = prices.has_room(basket_of(picks))
        for place, product in enumerate(products[start:], start):
            if has_room[product] and (pick := measure(picks, product)):
                found.append(((*picks, pick), place + 1))


Offers = Callable[[Picks], Sequence[Pick]]  # the products that would add something to these picks

_MOST_CHOICES = 16
_MOST_LEADERS = 6


def greedy_frontier(
    offers: Offers, products: Sequence[int], prices: Prices, price_weight: float | None = None
) -> Frontier:
    """Every stage of the greedy pick as a plan, from buying nothing upwards.

    The pick is by gain per unit of price, with the best single product beside it; with a `price_weight`
    it is by gain less that weight times the price, as in the paper. Its challengers are the other single
    products, the picks that each do without one leading product and, of a few products, every basket.
    """
    offered = cache(lambda picks: {pick.product: pick for pick in offers(picks)})

    def measure(picks: Picks, product: int) -> Pick | None:
        return offered(picks).get(product)

    def merit(gain: float, price: int) -> float:
        return by_gain_per_price(gain, price) if price_weight is None else gain - price_weight * price / UNIT

    def grow(merit: Merit, without: int | None = None) -> list[Picks]:
        return list(greedy_stages(measure, [p for p in products if p != without], prices, merit))

    stages = grow(merit)
    if price_weight is None:
        # Where money is not the only limit, dear products can make the better basket at any size.
        several = prices.budget.average is not None or len(stages[-1]) == prices.max_products
        stages += [picks for picks in grow(by_gain) if several or len(picks) == 1]

    singles = [(pick,) for pick in offered(()).values() if prices.allows([pick.product])]
    singles.sort(key=_gain, reverse=True)
    alternatives = [grow(merit, without=pick.product) for pick in max(stages, key=_gain)[:_MOST_LEADERS]]
    challengers = [*(alternative[-1] for alternative in alternatives), *singles[:_MOST_LEADERS]]
    if prices.budget.average is not None:
        challengers += [picks for alternative in alternatives for picks in alternative[:_MOST_LEADERS]]
    if len(singles) <= _MOST_LEADERS:
        challengers += every_basket(measure, [pick.product for (pick,) in singles], prices)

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
    return Choice(tuple(pick.product for pick in sorted(picks, key=lambda pick: -pick.gain)), _gain(picks))


def _gain(picks: Picks) -> float:
    return sum((pick.gain for pick in picks), 0.0)
