"""An evaluation around an incumbent. Each split trains and certifies anew, and is tested on records it never saw."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.errors import BudgetError, ConfigError, listing
from cate_spark.evaluation.case import business_case
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.methods import baseline
from cate_spark.evaluation.results import BusinessCase, Sweep
from cate_spark.evaluation.rules import HistoryRules
from cate_spark.evaluation.split_runs import Progress
from cate_spark.evaluation.splits import split_history
from cate_spark.model.card import Agreement, Audit, ModelBundle, ModelCard
from cate_spark.model.decide import simulate
from cate_spark.model.model import Model
from cate_spark.targets.scorecard import training as incumbent
from cate_spark.targets.scorecard.agreement import DecisionComparison, agreement, audited, start_under_rules
from cate_spark.targets.scorecard.certify import upper_bound
from cate_spark.targets.scorecard.records import ScoredRecords, check_scores, read_outcomes
from cate_spark.targets.scorecard.scoring import UNDECIDED

METHODS = ("waterfall", "waterfall_1", "waterfall_2", "waterfall_3", "everything")
SWEEP: Sweep = "max_disagreement"

_LIMITS = (0.0, 0.0025, 0.005, 0.01, 0.02, 0.05)


@dataclass(frozen=True)
class AgreementResult:
    """Of results.csv. Money is in whole units."""

    method: str
    split: int
    sweep: Sweep
    max_disagreement: float
    spend: float
    products: float
    disagreement: float
    incomplete: float


@dataclass(frozen=True)
class BoundSummary:
    """What a method does under one bound, as the mean over the splits. Money is in whole units."""

    method: str
    max_disagreement: float
    spend: float
    disagreement: float


@dataclass(frozen=True, eq=False)
class IncumbentEvaluation:
    history: str
    splitting: str
    agreement: Agreement  # of the configured policy, over all splits
    audits: tuple[Audit, ...]
    audit_rules: dict[str, tuple[str, ...]]  # the config keys of the rules that read each audited column
    case: BusinessCase
    records: int  # distinct ids among those tested
    interval: tuple[float, float]  # of the disagreement, at 95%
    options: tuple[BoundSummary, ...]
    results: tuple[AgreementResult, ...]
    model: Model  # of the first split
    card: ModelCard
    notes: tuple[str, ...]


def check_experiment(experiment: Experiment) -> None:
    if others := [method for method in experiment.methods if method not in METHODS]:
        raise ConfigError(
            f"--methods: {listing(others)} cannot keep an incumbent. Choose from {listing(METHODS)}."
        )
    if others := [sweep for sweep in experiment.sweeps if sweep != SWEEP]:
        raise ConfigError(
            f"--sweep: with an incumbent the bound sets the spend, so sweep {SWEEP}, not {others[0]}."
        )


def evaluate(
    history: History, gates: Gates, experiment: Experiment, rules: HistoryRules
) -> IncumbentEvaluation:
    spec = history.spec
    limits = check_scores(history, Encoder.fit(spec, history.cells), gates)
    splitting = split_history(history, gates, experiment)
    results, configured, bundles = [], [], []
    variants = list(_variants(spec, experiment))
    progress = Progress(experiment.splits, ["fitting", *(f"testing {method}" for method, _, _ in variants)])
    for number, split in enumerate(splitting.splits):
        training = history.where(split.trains)
        with progress.step(number, "fitting"):
            bundles.append(bundle := incumbent.train(training, gates))
        test = ScoredRecords.of(history, bundle.model.encoder, split.tests)
        configured.append(_compared(bundle, history, test))
        for method, sweep, variant in variants:
            # A BudgetError leaves that point out.
            with progress.step(number, f"testing {method}"), suppress(BudgetError):
                compared = configured[-1]
                if method == "everything":
                    compared = compared.buying_everything()
                elif variant != spec:
                    bundle = incumbent.train(replace(training, spec=variant), gates, bundle)
                    compared = _compared(bundle, history, test)
                results.append(_row(method, number, sweep, variant, compared))

    pooled = DecisionComparison.joined(configured)
    # Splits share records, so the interval counts each id once.
    _, first = np.unique(history.draws[pooled.rows], return_index=True)
    outcomes = read_outcomes(history).labels
    tested = audited(history, pooled, outcomes)
    return IncumbentEvaluation(
        history=history.location,
        splitting=splitting.description,
        agreement=agreement(history, pooled, outcomes),
        audits=tested.audits(history.audited(pooled.rows)),
        audit_rules={name: rules.reading(name) for name in spec.audit_only},
        case=business_case(history, bundles[0].model.encoder, tested, {}, experiment),
        records=len(first),
        interval=(
            1 - upper_bound(~pooled.is_wrong[first], pooled.weights[first], 0.975),
            upper_bound(pooled.is_wrong[first], pooled.weights[first], 0.975),
        ),
        options=tuple(_options(results)),
        results=tuple(results),
        model=bundles[0].model,
        card=bundles[0].card,
        notes=tuple(dict.fromkeys([*history.notes, *limits, *bundles[0].card.notes, *rules.notes])),
    )


def _variants(spec: Spec, experiment: Experiment) -> Iterator[tuple[str, Sweep, Spec]]:
    for method in experiment.methods:
        if method == "everything":
            yield method, "none", spec.with_max_disagreement(0.0)
            continue
        (own,) = baseline(method).specs(spec)
        yield method, "none", own
        for limit in _LIMITS if experiment.sweeps else ():
            if limit or spec.scorecard:
                yield method, SWEEP, own.with_max_disagreement(limit)


def _compared(bundle: ModelBundle, history: History, test: ScoredRecords) -> DecisionComparison:
    start = start_under_rules(history, test)
    return DecisionComparison.of(bundle.model, test, start, simulate(bundle.model, test.sample.batch, start))


def _row(method: str, split: int, sweep: Sweep, spec: Spec, compared: DecisionComparison) -> AgreementResult:
    assert spec.incumbent
    return AgreementResult(
        method,
        split,
        sweep,
        spec.incumbent.total_bound,
        spend=compared.mean(compared.bill) / UNIT,
        products=compared.mean(compared.products),
        disagreement=compared.mean(compared.is_wrong),
        incomplete=compared.mean(compared.decided_by == UNDECIDED),
    )


def _options(rows: list[AgreementResult]) -> Iterator[BoundSummary]:
    found: dict[tuple[str, float], dict[int, AgreementResult]] = defaultdict(dict)
    for row in rows:
        found[row.method, row.max_disagreement][row.split] = row
    for (method, limit), by_split in sorted(found.items()):
        spend, disagreement = np.mean([(row.spend, row.disagreement) for row in by_split.values()], axis=0)
        yield BoundSummary(method, limit, float(spend), float(disagreement))
