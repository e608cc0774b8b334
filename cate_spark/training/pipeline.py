"""From labelled history to a model: sample, encoder, centres, counts, classifier, selector, allocation."""

from __future__ import annotations

import logging
from dataclasses import replace

from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.model.card import ModelBundle
from cate_spark.targets.scorecard import training
from cate_spark.training.card import describe
from cate_spark.training.explanations import with_reference
from cate_spark.training.planning import plan
from cate_spark.training.state import TrainingState, fit_state, restore_state

__all__ = ["TrainingState", "finish", "fit_state", "plan", "replan", "train"]

log = logging.getLogger(__name__)


def train(history: History, gates: Gates) -> ModelBundle:
    if history.spec.incumbent:
        return _with_notes_logged(training.train(history, gates))
    return finish(fit_state(history, gates, with_classifier=True), history.spec)


def replan(history: History, stored: ModelBundle, gates: Gates) -> ModelBundle:
    """Like `train`, but with as much of the stored version's work as still holds."""
    if history.spec.incumbent:
        return _with_notes_logged(training.train(history, gates, stored))
    state = restore_state(history, stored, gates)
    if isinstance(state, str):
        log.warning("%s since version %s, so this is a full training.", state, stored.card.version)
        return train(history, gates)
    note = f"Replanned from version {stored.card.version}, on its clusters and counts."
    return finish(replace(state, notes=(*state.notes, note)), history.spec)


def finish(state: TrainingState, spec: Spec) -> ModelBundle:
    """The steps that depend on prices and budgets."""
    state.out_of_fold(spec)
    log.info("Planning what to buy")
    planned = plan(state, spec)
    model, reference = with_reference(planned.model, state.sample)
    planned = replace(planned, model=model, reference=reference)
    return ModelBundle(model, describe(state, planned), state.replan_cache(spec))


def _with_notes_logged(bundle: ModelBundle) -> ModelBundle:
    for note in bundle.card.notes:
        log.warning("%s", note)
    return bundle
