"""The settings of one `evaluate` run: which methods are compared, on which splits, and at which budgets.

A method is a way of choosing which products (paid data) to buy. A sweep tests each method at a series of values of one
of the budget's three limits: the average spend, the spend per record, or the number of products.
"""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.config.names import name_key
from cate_spark.config.sections import Budget, Product
from cate_spark.config.spec import Spec
from cate_spark.data.prices import Prices
from cate_spark.errors import ConfigError, did_you_mean, listing
from cate_spark.evaluation.methods import METHODS
from cate_spark.evaluation.results import Sweep
from cate_spark.selection import SELECTORS

_MOST_SPLITS = 100

_BILL_SHARES = (0.05, 0.1, 0.15, 0.2, 0.25, 0.3, 0.4, 0.5, 0.7, 1.0)  # of a record's highest possible bill
_PRODUCT_COUNTS = (1, 2, 3, 4, 6, 9, 12, 16, 24, 32, 48, 64)


@dataclass(frozen=True)
class Experiment:
    """The flags of `evaluate`, and two settings of the nights. Making one raises a ConfigError for a wrong flag."""

    methods: tuple[str, ...]
    sweeps: tuple[Sweep, ...] = ("average", "max_products")
    splits: int = 3
    test_share: float = 0.2
    date_column: str | None = None  # for splits out of time
    random_prices: bool = False
    records_per_year: int | None = None
    explore_share: float = 0.0  # of the records, which are chosen at random to buy everything
    nightly_cap: int | None = None  # in millionths

    def __post_init__(self) -> None:
        _refuse_unknown_names("--methods", self.methods, dict.fromkeys([*METHODS, *SELECTORS]))
        _refuse_unknown_names("--sweep", self.sweeps, [sweep for sweep in get_args(Sweep) if sweep != "none"])
        if not 1 <= self.splits <= _MOST_SPLITS:
            raise ConfigError(f"--splits must be from 1 to {_MOST_SPLITS} (it is {self.splits}).")
        if not 0 < self.test_share < 1:
            raise ConfigError(
                f"--test-share must be between 0 and 1, such as 0.2 (it is {self.test_share:g})."
            )

    def resolve(self, spec: Spec, columns: Collection[str]) -> Spec:
        """Returns the config to test. Its default price for unlisted columns applies to `columns`, except the date."""
        date = self.date_column and name_key(self.date_column)
        spec = spec.resolve(name for name in columns if name_key(name) != date)
        return _with_random_prices(spec) if self.random_prices else spec

    def budgets(self, spec: Spec) -> Iterator[tuple[Sweep, Budget]]:
        """Yields the configured budget, and then each sweep's budgets, which vary one limit and keep the other two."""
        yield "none", spec.budget
        kept = spec.budget
        if kept.max_products == "auto":
            kept = replace(kept, max_products=None)
        for sweep in self.sweeps:
            for limit in _limits(sweep, Prices.of(spec)):
                yield sweep, replace(kept, **{sweep: limit})


def stated_limit(budget: Budget, sweep: Sweep) -> float | None:
    """Returns the swept limit or, with no sweep, the first limit that is set, or None. Money is in currency units."""
    for key in ("average", "per_record", "max_products") if sweep == "none" else (sweep,):
        if isinstance(limit := getattr(budget, key), int):
            return limit if key == "max_products" else limit / UNIT
    return None


def _with_random_prices(spec: Spec) -> Spec:
    """Returns the spec with prices uniform between 0 and 1 and no fees, as in the CATE paper (Das et al. 2021)."""
    prices = np.random.default_rng(spec.seed).integers(1, UNIT, len(spec.products)).tolist()
    products = (
        Product(p.name, price, p.columns, None, p.required_for)
        for p, price in zip(spec.products, prices, strict=True)
    )
    return replace(spec, products=tuple(products), fees={}, backups=())


def _limits(sweep: Sweep, prices: Prices) -> list[int]:
    """Returns the values that a sweep tries, in rising order: counts of products, or millionths of a currency unit."""
    if sweep == "max_products":
        return sorted({min(count, len(prices)) for count in _PRODUCT_COUNTS})
    bill = prices.cost(range(len(prices)))
    if sweep == "average" and prices.budget.per_record is not None:
        bill = min(bill, prices.budget.per_record)
    return sorted({round(share * bill) for share in _BILL_SHARES})


def _refuse_unknown_names(flag: str, names: Collection[str], known: Collection[str]) -> None:
    for name in names:
        if name not in known:
            hint = did_you_mean(name, known)
            raise ConfigError(f"{flag}: {name!r} is unknown.{hint} Choose from {listing(known, 30)}.")
