"""What one record may buy, its way through the policy, and the products that it then wants.

This is `policy/` for a single record. Each function has a namesake there, whose docstring gives the reasons, and
tests/unit/test_decide.py holds the two equal. Products are numbers, and sets of them stand for that package's flags.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from cate_spark.data.prices import NO_FEE
from cate_spark.online.record import Products, Record
from cate_spark.policy.policy import Choice, Node, Plan
from cate_spark.policy.record_state import HELD, INELIGIBLE, OPEN, RETRY, UNAVAILABLE
from cate_spark.policy.routing import EXPLORE, EXPLORING_PLACE, LAST_PLACE, POLICY, REQUIRED, REQUIRED_PLACE

Places = dict[int, int]  # each wanted product's place in the order of buying

BLOCKED = (INELIGIBLE, UNAVAILABLE)
NOTHING: Products = frozenset()


@dataclass(slots=True)
class PurchaseState:
    """A record's standing and price for each source, and what its limits still allow. See `RecordState`."""

    standing: list[int]
    price: list[int]
    fee_of: list[int]
    fees: Sequence[int]
    required: Products
    is_explored: bool
    money_left: float
    products_left: int
    rounds_left: int
    fees_paid: frozenset[int] = frozenset()
    booked: Products = NOTHING  # the sources that were ordered for this application

    def having(self, *standings: int) -> Products:
        """Returns the sources that have any of these standings."""
        return frozenset([source for source, own in enumerate(self.standing) if own in standings])

    def bill(self, sources: Collection[int]) -> int:
        fees = {self.fee_of[source] for source in sources} - self.fees_paid - {NO_FEE} if self.fees else ()
        return sum([self.price[source] for source in sources]) + sum([self.fees[fee] for fee in fees])

    def has_room(self, new: Collection[int]) -> bool:
        return not new or (len(new) <= self.products_left and self.bill(new) <= self.money_left)

    def after_ordering(self, ordered: Collection[int], standing: int) -> PurchaseState:
        if not ordered:
            return self
        return replace(
            self,
            standing=[standing if source in ordered else own for source, own in enumerate(self.standing)],
            fees_paid=self.fees_paid.union(self.fee_of[source] for source in ordered),
            money_left=self.money_left - self.bill(ordered),
            products_left=self.products_left - len(ordered),
        )

    def order_required(self) -> Products:
        """Returns the required and explored orders. It makes those beyond the limits ineligible, in place."""
        ordered = NOTHING
        for product in (*sorted(self.required), *range(len(self.standing) * self.is_explored)):
            if self.standing[product] == OPEN and self.has_room(ordered | {product}):
                ordered |= {product}
            elif self.standing[product] == OPEN:
                self.standing[product] = INELIGIBLE
        return ordered

    def by_product(
        self, no_hits: Products, chains: Mapping[int, tuple[int, ...]]
    ) -> tuple[PurchaseState, list[int]]:
        """Returns a state in which each product has the standing and price of its source, and those. See `Sources`."""
        count, state, booked = len(self.standing) - sum(map(len, chains.values())), self, set(self.booked)
        standing, sources = self.standing[:count], list(range(count))
        if not chains:
            return self, sources
        for product, chain in chains.items():
            for backup in chain:
                own, theirs, is_no_hit = standing[product], self.standing[backup], sources[product] in no_hits
                has_failed = (own == HELD and is_no_hit) or own == UNAVAILABLE
                takes_place = own == UNAVAILABLE and product not in booked and theirs == OPEN
                if follows := has_failed and theirs == OPEN and not takes_place and state.has_room([backup]):
                    state = replace(state.after_ordering([backup], OPEN), fees_paid=state.fees_paid)
                gives_way = has_failed or own in (OPEN, *BLOCKED) or (own != HELD and backup not in no_hits)
                if takes_place or follows or (theirs == HELD and gives_way):
                    standing[product], sources[product] = RETRY if follows else theirs, backup
                booked |= {product} if backup in booked else set()
        price, fee_of = ([own[source] for source in sources] for own in (self.price, self.fee_of))
        return replace(
            state, standing=standing, price=price, fee_of=fee_of, booked=frozenset(booked)
        ), sources


class RecordRoute(NamedTuple):
    """One record's path through the policy's tree. See `Route`."""

    path: Products
    halted_at: Choice | None
    passed_over: Products
    deviated: bool

    @property
    def is_at_end(self) -> bool:
        """Whether the record has taken the first choice at every node, and holds all of them."""
        return not (self.halted_at or self.deviated)

    def wanted_places(self) -> Places:
        basket = self.halted_at.basket if self.halted_at else ()
        return dict.fromkeys(self.passed_over, LAST_PLACE) | {
            each: place for place, each in enumerate(basket, 1)
        }


class PlanLine(NamedTuple):
    """A product that the record wants and lacks. See `PlanLines`."""

    product: int
    standing: int
    basis: int
    cost: int

    @property
    def is_order(self) -> bool:
        return self.standing in (OPEN, RETRY)


def route(
    plan: Plan, record: Record, score: Callable[[Products], float], state: PurchaseState
) -> RecordRoute:
    """Returns the record's route. `score` gives its routing score from the free columns and some products."""
    path, passed_over, deviated, standing = NOTHING, NOTHING, False, state.standing
    node: Node | None = plan.nodes[0]
    while node:
        position = record.exposure if node.product is None else record.prices[node.product]
        if node.router in ("score", "segment") and (position := score(path)) != position:
            break
        if not (choices := node.branches[_branch(node, position, record.codes)].choices):
            break
        passed_over = passed_over.union(
            [product for product in choices[0].basket if standing[product] in BLOCKED]
        )
        choice = _choose(choices, state)
        deviated |= choice is not choices[0]
        if choice and any(standing[product] != HELD for product in choice.basket):
            return RecordRoute(path, choice, passed_over, deviated)
        path = path.union(choice.basket) if choice else path
        node = plan.nodes[choice.then] if choice and choice.then is not None else None
    return RecordRoute(path, None, passed_over, deviated)


def places_to_complete(
    by_worth: Sequence[int], reserved: Products, state: PurchaseState, may_order: bool
) -> Places:
    """Returns the places for buying all the needed products, which are given in the order of their worth."""
    places = {product: LAST_PLACE for product in by_worth if state.standing[product] not in (OPEN, HELD)}
    new = reserved & state.having(OPEN)
    for place, product in enumerate(by_worth, 1):
        if may_order and state.standing[product] == OPEN and state.has_room(new | {product}):
            new, places[product] = new | {product}, place
    return places


def plan_lines(state: PurchaseState, places: Places) -> list[PlanLine]:
    """Returns the lines for the products that have a place, and for those that are required or explored."""
    exploring = state.having(OPEN, RETRY) if state.is_explored else NOTHING
    places = (
        places | dict.fromkeys(exploring, EXPLORING_PLACE) | dict.fromkeys(state.required, REQUIRED_PLACE)
    )
    lines, fees_paid = [], {NO_FEE, *state.fees_paid}
    for _, product in sorted(
        [(place, product) for product, place in places.items() if state.standing[product] != HELD]
    ):
        standing, cost, fee = state.standing[product], state.price[product], state.fee_of[product]
        if standing in (OPEN, RETRY) and fee not in fees_paid:
            cost += state.fees[fee]
            fees_paid.add(fee)
        basis = REQUIRED if product in state.required else EXPLORE if product in exploring else POLICY
        lines.append(PlanLine(product, standing, basis, cost))
    return lines


def as_products(flags: Iterable[object]) -> Products:
    """Returns the numbers of the true flags."""
    return frozenset(number for number, flag in enumerate(flags) if flag)


def _branch(node: Node, position: float, codes: Sequence[int]) -> int:
    if node.edges or not (segments := node.segments):
        return bisect_left(node.edges, position)
    return segments.leaf_of_one(codes, position)


def _choose(choices: Sequence[Choice], state: PurchaseState) -> Choice | None:
    """Returns the choice that was already ordered for this application, or else the first that is allowed."""
    standing, booked = state.standing, state.booked
    by_choice = booked - state.required
    for choice in choices if by_choice else ():
        is_ordered = all(
            standing[p] != OPEN and (standing[p] not in BLOCKED or p in booked) for p in choice.basket
        )
        if is_ordered and (choice is choices[0] or not by_choice.isdisjoint(choice.basket)):
            return choice
    for choice in choices:
        new = [product for product in choice.basket if standing[product] == OPEN]
        is_blocked = any(standing[product] in BLOCKED for product in choice.basket)
        if not is_blocked and (not new or (state.rounds_left > 0 and state.has_room(new))):
            return choice
    return None
