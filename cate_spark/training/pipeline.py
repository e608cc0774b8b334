"""Training from top to bottom: check the history, fit, plan, measure, and pack the result as a model version.

The history is the table of past records, and to plan is to choose which data to buy for whom. The target (what the
model predicts) supplies each step through its `Trainer`, and no step changes what an earlier one returned.
"""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import replace

from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.history import History
from cate_spark.model.card import ModelBundle
from cate_spark.training.card import new_card
from cate_spark.training.trainer import TrainingState, trainer_for

log = logging.getLogger(__name__)


def train(history: History, gates: Gates, stored: ModelBundle | None = None) -> ModelBundle:
    """Returns a new model version. The fit of a `stored` version is reused if the data and settings allow it."""
    return finish(fit_state(history, gates, stored), history.spec)


def fit_state(history: History, gates: Gates, stored: ModelBundle | None = None) -> TrainingState:
    """Checks the history, and returns the fitted state: all that can be learnt from it without knowing prices."""
    trainer = trainer_for(history.spec)
    encoder = trainer.fit_encoder(history)
    caveats = (*history.notes, *trainer.check_history(history, encoder, gates))
    _warn(caveats)
    state = trainer.fit(history, encoder, stored)
    return replace(state, notes=(*caveats, *state.notes))


def finish(state: TrainingState, spec: Spec) -> ModelBundle:
    """Returns the model and card for this config, which may differ from the state's in prices, budgets and selector."""
    trainer = trainer_for(spec)
    log.info("Planning what to buy")
    planned = trainer.plan(state, spec)
    measured = trainer.measure(state, planned)
    _warn((*planned.warnings, *measured.warnings))
    return ModelBundle(planned.model, new_card(state, planned, measured), trainer.replan_cache(state, spec))


def _warn(sentences: Iterable[str]) -> None:
    for sentence in sentences:
        log.warning("%s", sentence)
