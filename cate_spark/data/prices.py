"""The prices of products (priced data): `Prices` for planning what a group buys, and `Quotes` for billing each record.

Money is in millionths of the currency. A basket is a set of products. A fee is shared by several products, and a record
pays it once. A price may depend on a column. A no-hit (an order that returns no data) may cost less, and is followed by
an order of the product's backup, a second source of its columns. The "orderables" are the products, then their backups.
"""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.sections import Budget
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.sample import Sample

NO_FEE = -1


@dataclass(frozen=True, eq=False)
class Prices:
    """A price list for a group of records, which also says which baskets the per-record budget allows."""

    price: Ints  # [product]: the most that an order can cost, which the per-record budget must cover
    expected: Ints  # [product]: what it costs in the end, on average
    fee_of: Ints  # [product], an index into `fees`, or NO_FEE
    fees: Ints
    budget: Budget
    required_for: Flags  # [product, decision]: whether a record must have bought it to get that decision
    spec: Spec

    @classmethod
    def of(cls, spec: Spec) -> Prices:
        """Returns a list with each product at its highest price. `prices_among` adapts it to a group of records."""
        labels, price = spec.bands.labels if spec.bands else (), [max(p.prices) for p in spec.products]
        required_for = [[label in product.required_bands for label in labels] for product in spec.products]
        return cls(
            price=np.array(price, np.int64),
            expected=np.array(price, np.int64),
            fee_of=_fee_index_by_orderable(spec)[: len(price)],
            fees=np.array(list(spec.fees.values()), np.int64),
            budget=spec.budget,
            required_for=np.array(required_for, bool).reshape(len(spec.products), len(labels)),
            spec=spec,
        )

    def __len__(self) -> int:
        return len(self.price)

    @property
    def fee(self) -> Ints:
        """The amount of each product's shared fee, or zero if it has none."""
        return np.append(self.fees, 0)[self.fee_of]

    @property
    def max_products(self) -> int:
        limit = self.budget.max_products
        return limit if isinstance(limit, int) else len(self)

    @cached_property
    def reserved(self) -> frozenset[int]:
        """The products that some decision requires. Every basket must leave room for them in the budget."""
        return frozenset(np.flatnonzero(self.required_for.any(axis=1)).tolist())

    @cached_property
    def varies(self) -> bool:
        """Whether two records can be charged differently for one product."""
        return any(p.price_by or p.no_hit_price is not None or p.backs_up for p in self.spec.orderable)

    @cached_property
    def no_hit_price(self) -> Ints:
        """The most that each orderable costs when it returns no data."""
        own = (max(p.prices) if p.no_hit_price is None else p.no_hit_price for p in self.spec.orderable)
        return np.fromiter(own, np.int64)

    def quotes(self, levels: Ints | None = None) -> Quotes:
        """Returns each record's prices. `levels` has a row of price indices for each orderable priced by a column."""
        if levels is None:
            return self._quotes_at_list_price
        price = self._quotes_at_list_price.price.repeat(levels.shape[1], axis=1)
        varying = (number for number, product in enumerate(self.spec.orderable) if product.price_by)
        for product, own in zip(varying, levels, strict=True):
            price[product] = np.array(self.spec.orderable[product].prices)[own]
        return replace(self._quotes_at_list_price, price=price)

    def cost(self, basket: Collection[int]) -> int:
        """Returns the expected cost of a basket, fees included."""
        return self._sum_with_fees(self.expected, basket)

    def allows(self, basket: Collection[int]) -> bool:
        """Returns whether the budget lets one record buy the whole basket, besides the reserved products."""
        basket, limit = self.reserved.union(basket), self.budget.per_record
        is_affordable = limit is None or self._sum_with_fees(self.price, basket) <= limit
        return is_affordable and len(basket) <= self.max_products

    def extra_costs(self, basket: Collection[int]) -> Ints:
        """Returns what each product would add to this basket's expected cost."""
        return self.expected + self._unpaid_fee_by_product(basket)

    def has_room(self, basket: Collection[int]) -> Flags:
        """Returns, for each product, whether one record may buy it on top of this basket."""
        basket = self.reserved.union(basket)
        limit = np.inf if self.budget.per_record is None else self.budget.per_record
        booked = self._sum_with_fees(self.price, basket) + self.price + self._unpaid_fee_by_product(basket)
        room = (booked <= limit) & (len(basket) < self.max_products)
        room[list(self.reserved)] = True
        return room

    def bill(self, bought: Flags) -> Ints:
        """Returns each record's expected bill for these purchases, which are given as [product, record]."""
        return Quotes(self.expected[:, None], self.fee_of[:, None], self.fees).bill(bought)

    @cached_property
    def _quotes_at_list_price(self) -> Quotes:
        price = np.array([product.price for product in self.spec.orderable], np.int64)
        return Quotes(price[:, None], _fee_index_by_orderable(self.spec)[:, None], self.fees)

    def _sum_with_fees(self, amounts: Ints, basket: Collection[int]) -> int:
        products = np.fromiter(basket, np.intp, len(basket))
        fees = list(set(self.fee_of[products].tolist()) - {NO_FEE})
        return int(amounts[products].sum() + self.fees[fees].sum())

    def _unpaid_fee_by_product(self, basket: Collection[int]) -> Ints:
        return self.fee * ~np.isin(self.fee_of, self.fee_of[list(basket)])


@dataclass(frozen=True, eq=False)
class Quotes:
    """A table of each record's price for each product. If all records pay alike, it has a single column."""

    price: Ints  # [product, record]
    fee_of: Ints  # [product, record], an index into `fees`, or NO_FEE
    fees: Ints

    def take(self, records: Ints | slice) -> Quotes:
        price = self.price if self.price.shape[1] == 1 else self.price[:, records]
        fee_of = self.fee_of if self.fee_of.shape[1] == 1 else self.fee_of[:, records]
        return Quotes(price, fee_of, self.fees)

    def only(self, products: Ints | slice) -> Quotes:
        return replace(self, price=self.price[products], fee_of=self.fee_of[products])

    def at(self, products: Ints | int, records: Ints) -> tuple[Ints, Ints]:
        """Returns the price and the fee's index for each pair of a product and a record."""
        price, fee = (each[products, records * (each.shape[1] > 1)] for each in (self.price, self.fee_of))
        return price, fee

    def fees_due(self, bought: Flags) -> Flags:
        """Returns which fees these purchases incur, as [fee, record] from [product, record]."""
        due = np.zeros((len(self.fees), bought.shape[1]), bool)
        for fee in range(len(self.fees)):
            sharing = (names_it := self.fee_of == fee).any(axis=1)
            due[fee] = (bought[sharing] & names_it[sharing]).any(axis=0)
        return due

    def bill(self, bought: Flags, fees_paid: Flags | None = None) -> Ints:
        """Returns each record's bill for purchases given as [product, record], less the fees already paid."""
        due = self.fees_due(bought) if fees_paid is None else self.fees_due(bought) & ~fees_paid
        prices = np.einsum("pr,pr->r", np.broadcast_to(self.price, bought.shape), bought)
        return prices + np.einsum("f,fr->r", self.fees, due)


def charges(prices: Prices, batch: EncodedBatch, bought: Flags) -> Ints:
    """Returns each record's bill for these purchases, which are given as [product, record]."""
    if not prices.varies:
        return prices.bill(bought)
    quotes, ordered = _orders(prices, batch)
    return quotes.bill(ordered & bought[prices.spec.primary_of])


def prices_for(spec: Spec, sample: Sample) -> Prices:
    """Returns each product's highest price and mean charge over the whole training sample."""
    return prices_among(Prices.of(spec), sample.batch, sample.weights)


def prices_among(prices: Prices, batch: EncodedBatch, weights: Floats) -> Prices:
    """Returns `prices` with each product's highest price and mean charge among these records, if prices vary."""
    if not (prices.varies and weights.any()):
        return prices
    quotes, ordered = _orders(prices, batch)
    amounts = quotes.price.astype(float)
    amounts[len(prices) :] += np.append(quotes.fees, 0)[quotes.fee_of[len(prices) :]]
    expected = np.bincount(prices.spec.primary_of, np.average(amounts * ordered, axis=1, weights=weights))
    booked = prices.quotes(batch.price_levels).only(slice(len(prices))).take(np.flatnonzero(weights))
    return replace(prices, price=booked.price.max(axis=1), expected=expected.round().astype(np.int64))


def _orders(prices: Prices, batch: EncodedBatch) -> tuple[Quotes, Flags]:
    """Returns what each orderable would charge, and whether it would be ordered, had every product been bought.

    Both are [orderable, record]. A backup with no answer in the history is assumed to return data.
    """
    quotes, no_hit = prices.quotes(batch.price_levels), batch.answered_no_hit.copy()
    no_hit[: len(prices)] |= batch.without_data
    ordered = np.ones_like(no_hit)
    for product, chain in prices.spec.backup_chains.items():
        for earlier, backup in zip((product, *chain), chain, strict=False):
            ordered[backup] = ordered[earlier] & no_hit[earlier]
    price = np.where(no_hit, np.minimum(quotes.price, prices.no_hit_price[:, None]), quotes.price)
    return replace(quotes, price=price), ordered


def _fee_index_by_orderable(spec: Spec) -> Ints:
    names = list(spec.fees)
    return np.array([names.index(p.fee) if p.fee else NO_FEE for p in spec.orderable], np.intp)
