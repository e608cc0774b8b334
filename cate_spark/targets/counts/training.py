"""The training of a model of claim counts, and the check that a new version may replace the live one.

A frequency is claims per unit of time on risk, and the history is the table of past policies. The policy of a model is
its rule for which products (paid data) to buy. The check compares the out-of-fold Ginis on the two versions' cards.
"""

from __future__ import annotations

import math
from dataclasses import replace

import numpy as np

from cate_spark.config.money import UNIT
from cate_spark.config.operations import Gates
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History
from cate_spark.errors import DataError
from cate_spark.model.card import ModelBundle, ModelCard, Quality
from cate_spark.targets.counts.metrics import CountResult, audited_records, experience_of
from cate_spark.training.clusters import ClusteredState
from cate_spark.training.outcomes import OutcomeTrainer, OutOfFoldPlays, has_same_task, sampled_class_sizes
from cate_spark.training.promotion import has_far_fewer_rows, rows_sentence
from cate_spark.training.simulation import standard_error
from cate_spark.training.trainer import Measurements, PlannedModel

_STANDARD_ERRORS = 3  # a smaller difference may be chance
_GINI_MARGIN = 0.03  # a smaller fall in Gini does not matter
_GINI_RISK = 0.1  # a version trained on far fewer rows must rule out a fall in Gini of this size
_MOST_CHANGE = 3  # a larger factor of change in the frequency or the mean claim suggests a new unit


class CountsTrainer(OutcomeTrainer):
    """The trainer of one frequency model that scores with any subset of products, and of the purchase policy."""

    def check_history(self, history: History, encoder: Encoder, gates: Gates) -> list[str]:
        """Raises if the history cannot be trained on, and otherwise returns caveats about it, as sentences."""
        spec, notes = history.spec, super().check_history(history, encoder, gates)
        claims = history.sample(encoder)[0].claims
        assert claims
        if spec.amount and not claims.totals.mean_amount:
            raise DataError(
                f"label.amount: {spec.amount!r} is above zero for no record that has a claim, so a claim has no cost. "
                "Name the column of what each record's claims cost, or leave out `label.amount` and `pricing`."
            )
        causes = history.encode(encoder).row_errors.counted()
        for (column, cause), rows in causes.most_common():
            if column in (spec.label, *spec.claim_columns):
                notes.append(
                    f"Rejected {rows:,} of the {len(history.labels):,} sampled rows. {column}: {cause}."
                )
        return notes

    def measure(self, state: ClusteredState, planned: PlannedModel) -> Measurements:
        """Returns the model card's figures, such as spend, Gini and lift, computed from out-of-fold predictions."""
        model, sample, plays = planned.model, state.sample, OutOfFoldPlays(state, planned.model)
        spec, ids, totals = model.spec, sample.groups, model.claims
        assert totals
        ways = {
            name: CountResult.of(spec, totals, way, plays.ways["everything"])
            for name, way in plays.ways.items()
        }

        def quality(name: str) -> Quality:
            way = ways[name]
            gini, gini_error = way.records(ids).gini()
            return Quality(
                spend=plays.mean_bill(name),
                decision_loss=way.scores.pricing_loss,
                loss_error=standard_error(way.loss - ways["nothing"].loss, sample),
                deviance=way.scores.deviance,
                gini=gini,
                gini_error=gini_error,
            )

        measured = plays.measurements(
            {name: quality(name) for name in ways}, audited_records(spec, ways, ids)
        )
        experience = experience_of(spec, ways, ids, state.history.cells, state.sample_rows, measured.inputs)
        return replace(measured, experience=experience)

    def worse_predictions(self, new: ModelBundle, live: ModelBundle, history: History | None) -> str | None:
        """Returns why the new version ranks too poorly, or seems to be in other units than the live one, or None."""
        ours, theirs = new.card.quality["everything"], live.card.quality["everything"]
        gini, error = ours.gini or 0.0, ours.gini_error or 0.0
        no_skill = "The new version predicts no better than chance: its out-of-fold Gini is"
        advice = "Check that the history's claims belong to their rows."
        # Few records of a selective history hold everything, so skill may show only in another way of buying.
        has_skill = any(
            (each.gini or 0) > max(2 * (each.gini_error or 0), _GINI_MARGIN)
            for each in new.card.quality.values()
        )
        if theirs.gini is None:  # the live version predicts something else
            return None if has_skill else f"{no_skill} {gini:.3f}. {advice}"
        fall, joint_error = theirs.gini - max(gini, 0), math.hypot(error, theirs.gini_error or 0)
        figures = f"{gini:.3f}, against {theirs.gini:.3f} for the live one"
        if not has_skill and fall > max(2 * joint_error, _GINI_MARGIN):
            return f"{no_skill} {figures}. {advice}"
        if not has_same_task(new, live):
            return None
        found = f"with every product bought, its out-of-fold Gini is {figures}."
        if fall > max(_STANDARD_ERRORS * joint_error, _GINI_MARGIN):
            return f"The new version predicts clearly worse than the live one: {found}"
        if has_far_fewer_rows(new, live) and fall > max(_GINI_RISK - 2 * error, 0):
            return (
                "The new version predicts worse than the live one, and has too few rows to rule out that it is much "
                f"worse: {found} {rows_sentence(new, live)}"
            )
        return _other_units(new, live)

    def gains_enough(self, new: ModelBundle, live: ModelBundle) -> bool:
        """Returns True unless the net saving clearly falls. With no `pricing`, returns whether the Gini rises."""
        ours, theirs = new.card.quality["policy"], live.card.quality["policy"]
        if ours.decision_loss is None or theirs.decision_loss is None:
            return (ours.gini or 0) > (theirs.gini or 0)
        fall = net_saving(live.card) - net_saving(new.card)
        return fall <= _STANDARD_ERRORS * math.hypot(ours.loss_error or 0, theirs.loss_error or 0)

    def informative_records(self, card: ModelCard) -> int:
        """Returns the number of sampled records in the smaller of those with claims and those without."""
        return int(np.min(sampled_class_sizes(card)))


TRAINER = CountsTrainer


def net_saving(card: ModelCard) -> float:
    """Returns what the policy saves on a record against buying nothing, after its bill, in currency units."""
    policy, nothing = card.quality["policy"], card.quality["nothing"]
    return (nothing.decision_loss or 0) - (policy.decision_loss or 0) - policy.spend / UNIT


def _other_units(new: ModelBundle, live: ModelBundle) -> str | None:
    """Returns a sentence if every premium would change severalfold, as when years have become days, or else None."""
    ours, theirs, spec = new.model.claims, live.model.claims, new.model.spec
    assert ours
    assert theirs
    for noun, column, now, before in (
        ("frequency", spec.time_on_risk or spec.label, ours.frequency, theirs.frequency),
        ("mean claim", spec.amount, ours.mean_amount, theirs.mean_amount),
    ):
        if now and before and not 1 / _MOST_CHANGE < now / before < _MOST_CHANGE:
            return (
                f"The history's {noun} is {now:,.4g}, against {before:,.4g} for the live version, so every prediction "
                f"would change as much. Check that {column!r} is in the same unit as before."
            )
    return None
