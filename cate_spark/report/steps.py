"""A plan as numbered steps that a person can follow by hand. Money is in whole units."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from cate_spark.core.arrays import sigmoid
from cate_spark.core.model import Model
from cate_spark.core.money import UNIT
from cate_spark.core.policy import Basket, Branch, Choice, Node, Plan

Names = tuple[str, ...]


@dataclass(frozen=True)
class Rule:
    """For a record in this band, `buy`; `then` go to that step, or decide."""

    above: float | None
    up_to: float | None
    share: float  # of the plan's records
    buy: Names
    cost: float  # with the fees that no earlier step has paid
    fallbacks: tuple[Names, ...]
    then: int | None


@dataclass(frozen=True)
class Step:
    step: int
    round: int
    holding: Names
    by: Literal["probability", "exposure"] | None  # what the rules' bands measure
    rules: tuple[Rule, ...]

    @property
    def share(self) -> float:
        return sum(rule.share for rule in self.rules)


def steps_of(plan: Plan, model: Model) -> tuple[Step, ...]:
    """Several paths may lead to one node, so the steps refer to each other and are not nested."""
    reached: dict[int, tuple[Basket, int]] = {}

    def visit(index: int, held: Basket, round: int) -> None:
        reached[index] = held, round
        node = plan.nodes[index]
        busiest_first = sorted(node.branches, key=lambda branch: -branch.share)
        for choice in map(_first_choice, busiest_first if node.router == "score" else node.branches):
            if choice.then is not None and choice.then not in reached:
                visit(choice.then, held + choice.basket, round + bool(choice.basket))

    visit(0, (), 1)
    unused_last = sorted(reached, key=lambda index: not any(b.share for b in plan.nodes[index].branches))
    numbers = {index: number for number, index in enumerate(unused_last, 1)}
    steps = []
    for index in numbers:
        node, (held, round) = plan.nodes[index], reached[index]
        rules = _rules(node, held, numbers, model)
        by: Literal["probability", "exposure"] = "probability" if node.router == "score" else "exposure"
        steps.append(Step(numbers[index], round, _names(held, model), by if len(rules) > 1 else None, rules))
    return tuple(steps)


def _rules(node: Node, held: Basket, numbers: dict[int, int], model: Model) -> tuple[Rule, ...]:
    """One for each run of neighbouring branches that do the same."""
    edges = sigmoid(np.array(node.edges)).tolist() if node.router == "score" else node.edges
    bounds = [None, *edges, None]

    def action(band: int) -> object:
        choice = _first_choice(node.branches[band])
        return set(choice.basket), choice.then

    rules = []
    for _, run in groupby(range(len(node.branches)), action):
        bands = list(run)
        branches = [node.branches[band] for band in bands]
        busiest = max(branches, key=lambda branch: branch.share)
        choice = _first_choice(busiest)
        rules.append(
            Rule(
                above=bounds[bands[0]],
                up_to=bounds[bands[-1] + 1],
                share=sum(branch.share for branch in branches),
                buy=_names(choice.basket, model),
                cost=(model.prices.cost(held + choice.basket) - model.prices.cost(held)) / UNIT,
                fallbacks=tuple(_names(spare.basket, model) for spare in busiest.choices[1:]),
                then=None if choice.then is None else numbers[choice.then],
            )
        )
    return tuple(rules)


def _first_choice(branch: Branch) -> Choice:
    return branch.choices[0] if branch.choices else Choice((), 0.0)


def _names(basket: Basket, model: Model) -> Names:
    return tuple(model.spec.products[product].name for product in basket)
