"""A plan of what data to buy, rewritten as numbered steps that a person can follow. Money is in currency units.

A plan is a tree. Each node sends a record down a branch by its score, its segment, its exposure (the amount at stake)
or a price. A branch has a first choice of products to buy (a basket), and fallbacks for when those cannot be had.
"""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.model.model import Model
from cate_spark.model.target import objective_for
from cate_spark.policy.policy import Basket, Branch, Choice, Node, Plan
from cate_spark.report.segments import conditions_of

Names = tuple[str, ...]


@dataclass(frozen=True)
class StepRule:
    """One line of a step: a record whose value is in this range buys `buy`, and goes to step `then` or is decided."""

    above: float | None
    up_to: float | None
    share: float  # of the plan's records
    buy: Names
    cost: float  # expected, with the fees that no earlier step has paid
    gain: float  # the expected fall in loss, for a record that takes this rule
    fallbacks: tuple[Names, ...]
    then: int | None
    segments: Names = ()  # in a step by segment, in place of a range: the conditions, of which a record meets one


@dataclass(frozen=True)
class Step:
    """One node of a plan: the products that its records have already bought, and the rules for what they buy next."""

    step: int  # its number, from 1
    round: int  # a record orders data in successive rounds; this is the step's round, from 1
    holding: Names
    # What the rules test: "probability", "frequency", "segment", "exposure", "price of NAME" or "margin" (the distance
    # from a score's cut-off).
    by: str | None
    rules: tuple[StepRule, ...]

    @property
    def share(self) -> float:
        """The share of the plan's records that reach this step."""
        return sum(rule.share for rule in self.rules)


@dataclass(frozen=True)
class _Arrival:
    """What is known of the records that reach a node."""

    held: Basket = ()
    round: int = 1
    most_exposure: float = math.inf


def steps_of(plan: Plan, model: Model) -> tuple[Step, ...]:
    """Returns a plan's steps. Several paths may lead to one node, so steps refer to each other by number."""
    arrivals = _arrivals(plan)
    unused_last = sorted(arrivals, key=lambda index: not any(b.share for b in plan.nodes[index].branches))
    numbers = {index: number for number, index in enumerate(unused_last, 1)}
    steps = []
    for index, number in numbers.items():
        node, arrival = plan.nodes[index], arrivals[index]
        rules = _rules(node, arrival.held, numbers, model)
        by = _measure(node, model) if len(rules) > 1 else None
        steps.append(Step(number, arrival.round, _product_names(arrival.held, model), by, rules))
    return tuple(steps)


def unrepaid_spend(plan: Plan, model: Model) -> float:
    """Returns a lower bound on the spend per record on purchases that save less than they cost. Gains must be money."""
    spend = 0.0
    for index, arrival in _arrivals(plan).items():
        exposure = arrival.most_exposure if model.spec.exposure else 1
        for branch in plan.nodes[index].branches:
            choice = _first_choice(branch)
            if choice.gain * exposure < (cost := _cost(choice, arrival.held, plan.nodes[index], model)):
                spend += branch.share * cost
    return spend


def _arrivals(plan: Plan) -> dict[int, _Arrival]:
    """Returns an `_Arrival` for each node that is reached without fallbacks, by node index, in display order."""
    arrivals = {}

    def visit(index: int, arrival: _Arrival) -> None:
        arrivals[index], node = arrival, plan.nodes[index]
        # The busiest branch comes first, unless the branches go by rising price or exposure.
        onward = [(branch, arrival.most_exposure) for branch in sorted(node.branches, key=lambda b: -b.share)]
        if node.router == "price":
            onward = [(branch, arrival.most_exposure) for branch in node.branches]
        if node.router == "exposure":
            onward = list(zip(node.branches, [*node.edges, arrival.most_exposure], strict=True))
        for branch, most_exposure in onward:
            choice = _first_choice(branch)
            if choice.then is not None and choice.then not in arrivals:
                held, round = arrival.held + choice.basket, arrival.round + bool(choice.basket)
                visit(choice.then, _Arrival(held, round, most_exposure))

    visit(0, _Arrival())
    return arrivals


def _measure(node: Node, model: Model) -> str:
    """Returns the name of the value by which a node chooses a branch."""
    if node.product is not None:
        return f"price of {model.spec.products[node.product].name}"
    return node.router if node.router in ("exposure", "segment") else objective_for(model.spec).routing_name


def _rules(node: Node, held: Basket, numbers: dict[int, int], model: Model) -> tuple[StepRule, ...]:
    """Returns a rule for each run of branches, or set of segments, that buy the same and lead to the same node."""
    shown = (
        objective_for(model.spec).shown_scores(np.array(node.edges)).tolist()
        if node.router == "score"
        else node.edges
    )
    edges = [edge / UNIT for edge in shown] if node.router == "price" else shown
    bounds = [None, *edges, *[None] * len(node.branches)]

    def action(band: int) -> Hashable:
        choice = _first_choice(node.branches[band])
        return frozenset(choice.basket), choice.then

    runs = [list(run) for _, run in groupby(range(len(node.branches)), action)]
    conditions: dict[Hashable, list[str]] = {}
    if node.segments:
        tree, parts = node.segments.merged(action)
        for part, condition in zip(parts, conditions_of(tree, model), strict=True):
            conditions.setdefault(action(part[0]), []).append(condition)
        runs = [[band for band in range(len(node.branches)) if action(band) == each] for each in conditions]

    rules = []
    for bands in runs:
        branches = [node.branches[band] for band in bands]
        busiest = max(branches, key=lambda branch: branch.share)
        choice = _first_choice(busiest)
        gains, shares = [_first_choice(b).gain for b in branches], [b.share for b in branches]
        rules.append(
            StepRule(
                above=bounds[bands[0]],
                up_to=bounds[bands[-1] + 1],
                share=sum(shares),
                buy=_product_names(choice.basket, model),
                cost=_cost(choice, held, node, model),
                gain=float(np.average(gains, weights=shares if any(shares) else None)),
                fallbacks=tuple(_product_names(spare.basket, model) for spare in busiest.choices[1:]),
                then=None if choice.then is None else numbers[choice.then],
                segments=tuple(filter(None, conditions.get(action(bands[0]), ()))),
            )
        )
    return tuple(rules)


def _first_choice(branch: Branch) -> Choice:
    return branch.choices[0] if branch.choices else Choice((), 0.0)


def _cost(choice: Choice, held: Basket, node: Node, model: Model) -> float:
    """Returns what a choice is expected to add to the bill of a record that holds these products."""
    prices = replace(model.prices, expected=np.array(node.expected_prices or model.prices.expected))
    return (prices.cost(held + choice.basket) - prices.cost(held)) / UNIT


def _product_names(basket: Basket, model: Model) -> Names:
    return tuple(model.spec.products[product].name for product in basket)
