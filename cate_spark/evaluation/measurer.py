"""The `Measurer`, which turns plays into each record's bill, decision and losses. Each target has a subclass.

A play is a simulation of what a model buys and decides for past records. All plays that are compared go through one
measurer, so that their mistakes are priced alike.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from typing import ClassVar

import numpy as np

from cate_spark.arrays import Floats, Ints
from cate_spark.config.money import UNIT
from cate_spark.config.sections import Budget
from cate_spark.config.spec import Spec
from cate_spark.data.cells import to_numbers
from cate_spark.data.encoder import Encoder
from cate_spark.data.history import History, RowFilter
from cate_spark.data.label import UNLABELLED
from cate_spark.data.prices import charges
from cate_spark.evaluation.plays import HeldOutRecords, Play, final_decisions
from cate_spark.evaluation.ways import PlayedRecords, PlayedWays, Way
from cate_spark.model.model import FINAL, Decisions
from cate_spark.model.target import target_for, target_name
from cate_spark.policy.overrides import NO_OVERRIDE


@dataclass(frozen=True, eq=False)
class Measurer(ABC):
    """The measurer of plays on one set of records."""

    everything: Play  # those records, with everything bought
    costs: Spec  # the config whose `decision` or `pricing` says what a mistake costs

    price_name: ClassVar[str | None] = None  # what a record's score is called, if it sets a price

    @staticmethod
    def records_of(history: History, encoder: Encoder, part: RowFilter | None = None) -> HeldOutRecords:
        """Returns the records that `part` selects, leaving out any on which no play can be measured."""
        return HeldOutRecords.of(history, encoder, part)

    @abstractmethod
    def losses(self, play: Play, final: Decisions) -> dict[str, Floats]:
        """Returns the target's own losses for each record, by their names in MEASURES, if the play ends in `final`."""

    @property
    def records(self) -> HeldOutRecords:
        return self.everything.records

    @property
    def classes(self) -> int:
        """The number of classes that the outcome has."""
        return 2

    @property
    def labels(self) -> Ints:
        """Each record's class, or UNLABELLED if it has no outcome."""
        return np.full(len(self.records.rows), UNLABELLED)

    @property
    def chances(self) -> Floats | None:
        """Each record's outcome as 0 or 1, or the chance that it is 1. It is None if decisions cannot be priced."""
        return None

    @property
    def notes(self) -> tuple[str, ...]:
        """Sentences on what could not be measured, or had to be estimated."""
        return ()

    def decision_losses(self, spec: Spec, decision: Ints, outcome: Floats | float) -> Floats:
        """Returns what each decision of a model with this spec costs, per unit of exposure.

        Only approval counts, so a record that is referred or gets no decision costs what a declined one does.
        """
        costs = self.costs.decision
        assert costs
        is_flagged = np.isin(decision, spec.approvals) != bool(spec.bad_class)
        return np.where(is_flagged, costs.false_positive * (1 - outcome), costs.false_negative * outcome)

    def measure(self, play: Play) -> PlayedRecords:
        """Returns what the play did to each record."""
        spec, final = play.model.spec, play.final
        decision, is_final, swing = final_decisions(final), final.status == FINAL, np.zeros(len(final.status))
        if self.chances is not None:
            swing = self.decision_losses(spec, decision, 1.0) - self.decision_losses(spec, decision, 0.0)
        figures = play.estimates(partial(self._figures, play))
        return PlayedRecords(
            figures=figures,
            uncorrected=self._figures(play, final) if play.without_random_purchases else figures,
            holder_weights=self.records.sample.weights
            * (play.simulation.holder_weights / play.records.sample.weights),
            swing=swing * self._exposure,
            decision=decision,
            is_approved=np.isin(decision, spec.approvals),
            is_final=is_final,
            score=np.where(final.is_by_model, target_for(spec).scores(final.outputs), np.nan),
            override=np.where(is_final, final.override, NO_OVERRIDE),
        )

    def way(self, play: Play, explores: bool = False, budget: Budget | None = None) -> Way:
        """Returns the play as a way of buying. One that `explores` is played again, within the same `budget`."""
        usual = self.measure(play)
        explored = self.measure(play.records.play(play.model, budget, explored=True)) if explores else usual
        return Way(decision_names(play), usual, explored)

    def side_by_side(self, ways: Mapping[str, Way], explore_share: float) -> PlayedWays:
        """Returns these ways of buying, with what is known of their records."""
        records, chances = self.records, self.chances
        return PlayedWays(
            ways=dict(ways),
            explore_share=explore_share,
            ids=records.history.draws[records.rows],
            weights=records.sample.weights,
            classes=self.classes,
            labels=self.labels,
            bad_class=self.everything.model.spec.bad_class,
            chances=np.zeros(len(records.rows)) if chances is None else chances,
            price_name=self.price_name,
            seed=self.costs.seed,
        )

    def _figures(self, play: Play, final: Decisions) -> dict[str, Floats]:
        spec, products = play.model.spec, final.held.sum(axis=0).astype(float)
        bill = charges(play.model.prices, play.records.sample.batch, final.held) / UNIT
        figures = {"spend": bill, "products": products, "buys": np.sign(products)}
        if self.chances is not None:
            losses = self.decision_losses(spec, final_decisions(final), self.chances)
            figures["decision_loss"] = losses * self._exposure
        if target_name(spec) == target_name(self.everything.model.spec):
            figures |= self.losses(play, final)
        return figures

    @cached_property
    def _exposure(self) -> Floats | float:
        """Each record's money at stake. One that has no amount, such as a declined applicant, takes the mean."""
        name = self.costs.decision.exposure if self.costs.decision else None
        if not name or self.chances is None:
            return 1.0
        amounts = to_numbers(self.records.history.cells[name])[0]
        is_known = amounts >= 0
        return np.where(is_known, amounts, amounts[is_known].mean())[self.records.rows]


def has_exposure(costs: Spec, history: History) -> bool:
    """Returns whether the history has the amounts by which `decision` scales its costs, or needs none."""
    name = costs.decision.exposure if costs.decision else None
    return not name or (name in history.cells and bool((to_numbers(history.cells[name])[0] >= 0).any()))


def decision_names(play: Play) -> tuple[str, ...]:
    """Returns the name of each decision that the play can end in, by its number in `final_decisions`."""
    model, labels = play.model, play.final.final_decisions(play.model.spec)[1]
    if model.spec.bands:
        return labels
    return (
        (*(f"prediction {name}" for name in model.classes.names), *labels) if model.spec.has_decisions else ()
    )
