"""What each record of a batch pays for each product, shared fees included."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from cate_spark.arrays import Flags, Ints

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
