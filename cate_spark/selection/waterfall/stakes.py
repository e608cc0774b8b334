"""What each sampled record stands to lose if it is decided on a given basket."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from cate_spark.arrays import Floats, Ints, sigmoid
from cate_spark.errors import ConfigError
from cate_spark.model.out_of_fold import OutOfFoldPredictions
from cate_spark.policy import Basket
from cate_spark.spec import Spec
from cate_spark.spec.money import UNIT
from cate_spark.spec.prices import Prices

Scores = Callable[[Basket], Floats]  # [record] log odds, if every record held this basket

_BLUR = 0.15  # in log odds
_LABEL_WEIGHT = 0.5
_LEAST_RETURN = 0.01  # of what the best basket gains per unit of the dearest one's cost


def check(spec: Spec, classes: int) -> None:
    if classes > 2:
        raise ConfigError(
            f"selector: {spec.selector.name} needs a label with two classes, but {spec.label!r} has "
            f"{classes}. Use selector: cate, or name the values that count as positive in label.positive."
        )


class Stakes:
    """Losses are per unit of exposure, and in units of `scale`, so that the currency cannot matter."""

    def __init__(self, spec: Spec, out_of_fold: OutOfFoldPredictions) -> None:
        self._predictions, self._decision = out_of_fold, spec.decision
        sample = out_of_fold.sample
        self.shares = sample.weights / len(sample)
        self.rarer_cases = int(np.bincount(sample.labels, minlength=2).min())
        self.exposure = sample.batch.exposure
        self._losses: dict[frozenset[int], Floats] = {}

        # The best prediction stands in for part of the label: it has the same mean, and far less noise.
        informed = sigmoid(self.out_of_fold(tuple(range(len(spec.products)))))
        self._outcome = _LABEL_WEIGHT * sample.labels + (1 - _LABEL_WEIGHT) * informed

        if decision := spec.decision:
            self.unit, self.scale = "money", decision.false_positive + decision.false_negative
            threshold_logit = decision.cutoff
        else:
            self.unit, self.scale = "bits", 1 / np.log(2)
            threshold_logit = float(self.shares @ sample.labels)
        self.threshold_logit = round(
            float(np.log(threshold_logit / (1 - threshold_logit))), 9
        )  # the log odds where most is in doubt

    def out_of_fold(self, basket: Basket) -> Floats:
        return self._predictions.predict(basket)[:, 0]

    def live(self, basket: Basket) -> Floats:
        """The scores of the classifier that will route at night. Remembered beside those out of fold."""
        out_of_fold, batch = self._predictions, self._predictions.sample.batch
        key = "live:" + ",".join(map(str, sorted(basket)))
        if key not in out_of_fold.tables:
            logits = out_of_fold.classifier.logits(batch, out_of_fold.holding(basket) & batch.held)
            out_of_fold.tables[key] = logits.astype(np.float32)
        return out_of_fold.tables[key][:, 0].astype(float)

    def loss(self, basket: Basket) -> Floats:
        """[record]. A score close to the cut-off could as well have fallen on its other side, so counts partly."""
        if (key := frozenset(basket)) not in self._losses:
            self._losses[key] = self._loss(basket, _BLUR, slice(None))
        return self._losses[key]

    def shadow_price(self, prices: Prices, candidates: list[Basket]) -> float:
        """The gain that a millionth of spend must bring, however much of the budget is left.

        With nothing but `decision` to go by, a purchase must pay for itself. Otherwise it need only help.
        """
        if self._decision and prices.budget.average is None:
            return 1 / UNIT
        losses = [float((self.loss(basket) * self.shares * self.exposure).sum()) for basket in candidates]
        return _LEAST_RETURN * (losses[0] - min(losses)) * self.scale / max(*map(prices.cost, candidates), 1)

    def saving(self, basket: Basket, records: Ints) -> float:
        """What these records' share of the mean loss falls by, in `unit`, with the cut-off as sharp as it is."""
        before, after = (self._loss(held, 1e-9, records) for held in ((), basket))
        return float(((before - after) * self.shares[records] * self.exposure[records]).sum()) * self.scale

    def _loss(self, basket: Basket, blur: float, records: Ints | slice) -> Floats:
        scores, outcome = self.out_of_fold(basket)[records], self._outcome[records]
        if not self._decision:
            return log_loss(scores, outcome)
        flagged, cutoff = (
            sigmoid((scores - self.threshold_logit) / blur),
            sigmoid(np.array(self.threshold_logit)),
        )
        return flagged * cutoff * (1 - outcome) + (1 - flagged) * (1 - cutoff) * outcome


def log_loss(scores: Floats, outcome: np.ndarray) -> Floats:
    return np.logaddexp(0, scores) - outcome * scores
