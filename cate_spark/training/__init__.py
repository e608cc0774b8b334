"""From labelled history to a model: sample, encoder, centres, counts, classifier, selector, allocation."""

from __future__ import annotations

import logging
from dataclasses import replace

from cate_spark.core.card import Trained
from cate_spark.core.spec import Gates, Spec
from cate_spark.spark.history import History
from cate_spark.training.describe import describe
from cate_spark.training.planning import plan
from cate_spark.training.study import Study, resume_study, study_history

__all__ = ["Study", "plan", "replan", "study_history", "train"]

log = logging.getLogger(__name__)


def train(history: History, gates: Gates) -> Trained:
    return _finish(study_history(history, gates), history.spec)


def replan(history: History, stored: Trained, gates: Gates) -> Trained:
    """Like `train`, but with as much of the stored version's work as still holds."""
    study = resume_study(history, stored)
    if isinstance(study, str):
        log.warning("%s since version %s, so this is a full training.", study, stored.card.version)
        return train(history, gates)
    note = f"Replanned from version {stored.card.version}, on its clusters and counts."
    return _finish(replace(study, notes=(*study.notes, note)), history.spec)


def _finish(study: Study, spec: Spec) -> Trained:
    study.validation(spec)
    log.info("Planning what to buy")
    planned = plan(study, spec)
    return Trained(planned.model, describe(study, planned), study.groundwork(spec))
