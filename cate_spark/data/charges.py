"""What the records of a history would be charged for products, where that differs from record to record.

A price may depend on a column. A no-hit (an order that returns no data) may cost less, and is followed by an order of
the product's backup, a second source of the same columns. The products and their backups are the "orderables".
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cate_spark.arrays import Flags, Floats, Ints
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import EncodedBatch
from cate_spark.data.prices import Prices, Quotes
from cate_spark.data.sample import Sample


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
