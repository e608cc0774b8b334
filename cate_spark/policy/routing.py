"""Takes records through a policy's nodes. Planning and every kind of scoring share this one traversal."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.policy import END, STOP, FlatPolicy
from cate_spark.policy.record_state import HELD, OPEN, RecordState, is_blocked
from cate_spark.spec.quotes import Quotes

Scores = Callable[[Ints, Flags], Floats]  # the routing scores of some records, from just these products


@dataclass(frozen=True, eq=False)
class Route:
    """Where the policy took each record."""

    path: Flags  # [product, record]: the baskets passed, all of them held
    halted_at: Ints  # [record]: the first choice not fully held, or STOP
    passed_over: Flags  # [product, record]: preferred, but blocked
    deviated: Flags  # [record]: whether a first choice was not allowed
    visits: list[tuple[Ints, Ints]]  # for each step, its records and the branch that each took


def route(
    policy: FlatPolicy,
    quotes: Quotes,
    segment: Ints,
    exposure: Floats,
    scores: Scores,
    state: RecordState | None,
) -> Route:
    """With no `state`, every record gets each of its first choices at once."""
    path = np.zeros((len(quotes.price), len(segment)), bool)
    taken = Route(path, np.full(len(segment), STOP), np.zeros_like(path), np.zeros(len(segment), bool), [])
    records = np.arange(len(segment))
    nodes = policy.roots[segment if len(policy.roots) > 1 else np.zeros_like(segment)]
    while len(records):
        position = exposure[records]
        for number, node in enumerate(policy.nodes):
            if node.product is not None and (here := nodes == number).any():
                position[here] = quotes.at(node.product, records[here])[0]
        if (by_score := np.array([node.router == "score" for node in policy.nodes])[nodes]).any():
            position[by_score] = scores(records[by_score], path.take(records[by_score], axis=1))
        if (settled := np.isnan(position)).any():
            records, nodes, position = records[~settled], nodes[~settled], position[~settled]
        branches = _branches(policy, nodes, position)
        taken.visits.append((records, branches))

        choices = policy.choices[0, branches]
        baskets, halted = policy.ranks.take(choices, axis=1) > 0, np.zeros(len(records), bool)
        if state:
            standing = state.standing[policy.products].take(records, axis=1)
            _mark(taken.passed_over, policy.products, records, baskets & is_blocked(standing))
            preferred, choices = choices, _choose(policy, state, standing, records, branches)
            taken.deviated[records[choices != preferred]] = True
            baskets = policy.ranks.take(choices, axis=1) > 0
            halted = (baskets & (standing != HELD)).any(axis=0)
        taken.halted_at[records[halted]] = choices[halted]
        _mark(path, policy.products, records, baskets & ~halted)
        goes_on = ~halted & (policy.then[choices] != END)
        records, nodes = records[goes_on], policy.then[choices[goes_on]]
    return taken


def _branches(policy: FlatPolicy, nodes: Ints, position: Floats) -> Ints:
    branches = policy.first_branch[nodes]
    for node in np.flatnonzero(np.bincount(nodes)):
        if edges := policy.nodes[node].edges:
            here = nodes == node
            branches[here] += np.searchsorted(edges, position[here])
    return branches


def _mark(flags: Flags, products: Ints, records: Ints, marks: Flags) -> None:
    for product, row in zip(products, marks, strict=True):
        flags[product, records[row]] = True


def _choose(policy: FlatPolicy, state: RecordState, standing: Ints, records: Ints, branches: Ints) -> Ints:
    """A choice already ordered in this review period wins; otherwise the first that is allowed."""
    state = replace(state, quotes=state.quotes.only(policy.products))
    booked = state.booked[policy.products].take(records, axis=1)
    blocked, is_open = is_blocked(standing), standing == OPEN
    unordered = is_open | (blocked & ~booked)
    chosen = np.full(len(records), -1)

    undecided = np.flatnonzero(booked.any(axis=0))
    for preference, choices in enumerate(policy.choices):
        choice = choices[branches[undecided]]
        basket = policy.ranks.take(choice, axis=1) > 0
        wins = ~(basket & unordered.take(undecided, axis=1)).any(axis=0)
        if preference:
            wins &= (basket & booked.take(undecided, axis=1)).any(axis=0)
        chosen[undecided[wins]] = choice[wins]
        undecided = undecided[~wins & (choice != STOP)]

    undecided = np.flatnonzero(chosen < 0)
    for choices in policy.choices:
        if not len(undecided):
            break
        choice = choices[branches[undecided]]
        basket = policy.ranks.take(choice, axis=1) > 0
        new = basket & is_open.take(undecided, axis=1)
        allowed = ~(basket & blocked.take(undecided, axis=1)).any(axis=0)
        allowed &= state.has_room(new, records[undecided])
        allowed &= (state.rounds_left[records[undecided]] > 0) | ~new.any(axis=0)
        chosen[undecided[allowed]] = choice[allowed]
        undecided = undecided[~allowed]
    return chosen
