"""An evaluation from end to end. Spark counts each split once, and every method and budget shares that."""

from __future__ import annotations

import logging
from collections.abc import Iterator

import numpy as np

from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.errors import ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.case import business_case
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.headline import headline
from cate_spark.evaluation.results import Evaluation
from cate_spark.evaluation.rules import NO_RULES, HistoryRules
from cate_spark.evaluation.split_runs import run_splits
from cate_spark.evaluation.splits import split_history
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source
from cate_spark.targets.classes.metrics import SimulationResult
from cate_spark.targets.classes.summary import curves, summarise
from cate_spark.training.audit import AuditedRecords
from cate_spark.training.card import calibration
from cate_spark.training.diagnosis import check_history
from cate_spark.training.state import check_classes

log = logging.getLogger(__name__)


def read_for_evaluation(
    source: Source, spec: Spec, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> History:
    """With the date of the split, and the answers to the rules."""
    extra = list(filter(None, [experiment.date_column]))
    spec = experiment.resolve(spec, source.columns)
    return read_history(source, spec, extra, draws=True, rules=rules.applied)


def evaluate(
    history: History, gates: Gates, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> Evaluation:
    spec = history.spec
    _check_methods(history, experiment)
    diagnosis = check_history(history, Encoder.fit(spec, history.cells), gates)
    splitting = split_history(history, gates, experiment)
    tested = run_splits(history, gates, splitting.splits, experiment, rules)
    results = [result for split in tested for result in split.results]
    assert tested[0].example
    model, card, basket = tested[0].example

    log.info("Measuring the uncertainty")
    rows = np.concatenate([split.rows for split in tested])
    identities = history.draws[rows]
    pooled = {
        name: SimulationResult.joined([split.simulations[name] for split in tested])
        for name in tested[0].simulations
    }
    policy = pooled["policy"]
    answer = headline(pooled, identities, tuple(spec.products[p].name for p in basket), spec.seed)
    ways = policy.treated, pooled["everything"].treated
    audited = AuditedRecords(spec, len(history.classes), policy.labels, identities, policy.weights, *ways)
    others = {name: pooled[name].treated for name in ("fixed", "nothing")}
    return Evaluation(
        history=history.location,
        splitting=splitting.description,
        splits=experiment.splits,
        headline=answer,
        results=tuple(results),
        summaries=tuple(summarise(method, results, answer) for method in experiment.methods),
        curves=curves(results),
        model=model,
        card=card,
        calibration=calibration(policy.probabilities, policy.labels, policy.holder_weights),
        audits=audited.audits(history.audited(rows)),
        audit_rules={name: rules.reading(name) for name in spec.audit_only},
        case=business_case(history, model.encoder, audited, others, experiment),
        notes=tuple(dict.fromkeys([*_notes(history, experiment, rules), *diagnosis, *rules.notes])),
    )


def _check_methods(history: History, experiment: Experiment) -> None:
    """Before any long work."""
    if "max_disagreement" in experiment.sweeps:
        raise ConfigError("--sweep: max_disagreement needs `incumbent` in the config.")
    if methods.ADAPT_LIN in experiment.methods and len(history.classes) > 2:
        raise ConfigError(
            f"adapt_lin needs a label with two classes, but {history.spec.label!r} has "
            f"{len(history.classes)}. Leave it out of --methods, or set label.positive."
        )
    for method in experiment.methods:
        for spec in methods.baseline(method).specs(history.spec):
            check_classes(spec, history.classes)


def _notes(history: History, experiment: Experiment, rules: HistoryRules) -> Iterator[str]:
    sampled, total = len(history.labels), round(history.class_weights[history.labels].sum())
    if sampled < total:
        yield (
            f"A sample of {sampled:,} of the {total:,} labelled records was split, to fit and to test "
            "(sample_rows). Figures are weighted to the whole."
        )
    yield from history.notes
    if history.unlabelled:
        yield f"{history.unlabelled:,} records have no label, and were left out."
    if unreadable := sum(history.unreadable.values()):
        yield f"{unreadable:,} rows could not be read, and were left out."
    for name in history.spec.audit_only:
        if name not in history.cells:
            yield f"The history has no column {name!r}, so its groups are not reported."
        if keys := rules.reading(name):
            yield f"{name!r} is audit_only, but bears on what is bought, through {', '.join(keys)}."
    if experiment.random_prices:
        yield "Prices were drawn at random between 0 and 1, in place of the config's prices and fees."
    if methods.ADAPT_LIN in experiment.methods:
        yield "adapt_lin keeps each limit only on average: a record that passes its gate buys everything."
