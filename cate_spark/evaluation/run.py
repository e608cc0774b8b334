"""Runs an evaluation: it splits the history (past records), tests each method on each split, and pools the results.

The policy is the config's choice of which paid data to buy for whom, and methods are the alternatives to compare it
with. Rules are the config's SQL conditions on who may or must get that data. Gates are its data-quality thresholds.
"""

from __future__ import annotations

import logging
from typing import Any

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.evaluation.evaluator import PooledTests, evaluator_for
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.results import BusinessCase, BusinessFigures, Evaluation
from cate_spark.evaluation.rules import NO_RULES, HistoryRules
from cate_spark.evaluation.split_tests import run_splits
from cate_spark.evaluation.splits import split_history
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source
from cate_spark.training.pipeline import past_purchases
from cate_spark.training.trainer import trainer_for

log = logging.getLogger(__name__)


def evaluate(
    history: History, gates: Gates, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> Evaluation[Any]:
    """Returns how the configured policy and the experiment's methods do on records that they were not trained on."""
    spec = history.spec
    evaluator = evaluator_for(spec)(history, experiment)
    evaluator.check_experiment(experiment)
    caveats = trainer_for(spec).check_history(history, Encoder.fit(spec, history.cells), gates)
    splitting = split_history(history, gates, experiment)
    tested = run_splits(evaluator, splitting.splits)

    log.info("Measuring the uncertainty")
    assert tested[0].example
    model, card = tested[0].example
    rows = np.concatenate([split.rows for split in tested])
    results = tuple(result for split in tested for result in split.results)
    pooled = evaluator.pool([split.play for split in tested], rows, results, card)
    notes = [*pooled.notes, *history.notes, *caveats, *rules.audit_notes(spec), *rules.notes]
    return Evaluation(
        history=history.location,
        splitting=splitting.description,
        splits=experiment.splits,
        results=results,
        findings=pooled.findings,
        model=model,
        card=card,
        audits=pooled.audited.audits(history.audited(rows)),
        audit_rules={name: rules.reading(name) for name in spec.audit_only},
        case=_business_case(history, model.encoder, pooled, experiment),
        notes=tuple(dict.fromkeys(notes)),
    )


def read_for_evaluation(
    source: Source, spec: Spec, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> History:
    """Returns the history, with any date column to split by, and with each rule's condition evaluated on every row."""
    extra = list(filter(None, [experiment.date_column]))
    spec = experiment.resolve(spec, source.columns)
    return read_history(source, spec, extra, draws=True, rules=rules.applied)


def _business_case(
    history: History, encoder: Encoder, pooled: PooledTests[Any], experiment: Experiment
) -> BusinessCase:
    """Returns the mean spend, approval rate and bad rate of the policy and of each alternative way of buying."""
    tested, past = pooled.audited, past_purchases(history, encoder)
    ways = {"policy": tested.policy, "everything": tested.everything, **pooled.rivals}
    figures = {}
    for name, way in ways.items():
        spend = float(np.average(way.bill, weights=tested.weights))
        figures[name] = BusinessFigures(spend, tested.approval_rate(way), tested.bad_rate(way))
    return BusinessCase(figures, past.spend / UNIT if past else None, experiment.records_per_year)
