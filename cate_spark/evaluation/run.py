"""Runs an evaluation: it splits the history (past records), tests each method on each split, and pools the results.

The policy is the config's choice of which paid data to buy for whom, and methods are the alternatives to compare it
with. Rules are the config's SQL conditions on who may or must get that data. Gates are its data-quality thresholds.
"""

from __future__ import annotations

import logging
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from cate_spark.arrays import Flags
from cate_spark.config.money import UNIT
from cate_spark.config.names import match_names
from cate_spark.config.operations import Gates
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.data.prices import Prices
from cate_spark.evaluation.business_case import contrast, figures_of, rate
from cate_spark.evaluation.evaluator import evaluator_for
from cate_spark.evaluation.experiment import Experiment
from cate_spark.evaluation.results import BusinessCase, Evaluation
from cate_spark.evaluation.rules import NO_RULES, HistoryRules
from cate_spark.evaluation.split_tests import run_splits
from cate_spark.evaluation.splits import split_history
from cate_spark.evaluation.ways import PlayedRecords, PlayedWays
from cate_spark.model.card import ModelCard
from cate_spark.spark.tables import Source
from cate_spark.training.audit import AuditedRecords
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
    notes = [
        *_override_notes(history, pooled.played, card),
        *pooled.notes,
        *exploring_notes(spec, experiment.explore_share),
        *history.notes,
        *caveats,
        *rules.audit_notes(spec),
        *rules.notes,
    ]
    return Evaluation(
        history=history.location,
        splitting=splitting.description,
        splits=experiment.splits,
        results=results,
        findings=pooled.findings,
        model=model,
        card=card,
        audits=_audited(spec, pooled.played).audits(history.audited(rows)),
        audit_rules={name: rules.reading(name) for name in spec.audit_only},
        case=_business_case(history, model.encoder, pooled.played, experiment),
        notes=tuple(dict.fromkeys(notes)),
    )


def read_for_evaluation(
    source: Source, spec: Spec, experiment: Experiment, rules: HistoryRules = NO_RULES
) -> History:
    """Returns the history, with any date column to split by, and with each rule's condition evaluated on every row."""
    spec = experiment.resolve(spec, source.columns)
    extra = [*filter(None, [experiment.date_column]), *exposure_column(spec, source)]
    return rules.read(source, spec, extra, draws=True)


def exposure_column(spec: Spec, source: Source) -> list[str]:
    """Returns the column of money at stake if the table has it and the model does not read it, as with a scorecard."""
    name = spec.decision.exposure if spec.decision and not spec.exposure else None
    return list(match_names(filter(None, [name]), source.columns))


def exploring_notes(spec: Spec, share: float) -> Iterator[str]:
    """Yields a sentence if the limits on a record keep it from exploring, which is to buy every product."""
    if share and not Prices.of(spec).allows(range(len(spec.products))):
        yield (
            "`score` will refuse `explore`, as budget.per_record or budget.max_products does not let a record buy "
            "every product. Here an explored record buys what those limits allow."
        )


def _override_notes(history: History, played: PlayedWays, card: ModelCard) -> Iterator[str]:
    """Yields a sentence on the share of the test records that each override decides under the policy."""
    for number, override in enumerate(history.overrides):
        share = rate(played, played.ways["policy"], partial(_is_decided_by, number))
        yield f"The override {override.when!r} gives {override.decision!r} to {share:.1%} of the test records."
    if history.overrides and card.certificate:
        yield "Overrides are outside the certificate, so the comparison with the incumbent shows the model alone."


def _is_decided_by(override: int, records: PlayedRecords) -> Flags:
    return np.equal(records.override, override)


def _audited(spec: Spec, played: PlayedWays) -> AuditedRecords:
    treated = (played.ways[name].usual.treated for name in ("policy", "everything"))
    return AuditedRecords(spec, played.classes, played.labels, played.ids, played.weights, *treated)


def _business_case(
    history: History, encoder: Encoder, played: PlayedWays, experiment: Experiment
) -> BusinessCase:
    """Returns the figures of the policy and of each rival, and how the policy differs from buying everything."""
    past, cap = past_purchases(history, encoder), experiment.nightly_cap
    return BusinessCase(
        ways={name: figures_of(played, name) for name in played.ways},
        measure=played.measures[0],
        against_everything=contrast(played, "policy", "everything"),
        price_name=played.price_name,
        explore_share=played.explore_share,
        history_spend=past.spend / UNIT if past else None,
        records_per_year=experiment.records_per_year,
        nightly_cap=None if cap is None else cap / UNIT,
    )
