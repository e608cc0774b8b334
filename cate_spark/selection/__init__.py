"""The registry of selectors. Each is a module that proposes which paid products to buy for a group of records."""

from __future__ import annotations

from importlib import import_module
from typing import Any, Protocol, cast

from cate_spark.config.sections import Method
from cate_spark.data.prices import Prices
from cate_spark.selection.interface import Frontier, SelectorInput

SELECTORS = {
    "cate": "cate_spark.selection.cate",
    "ensemble": "cate_spark.selection.ensemble.selector",
    "waterfall": "cate_spark.selection.waterfall.planner",
    "borderline": "cate_spark.selection.borderline",
    "fixed": "cate_spark.selection.fixed",
}


class Selector(Protocol):
    """The attributes that a selector's module must define. An optional `check(spec, classes)` may refuse a label."""

    Options: type  # a frozen dataclass with defaults, whose fields are the config's keys
    PER_CLUSTER: bool  # run in each cluster's pandas UDF, or once on the driver with out-of-fold predictions
    SAMPLE_ROWS: int  # how many sampled records it needs of each cluster

    def select(self, inputs: SelectorInput, prices: Prices, options: Any) -> Frontier:
        """Returns the alternative purchase plans for one group of records."""


def selector_named(name: str) -> Selector:
    """Returns a selector's module, importing it only now."""
    return cast(Selector, import_module(SELECTORS[name]))


def select(method: Method, inputs: SelectorInput, prices: Prices) -> Frontier:
    """Returns the configured selector's `Frontier`: alternative purchase plans for one group of records."""
    selector = selector_named(method.name)
    return selector.select(inputs, prices, selector.Options(**method.options))
