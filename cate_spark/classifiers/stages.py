"""Gradient boosting in stages, each of which learns from a fresh draw of records and masks."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.random import Generator

from cate_spark.arrays import Flags, Floats, Ints, sigmoid, to_probabilities
from cate_spark.classifiers.trees import Features, join
from cate_spark.features.encoder import Encoded
from cate_spark.model.trees.forest import Forest

_FIRST_STAGE, _LONGEST_STAGE = 4, 24  # in rounds; early trees take big steps, so soon need a new draw
_WORTH_A_STAGE = 0.003  # of the fall in loss so far


@dataclass(frozen=True, eq=False)
class MaskedRecords:
    batch: Encoded
    shown: Flags  # [product, record]
    shares: Floats  # [record, class]: the probabilities to learn

    @property
    def prior(self) -> Floats:
        logs = np.log(self.shares.mean(axis=0).clip(1e-6))
        return logs[1:] - logs[0] if len(logs) == 2 else logs - logs.mean()

    def take(self, records: Ints) -> MaskedRecords:
        return MaskedRecords(self.batch.take(records), self.shown[:, records], self.shares[records])

    def towards(self, probabilities: Floats, weight: float) -> MaskedRecords:
        return MaskedRecords(self.batch, self.shown, weight * probabilities + (1 - weight) * self.shares)

    def logits(self, forest: Forest) -> Floats:
        return forest.logits(self.batch, self.shown)

    def loss(self, logits: Floats) -> float:
        return -float((self.shares * np.log(to_probabilities(logits).clip(1e-12))).sum())

    def derivatives(self, logits: Floats) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """The first and second of the loss, for each output."""
        outputs = logits.shape[1]
        predicted = sigmoid(logits) if outputs == 1 else to_probabilities(logits)
        for p, share in zip(predicted.T, self.shares.T[-outputs:], strict=True):
            yield (p - share).astype(np.float32), (p * (1 - p)).astype(np.float32)


@dataclass(frozen=True)
class Growth:
    rounds: int
    leaves: int
    learning_rate: float
    leaf_rows: int
    l2: float
    few_products: bool = False  # for each tree
    split_features: float = 1.0  # the share that each split may use

    def settings(self, features: Features, rng: Generator) -> dict[str, Any]:
        """For the grower of one tree."""
        usable = features.of_a_few_products(rng) if self.few_products else None
        return {
            "max_leaf_nodes": self.leaves,
            "min_samples_leaf": self.leaf_rows,
            "l2_regularization": self.l2,
            "shrinkage": self.learning_rate,
            "interaction_cst": [usable] if usable else None,
            "feature_fraction_per_split": self.split_features,
            "rng": rng,
        }


def boost(
    features: Features, draw: Callable[[], MaskedRecords], growth: Growth, rng: Generator
) -> Iterator[Forest]:
    """Stages whose sum is the model. Only the first has a baseline."""
    stages: list[Forest] = []
    done, drawn = 0, None
    while done < growth.rounds:
        previous, drawn = drawn, draw()
        baseline = np.zeros_like(stages[0].baseline) if stages else drawn.prior
        if drawn is not previous:
            grower = features.grower(drawn.batch, drawn.shown)
            logits = sum(map(drawn.logits, stages), np.tile(baseline, (len(drawn.batch), 1)))
        rounds = min(_FIRST_STAGE + done // 4, _LONGEST_STAGE, growth.rounds - done)
        roots = []
        for _ in range(rounds):
            for output, (gradients, hessians) in enumerate(drawn.derivatives(logits)):
                tree = grower(gradients, hessians, **growth.settings(features, rng))
                tree.grow()
                for leaf in tree.finalized_leaves:
                    logits[:, output][leaf.sample_indices] += leaf.value
                roots.append(tree.root)
        stages.append(features.to_forest(roots, baseline))
        done += rounds
        yield stages[-1]


def early_stopping(runs: Sequence[Iterator[Forest]], held_out: Sequence[MaskedRecords]) -> list[Forest]:
    """Boosts all folds in step while their joint held-out loss falls: one fold alone is too noisy a judge."""
    kept: list[tuple[Forest, ...]] = []
    logits, losses = [np.zeros(1) for _ in runs], [np.inf]
    for stages in zip(*runs, strict=True):
        logits = [z + draw.logits(stage) for z, draw, stage in zip(logits, held_out, stages, strict=True)]
        losses.append(sum(map(MaskedRecords.loss, held_out, logits)))
        if losses[-1] < losses[-2]:
            kept.append(stages)
        if losses[-2] - losses[-1] <= _WORTH_A_STAGE * (losses[1] - losses[-1]):
            break
    return [join(stages) for stages in zip(*kept, strict=True)]
