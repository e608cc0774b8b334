"""The policy, which says what data to buy for whom. Training produces one, and `decide` applies it.

A policy has a plan for each cluster of records, and a plan is a small tree. A node sends a record down a branch, which
lists choices, best first. A choice is a basket to buy: a set of products (groups of priced columns). A gain is the
expected reduction in loss, exposure is a record's amount at stake, and spend is in millionths of the currency.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints, distinct_columns
from cate_spark.policy.segments import Segments

Basket = tuple[int, ...]  # products, the most useful first

STOP = 0  # in a FlatPolicy, the choice to buy nothing more, which comes last in every branch
END = -1  # in `FlatPolicy.then`, for a choice that no node follows


@dataclass(frozen=True)
class Policy:
    """A purchase policy: one plan for each cluster, or a single plan for all of them."""

    plans: tuple[Plan, ...]
    shares: tuple[float, ...]  # of the training records, per plan
    unit: str = "bits"  # of the gains

    @property
    def spend(self) -> float:
        """The expected spend on a record, in millionths."""
        return float(np.dot(self.shares, [plan.spend for plan in self.plans]))

    @property
    def gain(self) -> float:
        """The expected reduction in a record's loss, in `unit`."""
        return float(np.dot(self.shares, [plan.gain for plan in self.plans]))

    def plan_of(self, cluster: int) -> Plan:
        return self.plans[cluster if len(self.plans) > 1 else 0]

    @cached_property
    def flat(self) -> FlatPolicy:
        return FlatPolicy.of(self)


@dataclass(frozen=True)
class Plan:
    """The tree of purchases for one cluster, with its expected spend and gain."""

    nodes: tuple[Node, ...]  # the root first
    spend: float  # expected, per record, in millionths
    gain: float
    picks: tuple[Pick, ...] = ()
    pooled: bool = False  # learnt from all clusters together

    @classmethod
    def fixed(cls, basket: Basket, spend: float, gain: float = 0.0) -> Plan:
        """Returns the plan that buys the same basket for everyone."""
        return cls((Node((Branch((Choice(basket, gain),)),)),), spend, gain)

    @property
    def first_basket(self) -> Basket:
        """What is bought first, in a plan whose root has one branch."""
        choices = self.nodes[0].branches[0].choices
        return choices[0].basket if choices else ()


@dataclass(frozen=True)
class Node:
    """A split. A record takes branch i when i of the `edges` lie below the value that `router` names.

    With the router "segment", a record takes the branch whose number is that of its leaf in `segments`.
    The score uses only the free columns and the baskets on the path here, even if the record has bought more.
    """

    branches: tuple[Branch, ...]
    router: Literal["everyone", "score", "exposure", "price", "segment"] = "everyone"
    edges: tuple[float, ...] = ()
    product: int | None = None  # with the router "price", the product whose price is compared
    expected_prices: tuple[int, ...] = ()  # [product], for records reaching this node, if prices vary
    segments: Segments | None = None


@dataclass(frozen=True)
class Branch:
    """A ranked list of choices. A record takes the first one that is allowed for it, or stops buying if none is."""

    choices: tuple[Choice, ...] = ()
    share: float = 1.0  # of the plan's training records that came this way


@dataclass(frozen=True)
class Choice:
    """A basket to buy. Once its data has arrived, the record goes on to node `then` of the same plan, or stops."""

    basket: Basket
    gain: float  # expected, in the policy's unit, per record (per unit of exposure, where there is one)
    then: int | None = None


@dataclass(frozen=True)
class Pick:
    """The explanation of one product in a basket: its gain when it was added, and the columns that gave that gain."""

    product: int
    gain: float
    columns: tuple[tuple[int, float], ...] = ()


@dataclass(frozen=True, eq=False)
class FlatPolicy:
    """A policy as arrays, for fast routing. Its nodes, branches and choices are numbered across all plans."""

    nodes: tuple[Node, ...]
    roots: Ints  # [plan]
    first_branch: Ints  # [node]
    choices: Ints  # [preference, branch], padded with STOP
    products: Ints  # those that some choice buys
    ranks: Ints  # [one of `products`, choice]: its place in the basket from 1, or 0
    gains: Floats  # [choice]
    then: Ints  # [choice]

    @classmethod
    def of(cls, policy: Policy) -> FlatPolicy:
        nodes: list[Node] = []
        branches: list[range] = []
        roots, first_branch = [], []
        choices, then = [Choice((), 0.0)], [END]
        for plan in policy.plans:
            roots.append(len(nodes))
            nodes += plan.nodes
            for node in plan.nodes:
                first_branch.append(len(branches))
                for branch in node.branches:
                    branches.append(range(len(choices), len(choices) + len(branch.choices)))
                    choices += branch.choices
                    then += [END if c.then is None else roots[-1] + c.then for c in branch.choices]

        padded = np.full((max(map(len, branches)) + 1, len(branches)), STOP)
        for index, numbers in enumerate(branches):
            padded[: len(numbers), index] = numbers
        products = sorted({product for choice in choices for product in choice.basket})
        row_of = {product: row for row, product in enumerate(products)}
        ranks = np.zeros((len(products), len(choices)), np.int16)
        for index, choice in enumerate(choices):
            for rank, product in enumerate(choice.basket, 1):
                ranks[row_of[product], index] = rank
        return cls(
            nodes=tuple(nodes),
            roots=np.array(roots),
            first_branch=np.array(first_branch),
            choices=padded,
            products=np.array(products, np.intp),
            ranks=ranks,
            gains=np.array([choice.gain for choice in choices]),
            then=np.array(then),
        )


def by_basket(held: Flags) -> Iterator[tuple[Basket, Ints]]:
    """Yields each distinct basket in the [product, record] mask, and the indices of the records with exactly it."""
    patterns, pattern_of = distinct_columns(held)
    for number, pattern in enumerate(patterns):
        yield tuple(np.flatnonzero(pattern).tolist()), np.flatnonzero(pattern_of == number)
