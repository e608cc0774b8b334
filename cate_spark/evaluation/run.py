"""An evaluation from end to end. Spark counts each split once, and every method and budget shares that."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress

import numpy as np

from cate_spark.arrays import Ints
from cate_spark.errors import BudgetError, ConfigError
from cate_spark.evaluation import methods
from cate_spark.evaluation.case import business_case
from cate_spark.evaluation.experiment import Experiment, stated_limit
from cate_spark.evaluation.headline import headline
from cate_spark.evaluation.results import Evaluation, Result
from cate_spark.evaluation.rules import NO_RULES, HistoryRules
from cate_spark.evaluation.scoring import SimulationResult
from cate_spark.evaluation.split_evaluator import SplitEvaluator
from cate_spark.evaluation.splits import Split, split_history
from cate_spark.evaluation.summary import curves, summarise
from cate_spark.features.encoder import Encoder
from cate_spark.features.history import History
from cate_spark.policy.rules import rule_conditions
from cate_spark.spark.history import read_history
from cate_spark.spark.tables import Source
from cate_spark.spec import Spec
from cate_spark.spec.operations import Gates
from cate_spark.training.audit import Audited
from cate_spark.training.card import calibration, describe
from cate_spark.training.diagnosis import check_history
from cate_spark.training.planning import plan
from cate_spark.training.state import check_classes, fit_state

log = logging.getLogger(__name__)


def read_for_evaluation(
    source: Source, spec: Spec, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> History:
    """With the date of the split, and the answers to the rules."""
    extra = list(filter(None, [experiment.date_column]))
    spec = experiment.resolve(spec, source.columns)
    return read_history(source, spec, extra, draws=True, conditions=rule_conditions(rules.applied))


def evaluate(
    history: History, gates: Gates, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> Evaluation:
    spec = history.spec
    _check_methods(history, experiment)
    diagnosis = check_history(history, Encoder.fit(spec, history.cells), gates)
    splitting = split_history(history, gates, experiment)
    rivals = {"policy": spec, "nothing": methods.nothing(spec), "fixed": methods.best_fixed_basket(spec)}

    results: list[Result] = []
    simulations, tested = defaultdict(list), []
    for number, split in enumerate(splitting.splits):
        log.info("Split %d of %d", number + 1, experiment.splits)
        evaluator, rows = _evaluator(history, gates, split, rules)
        tested.append(rows)
        results += _results(evaluator, number, experiment)
        for name, rival in rivals.items():
            simulations[name].append(evaluator.simulate(rival))
        simulations["everything"].append(evaluator.simulate_everything())
        if not number:
            planned = plan(evaluator.state, spec)
            card = describe(evaluator.state, planned)
            basket = evaluator.model(rivals["fixed"]).policy.plans[0].first_basket

    log.info("Measuring the uncertainty")
    rows = np.concatenate(tested)
    identities = history.draws[rows]
    pooled = {name: SimulationResult.joined(parts) for name, parts in simulations.items()}
    policy = pooled["policy"]
    answer = headline(pooled, identities, tuple(spec.products[p].name for p in basket), spec.seed)
    ways = policy.treated, pooled["everything"].treated
    audited = Audited(spec, len(history.classes), policy.labels, identities, policy.weights, *ways)
    others = {name: pooled[name].treated for name in ("fixed", "nothing")}
    return Evaluation(
        history=history.location,
        splitting=splitting.description,
        splits=experiment.splits,
        headline=answer,
        results=tuple(results),
        summaries=tuple(summarise(method, results, answer) for method in experiment.methods),
        curves=curves(results),
        model=planned.model,
        card=card,
        calibration=calibration(policy.probabilities, policy.labels, policy.holder_weights),
        audits=audited.audits(history.audited(rows)),
        audit_rules={name: rules.reading(name) for name in spec.audit_only},
        case=business_case(history, planned.model.encoder, audited, others, experiment),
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


def _evaluator(
    history: History, gates: Gates, split: Split, rules: HistoryRules
) -> tuple[SplitEvaluator, Ints]:
    """Also where each test record is in the history's sample."""
    state = fit_state(history.where(split.trains), gates)
    test, rows = history.where(split.tests).sample(state.encoder)
    rows = np.flatnonzero(split.tests(history.cells, history.draws))[rows]
    answers = {alias: answer[rows] for alias, answer in history.answers.items()}
    return SplitEvaluator(state, test, rules.applied, answers), rows


def _results(evaluator: SplitEvaluator, split: int, experiment: Experiment) -> Iterator[Result]:
    spec = evaluator.state.spec
    for method in experiment.methods:
        log.info("Split %d of %d: testing %s", split + 1, experiment.splits, method)
        if not methods.baseline(method).takes_budget:
            yield Result(method, split, "none", None, evaluator.score(method, spec.budget))
            continue
        for sweep, budget in experiment.budgets(spec):
            with suppress(BudgetError):  # a budget that `required_for` alone exceeds is left out
                yield Result(
                    method, split, sweep, stated_limit(budget, sweep), evaluator.score(method, budget)
                )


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
