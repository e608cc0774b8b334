"""Plays of a model on past records, as `evaluate` and `compare` make them.

A play starts each record with no paid data, under the config's rules, and gives it what it orders until it is decided.
An explored record is one that was chosen at random to buy every product (paid data).
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.sections import Budget
from cate_spark.config.spec import Spec
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History, RowFilter
from cate_spark.data.sample import Sample
from cate_spark.model.decide import simulate, starting_state
from cate_spark.model.model import FINAL, Decisions, Model
from cate_spark.policy.objectives import NO_DECISION
from cate_spark.policy.record_state import RecordState, is_blocked
from cate_spark.training.certifying import start_under_rules
from cate_spark.training.overrides import met_overrides
from cate_spark.training.simulation import Simulation


@dataclass(frozen=True, eq=False)
class HeldOutRecords:
    """Some records of a history, encoded for the models that are to be played on them."""

    history: History  # it knows the rules, and which records meet each of them
    sample: Sample
    rows: Ints  # each record's row number in the history's sample

    @classmethod
    def of(cls, history: History, encoder: Encoder, part: RowFilter | None = None) -> HeldOutRecords:
        """Returns the readable records that `part` selects, or all of them."""
        sample, rows = (history.where(part) if part else history).sample(encoder)
        return cls(
            history, sample, np.flatnonzero(part(history.cells, history.draws))[rows] if part else rows
        )

    def take(self, records: Ints) -> HeldOutRecords:
        return HeldOutRecords(self.history, self.sample.take(records), self.rows[records])

    def start(self, spec: Spec, budget: Budget | None = None) -> RecordState:
        """Returns the records' state before any purchase, under the rules and overrides. Every play starts from it.

        A record may spend up to the limits of `spec` or of `budget`, whichever is higher. So even a baseline that buys
        nothing can afford what the rules require.
        """
        start = start_under_rules(spec, self.history, self.sample.batch, self.rows)
        other = starting_state(replace(spec, budget=budget or spec.budget), self.sample.batch)
        return replace(
            start.with_overrides(met_overrides(spec, self.history, self.sample.batch, self.rows)),
            money_left=np.maximum(start.money_left, other.money_left),
            products_left=np.maximum(start.products_left, other.products_left),
        )

    def play(self, model: Model, budget: Budget | None = None, explored: bool = False) -> Play:
        """Returns the play of the model's own policy or, if `explored`, of every record as an explored one."""
        start = self.start(model.spec, budget)
        return self._play_from(
            model, replace(start, explored=start.explored | explored).with_overrides(start.overrides)
        )

    def play_everything(self, model: Model) -> Play:
        """Returns the play in which each record buys all that the model's score needs, as far as the rules allow.

        With an incumbent, that is the incumbent itself, which estimates nothing.
        """
        model, start = replace(model, certificate_failed=True), self.start(model.spec, Budget())
        wanted = model.encoder.needed[:, None] & ~is_blocked(start.standing)
        no_rounds = np.zeros_like(start.rounds_left)  # so that the policy orders nothing of its own
        return self._play_from(model, replace(start, required=start.required | wanted, rounds_left=no_rounds))

    def _play_from(self, model: Model, start: RecordState) -> Play:
        batch, purchases, known = self.sample.batch, self.sample.purchases, None
        if purchases.random.any():
            known = simulate(model, batch.holding(purchases.planned), start)
        return Play(model, self, simulate(model, batch, start), known)


@dataclass(frozen=True, eq=False)
class Play:
    """What a model bought and decided for each record. Buying a product that a past record lacks adds only cost."""

    model: Model
    records: HeldOutRecords
    final: Decisions
    without_random_purchases: (
        Decisions | None
    )  # a rerun that hides any data that the history bought at random

    @cached_property
    def simulation(self) -> Simulation:
        """The purchases and the model's outputs, in the form that the targets' metrics take."""
        known = self.without_random_purchases
        rerun = (known.held, known.outputs) if known else None
        return Simulation(self.records.sample, self.final.held, self.final.outputs, rerun)

    def estimates(self, measure: Callable[[Decisions], dict[str, Floats]]) -> dict[str, Floats]:
        """Returns figures for each record, corrected for random purchases as `Simulation.estimates` describes."""
        figures, sample = measure(self.final), self.records.sample
        if not self.without_random_purchases:
            return figures
        known = measure(self.without_random_purchases)
        stands_for = sample.purchases.weights(self.final.held, sample.batch.held)
        return {name: known[name] + stands_for * (figures[name] - known[name]) for name in figures}


def final_decisions(decisions: Decisions) -> Ints:
    """Returns each record's decision as a night would publish it, which is NO_DECISION unless the record is final.

    Without bands, the overrides' own decisions are numbered after the model's classes.
    """
    decision = decisions.decision
    if overrides := decisions.overrides:
        classes = 0 if overrides.spec.bands else max(decisions.outputs.shape[1], 2)
        decision = np.where(
            decisions.is_overridden, classes + overrides.decisions[decisions.override], decision
        )
    return np.where(decisions.status == FINAL, decision, NO_DECISION)
