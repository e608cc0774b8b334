"""One record's adverse action reasons, as `model/reasons.py` gives them."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from cate_spark.data.column import FREE
from cate_spark.model.model import Model
from cate_spark.model.reasons import DECIMALS, factor_texts
from cate_spark.model.target import target_for
from cate_spark.online.record import Products

_STEPS = 10**DECIMALS


class RecordReasons:
    """A model's reason codes, prepared for one record at a time."""

    def __init__(self, model: Model) -> None:
        self._model, self._sign = model, 1 if model.spec.higher_is_worse else -1
        self._products = [column.product for column in model.encoder.columns]
        of_factors = factor_texts(model)
        self._texts = list(dict.fromkeys(of_factors))
        self._text_of = list(map(self._texts.index, of_factors))

    def ranked(self, contributions: Sequence[float], shown: Products, without_data: Products) -> list[str]:
        """Returns the reasons, the weightiest first, from each column's effect on the score."""
        with_data, sign = {FREE, *(shown - without_data)}, self._sign
        shortfalls = [
            (text, sign * effect)
            for text, product, effect in zip(self._text_of, self._products, contributions, strict=False)
            if product in with_data and effect == effect
        ]
        shortfalls += [self._of_no_hit(product, contributions) for product in sorted(shown & without_data)]
        totals: dict[int, float] = {}
        for text, shortfall in shortfalls:
            totals[text] = totals.get(text, 0.0) + shortfall
        ranking = sorted(
            [(-steps, text) for text, total in totals.items() if (steps := round(total * _STEPS)) > 0]
        )
        if ranking or not shortfalls:
            return [self._texts[text] for _, text in ranking]
        # If no reason has a positive total, the one with the largest single shortfall is named.
        text, largest = max(shortfalls, key=lambda pair: pair[1])
        return [self._texts[text]] if round(largest * _STEPS) > 0 else []

    def _of_no_hit(self, product: int, contributions: Sequence[float]) -> tuple[int, float]:
        own = [
            effect for effect, owner in zip(contributions, self._products, strict=True) if owner == product
        ]
        effect = target_for(self._model.spec).no_hit_contribution(self._model, product, np.array([own]))
        return self._text_of[len(self._products) + product], self._sign * float(np.nan_to_num(effect).sum())
