"""What each record of a batch pays for each product, shared fees included.

What baskets of products cost a group of records, shared fees included, and which of them the limits allow.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.config.spec import Budget, Spec


@dataclass(frozen=True, eq=False)
class Prices:
    price: Ints  # [product]: the most that an order books, which the per-record limits must allow
    expected: Ints  # [product]: what it costs in the end, on average
    fee_of: Ints  # [product], an index into `fees`, or NO_FEE
    fees: Ints
    budget: Budget
    required_for: Flags  # [product, band]
    spec: Spec

    @classmethod
    def of(cls, spec: Spec) -> Prices:
        """For the dearest record. `features.charges` gives those of a group of records."""
        labels, price = spec.bands.labels if spec.bands else (), [max(p.prices) for p in spec.products]
        required_for = [[label in product.required_for for label in labels] for product in spec.products]
        return cls(
            price=np.array(price, np.int64),
            expected=np.array(price, np.int64),
            fee_of=_fee_numbers(spec)[: len(price)],
            fees=np.array(list(spec.fees.values()), np.int64),
            budget=spec.budget,
            required_for=np.array(required_for, bool).reshape(len(spec.products), len(labels)),
            spec=spec,
        )

    def __len__(self) -> int:
        return len(self.price)

    @property
    def fee(self) -> Ints:
        """[product]: the fee that each product names, or zero."""
        return np.append(self.fees, 0)[self.fee_of]

    @property
    def max_products(self) -> int:
        limit = self.budget.max_products
        return limit if isinstance(limit, int) else len(self)

    @cached_property
    def reserved(self) -> frozenset[int]:
        """The products that some decision requires. A plan leaves room for them under the per-record limits."""
        return frozenset(np.flatnonzero(self.required_for.any(axis=1)).tolist())

    @cached_property
    def varies(self) -> bool:
        """Whether two records can be charged differently for one product."""
        return any(p.price_by or p.no_hit_price is not None or p.backs_up for p in self.spec.orderable)

    @cached_property
    def no_hit_price(self) -> Ints:
        """[orderable]: the most that a no-hit costs."""
        own = (max(p.prices) if p.no_hit_price is None else p.no_hit_price for p in self.spec.orderable)
        return np.fromiter(own, np.int64)

    def quotes(self, levels: Ints | None = None) -> Quotes:
        """For all that is orderable, from a batch's `price_levels`."""
        if levels is None:
            return self._list_quotes
        price = self._list_quotes.price.repeat(levels.shape[1], axis=1)
        varying = (number for number, product in enumerate(self.spec.orderable) if product.price_by)
        for product, own in zip(varying, levels, strict=True):
            price[product] = np.array(self.spec.orderable[product].prices)[own]
        return replace(self._list_quotes, price=price)

    def cost(self, basket: Collection[int]) -> int:
        """Expected."""
        return self._total(self.expected, basket)

    def allows(self, basket: Collection[int]) -> bool:
        """Whether one record may buy all of this."""
        basket, limit = self.reserved.union(basket), self.budget.per_record
        return len(basket) <= self.max_products and (
            limit is None or self._total(self.price, basket) <= limit
        )

    def extra_costs(self, basket: Collection[int]) -> Ints:
        """[product]: what each would add to this basket's cost."""
        return self.expected + self._unpaid_fee(basket)

    def has_room(self, basket: Collection[int]) -> Flags:
        """[product]: whether one record may buy each on top of this basket."""
        basket = self.reserved.union(basket)
        limit = np.inf if self.budget.per_record is None else self.budget.per_record
        booked = self._total(self.price, basket) + self.price + self._unpaid_fee(basket)
        room = (booked <= limit) & (len(basket) < self.max_products)
        room[list(self.reserved)] = True
        return room

    def bill(self, bought: Flags) -> Ints:
        """Each record's expected bill for [product, record] purchases."""
        return Quotes(self.expected[:, None], self.fee_of[:, None], self.fees).bill(bought)

    @cached_property
    def _list_quotes(self) -> Quotes:
        price = np.array([product.price for product in self.spec.orderable], np.int64)
        return Quotes(price[:, None], _fee_numbers(self.spec)[:, None], self.fees)

    def _total(self, amounts: Ints, basket: Collection[int]) -> int:
        products = np.fromiter(basket, np.intp, len(basket))
        fees = list(set(self.fee_of[products].tolist()) - {NO_FEE})
        return int(amounts[products].sum() + self.fees[fees].sum())

    def _unpaid_fee(self, basket: Collection[int]) -> Ints:
        return self.fee * ~np.isin(self.fee_of, self.fee_of[list(basket)])


def _fee_numbers(spec: Spec) -> Ints:
    names = list(spec.fees)
    return np.array([names.index(p.fee) if p.fee else NO_FEE for p in spec.orderable], np.intp)


NO_FEE = -1


@dataclass(frozen=True, eq=False)
class Quotes:
    """Where all records pay alike, an array has one column, which stands for them all."""

    price: Ints  # [product, record]
    fee_of: Ints  # [product, record], an index into `fees`, or NO_FEE
    fees: Ints

    def take(self, records: Ints | slice) -> Quotes:
        price, fee_of = (
            each if each.shape[1] == 1 else each[:, records] for each in (self.price, self.fee_of)
        )
        return Quotes(price, fee_of, self.fees)

    def only(self, products: Ints | slice) -> Quotes:
        return replace(self, price=self.price[products], fee_of=self.fee_of[products])

    def at(self, products: Ints | int, records: Ints) -> tuple[Ints, Ints]:
        """The price and the fee's index, for each pair of a product and a record."""
        return (
            self.price[products, records * (self.price.shape[1] > 1)],
            self.fee_of[products, records * (self.fee_of.shape[1] > 1)],
        )

    def fees_due(self, bought: Flags) -> Flags:
        """[fee, record] from [product, record]."""
        due = np.zeros((len(self.fees), bought.shape[1]), bool)
        for fee in range(len(self.fees)):
            sharing = (names_it := self.fee_of == fee).any(axis=1)
            due[fee] = (bought[sharing] & names_it[sharing]).any(axis=0)
        return due

    def bill(self, bought: Flags, fees_paid: Flags | None = None) -> Ints:
        """Each record's bill for [product, record] purchases."""
        due = self.fees_due(bought) if fees_paid is None else self.fees_due(bought) & ~fees_paid
        prices = np.einsum("pr,pr->r", np.broadcast_to(self.price, bought.shape), bought)
        return prices + np.einsum("f,fr->r", self.fees, due)
