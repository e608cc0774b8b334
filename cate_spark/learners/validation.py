"""The choices that held-out losses make in boosting: when to stop, and which of several settings to take.

A stage is a few boosting rounds. Each fold runs by itself, and all are then cut to one length. A run is judged on one
or more sets of held-out records, such as complete ones and masked ones. Its score is the sum of the logs of their
losses, so a gain of 1% counts the same on each set.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from cate_spark.arrays import Floats
from cate_spark.learners.trees import MaskedRecords
from cate_spark.model.trees.forest import Forest, join_forests

_PATIENCE = 20  # rounds; one fold's loss is too noisy to judge a shorter stretch by
_LEAST_IMPROVEMENT = 0.003  # a stretch must bring more than this share of the whole fall in the score
_CLEAR_WIN = 1.0  # the standard errors by which a candidate must beat the first
_TINY = 1e-300


@dataclass(frozen=True, eq=False)
class ValidatedRun:
    """One fold's stages, up to a little past the point where its held-out loss levelled off."""

    stages: Sequence[Forest]
    losses: Floats  # [stage, held-out set], of all the stages up to that one

    @classmethod
    def of(
        cls, stages: Iterable[Forest], held_out: Sequence[MaskedRecords], overrun: float = 0
    ) -> ValidatedRun:
        """Takes stages from a training run until the last 20 rounds, or the last `overrun` of them all, gain little."""
        kept, rounds, losses, logits = [], [0], [], [np.zeros(1) for _ in held_out]
        for stage in stages:
            logits = [z + records.logits(stage) for z, records in zip(logits, held_out, strict=True)]
            losses.append([records.losses(z).sum() for z, records in zip(logits, held_out, strict=True)])
            kept.append(stage)
            rounds.append(rounds[-1] + round_count(stage))
            scores = np.minimum.accumulate(_scores(np.array(losses)))
            earlier = scores[np.array(rounds[1:]) <= rounds[-1] - max(_PATIENCE, overrun * rounds[-1])]
            if len(earlier) and earlier[-1] - scores[-1] <= _LEAST_IMPROVEMENT * (scores[0] - scores[-1]):
                break
        return cls(kept, np.array(losses))


def best_forests(runs: Sequence[ValidatedRun]) -> list[Forest]:
    """Returns each run as a forest, cut where the runs' joint loss is least. A run that stopped earlier stays whole."""
    length = max(len(run.stages) for run in runs)
    joint = np.sum([np.pad(run.losses, [(0, length - len(run.stages)), (0, 0)], "edge") for run in runs], 0)
    best = 1 + int(_scores(joint).argmin())
    return [join_forests(run.stages[:best]) for run in runs]


def clear_winner(losses: Sequence[Floats]) -> int:
    """Returns the number of the candidate with the best score, among the first and those that clearly beat it.

    Each candidate's `losses` are [held-out set, id], on the same records.
    """
    totals = np.array([own.sum(axis=1) for own in losses]).clip(_TINY)
    shares = [(own / total[:, None]).sum(axis=0) for own, total in zip(losses, totals, strict=True)]
    errors = np.array([np.sqrt(((own - shares[0]) ** 2).sum()) for own in shares])
    leads = _scores(totals)[0] - _scores(totals)
    return int(np.where(leads > _CLEAR_WIN * errors, leads, 0).argmax())


def round_count(forest: Forest) -> int:
    """Returns the forest's number of boosting rounds, each of which adds one tree for each output."""
    return len(forest.roots) // len(forest.baseline)


def _scores(losses: Floats) -> Floats:
    return np.log(losses.clip(_TINY)).sum(axis=1)
