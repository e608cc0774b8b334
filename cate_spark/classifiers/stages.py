"""Gradient boosting in stages, each of which learns from a fresh draw of records and masks."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
from numpy.random import Generator

from cate_spark.arrays import Flags, Floats, Ints, sigmoid, to_probabilities
from cate_spark.classifiers.trees import Features, TreeSettings
from cate_spark.features.encoder import Encoded
from cate_spark.model.trees.forest import Forest, join

_FIRST_STAGE, _LONGEST_STAGE = 4, 24  # in rounds; early trees take big steps, so soon need a new draw
_LEAST_IMPROVEMENT = 0.003  # that a stage must bring, as a share of the fall in loss so far


@dataclass(frozen=True, eq=False)
class MaskedRecords:
    batch: Encoded
    shown: Flags  # [product, record]
    targets: Floats  # [record, class]: the probabilities to learn
    weights: Floats | None = None  # [record]

    @property
    def prior(self) -> Floats:
        logs = np.log(np.average(self.targets, axis=0, weights=self.weights).clip(1e-6))
        return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

    def take(self, records: Ints) -> MaskedRecords:
        weights = None if self.weights is None else self.weights[records]
        return type(self)(self.batch.take(records), self.shown[:, records], self.targets[records], weights)

    def towards(self, probabilities: Floats, weight: float) -> MaskedRecords:
        return replace(self, targets=weight * probabilities + (1 - weight) * self.targets)

    def logits(self, forest: Forest) -> Floats:
        return forest.logits(self.batch, self.shown)

    def loss(self, logits: Floats) -> float:
        return -float(self._weighted(self.targets * np.log(to_probabilities(logits).clip(1e-12))).sum())

    def derivatives(self, logits: Floats, added: Floats) -> tuple[Floats, Floats]:
        """The first and second of the loss, at the sum of these two."""
        outputs = logits.shape[1]
        predicted = sigmoid(logits + added) if outputs == 1 else to_probabilities(logits + added)
        first, second = predicted - self.targets[:, -outputs:], predicted * (1 - predicted)
        return self._weighted(first).squeeze(), self._weighted(second).squeeze()

    def _weighted(self, values: Floats) -> Floats:
        return values if self.weights is None else values * self.weights[:, None]


def boost(
    features: Features, draw: Callable[[], MaskedRecords], rounds: int, settings: TreeSettings, rng: Generator
) -> Iterator[Forest]:
    """Stages whose sum is the model. Only the first has a baseline."""
    stages: list[Forest] = []
    done, drawn = 0, None
    while done < rounds:
        previous, drawn = drawn, draw()
        baseline = np.zeros_like(stages[0].baseline) if stages else drawn.prior
        if drawn is not previous:
            grow = features.grower(drawn.batch, drawn.shown)
            logits = drawn.logits(join(stages)) if stages else np.tile(baseline, (len(drawn.batch), 1))
        else:
            logits = logits + drawn.logits(stages[-1]) - stages[-1].baseline
        length = min(_FIRST_STAGE + done // 4, _LONGEST_STAGE, rounds - done)
        stages.append(grow(partial(drawn.derivatives, logits), baseline, length, settings, rng))
        done += length
        yield stages[-1]


def early_stopping(runs: Sequence[Iterator[Forest]], held_out: Sequence[MaskedRecords]) -> list[Forest]:
    """Boosts all folds in step while their joint held-out loss falls: one fold alone is too noisy."""
    kept: list[tuple[Forest, ...]] = []
    logits, losses = [np.zeros(1) for _ in runs], [np.inf]
    for stages in _side_by_side(runs):
        logits = [z + draw.logits(stage) for z, draw, stage in zip(logits, held_out, stages, strict=True)]
        losses.append(sum(draw.loss(z) for draw, z in zip(held_out, logits, strict=True)))
        if losses[-1] < losses[-2]:
            kept.append(stages)
        if losses[-2] - losses[-1] <= _LEAST_IMPROVEMENT * (losses[1] - losses[-1]):
            break
    return [join(stages) for stages in zip(*kept, strict=True)]


def _side_by_side(runs: Sequence[Iterator[Forest]]) -> Iterator[tuple[Forest, ...]]:
    """`zip`, on threads. Each run has random numbers of its own, so the number of cores changes nothing."""
    with ThreadPoolExecutor(os.cpu_count()) as threads:
        while stages := tuple(filter(None, threads.map(lambda run: next(run, None), runs))):
            yield stages
