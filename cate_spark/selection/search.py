"""The two searches over baskets that every selector shares: the greedy pick, and the list of all affordable ones."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence

from cate_spark.policy import Basket, Pick
from cate_spark.spec.prices import Prices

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
