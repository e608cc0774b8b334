"""The reference applicants for `reasons`: those who only just passed. A model keeps only averages of them."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from cate_spark.arrays import Flags, Floats, sigmoid
from cate_spark.features.sample import Sample
from cate_spark.model import Model
from cate_spark.model.card import Reference
from cate_spark.spec import Spec

_NEAREST_SHARE, _FEWEST = 0.1, 50  # of those who passed
_OTHERS_WEIGHT = 1e-15  # they count only for a column that no reference applicant holds


def with_reference(model: Model, sample: Sample) -> tuple[Model, Reference | None]:
    if not model.spec.reasons:
        return replace(model, classifier=replace(model.classifier, reference=None)), None
    batch, scores = sample.batch, full_scores(model, sample)
    chosen = just_passed(model.spec, scores)
    weights = batch.visible(batch.held) * sample.weights * np.where(chosen, 1, _OTHERS_WEIGHT)
    weights /= weights.sum(axis=1, keepdims=True).clip(1e-300)
    model = replace(
        model,
        classifier=model.classifier.with_reference(batch, weights),
        plan_classifier=model.plan_classifier and model.plan_classifier.with_reference(batch, weights),
    )
    return model, Reference(int(chosen.sum()), float(scores[chosen].min()), float(scores[chosen].max()))


def full_scores(model: Model, sample: Sample) -> Floats:
    """The incumbent's score, or else our probability, from all that each record holds."""
    outputs = model.classifier.logits(sample.batch, sample.batch.held)[:, 0]
    return outputs if model.spec.incumbent else sigmoid(outputs)


def just_passed(spec: Spec, scores: Floats) -> Flags:
    """To pass is to do better than every decision that gets reasons. If nobody did, the best stand in."""
    cutoffs, explained = spec.bands.cutoffs if spec.bands else (spec.cutoff,), spec.explained_decisions
    if spec.higher_is_worse:
        merits, passed = -scores, scores < cutoffs[max(min(explained) - 1, 0)]
    else:
        merits, passed = scores, scores >= cutoffs[min(max(explained), len(cutoffs) - 1)]
    if not passed.any():
        merits, passed = -merits, ~passed
    nearest = np.sort(merits[passed])[: max(_FEWEST, int(np.ceil(_NEAREST_SHARE * passed.sum())))]
    return passed & (merits <= nearest[-1])
