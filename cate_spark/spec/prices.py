"""What baskets of products cost, shared fees included."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Ints
from cate_spark.spec import Budget, Spec

NO_FEE = -1


@dataclass(frozen=True, eq=False)
class Prices:
    price: Ints  # [product]
    fee_of: Ints  # [product], an index into `fees`, or NO_FEE
    fees: Ints
    budget: Budget
    required_for: Flags  # [product, band]

    @classmethod
    def of(cls, spec: Spec) -> Prices:
        fee_names, labels = list(spec.fees), spec.bands.labels if spec.bands else ()
        required_for = [[label in product.required_for for label in labels] for product in spec.products]
        return cls(
            price=np.array([product.price for product in spec.products], np.int64),
            fee_of=np.array([fee_names.index(p.fee) if p.fee else NO_FEE for p in spec.products], np.intp),
            fees=np.array(list(spec.fees.values()), np.int64),
            budget=spec.budget,
            required_for=np.array(required_for, bool).reshape(len(spec.products), len(labels)),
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

    def cost(self, basket: Collection[int]) -> int:
        products = np.fromiter(basket, np.intp, len(basket))
        fees = list(set(self.fee_of[products].tolist()) - {NO_FEE})
        return int(self.price[products].sum() + self.fees[fees].sum())

    def allows(self, basket: Collection[int]) -> bool:
        """Whether one record may buy all of this."""
        basket, limit = self.reserved.union(basket), self.budget.per_record
        return len(basket) <= self.max_products and (limit is None or self.cost(basket) <= limit)

    def extra_costs(self, basket: Collection[int]) -> Ints:
        """[product]: what each would add to this basket's cost."""
        return self.price + self.fee * ~np.isin(self.fee_of, self.fee_of[list(basket)])

    def has_room(self, basket: Collection[int]) -> Flags:
        """[product]: whether one record may buy each on top of this basket."""
        basket = self.reserved.union(basket)
        limit = np.inf if self.budget.per_record is None else self.budget.per_record
        room = (self.cost(basket) + self.extra_costs(basket) <= limit) & (len(basket) < self.max_products)
        room[list(self.reserved)] = True
        return room

    def fees_due(self, bought: Flags) -> Flags:
        """[fee, record] from [product, record]."""
        due = [bought[self.fee_of == fee].any(axis=0) for fee in range(len(self.fees))]
        return np.array(due, bool).reshape(len(self.fees), bought.shape[1])

    def bill(self, bought: Flags, fees_paid: Flags | None = None) -> Ints:
        """Each record's bill for [product, record] purchases."""
        due = self.fees_due(bought) if fees_paid is None else self.fees_due(bought) & ~fees_paid
        return np.einsum("p,pr->r", self.price, bought) + np.einsum("f,fr->r", self.fees, due)
