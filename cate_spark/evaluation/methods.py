"""The ways of buying data that `evaluate` can compare. Each is the user's config (a Spec) with some keys changed.

A basket is a set of products (paid data) that are bought together, and a selector is the algorithm that picks them.
CATE (Das, Iyer and Natarajan 2021) picks a basket per cluster of records. `fill` says how unbought data is imputed.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from cate_spark.config.sections import Budget, Method
from cate_spark.config.spec import Spec

ADAPT_LIN = "adapt_lin"
_RANDOM_DRAWS = 10


@dataclass(frozen=True)
class Baseline:
    """One method that `--methods` can name."""

    description: str
    specs: Callable[[Spec], list[Spec]]  # turns the user's spec into those to test; results are averaged
    takes_budget: bool = True
    is_papers: bool = False  # whether it is one of the CATE paper's methods


def _selector(name: str, **overrides: Any) -> Callable[[Spec], list[Spec]]:
    """Returns a `Baseline.specs` function that sets this selector. A spec that already uses it keeps its options."""

    def specs(spec: Spec) -> list[Spec]:
        selector = spec.selector if spec.selector.name == name else Method(name)
        return [replace(spec, selector=selector, **overrides)]

    return specs


def _with_random_basket(spec: Spec, draw: int = 0) -> Spec:
    return replace(spec, selector=Method("fixed", {"basket": "random", "draw": draw}))


def nothing(spec: Spec) -> Spec:
    """Returns the spec that buys nothing."""
    return replace(_with_random_basket(spec), budget=Budget(max_products=0))


def everything(spec: Spec) -> Spec:
    """Returns the spec that buys every product."""
    return replace(_with_random_basket(spec), budget=Budget())


def best_fixed_basket(spec: Spec) -> Spec:
    """Returns the spec that buys the best single basket for everyone. With a zero or mean `fill`, that is `kbest`."""
    if not spec.has_money_losses:
        return METHODS["fixed" if spec.fill == "missing" else "kbest"].specs(spec)[0]
    # All pay the same, so an average budget is a per-record cap. Under a cap, only what pays for itself is bought.
    caps = [cap for cap in (spec.budget.per_record, spec.budget.average) if cap is not None]
    budget = Budget(min(caps, default=None), spec.budget.max_products)
    return replace(spec, selector=Method("fixed"), budget=budget)


METHODS = {
    "observed": Baseline("Buys nothing", lambda spec: [nothing(spec)], takes_budget=False),
    "everything": Baseline("Buys every product", lambda spec: [everything(spec)], takes_budget=False),
    "random": Baseline(
        "One random basket for everyone; the mean of ten draws",
        lambda spec: [_with_random_basket(spec, draw) for draw in range(_RANDOM_DRAWS)],
    ),
    "fixed": Baseline("The best one basket for everyone", _selector("fixed")),
    "kbest": Baseline("CATE's selector with a single cluster", _selector("cate", clusters=1), is_papers=True),
    "cate": Baseline("One basket for each cluster", _selector("cate"), is_papers=True),
    "cate_i": Baseline(
        "CATE, with the mean for what is not bought", _selector("cate", fill="mean"), is_papers=True
    ),
    ADAPT_LIN: Baseline("A linear gate between a cheap model and an SVM on everything", lambda spec: []),
    "ensemble": Baseline("One basket for each cluster, by a vote of five selectors", _selector("ensemble")),
    "borderline": Baseline("One basket, and a second near the cut-off", _selector("borderline", rounds=2)),
    "waterfall": Baseline("Buys more only where that could change the decision", _selector("waterfall")),
    "waterfall_1": Baseline("The waterfall in one round", _selector("waterfall", rounds=1)),
    "waterfall_2": Baseline("The waterfall in two rounds", _selector("waterfall", rounds=2)),
    "waterfall_3": Baseline("The waterfall in three rounds", _selector("waterfall", rounds=3)),
}


def baseline(name: str) -> Baseline:
    """Returns the entry of METHODS with this name, or else a method that runs the selector of that name."""
    return METHODS.get(name) or Baseline(f"The {name} selector", _selector(name))
