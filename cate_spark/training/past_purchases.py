"""What the history itself bought."""

from __future__ import annotations

import numpy as np

from cate_spark.features.charges import charges
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History
from cate_spark.model.card import PastPurchases
from cate_spark.spec.prices import Prices


def past_purchases(history: History, encoder: Encoder) -> PastPurchases | None:
    """Each row counts once, whatever its `weight`. Without a status column, every eligible row bought a product."""
    if history.spec.incumbent and history.spec.random_sample:  # then no other row was read
        return None
    parts = [(history.encode(encoder)[0], history.class_weights[history.labels])]
    if history.unlabelled_cells:
        others = history.encode_unlabelled(encoder)[0]
        parts.append((others, np.full(len(others), history.unlabelled / len(others))))
    prices, batches = Prices.of(history.spec), [batch for batch, _ in parts]
    held = np.hstack([batch.held for batch in batches])
    weights = np.concatenate([own for _, own in parts])
    spend = np.average(
        np.concatenate([charges(prices, batch, batch.held) for batch in batches]), weights=weights
    )
    return PastPurchases(float(spend.round(3)), tuple(np.average(held, axis=1, weights=weights).tolist()))
